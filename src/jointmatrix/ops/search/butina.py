"""Butina's clusters, without holding all pairs of neighbours.

One scan counts each row's neighbours, which orders the candidates for centroids. They are then taken in
batches, and only those that are still free search for neighbours, among the rows that are still free.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST
from jointmatrix.dtypes import uint8, uint64
from jointmatrix.language import Const, group_id, parallel
from jointmatrix.language.private import aligned
from jointmatrix.operands.array import scratch, to_device
from jointmatrix.ops.search.items import Each
from jointmatrix.ops.search.launch import launch, retyped
from jointmatrix.ops.search.metrics import Metric, Threshold
from jointmatrix.ops.search.rows import Rows
from jointmatrix.ops.search.scanner import Progress, Request
from jointmatrix.ops.search.streaming import upload
from jointmatrix.ops.search.within import Found, HitSearch

_FREE = -1
_BATCH_HITS = 1 << 19  # the most neighbours that a batch of several candidates had at first
_BATCH_BYTES = 16 << 20  # the most in their rows
Indices = NDArray[np.int64]


def _take(taken: Any, rows: Any, indices: Any, config: Const) -> None:
    row = aligned(rows, 1)[indices[group_id(0)]]
    for word in parallel(rows.shape[1]):
        taken[group_id(0), word] = row[word]


def _assign(labels: Any, candidates: Any, lists: Any, offsets: Any, neighbours: Any, config: Const) -> None:
    """Each candidate that is still free takes its free neighbours. A label is the centroid's row, for now."""
    for i in range(candidates.shape[0]):
        row = candidates[i]
        if labels[row] == _FREE:
            labels[row] = row
            for place in range(offsets[lists[i]], offsets[lists[i] + 1]):
                if labels[neighbours[place]] == _FREE:
                    labels[neighbours[place]] = row


def _cluster(labels: Indices, candidates: Indices, lists: Indices, found: Found) -> None:
    fetched = (to_device(x.owner, HOST) for x in (found.offsets, found.items.indices))
    launch(_assign, 1, *(as_view(x, "list") for x in (labels, candidates, lists, *fetched)), config=Each())


def find_clusters(
    rows: Rows, metric: Metric, threshold: Threshold, progress: Progress | None = None
) -> tuple[Indices, Indices]:
    """`progress` counts up to twice the number of pairs."""
    rows, like, length = rows.cleaned(), rows.view, rows.length
    search = HitSearch(Request(rows, rows, metric, skips_self=True, progress=progress), threshold)
    counts, labels = search.counts, np.full(length, _FREE)
    order = np.argsort(counts, kind="stable")[::-1]  # RDKit takes the higher index first on a tie
    waiting = order[: np.count_nonzero(counts)]
    if search.is_listed:
        _cluster(labels, waiting, waiting, search.grouped())
        waiting = waiting[:0]
    del search
    done = 0
    while True:
        waiting = waiting[labels[waiting] == _FREE]
        if progress:
            progress((length - len(waiting) - done) * length)
            done = length - len(waiting)
        if not len(waiting):
            break
        batch = waiting[: max(_BATCH_BYTES // rows.clean_bytes, 1)]
        batch = batch[: max(np.searchsorted(np.cumsum(counts[batch]), _BATCH_HITS), 1)]
        taken = scratch((len(batch), rows.clean_bytes), uint8, like)
        words = (retyped(x, uint64) for x in (taken, rows.view))
        launch(_take, len(batch), *words, upload(batch, like), config=Each())
        request = Request(Rows(taken, rows.bits), rows, metric, upload(labels == _FREE, like))
        _cluster(labels, batch, np.arange(len(batch)), HitSearch(request, threshold).grouped())

    everyone = np.arange(length)
    labels = np.where(labels == _FREE, everyone, labels)
    centroids, numbers = order[labels[order] == order], np.empty(length, np.int64)
    numbers[centroids] = everyone[: len(centroids)]
    return numbers[labels], centroids
