"""The product for any GPU, type and strides: a ring of shared tiles, filled ahead of the sub-groups."""

from __future__ import annotations

from typing import Any

from jointmatrix.compiler.language import (
    Const,
    aligned,
    cdiv,
    convert,
    copy,
    fill,
    group_id,
    load,
    mad,
    pipelined_barrier,
    store,
    subgroup_id,
    unrolled,
)
from jointmatrix.dtypes import int32
from jointmatrix.ops.matmul.tiles import batch_index, finish, place, stage_tiles, without_negative_zeros


def portable_matmul(a: Any, b: Any, d: Any, tail: Any, config: Const) -> None:
    (tile_m, tile_n, tile_k), (part_m, part_n, part_k), stages = config.tile, config.part, config.stages
    a_tiles = stage_tiles((stages,), tile_m, tile_k, config.a_type, config.a_k_major)
    b_tiles = stage_tiles((stages,), tile_n, tile_k, config.b_type, config.b_k_major)

    batch, row, col = place(group_id(0), d, (tile_m, tile_n), config.swath)
    a, b = a[batch_index(a, batch)], b[batch_index(b, batch)]
    if config.aligned:
        a, b = aligned(a, 1 if config.a_k_major else 0), aligned(b, 0 if config.b_k_major else 1)

    def tiles(stage: Any) -> tuple[Any, Any]:
        x, y = a_tiles[stage], b_tiles[stage]
        return x if config.a_k_major else x.T, y.T if config.b_k_major else y

    def fetch(step: Any, stage: Any) -> None:
        if step < steps:
            x, y = tiles(stage)
            copy(x, a, (row, step * tile_k))
            copy(y, b, (step * tile_k, col))

    steps = cdiv(a.shape[1], tile_k)
    for step in range(stages - 1):
        fetch(step, step)
        pipelined_barrier(stages - 2)

    top, left = divmod(subgroup_id(), tile_n // part_n)
    top, left = top * part_m, left * part_n
    sums = fill(0, (part_m, part_n), config.sum_type)
    stage, free = convert(0, int32), convert(stages - 1, int32)
    for step in range(steps):
        x, y = tiles(stage)
        for i in unrolled(tile_k // part_k):
            k = i * part_k
            sums = mad(
                load(x, (top, k), (part_m, part_k), "a"), load(y, (k, left), (part_k, part_n), "b"), sums
            )
            if i == 0:  # the copies are issued while the first products run
                fetch(step + stages - 1, free)
        pipelined_barrier(stages - 2)
        stage, free = 0 if stage == stages - 1 else stage + 1, stage

    row, col = row + top, col + left
    store(d[batch], (row, col), finish(without_negative_zeros(sums), d, batch, row, col, tail))
