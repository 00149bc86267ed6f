"""The tests' back ends for AMD's chips."""

import os
import shutil
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from support import Cpu, map_arrays, underlying_bytes

import jointmatrix as jm
from jointmatrix.arrays.libraries import NUMPY
from jointmatrix.backends import devices
from jointmatrix.runtime.array import _array

CHIPS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")  # one of each family
ON_CARD = os.environ.get("JOINTMATRIX_TEST_AMD") == "card"  # a real GPU takes the harness's place
SUBSET = tuple(Path(__file__).with_name("subset.txt").read_text().splitlines())


def runs(item):
    """Whether a fixture gives this test one of these back ends."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return any(params.get(fixture) in CHIPS for fixture in ("backend", "matmul"))


def is_thorough(item):
    """Compiling every test's kernels for each chip takes too long for each run."""
    return not (ON_CARD or item.name.startswith(SUBSET) or "backends/amd" in item.nodeid)


def stand_in():
    """The harness's HIP runtime, which from then on is this process's."""
    if ON_CARD or not shutil.which("cc"):
        pytest.skip("needs the harness, which is built with a C compiler")
    from harness import hip

    return hip.install()


class Amd(Cpu):
    """Moves whole allocations, so that views keep their strides, offsets and overlaps."""

    def __init__(self, name):
        self.name = name

    @property
    def device(self):
        if not ON_CARD:
            stand_in()
        with suppress(jm.DeviceError):
            return next(f"hip:{i}" for i in count() if devices.gpu(f"hip:{i}").target.name == self.name)
        pytest.skip(f"needs a {self.name}")

    @contextmanager
    def holding(self, *args):
        mirrors, device = {}, self.device

        def place(array):
            host = underlying_bytes(array)
            if host.ctypes.data not in mirrors:
                mirrors[host.ctypes.data] = host, jm.to_device(host, device)
            _, whole = mirrors[host.ctypes.data]
            offset = array.ctypes.data - host.ctypes.data if array.size else 0
            return _array(whole._memory, whole._address + offset, NUMPY.view(array).geometry, device)

        yield map_arrays(place, args)
        for host, whole in mirrors.values():
            if host.flags.writeable:
                host[:] = jm.to_device(whole, "cpu")
