"""Turns a caller's metric and threshold into the whole numbers that the kernels compute with."""

from __future__ import annotations

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

from jointmatrix.dtypes import DType, float32, float64, int32, int64
from jointmatrix.ops.search.kernels.scores import Metric, Test

MAX_WEIGHT = 10**6
NAMES = ("hamming", "tanimoto", "dice", "cosine")
Number = float | Fraction | Decimal

# Two fractions with denominators up to 2**12 differ by more than 2**-24, so float32 keeps their order.
_FLOAT32_DENOMINATOR = 2**12
_SIMPLE_DENOMINATOR = 10**6


def _check_number(x: object, name: str) -> None:
    if isinstance(x, bool) or not isinstance(x, Real | Decimal):
        raise TypeError(f"{name} must be a number, not {x!r}")


@dataclass(frozen=True)
class Tversky:
    """The similarity `both / (both + alpha * only in the query + beta * only in the row)`, of set bits."""

    alpha: float
    beta: float

    def __post_init__(self) -> None:
        for name, weight in ("alpha", self.alpha), ("beta", self.beta):
            _check_number(weight, f"Tversky's {name}")
            if weight != weight or not 0 <= weight <= MAX_WEIGHT:
                raise ValueError(f"Tversky's {name} must be from 0 to {MAX_WEIGHT:,}, not {weight}")


def _weight(x: Number) -> Fraction:
    """To 12 decimals, unless it misses a simple fraction only by rounding, as `1 / 3` and `1 - 0.7` do."""
    typed = Fraction(str(x))
    simple = typed.limit_denominator(_SIMPLE_DENOMINATOR)
    if not typed or (simple and abs(simple - typed) <= 1e-15):
        return simple
    return Fraction(max(round(typed * 10**12), 1), 10**12)


def check_metric(metric: object) -> None:
    if not isinstance(metric, Tversky) and not (isinstance(metric, str) and metric in NAMES):
        raise ValueError(f"metric must be {', '.join(map(repr, NAMES))} or a jm.Tversky, not {metric!r}")


def read_metric(metric: str | Tversky, bits: int) -> Metric:
    if metric in ("hamming", "cosine"):
        return Metric("hamming", int32, int32) if metric == "hamming" else Metric("cosine", float64, int64)
    if isinstance(metric, Tversky):
        alpha, beta = _weight(metric.alpha), _weight(metric.beta)
        shared = math.lcm(alpha.denominator, beta.denominator)
        weights = int(alpha * shared), int(beta * shared), shared
    else:
        weights = 1, 1, 1 if metric == "tanimoto" else 2
    is_narrow = max(weights) * max(bits, 1) <= _FLOAT32_DENOMINATOR
    score_type, rank_type = (float32, int32) if is_narrow else (float64, int64)
    return Metric("tversky", score_type, rank_type, *weights)


def ranked_metric(metric: str | Tversky, bits: int) -> Metric:
    """For an op that orders scores. Two that differ do so by one part in `weight * bits ** 2` or more."""
    exact = read_metric(metric, bits)
    if max(exact.alpha, exact.beta, exact.shared) * bits**2 > 2**52:
        raise ValueError(
            f"the weights of {metric} have too many digits to rank rows of {bits:,} bits exactly; round them"
        )
    return exact


class Threshold(NamedTuple):
    test: Test
    dtype: DType  # holds both sides of the test


def _at_least(x: Fraction, order: int) -> Fraction:
    """The least fraction from `x` on whose denominator is at most `order`."""
    near = x.limit_denominator(order)
    if near >= x:
        return near
    top, bottom = near.as_integer_ratio()  # the next in the Farey sequence has a determinant of 1 with it
    denominator = order - (order + pow(top, -1, bottom)) % bottom
    return Fraction((1 + top * denominator) // bottom, denominator)


def read_threshold(threshold: Number, metric: Metric, bits: int) -> Threshold:
    _check_number(threshold, "threshold")
    if metric.is_distance:
        if not isinstance(threshold, int) and (not math.isfinite(threshold) or threshold != int(threshold)):
            raise ValueError(
                f"a Hamming threshold is a whole number of bits, not {threshold}; "
                "for a similarity, pass a metric such as 'tanimoto'"
            )
        if not 0 <= threshold <= bits:
            raise ValueError(
                f"a Hamming threshold must be from 0 to the rows' {bits:,} bits, not {int(threshold)}"
            )
        return Threshold(Test(2, 1, 1, -int(threshold), 3 * bits + 1), int32)
    if threshold != threshold or not 0 <= threshold <= 1:
        raise ValueError(f"a similarity's threshold must be from 0 to 1, not {threshold}")
    return _similarity_test(str(threshold), metric, max(bits, 1))


@lru_cache(maxsize=256)
def _similarity_test(typed: str, metric: Metric, bits: int) -> Threshold:
    """The threshold goes up to the next fraction that a score can be, whose terms are small."""
    least = Fraction(typed)
    if metric.kind == "cosine":
        top, bottom = _at_least(least**2, bits**2).as_integer_ratio()
        test, largest = Test(bottom, 0, top, 0, bottom * bits + 1), (bottom * bits + 1) * bits
    elif metric.alpha == metric.beta == 0:  # one shared bit gives a score of 1
        test, largest = Test(1, 0, 0, int(least > 0), bits + 1), bits + 1
    else:
        alpha, beta, shared = metric.alpha, metric.beta, metric.shared
        top, bottom = _at_least(least, max(alpha, beta, shared) * bits).as_integer_ratio()
        scale = shared * (bottom - top) + top * (alpha + beta)
        test, largest = Test(scale, top * alpha, top * beta, 0, 2 * scale * bits), 3 * scale * bits
    if largest >= 2**63:
        raise ValueError(
            f"the threshold {typed} has too many digits to be compared exactly with this metric, "
            f"on rows of {bits:,} bits; round it"
        )
    return Threshold(test, int32 if largest < 2**31 else int64)
