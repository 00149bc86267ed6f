"""`exp`, `exp2`, `log`, `log2`, `tanh` and `erf`, in the kernel language so that targets agree on the bits.

None has a branch or a table, and the float32 ones have no division, since they run in matmul's epilogue.
The coefficients, highest power first, are the output of `tools/fit_elementary.py`.
"""

from __future__ import annotations

from math import inf, nan
from typing import Any

from jointmatrix.dtypes import float32, float64, int32, int64
from jointmatrix.language.matrices import convert
from jointmatrix.language.scalars import bitcast, fma

# The fit's own error is at most 0.05 ulp.
EXP32 = (
    0.0013823214, 0.008368824, 0.04166824, 0.1666652, 0.49999994,
)  # fmt: skip
# The fit's own error is at most 0.03 ulp.
EXP64 = (
    2.5005890274175966e-08, 2.763054108471972e-07, 2.75575682778788e-06, 2.4801492254629784e-05,
    0.00019841269526586978, 0.0013888888944483136, 0.00833333333348526, 0.04166666666652666,
    0.16666666666666427, 0.5000000000000011,
)  # fmt: skip
# The fit's own error is at most 0.07 ulp.
EXP2_32 = (
    0.00015197099, 0.0013391305, 0.009619001, 0.05550359, 0.24022643, 0.6931472,
)  # fmt: skip
# The fit's own error is at most 0.05 ulp.
EXP2_64 = (
    4.450471043269723e-10, 7.0737628489786535e-09, 1.0178083178659716e-07, 1.321543541240134e-06,
    1.525273381451004e-05, 0.00015403530456821097, 0.0013333558146371184, 0.009618129107594384,
    0.0555041086648223, 0.2402265069591013, 0.6931471805599453,
)  # fmt: skip
# The fit's own error is at most 0.07 ulp.
LOG32 = (
    -0.07622862, 0.12908499, -0.13244689, 0.14181219, -0.16608763, 0.20002, -0.250016, 0.33333325,
    -0.49999988,
)  # fmt: skip
# The fit's own error is at most 0.01 ulp.
LOG64 = (
    0.14795583087277345, 0.1531408984282235, 0.18183562659239333, 0.22222198608584784, 0.2857142874199744,
    0.3999999999941674, 0.6666666666666734,
)  # fmt: skip
# The fit's own error is at most 0.21 ulp.
TANH32_NEAR = (
    -0.005233587, 0.02019273, -0.05359535, 0.13329625, -0.33333212,
)  # fmt: skip
# The fit's own error is at most 1.55 ulp.
TANH32_DECAY = (
    -0.2652748, 0.6703765, -1.3334118, 1.9999658, -1.9999994,
)  # fmt: skip
# The fit's own error is at most 0.15 ulp.
TANH32_FAR = (
    0.89094734, -1.6774657, 1.9494492, -1.9958266, 1.9998376, -1.9999979,
)  # fmt: skip
# The fit's own error is at most 0.03 ulp.
TANH64_NEAR = (
    4.993966828749162e-06, -2.760154710124196e-05, 8.876747782315183e-05, -0.00023528117159758065,
    0.0005887717106914322, -0.0014555496708555614, 0.003592083601705787, -0.008863230878000497,
    0.021869488224741936, -0.053968253955994284, 0.1333333333330905, -0.33333333333333165,
)  # fmt: skip
# The fit's own error is at most 0.02 ulp.
ERF32_NEAR = (
    7.846108e-05, -0.0008007878, 0.005188074, -0.026853692, 0.11283583, -0.37612626, 0.12837917,
)  # fmt: skip
# The fit's own error is at most 0.21 ulp.
ERF32_FAR = (
    -2.355738e-05, 1.0469837e-05, 0.0013630413, -0.005546153, -0.0036841356, 0.050790723, 0.0043281,
    -0.41548568, 0.6297695,
)  # fmt: skip
# The fit's own error is at most 0.12 ulp.
ERF64_NEAR = (
    -7.768521344226053e-10, 1.3704646759971525e-08, -1.6204719429909507e-07, 1.6446902624902088e-06,
    -1.4924691638710384e-05, 0.00012055292359555988, -0.000854832588223462, 0.005223977604946923,
    -0.026866170642932893, 0.11283791670942667, -0.3761263890318346, 0.12837916709551256,
)  # fmt: skip
# The fit's own error is at most 0.21 ulp.
ERF64_FAR = (
    -2.297501651267761e-14, 9.697085100491986e-13, -1.7573474248826064e-11, 1.7407601915623288e-10,
    -9.59475735710703e-10, 2.296945744518234e-09, 2.2169290354680056e-09, -7.034489031059599e-09,
    -1.4016732774942337e-07, 2.658381373332696e-07, 3.624195100290835e-06, -9.501507864106897e-06,
    -7.340269655441442e-05, 0.00029611489851046546, 0.0007767953004421094, -0.004930829850406435,
    -0.004030979477361987, 0.05089054942413129, 0.004315721726879344, -0.41548532216163453,
    0.6297695139034098,
)  # fmt: skip

