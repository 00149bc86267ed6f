"""`convert`, `bitcast`, `apply` and `reduce` on matrices."""

import numpy as np
import pytest
from support import OTHER_CHIPS, assert_same, poisoned, random_bits, whole_numbers

import jointmatrix as jm

USES = ("a", "b", "accumulator")
SHAPE = (8, 24)
WIDTHS = (jm.int8, jm.float16, jm.float32, jm.float64)


@pytest.mark.thorough(but="cpu|checker|-a-float16|-b-int8|accumulator-float64")
@pytest.mark.parametrize("source", WIDTHS, ids=str)
@pytest.mark.parametrize("use", USES)
def test_convert_to_every_use_and_width(backend, rng, source, use):
    @jm.kernel
    def convert(x, outs):
        matrix = jm.load(x, (0, 0), SHAPE, use=use)
        for out in outs:
            for u, new_use in enumerate(USES):
                jm.store(out[u], (0, 0), jm.convert(matrix, out.dtype, use=new_use))

    x = (rng.permutation(8 * 24) - 96).reshape(SHAPE).astype(source.numpy)
    outs = tuple(poisoned((3, *SHAPE), dtype) for dtype in WIDTHS)
    backend.run(convert, 1, x, outs)
    for out in outs:
        for u, new_use in enumerate(USES):
            assert_same(out[u], x, f"{source} {use!r} as {out.dtype} {new_use!r}")


@pytest.mark.thorough(but="cpu|checker|float16")
@pytest.mark.parametrize(("operand", "total"), [(jm.float16, jm.float32), (jm.int8, jm.int32)], ids=str)
def test_a_product_feeds_the_next_as_either_operand(backend, rng, operand, total):
    @jm.kernel
    def chain(a, b, d):
        x, y = jm.load(a, (0, 0), (32, 32), use="a"), jm.load(b, (0, 0), (32, 32), use="b")
        zero = jm.fill(0, (32, 32), total)
        first = jm.mad(x, y, zero)
        jm.store(d[0], (0, 0), jm.mad(jm.convert(first, operand, use="a"), y, zero))
        jm.store(d[1], (0, 0), jm.mad(x, jm.convert(first, operand, use="b"), zero))
        jm.store(d[2], (0, 0), jm.mad(jm.convert(y, use="a"), jm.convert(x, use="b"), zero))

    a, b = whole_numbers(rng, (2, 32, 32), np.int64, reach=1)
    d = poisoned((3, 32, 32), total)
    backend.run(chain, 1, a.astype(operand.numpy), b.astype(operand.numpy), d, also=OTHER_CHIPS)
    assert_same(d[0], a @ b @ b, "an accumulator as A")
    assert_same(d[1], a @ a @ b, "an accumulator as B")
    assert_same(d[2], b @ a, "A as B and B as A")


def test_bitcast(backend, rng):
    @jm.kernel
    def flip_bits(halves, bytes_, out):
        bits = jm.bitcast(jm.load(halves, (0, 0), SHAPE, use="a"), jm.uint16)
        jm.store(out[0], (0, 0), jm.bitcast(bits ^ (1 << 14), jm.float16))
        jm.store(out[1], (0, 0), bits)
        unsigned = jm.bitcast(jm.load(bytes_, (0, 0), SHAPE, use="b"), jm.uint8)
        jm.store(out[2], (0, 0), jm.bitcast(unsigned ^ (1 << 7), jm.int8))

    halves, bytes_ = random_bits(rng, SHAPE, np.float16), random_bits(rng, SHAPE, np.int8)
    halves[0, 0] = bytes_[0, 0] = 1
    out = poisoned((3, *SHAPE), np.float32)
    backend.run(flip_bits, 1, halves, bytes_, out)
    assert_same(out[0], (halves.view(np.uint16) ^ (1 << 14)).view(np.float16), "float16 with bit 14 flipped")
    assert_same(out[1], halves.view(np.uint16), "the bits of float16")
    assert_same(out[2], bytes_ ^ np.int8(-128), "int8 with bit 7 flipped")
    assert (out[0, 0, 0], out[2, 0, 0]) == (np.inf, -127)


