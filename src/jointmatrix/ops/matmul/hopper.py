"""The product on the Hopper main loop."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import (
    WARP_M,
    WARPGROUP,
    WARPGROUP_M,
    not_before,
    tma_load,
    wgmma,
)
from jointmatrix.dtypes import DType, bit, int32, int64, uint8, uint16, uint32
from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.language import Const, convert, fill, group_count, group_id, load, shared, subgroup_id
from jointmatrix.language.private import aligned, columns, unrolled
from jointmatrix.ops.hopper import chunk_width, main_loop, tile_writer
from jointmatrix.ops.matmul.split_k_cluster import part_adder
from jointmatrix.ops.matmul.tiles import (
    batch_index,
    finish,
    pieces,
    rows_per_metadata_byte,
    stage_tiles,
    tile_count,
    tile_origin,
)

_OUTSIDE = 2**30
SPARSE_PART_STEPS = 2  # a part of K is a multiple of so many, so that its metadata starts on 16 bytes


def stage_bytes(rows: int, cols: int, dtype: DType, sparse: bool) -> int:
    slots = PANEL_BYTES // dtype.itemsize // rows_per_metadata_byte(dtype)
    return rows * (PANEL_BYTES // 2 + slots if sparse else PANEL_BYTES) + cols * PANEL_BYTES


def _span(first: Any, length: int, size: Any, unit: int) -> tuple[Any, Any]:
    """Where a tile's operand starts along one axis, and a function from an offset to the result's place.

    TMA takes twice as long for a row outside the array. So a last tile moves back, in steps of `unit`, and
    what it then shares with the one before it gets a place outside the result.
    """
    start = min(first, max(pieces(size, unit, int32) * unit - length, 0))

    def in_result(offset: Any) -> Any:
        at = start + convert(offset, int32)
        return int(at if at >= first else _OUTSIDE)

    return start, in_result


def hopper_matmul(
    a: Any, b: Any, d: Any, metadata: Any, tail: Any, config: Const, counts: Any = None
) -> None:
    """The arrays are as they lie in memory: `config` says which of them have their axes exchanged.

    `counts` has the set bits of A's rows and B's columns, which turn an AND product into an XOR product.
    """
    shape, depth, sparse = config.pipeline, config.depth, config.form.sparse
    slabs = (shape.stages, shape.rows // WARPGROUP_M)
    a_tiles = stage_tiles(slabs, WARPGROUP_M, depth >> sparse, config.a_type, config.a_k_major)
    b_tiles = stage_tiles((shape.stages,), shape.cols, depth, config.b_type, config.b_k_major)
    width = depth // rows_per_metadata_byte(config.a_type)
    slots: Any = shared((*slabs, WARPGROUP_M, width), uint8) if sparse else None
    evict_a, evict_b, evict_d = config.evict_first
    write, drain = tile_writer(shape, d, shape.cols, config.tma_store, config.stores_columns, evict_d)
    d = d.T if config.stores_columns else d
    # The work-groups of a cluster take neighbouring rows of one tall tile, and share its columns of B.
    tall = (shape.rows * shape.cluster, shape.cols)

    unit = SPARSE_PART_STEPS if sparse and shape.parts > 1 else 1
    steps = pieces(b.shape[-1 if config.b_k_major else -2], depth * shape.parts * unit, uint32) * unit
    first_step = convert(group_id(0), uint32) % shape.parts * steps
    is_grid = d.ndim == 2 and group_count(1) > 1
    summed, leave = part_adder(shape)

    chunk = chunk_width(d.dtype, shape.cols, config.tma_store)

    def corner(tile: Any) -> tuple[Any, Any, Any]:
        if is_grid:
            batch, row, col = (), (int(tile) + group_id(2)) * tall[0], group_id(1) * tall[1]
        else:
            batch, row, col = tile_origin(tile, d, tall, config.group_m)
        return batch, convert(row + group_id(0) % shape.cluster * shape.rows, int32), convert(col, int32)

    def spans(row: Any, col: Any) -> tuple[Any, Any]:
        row_unit = WARP_M if config.a_k_major and not sparse else WARPGROUP_M
        col_unit = chunk if config.b_k_major else max(chunk, WARPGROUP_M)
        return _span(row, shape.rows, d.shape[-2], row_unit), _span(col, shape.cols, d.shape[-1], col_unit)

    def source(tile: Any) -> Any:
        batch, first_row, first_col = corner(tile)
        (row, _), (col, _) = spans(first_row, first_col)
        a_batch, b_batch = batch_index(a, batch), batch_index(b, batch)

        def fetch(step: Any, stage: Any, full: Any) -> None:
            k = (first_step + step) * depth
            if config.a_k_major:
                tma_load(a_tiles[stage], a, (*a_batch, row, k >> sparse), full, stage, evict_first=evict_a)
            else:
                for slab in unrolled(shape.rows // WARPGROUP_M):
                    tma_load(
                        a_tiles[stage, slab],
                        a,
                        (*a_batch, k, row + slab * WARPGROUP_M),
                        full,
                        stage,
                        evict_first=evict_a,
                    )
            if sparse:
                at = (*batch_index(metadata, batch), first_step + step, row, 0)
                tma_load(slots[stage], metadata, at, full, stage, whole_rows=True)
            at = (col, k) if config.b_k_major else (k, col)
            tma_load(b_tiles[stage], b, (*b_batch, *at), full, stage, shape.cluster > 1, evict_first=evict_b)

        return fetch

    my_band = subgroup_id() % WARPGROUP * WARP_M

    def product(stage: Any, slab: Any, sums: Any) -> Any:
        x, y = a_tiles[stage, slab], b_tiles[stage]
        x, y = x if config.a_k_major else x.T, y.T if config.b_k_major else y
        if not sparse:
            return wgmma(x, y, sums, bits=config.a_type is bit)
        return wgmma(x, y, sums, metadata=load(slots[stage, slab], (my_band, 0), (WARP_M, width), "a"))

    # A tile is held in 16 bits while the next one is summed: as its results, or as counts of bits.
    holds_counts = config.a_type is bit
    starts = [i * chunk for i in unrolled(shape.cols // chunk if config.overlap_epilogue else 0)]
    held = tuple(fill(0, (WARP_M, chunk), uint16 if holds_counts else d.dtype) for _ in starts)

    nowhere = tuple(convert(0, int64) for _ in d.shape[:-2]), convert(0, int32), convert(0, int32)

    def pinned(spot: Any) -> tuple[Any, Any, Any]:
        """Computes the tile's origin before the last wait, to hide its division, and the rest after it."""
        return tuple(not_before(x) for x in spot[0]), not_before(spot[1]), not_before(spot[2])

    def epilogue(tile: Any) -> Any:
        spot = pinned(corner(tile))
        batch, ((top, row_at), (col, col_at)) = spot[0], spans(*spot[1:])
        if counts is not None:  # they arrive while the last products run
            of_a, of_b = (aligned(x[batch_index(x, batch)], axis) for axis, x in enumerate(counts))
            of_a = load(of_a, (top + (subgroup_id() - WARPGROUP) * WARP_M, 0), (WARP_M, 1))
            of_b = load(of_b, (0, col), (1, shape.cols))

        def band(row: Any, sums: Any) -> Any:
            def part(start: int, count: int) -> Any:
                x = columns(sums, start, count)
                if counts is not None:
                    x = of_a + columns(of_b, start, count) - 2 * x
                if config.overlap_epilogue and holds_counts:
                    return convert(x, uint16)
                return finish(x, d, batch, row_at(row), col_at(start), tail)

            return (
                (spot, tuple(part(x, chunk) for x in starts))
                if config.overlap_epilogue
                else write(batch, row_at(row), col_at, part)
            )

        return summed(band)

    def release(spot: Any, row: Any, i: int, m: Any) -> None:
        batch, first_row, first_col = pinned(spot)
        (_, row_at), (_, col_at) = spans(first_row, first_col)
        row, left = row_at(row), col_at(i * chunk)

        def part(start: int, count: int) -> Any:
            return finish(convert(m, int32), d, batch, row, left, tail) if holds_counts else m

        write(batch, row, lambda _: left, part, only=i)

    size = stage_bytes(shape.rows, shape.cols, config.a_type, sparse)
    main_loop(
        shape,
        convert(group_count(0), uint32) // (shape.cluster * shape.parts)
        if is_grid
        else tile_count(d, tall, uint32),
        steps,
        size,
        source,
        product,
        epilogue,
        (nowhere, held),
        release if config.overlap_epilogue else None,
    )
    drain()
    leave()
