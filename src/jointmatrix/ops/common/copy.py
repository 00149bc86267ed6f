"""Copies an array into another layout or type, as a step of a plan."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import float32
from jointmatrix.frontend.capture import Captured
from jointmatrix.ir import Options
from jointmatrix.language import cdiv
from jointmatrix.language.packed import PackedArray, with_item
from jointmatrix.ops.common.kernels.copy import Config, copy_tiles, split_into_tf32
from jointmatrix.runtime.plan import Kernel, Recorder

_TILE, _TRANSPOSED_BYTES_TILE, _TF32_TILE = (64, 64), (128, 64), (32, 64)
_PACKED_TILE, _TRANSPOSED_PACKED_TILE = (32, 256), (64, 128)


def copy_into(
    plan: Recorder,
    target: View | PackedArray,
    source: View | PackedArray,
    hook: Captured | None = None,
    axes: tuple[int, ...] = (),
) -> None:
    """Both have one shape, of 2+ axes. A packed target is a `PackedArray.result` along its last, and its
    spare bits become zero. `axes` picks the hook's coordinates."""
    if isinstance(source, View):
        dtype, shape, strides = source.geometry
        is_transposed = abs(strides[-2]) < abs(strides[-1])
        config = Config(_TRANSPOSED_BYTES_TILE if is_transposed and dtype.itemsize == 1 else _TILE, axes)
    else:
        data: Any = source.data
        shape = with_item(data.geometry.shape, source.packing.axis, source.length)
        axis = source.packing.axis - len(shape)
        config = Config(_PACKED_TILE if axis == -1 else _TRANSPOSED_PACKED_TILE, axes, axis < -2)
    plan.launch(_kernel(plan, copy_tiles), _tile_count(shape, config.tile), target, source, hook, config)


def tripled_copy(plan: Recorder, source: View, is_b: bool, count: int, length: int) -> View:
    """For tf32x3. The last axis is cut into `count` parts of `length`, with zeros past its end. Each part of
    A becomes [low, high, high], and each of B [high, low, high]."""
    *batch, rows, _ = source.geometry.shape
    copy = plan.scratch((*batch, rows, count * 3 * length), float32)
    *outer, down, across = copy.geometry.strides
    shape, strides = (*batch, count, rows, length), (*outer, 3 * length * across, down, across)
    target = copy._replace(geometry=Geometry(float32, (3, *shape), (length * across, *strides)))
    groups = _tile_count(shape, _TF32_TILE)
    plan.launch(_kernel(plan, split_into_tf32), groups, target, source, int(is_b), _TF32_TILE)
    return copy


def _kernel(plan: Recorder, function: Callable[..., None]) -> Kernel:
    return Kernel(function, Options(work_group=True, for_host=plan.device.runs_cpu_kernels))


def _tile_count(shape: tuple[int, ...], tile: tuple[int, int]) -> int:
    return int(prod(shape[:-2]) * cdiv(shape[-2], tile[0]) * cdiv(shape[-1], tile[1]))
