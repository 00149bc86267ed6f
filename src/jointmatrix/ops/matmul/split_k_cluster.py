"""A split K in one Hopper kernel: each work-group of a cluster sums one part, and they meet in shared memory.

The work-groups take the bands of their tile in turn. Each is sent the others' sums for its bands, and adds
them up in the order of `split.py`. A cluster has only one tile.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import (
    WARP_M,
    fence_shared,
    mbarrier_arrive,
    mbarrier_init,
    mbarrier_wait,
    tma_send,
)
from jointmatrix.dtypes import uint32, uint64
from jointmatrix.language import cdiv, convert, fill, group_id, load, shared, store, subgroup_id
from jointmatrix.ops.hopper import Pipeline

_SUM_BYTES = 4


def _buffers(rows: int, parts: int) -> tuple[int, int, int]:
    """The most bands that a work-group owns, and for each the bands that it receives and sends."""
    return cdiv(rows // WARP_M, parts), parts - 1, min(parts - 1, rows // WARP_M)


def exchange_bytes(rows: int, cols: int, parts: int) -> int:
    slots, received, sent = _buffers(rows, parts)
    return slots * (received + sent) * WARP_M * cols * _SUM_BYTES


def part_adder(shape: Pipeline) -> tuple[Any, Any]:
    """Two functions. The first turns a function of a band's row and whole sums into one that takes a part's
    sums. The second is called at the kernel's end. Call this before the main loop."""
    if shape.parts == 1:
        return (lambda finish: finish), lambda: None
    parts, size = shape.parts, (WARP_M, shape.cols)
    slots, received, sent = _buffers(shape.rows, parts)
    incoming, outgoing = (shared((slots, count, *size), shape.sum_type) for count in (received, sent))
    arrived, done = shared((slots,), uint64), shared((1,), uint64)
    if subgroup_id() < slots:
        mbarrier_init(arrived, subgroup_id(), 1)
    elif subgroup_id() == slots:
        mbarrier_init(done, 0, shape.rows // WARP_M)

    def add(finish: Any, row: Any, sums: Any) -> None:
        slot, owner = divmod(convert(row, uint32) // WARP_M, parts)
        rank = convert(group_id(0), uint32) % parts
        if rank != owner:
            partial_sums = outgoing[slot, owner - int(owner > rank)]
            store(partial_sums, (0, 0), sums)
            fence_shared()
            tma_send(incoming[slot, rank - int(rank > owner)], partial_sums, owner, arrived, slot)
        else:
            mbarrier_arrive(arrived, slot, expect_bytes=received * WARP_M * shape.cols * _SUM_BYTES)
            mbarrier_wait(arrived, slot, 0)
            mbarrier_arrive(done, 0, cluster=True)
            total = fill(0, size, shape.sum_type)
            for part in range(parts):
                total += sums if part == rank else load(incoming[slot, part - int(part > rank)], (0, 0), size)
            finish(row, total)

    def leave() -> None:
        """A work-group's memory must exist until all that it sent has arrived."""
        if subgroup_id() == 0:
            mbarrier_wait(done, 0, 0)

    return (lambda finish: lambda row, sums: add(finish, row, sums)), leave
