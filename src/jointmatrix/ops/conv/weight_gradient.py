"""The gradient of `conv2d`'s weights."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, as_dtype
from jointmatrix.ir import Options
from jointmatrix.language import cdiv
from jointmatrix.operands.patches import Patches
from jointmatrix.ops.common.types import Types, Wanted, choose_types
from jointmatrix.ops.conv.kernels import weight_gradient as kernels
from jointmatrix.ops.conv.shapes import Pair, Shapes, Sliding, conv_shapes
from jointmatrix.runtime.plan import Kernel, PlannedCall, Recorder, persistent

# These decide the bits, so they are the same for every device.
_BUSY_TILES = 132
_STEP, _LEAST_STEPS = 64, 8  # the pixels that a part is a multiple of, and how many of those it has at least


def weight_gradient(
    grad: Any, x: Any, window: Pair, sliding: Sliding, precision: str | None, out_dtype: Any
) -> Any:
    """`grad` is the dense, channels-last gradient of `conv2d(x, w, ...)`. The result is channels-last too."""
    views = as_view(grad, "grad"), as_view(x, "x")
    return PlannedCall(_record, *views, window, sliding, precision, as_dtype(out_dtype)).run()


def _record(
    plan: Recorder, grad: View, x: View, window: Pair, sliding: Sliding, precision: str | None, dtype: DType
) -> None:
    filters, channels = grad.geometry.shape[1], x.geometry.shape[1] // sliding.groups
    shapes = conv_shapes(x.geometry.shape, (filters, channels, *window), None, sliding)
    if grad.geometry.shape != shapes.result:
        raise ValueError(f"the gradient must have the shape {shapes.result}, not {grad.geometry.shape}")
    operands = grad.geometry.dtype, x.geometry.dtype
    types = choose_types(*operands, shapes.pixels, precision, False, False, Wanted(dtype))
    result = plan.result((filters, *window, channels), dtype, (0, 3, 1, 2))
    if not (count := filters * shapes.depth):
        return

    tile = _tile(shapes, types)
    tiles = shapes.groups * cdiv(shapes.filters, tile[0]) * cdiv(shapes.depth, tile[1])
    steps = max(cdiv(cdiv(shapes.pixels, _STEP), max(_BUSY_TILES // tiles, 1)), _LEAST_STEPS)
    shape = max(cdiv(shapes.pixels, steps * _STEP), 1), shapes.groups, shapes.filters, shapes.depth
    parts = plan.scratch(shape, types.acc) if shape[0] > 1 else _dense(result, shape)
    by_pixel = Geometry.dense(operands[0], (shapes.pixels, shapes.groups, shapes.filters))
    image = x._replace(geometry=x.geometry.transposed((0, 2, 3, 1)))
    options = Options(work_group=True, for_host=plan.place.runs_cpu_kernels)
    plan.launch(
        Kernel(kernels.weight_gradient, options),
        persistent,
        grad._replace(geometry=by_pixel.transposed((1, 2, 0))),
        Patches(image, window, sliding.stride, shapes.before, sliding.dilation, sliding.groups),
        parts,
        np.uint32(steps * _STEP),  # unsigned, as TMA's corners must be
        kernels.Config(tile, types.a, types.b, types.acc),
    )
    if shape[0] > 1:
        arrays = _dense(parts, (shape[0], count)), _dense(result, (1, count))
        plan.launch(Kernel(kernels.add_parts, options), cdiv(count, kernels.ADDED_LENGTH), *arrays)


def _tile(shapes: Shapes, types: Types) -> tuple[int, int, int]:
    if max(types.a.bits, types.b.bits, types.acc.bits // 2) > 16:
        return 64, 64, _STEP // 2
    cols = min((256, 192, 128, 64), key=lambda cols: cdiv(shapes.depth, cols) * (cols + 32))
    return 128 if shapes.filters > 64 else 64, cols, _STEP


def _dense(view: View, shape: tuple[int, ...]) -> View:
    assert prod(shape) == prod(view.geometry.shape)
    return view._replace(geometry=Geometry.dense(view.geometry.dtype, shape))
