"""A private cache for the run, the `gpu` marker, and the `backend` fixture."""

import os
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite("support")

import support  # noqa: E402
from harness import backend as amd  # noqa: E402

import jointmatrix as jm  # noqa: E402

support.BACKENDS.update({chip: amd.Amd(chip) for chip in amd.CHIPS})


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="jointmatrix-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["JOINTMATRIX_CACHE"] = folder.name


def pytest_collection_modifyitems(config, items):
    """Compiling every test's kernels for both of AMD's chips takes too long for each run."""
    chosen = tuple(Path(amd.__file__).with_name("subset.txt").read_text().splitlines())

    def left_out(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        on_amd = any(params.get(fixture) in amd.CHIPS for fixture in ("backend", "matmul"))
        return on_amd and not (amd.SCOPE or item.name.startswith(chosen) or "backends/amd" in item.nodeid)

    config.hook.pytest_deselected(items=[*filter(left_out, items)])
    items[:] = [item for item in items if not left_out(item)]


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


@pytest.fixture(params=["cpu", "checker", "ptxas", *amd.CHIPS, pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Each way to launch a kernel on NumPy arrays: `backend.run(kernel, grid, *args)`."""
    return support.BACKENDS[request.param]


@pytest.fixture
def rng():
    return np.random.default_rng(0)
