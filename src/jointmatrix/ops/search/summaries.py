"""What a scan makes of a block of its product: each query's best rank, or its number of hits.

On NVIDIA's chips a lane holds every eighth column. It sums up those on its own. On Hopper, it first asks by
a linear test whether any can matter. That costs as little as Hamming's minimum, and most blocks end there.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import not_before
from jointmatrix.dtypes import float32, int32
from jointmatrix.language import apply, bitcast, convert, fma, reduce, where
from jointmatrix.language.private import columns, unrolled
from jointmatrix.ops.search.metrics import MAX_BITS, Metric
from jointmatrix.ops.search.order import mark
from jointmatrix.ops.search.ranks import (
    ABSENT,
    WORST,
    Scoring,
    is_hit,
    least_margin,
    margin,
    rank_of,
    score_of,
)

_STRIDE = 8
_SLACK = 2**-20  # more than the roundings of a screen


def _by_lanes(function: Any, both: Any, terms: Any, *others: Any) -> Any:
    """`function(some of both, their terms, *others)` for each row and each column of the first eight."""
    count = both.shape[1] // _STRIDE
    parts = [columns(x, i * _STRIDE, _STRIDE) for x in (both, terms) for i in unrolled(count)]
    return apply(lambda *x: function(x[:count], x[count : 2 * count], *x[2 * count :]), *parts, *others)


def _knocked_out(entrants: Any) -> Any:
    """The one whose first two numbers are the largest fraction. To compare costs less than to divide."""
    if len(entrants) == 1:
        return entrants[0]
    x, y = _knocked_out(entrants[: len(entrants) // 2]), _knocked_out(entrants[len(entrants) // 2 :])
    return x if x[0] * y[1] > y[0] * x[1] else y


def _best_rank(boths: Any, terms: Any, own: Any, config: Any, is_rare: bool = False) -> Any:
    """An absent row counts as one that shares no bit. Those past the end come last, and so lose that tie."""
    metric, dtype, own = config.scoring.metric, config.compared_in, max(own, 1)
    if dtype is float32:
        # The order is that of `both / (own + theirs)`. A count's bits are a subnormal float, in proportion to
        # it, which NVIDIA's chips multiply at twice the rate of integers.
        # A rare branch shares no conversion with another, which would be made before both.
        totals = [convert(y + own, dtype) if is_rare else convert(y, dtype) + own for y in terms]
        top, total = _knocked_out([(bitcast(x, dtype), y) for x, y in zip(boths, totals)])
        rank = rank_of(bitcast(top, int32), own, total - own, metric)
        rank = rank if total < ABSENT // 2 else 0
    else:

        def entrant(both: Any, term: Any) -> Any:
            both, theirs = both if term < ABSENT else 0, max(term, 1) if term < ABSENT else 1
            x, y = convert(both, dtype), convert(theirs, dtype)
            if metric.kind == "cosine":
                return x * x, y, both, theirs
            return x, metric.alpha * convert(own, dtype) + metric.beta * y, both, theirs

        _, _, both, theirs = _knocked_out([entrant(x, y) for x, y in zip(boths, terms)])
        rank = rank_of(both, own, theirs, metric)
    return WORST if config.filtered and min(*terms) >= ABSENT else rank


def screen_of(bounds: Any, metric: Metric) -> Any:
    """A row whose rank is better than the bound has `slope * both - theirs >= alpha / beta * own`.

    Without a bound, the slope is a NaN, whose bits are above any number's.
    """
    score = max(score_of(min(bounds, 0), metric) * (1 - _SLACK), 2.0**-100)
    slope = (1 / score - 1) * (metric.shared / metric.beta) + (1 + metric.alpha / metric.beta)
    slope = bitcast(min(slope * (1 + _SLACK), 4.0 * MAX_BITS), int32)
    return bitcast(where(bounds < WORST, slope, 2**31 - 1), float32)


def marks_hits(scoring: Scoring) -> bool:
    """Whether Hopper's scans say where in a block its hits are."""
    return scoring.hits and scoring.metric.kind != "cosine"


def summary(both: Any, own: Any, terms: Any, test: Any, config: Any, screen: Any = None) -> Any:
    """A column with the number of hits in each row of `both`, or its best rank.

    A query's own bits add the same to all its distances, so their order needs none. Rows that do not pass
    a `screen` may count as absent.
    """
    scoring, metric = config.scoring, config.scoring.metric

    def hits(boths: Any, terms: Any, least: Any) -> Any:
        margins = [margin(x, y, test, scoring) for x, y in zip(boths, terms)]
        if max(*margins) < least:
            return convert(0, int32)
        least = not_before(least)  # keeps the branch
        return sum([mark(i * _STRIDE) if x >= least else convert(0, int32) for i, x in enumerate(margins)])

    def may_be_better(boths: Any, terms: Any, own: Any, slope: Any) -> Any:
        """As subnormal floats, counts need no conversion, and the results are rounded to whole numbers."""
        least, share = max(own, 1), metric.alpha / metric.beta * (1 - _SLACK)
        if metric.alpha != metric.beta:
            least = convert(min(convert(least, float32) * share, MAX_BITS), int32)
        margins = [fma(bitcast(x, float32), slope, -bitcast(y, float32)) for x, y in zip(boths, terms)]
        return max(*[bitcast(x, int32) for x in margins]) >= least

    def screened_rank(boths: Any, terms: Any, own: Any, slope: Any) -> Any:
        if may_be_better(boths, terms, own, slope):
            return _best_rank(boths, terms, own, config, is_rare=True)
        return convert(WORST, metric.rank_type)

    def rank(x: Any, own: Any, term: Any) -> Any:
        return where(term < ABSENT, rank_of(x, own, term, metric), WORST)

    if config.screens and marks_hits(scoring):
        return reduce(_by_lanes(hits, both, terms, least_margin(own, test, scoring)), "sum", 1)
    if scoring.hits:
        passes = apply(lambda x, y, z: convert(is_hit(x, y, z, test, scoring), int32), both, own, terms)
        return reduce(passes, "sum", 1)
    if metric.kind == "hamming":
        return reduce(terms - 2 * both, "min", 1)
    if screen is not None:
        return reduce(_by_lanes(screened_rank, both, terms, own, screen), "min", 1)
    if config.compared_in is not None:
        return reduce(_by_lanes(lambda x, y, z: _best_rank(x, y, z, config), both, terms, own), "min", 1)
    return reduce(apply(rank, both, own, terms), "min", 1)
