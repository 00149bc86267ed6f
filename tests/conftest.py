"""A private cache for the run, the `gpu` marker, and the `backend` fixture."""

import os
import tempfile
from functools import cache

import numpy as np
import pytest

pytest.register_assert_rewrite("support")

import support  # noqa: E402

import jointmatrix as jm  # noqa: E402


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="jointmatrix-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["JOINTMATRIX_CACHE"] = folder.name


@cache
def why_no_gpu():
    try:
        jm.to_device(np.zeros(1), "cuda")
    except jm.DeviceError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()) is not None:
        if os.environ.get("JOINTMATRIX_REQUIRE_GPU"):
            pytest.fail(f"JOINTMATRIX_REQUIRE_GPU is set, but: {reason}", pytrace=False)
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(params=["cpu", "checker", "ptxas", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Each way to launch a kernel on NumPy arrays: `backend.run(kernel, grid, *args)`."""
    return support.BACKENDS[request.param]


@pytest.fixture
def rng():
    return np.random.default_rng(0)
