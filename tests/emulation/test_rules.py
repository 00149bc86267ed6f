"""The rules are written twice, as vector code and in the checker's NumPy. Each checks the other."""

import numpy as np
import pytest
from floats import hard_operands
from support import BACKENDS, assert_same, card_target, random_pattern

import jointmatrix as jm

HALF, BRAIN, SINGLE = ((x, x, jm.float32) for x in (jm.float16, jm.bfloat16, jm.tf32))
ALL_HALF, DOUBLE = (jm.float16,) * 3, (jm.float64,) * 3
BYTES, OTHER_BYTES = (
    (jm.float8_e4m3fn, jm.float8_e5m2, jm.float32),
    (jm.float8_e5m2, jm.float8_e5m2, jm.float32),
)


def each(**types_of_targets):
    cases = [(target, types) for target, all_types in types_of_targets.items() for types in all_types]
    return pytest.mark.parametrize(("target", "types"), cases, ids=str)


@jm.kernel
def multiply_tiles(a, b, c, d, shape: jm.Const, types: jm.Const, row: jm.Const):
    tile, (m, n, k) = jm.group_id(0), shape
    x = jm.load(a[tile], (0, 0), (m, k), use="a", dtype=types[0])
    y = jm.load(b[tile], (0, 0), (k, n), use="b", dtype=types[1])
    jm.store(d[tile], (0, 0), jm.mad(x, y, jm.load(c[tile], (0, 0), (m, n)), instruction=row))


def assert_both_agree(rng, target, types, shape, sizes, row=None, sparse=False):
    m, n, k = sizes
    a, b, c = hard_operands(rng, [(m, k), (k, n), (m, n)], types)
    if sparse:
        keep = random_pattern(rng, a.shape, types[0])
        a = jm.compress(np.where(keep, a, a.dtype.type(0)), types[0], keep)
    results = np.zeros((2, *c.shape), c.dtype)
    for check, d in enumerate(results):
        with jm.emulate(target, check):
            multiply_tiles[len(c)](a, b, c, d, shape, types, row)
    assert_same(*results)
    if target.startswith("sm_"):
        assert results[0].tobytes() == results[1].tobytes(), "a NaN differs"


@each(sm_80=[ALL_HALF, SINGLE], sm_90=[HALF, BRAIN], gfx90a=[ALL_HALF, BRAIN, SINGLE], gfx942=[HALF, BRAIN])
def test_floats(rng, target, types):
    """The arrays fill the matrices, or end inside an instruction, or lack whole instructions."""
    for sizes in (24, 40, 72), (19, 35, 67), (24, 40, 16), (24, 40, 3), (24, 40, 0):
        assert_both_agree(rng, target, types, (24, 40, 72), sizes)


@each(cpu=[BRAIN, ALL_HALF, SINGLE, (jm.int64,) * 3], sm_80=[ALL_HALF], sm_90=[HALF, SINGLE])
def test_sparse_products(rng, target, types):
    """The CPU's columns take one wide panel and one narrow one."""
    for sizes in (8, 88, 80), (7, 81, 38):
        assert_both_agree(rng, target, types, (8, 88, 80), sizes, sparse=True)


@each(sm_89=[BYTES], sm_90=[BYTES], sm_120=[OTHER_BYTES])
@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_8_bit_floats(rng, target, types, sparse):
    for sizes in (16, 8, 288), (13, 7, 67):
        assert_both_agree(rng, target, types, (16, 8, 288), sizes, sparse=sparse)


@pytest.mark.parametrize(("k", "sign"), [(4, -1), (12, 1), (16, -1)])
def test_the_padding_of_a_float64_instruction_turns_a_negative_zero_positive(k, sign):
    """sm_90 takes K = 12 in one instruction of 16."""
    a, b, c = np.full((1, 8, k), -0.0), np.ones((1, k, 8)), np.full((1, 8, 8), -0.0)
    for check in False, True:
        d = np.ones_like(c)
        with jm.emulate("sm_90", check):
            multiply_tiles[1](a, b, c, d, (8, 8, k), DOUBLE, None)
        assert_same(d, sign * 0.0)


@pytest.mark.parametrize(
    "suffix", ["k16.row.col.satfinite.s32.u8.s8.s32", "k32.row.col.satfinite.s32.s8.s8.s32"]
)
def test_saturating_rows(rng, suffix):
    row = next(row for row in jm.instructions("sm_80") if row.name.endswith(suffix))
    assert_both_agree(rng, "sm_80", (row.a, row.b, row.c), (24, 40, 136), (21, 37, 131), row)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "types", [HALF, ALL_HALF, BRAIN, SINGLE, BYTES, OTHER_BYTES, (jm.float32,) * 3], ids=str
)
@pytest.mark.parametrize("k", [8, 72])
def test_the_card_agrees(rng, types, k):
    a, b, c = hard_operands(rng, [(32, k), (k, 64), (32, 64)], types)
    result, expected = np.zeros((2, *c.shape), c.dtype)
    BACKENDS["gpu"].run(multiply_tiles, len(c), a, b, c, result, (32, 64, k), types, None)
    with jm.emulate(card_target()):
        multiply_tiles[len(c)](a, b, c, expected, (32, 64, k), types, None)
    assert_same(result, expected)
    assert result.tobytes() == expected.tobytes(), "a NaN differs"
