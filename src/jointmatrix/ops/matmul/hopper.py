"""The Hopper product: a persistent kernel in which one warp feeds TMA and warpgroups issue `wgmma`."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import (
    WARPGROUP,
    cluster_barrier,
    fence_shared,
    mbarrier_arrive,
    mbarrier_init,
    mbarrier_wait,
    set_registers,
    tma_load,
    tma_store,
    tma_store_wait,
    wgmma,
    wgmma_wait,
)
from jointmatrix.backends.simt.shared import PANEL_BYTES
from jointmatrix.compiler.language import (
    Const,
    cdiv,
    columns,
    convert,
    fill,
    group_count,
    group_id,
    shared,
    store,
    subgroup_id,
    unrolled,
)
from jointmatrix.dtypes import int32, uint32, uint64
from jointmatrix.ops.matmul.tiles import batch_index, finish, place, stage_tiles, tile_count

BAND = 16  # the rows that one sub-group holds
SLAB = BAND * WARPGROUP  # the rows that one warpgroup holds
OUTBOXES = 2  # for each sub-group: one is filled while TMA reads the other


def advance(stage: Any, parity: Any, stages: int) -> tuple[Any, Any]:
    """The next place in the ring. The parity flips on each lap."""
    return (convert(0, int32), parity ^ 1) if stage == stages - 1 else (stage + 1, parity)


def hopper_matmul(a: Any, b: Any, d: Any, tail: Any, config: Const) -> None:
    """`a` and `b` are as they lie in memory: `config` says which of them has K as its last axis."""
    tile_m, tile_n, tile_k = config.tile
    stages, cluster, consumers = config.stages, config.cluster, tile_m // SLAB
    a_tiles = stage_tiles((stages, consumers), SLAB, tile_k, config.a_type, config.a_k_major)
    b_tiles = stage_tiles((stages,), tile_n, tile_k, config.b_type, config.b_k_major)
    chunk = PANEL_BYTES // d.dtype.itemsize if config.tma_store else 32
    outboxes = shared((consumers * WARPGROUP, OUTBOXES, BAND, chunk), d.dtype) if config.tma_store else None
    full, empty = shared((stages,), uint64), shared((stages,), uint64)

    warp = subgroup_id()
    if warp == 0:
        for i in range(stages):
            mbarrier_init(full, i, 1)
            mbarrier_init(empty, i, consumers * WARPGROUP * cluster)
    cluster_barrier()

    # The work-groups of a cluster take neighbouring rows of one tall tile, and share its columns of B.
    # K is not 0. Saying so removes a path round the K loop, on which ptxas would serialise every wgmma.
    steps = max(cdiv(a.shape[-1 if config.a_k_major else -2], tile_k), 1)
    tall = (tile_m * cluster, tile_n)
    my_tiles = range(group_id(0) // cluster, tile_count(d, tall), group_count(0) // cluster)
    my_row = group_id(0) % cluster * tile_m
    stage, parity = convert(0, int32), convert(0, int32)

    if warp < WARPGROUP:
        if consumers > 1:
            set_registers(40, grow=False)
        if warp == 0:
            stage_bytes = (tile_m + tile_n) * tile_k * a.dtype.itemsize
            for tile in my_tiles:
                batch, row, col = place(convert(tile, uint32), d, tall, config.swath)
                a_batch, b_batch = batch_index(a, batch), batch_index(b, batch)
                for step in range(steps):
                    k = step * tile_k
                    mbarrier_wait(empty, stage, parity ^ 1)
                    mbarrier_arrive(full, stage, expect_bytes=stage_bytes)
                    for slab in unrolled(consumers):
                        top = row + my_row + slab * SLAB
                        corner = (top, k) if config.a_k_major else (k, top)
                        tma_load(a_tiles[stage, slab], a, (*a_batch, *corner), full, stage)
                    corner = (col, k) if config.b_k_major else (k, col)
                    tma_load(b_tiles[stage], b, (*b_batch, *corner), full, stage, multicast=cluster > 1)
                    stage, parity = advance(stage, parity, stages)
            if cluster > 1:
                # The neighbour's last releases land in this work-group's memory, which must still exist.
                for _ in range(stages):
                    mbarrier_wait(empty, stage, parity ^ 1)
                    stage, parity = advance(stage, parity, stages)
    else:
        if consumers > 1:
            set_registers(232, grow=True)
        band = warp - WARPGROUP
        for tile in my_tiles:
            acc = fill(0, (BAND, tile_n), config.sum_type)
            previous = stage
            for step in range(steps):
                x, y = a_tiles[stage, band // WARPGROUP], b_tiles[stage]
                mbarrier_wait(full, stage, parity)
                acc = wgmma(x if config.a_k_major else x.T, y.T if config.b_k_major else y, acc)
                # This step's product runs on while the stage of the one before is released.
                acc = wgmma_wait(acc, pending=1)
                if step > 0:
                    mbarrier_arrive(empty, previous, cluster=cluster > 1)
                previous = stage
                stage, parity = advance(stage, parity, stages)
            batch, row, col = place(convert(tile, uint32), d, tall, config.swath)
            row += my_row + band * BAND
            acc = wgmma_wait(acc, pending=0)
            mbarrier_arrive(empty, previous, cluster=cluster > 1)

            for i in unrolled(tile_n // chunk):
                left = col + i * chunk
                result = finish(columns(acc, i * chunk, chunk), d, batch, row, left, tail)
                if outboxes is None:
                    store(d[batch], (row, left), result)
                else:
                    outbox = outboxes[band, i % OUTBOXES]
                    tma_store_wait(pending=min(OUTBOXES, tile_n // chunk) - 1)
                    store(outbox, (0, 0), result)
                    fence_shared()
                    tma_store(d, (*batch, row, left), outbox)
        if config.tma_store:
            tma_store_wait(pending=0)
