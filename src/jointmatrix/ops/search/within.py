"""All rows within a threshold.

The scan counts the hits in each block, and the blocks that have any are scored again. Their hits go into a
list of fixed size. When all are counted, the result is allocated and filled from that list; or, if the list
overflowed, by a second pass. Each query's hits are then sorted.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.view import HOST, View
from jointmatrix.dtypes import int64
from jointmatrix.errors import DeviceError
from jointmatrix.language import cdiv
from jointmatrix.ops.search import config
from jointmatrix.ops.search.kernels import direct, lists
from jointmatrix.ops.search.kernels.direct import TALLIED, Hits
from jointmatrix.ops.search.kernels.scores import Items, Metric
from jointmatrix.ops.search.metrics import Threshold
from jointmatrix.ops.search.request import Arrays, Request
from jointmatrix.ops.search.results import as_ranks, for_each, new_items
from jointmatrix.ops.search.scanner import Scanner
from jointmatrix.ops.search.streaming import upload
from jointmatrix.runtime.array import _on_host, scratch
from jointmatrix.runtime.plan import PlannedCall, Recorder

LISTED_HITS = 1 << 21
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Found(NamedTuple):
    offsets: View
    items: Items


class HitSearch:
    """Counts the hits when it is made, and lists up to `listed` of them."""

    def __init__(self, request: Request, threshold: Threshold, listed: int | None = None) -> None:
        self.request, self.threshold = request, threshold
        pairs = request.queries.length * request.database.length
        room = self.room = max(min(LISTED_HITS if listed is None else listed, pairs), 1)
        ranks, indices, queries, counts = request.run(_list_hits, (), threshold, room, request.queries.length)
        self.listed = Hits(as_ranks(ranks, request.metric), indices, queries, None, counts)
        found = _on_host(counts)
        self.total = int(found[0])
        self.counts: NDArray[np.int64] = found[1:].copy()

    @property
    def is_listed(self) -> bool:
        return self.total <= self.room

    def grouped(self) -> Found:
        """Each query's hits, in any order. Call it only once."""
        like = self.request.queries.view
        items, offsets = (
            room_for(self.total, self.request.metric, like),
            upload(offsets_of(self.counts), like),
        )
        hits = Hits(*items, None, offsets, self.listed.counts)
        if self.is_listed:
            PlannedCall(_group, hits, self.listed, written=[*items, hits.counts]).run()
        else:
            self.request._replace(progress=None).run(
                _write_hits, (*items, offsets, hits.counts), self.threshold
            )
        return Found(offsets, items)


def _group(plan: Recorder, hits: Hits, listed: Hits) -> None:
    for_each(plan, *hits.ranks.geometry.shape, lists.group_by_query, hits, listed)


def _list_hits(
    plan: Recorder, request: Request, arrays: Arrays, threshold: Threshold, room: int, queries: int
) -> None:
    if not arrays:
        arrays = (
            *new_items(plan.result, (room,), request.metric),
            plan.result((room,), int64),
            plan.result((1 + queries,), int64),
        )
        for_each(plan, 1 + queries, lists.clear, arrays[-1])
    ranks, indices, owners, counts = arrays
    _collect(plan, request, threshold, Hits(as_ranks(ranks, request.metric), indices, owners, None, counts))


def _write_hits(plan: Recorder, request: Request, arrays: Arrays, threshold: Threshold) -> None:
    ranks, indices, offsets, counts = arrays
    _collect(plan, request, threshold, Hits(ranks, indices, None, offsets, counts))


def _collect(plan: Recorder, request: Request, threshold: Threshold, hits: Hits) -> None:
    if not (request.queries.length and request.database.length):
        return
    for step in Scanner(plan, request, threshold=threshold).steps():
        assert step.table is not None
        grid = cdiv(step.table.geometry.shape[1], TALLIED[1]), cdiv(step.queries, TALLIED[0])
        shape = step.config._replace(subgroups=1, skips_self=request.skips_self)
        corner = step.first_query, step.first_row
        plan.launch(
            config.subgroup_kernel(direct.collect, plan.device),
            grid,
            step.operands,
            threshold.test,
            step.table,
            hits,
            *corner,
            shape,
        )


def offsets_of(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumulative_sum(counts, include_initial=True)


def _sort(plan: Recorder, found: Found, longest: int) -> None:
    queries = found.offsets.geometry.shape[0] - 1
    plan.launch(config.sorting(longest, plan.device), queries, *found.items, found.offsets)


def sort_hits(found: Found, longest: int) -> None:
    if longest > 1:
        PlannedCall(_sort, found, longest, written=found.items).run()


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
        return new_items(partial(scratch, like=like), (total,), metric)
    except (MemoryError, RuntimeError, DeviceError) as error:  # each library has its own
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
    raise too_many(total, result_bytes(total, metric), like.device)


def find_within(request: Request, threshold: Threshold) -> Found:
    search = HitSearch(request, threshold)
    found = search.grouped()
    sort_hits(found, int(search.counts.max(initial=0)))
    return found