LOG2_E = 1.4426950408889634
LN2 = 0.6931471805599453
# What is left of each after rounding it to each type.
LOG2_E_REST32 = 1.9259629911266175e-08
LOG2_E_REST64 = 2.0355273740931033e-17
LN2_REST32 = -1.904654299957768e-09
LN2_REST64 = 2.3190468138462996e-17

# Adding one of these rounds a small number to an integer, and leaves that in the low bits of the sum.
ROUNDER32 = 1.5 * 2**23
ROUNDER64 = 1.5 * 2**52

SQRT_HALF_BITS32 = 0x3F3504F3
SQRT_HALF_BITS64 = 0x3FE6A09E667F3BCD

TANH_SPLIT = 0.6875


def polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def with_sign32(magnitude: Any, x: Any) -> Any:
    return bitcast(bitcast(magnitude, int32) | (bitcast(x, int32) & -(2**31)), float32)


def with_sign64(magnitude: Any, x: Any) -> Any:
    return bitcast(bitcast(magnitude, int64) | (bitcast(x, int64) & -(2**63)), float64)


def exp32(x: Any) -> Any:
    """2^n exp(r), where x = n ln 2 + r. 2^n comes as two factors, so each is normal at both ends."""
    x = min(max(x, -104.0), 89.0)
    rounder = ROUNDER32 + 2 * 127  # with the exponent bias of both factors
    shifted = fma(x, LOG2_E, rounder)
    n = shifted - rounder
    r = fma(n, -LN2_REST32, fma(n, -LN2, x))
    both = bitcast(shifted, int32)
    half = both >> 1
    mantissa = polynomial(r, (*EXP32, 1.0, 1.0))
    return mantissa * bitcast(half << 23, float32) * bitcast((both - half) << 23, float32)


def exp64(x: Any) -> Any:
    """As `exp32`."""
    x = min(max(x, -746.0), 710.0)
    rounder = ROUNDER64 + 2 * 1023
    shifted = fma(x, LOG2_E, rounder)
    n = shifted - rounder
    r = fma(n, -LN2_REST64, fma(n, -LN2, x))
    both = bitcast(shifted, int64)
    half = both >> 1
    mantissa = polynomial(r, (*EXP64, 1.0, 1.0))
    return mantissa * bitcast(half << 52, float64) * bitcast((both - half) << 52, float64)


def exp2_32(x: Any) -> Any:
    """2^n 2^r, where n is the nearest whole number. No result is subnormal, so n is added to the exponent."""
    x = 128.0 if x > 128.0 else x
    shifted = x + ROUNDER32
    mantissa = polynomial(x - (shifted - ROUNDER32), (*EXP2_32, 1.0))
    result = bitcast(bitcast(mantissa, int32) + (bitcast(shifted, int32) << 23), float32)
    zero_or_nan = 0.0 if x < 0.0 else x
    return result if x >= -126.0 else zero_or_nan


def exp2_64(x: Any) -> Any:
    """2^n 2^r, with 2^n in two factors as in `exp32`."""
    x = min(max(x, -1076.0), 1024.0)
    rounder = ROUNDER64 + 2 * 1023
    shifted = x + rounder
    both = bitcast(shifted, int64)
    half = both >> 1
    mantissa = polynomial(x - (shifted - rounder), (*EXP2_64, 1.0))
    return mantissa * bitcast(half << 52, float64) * bitcast((both - half) << 52, float64)


