"""`a @ b` for dense, packed and sparse operands, on every target. A chip differs only by its `Config`."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType
from jointmatrix.language import Array, Const, Matrix, Scalar, apply, convert, fill, load, mad, store, tiles
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue, batch_index, finish, without_negative_zeros


class Config(NamedTuple):
    tile: tuple[int, int, int]  # the rows and columns of the result, and the K of one step
    a_type: DType  # as `mad` takes it
    b_type: DType
    acc_type: DType
    op: str = "mul"
    split_k: int = 1
    signed_zeros: bool = True  # the chip's sums can be -0
    held_type: DType | None = None  # holds every sum, in fewer registers, while the next tile is summed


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


def _differing(both: Scalar, of_a: Scalar, of_b: Scalar) -> Scalar:
    return of_a + of_b - 2 * both


def matmul(
    a: Array,
    b: Array,
    d: Array,
    epilogue: Epilogue,
    config: Const,
    steps: Scalar = None,
    counts: tuple[Array, Array] | None = None,
) -> None:
    """Each array is (*batch, rows, columns). A part of a split K has so many `steps`.

    `counts` has the set bits of A's rows and B's columns, which turn an AND product into an XOR product.
    """
    rows, cols, depth = config.tile
    for corner in tiles(d.shape, (rows, cols)):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        x, y = a[batch_index(a, batch)], b[batch_index(b, batch)]
        if config.split_k == 1:
            acc = partial_product(x, y, row, col, 0, y.shape[0], config)
        else:
            acc = fill(0, (rows, cols), config.acc_type)
            for part in range(config.split_k):  # on Hopper, each goes to one work-group of a cluster
                start = part * steps * depth
                acc += partial_product(x, y, row, col, start, min(start + steps * depth, y.shape[0]), config)
        if config.signed_zeros:
            acc = without_negative_zeros(acc)
        if counts is not None:
            of_a, of_b = [count[batch_index(count, batch)] for count in counts]
            acc = apply(_differing, acc, load(of_a, (row, 0), (rows, 1)), load(of_b, (0, col), (1, cols)))
        if config.held_type is not None:
            acc = convert(convert(acc, config.held_type), config.acc_type)
        store(d[batch], (row, col), finish(acc, d, batch, row, col, epilogue))
