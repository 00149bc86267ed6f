"""What a layer's gradients need beside the kernels of the layer itself.

That of the weights is the result's gradient, transposed, times the matrix of patches. K runs through the
pixels. It is long and the result is small, so it is split among the work-groups.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType
from jointmatrix.language import Array, Const, Scalar, fill, load, mad, store, tiles

ADDED_AT_ONCE, ADDED_LENGTH = 8, 512  # so many parts' loads are in flight together, each of that length
CLEARED_LENGTH = 8192


class Config(NamedTuple):
    tile: tuple[int, int, int]  # filters, the weights in one, and pixels
    a_type: DType
    b_type: DType
    acc_type: DType


def weight_gradient(grad: Array, patches: Array, parts: Array, length: Scalar, config: Const) -> None:
    """`grad` is (group, filter, pixel). `parts` is (part, group, filter, weight), of `length` pixels each."""
    rows, cols, depth = config.tile
    for part, group, row, col in tiles(parts.shape, (rows, cols)):
        acc, start = fill(0, (rows, cols), config.acc_type), part * int(length)
        for k in range(start, min(start + int(length), grad.shape[2]), depth):
            a = load(grad[group], (row, k), (rows, depth), "a", config.a_type)
            acc = mad(a, load(patches[group], (k, col), (depth, cols), "b", config.b_type), acc)
        store(parts[part, group], (row, col), acc)


def add_parts(parts: Array, total: Array) -> None:
    """The sum of the rows of `parts`, in order, into the one row of `total`."""
    for (col,) in tiles(total.shape[1:], (ADDED_LENGTH,)):
        acc = fill(0, (1, ADDED_LENGTH), parts.dtype)
        for first in range(0, parts.shape[0], ADDED_AT_ONCE):
            acc = sum([load(parts, (first + i, col), acc.shape) for i in range(ADDED_AT_ONCE)], acc)
        store(total, (0, col), acc)


def clear(row: Array) -> None:
    for (col,) in tiles(row.shape[1:], (CLEARED_LENGTH,)):
        store(row, (0, col), fill(0, (1, CLEARED_LENGTH), row.dtype))
