"""The scans of `scan.py` for Hopper."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import (
    WARP_M,
    WARPGROUP,
    WARPGROUP_M,
    cluster_barrier,
    fence_shared,
    mbarrier_arrive,
    mbarrier_init,
    mbarrier_wait,
    set_registers,
    tma_load,
    wgmma,
    wgmma_wait,
)
from jointmatrix.dtypes import int32, uint8, uint32, uint64
from jointmatrix.language import (
    Const,
    apply,
    barrier,
    cdiv,
    convert,
    fill,
    group_count,
    group_id,
    load,
    prefetch,
    shared,
    store,
    subgroup_id,
)
from jointmatrix.language.private import aligned, columns, unrolled
from jointmatrix.ops.hopper import REGISTERS, advance, consumers, main_loop
from jointmatrix.ops.search.order import row_at
from jointmatrix.ops.search.ranks import row_term
from jointmatrix.ops.search.scan import corners
from jointmatrix.ops.search.summaries import screen_of, summary

# L2 is slow to take a part of a sector, so a sub-group gathers this many numbers of a query for each store.
STORED_BLOCKS = 8


def _corner(run: Any, down: Any, height: int, span: int) -> tuple[Any, Any]:
    """The first query and position of a run of tiles. Runs that go on at the same time share their rows,
    which so come from memory once."""
    across = int(run) * cdiv(1 << 40, down) >> 40  # a division would take long; the workspace bounds `run`
    return (run - across * down) * height, across * span


def _table_writer(table: Any, config: Any) -> Any:
    """A function that takes a band's first query and position, its sums, the rows' terms, and a function
    that makes a column of a block of those two."""
    shape, block = config.pipeline, config.block
    count, size = shape.cols // block, (WARP_M, STORED_BLOCKS)
    gathered = shared((consumers(shape) * WARPGROUP, *size), table.dtype) if shape.run > 1 else None

    def write(top: Any, left: Any, both: Any, terms: Any, summarise: Any) -> None:
        results = fill(0, (WARP_M, count), table.dtype)
        for i in unrolled(count):
            best = summarise(columns(both, i * block, block), columns(terms, i * block, block))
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
    queries: Any,
    rows: Any,
    skew: Any,
    own_bits: Any,
    terms: Any,
    test: Any,
    table: Any,
    bounds: Any,
    first: Any,
    config: Const,
) -> None:
    """Takes the positions from `first` on. With `bounds`, only a rank that beats its query's has to be exact.

    The queries have a ring of their own, and stay there for `config.reuse` tiles. That ring is so long that
    a slot is free by the time a stage of the rows is.
    """
    shape, (height, _, depth), slots = config.pipeline, config.tile, config.query_slots
    cols, stages, groups, warp = shape.cols, shape.stages, consumers(shape), subgroup_id()
    x_tiles, y_tiles = (
        shared((slots, groups, WARPGROUP_M, depth), uint8),
        shared((stages, cols, depth), uint8),
    )
    full, empty, turns = shared(stages, uint64), shared(stages, uint64), shared(groups, uint64)
    write = _table_writer(table, config)
    if warp < stages:
        mbarrier_init(full, warp, 1)
        mbarrier_init(empty, warp, groups * WARPGROUP)
    if warp < groups:
        mbarrier_init(turns, warp, WARPGROUP)
    cluster_barrier()

    down, span = cdiv(table.shape[0], height), shape.run * cols
    runs = convert(down * cdiv(table.shape[1] * config.block - first, span), uint32)
    steps = config.steps or int(max(convert(cdiv(queries.shape[1], depth), uint32), 1))

    def each_tile(start_run: Any) -> None:
        """`start_run(top)` gives a function of a tile's position, whether its queries are new, and the
        places in both rings. That returns the places after its steps."""
        run, ring, slot = convert(group_id(0), uint32), (convert(0, int32),) * 3, convert(0, int32)
        while run < runs:
            top, left = _corner(run, down, height, span)
            take, turn = start_run(top), convert(0, uint32)
            while turn < shape.run:
                ring, after = take(first + left + turn * cols, turn % config.reuse == 0, ring, slot)
                turn += 1
                slot = after if turn % config.reuse == 0 else slot
            run += convert(group_count(0), uint32)

    def produce(top: Any) -> Any:
        def take(left: Any, is_new: Any, ring: Any, slot: Any) -> Any:
            (stage, parity, lap), (query, (row, start)) = ring, corners(top, left, skew, config.period)
            prefetch(aligned(terms, 0), (left, 0), (cols, 1))
            for step in range(steps):
                mbarrier_wait(empty, stage, parity ^ 1)
                if is_new:
                    mbarrier_arrive(full, stage, expect_bytes=(height + cols) * depth)
                    for slab in unrolled(groups):
                        tma_load(
                            x_tiles[slot, slab],
                            queries,
                            (query + slab * WARPGROUP_M, step * depth),
                            full,
                            stage,
                        )
                else:
                    mbarrier_arrive(full, stage, expect_bytes=cols * depth)
                tma_load(y_tiles[stage], rows, (row, start + step * depth), full, stage)
                (stage, parity), slot = advance(stage, parity, stages), advance(slot, 0, slots)[0]
            return (stage, parity, lap), slot

        return take

    def consume(top: Any) -> Any:
        group, band = warp // WARPGROUP - 1, top + (warp - WARPGROUP) * WARP_M
        own = None if own_bits is None else load(own_bits, (band, 0), (WARP_M, 1))
        screen = (
            None if bounds is None else screen_of(load(bounds, (band, 0), (WARP_M, 1)), config.scoring.metric)
        )

        def take(left: Any, _: Any, ring: Any, slot: Any) -> Any:
            (stage, parity, lap), both, previous = ring, fill(0, (WARP_M, cols), int32), ring[0]
            theirs = load(aligned(terms, 0).T, (0, left), (1, cols))  # L1 is slow while products run
            if config.takes_turns:
                mbarrier_wait(turns, group, lap ^ 1 if group == 0 else lap)
            for step in unrolled(config.steps) if config.steps else range(steps):
                mbarrier_wait(full, stage, parity)
                both = wgmma(
                    x_tiles[slot, group],
                    y_tiles[stage].T,
                    both,
                    step > 0 if config.steps else True,
                    bits=True,
                )
                if step > 0 or not config.steps:
                    both = wgmma_wait(both, pending=1)
                if step > 0:
                    mbarrier_arrive(empty, previous)
                previous = stage
                (stage, parity), slot = advance(stage, parity, stages), advance(slot, 0, slots)[0]
            if config.takes_turns:
                mbarrier_arrive(turns, (group + 1) % groups)
            both = wgmma_wait(both, pending=0)
            mbarrier_arrive(empty, previous)
            write(band, left, both, theirs, lambda x, y: summary(x, own, y, test, config, screen))
            return (stage, parity, lap ^ 1), slot

        return take

    if warp < WARPGROUP:
        set_registers(REGISTERS[groups][0], grow=False)
        if warp == 0:
            each_tile(produce)
    else:
        set_registers(REGISTERS[groups][1], grow=True)
        each_tile(consume)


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
        (stages + 1, 1, WARPGROUP_M, depth) if skew is None else (stages, 2 * parts, WARPGROUP_M, depth),
        uint8,
    )
    y_tiles = shared((stages, parts, cols, depth), uint8)
    write, down, run = _table_writer(table, config), cdiv(table.shape[0], WARPGROUP_M), config.pipeline.run
    if skew is None:
        if subgroup_id() < WARPGROUP:
            store(x_tiles[stages, 0], (subgroup_id() * WARP_M, 0), fill(255, (WARP_M, depth), uint8))
            fence_shared()
        barrier()

    def corner(tile: Any) -> tuple[Any, Any]:
        """Each part of a tile moves on through the rows in a work-group's run."""
        top, left = _corner(tile // run, down, WARPGROUP_M, parts * run * cols)
        return top, left + int(tile % run) * cols

    def source(tile: Any) -> Any:
        top, left = corner(tile)
        starts = [corners(top, left + part * run * cols, skew, period) for part in unrolled(parts)]

        def fetch(step: Any, stage: Any, full: Any) -> None:
            k = step * depth
            for part, (query, (row, start)) in enumerate(starts):
                tma_load(y_tiles[stage, part], rows, (row, start + k), full, stage)
                if skew is not None or part == 0:
                    tma_load(x_tiles[stage, 2 * part], queries, (query, k), full, stage)
                if skew is not None:
                    mask = query - top + table.shape[0]
                    tma_load(x_tiles[stage, 2 * part + 1], queries, (mask, k), full, stage)

        return fetch

    def product(stage: Any, slab: Any, sums: Any) -> Any:
        x = x_tiles[stages if slab & 1 else stage, 0] if skew is None else x_tiles[stage, slab]
        return wgmma(x, y_tiles[stage, slab >> 1].T, sums, config.steps != 1, bits=True)

    def epilogue(tile: Any) -> Any:
        (top, left), (part, band) = corner(tile), divmod(subgroup_id() - WARPGROUP, WARPGROUP)
        top, left = top + band * WARP_M, left + part * run * cols
        own = None if own_bits is None else load(own_bits, (top, 0), (WARP_M, 1))
        line, residue = divmod(row_at(left, period), period)
        chosen = None if where is None else load(where, (residue, line), (1, cols))
        count = convert(min(rows.shape[0] - line, cols), int32)

        def finish(_: Any, both: Any, theirs: Any) -> None:
            def write_terms(counts: Any) -> None:
                terms = row_term(theirs, counts, test, config.scoring)
                write(top, left, both, terms, lambda x, y: summary(x, own, y, test, config))

            if top >= table.shape[0]:
                pass
            elif chosen is not None:
                write_terms(chosen)
            elif count == cols or not (config.scoring.hits or config.scoring.metric.kind == "hamming"):
                write_terms(None)
            else:
                write_terms(apply(lambda _, i, col: convert(col, int32) < count, theirs, coords=True))

        return finish

    tiles = down * cdiv(table.shape[1] * config.block, parts * run * cols) * run
    steps = 1 if config.steps == 1 else cdiv(queries.shape[1], depth)
    stage_bytes = (x_tiles.shape[1] * WARPGROUP_M + parts * cols) * depth
    main_loop(config.pipeline, tiles, steps, stage_bytes, source, product, epilogue, together=True)
