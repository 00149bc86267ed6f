"""The product of many queries with the rows, of which only one number for each block is stored.

`own_bits` is a column with each query's set bits, and `terms` one with each row's `row_term`.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.cpu.language import fill_part
from jointmatrix.dtypes import int32
from jointmatrix.language import Const, copy, fill, group_id, load, store
from jointmatrix.language.private import aligned, mad_bits
from jointmatrix.ops.ring import my_part, ring_product
from jointmatrix.ops.search.order import RUN
from jointmatrix.ops.search.summaries import summary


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
