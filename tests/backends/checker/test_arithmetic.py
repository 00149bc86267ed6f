"""The checker's arithmetic, against Python's exact numbers."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from support import assert_same, random_bits

import jointmatrix as jm
from jointmatrix.backends.checker import scalars
from jointmatrix.backends.checker.fused import fma
from jointmatrix.dtypes import BY_NAME, limits


@pytest.fixture(autouse=True)
def _as_in_a_launch():
    with np.errstate(all="ignore"):
        yield


def exact_fma(a, b, c, dtype):
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact, info = Fraction(a) * Fraction(b) + Fraction(c), np.finfo(dtype)
    if exact == 0:
        return a * b + c
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(abs(exact) / unit) * unit
    return (math.inf if size > Fraction(float(info.max)) else float(size)) * (1 if exact > 0 else -1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_rounds_once(rng, dtype):
    info, count = np.finfo(dtype), 1500
    edges = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, info.max, -info.max, info.smallest_subnormal]
    a, b = rng.standard_normal((2, count)).astype(dtype)
    # A product just short of half a unit of c: rounding it first makes a tie, which goes the wrong way.
    odd = (1 + info.eps * rng.integers(0, 99, count)).astype(dtype) * np.sign(a)
    near = info.eps * rng.integers(1, 9, count)
    cases = [
        np.array(list(product(edges, repeat=3)), dtype).T,
        random_bits(rng, (3, count), dtype),
        [a, b, -a * b],
        [a * info.tiny, b, -a * b * info.tiny],
        [a, b, np.ldexp(odd, rng.integers(-120, 60, count))],
        [1 + near, (1 - near) * info.eps / 2 * np.sign(b), odd],
    ]
    operands = np.concatenate(cases, axis=1).astype(dtype)
    expected = np.array([exact_fma(*case, dtype) for case in operands.T.tolist()], dtype)
    assert_same(fma(*operands), expected, inputs=operands)
    assert_same([fma(*case) for case in operands.T[::7]], expected[::7])


def edge_values(dtype):
    if dtype.is_float:
        values = [0.0, -0.0, 1.5, -2.5, 1e-40, 2.0**31, 2.0**63, -(2.0**63), 2.0**64, np.inf, -np.inf, np.nan]
    else:
        low, high = limits(dtype)
        values = [x for x in (0, 1, -1, 3, -7, dtype.bits - 1, dtype.bits, low, high) if low <= x <= high]
    return np.array(values, dtype.numpy)


@pytest.mark.parametrize("name", ["int8", "uint16", "int32", "int64", "uint64", "float32", "float64"])
def test_a_scalar_gives_what_a_lane_does(name):
    """NumPy has separate code for its scalars, and the language's tests mostly reach the one for arrays."""
    dtype = BY_NAME[name]
    x, y = (grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    binary = "add sub mul min max lt le eq ne " + (
        "div" if dtype.is_float else "floordiv mod shl shr and or xor"
    )
    unary = "neg abs " + ("sqrt rint" if dtype.is_float else "popcount")
    for names, operands in (binary, (x, y)), (unary, (x,)):
        for operation in names.split():
            function = scalars.FUNCTIONS[operation]
            one_by_one, at_once = np.array(list(map(function, *operands))), function(*operands)
            assert one_by_one.dtype == at_once.dtype
            assert_same(one_by_one, at_once, operation, operands)
    for other in (x for x in BY_NAME.values() if x.bits >= 8):
        results = [scalars.cast(value, other) for value in x]
        assert all(isinstance(result, other.numpy.type) for result in results)
        assert_same(results, scalars.cast(x, other), f"the cast to {other}", [x])


@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16, jm.float32])
def test_moving_a_scalar_keeps_the_payload_of_a_nan(dtype):
    @jm.kernel
    def move(x, out):
        out[0, 0] = x[0]
        jm.store(out, (1, 0), jm.fill(x[0], (1, 8), dtype))
        for i in jm.parallel(8):
            out[2, i] = x[0] if i % 2 == 0 else out[0, 0]

    signalling = scalars.bits_of(np.array([np.inf], dtype.numpy)) + 1
    out = np.zeros((3, 8), dtype.numpy)
    with jm.emulate("sm_90", check=True):
        move[1](signalling.view(dtype.numpy), out)
    assert (scalars.bits_of(out[1:]) == signalling).all()


@jm.kernel
def multiply(a, b, d, row: jm.Const, k: jm.Const):
    x, y = jm.load(a, (0, 0), (16, k), use="a"), jm.load(b, (0, 0), (k, 8), use="b")
    total = jm.mad(x, y, jm.load(d, (0, 0), (16, 8)), instruction=row, saturate=row.saturate)
    jm.store(d, (0, 0), total)


def mma(target, suffix):
    return next(row for row in jm.instructions(target) if row.name == "mma.sync.aligned." + suffix)


def test_a_saturating_row_clamps_after_each_of_its_steps():
    a, b, d = np.ones((16, 32), np.int8), np.ones((32, 8), np.int8), np.full((16, 8), 2**31 - 5, np.int32)
    b[16:] = -1
    for k, expected in (32, 2**31 - 5), (16, 2**31 - 17):
        with jm.emulate("sm_80"):
            multiply[1](a, b, d, mma("sm_80", f"m16n8k{k}.row.col.satfinite.s32.s8.s8.s32"), 32)
        assert (d == expected).all()


def test_hopper_keeps_one_more_bit_than_ampere():
    """Each product is 2 ** -25 of c: Ampere cuts them all off, and Hopper adds all sixteen."""
    a, b = np.full((16, 16), 2.0**-12, np.float16), np.full((16, 8), 2.0**-13, np.float16)
    for target, expected in ("sm_80", 1), ("sm_90", 1 + 2.0**-21):
        d = np.ones((16, 8), np.float32)
        with jm.emulate(target):
            multiply[1](a, b, d, mma(target, "m16n8k16.row.col.f32.f16.f16.f32"), 16)
        assert (d == expected).all()
