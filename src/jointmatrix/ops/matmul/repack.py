"""Copies an array into another layout, through a hook if there is one."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.compiler.capture import Hook
from jointmatrix.compiler.ir import Options
from jointmatrix.compiler.language import Const, barrier, cdiv, copy, group_id, load, shared, store
from jointmatrix.compiler.packed import in_whole_bytes, with_item
from jointmatrix.dtypes import DType
from jointmatrix.operands.array import scratch
from jointmatrix.ops.hooks import apply_hook
from jointmatrix.ops.matmul.problem import Storage
from jointmatrix.ops.matmul.tiles import place
from jointmatrix.runtime.kernel import Kernel, prepare

TILE, PACKED_TILE = (32, 64), (8, 256)


def repack(target: Any, source: Any, hook: Any, axes: Const, row_major: Const) -> None:
    """The shared tile is in the source's order, so both the reads and the writes go along memory."""
    shape = PACKED_TILE if source.dtype.per_byte > 1 else TILE
    batch, row, col = place(group_id(0), target, shape, 1)
    if source.dtype.per_byte > 1:
        m = load(source[batch], (row, col), shape, use="a")
    else:
        tile = shared(shape, source.dtype) if row_major else shared(shape[::-1], source.dtype).T
        copy(tile, source[batch], (row, col))
        barrier()
        m = load(tile, (0, 0), shape, use="a")
    if hook is not None:
        # Without a branch round each element, what the hook reads is all in flight at once.
        if row + shape[0] <= target.shape[-2] and col + shape[1] <= target.shape[-1]:
            m = apply_hook(hook, axes, m, target, (*batch, row, col), inside=True)
        else:
            m = apply_hook(hook, axes, m, target, (*batch, row, col))
    store(in_whole_bytes(target[batch]), (row, col), m)


_KERNEL = Kernel(repack, Options(trusted=True))


def swapped(view: View) -> View:
    """With the last two axes exchanged."""
    dtype, shape, strides = view.geometry
    return view._replace(
        geometry=Geometry(dtype, (*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1]))
    )


def _call(
    target: Any, source: Any, hook: Callable[..., Any] | None, axes: tuple[int, ...]
) -> tuple[Any, ...]:
    """The grid, then the arguments."""
    if is_packed := not isinstance(source, View):
        shape = with_item(source.data.geometry.shape, source.packing.axis, source.length)
    (*batch, rows, cols), tile = (shape, PACKED_TILE) if is_packed else (target.geometry.shape, TILE)
    groups = prod(batch) * cdiv(rows, tile[0]) * cdiv(cols, tile[1])
    return groups, target, source, hook and Hook(hook), axes, is_packed or Storage.of(source).row_major


def copy_into(
    target: Any, source: Any, hook: Callable[..., Any] | None = None, axes: tuple[int, ...] = ()
) -> None:
    """Both are views or packed arrays of one shape, with 2+ axes. `axes` picks the hook's coordinates."""
    groups, *arguments = _call(target, source, hook, axes)
    _KERNEL[groups](*arguments)


def prepare_copy(
    target: View, source: View, hook: Callable[..., Any] | None, axes: tuple[int, ...] = ()
) -> Launch | None:
    """`copy_into`, for an op to keep. It takes the two addresses, then the hook's values."""
    return prepare(_KERNEL, *_call(target, source, hook, axes))


def padded_rows(shape: tuple[int, ...], dtype: DType, like: View) -> View:
    """Scratch memory whose rows are contiguous, and start on 16 bytes."""
    target = scratch((*shape[:-1], shape[-1] + -shape[-1] % (16 // dtype.itemsize)), dtype, like)
    return target._replace(geometry=target.geometry._replace(shape=shape))
