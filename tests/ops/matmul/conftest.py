import numpy as np
import pytest
import support
from harness import backend as amd

import jointmatrix as jm


class Multiplier:
    """`jm.matmul` on one back end, from NumPy arrays to a NumPy array."""

    def __init__(self, backend):
        self.name, self.holding = backend.name, backend.holding

    def __call__(self, a, b, c=None, *, out=None, **options):
        with self.holding(a, b, c, out) as (x, y, z, target):
            result = jm.to_device(jm.matmul(x, y, z, out=target, **options), "cpu")
        assert isinstance(result, np.ndarray | jm.Packed)
        return result if out is None else out


@pytest.fixture(params=["cpu", "checker", *amd.CHIPS, pytest.param("gpu", marks=pytest.mark.gpu)])
def matmul(request):
    return Multiplier(support.BACKENDS[request.param])
