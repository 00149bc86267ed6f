"""On a GPU, a work-group sorts one query's list, or selects its k best items.

Selection takes nearly the same time for any order. The list is dealt out to at least 2k slots. The k-th best
of the slots' best items bounds the result, and few items are within it: those are gathered and sorted.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import int32, int64, uint32
from jointmatrix.language import (
    Array,
    Const,
    Scalar,
    atomic_add,
    barrier,
    convert,
    group_id,
    parallel,
    shared,
)
from jointmatrix.ops.search.kernels.order import Blocks, listed_row
from jointmatrix.ops.search.kernels.scores import NO_ROW, WORST, Item, Items, precedes

_IN_FLIGHT = 8  # the loads that a lane issues before it waits


class Config(NamedTuple):
    slots: int  # in shared memory
    blocks: Blocks  # what the list's ranks are of


def _sort(ranks: Array, indices: Array, size: Scalar) -> None:
    """A bitonic sort of the first `size` items. It starts and ends with a barrier.

    Each exchange puts the better item first, so the items that would fill up a power of two never move.
    """
    barrier()
    run = convert(1, size.dtype)
    while run < size:
        gap = run
        while gap > 0:
            for pair in parallel((size + gap) >> 1):
                number = convert(pair, size.dtype)
                low = 2 * number - (number & gap - 1)
                high = low ^ (2 * gap - 1 if gap == run else gap)
                if high < size:
                    x, y = (ranks[low], indices[low]), (ranks[high], indices[high])
                    if precedes(y, x):
                        (ranks[low], indices[low]), (ranks[high], indices[high]) = y, x
            barrier()
            gap >>= 1
        run *= 2


def sort(ranks: Array, indices: Array, offsets: Array) -> None:
    """Sorts the items from one offset to the next."""
    start, stop = offsets[group_id(0)], offsets[group_id(0) + 1]
    _sort(ranks[start:stop], indices[start:stop], convert(stop - start, int64))


def select(
    listed: Array, picks: Array, best: Items, spare: Items | None, first: Scalar, config: Const
) -> None:
    """Merges the ranks in `listed`, whose indices count from `first`, into `best`.

    That is empty if `first` is 0. If there are too few items, it ends in `WORST` and `NO_ROW`.
    If shared memory has too few slots, `spare` has a row of slots for each query.
    """
    query, (best_ranks, best_indices), k = group_id(0), best, best.ranks.shape[1]
    own, length = listed[query], convert(listed.shape[1], int32)
    if spare is None:
        ranks, indices, slots = shared(config.slots, listed.dtype), shared(config.slots, int64), config.slots
    else:
        ranks, indices, slots = spare.ranks[query], spare.indices[query], convert(spare.ranks.shape[1], int32)
    found, nothing = shared(1, int32), (convert(WORST, listed.dtype), convert(NO_ROW, int64))

    def ranks_and_places(start: Scalar) -> list[Item]:
        places = [convert(start, int32) + i * slots for i in range(_IN_FLIGHT)]
        loaded = [own[convert(min(x, length - 1), uint32)] for x in places]
        return [(rank if x < length else WORST, x) for rank, x in zip(loaded, places)]

    def item_at(rank: Scalar, place: Scalar) -> Item:
        return rank, first + convert(listed_row(picks, query, min(place, length - 1), config.blocks), int64)

    def gather(item: Item, bound: Item) -> None:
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
    _sort(ranks, indices, convert(slots, int32))

    # If the slots overflow, the k-th best of what did fit is a tighter bound for another try.
    count = convert(slots + 1, int32)
    while count > slots:
        bound = ranks[k - 1], indices[k - 1]
        if first:
            earlier = best_ranks[query, k - 1], best_indices[query, k - 1]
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
                    if rank <= bound[0] and rank < WORST:
                        gather(item_at(rank, place), bound)
            if first and slot < k:
                gather((best_ranks[query, slot], best_indices[query, slot]), bound)
        barrier()
        count = found[0]
        _sort(ranks, indices, min(count, slots))

    for slot in parallel(k):
        best_ranks[query, slot], best_indices[query, slot] = ranks[slot], indices[slot]