@pytest.mark.thorough(but="checker|float16|cpu-int8")
@pytest.mark.parametrize("dtype", [jm.int8, jm.float16, jm.float64], ids=str)
def test_apply_sees_each_element_once_with_its_coordinates(backend, rng, dtype):
    shapes = ((8, 24), (24, 8), (1, 8), (8, 1))

    @jm.kernel
    def visit(x, seen, visits):
        for s, shape in enumerate(shapes):
            for u, use in enumerate(USES):

                def note(value, row, col):
                    seen[s, u, row, col] = value
                    jm.atomic_add(visits, (s, u, row, col), 1)
                    return value

                jm.apply(note, jm.load(x, (2, 3), shape, use=use), coords=True)

    x = whole_numbers(rng, (40, 40), dtype, reach=100)
    seen, visits = np.zeros((4, 3, 32, 32), dtype.numpy), np.zeros((4, 3, 32, 32), np.int32)
    backend.run(visit, 1, x, seen, visits)
    for s, (rows, cols) in enumerate(shapes):
        margin = ((0, 32 - rows), (0, 32 - cols))
        assert_same(visits[s], np.pad(np.ones((rows, cols)), margin), f"visits to {shapes[s]}, by use")
        assert_same(seen[s], np.pad(x[2 : 2 + rows, 3 : 3 + cols], margin), f"values of {shapes[s]}, by use")


def test_adding_one_to_a_half_accumulator_adds_it_once(backend):
    @jm.kernel
    def increment(out):
        jm.store(out, (0, 0), jm.apply(lambda x: x + 1, jm.fill(1, (16, 16), jm.float16)))

    out = poisoned((16, 16), np.float16)
    backend.run(increment, 1, out)
    assert_same(out, 2)


