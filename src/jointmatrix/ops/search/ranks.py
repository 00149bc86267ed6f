"""What is selected, in the kernel language.

A rank is an integer that orders scores, the best first: a Hamming distance as it is, or the negated bits of
a Tanimoto similarity. An item is a rank and an index, and the lower index wins a tie.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.compiler.language import aligned, bitcast, convert, popcount
from jointmatrix.dtypes import DType, float32, float64, int32, int64

WORST = 2**31 - 1  # the rank of a row that does not exist
MAX_BITS = 2**24  # counts up to this are exact in float32
# Two fractions with denominators up to 2**12 differ by more than 2**-24, so float32 keeps their order.
_FLOAT32_BITS = 2**12


class Metric(NamedTuple):
    tanimoto: bool
    score_type: DType  # in which equal scores are equal, and no others are
    rank_type: DType

    @staticmethod
    def of(name: str, bits: int) -> Metric:
        if name == "hamming":
            return Metric(False, int32, int32)
        return Metric(True, float32, int32) if bits <= _FLOAT32_BITS else Metric(True, float64, int64)


def similarity(both: Any, either: Any, dtype: DType) -> Any:
    return convert(both, dtype) / convert(max(either, 1), dtype)


def pair_counts(x: Any, y: Any, metric: Metric) -> list[Any]:
    """What two words add to the counts from which `rank_of` works."""
    return [convert(popcount(word), int32) for word in ((x & y, x | y) if metric.tanimoto else (x ^ y,))]


def rank_of(counts: Any, metric: Metric) -> Any:
    """From the bits that differ; or for Tanimoto, from the bits in both rows and the bits in either."""
    if not metric.tanimoto:
        return counts[0]
    return -bitcast(similarity(counts[0], counts[1], metric.score_type), metric.rank_type)


def precedes(x: Any, y: Any) -> Any:
    """Whether item `x` is better than item `y`."""
    return x[0] < y[0] or (x[0] == y[0] and x[1] < y[1])


def picked_row(picks: Any, query: Any, place: Any, block: int) -> Any:
    """The row at a place in the list of a query's picked blocks. Without `picks`, all blocks are."""
    return place if picks is None else aligned(picks, 1)[query, place // block] * block + place % block
