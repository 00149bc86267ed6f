"""A small result with a long K: parts of K are multiplied as a batch, and a second kernel adds them up."""

from __future__ import annotations

from math import prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.compiler.ir import Options
from jointmatrix.compiler.language import cdiv, fill, group_id, load, store, unrolled
from jointmatrix.dtypes import DType
from jointmatrix.ops.matmul.shapes import Shapes
from jointmatrix.ops.matmul.tiles import finish, place
from jointmatrix.runtime.kernel import Kernel

SIDE = 8  # of the second kernel's tiles
_IN_FLIGHT = 8  # parts that it loads at once

# These fix the order of summation, so they do not follow the card's size.
_GROUPS, _TILE, _MAX_PARTS = 132, 64, 32
_STEP = 16  # parts start on a whole instruction, and on 16 bytes
_MIN_PART, _MIN_SAVED = 256, 1792  # values of K: what is worth a work-group, and what is worth a launch


def part_count(shapes: Shapes) -> int:
    """Into how many equal parts K is cut on a GPU."""
    tiles, k = prod(shapes.batch) * cdiv(shapes.m, _TILE) * cdiv(shapes.n, _TILE), shapes.k
    most = min(_MAX_PARTS, _GROUPS // tiles, k // _MIN_PART)
    fitting = (n for n in range(most, 2, -1) if k % (n * _STEP) == 0 and k - k // n >= _MIN_SAVED)
    return next(fitting, 1)


def in_parts(operand: View, k_axis: int, count: int) -> View:
    """With one more batch axis, for the parts. `k_axis` is -1 or -2."""
    dtype, (*batch, rows, cols), (*outer, down, across) = operand.geometry
    sizes = [rows, cols]
    sizes[k_axis] //= count
    step = sizes[k_axis] * (down, across)[k_axis]
    return operand._replace(geometry=Geometry(dtype, (*batch, count, *sizes), (*outer, step, down, across)))


def partial_sums(shape: tuple[int, ...], dtype: DType, count: int) -> tuple[Geometry, Geometry]:
    """One piece of memory: as a stack of padded parts for `add_parts`, and as the first product's result."""
    *batch, m, n = shape
    rows = m + -m % SIDE
    stack = Geometry.dense(dtype, (*batch, count * rows, n + -n % SIDE))
    *outer, down, across = stack.strides
    return stack, Geometry(dtype, (*batch, count, m, n), (*outer, rows * down, down, across))


def tile_total(shape: tuple[int, ...]) -> int:
    return int(prod(shape[:-2]) * cdiv(shape[-2], SIDE) * cdiv(shape[-1], SIDE))


def _add_parts(stack: Any, d: Any, tail: Any) -> None:
    batch, row, col = place(group_id(0), d, (SIDE, SIDE), 1)
    parts, rows = stack[batch], cdiv(d.shape[-2], SIDE) * SIDE
    sums = fill(0, (SIDE, SIDE), stack.dtype)
    for top in range(row, parts.shape[0], _IN_FLIGHT * rows):
        sums = sum([load(parts, (top + i * rows, col), (SIDE, SIDE)) for i in unrolled(_IN_FLIGHT)], sums)
    store(d[batch], (row, col), finish(sums, d, batch, row, col, tail))


ADD_PARTS = Kernel(_add_parts, Options(trusted=True, follows=True))
