"""The set bits of each row of A and column of B, from which Hopper's AND product gives the XOR product."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import int32
from jointmatrix.language import Array, Const, Matrix, convert, fill, load, popcount, reduce, store, tiles


class Rows(NamedTuple):
    """Each is (*batch, row, column)."""

    words: Array  # the whole uint64 of `data`
    data: Array
    counts: Array


def _set_bits(m: Matrix) -> Matrix:
    return reduce(convert(popcount(m), int32), "sum", 1)


def count_bits(a: Rows, b: Rows, tile: Const) -> None:
    for words, data, counts in a, b:
        for corner in tiles(counts.shape[:-1], tile[:1]):
            batch, row, length = corner[:-1], corner[-1], words.shape[-1]
            acc = fill(0, (tile[0], 1), int32)
            for col in range(0, length, tile[1]):
                acc += _set_bits(load(words[batch], (row, col), tile))
            if data.shape[-1] % 8:
                acc += _set_bits(load(data[batch], (row, 8 * length), (tile[0], 8)))
            store(counts[batch], (row, 0), acc)
