"""Butina's clusters, without holding all pairs of neighbours.

One scan counts each row's neighbours, which orders the candidates for centroids. They are then taken in
batches, and only those that are still free search for neighbours, among the rows that are still free.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.view import HOST
from jointmatrix.dtypes import uint8, uint64
from jointmatrix.ops.search.kernels.lists import FREE, assign, take_rows
from jointmatrix.ops.search.kernels.scores import Metric
from jointmatrix.ops.search.metrics import Threshold
from jointmatrix.ops.search.request import Progress, Request
from jointmatrix.ops.search.rows import Rows, copy_rows
from jointmatrix.ops.search.streaming import upload
from jointmatrix.ops.search.views import retyped
from jointmatrix.ops.search.within import Found, HitSearch
from jointmatrix.runtime.array import scratch, to_device
from jointmatrix.runtime.kernel import kernel
from jointmatrix.runtime.plan import PlannedCall

_BATCH_HITS = 1 << 19  # the most neighbours that a batch of several candidates had at first
_BATCH_BYTES = 16 << 20  # the most in their rows
Indices = NDArray[np.int64]


def _cluster(labels: Indices, candidates: Indices, lists: Indices, found: Found) -> None:
    fetched = (to_device(x.owner, HOST) for x in (found.offsets, found.items.indices))
    kernel(assign)[1](labels, candidates, lists, *fetched)


def find_clusters(
    rows: Rows, metric: Metric, threshold: Threshold, progress: Progress | None = None
) -> tuple[Indices, Indices]:
    """`progress` counts up to twice the number of pairs."""
    like, length = rows.view, rows.length
    if not rows.is_clean:
        clean = scratch((length, rows.clean_bytes), uint8, like)
        PlannedCall(copy_rows, rows, clean, written=[clean]).run()
        rows = Rows(clean, 8 * rows.clean_bytes)
    search = HitSearch(Request(rows, rows, metric, skips_self=True, progress=progress), threshold)
    counts, labels = search.counts, np.full(length, FREE)
    order = np.argsort(counts, kind="stable")[::-1]  # RDKit takes the higher index first on a tie
    waiting = order[: np.count_nonzero(counts)]
    if search.is_listed:
        _cluster(labels, waiting, waiting, search.grouped())
        waiting = waiting[:0]
    del search
    done = 0
    while True:
        waiting = waiting[labels[waiting] == FREE]
        if progress:
            progress((length - len(waiting) - done) * length)
            done = length - len(waiting)
        if not len(waiting):
            break
        batch = waiting[: max(_BATCH_BYTES // rows.clean_bytes, 1)]
        batch = batch[: max(np.searchsorted(np.cumsum(counts[batch]), _BATCH_HITS), 1)]
        taken = scratch((len(batch), rows.clean_bytes), uint8, like)
        words = (retyped(x, uint64) for x in (taken, rows.view))
        kernel(take_rows)[len(batch)](*words, upload(batch, like))
        request = Request(Rows(taken, rows.bits), rows, metric, upload(labels == FREE, like))
        _cluster(labels, batch, np.arange(len(batch)), HitSearch(request, threshold).grouped())

    everyone = np.arange(length)
    labels = np.where(labels == FREE, everyone, labels)
    centroids, numbers = order[labels[order] == order], np.empty(length, np.int64)
    numbers[centroids] = everyone[: len(centroids)]
    return numbers[labels], centroids
