"""The product of many queries with the rows, of which only one number for each block is stored.

`own_bits` is a column with each query's set bits, and `terms` one with each row's `row_term`.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.cpu.language import fill_part
from jointmatrix.compiler.functions import where
from jointmatrix.compiler.language import (
    Const,
    aligned,
    apply,
    bitcast,
    columns,
    convert,
    copy,
    fill,
    group_id,
    load,
    mad_bits,
    reduce,
    store,
)
from jointmatrix.dtypes import float32, int32
from jointmatrix.ops.ring import my_part, ring_product
from jointmatrix.ops.search.order import RUN
from jointmatrix.ops.search.ranks import ABSENT, WORST, is_hit, rank_of

_FINALISTS = 8  # the columns that are left of a block when its similarities are divided out


def _larger_fraction(top: Any, bottom: Any, other_top: Any, other_bottom: Any) -> tuple[Any, Any]:
    return (top, bottom) if top * other_bottom > other_top * bottom else (other_top, other_bottom)


def _knocked_out(entrants: Any, winner: Any, start: int, count: int) -> Any:
    """The best of the columns that `entrants(start, count)` gives. To compare costs less than to divide."""
    if count <= _FINALISTS:
        return entrants(start, count)
    halves = [_knocked_out(entrants, winner, start + at, count // 2) for at in (0, count // 2)]
    return apply(winner, *halves[0], *halves[1])


def _finalists(both: Any, own: Any, terms: Any, config: Any) -> Any:
    """Some columns of `both` and `terms`, among which is the best. An absent row wins only if no other shares
    a bit."""
    metric, dtype, own = config.scoring.metric, config.compared_in, max(own, 1)
    if dtype is float32:
        # The order is that of `both / (own + theirs)`. A count's bits are a subnormal float, in proportion to
        # it, which NVIDIA's chips multiply at twice the rate of integers.
        def fractions(start: int, count: int) -> Any:
            return bitcast(columns(both, start, count), float32), columns(terms, start, count) + own

        top, total = _knocked_out(fractions, _larger_fraction, 0, both.shape[1])
        return bitcast(top, int32), where(total < ABSENT // 2, total - own, ABSENT)

    def counts(start: int, count: int) -> Any:
        x, y = columns(both, start, count), columns(terms, start, count)
        return where(y < ABSENT, x, 0), where(y < ABSENT, max(y, 1), 1) + 0 * x, own + 0 * x

    def fraction(x: Any, theirs: Any, own: Any) -> Any:
        x, theirs, own = [convert(z, dtype) for z in (x, theirs, own)]
        return (x * x, theirs) if metric.kind == "cosine" else (x, metric.alpha * own + metric.beta * theirs)

    def nearer(x: Any, theirs: Any, own: Any, y: Any, others: Any, _: Any) -> Any:
        (top, bottom), (other_top, other_bottom) = fraction(x, theirs, own), fraction(y, others, own)
        return (x, theirs, own) if top * other_bottom > other_top * bottom else (y, others, own)

    return _knocked_out(counts, nearer, 0, both.shape[1])[:2]


def summary(both: Any, own: Any, terms: Any, test: Any, config: Any) -> Any:
    """A column with the number of hits in each row of `both`, or its best rank.

    A query's own bits add the same to all its distances, so their order needs none.
    """
    metric = config.scoring.metric
    if config.scoring.hits:
        hits = apply(lambda x, y, z: convert(is_hit(x, y, z, test, config.scoring), int32), both, own, terms)
        return reduce(hits, "sum", 1)
    if metric.kind == "hamming":
        return reduce(terms - 2 * both, "min", 1)

    def best_of(both: Any, terms: Any, absent: int) -> Any:
        def rank(x: Any, own: Any, term: Any) -> Any:
            return where(term < ABSENT, rank_of(x, own, term, metric), absent)

        return reduce(apply(rank, both, own, terms), "min", 1)

    if config.compared_in is None:
        return best_of(both, terms, WORST)
    top, theirs = _finalists(both, own, terms, config)
    best = best_of(top, theirs, 0)
    # Rows past the end come last, and so lose any tie. Those that a filter leaves out would not.
    return where(reduce(terms, "min", 1) < ABSENT, best, WORST) if config.filtered else best


def cpu_scan(
    queries: Any, rows: Any, own_bits: Any, terms: Any, test: Any, table: Any, config: Const
) -> None:
    """The grid counts the tiles of queries, and runs of blocks. The rows are read where they lie."""
    height, width, depth = config.tile
    top, first = group_id(0) * height, group_id(1) * config.run
    own = None if own_bits is None else load(own_bits, (top, 0), (height, 1))
    for block in range(first, min(first + config.run, table.shape[1])):
        left = block * width
        extent = queries.shape[0] - top, rows.shape[0] - left
        both = (
            fill_part(0, (height, width), int32, extent) if config.fitted else fill(0, (height, width), int32)
        )
        for k in range(0, rows.shape[1], depth):
            x = load(aligned(queries, 1), (top, k), (height, depth), "a")
            both = mad_bits(x, load(rows.T, (k, left), (depth, width), "b"), both, "and")
        store(table, (top, block), summary(both, own, load(terms.T, (0, left), (1, width)), test, config))


def corners(top: Any, left: Any, skew: Any, period: int) -> Any:
    """For a tile of the queries and the positions: the row of `queries`, and the corner in `rows`.

    Unless `skew` is None, `queries` has a shifted copy for each residue, and `rows` a period in each row.
    """
    if skew is None:
        return top, (left, 0)
    run = left // RUN
    residue = run % period
    corner = run // period * RUN + left % RUN, (skew.start + residue * skew.pitch) // 16 * 16
    return residue * skew.height + top, corner


def portable_scan(
    queries: Any, rows: Any, skew: Any, own_bits: Any, terms: Any, test: Any, table: Any, config: Const
) -> None:
    """For any GPU. A sub-group's part of the tile is one block wide."""
    tile, (height, width, _) = config.product.tile, config.product.part
    top, left = group_id(0) * tile[0], group_id(1) * tile[1]
    query, (row, start) = corners(top, left, skew, config.period)

    def fetch(x: Any, y: Any, k: Any) -> None:
        copy(x, aligned(queries, 1), (query, k))
        copy(y, aligned(rows, 1).T, (start + k, row))

    both, (down, across) = ring_product(config.product, queries.shape[1], fetch), my_part(config.product)
    own = None if own_bits is None else load(own_bits, (top + down, 0), (height, 1))
    theirs = load(aligned(terms, 0).T, (0, left + across), (1, width))
    store(table, (top + down, (left + across) // width), summary(both, own, theirs, test, config))
