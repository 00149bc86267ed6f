"""What the ops remember is bounded, and holds no array."""

import gc
import sys
import weakref

import numpy as np

import jointmatrix as jm
from jointmatrix.ops import caches
from jointmatrix.runtime import plan


def test_each_cache_is_bounded_and_holds_no_array(monkeypatch):
    monkeypatch.setattr(caches, "KEPT", 2)
    monkeypatch.setattr(plan, "MAX_KEYS", 2)
    modules = [module for name, module in sys.modules.items() if name.startswith("jointmatrix.ops.")]
    tables = {
        (module, name): {}
        for module in modules
        for name, value in vars(module).items()
        if type(value) is dict and name.islower() and not name.startswith("__")
    }
    for (module, name), table in tables.items():
        monkeypatch.setattr(module, name, table)
    arrays = []
    with jm.emulate("cpu", check=True):
        for size in range(1, 5):
            x, scales = np.ones((size, 16), np.uint8), np.ones(size, np.uint8)
            jm.matmul(x, x.T, on_a=lambda v, row, k, scales=scales: v * scales[row])
            jm.matmul(x, x.T)
            jm.conv2d(x[..., None, None], x[..., None, None])
            jm.nearest(x, x, 1)
            arrays += map(weakref.ref, (x, scales))
    del x, scales
    gc.collect()
    assert all(len(table) <= 2 for table in (plan.PLANS, *tables.values()))
    assert [array() for array in arrays] == [None] * len(arrays)
