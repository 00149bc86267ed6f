import pytest
import support

import jointmatrix as jm
from jointmatrix.ops.search import config, repeats


@pytest.fixture(autouse=True)
def no_earlier_calls():
    """Some tests change the configuration."""
    repeats._replays.clear()


@pytest.fixture(params=["hamming", "tanimoto"])
def metric(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return support.BACKENDS[request.param]


@pytest.fixture
def nearest(device):
    """`jm.nearest` on a device, from NumPy arrays to NumPy arrays."""

    def search(queries, rows, *args):
        with device.holding(queries, rows) as arrays:
            return [jm.to_device(x, "cpu") for x in jm.nearest(*arrays, *args)]

    return search


@pytest.fixture
def small_workspace(monkeypatch):
    """A few thousand rows make several pieces, and a few hundred queries several batches."""
    for name in "WORKSPACE_BYTES", "_CPU_WORKSPACE_BYTES":
        monkeypatch.setattr(config, name, 600_000)
    monkeypatch.setattr(config, "_COPIED_BYTES", 48_000)
    for name in "_SCANNED_ROWS", "_MAX_PIECE_ROWS":
        monkeypatch.setattr(config, name, 3000)
