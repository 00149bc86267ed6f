"""Scores, in the kernel language. Each follows from the bits in `both` rows, the query's `own` and the row's.

A rank is an integer that orders scores, the best first: a Hamming distance as it is, or the negated bits of
a similarity. An item is a rank and an index, and the lower index wins a tie.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.dtypes import DType, float32, int32
from jointmatrix.language import bitcast, convert, fma, sqrt, where
from jointmatrix.ops.search.metrics import Metric

WORST = 2**31 - 1  # the rank of a row that does not count
NO_ROW = -1  # its index
ABSENT = 2**29  # its term in a scan for the nearest: farther from a query than any other row
_RECIPROCAL = 0x7EF311C7  # less a float32's bits, these are the bits of its reciprocal, within 6%


class Scoring(NamedTuple):
    """What a scan makes of each block of rows: its best rank, or else its number of hits."""

    metric: Metric
    hits: bool
    term_type: DType  # of `row_term`


def small_quotient(top: Any, bottom: Any) -> Any:
    """`top / bottom`, for whole float32 numbers up to 2**12. Division would branch for each element."""
    inverse = bitcast(_RECIPROCAL - bitcast(bottom, int32), float32)
    for _ in (1, 2, 3):
        inverse = fma(fma(-bottom, inverse, 1.0), inverse, inverse)
    near = top * inverse
    return fma(fma(-bottom, near, top), inverse, near)


def exact_score(both: Any, own: Any, theirs: Any, metric: Metric) -> Any:
    """A similarity, in the metric's `score_type`."""
    both, own, theirs = [convert(x, metric.score_type) for x in (both, own, theirs)]
    if metric.kind == "cosine":
        return both * both / max(own * theirs, 1)
    top = float(metric.shared) * both
    bottom = max(top + float(metric.alpha) * (own - both) + float(metric.beta) * (theirs - both), 1)
    return small_quotient(top, bottom) if metric.score_type is float32 else top / bottom


def rank_of(both: Any, own: Any, theirs: Any, metric: Metric) -> Any:
    if metric.kind == "hamming":
        return own + theirs - 2 * both
    return -bitcast(exact_score(both, own, theirs, metric), metric.rank_type)


def score_of(rank: Any, metric: Metric) -> Any:
    if metric.kind == "hamming":
        return rank
    exact = bitcast(-rank, metric.score_type)
    return convert(sqrt(exact) if metric.kind == "cosine" else exact, float32)


def row_term(theirs: Any, counts: Any, test: Any, scoring: Scoring) -> Any:
    """A row's part in its scores. `counts` is None if all rows do.

    An empty row shares no bit, so its similarities stay 0 if it is said to have one.
    """
    dtype = scoring.term_type
    if not scoring.hits:
        term = convert(theirs, dtype)
        return term if counts is None else where(counts, term, convert(ABSENT, dtype))
    term = convert(theirs if scoring.metric.kind == "hamming" else max(theirs, 1), dtype) * convert(
        test.row, dtype
    )
    return term if counts is None else where(counts, term, convert(test.absent, dtype))


def margin(both: Any, term: Any, test: Any, scoring: Scoring) -> Any:
    """The side of a linear test that depends on the row."""
    return convert(both, scoring.term_type) * convert(test.scale, scoring.term_type) - term


def least_margin(own: Any, test: Any, scoring: Scoring) -> Any:
    dtype, own = scoring.term_type, own if scoring.metric.kind == "hamming" else max(own, 1)
    return convert(own, dtype) * convert(test.query, dtype) + convert(test.offset, dtype)


def is_hit(both: Any, own: Any, term: Any, test: Any, scoring: Scoring) -> Any:
    if scoring.metric.kind != "cosine":
        return margin(both, term, test, scoring) >= least_margin(own, test, scoring)
    both, own, scale = [convert(x, scoring.term_type) for x in (both, max(own, 1), test.scale)]
    return both * scale * both >= own * term


def precedes(x: Any, y: Any) -> Any:
    """Whether item `x` is better than item `y`."""
    return x[0] < y[0] or (x[0] == y[0] and x[1] < y[1])
