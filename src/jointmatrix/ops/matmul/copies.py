"""The copies of an operand that a hook, widening or an unreadable layout calls for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.compiler.capture import Capture, Hook
from jointmatrix.compiler.compound import Packing
from jointmatrix.compiler.ir import FIRST_SLOTS
from jointmatrix.compiler.language import cdiv, convert
from jointmatrix.compiler.packed import PackedArray, with_item
from jointmatrix.dtypes import DType, sparse_group, uint8
from jointmatrix.operands.elements import Index, computed
from jointmatrix.operands.packed import packed_bytes
from jointmatrix.ops import bitmask, hooks
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.hooks import call_pure
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.repack import copy_into, padded_rows, swapped
from jointmatrix.ops.matmul.shapes import as_matrix, without_repeats


def hooked(operand: Operand, is_b: bool, hook: Callable[..., Any] | BitMask, name: str) -> Operand:
    view, dtype, shape = operand[:3]
    bitmask.check(hook, name, dtype, shape)
    function = bitmask.as_function(hook)
    count = hooks.operand_coordinates(function, name, dtype, len(shape))
    capture = Capture()
    capture.freeze(Hook(function), name, True)
    for read in view, *capture.views:
        read.library.refuse_gradients(read.owner)
    if operand.metadata:
        return operand._replace(view=as_view(_stored_through(operand, Hook(function), count), name))
    return k_major(operand, is_b, dtype, function, count) if shape else operand


def k_major(
    operand: Operand, is_b: bool, dtype: DType, hook: Callable[..., Any] | None = None, coordinates: int = 0
) -> Operand:
    """A copy in `dtype` that is contiguous along K. If it is packed, its spare bits are zero."""
    if operand.metadata:
        return operand._replace(
            view=k_major(Operand.plain(operand.view), is_b, operand.view.geometry.dtype).view
        )
    shape, k_axis = operand.shape, operand.k_axis(is_b)
    ndim, turned = len(shape), k_axis == -2
    if (operand.axis or 0) < -2:  # a tile's elements would all lie in different bytes
        data = packed_bytes(operand.view, operand.in_kernel(), shape, Packing(operand.dtype, ndim + k_axis))
        operand = Operand(as_view(data, "an operand"), operand.dtype, shape, k_axis)
    geometry = as_matrix(operand.view.geometry, 1)
    source: Any = operand.view._replace(geometry=geometry if coordinates else without_repeats(geometry))
    source = swapped(source) if turned else source
    sizes = source.geometry.shape
    if operand.axis is not None:
        axis = len(sizes) + (-3 - operand.axis if turned else operand.axis)
        sizes = with_item(sizes, axis, shape[operand.axis])
        source = PackedArray(source, sizes[axis], Packing(operand.dtype, axis))

    stored = (*sizes[:-1], cdiv(sizes[-1], dtype.per_byte))
    copy = padded_rows(stored, uint8 if dtype.per_byte > 1 else dtype, operand.view)
    axes = (-1,) if ndim == 1 else (*range(ndim - 2), *((-1, -2) if turned else (-2, -1)))
    is_packed = dtype.per_byte > 1
    copy_into(
        Operand(copy, dtype, sizes, -1 if is_packed else None).in_kernel(), source, hook, axes[:coordinates]
    )

    _, sizes, strides = (swapped(copy) if turned else copy).geometry
    full = with_item(shape, ndim + k_axis, stored[-1])
    strides = tuple(
        x if size == wanted else 0 for size, wanted, x in zip(sizes[-ndim:], full, strides[-ndim:])
    )
    view = copy._replace(geometry=copy.geometry._replace(shape=full, strides=strides))
    return Operand(view, dtype, shape, k_axis if is_packed else None, clean=True)


def _stored_through(operand: Operand, hook: Any, coordinates: int) -> Any:
    """The hook of each stored value of a sparse operand. Skipped places and padding are not passed to it."""
    values: Any = operand.view
    metadata: Any = operand.metadata
    dtype, axis = operand.dtype, len(operand.shape) + (operand.axis or 0)
    width, group, length = dtype.per_byte, sparse_group(dtype), Hook(operand.shape[axis])  # type: ignore[arg-type]

    def slot(index: Index) -> Any:
        """A value, or a byte of two."""
        number, at = divmod(index[axis], group // width // 2)
        nibble = int(metadata[with_item(index, axis, number // 2)] ^ FIRST_SLOTS) >> number % 2 * 4
        first = number * group + (nibble >> 1 & 1 if group == 2 else nibble >> 2 * at & 3) * width

        def changed(value: Any, k: Any) -> Any:
            place = with_item(index, axis, k)[:coordinates]
            return convert(call_pure(hook, convert(value, dtype), *place), dtype) if k < length else 0

        if width == 1:
            return changed(values[index], first)
        low, high = [int(changed(values[index] >> 4 * i, first + i)) & 15 for i in range(2)]
        return low | high << 4

    return computed(values, values.geometry.shape, values.geometry.dtype, slot)
