"""Searches a Dask array: a task for each chunk, wherever the scheduler runs it, and then merges."""

from __future__ import annotations

from collections.abc import Iterator
from math import isnan
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.view import HOST, View
from jointmatrix.ops.search import within
from jointmatrix.ops.search.arguments import read_rows
from jointmatrix.ops.search.kernels.scores import Items, Metric
from jointmatrix.ops.search.metrics import Threshold
from jointmatrix.ops.search.nearest import find_nearest
from jointmatrix.ops.search.request import Request
from jointmatrix.ops.search.results import as_ranks, stored_type
from jointmatrix.ops.search.streaming import upload
from jointmatrix.runtime.array import to_device

_FAN_IN = 8


class _Queries(NamedTuple):
    """Each task moves the rows to `device`, on its own machine."""

    rows: Any
    metric: Metric
    device: str


class _Best(NamedTuple):
    """The best of some neighbouring rows. Indices count from the first of those."""

    ranks: NDArray[Any]
    indices: NDArray[np.int64]
    rows: int
    counted: int  # of those rows


class _Hits(NamedTuple):
    counts: NDArray[np.int64]  # for each query
    items: tuple[NDArray[Any], NDArray[np.int64]] | None  # None if they were too many to send
    rows: int


def is_dask_array(x: Any) -> bool:
    return hasattr(x, "__dask_graph__") and hasattr(x, "chunks")


def with_lengths(x: Any) -> Any:
    return x.copy().compute_chunk_sizes() if isnan(x.shape[0]) else x


def _tasks(queries: _Queries, database: Any, where: Any) -> Iterator[tuple[Any, Any, Any]]:
    from dask.array.core import from_array
    from dask.delayed import delayed

    shared, chunks = delayed(queries, traverse=False), database.rechunk({1: -1}).to_delayed().ravel()
    if where is not None and not is_dask_array(where):
        where = from_array(where, name=False)  # type: ignore[no-untyped-call]
    filters = [None] * len(chunks) if where is None else where.rechunk(database.chunks[:1]).to_delayed()
    return ((shared, *pair) for pair in zip(chunks, filters, strict=True))


def _request(queries: _Queries, chunk: Any, where: Any) -> Request:
    is_distance = queries.metric.is_distance
    wanted = read_rows(to_device(queries.rows, queries.device), "queries", is_distance, one_row=True).rows
    rows = read_rows(chunk, "a chunk of database", is_distance).rows
    return Request(wanted, rows, queries.metric, None if where is None else upload(where, wanted.view))


def _fetched(items: Items) -> tuple[NDArray[Any], NDArray[np.int64]]:
    ranks = to_device(items.ranks.owner, HOST).view(items.ranks.geometry.dtype.numpy)
    return ranks, to_device(items.indices.owner, HOST)


def _sent(ranks: NDArray[Any], indices: NDArray[np.int64], metric: Metric, like: View) -> Items:
    return Items(as_ranks(upload(ranks.view(stored_type(metric).numpy), like), metric), upload(indices, like))


def _search_chunk(queries: _Queries, chunk: Any, where: Any, k: int) -> _Best:
    request = _request(queries, chunk, where)
    count, rows = request.queries.length, request.database.length
    counted = rows if where is None else int(np.count_nonzero(where))
    if not counted:
        return _Best(
            np.empty((count, 0), queries.metric.rank_type.numpy), np.empty((count, 0), np.int64), rows, 0
        )
    return _Best(*_fetched(find_nearest(request, (count, min(k, counted)))), rows, counted)


def _merge(parts: list[_Best], k: int) -> _Best:
    *firsts, rows = np.cumsum([0, *(part.rows for part in parts)])
    ranks = np.hstack([part.ranks for part in parts])
    indices = np.hstack([part.indices + first for part, first in zip(parts, firsts)])
    order = np.argsort(ranks, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(ranks, order, 1), np.take_along_axis(indices, order, 1)
    return _Best(*best, int(rows), sum(part.counted for part in parts))


def nearest_in_chunks(
    queries: Any, database: Any, where: Any, metric: Metric, shape: tuple[int, ...], like: View
) -> tuple[Items, int]:
    """Also the number of rows that count. If k is larger, the lists are only that long."""
    from dask.delayed import delayed

    k, tasks = shape[-1], _tasks(_Queries(to_device(queries, HOST), metric, like.device), database, where)
    parts = [delayed(_search_chunk)(*task, k) for task in tasks]
    while len(parts) > 1:
        parts = [delayed(_merge)(parts[i : i + _FAN_IN], k) for i in range(0, len(parts), _FAN_IN)]
    best: _Best = parts[0].compute()
    ranks, indices = (x.reshape(*shape[:-1], x.shape[1]) for x in (best.ranks, best.indices))
    return _sent(ranks, indices, metric, like), best.counted


def _chunk_hits(queries: _Queries, chunk: Any, where: Any, threshold: Threshold, most: int | None) -> _Hits:
    search = within.HitSearch(_request(queries, chunk, where), threshold, most)
    items = _fetched(search.grouped().items) if most is None or search.is_listed else None
    return _Hits(search.counts, items, search.request.database.length)


def within_chunks(
    queries: Any, database: Any, where: Any, metric: Metric, threshold: Threshold, like: View
) -> within.Found:
    """A chunk with more than its share of `LISTED_HITS` sends them only once all are known to fit."""
    from dask.delayed import delayed

    tasks = [*_tasks(_Queries(to_device(queries, HOST), metric, like.device), database, where)]
    arguments = delayed(threshold, traverse=False), within.LISTED_HITS // len(tasks)
    parts: list[_Hits] = delayed(list)([delayed(_chunk_hits)(*task, *arguments) for task in tasks]).compute()
    counts = sum((part.counts for part in parts[1:]), parts[0].counts)
    offsets, total = within.offsets_of(counts), int(counts.sum())
    within.check_host_room(
        total, 3 * within.result_bytes(total, metric)
    )  # in parts, joined, and as the result
    again = [i for i, part in enumerate(parts) if part.items is None]
    if again:
        sent = delayed(list)([delayed(_chunk_hits)(*tasks[i], arguments[0], None) for i in again])
        for i, part in zip(again, sent.compute()):
            parts[i] = part

    ranks, indices = np.empty(total, metric.rank_type.numpy), np.empty(total, np.int64)
    cursors, first = offsets[:-1].copy(), 0
    for own, items, rows in parts:
        assert items is not None
        slots = np.repeat(cursors - within.offsets_of(own)[:-1], own) + np.arange(len(items[0]))
        ranks[slots], indices[slots] = items[0], items[1] + first
        cursors, first = cursors + own, first + rows
    del parts
    found = within.Found(upload(offsets, like), _sent(ranks, indices, metric, like))
    within.sort_hits(found, int(counts.max(initial=0)))
    return found
