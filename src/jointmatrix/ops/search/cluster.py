"""Searches a Dask array: a task for each chunk, wherever the scheduler runs it, then a tree of merges."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jointmatrix.arrays.view import HOST
from jointmatrix.operands.array import to_device
from jointmatrix.ops.search.ranks import Metric
from jointmatrix.ops.search.rows import read_rows
from jointmatrix.ops.search.streaming import search_all

_FAN_IN = 8


class Found(NamedTuple):
    """The best of some neighbouring rows. Indices count from the first of those."""

    scores: np.ndarray[Any, Any]
    indices: np.ndarray[Any, Any]
    rows: int


def is_dask_array(x: Any) -> bool:
    return hasattr(x, "__dask_graph__") and hasattr(x, "chunks")


def _search_chunk(queries: Any, chunk: Any, k: int, metric: Metric, device: str) -> Found:
    rows = read_rows(chunk, "a chunk of database")
    if not rows.length:
        nothing = np.empty((len(queries), 0), np.int64)
        return Found(nothing.astype(metric.score_type.numpy), nothing, 0)
    best = search_all(read_rows(to_device(queries, device), "queries"), rows, min(k, rows.length), metric)
    return Found(to_device(best[0], HOST), to_device(best[1], HOST), rows.length)


def _merge(parts: list[Found], k: int, metric: Metric) -> Found:
    *firsts, rows = np.cumsum([0, *(part.rows for part in parts)])
    scores = np.hstack([part.scores for part in parts])
    indices = np.hstack([part.indices + first for part, first in zip(parts, firsts)])
    order = np.argsort(-scores if metric.tanimoto else scores, axis=1, kind="stable")[:, :k]
    return Found(np.take_along_axis(scores, order, 1), np.take_along_axis(indices, order, 1), int(rows))


def search_chunks(queries: Any, database: Any, k: int, metric: Metric, device: str) -> Found:
    """`queries` is a NumPy array. Each task moves it to `device`, on its own machine."""
    from dask.delayed import delayed

    shared = delayed(queries, traverse=False)
    chunks = database.rechunk({1: -1}).to_delayed().ravel()
    parts = [delayed(_search_chunk)(shared, chunk, k, metric, device) for chunk in chunks]
    while len(parts) > 1:
        parts = [delayed(_merge)(parts[i : i + _FAN_IN], k, metric) for i in range(0, len(parts), _FAN_IN)]
    found: Found = parts[0].compute()
    return found
