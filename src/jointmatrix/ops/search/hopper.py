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
    convert,
    fill,
    load,
    prefetch,
    shared,
    store,
    subgroup_id,
    unrolled,
)
from jointmatrix.dtypes import int32, uint8
from jointmatrix.ops.hopper import BAND, SLAB, consumers, main_loop
from jointmatrix.ops.search.order import row_at
from jointmatrix.ops.search.ranks import row_term
from jointmatrix.ops.search.scan import corners, summary

# L2 is slow to take a part of a sector, so a sub-group gathers this many numbers of a query for each store.
STORED_BLOCKS = 8


def _scan(
    arrays: tuple[Any, ...], skew: Any, x_tiles: Any, y_tiles: Any, config: Any, product: Any, epilogue: Any
) -> None:
    """`epilogue` takes a tile's first query and position. Tiles that run at the same time share their rows,
    which so come from memory once. Each part of a tile moves on through the rows in a work-group's run."""
    (queries, rows, terms, table), shape, (height, parts, depth) = arrays, config.pipeline, config.tile
    down, span = cdiv(table.shape[0], height), shape.run * shape.cols
    inverse = cdiv(1 << 40, down)  # a division would hold up each tile; the workspace bounds their number
    loads_mask = terms is None and skew is not None

    def corner(tile: Any) -> tuple[Any, Any]:
        run, turn = int(tile // shape.run), int(tile % shape.run)
        across = run * inverse >> 40
        return (run - across * down) * height, across * parts * span + turn * shape.cols

    def source(tile: Any) -> Any:
        top, left = corner(tile)
        if terms is not None:
            prefetch(aligned(terms, 0), (left, 0), (shape.cols, 1))
        starts = [corners(top, left + part * span, skew, config.period) for part in unrolled(parts)]

        def fetch(step: Any, stage: Any, full: Any) -> None:
            k = step * depth
            for part, (query, (row, start)) in enumerate(starts):
                tma_load(y_tiles[stage, part], rows, (row, start + k), full, stage)
                if loads_mask:
                    mask = query - top + table.shape[0]
                    tma_load(x_tiles[stage, 2 * part], queries, (query, k), full, stage)
                    tma_load(x_tiles[stage, 2 * part + 1], queries, (mask, k), full, stage)
                elif part == 0:
                    for slab in unrolled(height // SLAB):
                        tma_load(x_tiles[stage, slab], queries, (query + slab * SLAB, k), full, stage)

        return fetch

    main_loop(
        shape,
        down * cdiv(table.shape[1] * config.block, parts * span) * shape.run,
        1 if config.one_step else cdiv(queries.shape[1], depth),
        (x_tiles.shape[1] * SLAB + parts * shape.cols) * depth,
        source,
        product,
        lambda tile: epilogue(*corner(tile)),
        together=True,
    )


def _table_writer(table: Any, test: Any, config: Any) -> Any:
    """A function that takes a band's first query and position, and the matrices that `summary` does."""
    shape, block = config.pipeline, config.block
    count, size = shape.cols // block, (BAND, STORED_BLOCKS)
    gathered = shared((consumers(shape) * WARPGROUP, *size), table.dtype) if shape.run > 1 else None

    def write(top: Any, left: Any, both: Any, own: Any, terms: Any) -> None:
        results = fill(0, (BAND, count), table.dtype)
        for i in unrolled(count):
            best = summary(
                columns(both, i * block, block), own, columns(terms, i * block, block), test, config
            )
            results = apply(lambda old, new, _, col: new if col == i else old, results, best, coords=True)
        if gathered is None:
            store(aligned(table, 1), (top, left // block), results)
        else:
            mine, place = gathered[subgroup_id() - WARPGROUP], left // block % STORED_BLOCKS
            store(mine, (0, place), results)
            if place + count == STORED_BLOCKS:
                store(aligned(table, 1), (top, left // block - place), load(mine, (0, 0), size))

    return write


def hopper_scan(
    queries: Any, rows: Any, skew: Any, own_bits: Any, terms: Any, test: Any, table: Any, config: Const
) -> None:
    (_, cols, _, stages), (height, _, depth) = config.pipeline[:4], config.tile
    x_tiles = shared((stages, height // SLAB, SLAB, depth), uint8)
    y_tiles = shared((stages, 1, cols, depth), uint8)
    write = _table_writer(table, test, config)

    def product(stage: Any, slab: Any, both: Any) -> Any:
        return wgmma(x_tiles[stage, slab], y_tiles[stage, 0].T, both, not config.one_step, bits=True)

    def epilogue(top: Any, left: Any) -> Any:
        """The terms are on their way while the product runs."""
        theirs = load(aligned(terms, 0).T, (0, left), (1, cols))
        own_corner = top + (subgroup_id() - WARPGROUP) * BAND, 0
        own = None if own_bits is None else load(own_bits, own_corner, (BAND, 1))
        return lambda row, both: write(top + row, left, both, own, theirs)

    _scan((queries, rows, terms, table), skew, x_tiles, y_tiles, config, product, epilogue)


def counting_scan(
    queries: Any, rows: Any, skew: Any, own_bits: Any, where: Any, test: Any, table: Any, config: Const
) -> None:
    """For so few queries that a pass to count the rows' bits would take as long as the scan.

    Each consumer takes a part of the tile's rows. Its first slab is the queries. Its second has all of a
    row's bits set, so that its sums are those counts. With a `skew`, that follows each copy of the queries.
    `where` has a row for each residue.
    """
    (_, cols, _, stages), (_, parts, depth), period = config.pipeline[:4], config.tile, config.period
    x_tiles = shared(
        (stages + 1, 1, SLAB, depth) if skew is None else (stages, 2 * parts, SLAB, depth), uint8
    )
    y_tiles = shared((stages, parts, cols, depth), uint8)
    write = _table_writer(table, test, config)
    if skew is None:
        if subgroup_id() < WARPGROUP:
            store(x_tiles[stages, 0], (subgroup_id() * BAND, 0), fill(255, (BAND, depth), uint8))
            fence_shared()
        barrier()

    def product(stage: Any, slab: Any, sums: Any) -> Any:
        x = x_tiles[stages if slab & 1 else stage, 0] if skew is None else x_tiles[stage, slab]
        return wgmma(x, y_tiles[stage, slab >> 1].T, sums, not config.one_step, bits=True)

    def epilogue(top: Any, left: Any) -> Any:
        part, band = divmod(subgroup_id() - WARPGROUP, WARPGROUP)
        top, left = top + band * BAND, left + part * config.pipeline.run * cols
        own = None if own_bits is None else load(own_bits, (top, 0), (BAND, 1))
        line, residue = divmod(row_at(left, period), period)
        chosen = None if where is None else load(where, (residue, line), (1, cols))
        count = convert(min(rows.shape[0] - line, cols), int32)

        def finish(_: Any, both: Any, theirs: Any) -> None:
            def write_terms(counts: Any) -> None:
                write(top, left, both, own, row_term(theirs, counts, test, config.scoring))

            if top >= table.shape[0]:
                pass
            elif chosen is not None:
                write_terms(chosen)
            elif count == cols or not (config.scoring.hits or config.scoring.metric.kind == "hamming"):
                write_terms(None)
            else:
                write_terms(apply(lambda _, i, col: convert(col, int32) < count, theirs, coords=True))

        return finish

    _scan((queries, rows, None, table), skew, x_tiles, y_tiles, config, product, epilogue)
