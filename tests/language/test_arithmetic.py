"""Scalar arithmetic, against Python's exact integers and fractions."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import OTHER_CHIPS, assert_same, numpy_type, poisoned, random_bits

import jointmatrix as jm

INTEGERS = (jm.int8, jm.uint8, jm.int16, jm.uint16, jm.int32, jm.uint32, jm.int64, jm.uint64)
FLOATS = (jm.float16, jm.bfloat16, jm.float32, jm.float64)


def wrapped(numbers, dtype):
    return np.array([int(number) % 2**64 for number in numbers], np.uint64).astype(dtype.numpy)


def nearest(number, dtype):
    """An exact number rounded once, ties to even. Infinities and NaN stay as they are."""
    if isinstance(number, float) and (number == 0 or not math.isfinite(number)):
        return number
    info, size = ml_dtypes.finfo(dtype.numpy), abs(Fraction(number))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(size / unit) * unit
    result = math.inf if size >= 2**info.maxexp else float(size)
    return -result if number < 0 else result


def as_python(array):
    with np.errstate(invalid="ignore"):
        return (array if array.dtype.kind in "iu" else array.astype(np.float64)).tolist()


def edge_integers(dtype):
    top = 2 ** (dtype.bits - 1)
    return wrapped([0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, 65, top - 1, top, top + 1], dtype)


def edge_floats(dtype):
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, 0.5, 1, 1.5, 2.5, 3, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)]).astype(dtype.numpy)


def all_pairs(edges, others):
    """Each edge with each edge, then the other values in pairs."""
    half = len(others) // 2
    x, y = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    return np.concatenate([x, others[:half]]), np.concatenate([y, others[half:]])


@jm.kernel
def tabulate(functions: jm.Const, x, y, out):
    for i in jm.parallel(x.shape[0]):
        for f, function in enumerate(functions):
            out[f, i] = function(x[i], y[i])


EXACT = {
    "+": lambda x, y: x + y,
    "-": lambda x, y: x - y,
    "*": lambda x, y: x * y,
    "negation": lambda x, y: -x,
    "abs": lambda x, y: abs(x),
}
COMPARISONS = {
    "<": lambda x, y: x < y,
    "<=": lambda x, y: x <= y,
    ">": lambda x, y: x > y,
    ">=": lambda x, y: x >= y,
    "==": lambda x, y: x == y,
    "!=": lambda x, y: x != y,
    "not": lambda x, y: not x,
}
BITWISE = {
    "&": lambda x, y: x & y,
    "|": lambda x, y: x | y,
    "^": lambda x, y: x ^ y,
    "~": lambda x, y: ~x,
    "min": lambda x, y: min(x, y),
    "max": lambda x, y: max(x, y),
    "// 4": lambda x, y: x // 4,
    "% 8": lambda x, y: x % 8,
    "// 7": lambda x, y: x // 7,
}


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(backend, rng, dtype):
    bits = dtype.bits
    cases = {name: (function, function) for name, function in (EXACT | COMPARISONS | BITWISE).items()} | {
        "//": (lambda x, y: x // y, lambda x, y: x // y if y else 0),
        "%": (lambda x, y: x % y, lambda x, y: x % y if y else 0),
        "<<": (lambda x, y: x << y, lambda x, y: x << y if 0 <= y < bits else 0),
        ">>": (lambda x, y: x >> y, lambda x, y: x >> (y if 0 <= y < bits else bits)),
        "popcount": (lambda x, y: jm.popcount(x), lambda x, y: (x % 2**bits).bit_count()),
    }
    x, y = all_pairs(edge_integers(dtype), random_bits(rng, 128, dtype))
    # A wider output shows a result that did not wrap in its own type.
    out = poisoned((len(cases), len(x)), np.int64)
    backend.run(tabulate, 1, tuple(function for function, _ in cases.values()), x, y, out)
    for result, (name, (_, reference)) in zip(out, cases.items()):
        assert_same(result, wrapped(map(reference, x.tolist(), y.tolist()), dtype), name, (x, y))


def smaller(x, y):
    """NaN if either is, and -0 below +0."""
    return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_float_operation_rounds_once(backend, rng, dtype):
    def rounded(x):
        # float64 has more than twice the digits of the narrower types, so rounding twice does no harm.
        return np.array([nearest(number, dtype) for number in x.astype(np.float64).tolist()])

    cases = {name: (function, function) for name, function in (EXACT | COMPARISONS).items()} | {
        "not": (COMPARISONS["not"], lambda x, y: x == 0),
        "/": (lambda x, y: x / y, np.divide),
        "/ 3": (lambda x, y: x / 3, lambda x, y: x / 3),
        "x * y + x": (lambda x, y: x * y + x, lambda x, y: rounded(x * y) + x),
        "sqrt": (lambda x, y: jm.sqrt(x), lambda x, y: np.sqrt(x)),
        "rint": (lambda x, y: jm.rint(x), lambda x, y: np.rint(x)),
        "min": (lambda x, y: min(x, y), smaller),
        "max": (lambda x, y: max(x, y), lambda x, y: -smaller(-x, -y)),
    }
    others = np.concatenate([rng.standard_normal(300).astype(dtype.numpy), random_bits(rng, 100, dtype)])
    x, y = all_pairs(edge_floats(dtype), rng.permutation(others))
    out = poisoned((len(cases), len(x)), np.float64)
    backend.run(tabulate, 1, tuple(function for function, _ in cases.values()), x, y, out, also=OTHER_CHIPS)
    with np.errstate(all="ignore"):
        for result, (name, (_, reference)) in zip(out, cases.items()):
            assert_same(result, rounded(reference(x.astype(np.float64), y.astype(np.float64))), name, (x, y))


def test_fma_rounds_once(backend, rng):
    @jm.kernel
    def fuse(arrays):
        for x in arrays:
            for i in jm.parallel(x.shape[1]):
                x[3, i] = jm.fma(x[0, i], x[1, i], x[2, i])

    arrays = tuple(rng.standard_normal((4, 100)).astype(dtype.numpy) for dtype in FLOATS)
    for x, dtype in zip(arrays, FLOATS):
        x[2, :50] = -(x[0, :50] * x[1, :50])
        # The product is a tie, which an addend too small for a wider sum must break.
        info = ml_dtypes.finfo(dtype.numpy)
        x[:3, -1] = 1024 * (1 + float(info.eps)), 1.5, -float(info.smallest_subnormal)
    backend.run(fuse, 1, arrays)
    for x, dtype in zip(arrays, FLOATS):
        sums = [Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in as_python(x[:3].T)]
        assert_same(x[3], [nearest(total, dtype) for total in sums], f"fma of {dtype}", x[:3])


def hard_to_convert(rng, dtype):
    """The limits of each integer type, and numbers just either side of a tie of each float type."""
    numbers = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)]
    for top, digits, odd, step in itertools.product(
        (14, 30, 52, 62, 63), (8, 11, 24, 53), (1, 3), (-1, 0, 1)
    ):
        numbers.append(2**top + (odd << max(0, top - digits)) + step)
    numbers += [-number for number in numbers]
    if dtype.is_integer:
        return np.concatenate([wrapped(numbers, dtype), edge_integers(dtype), random_bits(rng, 50, dtype)])
    numbers = [float(number) for number in numbers] + [0.99, -0.99, 127.9, -128.9, 255.9, 65519.99, 65520.0]
    for tie in 1 + 2**-8, 1 + 2**-11, 2.0**-25, 3 * 2.0**-25, 2.0**-134, 2.0**-150:
        numbers += [tie * (1 + step) for step in (0, 2**-23, -(2**-23), 2**-50, -(2**-50))]
    with np.errstate(over="ignore"):
        return np.concatenate(
            [np.array(numbers).astype(dtype.numpy), edge_floats(dtype), random_bits(rng, 50, dtype)]
        )


def converted(number, dtype):
    if dtype.is_float:
        return nearest(number, dtype)
    info = np.iinfo(dtype.numpy)
    if isinstance(number, float):
        return 0 if math.isnan(number) else int(min(max(number, info.min), info.max))
    return (number - info.min) % 2**dtype.bits + info.min


@jm.kernel
def convert_to_each(x, outs):
    for i in jm.parallel(x.shape[0]):
        for out in outs:
            out[i] = jm.convert(x[i], out.dtype)


@pytest.mark.parametrize("source", INTEGERS + FLOATS, ids=str)
def test_conversion_to_every_type(backend, rng, source):
    x = hard_to_convert(rng, source)
    outs = tuple(poisoned(len(x), dtype) for dtype in (*INTEGERS, *FLOATS, np.bool_))
    backend.run(convert_to_each, 1, x, outs, also=("sm_75",) if source in (jm.bfloat16, jm.float64) else ())
    for out, dtype in zip(outs, INTEGERS + FLOATS):
        expected = np.array([converted(number, dtype) for number in as_python(x)], dtype.numpy)
        assert_same(out, expected, f"{source} to {dtype}", (x,))
    assert_same(outs[-1], [number != 0 for number in as_python(x)], f"{source} to bool", (x,))


def test_round_to_tf32(backend, rng):
    @jm.kernel
    def round_all(x, out):
        jm.store(out[0], (0, 0), jm.round_to_tf32(jm.load(x, (0, 0), (8, 16), use="a")))
        for i in jm.parallel(8 * 16):
            out[1, i // 16, i % 16] = jm.round_to_tf32(x[i // 16, i % 16])

    known = {
        0x3F801000: 0x3F800000,  # a tie, down to even
        0x3F803000: 0x3F804000,  # a tie, up to even
        0x3F801001: 0x3F802000,
        0x80001000: 0x80000000,
        0x7F7FFFFF: 0x7F800000,
        0xFF800000: 0xFF800000,
        0x7F800001: 0x7FC00000,  # a NaN stays one, though its payload is in the bits that go
        0x7FFFFFFF: 0x7FC00000,
    }
    x = rng.standard_normal((8, 16), np.float32)
    mantissa, exponent = np.frexp(x)
    expected = np.ldexp(np.rint(mantissa * 2**11), exponent - 11)
    x.view(np.uint32)[0, :8], expected.view(np.uint32)[0, :8] = list(known), list(known.values())
    out = poisoned((2, 8, 16), np.float32)
    backend.run(round_all, 1, x, out, also=OTHER_CHIPS)
    assert_same(out, expected, inputs=(x.view(np.uint32),))


def test_promotion_is_pytorchs():
    torch = pytest.importorskip("torch")
    names = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
    types = (np.bool_, *(getattr(jm, name) for name in names[1:]))
    tensors = [torch.ones(1, dtype=getattr(torch, name)) for name in names]
    formulas = (lambda x, y: x * y, lambda x, y: x / y, lambda x, y: x * 2 + y, lambda x, y: x * 2.5 + y)

    @jm.kernel
    def type_of_each(x, arrays, out):
        for j, y in enumerate(arrays):
            for f, formula in enumerate(formulas):
                dtype = formula(jm.fill(1, (8, 8), x.dtype), y[0]).dtype
                for n, array in enumerate(arrays):
                    if dtype == array.dtype:
                        out[f, j] = n

    out = np.full((len(formulas), len(names), len(names)), -1)
    arrays = tuple(np.ones(1, numpy_type(dtype)) for dtype in types)
    with jm.emulate("cpu", check=True):  # the types are the front end's, and this spares LLVM
        for i, x in enumerate(arrays):
            type_of_each[1](x, arrays, out[:, i])
    for f, i, j in np.ndindex(out.shape):
        expected = formulas[f](tensors[i], tensors[j]).dtype
        assert out[f, i, j] == names.index(str(expected).removeprefix("torch.")), (f, names[i], names[j])


def test_scalar_arguments_keep_their_values(backend):
    @jm.kernel
    def keep(values, integers, floats):
        for i, value in enumerate(values):
            integers[i] = value
            floats[i] = value

    values = (
        True,
        -(2**63),
        2**53 + 1,
        0.1,
        np.int8(-5),
        np.uint32(2**32 - 1),
        np.float16(0.1),
        np.float32(2.7),
    )
    integers, floats = poisoned(len(values), np.int64), poisoned(len(values), np.float64)
    backend.run(keep, 1, values, integers, floats)
    assert_same(integers, [int(value) for value in values], "as int64")
    assert_same(floats, [float(value) for value in values], "as float64")
