"""`a @ b` for dense, packed and sparse operands, on every target. A chip differs only by its `Config`."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType
from jointmatrix.language import Array, Const, Matrix, Scalar, fill, load, mad, store, tiles
from jointmatrix.language.packed import in_whole_bytes
from jointmatrix.ops.matmul.tiles import Tail, batch_index, finish, without_negative_zeros


class Config(NamedTuple):
    tile: tuple[int, int, int]  # the rows and columns of the result, and the K of one step
    a_type: DType  # as `mad` takes it
    b_type: DType
    acc_type: DType
    op: str = "mul"
    split_k: int = 1


def partial_product(
    a: Array, b: Array, row: Scalar, col: Scalar, start: Scalar, stop: Scalar, config: Config
) -> Matrix:
    """The tile at (row, col), summed over K from `start` to `stop`."""
    rows, cols, depth = config.tile
    acc = fill(0, (rows, cols), config.acc_type)
    for k in range(start, stop, depth):
        x = load(a, (row, k), (rows, depth), "a", config.a_type)
        y = load(b, (k, col), (depth, cols), "b", config.b_type)
        acc = mad(x, y, acc, op=config.op)
    return acc


def matmul(a: Array, b: Array, d: Array, epilogue: Tail, config: Const) -> None:
    """Each array is (*batch, rows, columns)."""
    for corner in tiles(d.shape, config.tile[:2]):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        x, y = a[batch_index(a, batch)], b[batch_index(b, batch)]
        acc = without_negative_zeros(partial_product(x, y, row, col, 0, y.shape[0], config))
        store(in_whole_bytes(d[batch]), (row, col), finish(acc, d, batch, row, col, epilogue))
