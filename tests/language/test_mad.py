"""`mad`: its types, shapes, layouts and rounding."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from support import (
    LAYOUTS,
    OTHER_CHIPS,
    arranged,
    assert_margin_intact,
    assert_same,
    poisoned,
    random_bits,
    whole_numbers,
)

import jointmatrix as jm

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@jm.kernel
def product(a, b, c, d, shape: jm.Const, tf32: jm.Const, saturate: jm.Const):
    m, n, k = shape
    x = jm.load(a, (0, 0), (m, k), use="a", dtype=jm.tf32 if tf32 else None)
    y = jm.load(b, (0, 0), (k, n), use="b", dtype=jm.tf32 if tf32 else None)
    jm.store(d, (0, 0), jm.mad(x, y, jm.load(c, (0, 0), (m, n)), saturate=saturate))


def multiply(backend, a, b, c, *, tf32=False, saturate=False, layout="row-major", also=()):
    d = poisoned(c.shape, c.dtype, layout)
    backend.run(product, 1, a, b, c, d, (*c.shape, len(b)), tf32, saturate, also=also)
    assert_margin_intact(d)
    return d


def operands(rng, shape, a, b, c):
    """Floats are small enough for the result to be exact, and integers take their whole range."""
    m, n, k = shape
    draw = whole_numbers if c.is_float else random_bits
    return draw(rng, (m, k), a), draw(rng, (k, n), b), draw(rng, (m, n), c)


def exact(a, b, c):
    wide = np.int64 if c.dtype.kind == "i" else np.float64
    return a.astype(wide) @ b.astype(wide) + c.astype(wide)


TYPES = [
    (jm.float16, jm.float16, jm.float32),
    (jm.float16, jm.float16, jm.float16),
    (jm.bfloat16, jm.bfloat16, jm.float32),
    (jm.tf32, jm.tf32, jm.float32),
    (jm.float32, jm.float32, jm.float32),
    (jm.float64, jm.float64, jm.float64),
    *((a, b, jm.int32) for a, b in itertools.product((jm.int8, jm.uint8), repeat=2)),
    (jm.int16, jm.int16, jm.int32),
    (jm.int32, jm.int32, jm.int32),
    (jm.int64, jm.int64, jm.int64),
]


@pytest.mark.thorough(but="cpu|checker|ptxas-(float16|tf32|float32|int8-uint8)")
@pytest.mark.parametrize("types", TYPES, ids=lambda types: "-".join(map(str, types)))
def test_every_type_with_every_operand_in_every_layout(backend, rng, types):
    a, b, c = operands(rng, (16, 8, 32), *types)
    for first in range(len(LAYOUTS)):
        layouts = LAYOUTS[first:] + LAYOUTS[:first]
        args = map(arranged, (a, b, c), layouts)
        d = multiply(backend, *args, tf32=types[0] is jm.tf32, layout=layouts[3], also=("sm_75",))
        assert_same(d, exact(a, b, c), f"the product with A, B, C, D {layouts}")


@pytest.mark.thorough(but="cpu|checker|8, 8, 8|24, 8, 12")
@pytest.mark.parametrize(
    ("shape", "operand", "accumulator"),
    [
        ((8, 8, 8), jm.float16, jm.float32),
        ((8, 8, 8), jm.int8, jm.int32),
        ((8, 8, 4), jm.float64, jm.float64),
        ((24, 40, 24), jm.bfloat16, jm.float32),
        ((24, 40, 24), jm.uint8, jm.int32),
        ((24, 8, 12), jm.float64, jm.float64),
        ((256, 256, 16), jm.float16, jm.float32),
        ((8, 8, 1024), jm.float16, jm.float32),
    ],
    ids=str,
)
def test_shapes(backend, rng, shape, operand, accumulator):
    a, b, c = operands(rng, shape, operand, operand, accumulator)
    d = multiply(backend, a, b, c, also=OTHER_CHIPS if max(shape) <= 8 else ())
    assert_same(d, exact(a, b, c))


def test_padding_adds_nothing_after_apply(backend, rng):
    """A matrix that does not fill its instruction must be padded with zeros, whatever was done to it."""

    @jm.kernel
    def shifted(a, b, d):
        x, y = jm.load(a, (0, 0), (8, 24), use="a"), jm.load(b, (0, 0), (24, 8), use="b")
        zero = jm.fill(0, (8, 8), jm.int32)
        jm.store(d[0], (0, 0), jm.mad(x + 1, y + 2, zero))
        ones = jm.fill(1, (8, 8), jm.int8, use="a"), jm.fill(1, (8, 8), jm.int8, use="b")
        jm.store(d[1], (0, 0), jm.mad(*ones, zero))

    a, b, c = whole_numbers(rng, (8, 24), np.int8), whole_numbers(rng, (24, 8), np.int8), np.int32(0)
    d = poisoned((2, 8, 8), np.int32)
    backend.run(shifted, 1, a, b, d)
    assert_same(d[0], exact(a + 1, b + 2, c), "the product of shifted matrices")
    assert_same(d[1], 8, "the product of filled matrices")


@jm.kernel(subgroups=4)
def through_shared(a, b, c, d, transposed: jm.Const):
    """Each sub-group takes 16 rows."""
    row = 16 * jm.subgroup_id()
    x = jm.shared((32, 64), a.dtype).T if transposed else jm.shared((64, 32), a.dtype)
    y = jm.shared((2, 16, 32), b.dtype)[1].T if transposed else jm.shared((2, 32, 16), b.dtype)[1]
    z = jm.shared((16, 64), c.dtype).T if transposed else jm.shared((64, 16), c.dtype)
    for tile, array in (x, a), (y, b), (z, c):
        jm.copy(tile, array, (0, 0))
    jm.barrier()
    left, right = jm.load(x, (row, 0), (16, 32), use="a"), jm.load(y, (0, 0), (32, 16), use="b")
    jm.store(z, (row, 0), jm.mad(left, right, jm.load(z, (row, 0), (16, 16))))
    jm.barrier()
    jm.store(d, (48 - row, 0), jm.load(z, (48 - row, 0), (16, 16)))


@pytest.mark.thorough(but="checker|float16|int8-int32-column|float64-row")
@pytest.mark.parametrize("transposed", [False, True], ids=["row-major", "column-major"])
@pytest.mark.parametrize(
    ("operand", "accumulator"),
    [(jm.float16, jm.float32), (jm.int8, jm.int32), (jm.float64, jm.float64)],
    ids=str,
)
def test_operands_in_shared_memory_with_four_subgroups(backend, rng, operand, accumulator, transposed):
    a, b, c = operands(rng, (64, 16, 32), operand, operand, accumulator)
    for layout in LAYOUTS:
        d = poisoned(c.shape, accumulator, layout)
        backend.run(through_shared, 1, *(arranged(x, layout) for x in (a, b, c)), d, transposed)
        assert_same(d, exact(a, b, c), f"the product of {layout} arrays")


def test_a_times_the_identity_is_a_in_each_of_four_subgroups(backend, rng):
    @jm.kernel(subgroups=4)
    def times(a, b, d):
        row = 16 * jm.subgroup_id()
        x, y = jm.load(a, (row, 0), (16, 16), use="a"), jm.load(b, (0, 0), (16, 16), use="b")
        jm.store(d, (row, 0), jm.mad(x, y, jm.fill(0, (16, 16), jm.float32)))

    a = rng.standard_normal((64, 16)).astype(np.float16)
    for layout in LAYOUTS:
        d = poisoned(a.shape, np.float32)
        backend.run(times, 1, arranged(a, layout), np.eye(16, dtype=np.float16), d)
        assert_same(d, a, f"a {layout} A")


def test_out_dtype(backend, rng):
    @jm.kernel
    def both_ways(a, b, c, d):
        x, y = jm.load(a, (0, 0), (16, 16), use="a"), jm.load(b, (0, 0), (16, 8), use="b")
        z = jm.load(c, (0, 0), (16, 8))
        jm.store(d[0], (0, 0), jm.mad(x, y, z, out_dtype=jm.float16))
        jm.store(d[1], (0, 0), jm.mad(x, y, jm.convert(z, jm.float16), out_dtype=jm.float32))

    # The sums are exact in float32, and most are not in float16.
    a, b = whole_numbers(rng, (16, 16), np.float16, 50), whole_numbers(rng, (16, 8), np.float16, 50)
    c, d = whole_numbers(rng, (16, 8), np.float32, 1000), poisoned((2, 16, 8), np.float32)
    backend.run(both_ways, 1, a, b, c, d, also=OTHER_CHIPS)
    assert_same(d[0], exact(a, b, c).astype(np.float16), "float32 C and float16 D")
    assert_same(d[1], exact(a, b, c), "float16 C and float32 D")


def test_a_float16_accumulator_is_rounded_after_each_step(backend):
    a, b = np.zeros((16, 32), np.float16), np.ones((32, 8), np.float16)
    # 2048 + 1 rounds back to 2048, so two ones count only if they are in one step.
    a[0, [0, 1]] = a[1, [0, 16]] = 1
    d = multiply(backend, a, b, np.full((16, 8), 2048, np.float16))
    assert_same(d[:2], [[2050], [2048]])


def test_float32_is_not_multiplied_as_tf32_unless_asked(backend):
    a, b = np.eye(16, 32, dtype=np.float32), np.full((32, 8), 2049, np.float32)
    b[1] = 2051  # rounding would give 2052
    c = np.zeros((16, 8), np.float32)
    assert_same(multiply(backend, a, b, c), b[:16], "the float32 product")
    assert_same(multiply(backend, a, b, c, tf32=True), b[:16] - 1, "the tf32 product")


def test_float64_is_a_chain_of_fmas_in_ascending_k(backend, rng):
    a, b, c = (rng.standard_normal(shape) for shape in ((16, 32), (32, 8), (16, 8)))
    expected = c.copy()
    for i, j, k in np.ndindex(16, 8, 32):
        expected[i, j] = Fraction(a[i, k]) * Fraction(b[k, j]) + Fraction(expected[i, j])
    assert_same(multiply(backend, a, b, c), expected)


@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16, jm.float32], ids=str)
def test_real_numbers_are_accurate_and_their_bits_do_not_depend_on_strides(backend, rng, dtype):
    a, b = (rng.standard_normal(shape).astype(dtype.numpy) for shape in ((16, 32), (32, 8)))
    c = rng.standard_normal((16, 8), np.float32)
    a[3, 5], b[7, 2] = np.inf, np.nan
    first = multiply(backend, a, b, c)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(first, exact(a, b, c), atol=2e-5, rtol=0)
    for layout in LAYOUTS[1:]:
        d = multiply(backend, *(arranged(x, layout) for x in (a, b, c)), layout=layout)
        assert_same(d, first, f"the product of {layout} arrays")


def near_the_limits(rng):
    """Operands for which many partial sums leave int32, and some come back."""
    a, b = random_bits(rng, (16, 64), np.int8), random_bits(rng, (64, 8), np.int8)
    room = rng.integers(0, 20000, (16, 8))
    return a, b, np.where(rng.random((16, 8)) < 0.5, INT32_MIN + room, INT32_MAX - room).astype(np.int32)


def test_saturate_clamps_once_for_the_call(backend, rng):
    a, b, c = near_the_limits(rng)
    d = multiply(backend, a, b, c, saturate=True, also=OTHER_CHIPS)
    assert_same(d, np.clip(exact(a, b, c), INT32_MIN, INT32_MAX))


@jm.kernel
def pinned(a, b, c, d, row: jm.Const, k: jm.Const):
    x = jm.load(a, (0, 0), (row.m, k), use="a", dtype=row.a)
    y = jm.load(b, (0, 0), (k, row.n), use="b", dtype=row.b)
    z = jm.load(c, (0, 0), (row.m, row.n))
    jm.store(d, (0, 0), jm.mad(x, y, z, out_dtype=row.d, saturate=row.saturate, instruction=row))


@pytest.mark.parametrize("backend", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_pinned_instruction_clamps_after_each_of_its_steps(backend, rng):
    name = "mma.sync.aligned.m16n8k16.row.col.satfinite.s32.s8.s8.s32"
    row = next(row for row in jm.instructions("sm_90") if row.name == name)
    a, b, c = near_the_limits(rng)
    d = poisoned(c.shape, np.int32)
    backend.run(pinned, 1, a, b, c, d, row, 64)
    expected = c
    for k in range(0, 64, 16):
        expected = np.clip(exact(a[:, k : k + 16], b[k : k + 16], expected), INT32_MIN, INT32_MAX)
    assert (expected != np.clip(exact(a, b, c), INT32_MIN, INT32_MAX)).any()
    assert_same(d, expected)


def test_ragged_sizes(backend, rng):
    @jm.kernel
    def gemm(a, b, d):
        row, col = 16 * jm.group_id(0), 16 * jm.group_id(1)
        acc = jm.fill(0, (16, 16), jm.int32)
        for k in range(0, a.shape[1], 32):
            x, y = jm.load(a, (row, k), (16, 32), use="a"), jm.load(b, (k, col), (32, 16), use="b")
            acc = jm.mad(x, y, acc)
        jm.store(d, (row, col), acc)

    for m, n, k in (8, 64, 64), (1, 64, 64), (0, 64, 64), (5, 3, 0), (37, 21, 75):
        a, b, _ = operands(rng, (m, n, k), jm.int8, jm.int8, jm.int32)
        d = poisoned((m, n), np.int32)
        backend.run(gemm, (jm.cdiv(m, 16), jm.cdiv(n, 16)), arranged(a, "row-major"), b, d)
        assert_same(d, exact(a, b, np.int32(0)), f"({m}, {k}) @ ({k}, {n})")
        assert_margin_intact(d)
