"""A search makes many launches on parts of a few arrays. These make the parts."""

from __future__ import annotations

from math import prod

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, bit
from jointmatrix.operands.packed import Packed


def table(memory: View, dtype: DType, rows: int, cols: int, pitch: int, offset: int = 0) -> View:
    """A 2-D array at `offset` bytes into another, whose rows are `pitch` bytes apart."""
    return View(memory.address + offset, Geometry(dtype, (rows, cols), (pitch, dtype.itemsize)), *memory[2:])


def sliced(array: View, start: int, count: int, axis: int = 0) -> View:
    """At most `count` places from `start` on."""
    dtype, shape, strides = array.geometry
    shape = *shape[:axis], min(count, shape[axis] - start), *shape[axis + 1 :]
    return View(array.address + start * strides[axis], Geometry(dtype, shape, strides), *array[2:])


def retyped(array: View, dtype: DType) -> View:
    """The same contiguous rows as another type."""
    old, (rows, cols), (pitch, _) = array.geometry
    return table(array, dtype, rows, cols * old.itemsize // dtype.itemsize, pitch)


def as_bits(array: View) -> Packed:
    *leading, width = array.geometry.shape
    return Packed(array, bit, (*leading, 8 * width))


def as_table(array: View) -> View:
    """A 1-D array as one row, and a 2-D array as it is."""
    dtype, shape, strides = array.geometry
    return array if len(shape) == 2 else array._replace(geometry=Geometry(dtype, (1, *shape), (0, *strides)))


def as_list(array: View) -> View:
    """The elements of a dense array."""
    return array._replace(geometry=Geometry.dense(array.geometry.dtype, (prod(array.geometry.shape),)))
