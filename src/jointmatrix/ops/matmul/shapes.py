"""NumPy's rules for vectors and batches, which end in arrays of equal rank for the kernels."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

from jointmatrix.arrays.view import Geometry, View

Shape = tuple[int, ...]


class Shapes(NamedTuple):
    batch: Shape
    m: int
    n: int
    k: int
    axes: tuple[int, ...]  # which of (*batch, m, n) the result has: a vector leaves its own out

    @property
    def result(self) -> Shape:
        return tuple((*self.batch, self.m, self.n)[axis] for axis in self.axes)

    @staticmethod
    def of(a: Shape, b: Shape) -> Shapes:
        if not a or not b:
            raise ValueError(
                f"matmul needs at least one axis in each operand, but the shapes are {a} and {b}"
            )
        depth = b[-2] if len(b) > 1 else b[0]
        if a[-1] != depth:
            raise ValueError(
                f"cannot multiply shapes {a} and {b}: a has {a[-1]} columns, but b has {depth} rows"
            )
        pairs = [*zip_longest(a[-3::-1], b[-3::-1], fillvalue=1)][::-1]
        if any(x != y and 1 not in (x, y) for x, y in pairs):
            raise ValueError(
                f"the batch axes of shapes {a} and {b} do not broadcast: each pair must be equal, or 1"
            )
        batch = tuple(y if x == 1 else x for x, y in pairs)
        axes = (*range(len(batch)), *[len(batch)] * (len(a) > 1), *[len(batch) + 1] * (len(b) > 1))
        return Shapes(batch, a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1, depth, axes)

    def with_both_axes(self, array: Geometry) -> Geometry:
        """An array of the result's shape, as one of (*batch, m, n)."""
        shape, strides = (*self.batch, self.m, self.n), dict(zip(self.axes, array.strides))
        return Geometry(array.dtype, shape, tuple(strides.get(axis, 0) for axis in range(len(shape))))


def as_matrix(array: Geometry, vector_axis: int) -> Geometry:
    """A vector lies along `vector_axis` of a matrix."""
    if len(array.shape) != 1:
        return array
    order = 1 if vector_axis else -1
    return Geometry(array.dtype, (1, *array.shape)[::order], (0, *array.strides)[::order])


def swapped(view: View) -> View:
    """With the last two axes exchanged."""
    dtype, shape, strides = view.geometry
    return view._replace(
        geometry=Geometry(dtype, (*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1]))
    )


def broadcast(array: Geometry, shape: Shape, name: str) -> Geometry:
    missing = len(shape) - len(array.shape)
    sizes, strides = (1,) * missing + array.shape, (0,) * missing + array.strides
    if missing < 0 or any(size not in (1, full) for size, full in zip(sizes, shape)):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to the result's {shape}")
    return Geometry(array.dtype, shape, tuple(0 if size == 1 else x for size, x in zip(sizes, strides)))


def merge_batches(b: Geometry, *by_row: Geometry) -> list[Geometry]:
    """Joins neighbouring batch axes where the strides allow, and the last one to the rows if B is shared.

    All arrays have the full batch shape. Those in `by_row` have M as their next axis.
    """
    arrays = [b, *by_row]
    axes = [(size, [array.strides[i] for array in arrays]) for i, size in enumerate(by_row[0].shape[:-1])]
    axes[-1][1][0] = 0  # B does not move with the row
    merged = [axes.pop()]
    for size, strides in reversed(axes):
        inner_size, inner = merged[0]
        if size == 1:
            continue
        if inner_size == 1 and strides[0] == 0:
            merged[0] = size, strides
        elif all(outer == stride * inner_size for outer, stride in zip(strides, inner)):
            merged[0] = size * inner_size, inner
        else:
            merged.insert(0, (size, strides))

    def rebuild(index: int, array: Geometry) -> Geometry:
        kept, own = (merged[:-1], 2) if index == 0 else (merged, 1)
        shape = (*(size for size, _ in kept), *array.shape[-own:])
        return Geometry(array.dtype, shape, (*(strides[index] for _, strides in kept), *array.strides[-own:]))

    return [rebuild(index, array) for index, array in enumerate(arrays)]


def without_repeats(array: Geometry, own_axes: int = 2) -> Geometry:
    """Leading axes that only repeat the array get length 1, which the kernels broadcast."""
    count = len(array.shape) - own_axes
    leading = (size if stride else min(size, 1) for size, stride in zip(array.shape[:count], array.strides))
    return array._replace(shape=(*leading, *array.shape[count:]))
