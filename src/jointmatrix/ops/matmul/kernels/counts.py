"""The set bits of each row of A and column of B, from which Hopper's AND product gives the XOR product."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import int32
from jointmatrix.language import Array, convert, fill, load, popcount, reduce, store, tiles

_ROWS, _WORDS = 2, 256  # of a tile: enough loads in flight for the memory's full rate


class Rows(NamedTuple):
    """Each is (*batch, row, column)."""

    words: Array  # the whole uint64 of `data`
    data: Array
    counts: Array


def count_bits(a: Rows, b: Rows) -> None:
    for words, data, counts in a, b:
        for corner in tiles(counts.shape[:-1], (_ROWS,)):
            batch, row, length = corner[:-1], corner[-1], words.shape[-1]
            acc = fill(0, (_ROWS, _WORDS), int32)
            for col in range(0, length, _WORDS):
                acc += convert(popcount(load(words[batch], (row, col), (_ROWS, _WORDS))), int32)
            rest = convert(popcount(load(data[batch], (row, 8 * length), (_ROWS, 8))), int32)
            store(counts[batch], (row, 0), reduce(acc, "sum", 1) + reduce(rest, "sum", 1))
