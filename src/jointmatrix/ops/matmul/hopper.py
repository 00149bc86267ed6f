"""The product on the Hopper main loop."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import WARPGROUP, tma_load, wgmma
from jointmatrix.backends.simt.shared import CHUNK_BYTES
from jointmatrix.compiler.language import Const, cdiv, columns, group_id, load, shared, subgroup_id, unrolled
from jointmatrix.dtypes import bit, uint8
from jointmatrix.ops.hopper import BAND, SLAB, main_loop, tile_writer
from jointmatrix.ops.matmul.tiles import (
    batch_index,
    finish,
    place,
    rows_per_metadata_byte,
    stage_tiles,
    tile_count,
)


def stage_bytes(rows: int, cols: int, depth_bytes: int, sparse: bool) -> int:
    return rows * (depth_bytes // 2 + CHUNK_BYTES if sparse else depth_bytes) + cols * depth_bytes


def hopper_matmul(a: Any, b: Any, d: Any, metadata: Any, tail: Any, config: Const) -> None:
    """The arrays are as they lie in memory: `config` says which of them have their axes exchanged."""
    shape, depth, sparse = config.pipeline, config.depth, config.form.sparse
    slabs = (shape.stages, shape.rows // SLAB)
    a_tiles = stage_tiles(slabs, SLAB, depth >> sparse, config.a_type, config.a_k_major)
    b_tiles = stage_tiles((shape.stages,), shape.cols, depth, config.b_type, config.b_k_major)
    # A row of metadata is the least that TMA copies. If it serves two steps, the ring has an even number of
    # stages and a tile of steps, so that the stage tells which half is due.
    width = depth // rows_per_metadata_byte(config.a_type)
    halves = CHUNK_BYTES // width if sparse else 1
    slots: Any = shared((shape.stages, shape.rows, CHUNK_BYTES), uint8) if sparse else None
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
            for slab in unrolled(shape.rows // SLAB):
                top = row + slab * SLAB
                at = (top, k >> sparse) if config.a_k_major else (k, top)
                tma_load(a_tiles[stage, slab], a, (*a_batch, *at), full, stage)
            at = (col, k) if config.b_k_major else (k, col)
            tma_load(b_tiles[stage], b, (*b_batch, *at), full, stage, multicast=shape.cluster > 1)
            if sparse:
                tma_load(
                    slots[stage],
                    metadata,
                    (*batch_index(metadata, batch), row, step // halves * CHUNK_BYTES),
                    full,
                    stage,
                )

        return fetch

    def product(stage: Any, slab: Any, sums: Any) -> Any:
        x, y = a_tiles[stage, slab], b_tiles[stage]
        x, y = x if config.a_k_major else x.T, y.T if config.b_k_major else y
        if not sparse:
            return wgmma(x, y, sums, bits=config.a_type is bit)
        at = slab * SLAB + subgroup_id() % WARPGROUP * BAND, stage % halves * width
        return wgmma(x, y, sums, metadata=load(slots[stage], at, (BAND, width), "a"))

    def epilogue(tile: Any) -> Any:
        batch, top, col = corner(tile)

        def band(row: Any, sums: Any) -> None:
            def part(start: int, count: int) -> Any:
                return finish(columns(sums, start, count), d, batch, top + row, col + start, tail)

            write(batch, top + row, col, part)

        return band

    steps = cdiv(b.shape[-1 if config.b_k_major else -2], depth * halves) * halves
    size = stage_bytes(shape.rows, shape.cols, depth * a.dtype.itemsize, sparse)
    main_loop(shape, tile_count(d, tall), steps, size, source, product, epilogue)
    drain()
