"""Copies an array into another layout, through a hook if there is one."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from jointmatrix.arrays.view import View
from jointmatrix.backends.interface import Launch
from jointmatrix.frontend.capture import Hook
from jointmatrix.ir import Options
from jointmatrix.language import Const, apply, barrier, cdiv, copy, fill, group_id, load, shared, store
from jointmatrix.language.packed import in_whole_bytes, with_item
from jointmatrix.ops.hooks import apply_hook
from jointmatrix.ops.matmul.problem import MemoryLayout
from jointmatrix.ops.matmul.tiles import tile_origin
from jointmatrix.runtime.kernel import Kernel, prepare

TILE, PACKED_TILE = (32, 64), (8, 256)


def staged(source: Any, corner: tuple[Any, Any], shape: tuple[int, int], along: int) -> Any:
    """A shared copy of a tile, in the source's order, so that both reads and writes go along memory."""
    tile = shared(shape, source.dtype) if along == -1 else shared(shape[::-1], source.dtype).T
    copy(tile, source, corner)
    barrier()
    return tile


def repack(target: Any, source: Any, hook: Any, axes: Const, along: Const) -> None:
    """`along` is the axis, from the end, along which the source is packed or its neighbours are nearest."""
    shape = PACKED_TILE if source.dtype.per_byte > 1 else TILE
    batch, row, col = tile_origin(group_id(0), target, shape, 1)

    def element(_: Any, i: Any, j: Any) -> Any:
        is_inside = row + i < source.shape[-2] and col + j < source.shape[-1]
        return source[(*batch, row + i, col + j)] if is_inside else False

    if along < -2:  # each element of the tile lies in another byte
        m = apply(element, fill(0, shape, source.dtype, "a"), coords=True)
    elif source.dtype.per_byte > 1:
        m = load(source[batch], (row, col), shape, use="a")
    else:
        m = load(staged(source[batch], (row, col), shape, along), (0, 0), shape, use="a")
    if hook is not None:
        # Without a branch round each element, what the hook reads is all in flight at once.
        if row + shape[0] <= target.shape[-2] and col + shape[1] <= target.shape[-1]:
            m = apply_hook(hook, axes, m, target, (*batch, row, col), inside=True)
        else:
            m = apply_hook(hook, axes, m, target, (*batch, row, col))
    store(in_whole_bytes(target[batch]), (row, col), m)


_KERNEL = Kernel(repack, Options(unchecked=True))


def _call(target: Any, source: Any, hook: Any, axes: tuple[int, ...]) -> tuple[Any, ...]:
    """The grid, then the arguments."""
    if isinstance(source, View):
        shape, tile, along = target.geometry.shape, TILE, -1 if MemoryLayout.of(source).row_major else -2
    else:
        shape = with_item(source.data.geometry.shape, source.packing.axis, source.length)
        tile, along = PACKED_TILE, source.packing.axis - len(shape)
    groups = prod(shape[:-2]) * cdiv(shape[-2], tile[0]) * cdiv(shape[-1], tile[1])
    return groups, target, source, hook and Hook(hook), axes, along


def prepare_copy(
    target: Any, source: Any, hook: Callable[..., Any] | None, axes: tuple[int, ...] = ()
) -> Launch | None:
    """`copy_into`, for an op to keep. It takes the values of both arrays, then the hook's."""
    return prepare(_KERNEL, *_call(target, source, hook, axes))
