"""The CPU's forms of the kernels in `selection`. Their heap has the worst item on top."""

from __future__ import annotations

from jointmatrix.dtypes import int64
from jointmatrix.language import Array, Const, Scalar, group_id, shared
from jointmatrix.ops.search.kernels.order import listed_row
from jointmatrix.ops.search.kernels.scores import NO_ROW, WORST, Item, Items, precedes

Lists = tuple[Array, Array]  # one query's ranks and indices


def _sink(heap: Lists, item: Item, start: Scalar, size: Scalar) -> None:
    """Replaces the item at `start`."""
    (ranks, indices), slot = heap, start
    while 2 * slot + 1 < size:
        left, right = 2 * slot + 1, min(2 * slot + 2, size - 1)
        child = right if precedes((ranks[left], indices[left]), (ranks[right], indices[right])) else left
        if not precedes(item, (ranks[child], indices[child])):
            break
        ranks[slot], indices[slot] = ranks[child], indices[child]
        slot = child
    ranks[slot], indices[slot] = item


def _unheap(heap: Lists, size: Scalar, target: Lists) -> None:
    ranks, indices = heap
    for last in range(size - 1, -1, -1):
        worst = ranks[0], indices[0]
        _sink(heap, (ranks[last], indices[last]), 0, last)
        target[0][last], target[1][last] = worst


def sort(ranks: Array, indices: Array, offsets: Array) -> None:
    start, stop = offsets[group_id(0)], offsets[group_id(0) + 1]
    heap, size = (ranks[start:stop], indices[start:stop]), stop - start
    for slot in range(size // 2 - 1, -1, -1):
        _sink(heap, (heap[0][slot], heap[1][slot]), slot, size)
    _unheap(heap, size, heap)


def select(
    listed: Array, picks: Array, best: Items, spare: Items | None, first: Scalar, config: Const
) -> None:
    """A list that is sorted best first is a heap, read backwards."""
    query, k = group_id(0), best.ranks.shape[1]
    if spare is None:
        heap = shared(config.slots, listed.dtype), shared(config.slots, int64)
    else:
        heap = spare.ranks[query], spare.indices[query]
    (ranks, indices), result = heap, (best.ranks[query], best.indices[query])
    for i in range(k):
        ranks[k - 1 - i] = result[0][i] if first else WORST
        indices[k - 1 - i] = result[1][i] if first else NO_ROW
    own, worst = listed[query], ranks[0]
    for slot in range(own.shape[0]):
        if own[slot] <= worst and own[slot] < WORST:
            item = own[slot], first + listed_row(picks, query, slot, config.blocks)
            if precedes(item, (ranks[0], indices[0])):
                _sink(heap, item, 0, k)
                worst = ranks[0]
    _unheap(heap, k, result)
