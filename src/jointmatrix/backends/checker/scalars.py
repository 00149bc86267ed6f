"""The IR's scalar arithmetic. An operand is a NumPy scalar, or an array with one value for each lane.

The caller silences NumPy's floating-point warnings.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jointmatrix.backends.checker.fused import fma
from jointmatrix.dtypes import BY_NUMPY, DType, float16, float32, limits, unsigned
from jointmatrix.isa import ex2


def bits_of(x: Any) -> Any:
    return x.view(unsigned(8 * x.itemsize).numpy)


def select(condition: Any, x: Any, y: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, x, y)
    return x if condition else y


def canonical(x: Any) -> Any:
    """A float16 or float32 with every bit set but the sign where it is NaN. Other types stay as they are."""
    if x.dtype not in (float16.numpy, float32.numpy) or not (wrong := x != x).any():
        return x
    bits = bits_of(x)
    return select(wrong, bits.dtype.type(np.iinfo(bits.dtype).max >> 1), bits).view(x.dtype)


def flushed(x: Any) -> Any:
    """A float32 with zeros of their signs for subnormals."""
    return select(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


def _minimum(x: Any, y: Any) -> Any:
    if x.dtype.kind != "f":
        return np.minimum(x, y)
    return select(x == y, (bits_of(x) | bits_of(y)).view(x.dtype), np.minimum(x, y))


def _maximum(x: Any, y: Any) -> Any:
    if x.dtype.kind != "f":
        return np.maximum(x, y)
    return select(x == y, (bits_of(x) & bits_of(y)).view(x.dtype), np.maximum(x, y))


def _popcount(x: Any) -> Any:
    return np.bitwise_count(bits_of(x)).astype(x.dtype)


def _exp2(x: Any) -> Any:
    fixed = (np.fmin(np.abs(x), 256) * 2**23).astype(np.int64)
    fixed = np.where(np.signbit(x), -fixed - (fixed % 2**23 != 0), fixed)
    c0, c1, c2 = np.array([ex2.C0, ex2.C1, ex2.C2])[:, fixed >> 17 & 63]
    t = fixed % 2**17
    fraction = (c0 << 13) + ex2.BIAS + c1 * t + c2 * ex2.truncated_square(t) >> 15
    bits = fraction + ((fixed >> 23) + 127 << 23)
    bits = np.where(bits < 2**23, 0, np.minimum(bits, 0x7F800000))
    return np.where(x != x, 0x7FFFFFFF, bits).astype(np.int32).view(np.float32)[()]


# NumPy's own rules for a zero divisor and for a shift count out of range are the IR's.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "abs": operator.abs,
    "min": _minimum, "max": _maximum, "div": operator.truediv, "sqrt": np.sqrt, "rint": np.rint, "fma": fma,
    "floordiv": operator.floordiv, "mod": operator.mod, "shl": operator.lshift, "shr": operator.rshift,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "popcount": _popcount,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne, "select": select,
    "exp2": _exp2,
}  # fmt: skip


def cast(x: Any, dtype: DType) -> Any:
    """The IR's `cast`. To and from a smaller float, it goes through float32."""
    if x.dtype == dtype.numpy:
        return x
    if (source := BY_NUMPY[x.dtype]).is_small_float or dtype.is_small_float:
        x = canonical(x.astype(np.float32)) if source.is_float8 else x.astype(np.float32)
    if dtype.is_small_float and dtype is not float16:
        rounded = bits_of(
            (x.clip(-dtype.largest, dtype.largest) if dtype.is_float8 else x).astype(dtype.numpy)
        )
        return select(x != x, rounded.dtype.type(dtype.nan_bits), rounded).view(dtype.numpy)
    if x.dtype.kind == "f" and dtype.is_integer:
        return _saturate(x.astype(np.float64), dtype)
    return x.astype(dtype.numpy)


def _saturate(x: Any, dtype: DType) -> Any:
    low, high = limits(dtype)
    too_high = x >= float(high + 1)  # a power of two, where float64 may not hold `high` itself
    inside = select(too_high | (x != x), np.float64(0), np.maximum(x, float(low)))
    return select(too_high, dtype.numpy.type(high), inside.astype(dtype.numpy))


def combine(kind: str, dtype: DType, x: Any, y: Any) -> Any:
    """One step of `reduce` or `atomic`, which may also be on 16-bit floats."""
    if dtype.is_small_float:
        return cast(FUNCTIONS[kind](cast(x, float32), cast(y, float32)), dtype)
    return FUNCTIONS[kind](x, y)
