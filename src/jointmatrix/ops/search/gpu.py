"""The GPU's kernels that count bits with plain instructions, at the speed of memory.

Rows come as words. A sub-group reads a tile of them at once, which keeps 4 KiB of loads in flight.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.compiler.language import (
    Const,
    aligned,
    apply,
    convert,
    fill,
    group_id,
    load,
    popcount,
    reduce,
    store,
    subgroup_id,
)
from jointmatrix.dtypes import int32
from jointmatrix.ops.search.ranks import WORST, pair_counts, picked_row, rank_of


def _task(config: Any) -> Any:
    return group_id(0) * config.subgroups + subgroup_id()


def _tile_ranks(queries: Any, query: Any, rows: Any, top: Any, config: Any) -> Any:
    """A column with the ranks of the rows from `top`."""
    tile, metric = config.tile, config.metric
    sums = [fill(0, tile, int32)] * (1 + metric.tanimoto)
    for word in range(0, rows.shape[1], tile[1]):
        x = load(aligned(queries, 1), (query, word), (1, tile[1]))
        y = load(aligned(rows, 1), (top, word), tile)
        sums = [total + more for total, more in zip(sums, pair_counts(x, y, metric))]
    ranks, count = rank_of([reduce(total, "sum", 1) for total in sums], metric), rows.shape[0] - top
    return apply(lambda rank, row, _: rank if row < count else WORST, ranks, coords=True)


def count_bits(rows: Any, counts: Any, padding: Any, config: Const) -> None:
    """`counts` is a column that may be longer than the rows. The rest of it gets `padding`."""
    top = _task(config) * config.tile[0]
    sums = fill(0, config.tile, int32)
    for word in range(0, rows.shape[1], config.tile[1]):
        sums += convert(popcount(load(aligned(rows, 1), (top, word), config.tile)), int32)
    totals, count = reduce(sums, "sum", 1), rows.shape[0] - top
    store(counts, (top, 0), apply(lambda x, row, _: x if row < count else padding, totals, coords=True))


def scan_few(queries: Any, rows: Any, minima: Any, config: Const) -> None:
    """The best rank of each query in each block. Neighbouring sub-groups share a block in the cache."""
    block, query = divmod(_task(config), queries.shape[0])
    if block < minima.shape[1]:
        best = fill(WORST, (config.tile[0], 1), minima.dtype)
        for row in range(0, config.block, config.tile[0]):
            best = min(best, _tile_ranks(queries, query, rows, block * config.block + row, config))
        store(minima, (query, block), reduce(best, "min", 0))


def rescan(queries: Any, rows: Any, picks: Any, ranks: Any, config: Const) -> None:
    """The rank of each row in each query's picked blocks. Axis 1 of the grid counts the queries."""
    query, place = group_id(1), _task(config) * config.tile[0]
    if place < ranks.shape[1]:
        top = picked_row(picks, query, place, config.block)
        store(ranks.T, (place, query), _tile_ranks(queries, query, rows, top, config))
