"""Products with a few rows or columns, whose other operand is not packed, give the bits of large ones."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import arranged, assert_margin_intact, assert_same, poisoned, random_bits

import jointmatrix as jm

LAYOUTS = "row-major", "column-major", "strided"


def draw(rng, shape, dtype):
    is_integer = np.dtype(dtype).kind in "iu"
    return random_bits(rng, shape, dtype) if is_integer else rng.standard_normal(shape).astype(dtype)


def check_parts(rng, types, counts, sizes):
    for n, k in sizes:
        a, b = draw(rng, (9, k), types[0]), draw(rng, (k, max(n, 9)), types[1])
        with jm.emulate("cpu", check=True):
            whole = jm.matmul(a, b)
        for m, layout in itertools.product(counts, LAYOUTS):
            x, y = arranged(a[:m], layout), arranged(b[:, :n], layout)
            for operands, expected in ((x, y), whole[:m, :n]), ((y.T, x.T), whole[:m, :n].T):
                out = poisoned(expected.shape, expected.dtype, "strided")
                assert_same(jm.matmul(*operands, out=out), expected, f"{m} x {n} x {k}, {layout}")
                assert_margin_intact(out)


@pytest.mark.thorough(but="avx2-f|^avx512-b|neon-d|neondot-b")
@pytest.mark.parametrize("types", ["ff", "dd", "bb"])
def test_each_instruction_set(instruction_set, rng, types):
    check_parts(rng, types, [3], [(75, 131), (32, 64), (5, 7)])


@pytest.mark.thorough(but="float32-1|bfloat16-8")
@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize(
    "dtype",
    [np.float32, np.float64, np.float16, bfloat16, np.uint8, np.int16, np.int64],
    ids=lambda x: x.__name__,
)
def test_each_type_across_steps_and_tiles(rng, dtype, count):
    check_parts(rng, (dtype, dtype), [count], [(1, 4200), (47, 4096), (1061, 40), (20, 0)])


@jm.kernel
def long_product(a, b, d, top, start):
    x, y = jm.load(a, (0, start), (8, 1024), use="a"), jm.load(b, (start, top), (1024, 72), use="b")
    jm.store(d, (0, 0), jm.mad(x, y, jm.fill(-0.0, (8, 72), jm.float32)))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_users_kernel_reads_zeros_outside_b(rng, layout):
    a, b = draw(rng, (7, 1100), np.float32), arranged(draw(rng, (1090, 100), np.float32), layout)
    a[0] = -0.0
    for corner in (0, 0), (-3, 0), (0, -5), (41, 100), (90, 1000), (200, 0):
        actual, expected = poisoned((8, 72), np.float32), poisoned((8, 72), np.float32)
        long_product[1](a, b, actual, *corner)
        with jm.emulate("cpu", check=True):
            long_product[1](a, b, expected, *corner)
        assert_same(actual, expected, str(corner))
