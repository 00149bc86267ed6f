"""The CPU's forms of the kernels in `selection`. Their heap has the worst item on top."""

from __future__ import annotations

from typing import Any

from jointmatrix.dtypes import int64
from jointmatrix.language import Const, group_id, shared
from jointmatrix.language.private import aligned
from jointmatrix.ops.search.order import listed_row
from jointmatrix.ops.search.ranks import NO_ROW, WORST, precedes


def _sink(heap: Any, item: Any, start: Any, size: Any) -> None:
    """Replaces the item at `start`."""
    (ranks, indices), place = heap, start
    while 2 * place + 1 < size:
        left, right = 2 * place + 1, min(2 * place + 2, size - 1)
        child = right if precedes((ranks[left], indices[left]), (ranks[right], indices[right])) else left
        if not precedes(item, (ranks[child], indices[child])):
            break
        ranks[place], indices[place] = ranks[child], indices[child]
        place = child
    ranks[place], indices[place] = item


def _unheap(heap: Any, size: Any, target: Any) -> None:
    ranks, indices = heap
    for last in range(size - 1, -1, -1):
        worst = ranks[0], indices[0]
        _sink(heap, (ranks[last], indices[last]), 0, last)
        target[0][last], target[1][last] = worst


def sort(ranks: Any, indices: Any, offsets: Any, config: Const) -> None:
    start, stop = offsets[group_id(0)], offsets[group_id(0) + 1]
    heap, size = (ranks[start:stop], indices[start:stop]), stop - start
    for place in range(size // 2 - 1, -1, -1):
        _sink(heap, (heap[0][place], heap[1][place]), place, size)
    _unheap(heap, size, heap)


def select(listed: Any, picks: Any, best: Any, spare: Any, first: Any, kept: Any, config: Const) -> None:
    """A list that is sorted best first is a heap, read backwards."""
    query, k = group_id(0), best[0].shape[1]
    if spare is None:
        heap = shared(config.slots, listed.dtype), shared(config.slots, int64)
    else:
        heap = aligned(spare[0], 1)[query], aligned(spare[1], 1)[query]
    (ranks, indices), result = heap, (best[0][query], best[1][query])
    for i in range(k):
        ranks[k - 1 - i] = result[0][i] if kept else WORST
        indices[k - 1 - i] = result[1][i] if kept else NO_ROW
    own, worst = aligned(listed, 1)[query], ranks[0]
    for place in range(own.shape[0]):
        if own[place] <= worst and own[place] < WORST:
            item = own[place], first + listed_row(picks, query, place, config.blocks)
            if precedes(item, (ranks[0], indices[0])):
                _sink(heap, item, 0, k)
                worst = ranks[0]
    _unheap(heap, k, result)