def test_apply_takes_and_returns_several_matrices_and_may_branch_loop_and_read(backend, rng):
    def describe(x, n, table):
        steps = 0
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        if x < 0:
            return table[steps % 5] * x, steps
        return jm.convert(x, jm.float32), -steps

    @jm.kernel
    def run(x, n, table, out):
        matrices = jm.load(x, (0, 0), SHAPE), jm.load(n, (0, 0), SHAPE)
        scaled, steps = jm.apply(lambda x, n: describe(x, n, table), *matrices)
        jm.store(out[0], (0, 0), scaled)
        jm.store(out[1], (0, 0), steps)

    def collatz(n):
        return 0 if n <= 1 else 1 + collatz(n // 2 if n % 2 == 0 else 3 * n + 1)

    x, n = rng.standard_normal(SHAPE).astype(np.float16), rng.integers(0, 100, SHAPE, np.int32)
    table, out = rng.standard_normal(5, np.float32), poisoned((2, *SHAPE), np.float32)
    backend.run(run, 1, x, n, table, out)
    steps = np.vectorize(collatz)(n)
    assert_same(out[0], np.where(x < 0, table[steps % 5] * x, x), "the first result")
    assert_same(out[1], np.where(x < 0, steps, -steps), "the second result")


@pytest.mark.parametrize("use", USES)
def test_operators_broadcast_axes_of_length_one(backend, rng, use):
    def formulas(x, row, col, one, number, larger):
        return x + row, x * col, row - col, x / one, larger(x, col), number - x, -abs(x), x > row

    @jm.kernel
    def combine(a, out, number):
        x, row = jm.load(a, (0, 0), (16, 24), use=use), jm.load(a, (16, 0), (1, 24), use=use)
        col, one = jm.load(a, (0, 24), (16, 1), use=use), jm.load(a, (16, 24), (1, 1), use=use)
        for i, result in enumerate(formulas(x, row, col, one, number, max)):
            jm.store(out[i], (0, 0), result)
        jm.store(out[8], (0, 0), jm.apply(lambda r, c, i, j: 100 * i + j, row, col, coords=True))

    a, out = rng.standard_normal((17, 25), np.float32), poisoned((9, 16, 24), np.float32)
    backend.run(combine, 1, a, out, 0.3)
    for i, expected in enumerate(formulas(a[:16, :24], a[16:, :24], a[:16, 24:], a[16, 24], 0.3, np.maximum)):
        assert_same(out[i], expected, f"formula {i}")
    assert_same(out[8], 100 * np.arange(16)[:, None] + np.arange(24), "the coordinates")


def folded(x, combine, axis):
    """The order of `reduce`: the upper part is folded onto the largest power of two below the length."""
    x = np.moveaxis(x, axis, 0).copy()
    while len(x) > 1:
        half = 1 << (len(x) - 1).bit_length() - 1
        x[: len(x) - half] = combine(x[: len(x) - half], x[half:])
        x = x[:half]
    return np.moveaxis(x, 0, axis)


KINDS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


@pytest.mark.parametrize(
    ("dtype", "shape", "use"),
    [
        (jm.float32, (16, 64), "accumulator"),
        (jm.float32, (24, 40), "accumulator"),
        (jm.float32, (24, 8), "b"),
        (jm.float64, (8, 24), "a"),
        (jm.float32, (1, 24), "accumulator"),
        (jm.int32, (8, 24), "a"),
    ],
    ids=str,
)
def test_reduce_has_one_order(backend, rng, dtype, shape, use):
    kinds = tuple(KINDS)

    @jm.kernel
    def reduce(x, down, across, whole, centred):
        t = jm.group_id(0)
        matrix = jm.load(x[t], (0, 0), shape, use=use)
        for i, kind in enumerate(kinds):
            jm.store(down[t, i], (0, 0), jm.reduce(matrix, kind, 0))
            jm.store(across[t, i], (0, 0), jm.reduce(matrix, kind, axis=1))
        jm.store(whole[t], (0, 0), jm.reduce(jm.reduce(matrix, "sum", 1), "sum", 0))
        jm.store(centred[t], (0, 0), matrix - jm.reduce(matrix, "max", 0) - jm.reduce(matrix, "min", 1))

    if dtype.is_float:
        # With one sign throughout, padding that joined in as zeros would show in the maximum or minimum.
        x = rng.lognormal(0, 3, (3, *shape)).astype(dtype.numpy)
        x[1] *= -1
        x[2, 0, 5], x[2, -1, 2] = np.nan, -np.inf
    else:
        x = random_bits(rng, (3, *shape), dtype)
    shapes = (3, 1, shape[1]), (3, shape[0], 1), (1, 1), shape
    down, across, whole, centred = (poisoned((3, *each), dtype) for each in shapes)
    backend.run(reduce, 3, x, down, across, whole, centred)
    with np.errstate(invalid="ignore"):
        for i, (kind, combine) in enumerate(KINDS.items()):
            assert_same(down[:, i], folded(x, combine, 1), f"{kind} along axis 0")
            assert_same(across[:, i], folded(x, combine, 2), f"{kind} along axis 1")
        assert_same(whole, folded(folded(x, np.add, 2), np.add, 1), "the sum of all")
        assert_same(centred, x - x.max(1, keepdims=True) - x.min(2, keepdims=True), "the broadcast results")


@pytest.mark.thorough(but="-int8")
@pytest.mark.parametrize(("dtype", "value"), [(np.int8, 100), (np.uint8, 255), (np.int16, -30000)])
def test_a_sum_of_narrow_integers_does_not_wrap(backend, dtype, value):
    @jm.kernel
    def total(x, out):
        m = jm.load(x, (0, 0), (8, 8))
        jm.store(out, (0, 0), jm.reduce(m, "sum", 0))
        jm.store(out, (1, 0), jm.reduce(m, "sum", 1).T)

    out = poisoned((2, 8), np.int32)
    backend.run(total, 1, np.full((8, 8), value, dtype), out)
    assert_same(out, 8 * value)
