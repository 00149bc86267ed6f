"""The product of many queries with the rows, of which only each block's best rank is stored.

Both metrics follow from the bits in both rows, and the bits in each: the columns `query_bits` and `row_bits`.
A query's own bits add the same to all its Hamming distances, so there `query_bits` is None.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.cpu.language import fill_part
from jointmatrix.compiler.language import (
    Const,
    aligned,
    apply,
    columns,
    copy,
    fill,
    group_id,
    load,
    mad_bits,
    reduce,
    store,
)
from jointmatrix.dtypes import int32
from jointmatrix.ops.ring import my_part, ring_product
from jointmatrix.ops.search.ranks import WORST, rank_of

PAST_THE_END = 2**29  # the bits of a row that does not exist: more than any other is away from a query


def _larger_fraction(top: Any, bottom: Any, other_top: Any, other_bottom: Any) -> tuple[Any, Any]:
    return (top, bottom) if top * other_bottom > other_top * bottom else (other_top, other_bottom)


def best_rank(both: Any, query_bits: Any, row_bits: Any, config: Any) -> Any:
    """A column with the best rank in each row of `both`."""
    if not config.metric.tanimoto:
        return reduce(row_bits - 2 * both, "min", 1)

    def fractions(start: int, count: int) -> Any:
        """Tanimoto's order is that of `both / total`. Comparing two of those costs less than dividing."""
        if count <= config.fold:
            return columns(both, start, count), columns(row_bits, start, count) + max(query_bits, 1)
        return apply(
            _larger_fraction, *fractions(start, count // 2), *fractions(start + count // 2, count // 2)
        )

    top, total = fractions(0, both.shape[1]) if config.fold else (both, row_bits + query_bits)
    return reduce(rank_of((top, total - top), config.metric), "min", 1)


def cpu_scan(queries: Any, rows: Any, query_bits: Any, row_bits: Any, minima: Any, config: Const) -> None:
    """The grid counts the tiles of queries, and runs of blocks. Hamming needs no counts here."""
    (height, width, depth), tanimoto = config.tile, config.metric.tanimoto
    top, first = group_id(0) * height, group_id(1) * config.run
    own_bits = load(query_bits, (top, 0), (height, 1)) if tanimoto else None
    for block in range(first, min(first + config.run, minima.shape[1])):
        left = block * width
        extent = queries.shape[0] - top, rows.shape[0] - left
        sums = (
            fill_part(0, (height, width), int32, extent) if config.fitted else fill(0, (height, width), int32)
        )
        for k in range(0, rows.shape[1], depth):
            x = load(aligned(queries, 1), (top, k), (height, depth), "a")
            y = load(aligned(rows, 1).T, (k, left), (depth, width), "b")
            sums = mad_bits(x, y, sums, "and" if tanimoto else "xor")
        if tanimoto:
            best = best_rank(sums, own_bits, load(row_bits.T, (0, left), (1, width)), config)
        else:
            if not config.fitted:
                sums = apply(lambda x, _, col: x if col < extent[1] else WORST, sums, coords=True)
            best = reduce(sums, "min", 1)
        store(minima, (top, block), best)


def portable_scan(
    queries: Any, rows: Any, query_bits: Any, row_bits: Any, minima: Any, config: Const
) -> None:
    """For any GPU. A sub-group's part of the tile is one block wide."""
    tile, (height, width, _) = config.product.tile, config.product.part
    top, left = group_id(0) * tile[0], group_id(1) * tile[1]

    def fetch(x: Any, y: Any, k: Any) -> None:
        copy(x, aligned(queries, 1), (top, k))
        copy(y, aligned(rows, 1).T, (k, left))

    both, (down, across) = ring_product(config.product, rows.shape[1], fetch), my_part(config.product)
    own_bits = None if query_bits is None else load(query_bits, (top + down, 0), (height, 1))
    their_bits = load(aligned(row_bits, 0).T, (0, left + across), (1, width))
    best = best_rank(both, own_bits, their_bits, config)
    store(minima, (top + down, (left + across) // width), best)
