import numpy as np
import pytest
import support
import torch

import jointmatrix as jm
from jointmatrix.arrays.libraries import as_view
from jointmatrix.runtime.device import device_of


def convolve(name, x, w, bias=None, *, arrays=(), hooks=lambda: {}, **options):
    """`jm.conv2d` on one back end, from NumPy arrays to a NumPy array.

    `hooks(*arrays)` gives more options, from arrays that are on the back end too.
    """
    with support.BACKENDS[name].holding(x, w, bias, *arrays) as placed:
        return jm.to_device(jm.conv2d(*placed[:3], **options, **hooks(*placed[3:])), "cpu")


@pytest.fixture(name="convolve")
def convolve_on_any_back_end():
    return convolve


@pytest.fixture(params=["cpu", "checker", pytest.param("gpu", marks=pytest.mark.gpu)])
def conv(request):
    return lambda *args, **options: convolve(request.param, *args, **options)


@pytest.fixture
def exact():
    def in_float64(*arrays, **options):
        tensors = (x if x is None else torch.from_numpy(x.astype(np.float64)) for x in arrays)
        return torch.nn.functional.conv2d(*tensors, **options).numpy()

    return in_float64


@pytest.fixture
def channels_last():
    return lambda x: np.moveaxis(np.ascontiguousarray(np.moveaxis(x, -3, -1)), -1, -3)


@pytest.fixture
def target_of():
    """The target whose bits a back end gives."""
    return lambda where: (
        device_of([as_view(jm.to_device(np.zeros(1), "cuda"), "x")]).target.name
        if where == "gpu"
        else "sm_90"
    )
