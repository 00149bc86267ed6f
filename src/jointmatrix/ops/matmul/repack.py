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
from jointmatrix.operands.array import scratch
from jointmatrix.ops.hooks import apply_hook
from jointmatrix.ops.matmul.problem import Storage
from jointmatrix.ops.matmul.tiles import place
from jointmatrix.runtime.kernel import Kernel, prepare

TILE = (32, 64)


def repack(target: Any, source: Any, hook: Any, axes: Const, row_major: Const) -> None:
    """The shared tile is in the source's order, so both the reads and the writes go along memory."""
    batch, row, col = place(group_id(0), target, TILE, 1)
    tile = shared(TILE, source.dtype) if row_major else shared(TILE[::-1], source.dtype).T
    copy(tile, source[batch], (row, col))
    barrier()
    m = load(tile, (0, 0), TILE, use="a")
    if hook is not None:
        # Without a branch round each element, what the hook reads is all in flight at once.
        if row + TILE[0] <= target.shape[-2] and col + TILE[1] <= target.shape[-1]:
            m = apply_hook(hook, axes, m, target, (*batch, row, col), inside=True)
        else:
            m = apply_hook(hook, axes, m, target, (*batch, row, col))
    store(target[batch], (row, col), m)


_KERNEL = Kernel(repack, Options(trusted=True))


def swapped(view: View) -> View:
    """With the last two axes exchanged."""
    dtype, shape, strides = view.geometry
    return view._replace(
        geometry=Geometry(dtype, (*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1]))
    )


def _call(
    target: View, source: View, hook: Callable[..., Any] | None, axes: tuple[int, ...]
) -> tuple[Any, ...]:
    """The grid, then the arguments."""
    *batch, rows, cols = target.geometry.shape
    groups = prod(batch) * cdiv(rows, TILE[0]) * cdiv(cols, TILE[1])
    return groups, target, source, hook and Hook(hook), axes, Storage.of(source).row_major


def copy_into(
    target: View, source: View, hook: Callable[..., Any] | None = None, axes: tuple[int, ...] = ()
) -> None:
    """Both have the same shape, of two or more axes. `axes` picks the hook's coordinates."""
    groups, *arguments = _call(target, source, hook, axes)
    _KERNEL[groups](*arguments)


def prepare_copy(
    target: View, source: View, hook: Callable[..., Any] | None, axes: tuple[int, ...] = ()
) -> Launch | None:
    """`copy_into`, for an op to keep. It takes the two addresses, then the hook's values."""
    return prepare(_KERNEL, *_call(target, source, hook, axes))


def repacked(source: View, hook: Callable[..., Any] | None = None, axes: tuple[int, ...] = ()) -> View:
    """A copy whose rows are contiguous, and padded to start on 16 bytes."""
    dtype, shape, _ = source.geometry
    padded = (*shape[:-1], shape[-1] + -shape[-1] % (16 // dtype.itemsize))
    target = scratch(padded, dtype, source)
    target = target._replace(geometry=Geometry.dense(dtype, padded)._replace(shape=shape))
    copy_into(target, source, hook, axes)
    return target
