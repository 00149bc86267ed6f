"""The scans of `scan.py` on the Hopper main loop."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import WARPGROUP, fence_shared, tma_load, wgmma
from jointmatrix.compiler.language import (
    Const,
    aligned,
    apply,
    barrier,
    cdiv,
    columns,
    fill,
    load,
    prefetch,
    shared,
    store,
    subgroup_id,
    unrolled,
)
from jointmatrix.dtypes import uint8
from jointmatrix.ops.hopper import BAND, SLAB, consumers, main_loop
from jointmatrix.ops.search.scan import PAST_THE_END, best_rank

# L2 is slow to take a part of a sector, so a sub-group gathers this many ranks of a query for each store.
STORED_BLOCKS = 8


def _scan(
    queries: Any,
    rows: Any,
    row_bits: Any,
    x_tiles: Any,
    y_tiles: Any,
    config: Any,
    product: Any,
    epilogue: Any,
) -> None:
    """`epilogue` takes a tile's first query and row. Tiles that run at the same time share their rows, which
    so come from memory once. Each part of a tile moves on through the rows in a work-group's run."""
    shape, (height, parts, depth) = config.pipeline, config.tile
    down, span = cdiv(queries.shape[0], height), shape.run * shape.cols
    inverse = cdiv(1 << 40, down)  # a division would hold up each tile; the workspace bounds their number

    def corner(tile: Any) -> tuple[Any, Any]:
        run, turn = int(tile // shape.run), int(tile % shape.run)
        across = run * inverse >> 40
        return (run - across * down) * height, across * parts * span + turn * shape.cols

    def source(tile: Any) -> Any:
        top, left = corner(tile)
        if row_bits is not None:
            prefetch(aligned(row_bits, 0), (left, 0), (shape.cols, 1))

        def fetch(step: Any, stage: Any, full: Any) -> None:
            for slab in unrolled(height // SLAB):
                tma_load(x_tiles[stage, slab], queries, (top + slab * SLAB, step * depth), full, stage)
            for part in unrolled(parts):
                tma_load(y_tiles[stage, part], rows, (left + part * span, step * depth), full, stage)

        return fetch

    main_loop(
        shape,
        down * cdiv(rows.shape[0], parts * span) * shape.run,
        1 if config.one_step else cdiv(rows.shape[1], depth),
        (height + parts * shape.cols) * depth,
        source,
        product,
        lambda tile: epilogue(*corner(tile)),
        together=True,
    )


def _minima_writer(minima: Any, config: Any) -> Any:
    """A function that takes a band's first query and row, and what `best_rank` does."""
    shape, block = config.pipeline, config.block
    count, size = shape.cols // block, (BAND, STORED_BLOCKS)
    gathered = shared((consumers(shape) * WARPGROUP, *size), minima.dtype) if shape.run > 1 else None

    def write(top: Any, left: Any, both: Any, own_bits: Any, their_bits: Any) -> None:
        results = fill(0, (BAND, count), minima.dtype)
        for i in unrolled(count):
            x, y = columns(both, i * block, block), columns(their_bits, i * block, block)
            best = best_rank(x, own_bits, y, config)
            results = apply(lambda old, new, _, col: new if col == i else old, results, best, coords=True)
        if gathered is None:
            store(aligned(minima, 1), (top, left // block), results)
        else:
            mine, place = gathered[subgroup_id() - WARPGROUP], left // block % STORED_BLOCKS
            store(mine, (0, place), results)
            if place + count == STORED_BLOCKS:
                store(aligned(minima, 1), (top, left // block - place), load(mine, (0, 0), size))

    return write


def hopper_scan(queries: Any, rows: Any, query_bits: Any, row_bits: Any, minima: Any, config: Const) -> None:
    (_, cols, _, stages), (height, _, depth) = config.pipeline[:4], config.tile
    x_tiles = shared((stages, height // SLAB, SLAB, depth), uint8)
    y_tiles = shared((stages, 1, cols, depth), uint8)
    write = _minima_writer(minima, config)

    def product(stage: Any, slab: Any, both: Any) -> Any:
        return wgmma(x_tiles[stage, slab], y_tiles[stage, 0].T, both, not config.one_step, bits=True)

    def epilogue(top: Any, left: Any) -> Any:
        """The counts are on their way while the product runs."""
        their_bits = load(aligned(row_bits, 0).T, (0, left), (1, cols))
        own_corner = top + (subgroup_id() - WARPGROUP) * BAND, 0
        own_bits = None if query_bits is None else load(query_bits, own_corner, (BAND, 1))
        return lambda row, both: write(top + row, left, both, own_bits, their_bits)

    _scan(queries, rows, row_bits, x_tiles, y_tiles, config, product, epilogue)


def counting_scan(
    queries: Any, rows: Any, query_bits: Any, row_bits: None, minima: Any, config: Const
) -> None:
    """For so few queries that a pass to count the rows' bits would take as long as the scan.

    Each consumer takes a part of the tile's rows. Its first slab is the queries. Its second is all ones, so
    that its sums are those counts.
    """
    (_, cols, _, stages), (_, parts, depth) = config.pipeline[:4], config.tile
    x_tiles = shared((stages + 1, 1, SLAB, depth), uint8)
    y_tiles = shared((stages, parts, cols, depth), uint8)
    write = _minima_writer(minima, config)
    if subgroup_id() < WARPGROUP:
        store(x_tiles[stages, 0], (subgroup_id() * BAND, 0), fill(255, (BAND, depth), uint8))
        fence_shared()
    barrier()

    def product(stage: Any, slab: Any, sums: Any) -> Any:
        x, y = x_tiles[stages if slab & 1 else stage, 0], y_tiles[stage, slab >> 1]
        return wgmma(x, y.T, sums, not config.one_step, bits=True)

    def epilogue(top: Any, left: Any) -> Any:
        part, band = divmod(subgroup_id() - WARPGROUP, WARPGROUP)
        top, left = top + band * BAND, left + part * config.pipeline.run * cols
        own_bits = None if query_bits is None else load(query_bits, (top, 0), (BAND, 1))

        def finish(_: Any, both: Any, their_bits: Any) -> None:
            count = rows.shape[0] - left
            if top >= queries.shape[0]:
                pass
            elif config.metric.tanimoto or count >= cols:
                write(top, left, both, own_bits, their_bits)
            else:
                padded = apply(lambda x, _, col: x if col < count else PAST_THE_END, their_bits, coords=True)
                write(top, left, both, own_bits, padded)

        return finish

    _scan(queries, rows, row_bits, x_tiles, y_tiles, config, product, epilogue)
