from functools import partial

import numpy as np
import pytest
import support

import jointmatrix as jm
from jointmatrix.ops.search import config
from jointmatrix.runtime.plan import PLANS


@pytest.fixture(autouse=True)
def no_earlier_calls():
    """Some tests change the configuration."""
    PLANS.clear()


@pytest.fixture(params=["hamming", "tanimoto"])
def metric(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return support.BACKENDS[request.param]


@pytest.fixture
def run(device):
    """Calls an op on a device, from NumPy arrays to NumPy arrays."""

    def call(op, *args, **options):
        arrays = [x for x in (*args, *options.values()) if isinstance(x, np.ndarray)]
        with device.holding(*arrays) as placed:
            moved = {id(x): y for x, y in zip(arrays, placed)}
            found = op(
                *(moved.get(id(x), x) for x in args),
                **{name: moved.get(id(x), x) for name, x in options.items()},
            )
            return (
                [jm.to_device(x, "cpu") for x in found]
                if isinstance(found, tuple)
                else jm.to_device(found, "cpu")
            )

    return call


@pytest.fixture
def nearest(run):
    return partial(run, jm.nearest)


@pytest.fixture
def small_workspace(monkeypatch):
    """A few thousand rows make several plans and pieces, and a few hundred queries several batches."""
    monkeypatch.setattr(config, "WORKSPACE_BYTES", 600_000)
    monkeypatch.setattr(config, "COPIED_BYTES", 48_000)
    monkeypatch.setattr(config, "_SCANNED_ROWS", 3000)
    monkeypatch.setattr(config, "_PLANNED_ROWS", 6500)
