"""What the ops remember is bounded and holds no array, and all that they launch is in the public language."""

import ast
import gc
import weakref
from pathlib import Path

import numpy as np
import pytest

import jointmatrix as jm
from jointmatrix import ops
from jointmatrix.runtime import plan


@pytest.mark.usefixtures("fresh_plans")
def test_the_plans_are_bounded_and_hold_no_array(monkeypatch):
    monkeypatch.setattr(plan, "MAX_KEYS", 8)
    arrays = []
    for size in range(1, 5):
        x, scales = np.ones((size, 16), np.uint8), np.ones(size, np.uint8)
        jm.matmul(x, x.T, on_a=lambda v, row, k, scales=scales: v * scales[row])
        jm.matmul(x, x.T)
        jm.conv2d(x[..., None, None], x[..., None, None])
        jm.nearest(x, x, 1)
        assert 0 < len(plan.PLANS) <= 8
        arrays += map(weakref.ref, (x, scales))
    del x, scales
    gc.collect()
    assert [array() for array in arrays] == [None] * len(arrays)


def test_no_kernel_lies_where_import_linter_does_not_look():
    """Outside a module `kernel` or a package `kernels`, an op uses none of the language's functions."""
    on_the_host = {"Array", "Const", "Matrix", "Scalar", "cdiv"}
    for path in Path(ops.__file__).parent.rglob("*.py"):
        is_kernel = "kernels" in (path.parent.name, path.stem + "s")
        for node in ast.walk(ast.parse(path.read_text())):
            assert not (isinstance(node, ast.keyword) and node.arg == "unchecked"), path
            if isinstance(node, ast.ImportFrom) and node.module == "jointmatrix.language":
                allowed = set(jm.language.__all__) if is_kernel else on_the_host
                assert {alias.name for alias in node.names} <= allowed, path
