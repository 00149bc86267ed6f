"""The set bits of each row of A and column of B, from which Hopper's AND product gives the XOR product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.dtypes import int32, uint64
from jointmatrix.ir import Options
from jointmatrix.language import cdiv, convert, fill, group_id, load, popcount, reduce, store
from jointmatrix.language.private import aligned
from jointmatrix.operands.array import allocator
from jointmatrix.ops.matmul.repack import swapped
from jointmatrix.ops.matmul.tiles import tile_count, tile_origin
from jointmatrix.runtime.kernel import Kernel, prepare

_TILE = (8, 128)  # of words: enough loads in flight for the memory's full rate


def _count(a: Any, b: Any) -> None:
    """Each operand is its whole words, its bytes and its counts."""
    number, first = group_id(0), tile_count(a[2], (_TILE[0], 1))
    words, data, counts = a if number < first else b
    batch, row, _ = tile_origin(number if number < first else number - first, counts, (_TILE[0], 1), 1)
    sums, length = fill(0, (_TILE[0], 1), int32), words.shape[-1]
    for col in range(0, length, _TILE[1]):
        sums += reduce(convert(popcount(load(aligned(words[batch], 1), (row, col), _TILE)), int32), "sum", 1)
    sums += reduce(convert(popcount(load(data[batch], (row, 8 * length), (_TILE[0], 8))), int32), "sum", 1)
    store(counts[batch], (row, 0), sums)


def counting(a: View, b: View, like: View) -> tuple[tuple[View, View], Callable[[Launch], Launch]]:
    """The counts' arrays, and what turns a launch whose last two values are their addresses into one that
    counts first. Both operands are bytes that are aligned along K."""
    parts, sizes = [], []
    for x in a, swapped(b):
        _, (*rows, length), strides = x.geometry
        words = x._replace(geometry=Geometry(uint64, (*rows, length // 8), (*strides[:-1], 8)))
        # In whole tiles, so that each batch's counts are aligned.
        padded = Geometry.dense(int32, (*rows[:-1], cdiv(rows[-1], _TILE[0]) * _TILE[0], 1))
        parts.append((words, x, x._replace(geometry=padded._replace(shape=(*rows, 1)), writable=True)))
        sizes.append(prod(padded.shape))
    count = prepare(Kernel(_count, Options(unchecked=True, pdl_launch=True)), sum(sizes) // _TILE[0], *parts)
    allocate = allocator((sum(sizes),), int32, like)

    def wrap(launch: Launch) -> Launch:
        def both(values: Sequence[Any], stream: int) -> None:
            _memory, first = allocate()
            second = first + sizes[0] * int32.itemsize
            assert count is not None
            count([values[0], values[0], first, values[1], values[1], second], stream)
            launch([*values, first, second], stream)

        return both

    return (parts[0][2], swapped(parts[1][2])), wrap
