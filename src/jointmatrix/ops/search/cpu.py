"""The CPU's forms of the kernels in `gpu` and `selection`: plain loops, and a heap."""

from __future__ import annotations

from typing import Any

from jointmatrix.compiler.language import Const, aligned, convert, group_id, popcount, shared
from jointmatrix.dtypes import int32, int64
from jointmatrix.ops.search.ranks import WORST, pair_counts, picked_row, precedes, rank_of


def _rank(queries: Any, query: Any, rows: Any, row: Any, config: Any) -> Any:
    """The loop's bound shows LLVM that no access needs a check. A constant bound also unrolls it."""
    x, y, metric = aligned(queries, 1)[query], aligned(rows, 1)[row], config.metric

    def of(words: Any) -> Any:
        sums = [convert(0, int32)] * (1 + metric.tanimoto)
        for word in range(words):
            sums = [total + more for total, more in zip(sums, pair_counts(x[word], y[word], metric))]
        return rank_of(sums, metric)

    usual = config.tile[1]
    return of(usual) if x.shape[0] == usual and y.shape[0] == usual else of(min(x.shape[0], y.shape[0]))


def _my_range(length: Any, share: int) -> Any:
    return range(group_id(0) * share, min((group_id(0) + 1) * share, length))


def count_bits(rows: Any, counts: Any, padding: Any, config: Const) -> None:
    for row in _my_range(counts.shape[0], config.tile[0]):
        total = convert(padding, int32)
        if row < rows.shape[0]:
            words, total = aligned(rows, 1)[row], convert(0, int32)
            for word in range(words.shape[0]):
                total += convert(popcount(words[word]), int32)
        counts[row, 0] = total


def scan_few(queries: Any, rows: Any, minima: Any, config: Const) -> None:
    block, query = divmod(group_id(0), queries.shape[0])
    best = convert(WORST, minima.dtype)
    for row in range(block * config.block, min((block + 1) * config.block, rows.shape[0])):
        best = min(best, _rank(queries, query, rows, row, config))
    minima[query, block] = best


def rescan(queries: Any, rows: Any, picks: Any, ranks: Any, config: Const) -> None:
    query = group_id(1)
    for place in _my_range(ranks.shape[1], config.tile[0]):
        row = picked_row(picks, query, place, config.block)
        ranks[query, place] = _rank(queries, query, rows, row, config) if row < rows.shape[0] else WORST


def select(
    listed: Any, picks: Any, best: Any, best_indices: Any, first: Any, kept: Any, config: Const
) -> None:
    """The heap has the worst item on top. So a list that is sorted best first is one, read backwards."""
    query, k = group_id(0), best.shape[1]
    ranks, indices = shared(config.slots, listed.dtype), shared(config.slots, int64)

    def at(place: Any) -> tuple[Any, Any]:
        return ranks[place], indices[place]

    def replace_top(item: Any, size: Any) -> None:
        place, sinking = 0, True
        while sinking and 2 * place + 1 < size:
            left, right = 2 * place + 1, min(2 * place + 2, size - 1)
            child = right if precedes(at(left), at(right)) else left
            sinking = precedes(item, at(child))
            if sinking:
                ranks[place], indices[place] = at(child)
                place = child
        ranks[place], indices[place] = item

    for i in range(k):
        ranks[k - 1 - i] = best[query, i] * config.sign if kept else WORST
        indices[k - 1 - i] = best_indices[query, i] if kept else 0
    own, worst = listed[query], ranks[0]
    for place in range(own.shape[0]):
        if own[place] <= worst:
            item = own[place], first + picked_row(picks, query, place, config.block)
            if precedes(item, at(0)):
                replace_top(item, k)
                worst = ranks[0]
    for last in range(k - 1, -1, -1):
        best[query, last], best_indices[query, last] = ranks[0] * config.sign, indices[0]
        replace_top(at(last), last)
