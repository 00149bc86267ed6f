"""Small kernels that copy rows, and that fill, move and convert lists."""

from __future__ import annotations

from jointmatrix.dtypes import bit, boolean, int8, uint8
from jointmatrix.language import (
    Array,
    Const,
    Scalar,
    apply,
    bitcast,
    convert,
    group_id,
    load,
    parallel,
    store,
)
from jointmatrix.ops.search.kernels.direct import Hits, next_slot
from jointmatrix.ops.search.kernels.scores import Items, score_of

SHARE = 1024  # the elements of a list that one work-group takes
FREE = -1  # the label of a row that is in no cluster yet


def copy_rows(target: Array, source: Array, bits: Scalar, tile: Const) -> None:
    """Booleans go into an array of bits. Spare bits and padding become 0."""
    corner = _, left = group_id(0) * tile[0], group_id(1) * tile[1]
    x = load(source, corner, tile, "a", other=-128 if source.dtype is int8 else 0)
    if source.dtype is boolean:
        x = convert(x, bit)
    elif source.dtype is int8:
        x = bitcast(x, uint8) ^ 128
    elif source.dtype is uint8 and bits % 8 and 0 <= bits // 8 - left < tile[1]:
        last, mask = bits // 8 - left, convert((1 << bits % 8) - 1, uint8)  # the byte with spare bits
        x = apply(lambda byte, _, col: byte & mask if col == last else byte, x, coords=True)
    store(target, corner, x)


def take_rows(taken: Array, rows: Array, indices: Array) -> None:
    row = rows[indices[group_id(0)]]
    for word in parallel(rows.shape[1]):
        taken[group_id(0), word] = row[word]


def _share(length: Scalar) -> tuple[Scalar, Scalar]:
    """The first element of this work-group, and their number."""
    return group_id(0) * SHARE, min(length - group_id(0) * SHARE, SHARE)


def clear(counts: Array) -> None:
    first, count = _share(counts.shape[0])
    for i in parallel(count):
        counts[first + i] = 0


def to_scores(scores: Array | None, ranks: Array, metric: Const) -> None:
    """Without `scores`, they replace the ranks."""
    first, count = _share(ranks.shape[0])
    for i in parallel(count):
        score = score_of(ranks[first + i], metric)
        if scores is None:
            ranks[first + i] = bitcast(score, ranks.dtype)
        else:
            scores[first + i] = score


def without_self(others: Items, best: Items) -> None:
    """Leaves out each query's own row, or else its last."""
    first, count = _share(best.ranks.shape[0])
    for i in parallel(count):
        query, skipped = first + i, 0
        for slot in range(others.ranks.shape[1]):
            skipped = 1 if best.indices[query, slot] == query else skipped
            others.ranks[query, slot] = best.ranks[query, slot + skipped]
            others.indices[query, slot] = best.indices[query, slot + skipped]


def group_by_query(hits: Hits, listed: Hits) -> None:
    first, count = _share(hits.ranks.shape[0])
    for i in parallel(count):
        slot = next_slot(hits, listed.queries[first + i])
        hits.ranks[slot], hits.indices[slot] = listed.ranks[first + i], listed.indices[first + i]


def assign(labels: Array, candidates: Array, lists: Array, offsets: Array, neighbours: Array) -> None:
    """Each candidate that is still free takes its free neighbours. A label is the centroid's row, for now."""
    for i in range(candidates.shape[0]):
        row = candidates[i]
        if labels[row] == FREE:
            labels[row] = row
            for slot in range(offsets[lists[i]], offsets[lists[i] + 1]):
                if labels[neighbours[slot]] == FREE:
                    labels[neighbours[slot]] = row
