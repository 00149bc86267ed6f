"""Python's numbers and sizes keep their values where they meet a narrow type."""

import itertools

import numpy as np
import pytest
from support import assert_same, poisoned

import jointmatrix as jm

ARITHMETIC = (
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x // y,
    lambda x, y: x % y,
    lambda x, y: min(x, y),
    lambda x, y: max(x, y),
    lambda x, y: x < y,
)
FLOATING = (*ARITHMETIC[:3], lambda x, y: x / y, *ARITHMETIC[5:], lambda x, y: x == y)


@jm.kernel
def both_ways(functions: jm.Const, x, given, known: jm.Const, out):
    for i in range(x.shape[0]):
        for n, number in enumerate(given + known):
            for f, function in enumerate(functions):
                out[i, n, f, 0], out[i, n, f, 1] = function(x[i], number), function(number, x[i])


def tabulated(functions, values, numbers):
    table = [[[(f(x, y), f(y, x)) for f in functions] for y in numbers] for x in values]
    return np.array(table, object)


@pytest.mark.thorough(but="checker|-uint8")
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_a_narrow_integer_and_a_number_give_pythons_result(backend, dtype):
    x = np.array([np.iinfo(dtype).min or 1, 70, np.iinfo(dtype).max], dtype)
    given, known = (-(2**40), 4), (4, -1, 1030, 70000)
    out = poisoned((3, 6, len(ARITHMETIC), 2), np.int64)
    backend.run(both_ways, 1, ARITHMETIC, x, given, known, out)
    assert_same(out, tabulated(ARITHMETIC, x.tolist(), given + known))


@pytest.mark.thorough(but="checker|-float16")
@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16], ids=str)
def test_a_16_bit_float_and_a_number_round_only_their_result(backend, dtype):
    x = np.array([7000, 0.001, -60000, 2048, np.inf]).astype(dtype.numpy)
    given, known = (70000, 1e-8), (1e5, 2049)
    out = poisoned((5, 4, len(FLOATING), 2), np.float64)
    backend.run(both_ways, 1, FLOATING, x, given, known, out)
    with np.errstate(over="ignore"):
        assert_same(out, tabulated(FLOATING, x.astype(float).tolist(), given + known).astype(dtype.numpy))


def test_sizes_and_indices_do_not_wrap(backend):
    @jm.kernel
    def look_up(labels, table, wide, halves, out):
        label, n, m = labels[0], wide.shape[0], table.shape[0]
        out[0], out[1], out[2] = table[label * n + 2], table[label * 4 + 2], max(label, m)
        out[3] = jm.fma(label, m, n)
        out[4] = 1 << label // 7
        out[5] = (label if n > 4 else m) + 1
        out[6] = sum([label, label, label, label])
        total, last = 0, label
        for i in range(n):
            total += labels[0]
            last = last + 100 * i
        out[7], out[8] = total, last
        half, size = halves[0], wide.shape[1]
        out[9] = half / size
        out[10] = half / (half if n > 4 else size)
        out[11] = half / (label * 1000)
        out[12] = jm.fma(half, -9, size)

    out, wide = poisoned(13, np.float64), np.zeros((4, 70000), np.int8)
    backend.run(look_up, 1, np.uint8([70]), np.arange(1030), wide, np.float16([7000]), out)
    assert_same(out, [282, 282, 1030, 72104, 1024, 1031, 280, 280, 670, *[np.float16(0.1)] * 3, 7000])


def test_a_matrix_keeps_its_type_only_with_a_constant_that_it_holds(backend):
    @jm.kernel
    def mix(x, n, out):
        m = jm.load(x, (0, 0), (8, 8))
        for i, result in enumerate([m * 4, m * n, m + 1000, max(m, 257 * n)]):
            jm.store(out[i], (0, 0), result)

    out = poisoned((4, 8, 8), np.int32)
    backend.run(mix, 1, np.full((8, 8), 70, np.uint8), 4, out)
    assert_same(out, np.reshape([280 % 256, 280, 1070, 1028], (4, 1, 1)))


def test_a_number_that_a_narrow_type_holds_leaves_the_type_alone():
    @jm.kernel
    def types(bytes, halves, n, out):
        b, h = jm.load(bytes, (0, 0), (8, 8)), jm.load(halves, (0, 0), (8, 8))
        kept = (
            jm.apply(lambda v: max(v, 0) // 2 % 7, b),
            jm.apply(lambda v: (v ^ (1 << n)) >> n if v else 0, b),
            jm.apply(lambda v: v * n if v else n, h),
            jm.apply(lambda v: v if v else -1e9, h),
        )
        for i, m in enumerate(kept):
            out[i] = m.dtype == (b.dtype, h.dtype)[i // 2]

    out = np.zeros(4, bool)
    types[1](np.ones((8, 8), np.int8), np.ones((8, 8), np.float16), 3, out)
    assert out.all()


def test_a_hook_on_float16_takes_its_number_whole(backend):
    scale = 1e5
    with backend.holding(np.float16([[0.001]]), np.float16([[1]])) as (a, b):
        for hook in lambda v: v * 1e5, lambda v: v * scale:
            assert jm.to_device(jm.matmul(a, b, on_a=hook), "cpu") == np.float16(100.06)


def test_a_constant_that_32_bits_do_not_hold_widens_them(backend):
    out, known = poisoned((1, 2, len(ARITHMETIC), 2), np.int64), (2**40, -5)
    backend.run(both_ways, 1, ARITHMETIC, np.uint32([7]), (), known, out)
    assert_same(out, tabulated(ARITHMETIC, [7], known))


def test_an_argument_of_64_bits_stays_positive(backend):
    functions = (
        lambda x, y: x >> 1,
        lambda x, y: x >> abs(y),
        lambda x, y: (int(x) >> 60) - 100,
        lambda x, y: (x & 255) - 300,
        lambda x, y: x + abs(y),
        lambda x, y: x // abs(y),
        lambda x, y: x // -7,
        lambda x, y: y // x,
        lambda x, y: x % y,
        lambda x, y: y % x,
        lambda x, y: x / y,
        *ARITHMETIC[5:],
    )

    @jm.kernel
    def each(x, y, narrow, out):
        for f, function in enumerate(functions):
            out[0, f], out[1, f] = function(x, y), function(x, narrow[0])

    for x, y in itertools.product([2**63, 2**64 - 11], [3, -5]):
        out = poisoned((2, len(functions)), np.float64)
        backend.run(each, 1, x, y, np.int8([y]), out)
        expected = [float(function(x, y)) for function in functions]
        assert_same(out[0], expected)
        np.testing.assert_allclose(out[1], expected, 1e-7)  # its quotient is a float32


def test_inverting_any_boolean_negates_it(backend):
    @jm.kernel
    def invert(x, flag, known: jm.Const, out):
        for i, value in enumerate([x[0] > 0, x.shape[0] > 0, jm.group_id(0) > 0, flag, known]):
            out[i] = 10 if ~value else ~value

    out = poisoned(5, np.int64)
    backend.run(invert, 1, np.ones(1), True, True, out)
    assert_same(out, [0, 0, 10, 0, 0])
