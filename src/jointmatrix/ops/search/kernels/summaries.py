"""What a scan makes of a block of its product: each query's best rank, or its number of hits.

On NVIDIA's chips a lane holds every eighth column, so a function of those is one lane's work. It first asks
by a linear test whether any of them can matter. That costs as little as Hamming's minimum, and most
blocks end there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jointmatrix.dtypes import DType, float32, int32
from jointmatrix.language import Matrix, Scalar, apply, bitcast, convert, fma, reduce, where
from jointmatrix.ops.search.kernels.order import mark
from jointmatrix.ops.search.kernels.scores import (
    ABSENT,
    MAX_BITS,
    WORST,
    Metric,
    Scoring,
    Test,
    is_hit,
    least_margin,
    margin,
    rank_of,
    score_of,
)

_STRIDE = 8
_SLACK = 2**-20  # more than the roundings of a screen
Scalars = Sequence[Scalar]


class Summary(NamedTuple):
    scoring: Scoring
    compared_in: DType | None = None  # the type of two similarities' cross products; None to divide
    filtered: bool = False  # absent rows may stand among the others
    marked: bool = False  # hits are summed as `order.mark`


def summarise(both: Matrix, own: Matrix, terms: Matrix, test: Test, screen: Matrix, how: Summary) -> Matrix:
    """A column with the number of hits in each row of `both`, or its best rank.

    A query's own bits add the same to all its distances, so their order needs none. Rows that do not pass
    a `screen` may count as absent.
    """
    scoring, metric = how.scoring, how.scoring.metric

    def marks(boths: Scalars, terms: Scalars, least: Scalar) -> Scalar:
        if max(*[margin(x, y, test, scoring) for x, y in zip(boths, terms)]) < least:
            return convert(0, int32)
        hits = [margin(x, y, test, scoring) >= least for x, y in zip(boths, terms)]
        return sum([mark(i * _STRIDE) if hit else convert(0, int32) for i, hit in enumerate(hits)])

    def best_rank(boths: Scalars, terms: Scalars, own: Scalar, slope: Scalar = None) -> Scalar:
        if slope is not None and not _passes_screen(boths, terms, own, slope, metric):
            return convert(WORST, metric.rank_type)
        return _best_rank(boths, terms, own, how, is_rare=slope is not None)

    def rank(x: Scalar, own: Scalar, term: Scalar) -> Scalar:
        return where(term < ABSENT, rank_of(x, own, term, metric), WORST)

    if how.marked:
        return reduce(_by_lanes(marks, both, terms, least_margin(own, test, scoring)), "sum", 1)
    if scoring.hits:
        hits = apply(lambda x, y, z: convert(is_hit(x, y, z, test, scoring), int32), both, own, terms)
        return reduce(hits, "sum", 1)
    if metric.kind == "hamming":
        return reduce(terms - 2 * both, "min", 1)
    if how.compared_in is None:
        return reduce(apply(rank, both, own, terms), "min", 1)
    return reduce(_by_lanes(best_rank, both, terms, own, *([] if screen is None else [screen])), "min", 1)


def _by_lanes(function: Callable[..., Scalar], both: Matrix, terms: Matrix, *others: Matrix) -> Matrix:
    """`function(some of both, their terms, *others)` for each row and each column of the first eight."""
    count = both.shape[1] // _STRIDE
    parts = [x[:, i * _STRIDE : (i + 1) * _STRIDE] for x in (both, terms) for i in range(count)]
    return apply(lambda *x: function(x[:count], x[count : 2 * count], *x[2 * count :]), *parts, *others)


def _largest_fraction(items: Sequence[Scalars]) -> Scalars:
    """The item whose first two numbers give the largest quotient. To compare costs less than to divide."""
    if len(items) == 1:
        return items[0]
    x, y = _largest_fraction(items[: len(items) // 2]), _largest_fraction(items[len(items) // 2 :])
    return x if x[0] * y[1] > y[0] * x[1] else y


def _best_rank(boths: Scalars, terms: Scalars, own: Scalar, how: Summary, is_rare: bool) -> Scalar:
    """An absent row counts as one that shares no bit. Those past the end come last, and so lose that tie."""
    metric, dtype, own = how.scoring.metric, how.compared_in, max(own, 1)
    if dtype is float32:
        # The order is that of `both / (own + theirs)`. A count's bits are a subnormal float, in proportion to
        # it, which NVIDIA's chips multiply at twice the rate of integers.
        # A rare branch shares no conversion with another, which would be made before both.
        totals = [convert(y + own, dtype) if is_rare else convert(y, dtype) + own for y in terms]
        top, total = _largest_fraction([(bitcast(x, dtype), y) for x, y in zip(boths, totals)])
        rank = rank_of(bitcast(top, int32), own, total - own, metric)
        rank = rank if total < ABSENT // 2 else 0
    else:

        def fraction(both: Scalar, term: Scalar) -> Scalars:
            both, theirs = both if term < ABSENT else 0, max(term, 1) if term < ABSENT else 1
            x, y = convert(both, dtype), convert(theirs, dtype)
            if metric.kind == "cosine":
                return x * x, y, both, theirs
            return x, metric.alpha * convert(own, dtype) + metric.beta * y, both, theirs

        _, _, both, theirs = _largest_fraction([fraction(x, y) for x, y in zip(boths, terms)])
        rank = rank_of(both, own, theirs, metric)
    return WORST if how.filtered and min(*terms) >= ABSENT else rank


def screen_of(bounds: Matrix, metric: Metric) -> Matrix:
    """A row whose rank is better than the bound has `slope * both - theirs >= alpha / beta * own`.

    Without a bound, the slope is a NaN, whose bits are above any number's.
    """
    score = max(score_of(min(bounds, 0), metric) * (1 - _SLACK), 2.0**-100)
    slope = (1 / score - 1) * (metric.shared / metric.beta) + (1 + metric.alpha / metric.beta)
    slope = bitcast(min(slope * (1 + _SLACK), 4.0 * MAX_BITS), int32)
    return bitcast(where(bounds < WORST, slope, 2**31 - 1), float32)


def _passes_screen(boths: Scalars, terms: Scalars, own: Scalar, slope: Scalar, metric: Metric) -> Scalar:
    """As subnormal floats, counts need no conversion, and the results are rounded to whole numbers."""
    least, share = max(own, 1), metric.alpha / metric.beta * (1 - _SLACK)
    if metric.alpha != metric.beta:
        least = convert(min(convert(least, float32) * share, MAX_BITS), int32)
    margins = [fma(bitcast(x, float32), slope, -bitcast(y, float32)) for x, y in zip(boths, terms)]
    return max(*[bitcast(x, int32) for x in margins]) >= least
