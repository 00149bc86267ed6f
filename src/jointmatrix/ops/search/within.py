"""All rows within a threshold.

The scan counts the hits in each block, and the blocks that have any are scored again. Their hits go into a
list of fixed size. When all are counted, the result is allocated and filled from that list; or, if the list
overflowed, by a second pass. Each query's hits are then sorted.
"""

from __future__ import annotations

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.dtypes import int64
from jointmatrix.errors import DeviceError
from jointmatrix.ir import Options
from jointmatrix.language import Const, cdiv, parallel
from jointmatrix.operands.array import _on_host, scratch
from jointmatrix.ops.search import direct, heap, selection
from jointmatrix.ops.search.direct import TALLIED, Hits, next_slot
from jointmatrix.ops.search.items import Each, Items, as_ranks, groups_for, my_share, new_items
from jointmatrix.ops.search.launch import launch
from jointmatrix.ops.search.metrics import Metric, Threshold
from jointmatrix.ops.search.scanner import Request, Scanner
from jointmatrix.ops.search.streaming import upload
from jointmatrix.runtime.places import place_of

LISTED_HITS = 1 << 21
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Found(NamedTuple):
    offsets: View
    items: Items


class HitSearch:
    """Counts the hits when it is made, and lists up to `listed` of them."""

    def __init__(self, request: Request, threshold: Threshold, listed: int | None = None) -> None:
        like, queries, rows = request.queries.view, request.queries.length, request.database.length
        self.request, self.threshold = request, threshold
        room = max(min(LISTED_HITS if listed is None else listed, queries * rows), 1)

        def count() -> tuple[Any, ...]:
            arrays = *new_items((room,), request.metric, like), scratch((room,), int64, like)
            counts = scratch((1 + queries,), int64, like)
            launch(_clear, groups_for(1 + queries), counts, config=Each())
            _collect(request, threshold, Hits(*arrays, None, counts))
            return tuple(x.owner for x in (*arrays, counts))

        ranks, indices, owners, counts = (
            as_view(x, "hits") for x in request.replayed(count, threshold, room)
        )
        self.listed = Hits(as_ranks(ranks, request.metric), indices, owners, None, counts)
        found = _on_host(counts)
        self.total = int(found[0])
        self.counts: NDArray[np.int64] = found[1:].copy()

    @property
    def is_listed(self) -> bool:
        return self.total <= self.listed.ranks.geometry.shape[0]

    def grouped(self) -> Found:
        """Each query's hits, in any order. Call it only once."""
        like = self.request.queries.view
        items, offsets = (
            room_for(self.total, self.request.metric, like),
            upload(offsets_of(self.counts), like),
        )
        hits = Hits(*items, None, offsets, self.listed.counts)
        if self.is_listed:
            launch(_place, groups_for(self.total), hits, self.listed, config=Each())
        else:
            _collect(self.request._replace(progress=None), self.threshold, hits)
        return Found(offsets, items)


def _collect(request: Request, threshold: Threshold, hits: Hits) -> None:
    if not (request.queries.length and request.database.length):
        return
    with closing(Scanner(request, threshold=threshold).steps()) as steps:
        for first_query, first_row, inputs, shape, table in steps:
            assert table is not None
            queries, blocks = table.geometry.shape
            grid, test = (cdiv(blocks, TALLIED[1]), cdiv(queries, TALLIED[0])), threshold.test
            shape = shape._replace(subgroups=1, skips_self=request.skips_self)
            launch(direct.collect, grid, *inputs, test, table, hits, first_query, first_row, config=shape)


def offsets_of(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumulative_sum(counts, include_initial=True)


def _clear(counts: Any, config: Const) -> None:
    first, count = my_share(counts.shape[0])
    for i in parallel(count):
        counts[first + i] = 0


def _place(hits: Any, listed: Any, config: Const) -> None:
    first, count = my_share(hits.ranks.shape[0])
    for i in parallel(count):
        slot = next_slot(hits, listed.queries[first + i])
        hits.ranks[slot], hits.indices[slot] = listed.ranks[first + i], listed.indices[first + i]


def sort_hits(found: Found, longest: int) -> None:
    place, subgroups = place_of([found.offsets]), 1
    if longest > 1:
        if not place.runs_cpu_kernels and longest > 128:
            subgroups = (256 if longest <= 4096 else 1024) // place.target.lanes
        kernel, queries = (
            (heap if place.runs_cpu_kernels else selection).sort,
            found.offsets.geometry.shape[0] - 1,
        )
        launch(
            kernel,
            queries,
            *found.items,
            found.offsets,
            config=Each(None, Options(subgroups, unchecked=True)),
        )


def host_memory() -> int:
    """The bytes that the process could still have without swapping, as far as the system says."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # no limit is "max"
            limits.append(int(Path(name).read_text()))
    return min(limits)


def too_many(total: int, size: int, device: str, free: int | None = None) -> MemoryError:
    room = f"{device} has no room for them" if free is None else f"only {free / 2**30:,.1f} GiB are free"
    return MemoryError(
        f"the threshold gives {total:,} hits, which need {size / 2**30:,.1f} GiB, but {room}; "
        "use a stricter threshold, or fewer queries at a time"
    )


def check_host_room(total: int, size: int) -> None:
    """Linux grants memory that it does not have, and ends the process that uses it."""
    if total > LISTED_HITS and size > (free := host_memory()):
        raise too_many(total, size, HOST, free)


def result_bytes(total: int, metric: Metric) -> int:
    """Ranks of 64 bits need another array for their scores."""
    return total * (20 if metric.rank_type is int64 else 12)


def room_for(total: int, metric: Metric, like: View) -> Items:
    if like.device == HOST:
        check_host_room(total, result_bytes(total, metric))
    try:
        return new_items((total,), metric, like)
    except (MemoryError, RuntimeError, DeviceError) as error:  # each library has its own
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
    raise too_many(total, result_bytes(total, metric), like.device)


def find_within(request: Request, threshold: Threshold) -> Found:
    search = HitSearch(request, threshold)
    found = search.grouped()
    sort_hits(found, int(search.counts.max(initial=0)))
    return found
