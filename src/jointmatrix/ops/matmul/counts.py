"""The set bits of each row of A and column of B, from which Hopper's AND product gives the XOR product."""

from __future__ import annotations

from math import prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import int32, uint64
from jointmatrix.ir import Options
from jointmatrix.language import cdiv, convert, fill, group_id, load, popcount, reduce, store
from jointmatrix.language.private import aligned
from jointmatrix.ops.matmul.repack import swapped
from jointmatrix.ops.matmul.tiles import tile_count, tile_origin
from jointmatrix.runtime.plan import Kernel, Recorder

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


def count_bits(plan: Recorder, a: View, b: View) -> tuple[View, View]:
    """Both operands are bytes that are aligned along K."""
    operands = a, swapped(b)
    # In whole tiles, so that each batch's counts are aligned.
    shapes = [(*x.geometry.shape[:-2], cdiv(x.geometry.shape[-2], _TILE[0]) * _TILE[0], 1) for x in operands]
    memory, start, parts = plan.scratch((sum(map(prod, shapes)),), int32), 0, []
    for x, padded in zip(operands, shapes):
        _, (*rows, length), strides = x.geometry
        words = x._replace(geometry=Geometry(uint64, (*rows, length // 8), (*strides[:-1], 8)))
        geometry = Geometry.dense(int32, padded)._replace(shape=(*rows, 1))
        parts.append(
            (words, x, memory._replace(address=memory.address + start * int32.itemsize, geometry=geometry))
        )
        start += prod(padded)
    plan.launch(Kernel(_count, Options(unchecked=True, pdl_launch=True)), start // _TILE[0], *parts)
    return parts[0][2], swapped(parts[1][2])
