"""The product on the Hopper main loop."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import tma_load, wgmma
from jointmatrix.compiler.language import Const, cdiv, columns, group_id, unrolled
from jointmatrix.ops.hopper import SLAB, main_loop, tile_writer
from jointmatrix.ops.matmul.tiles import batch_index, finish, place, stage_tiles, tile_count


def hopper_matmul(a: Any, b: Any, d: Any, tail: Any, config: Const) -> None:
    """`a` and `b` are as they lie in memory: `config` says which of them has K as its last axis."""
    shape, depth = config.pipeline, config.depth
    a_tiles = stage_tiles((shape.stages, shape.rows // SLAB), SLAB, depth, config.a_type, config.a_k_major)
    b_tiles = stage_tiles((shape.stages,), shape.cols, depth, config.b_type, config.b_k_major)
    write, drain = tile_writer(shape, d, shape.cols, config.tma_store)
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
                at = (top, k) if config.a_k_major else (k, top)
                tma_load(a_tiles[stage, slab], a, (*a_batch, *at), full, stage)
            at = (col, k) if config.b_k_major else (k, col)
            tma_load(b_tiles[stage], b, (*b_batch, *at), full, stage, multicast=shape.cluster > 1)

        return fetch

    def product(stage: Any, slab: Any, sums: Any) -> Any:
        x, y = a_tiles[stage, slab], b_tiles[stage]
        return wgmma(x if config.a_k_major else x.T, y.T if config.b_k_major else y, sums)

    def epilogue(tile: Any) -> Any:
        batch, top, col = corner(tile)

        def band(row: Any, sums: Any) -> None:
            def part(start: int, count: int) -> Any:
                return finish(columns(sums, start, count), d, batch, top + row, col + start, tail)

            write(batch, top + row, col, part)

        return band

    steps = cdiv(a.shape[-1 if config.a_k_major else -2], depth)
    stage_bytes = (shape.rows + shape.cols) * depth * a.dtype.itemsize
    main_loop(shape, tile_count(d, tall), steps, stage_bytes, source, product, epilogue)
    drain()