def log_edges(x: Any, result: Any) -> Any:
    """`result` for a finite positive `x`, and the logarithm of any other."""
    result = result if x < inf else x
    result = -inf if x == 0 else result
    return nan if x < 0 else result


def split32(x: Any) -> Any:
    """n and f, where x = 2^n (1 + f) and 1 + f is within a factor of sqrt(2) from 1."""
    subnormal = x < 2.0**-126
    bits = bitcast(x * 2.0**23 if subnormal else x, int32)
    n = (bits - SQRT_HALF_BITS32) >> 23
    f = bitcast(bits - (n << 23), float32) - 1.0
    return convert(n - 23 if subnormal else n, float32), f


def split64(x: Any) -> Any:
    subnormal = x < 2.0**-1022
    bits = bitcast(x * 2.0**52 if subnormal else x, int64)
    n = (bits - SQRT_HALF_BITS64) >> 52
    f = bitcast(bits - (n << 52), float64) - 1.0
    return convert(convert(n - 52 if subnormal else n, int32), float64), f


def log32(x: Any) -> Any:
    """n ln 2 + log(1 + f)."""
    n, f = split32(x)
    return log_edges(x, fma(n, LN2, fma(f * polynomial(f, LOG32), f, f)))


def log_series64(f: Any) -> Any:
    """s and t with log(1 + f) = f + s t. That is 2 atanh(s) for s = f / (2 + f), whose series is short."""
    s = f / (2.0 + f)
    z = s * s
    # 2 s = f - s f, which keeps the rounding of s out of the leading term.
    return s, fma(z, polynomial(z, LOG64), -f)


def log64(x: Any) -> Any:
    n, f = split64(x)
    s, t = log_series64(f)
    return log_edges(x, fma(n, LN2, fma(n, LN2_REST64, fma(s, t, f))))


def log2_32(x: Any) -> Any:
    """n + log(1 + f) / ln 2, which is exact for a power of two."""
    n, f = split32(x)
    tail = f * fma(f * polynomial(f, LOG32), LOG2_E, LOG2_E_REST32)
    return log_edges(x, n + fma(f, LOG2_E, tail))


def log2_64(x: Any) -> Any:
    n, f = split64(x)
    s, t = log_series64(f)
    return log_edges(x, n + fma(f, LOG2_E, fma(s * t, LOG2_E, f * LOG2_E_REST64)))


def tanh32(x: Any) -> Any:
    """A polynomial in x near 0; elsewhere (1 - u) / (1 + u), as a polynomial in u = exp(-2 |x|)."""
    a, z = abs(x), x * x
    near = fma(z * polynomial(z, TANH32_NEAR), a, a)
    clamped = min(a, 10.0)
    shifted = fma(clamped, -2 * LOG2_E, ROUNDER32)
    r = fma(shifted - ROUNDER32, LN2 / 2, clamped)
    mantissa = polynomial(r, (*TANH32_DECAY, 1.0))
    u = bitcast(bitcast(mantissa, int32) + (bitcast(shifted, int32) << 23), float32)
    far = polynomial(u, (*TANH32_FAR, 1.0))
    return with_sign32(far if a > TANH_SPLIT else near, x)


def tanh64(x: Any) -> Any:
    a, z = abs(x), x * x
    near = fma(z * polynomial(z, TANH64_NEAR), a, a)
    far = 1.0 - 2.0 / (exp64(a + a) + 1.0)
    return with_sign64(far if a > TANH_SPLIT else near, x)


def erf_magnitude(a: Any, near: tuple[float, ...], far: tuple[float, ...], end: float) -> Any:
    """Past 1, the fourth root of erfc is flat enough for a polynomial. Past `end`, erf rounds to 1."""
    small = fma(polynomial(a * a, near), a, a)
    root = polynomial(min(a, end) - 1.0, far)
    square = root * root
    large = fma(-square, square, 1.0)
    return large if a > 1.0 else small


def erf32(x: Any) -> Any:
    return with_sign32(erf_magnitude(abs(x), ERF32_NEAR, ERF32_FAR, 4.0), x)


def erf64(x: Any) -> Any:
    return with_sign64(erf_magnitude(abs(x), ERF64_NEAR, ERF64_FAR, 6.0), x)
