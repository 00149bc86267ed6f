"""Code is unloaded when nothing can call it, and no sooner."""

import gc
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jointmatrix as jm


@jm.kernel
def put(out, value: jm.Const):
    out[jm.group_id(0)] = value


def mappings():
    return len([line for line in Path("/proc/self/maps").read_text().splitlines() if "r-xp" in line])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_more_variants_than_are_kept_leave_memory_flat(small_caches):
    out = np.zeros(2)
    held = put._record(2, (out, -1.0), None)[0]

    def cycle(turns):
        for turn in range(turns):
            put[2](out, turn % 3 / 2)
            assert (out == turn % 3 / 2).all()
        gc.collect()
        return mappings(), tracemalloc.get_traced_memory()[0]

    cycle(6)
    tracemalloc.start()
    try:
        before, after = cycle(6), cycle(150)  # over two linkers' worth
    finally:
        tracemalloc.stop()
    assert after[0] <= before[0] + 2
    assert after[1] < before[1] + 300_000  # what Python may keep of attribute names
    held([out.ctypes.data], 0)
    assert (out == -1).all()


def test_windows_is_sent_to_wsl(monkeypatch, small_caches):
    put[1](np.zeros(1), 0.5)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(jm.DeviceError, match="WSL"):
        put[1](np.zeros(1), 7)
