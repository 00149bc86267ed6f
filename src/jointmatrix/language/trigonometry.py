"""`sin` and `cos`, written in the kernel language so that targets agree on the bits.

Each writes |x| as n pi / 2 + r, and takes a polynomial in r. Small arguments subtract pi / 2 in three parts
(Cody and Waite's reduction). Large ones branch to a product with the bits of 2 / pi (Payne and Hanek's).
The tuples are the output of `tools/fit_elementary.py`.
"""

from __future__ import annotations

from math import inf, pi
from typing import Any

from jointmatrix.dtypes import float32, float64, int32, int64, uint64
from jointmatrix.frontend.flow import rarely
from jointmatrix.language.elementary import ROUNDER32, ROUNDER64, polynomial
from jointmatrix.language.matrices import convert
from jointmatrix.language.scalars import bitcast, fma

# The fit's own error is at most 0.07 ulp.
SIN32 = (
    -0.00019508234, 0.008332108, -0.16666654,
)  # fmt: skip
# The fit's own error is at most 0.04 ulp.
SIN64 = (
    1.589312775586302e-10, -2.5050695747760113e-08, 2.755731330041542e-06, -0.00019841269828703423,
    0.008333333333321074, -0.16666666666666627,
)  # fmt: skip
# The fit's own error is at most 0.00 ulp.
COS32 = (
    2.4430285e-05, -0.0013887299, 0.041666646, -0.5,
)  # fmt: skip
# The fit's own error is at most 0.00 ulp.
COS64 = (
    -1.1356021123859985e-11, 2.087565228527689e-09, -2.7557313821597485e-07, 2.4801587287608032e-05,
    -0.0013888888888871046, 0.04166666666666658, -0.5,
)  # fmt: skip
# The bits of 2 / pi, after 24 zeros.
TWO_OVER_PI_BITS = (
    0x000000A2F9836E4E, 0x441529FC2757D1F5, 0x34DDC0DB6295993C, 0x439041FE5163ABDE, 0xBBC561B7246E3A42,
    0x4DD2E006492EEA09, 0xD1921CFE1DEB1CB1, 0x29A73EE88235F52E, 0xBB4484E99C7026B4, 0x5F7E413991D63983,
    0x5339F49C845F8BBD, 0xF9283B1FF897FFDE, 0x05980FEF2F118B5A, 0x0A6D1F6D367ECF27, 0xCB09B74F463F669E,
    0x5FEA2D7527BAC7EB, 0xE5F17B3D0739F78A, 0x5292EA6BFB5FB11F, 0x8D5D0856033046FC,
)  # fmt: skip
LEADING_ZEROS = 24

# Each part is what is left of pi / 2 after those before it, rounded to the type.
HALF_PI32 = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
HALF_PI64 = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)

LARGE32, LARGE64 = 2.0**17, 2.0**30
LOW_HALF = 2**32 - 1


def reduce_small(a: Any, half_pi: tuple[float, ...], rounder: float, bits: Any) -> Any:
    """The low bits of n, and r, which is NaN for an `a` that is not finite."""
    shifted = fma(a, 2 / pi, rounder)
    n = shifted - rounder
    for part in half_pi:
        a = fma(n, -part, a)
    return convert(bitcast(shifted, bits), int32), a


def window(exponent: Any, count: int, words: tuple[int, ...]) -> Any:
    """2^exponent 2 / pi, modulo 4, as `count` words with the point after the first two bits."""
    start = exponent + (LEADING_ZEROS - 2)
    first, shift = start >> 6, convert(start & 63, uint64)
    chosen = [convert(word, uint64) for word in words[: count + 1]]
    for i in list(range(1, len(words) - count)):
        chosen = [convert(new, uint64) if first >= i else old for new, old in zip(words[i:], chosen)]
    return [(chosen[i] << shift) | (chosen[i + 1] >> (64 - shift)) for i in range(count)]


def nearest_quadrant(fixed: Any) -> Any:
    return convert((fixed + 2**61) >> 62, int32)


def reduce_large32(a: Any) -> Any:
    bits = bitcast(a, int32)
    mantissa = convert(bits & 2**23 - 1 | 2**23, uint64)
    high, low = window((bits >> 23) - 150, 2, TWO_OVER_PI_BITS[:4])
    fixed = mantissa * high + (mantissa * (low >> 32) >> 32)
    return nearest_quadrant(fixed), convert(
        convert(bitcast(fixed << 2, int64), float64) * (pi / 2**65), float32
    )


def high_product(x: Any, y: Any) -> Any:
    """The upper 64 bits of x y."""
    x0, x1, y0, y1 = x & LOW_HALF, x >> 32, y & LOW_HALF, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    return x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & LOW_HALF) >> 32)


def reduce_large64(a: Any) -> Any:
    bits = bitcast(a, uint64)
    mantissa = bits & 2**52 - 1 | 2**52
    first, second, third = window(convert(bits >> 52, int32) - 1075, 3, TWO_OVER_PI_BITS)
    carried = high_product(mantissa, third)
    low = mantissa * second + carried
    high = mantissa * first + high_product(mantissa, second) + convert(low < carried, uint64)
    quadrant = nearest_quadrant(high)
    high, low = high << 2 | low >> 62, low << 2
    is_negative = high >= 2**63
    high, low = (~high, ~low) if is_negative else (high, low)
    head = convert(high >> 11, float64) * 2.0**-53  # exact
    tail = convert(high << 53 | low >> 11, float64) * 2.0**-117
    r = fma(head, HALF_PI64[0], fma(tail, HALF_PI64[0], head * HALF_PI64[1]))
    return quadrant, -r if is_negative else r


def sine(n: Any, r: Any, odd: tuple[float, ...], even: tuple[float, ...]) -> Any:
    """sin(n pi / 2 + r)."""
    z = r * r
    sin, cos = fma(z * polynomial(z, odd), r, r), polynomial(z, (*even, 1.0))
    result = cos if n & 1 else sin
    return -result if n & 2 else result


def shifted_sine32(a: Any, quarters: Any) -> Any:
    """sin(a + quarters pi / 2). The branch comes last, so that only one value of each element outlives it."""

    def finish(n: Any, r: Any) -> Any:
        return sine(n + quarters, r, SIN32, COS32)

    small = finish(*reduce_small(a, HALF_PI32, ROUNDER32, int32))
    return rarely(LARGE32 <= a < inf, lambda: finish(*reduce_large32(a)), small)


def shifted_sine64(a: Any, quarters: Any) -> Any:
    def finish(n: Any, r: Any) -> Any:
        return sine(n + quarters, r, SIN64, COS64)

    small = finish(*reduce_small(a, HALF_PI64, ROUNDER64, int64))
    return rarely(LARGE64 <= a < inf, lambda: finish(*reduce_large64(a)), small)


def sin32(x: Any) -> Any:
    return shifted_sine32(abs(x), bitcast(x, int32) >> 30 & 2)


def sin64(x: Any) -> Any:
    return shifted_sine64(abs(x), convert(bitcast(x, int64) >> 62 & 2, int32))


def cos32(x: Any) -> Any:
    return shifted_sine32(abs(x), 1)


def cos64(x: Any) -> Any:
    return shifted_sine64(abs(x), 1)
