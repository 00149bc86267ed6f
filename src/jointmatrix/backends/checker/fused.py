"""`a * b + c` with one rounding, which NumPy lacks.

The method is Boldo and Melquiond's: a sum that is rounded to odd can be rounded again without harm.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

_SPLITTER = 2.0**27 + 1  # cuts a float64 into two halves whose products are exact
# Factors within 2 ** ±400, and an addend below 2 ** 900, keep every partial result in float64's range.
_SAFE_FACTOR = 2.0**400
_SAFE_ADDEND = 2.0**900


def fma(a: Any, b: Any, c: Any) -> Any:
    """On float32 or float64 arrays or scalars, which broadcast."""
    if c.dtype == np.float32:
        return _add_to_odd(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    return _fma64(a, b, c)


def _two_sum(x: Any, y: Any) -> tuple[Any, Any]:
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _add_to_odd(x: Any, y: Any) -> Any:
    """The sum if it is exact or not finite; otherwise its neighbour whose last bit is set."""
    total, error = _two_sum(x, y)
    inexact = abs(error) > 0
    overshot = inexact & ((error < 0) != (total < 0))
    return (total.view(np.int64) - overshot | inexact).view(np.float64)


def _split(x: Any) -> tuple[Any, Any]:
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


def _is_safe(factor: Any) -> Any:
    return (abs(factor) < _SAFE_FACTOR) & ((abs(factor) > 1 / _SAFE_FACTOR) | (factor == 0))


def _fma64(a: Any, b: Any, c: Any) -> Any:
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = _two_sum(product, c)
    rest = _add_to_odd(total_error, product_error)
    result = np.where(rest == 0, total, total + rest)  # adding a zero would lose the sign of -0

    unsafe = ~(_is_safe(a) & _is_safe(b) & (abs(c) < _SAFE_ADDEND))
    if unsafe.any():
        operands = (np.broadcast_to(x, result.shape)[unsafe].tolist() for x in (a, b, c))
        result[unsafe] = list(map(_fma_of_fractions, *operands))
    return result[()]


def _fma_of_fractions(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
