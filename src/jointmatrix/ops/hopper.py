"""The Hopper main loop, in the kernel language: one warp feeds TMA, and warpgroups issue `wgmma`.

It is persistent. An op supplies where the operands come from, how a stage is multiplied, and what becomes
of a tile's sums.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from jointmatrix.backends.nvidia.hopper.language import (
    WARP_M,
    WARPGROUP,
    WARPGROUP_M,
    cluster_barrier,
    fence_shared,
    mbarrier_arrive,
    mbarrier_init,
    mbarrier_wait,
    not_before,
    set_registers,
    tma_store,
    tma_store_wait,
    wgmma_wait,
)
from jointmatrix.dtypes import DType, boolean, int32, uint32, uint64
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.language import cdiv, convert, fill, group_count, group_id, shared, store, subgroup_id
from jointmatrix.language.packed import in_whole_bytes, with_item
from jointmatrix.language.private import unrolled

MAX_STAGES = 12
_BARRIER_BYTES = 256
# The registers of a producer's lane and a consumer's, by the number of consumers.
REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


class Pipeline(NamedTuple):
    rows: int  # of a work-group's tile
    cols: int
    acc_type: DType
    stages: int
    cluster: int = 1  # how many work-groups take each tile number together
    # Each `wgmma` runs on while the next is issued. A sparse one reads its metadata from registers until it
    # ends, so that needs two slabs, which take turns.
    overlap: bool = True
    slabs: int = 1  # for each of the warpgroups that multiply, which are the consumers
    store_buffers: int = 2  # for each of their sub-groups: one is filled while TMA reads the other
    parts: int = 1  # like `cluster`, for work-groups that share no loads
    run: int = 1  # how many tile numbers in a row a work-group takes

    @property
    def options(self) -> Options:
        return Options(WARPGROUP * (1 + consumers(self)), self.cluster * self.parts, unchecked=True)


def consumers(shape: Pipeline) -> int:
    return shape.rows // WARPGROUP_M // shape.slabs


def stage_count(shared_bytes: int, stage_bytes: int, writers: int, store_buffers: int = 2) -> int:
    """How many stages fit beside the mbarriers and the store buffers of `writers` consumers."""
    taken = writers * WARPGROUP_M * store_buffers * PANEL_BYTES
    return min(MAX_STAGES, (shared_bytes - taken - _BARRIER_BYTES) // stage_bytes)


def advance(stage: Any, parity: Any, stages: int) -> tuple[Any, Any]:
    """The next place in the ring. The parity flips on each lap."""
    return (convert(0, int32), parity ^ 1) if stage == stages - 1 else (stage + 1, parity)


def main_loop(
    shape: Pipeline,
    tiles: Any,
    steps: Any,
    stage_bytes: int,
    source: Any,
    product: Any,
    epilogue: Any,
    held: tuple[Any, tuple[Any, ...]] = ((), ()),
    release: Any = None,
    together: bool = False,
) -> None:
    """Shares out the tile numbers below `tiles`, as uint32. Each tile takes `steps` stages.

    `source(tile)` gives a function `(step, stage, full)` that starts the TMA loads of one stage, which
    bring `stage_bytes` to the mbarrier `full[stage]`. `product(stage, slab, sums)` calls `wgmma` once.
    `epilogue(tile)` gives a function `(row, sums)` that takes the sums of 16 rows, from `row` of the tile.
    With `together`, it takes the sums of all of a consumer's slabs at once, and the first one's row.

    Writing a tile can go on behind the next one's products. The epilogue's function then returns a pair
    like `held`: scalars that say where the tile goes, and matrices. `release(spot, row, i, matrix)` takes
    each matrix, at a step of its own. This needs one slab for each consumer, and as many steps as matrices.
    """
    stages, cluster, slabs, groups = shape.stages, shape.cluster, shape.slabs, consumers(shape)
    full, empty = shared((stages,), uint64), shared((stages,), uint64)
    warp, warps = subgroup_id(), WARPGROUP * (1 + groups)
    for lap in unrolled(cdiv(stages, warps)):
        mine = lap * warps + warp
        if mine < stages:
            mbarrier_init(full, mine, 1)
            mbarrier_init(empty, mine, groups * WARPGROUP * cluster)
    cluster_barrier()

    # K is not 0. Saying so removes a path round the K loop, on which ptxas would serialise every wgmma.
    steps = int(max(convert(steps, uint32), 1))
    # A `range` would begin with a division, which a small product cannot afford.
    tile, stride = (convert(x, uint32) // (cluster * shape.parts) for x in (group_id(0), group_count(0)))
    tile, tiles = tile * shape.run, convert(tiles, uint32)

    def after(tile: Any) -> Any:
        return tile + 1 + (0 if (tile + 1) % shape.run else (stride - 1) * shape.run)

    stage, parity = convert(0, int32), convert(0, int32)

    if warp < WARPGROUP:
        if groups > 1:
            set_registers(REGISTERS[groups][0], grow=False)
        if warp == 0:
            while tile < tiles:
                fetch = source(tile)
                for step in range(steps):
                    mbarrier_wait(empty, stage, parity ^ 1)
                    mbarrier_arrive(full, stage, expect_bytes=stage_bytes)
                    fetch(step, stage, full)
                    stage, parity = advance(stage, parity, stages)
                tile = after(tile)
            if cluster > 1:
                # The neighbour's last releases land in this work-group's memory, which must still exist.
                for _ in range(stages):
                    mbarrier_wait(empty, stage, parity ^ 1)
                    stage, parity = advance(stage, parity, stages)
    else:
        if groups > 1:
            set_registers(REGISTERS[groups][1], grow=True)
        first = (warp // WARPGROUP - 1) * slabs
        top = first * WARPGROUP_M + warp % WARPGROUP * WARP_M
        (spot, matrices), holds = held, convert(False, boolean)
        spacing = convert(steps // len(matrices), int32)
        while tile < tiles:
            sums = tuple(fill(0, (WARP_M, shape.cols), shape.acc_type) for _ in range(slabs))
            previous = stage

            def release_one(step: Any) -> None:
                for i, matrix in enumerate(matrices):
                    if holds and convert(step, int32) == i * spacing:
                        release(spot, top, i, not_before(matrix))

            for step in range(steps):
                mbarrier_wait(full, stage, parity)
                for i in unrolled(slabs):
                    sums = with_item(sums, i, product(stage, first + i, sums[i]))
                    if shape.overlap:
                        before = (i - 1) % slabs
                        sums = with_item(sums, before, wgmma_wait(sums[before], pending=1))
                        if i == 0 and step > 0:
                            mbarrier_arrive(empty, previous, cluster=cluster > 1)
                release_one(step)
                if not shape.overlap:
                    sums = tuple(wgmma_wait(x, pending=0) for x in sums)
                    mbarrier_arrive(empty, stage, cluster=cluster > 1)
                previous = stage
                stage, parity = advance(stage, parity, stages)
            finish = epilogue(tile)
            if shape.overlap:
                sums = tuple(wgmma_wait(x, pending=0) for x in sums)
                mbarrier_arrive(empty, previous, cluster=cluster > 1)
            results = (
                [finish(top, *sums)]
                if together
                else [finish(top + i * WARPGROUP_M, x) for i, x in enumerate(sums)]
            )
            if release is not None:
                (spot, matrices), holds = results[0], convert(True, boolean)
            tile = after(tile)
        if release is not None and holds:
            for i, matrix in enumerate(matrices):
                release(spot, top, i, matrix)


def chunk_width(dtype: DType, width: int, by_tma: bool) -> int:
    """The columns of a band that are written at once."""
    return math.gcd(width, PANEL_BYTES // dtype.itemsize if by_tma else 32)


def tile_writer(
    shape: Pipeline, d: Any, width: int, by_tma: bool, is_transposed: bool = False, evict_first: bool = False
) -> tuple[Any, Any]:
    """Two functions, to write bands of `width` columns into `d`, through shared memory if `by_tma`.

    The first takes a band's batch and row, a function from a column of the band to that of `d`, and one
    from (start, count) to those columns' values; and perhaps the number of the only chunk to write.
    The second is called at the kernel's end. With `is_transposed`, `d` is a 2-D transpose that TMA writes.
    """
    chunk = chunk_width(d.dtype, width, by_tma)
    boxes = 1 if width // chunk % shape.store_buffers else shape.store_buffers
    box = (chunk, WARP_M) if is_transposed else (WARP_M, chunk)
    store_buffers = shared((consumers(shape) * WARPGROUP, boxes, *box), d.dtype) if by_tma else None

    mine = subgroup_id() - WARPGROUP

    def write(batch: Any, row: Any, col: Any, part: Any, only: int | None = None) -> None:
        for i in unrolled(width // chunk) if only is None else [only]:
            result, left = part(i * chunk, chunk), col(i * chunk)
            if store_buffers is None:
                store(in_whole_bytes(d[batch]), (row, left), result)
            else:
                store_buffer = store_buffers[mine, i % boxes]
                tma_store_wait(pending=boxes - 1)
                store(store_buffer.T if is_transposed else store_buffer, (0, 0), result)
                fence_shared()
                tma_store(d, (left, row) if is_transposed else (*batch, row, left), store_buffer, evict_first)

    def drain() -> None:
        if by_tma:
            tma_store_wait(pending=0)

    return write, drain
