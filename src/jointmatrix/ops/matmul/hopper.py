"""The product on the Hopper main loop."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import WARPGROUP, not_before, tma_load, wgmma
from jointmatrix.backends.simt.shared import PANEL_BYTES
from jointmatrix.compiler.language import (
    Const,
    cdiv,
    columns,
    convert,
    fill,
    group_id,
    load,
    shared,
    subgroup_id,
    unrolled,
)
from jointmatrix.dtypes import DType, bit, int32, uint8, uint16
from jointmatrix.ops.hopper import BAND, SLAB, chunk_width, main_loop, tile_writer
from jointmatrix.ops.matmul.tiles import (
    batch_index,
    finish,
    place,
    rows_per_metadata_byte,
    stage_tiles,
    tile_count,
)


def stage_bytes(rows: int, cols: int, dtype: DType, sparse: bool) -> int:
    slots = PANEL_BYTES // dtype.itemsize // rows_per_metadata_byte(dtype)
    return rows * (PANEL_BYTES // 2 + slots if sparse else PANEL_BYTES) + cols * PANEL_BYTES


def hopper_matmul(
    a: Any, b: Any, d: Any, metadata: Any, tail: Any, config: Const, counts: Any = None
) -> None:
    """The arrays are as they lie in memory: `config` says which of them have their axes exchanged.

    `counts` has the set bits of A's rows and B's columns, which turn an AND product into an XOR product.
    """
    shape, depth, sparse = config.pipeline, config.depth, config.form.sparse
    slabs = (shape.stages, shape.rows // SLAB)
    a_tiles = stage_tiles(slabs, SLAB, depth >> sparse, config.a_type, config.a_k_major)
    b_tiles = stage_tiles((shape.stages,), shape.cols, depth, config.b_type, config.b_k_major)
    width = depth // rows_per_metadata_byte(config.a_type)
    slots: Any = shared((*slabs, SLAB, width), uint8) if sparse else None
    write, drain = tile_writer(shape, d, shape.cols, config.tma_store, config.stores_columns)
    d = d.T if config.stores_columns else d
    # The work-groups of a cluster take neighbouring rows of one tall tile, and share its columns of B.
    tall = (shape.rows * shape.cluster, shape.cols)

    def corner(tile: Any) -> tuple[Any, Any, Any]:
        batch, row, col = place(tile, d, tall, config.swath)
        return batch, row + group_id(0) % shape.cluster * shape.rows, col

    def source(tile: Any) -> Any:
        batch, row, col = corner(tile)
        a_batch, b_batch = batch_index(a, batch), batch_index(b, batch)

        def fetch(step: Any, stage: Any, full: Any) -> None:
            k = step * depth
            if config.a_k_major:
                tma_load(a_tiles[stage], a, (*a_batch, row, k >> sparse), full, stage)
            else:
                for slab in unrolled(shape.rows // SLAB):
                    tma_load(a_tiles[stage, slab], a, (*a_batch, k, row + slab * SLAB), full, stage)
            if sparse:
                at = (*batch_index(metadata, batch), step, row, 0)
                tma_load(slots[stage], metadata, at, full, stage, whole_rows=True)
            at = (col, k) if config.b_k_major else (k, col)
            tma_load(b_tiles[stage], b, (*b_batch, *at), full, stage, multicast=shape.cluster > 1)

        return fetch

    my_band = subgroup_id() % WARPGROUP * BAND

    def product(stage: Any, slab: Any, sums: Any) -> Any:
        x, y = a_tiles[stage, slab], b_tiles[stage]
        x, y = x if config.a_k_major else x.T, y.T if config.b_k_major else y
        if not sparse:
            return wgmma(x, y, sums, bits=config.a_type is bit)
        return wgmma(x, y, sums, metadata=load(slots[stage, slab], (my_band, 0), (BAND, width), "a"))

    # A tile is held in 16 bits while the next one is summed: as its results, or as counts of bits.
    chunk, holds_counts = chunk_width(d.dtype, shape.cols, config.tma_store), config.a_type is bit
    starts = [i * chunk for i in unrolled(shape.cols // chunk if config.defers else 0)]
    held = tuple(fill(0, (BAND, chunk), uint16 if holds_counts else d.dtype) for _ in starts)

    def epilogue(tile: Any) -> Any:
        batch, top, col = corner(tile)
        if counts is not None:  # they arrive while the last products run
            down, across = (x[batch_index(x, batch)] for x in counts)
            down = load(down, (top + (subgroup_id() - WARPGROUP) * BAND, 0), (BAND, 1))
            across = load(across, (0, col), (1, shape.cols))

        def band(row: Any, sums: Any) -> Any:
            def part(start: int, count: int) -> Any:
                x = columns(sums, start, count)
                if counts is not None:
                    x = down + columns(across, start, count) - 2 * x
                if config.defers and holds_counts:
                    return convert(x, uint16)
                return finish(x, d, batch, top + row, col + start, tail)

            return (
                tuple(part(x, chunk) for x in starts) if config.defers else write(batch, top + row, col, part)
            )

        return band

    def release(tile: Any) -> Any:
        batch, top, col = corner(tile)

        def band(row: Any, i: int, m: Any) -> None:
            row, left = not_before(top + row), not_before(col)

            def part(start: int, count: int) -> Any:
                return finish(convert(m, int32), d, batch, row, left + start, tail) if holds_counts else m

            write(batch, row, left, part, only=i)

        return band

    steps = cdiv(b.shape[-1 if config.b_k_major else -2], depth)
    size = stage_bytes(shape.rows, shape.cols, config.a_type, sparse)
    main_loop(
        shape,
        tile_count(d, tall),
        steps,
        size,
        source,
        product,
        epilogue,
        held,
        release if config.defers else None,
    )
    drain()
