"""A private cache for the run, the `gpu` and `thorough` marks, and the `backend` fixture."""

import os
import re
import tempfile
from collections import defaultdict
from functools import cache
from unittest import mock

import numpy as np
import pytest

pytest.register_assert_rewrite("support")

import support  # noqa: E402
from harness import backend as amd  # noqa: E402
from harness.instructions import FAMILIES  # noqa: E402

import jointmatrix as jm  # noqa: E402
from jointmatrix.runtime.plan import PLANS  # noqa: E402

support.BACKENDS.update({chip: amd.Amd(chip) for chip in FAMILIES})


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests that are marked thorough")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return  # xdist's workers inherit the folder, and so reuse each other's code
    folder = tempfile.TemporaryDirectory(prefix="jointmatrix-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["JOINTMATRIX_CACHE"] = folder.name


def thorough_cases(items):
    """Those marked `thorough`, less those that need a GPU and those whose parameters' id matches `but`."""
    tests = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("thorough")) and not item.get_closest_marker("gpu"):
            tests[item.path, item.originalname, mark.kwargs.get("but")].append(item)
    for (*_, but), cases in tests.items():
        others = [case for case in cases if not (but and re.search(but, case.callspec.id))]
        # If a change of parameters leaves `but` with no match, the test runs whole instead of vanishing.
        if not but or others != cases:
            yield from others


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        on_amd = {*filter(amd.runs, items)}
        left_out = {
            *thorough_cases(item for item in items if item not in on_amd),
            *filter(amd.is_thorough, on_amd),
        }
        config.hook.pytest_deselected(items=[*left_out])
        items[:] = [item for item in items if item not in left_out]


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


@pytest.fixture
def fresh_plans():
    """The test meets no earlier plan, and leaves none behind."""
    with mock.patch.dict(PLANS, clear=True):
        yield
