"""The input and the filters as the kernels read them: in place, or through a copy that also runs a hook.

Unless a docstring says otherwise, an array has PyTorch's axes.
"""

from __future__ import annotations

from itertools import pairwise
from math import prod

import numpy as np

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType
from jointmatrix.frontend.capture import Captured
from jointmatrix.ir import Options
from jointmatrix.ir.patches import MAX_COUNT
from jointmatrix.isa.layouts import CHUNK_BYTES, PANEL_BYTES
from jointmatrix.language import cdiv
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.copy import copy_into, tripled_copy
from jointmatrix.ops.common.problem import MemoryLayout
from jointmatrix.ops.conv.kernels import copies
from jointmatrix.runtime.plan import Kernel, Recorder

Order = tuple[int, ...]
CHANNELS_LAST, _UNMOVED, _TAPS_FIRST = (0, 2, 3, 1), (0, 1, 2, 3), (2, 3, 0, 1)
_AXES = {"on_input": "n, c, h, w", "on_weight": "k, c, r, s"}
_SMALL_ROWS = 32


def merged(view: View, start: int, stop: int) -> View | None:
    """With the axes from `start` up to `stop` as one, if the strides allow."""
    dtype, shape, strides = view.geometry
    moving = [axis for axis in range(start, stop) if shape[axis] > 1]
    if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in pairwise(moving)):
        return None
    size, stride = prod(shape[start:stop]), strides[moving[-1]] if moving else dtype.itemsize
    sizes, steps = (*shape[:start], size, *shape[stop:]), (*strides[:start], stride, *strides[stop:])
    return view._replace(geometry=Geometry(dtype, sizes, steps))


def split(view: View, axis: int, outer: int, inner: int) -> View:
    dtype, shape, strides = view.geometry
    sizes = (*shape[:axis], outer, inner, *shape[axis + 1 :])
    return view._replace(
        geometry=Geometry(dtype, sizes, (*strides[:axis], strides[axis] * inner, *strides[axis:]))
    )


def transposed(view: View, order: Order) -> View:
    return view._replace(geometry=view.geometry.transposed(order))


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def is_aligned(view: View) -> bool:
    """Whether its last axis is contiguous, in runs that start on 16 bytes."""
    layout = MemoryLayout.of(view)
    return layout.row_major and layout.aligned


def image(plan: Recorder, x: View, hook: Captured | None, in_runs: bool) -> View:
    """`in_runs` says that its channels are to be read by vectors."""
    dtype, _, strides = x.geometry
    on_cpu = plan.device.runs_cpu_kernels
    is_readable = strides[1] == dtype.itemsize if on_cpu else is_aligned(transposed(x, CHANNELS_LAST))
    return x if hook is None and (is_readable or not in_runs) else copied(plan, x, hook, in_runs)


def filters(plan: Recorder, w: View, hook: Captured | None) -> View:
    """`w` as (filter, K), where K runs through (r, s, c)."""
    dtype, (count, channels, rows, cols), _ = w.geometry
    flat, on_cpu = merged(transposed(w, CHANNELS_LAST), 1, 4), plan.device.runs_cpu_kernels
    if hook is None and flat:
        return flat
    size, depth = dtype.itemsize, rows * cols * channels
    copy = plan.scratch((count, depth + -depth % (CHUNK_BYTES // size)), dtype)
    strides = copy.geometry.strides[0], size, cols * channels * size, channels * size
    target = copy._replace(geometry=w.geometry._replace(strides=strides))
    if hook is None and on_cpu:
        views = (transposed(x, CHANNELS_LAST) for x in (target, w))
        plan.launch(Kernel(copies.reorder_filters, Options()), count, *views)
    else:
        _copy(plan, target, w, hook, [(1, 4), (1, 3)], _TAPS_FIRST)
    return copy._replace(geometry=copy.geometry._replace(shape=(count, depth)))


def padded(plan: Recorder, source: View, tile: tuple[int, int]) -> View:
    """A copy of a (group, filter, K) array, with zeros up to whole tiles."""
    dtype, (groups, *sizes), _ = source.geometry
    rows, cols = (size + -size % side for size, side in zip(sizes, tile))
    target, part = plan.scratch((groups, rows, cols), dtype), _small_tile(dtype)
    grid = cdiv(rows, part[0]), cdiv(cols, part[1]), groups
    plan.launch(Kernel(copies.pad, Options(work_group=True)), grid, target, source, part)
    return target


def _small_tile(dtype: DType) -> tuple[int, int]:
    return _SMALL_ROWS, PANEL_BYTES // dtype.itemsize


def tripled(plan: Recorder, view: View, is_filters: bool, groups: int) -> View:
    """For tf32x3: a channels-last copy, with each group's channels tripled."""
    pixels = transposed(view, CHANNELS_LAST)
    dtype, (*outer, channels), _ = pixels.geometry
    source = merged(pixels, 0, 3) or merged(pixels, 1, 3) or pixels
    copy = tripled_copy(plan, source, is_filters, groups, channels // groups)
    return transposed(
        copy._replace(geometry=Geometry.dense(dtype, (*outer, 3 * channels))), _inverse(CHANNELS_LAST)
    )


def copied(
    plan: Recorder, view: View, hook: Captured | None, channels_last: bool, dtype: DType | None = None
) -> View:
    """A dense copy. One without a hook may have another type."""
    order = CHANNELS_LAST if channels_last else _UNMOVED
    target = plan.scratch(
        view.geometry.transposed(order).shape, dtype or view.geometry.dtype, _inverse(order)
    )
    _copy(plan, target, view, hook, [(1, 3)] * channels_last, order)
    return target


def _copy(
    plan: Recorder,
    target: View,
    source: View,
    hook: Captured | None,
    merges: list[tuple[int, int]],
    otherwise: Order,
) -> None:
    """A copy's tiles span the last two axes, which should be long. So it takes the axes channels-last,
    with the first of `merges` that the strides and the hook allow, or else in the order `otherwise`."""
    dtype = source.geometry.dtype
    count = 0 if hook is None else hooks.operand_coordinates(hook, hook.name, dtype, 4, _AXES[hook.name])
    views = [transposed(x, CHANNELS_LAST) for x in (target, source)]
    to, of = (merged(x, 0, 3) for x in views)
    if hook and to and of and is_aligned(to) and is_aligned(of) and not plan.device.runs_cpu_kernels:
        (pixels, channels), tile = of.geometry.shape, _small_tile(dtype)
        if 0 < pixels < MAX_COUNT:
            kernel, size = (
                Kernel(copies.apply_to_pixels, Options(work_group=True)),
                views[1].geometry.shape[1:3],
            )
            grid = cdiv(pixels, tile[0]), cdiv(channels, tile[1])
            plan.launch(kernel, grid, to, of, hook, (*map(np.uint32, size),), tile, count)
            return
    for merge in [] if count else merges:
        to, of = (merged(x, *merge) for x in views)
        if to and of:
            copy_into(plan, to, of, hook)
            return
    target, source = (transposed(x, otherwise) for x in (target, source))
    copy_into(plan, target, source, hook, _inverse(otherwise)[:count])
