"""Each score follows from the bits in `both` rows, the query's `own` and the row's.

A rank is an integer that orders scores, the best first: a Hamming distance as it is, or the negated bits of
a similarity. An item is a rank and an index, and the lower index wins a tie.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, float32, int32
from jointmatrix.language import Array, Scalar, bitcast, convert, fma, sqrt, where

MAX_BITS = 2**24  # counts up to this are exact in float32
WORST = 2**31 - 1  # the rank of a row that does not count
NO_ROW = -1  # its index
ABSENT = 2**29  # its term in a scan for the nearest: farther from a query than any other row
_RECIPROCAL = 0x7EF311C7  # less a float32's bits, these are the bits of its reciprocal, within 6%


Item = tuple[Scalar, Scalar]


class Items(NamedTuple):
    """Dense arrays of one shape."""

    ranks: Array
    indices: Array


class Metric(NamedTuple):
    """Tanimoto and Dice are of the kind "tversky". Its score is the quotient of `shared * both` and
    `shared * both + alpha * only in the query + beta * only in the row`."""

    kind: str
    score_type: DType  # in which equal scores are equal, and no others are. For cosine it holds the square.
    rank_type: DType
    alpha: int = 0
    beta: int = 0
    shared: int = 0

    @property
    def is_distance(self) -> bool:
        return self.kind == "hamming"

    @property
    def result_type(self) -> DType:
        return int32 if self.is_distance else float32


class Test(NamedTuple):
    """A row is a hit if `scale * both >= query * its bits + row * its bits + offset`; for cosine, if
    `scale * both ** 2 >= the query's bits * row * its bits`. No hit has `absent` for `row * its bits`."""

    scale: float
    query: float
    row: float
    offset: float
    absent: float


class Scoring(NamedTuple):
    """What a scan makes of each block of rows: its best rank, or else its number of hits."""

    metric: Metric
    hits: bool
    term_type: DType  # of `row_term`

    @property
    def table_type(self) -> DType:
        return int32 if self.hits else self.metric.rank_type


def small_quotient(top: Scalar, bottom: Scalar) -> Scalar:
    """`top / bottom`, for whole float32 numbers up to 2**12. Division would branch for each element."""
    inverse = bitcast(_RECIPROCAL - bitcast(bottom, int32), float32)
    for _ in (1, 2, 3):
        inverse = fma(fma(-bottom, inverse, 1.0), inverse, inverse)
    near = top * inverse
    return fma(fma(-bottom, near, top), inverse, near)


def exact_score(both: Scalar, own: Scalar, theirs: Scalar, metric: Metric) -> Scalar:
    """A similarity, in the metric's `score_type`."""
    both, own, theirs = [convert(x, metric.score_type) for x in (both, own, theirs)]
    if metric.kind == "cosine":
        return both * both / max(own * theirs, 1)
    top = float(metric.shared) * both
    bottom = max(top + float(metric.alpha) * (own - both) + float(metric.beta) * (theirs - both), 1)
    return small_quotient(top, bottom) if metric.score_type is float32 else top / bottom


def rank_of(both: Scalar, own: Scalar, theirs: Scalar, metric: Metric) -> Scalar:
    if metric.kind == "hamming":
        return own + theirs - 2 * both
    return -bitcast(exact_score(both, own, theirs, metric), metric.rank_type)


def score_of(rank: Scalar, metric: Metric) -> Scalar:
    if metric.kind == "hamming":
        return rank
    exact = bitcast(-rank, metric.score_type)
    return convert(sqrt(exact) if metric.kind == "cosine" else exact, float32)


def row_term(theirs: Scalar, counts: Scalar, test: Test, scoring: Scoring) -> Scalar:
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


def margin(both: Scalar, term: Scalar, test: Test, scoring: Scoring) -> Scalar:
    """The side of a linear test that depends on the row."""
    return convert(both, scoring.term_type) * convert(test.scale, scoring.term_type) - term


def least_margin(own: Scalar, test: Test, scoring: Scoring) -> Scalar:
    dtype, own = scoring.term_type, own if scoring.metric.kind == "hamming" else max(own, 1)
    return convert(own, dtype) * convert(test.query, dtype) + convert(test.offset, dtype)


def is_hit(both: Scalar, own: Scalar, term: Scalar, test: Test, scoring: Scoring) -> Scalar:
    if scoring.metric.kind != "cosine":
        return margin(both, term, test, scoring) >= least_margin(own, test, scoring)
    both, own, scale = [convert(x, scoring.term_type) for x in (both, max(own, 1), test.scale)]
    return both * scale * both >= own * term


def precedes(x: Item, y: Item) -> Scalar:
    """Whether item `x` is better than item `y`."""
    return x[0] < y[0] or (x[0] == y[0] and x[1] < y[1])
