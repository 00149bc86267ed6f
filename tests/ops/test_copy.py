"""The copy kernel, for each width, layout and packing."""

import numpy as np
import pytest

import jointmatrix as jm
from jointmatrix.language.packed import PackedArray
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.copy import copy_into
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.runtime.plan import PlannedCall

SHAPE = 2, 70, 139


def record(plan, target, source, hook):
    array = source.in_kernel()
    array = array if source.axis is None else PackedArray.argument(array.data, array.length, array.packing)
    copy_into(plan, target.in_kernel(), array, hook, (0, 1, 2))


def copy(backend, target, source, hook=None):
    with backend.holding(target, source) as placed:
        to, of = (Operand.of(x, "x") for x in placed)
        PlannedCall(record, to, of, hooks.captured(hook, "hook"), written=[to.view]).run()


@pytest.mark.thorough(but="^(cpu|checker)-uint8-True")
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "float64"])
def test_a_plain_array(backend, rng, dtype, is_transposed):
    x = rng.integers(0, 20, SHAPE).astype(dtype)
    source, target = x.swapaxes(1, 2).copy().swapaxes(1, 2) if is_transposed else x, np.zeros_like(x)
    copy(backend, target, source, lambda v, batch, row, col: v + batch + (row > col))
    batch, row, col = np.indices(SHAPE)
    assert (target == x + batch + (row > col)).all()


@pytest.mark.thorough(but="^cpu-uint4-1")
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", [jm.bit, jm.uint4], ids=str)
def test_a_packed_array_gets_zeros_in_its_spare_bits(backend, rng, dtype, axis):
    x = rng.integers(0, 2**dtype.bits, SHAPE)
    expected = jm.pack(x == 0, dtype)
    target = jm.Packed(np.full_like(expected.data, 255), dtype, SHAPE)
    copy(backend, target, jm.pack(x, dtype, axis), lambda v, batch, row, col: v == 0)
    assert (target.data == expected.data).all()
