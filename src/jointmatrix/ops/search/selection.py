"""A work-group selects the k best items of one query's list, in nearly the same time for any order.

The list is dealt out to at least 2k slots. The k-th best of the slots' best items bounds the result, and
few items are within that bound: those are gathered and sorted.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.compiler.language import (
    Const,
    aligned,
    atomic_add,
    barrier,
    convert,
    group_id,
    parallel,
    shared,
    unrolled,
)
from jointmatrix.dtypes import int32, int64, uint32
from jointmatrix.ops.search.ranks import WORST, picked_row, precedes

_IN_FLIGHT = 8  # the loads that a lane issues before it waits


def _sort(ranks: Any, indices: Any, size: Any) -> None:
    """A bitonic sort of the first `size` items, a power of two. It starts and ends with a barrier."""
    barrier()
    run = convert(1, int32)
    while run < size:
        gap = run
        while gap > 0:
            for pair in parallel(size >> 1):
                number = convert(pair, int32)
                low = 2 * number - (number & gap - 1)
                high = low ^ (2 * gap - 1 if gap == run else gap)
                x, y = (ranks[low], indices[low]), (ranks[high], indices[high])
                if precedes(y, x):
                    (ranks[low], indices[low]), (ranks[high], indices[high]) = y, x
            barrier()
            gap >>= 1
        run *= 2


def select(
    listed: Any, picks: Any, best: Any, best_indices: Any, first: Any, kept: Any, config: Const
) -> None:
    """Merges the ranks in `listed`, whose indices count from `first`, with `kept` items of `best`.

    `best` holds ranks times `config.sign`. If there are too few items, it ends in `WORST`.
    """
    query, k, slots = group_id(0), best.shape[1], config.slots
    own, length = aligned(listed, 1)[query], convert(listed.shape[1], int32)
    ranks, indices, found = shared(slots, listed.dtype), shared(slots, int64), shared(1, int32)
    nothing = convert(WORST, listed.dtype), convert(0, int64)

    def ranks_and_places(start: Any) -> list[tuple[Any, Any]]:
        places = [convert(start, int32) + i * slots for i in unrolled(_IN_FLIGHT)]
        loaded = [own[convert(min(x, length - 1), uint32)] for x in places]
        return [(rank if x < length else WORST, x) for rank, x in zip(loaded, places)]

    def item_at(rank: Any, place: Any) -> tuple[Any, Any]:
        return rank, first + convert(picked_row(picks, query, min(place, length - 1), config.block), int64)

    def gather(item: Any, bound: Any) -> None:
        if (item[0] < WORST) & (not precedes(bound, item)):
            place = atomic_add(found, 0, 1)
            if place < slots:
                ranks[place], indices[place] = item

    for slot in parallel(slots):
        leader = nothing[0], convert(0, int32)
        for start in range(slot, length, _IN_FLIGHT * slots):
            for other in ranks_and_places(start):
                leader = other if other[0] < leader[0] else leader
        ranks[slot], indices[slot] = item_at(*leader)
    _sort(ranks, indices, slots)

    # If the slots overflow, the k-th best of what did fit is a tighter bound for another try.
    count = convert(slots + 1, int32)
    while count > slots:
        bound = ranks[k - 1], indices[k - 1]
        if kept:
            earlier = best[query, k - 1] * config.sign, best_indices[query, k - 1]
            bound = earlier if precedes(earlier, bound) else bound
        barrier()
        for slot in parallel(slots):
            ranks[slot], indices[slot] = nothing
            if slot == 0:
                found[0] = 0
        barrier()
        for slot in parallel(slots):
            for start in range(slot, length, _IN_FLIGHT * slots):
                for rank, place in ranks_and_places(start):
                    if rank <= bound[0]:
                        gather(item_at(rank, place), bound)
            if slot < kept:
                gather((best[query, slot] * config.sign, best_indices[query, slot]), bound)
        barrier()
        count, size = found[0], convert(1, int32)
        while size < min(count, slots):
            size *= 2
        _sort(ranks, indices, size)

    for slot in parallel(k):
        best[query, slot], best_indices[query, slot] = ranks[slot] * config.sign, indices[slot]
