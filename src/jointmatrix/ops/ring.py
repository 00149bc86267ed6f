"""The main loop for any GPU, in the kernel language: a ring of shared tiles, filled ahead of their use."""

from __future__ import annotations

from typing import Any

from jointmatrix.dtypes import int32, uint8
from jointmatrix.language import cdiv, convert, fill, load, mad, subgroup_id
from jointmatrix.language.private import as_operand, pipelined_barrier, unrolled
from jointmatrix.ops.common.types import factor_type
from jointmatrix.ops.matmul.tiles import rows_per_metadata_byte, stage_tiles


def ring(stages: int, steps: Any, fetch: Any, multiply: Any, sums: Any) -> Any:
    """`fetch(step, stage)` starts a step's copies. `multiply(step, stage, sums, refill)` gives the next sums,
    and calls `refill()` once, where a later step's copies are best issued."""

    def fetch_any(step: Any, stage: Any) -> None:
        if step < steps:
            fetch(step, stage)

    for step in range(stages - 1):
        fetch_any(step, step)
        pipelined_barrier(stages - 2)

    stage, free = convert(0, int32), convert(stages - 1, int32)
    for step in range(steps):
        sums = multiply(step, stage, sums, lambda: fetch_any(step + stages - 1, free))
        pipelined_barrier(stages - 2)
        stage, free = 0 if stage == stages - 1 else stage + 1, stage
    return sums


def my_part(config: Any) -> tuple[Any, Any]:
    """Where in the work-group's tile this sub-group's part starts."""
    down, across = divmod(subgroup_id(), config.tile[1] // config.part[1])
    return down * config.part[0], across * config.part[1]


def ring_product(config: Any, depth: Any, fetch: Any, watch: Any = None) -> Any:
    """This sub-group's part of a product. `fetch(a, b, k)` fills a shared tile of each operand, from `k` on.

    If A is sparse, `k` counts the rows of B, and `fetch` takes a tile of metadata as its last argument.
    `watch(sums, done)` may change the sums after each `mad`, when they hold `done` products.
    """
    (tile_m, tile_n, tile_k), (part_m, part_n, part_k) = config.tile, config.part
    op, sparse = config.form
    a_tiles = stage_tiles((config.stages,), tile_m, tile_k >> sparse, config.a_type, config.a_k_major)
    b_tiles = stage_tiles((config.stages,), tile_n, tile_k, config.b_type, config.b_k_major)
    top, left = my_part(config)
    a_type, b_type = (factor_type(dtype, config.acc_type) for dtype in (config.a_type, config.b_type))
    span = rows_per_metadata_byte(config.a_type)
    metadata: Any = stage_tiles((config.stages,), tile_m, tile_k // span, uint8, True) if sparse else None

    def tiles(stage: Any) -> tuple[Any, Any]:
        x, y = a_tiles[stage], b_tiles[stage]
        return x if config.a_k_major else x.T, y.T if config.b_k_major else y

    def multiply(step: Any, stage: Any, sums: Any, refill: Any) -> Any:
        x, y = tiles(stage)
        for i in unrolled(tile_k // part_k):
            k = i * part_k
            slots = load(metadata[stage], (top, k // span), (part_m, part_k // span), "a") if sparse else None
            a = as_operand(load(x, (top, k >> sparse), (part_m, part_k >> sparse), "a"), a_type, slots)
            sums = mad(a, as_operand(load(y, (k, left), (part_k, part_n), "b"), b_type), sums, op=op)
            if i == 0:  # the copies are issued while the first products run
                refill()
            if watch is not None:
                sums = watch(sums, step * tile_k + k + part_k)
        return sums

    def fetch_stage(step: Any, stage: Any) -> None:
        fetch(*tiles(stage), step * tile_k, *([metadata[stage]] if sparse else []))

    zeros = fill(0, (part_m, part_n), config.acc_type)
    return ring(config.stages, cdiv(depth, tile_k), fetch_stage, multiply, zeros)
