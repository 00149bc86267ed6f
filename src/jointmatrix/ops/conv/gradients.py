"""The gradients of `conv2d`'s operands. Each is one plan, since the host's time decides a small model's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import as_dtype, uint8
from jointmatrix.ir import Options
from jointmatrix.language import cdiv
from jointmatrix.operands.patches import Patches
from jointmatrix.ops.common.copy import copy_into
from jointmatrix.ops.common.identify import identify
from jointmatrix.ops.common.types import Types, Wanted, choose_types
from jointmatrix.ops.conv.kernels import gradients as kernels
from jointmatrix.ops.conv.operands import CHANNELS_LAST, split, transposed
from jointmatrix.ops.conv.plan import launch_layer
from jointmatrix.ops.conv.shapes import Pair, Shape, Shapes, Sliding, conv_shapes
from jointmatrix.runtime.plan import PLANS, ClusterRefused, Kernel, PlannedCall, Recorder, keep, persistent

# These decide the bits of the weights' gradient, so they are the same for every device.
_BUSY_TILES = 132
_STEP, _LEAST_STEPS = 64, 8  # the pixels that a part is a multiple of, and how many of those it has at least


class Layer(NamedTuple):
    sliding: Sliding  # with its padding in numbers
    precision: str | None
    out_dtype: Any  # of the gradient that is asked for
    channels_last: bool = True  # of an input's gradient


def input_gradient(grad: Any, w: Any, size: Pair, layer: Layer) -> Any:
    """For images of `size`. `grad` is the gradient of the layer's result."""
    return _run(_record_input_gradient, (grad, w, None), size, layer)


def weight_gradient(grad: Any, x: Any, window: Pair, layer: Layer) -> Any:
    """`grad` must be dense and channels-last, and the result is so too."""
    return _run(_record_weight_gradient, (grad, x, None), window, layer)


def both_gradients(grad: Any, x: Any, w: Any, layer: Layer) -> Any:
    """Those two, each in its operand's type, for one look-up."""
    return _run(_record_both, (grad, x, w), layer)


def _run(record: Callable[..., None], arrays: tuple[Any, Any, Any], *options: Any) -> Any:
    key, addresses = identify(*arrays, record, options)
    if plan := PLANS.get(key):
        try:
            return plan.replay(addresses)
        except ClusterRefused:
            pass
    planned = PlannedCall(record, *(as_view(x, "an operand") for x in arrays if x is not None), *options)
    result = planned.run()
    if key:
        keep(key, planned.plan)
    return result


def _record_both(plan: Recorder, grad: View, x: View, w: View, layer: Layer) -> None:
    (x_type, (*_, height, width), _), (w_type, (*_, rows, cols), _) = x.geometry, w.geometry
    _record_input_gradient(plan, grad, w, (height, width), layer._replace(out_dtype=x_type))
    _record_weight_gradient(plan, grad, x, (rows, cols), layer._replace(out_dtype=w_type))


def _checked_shapes(grad: View, x: Shape, w: Shape, sliding: Sliding) -> Shapes:
    shapes = conv_shapes(x, w, None, sliding)
    if grad.geometry.shape != shapes.result:
        raise ValueError(f"the gradient must have the shape {shapes.result}, not {grad.geometry.shape}")
    return shapes


class _Phase(NamedTuple):
    """Along one axis: every stride-th pixel of the input, and the taps that reach those pixels."""

    pixels: range
    taps: range  # mirrored
    dilation: int  # between the results that those taps take one pixel to
    before: int  # the padding of the result's gradient, which may be negative
    after: int


def _phases(shapes: Shapes, axis: int) -> Iterator[_Phase]:
    """Those that have any pixel, and that any tap reaches."""
    stride, dilation, padding = shapes.stride[axis], shapes.dilation[axis], shapes.before[axis]
    period = stride // gcd(stride, dilation)
    for first in range(min(period, shapes.taps[axis])):
        taps = range(first, shapes.taps[axis], period)[::-1]
        if pixels := range((first * dilation - padding) % stride, shapes.size[axis], stride):
            before = (taps[0] * dilation - padding - pixels[0]) // stride
            after = (pixels[-1] + padding - first * dilation) // stride - (shapes.out[axis] - 1)
            yield _Phase(pixels, taps, period * dilation // stride if len(taps) > 1 else 1, before, after)


def _record_input_gradient(plan: Recorder, grad: View, w: View, size: Pair, layer: Layer) -> None:
    """The gradient convolved with the mirrored filters. With a stride, each phase of the input is reached by
    its own few taps, and is one such convolution."""
    images, channels = grad.geometry.shape[0], w.geometry.shape[1] * layer.sliding.groups
    shapes = _checked_shapes(grad, (images, channels, *size), w.geometry.shape, layer.sliding)
    order, axes = ((*size, channels), (0, 3, 1, 2)) if layer.channels_last else ((channels, *size), None)
    result = plan.result((images, *order), as_dtype(layer.out_dtype), axes)
    if not (count := images * prod(order)):
        return
    phases = [*product(_phases(shapes, 0), _phases(shapes, 1))] if shapes.filters else []
    if sum(len(down.pixels) * len(across.pixels) for down, across in phases) < prod(size):
        flat = result._replace(geometry=Geometry.dense(uint8, (1, count * result.geometry.dtype.itemsize)))
        grid = cdiv(flat.geometry.shape[1], kernels.CLEARED_LENGTH)
        plan.launch(_kernel(plan, kernels.clear), grid, flat)

    for down, across in phases:
        pixels, taps = (down.pixels, across.pixels), (down.taps, across.taps)
        out, window = ((len(pair[0]), len(pair[1])) for pair in (pixels, taps))
        sizes: list[Any] = [shapes.out, window, out, (1, 1), *zip(down[2:], across[2:])]
        phase = Shapes(images, shapes.groups, shapes.filters, shapes.channels, *sizes)
        target = y = _every(result, pixels)
        if out != size and not phase.depthwise:  # the other kernels need whole lines, or whole pixels
            y = plan.scratch((images, *out, channels), result.geometry.dtype, (0, 3, 1, 2))
        mirrored = _with_channels_as_filters(plan, _every(w, taps), shapes)
        launch_layer(plan, phase, grad, mirrored, y, layer.precision)
        if y is not target:
            copy_into(plan, transposed(target, CHANNELS_LAST), transposed(y, CHANNELS_LAST))


def _every(view: View, picked: tuple[range, ...]) -> View:
    """Those indices of its last two axes."""
    dtype, shape, (*outer, down, across) = view.geometry
    strides = *outer, picked[0].step * down, picked[1].step * across
    address = view.address + picked[0].start * down + picked[1].start * across
    return view._replace(address=address, geometry=Geometry(dtype, (*shape[:2], *map(len, picked)), strides))


def _with_channels_as_filters(plan: Recorder, w: View, shapes: Shapes) -> View:
    if shapes.depthwise:
        return w
    dtype, (_, _, *window), _ = w.geometry
    copy = plan.scratch((shapes.groups * shapes.channels, *window, shapes.filters), dtype)
    target, source = (
        split(copy, 0, shapes.groups, shapes.channels),
        split(w, 0, shapes.groups, shapes.filters),
    )
    copy_into(plan, transposed(target, (0, 2, 3, 1, 4)), transposed(source, (0, 3, 4, 2, 1)))
    return transposed(copy, (0, 3, 1, 2))


def _record_weight_gradient(plan: Recorder, grad: View, x: View, window: Pair, layer: Layer) -> None:
    sliding, dtype = layer.sliding, as_dtype(layer.out_dtype)
    filters, channels = grad.geometry.shape[1], x.geometry.shape[1] // sliding.groups
    shapes = _checked_shapes(grad, x.geometry.shape, (filters, channels, *window), sliding)
    operands = grad.geometry.dtype, x.geometry.dtype
    types = choose_types(*operands, shapes.pixels, layer.precision, False, False, Wanted(dtype))
    result = plan.result((filters, *window, channels), dtype, (0, 3, 1, 2))
    if not (count := filters * shapes.depth):
        return

    tile = _tile(shapes, types)
    tiles = shapes.groups * cdiv(shapes.filters, tile[0]) * cdiv(shapes.depth, tile[1])
    steps = max(cdiv(cdiv(shapes.pixels, _STEP), max(_BUSY_TILES // tiles, 1)), _LEAST_STEPS)
    shape = max(cdiv(shapes.pixels, steps * _STEP), 1), shapes.groups, shapes.filters, shapes.depth
    parts = plan.scratch(shape, types.acc) if shape[0] > 1 else _dense(result, shape)
    by_pixel = Geometry.dense(operands[0], (shapes.pixels, shapes.groups, shapes.filters))
    image = transposed(x, CHANNELS_LAST)
    plan.launch(
        _kernel(plan, kernels.weight_gradient),
        persistent,
        grad._replace(geometry=by_pixel.transposed((1, 2, 0))),
        Patches(image, window, sliding.stride, shapes.before, sliding.dilation, sliding.groups),
        parts,
        np.uint32(steps * _STEP),  # unsigned, as TMA's corners must be
        kernels.Config(tile, types.a, types.b, types.acc),
    )
    if shape[0] > 1:
        arrays = _dense(parts, (shape[0], count)), _dense(result, (1, count))
        plan.launch(_kernel(plan, kernels.add_parts), cdiv(count, kernels.ADDED_LENGTH), *arrays)


def _tile(shapes: Shapes, types: Types) -> tuple[int, int, int]:
    if max(types.a.bits, types.b.bits, types.acc.bits // 2) > 16:
        return 64, 64, _STEP // 2
    cols = min((256, 192, 128, 64), key=lambda cols: cdiv(shapes.depth, cols) * (cols + 32))
    return 128 if shapes.filters > 64 else 64, cols, _STEP


def _kernel(plan: Recorder, function: Callable[..., None]) -> Kernel:
    return Kernel(function, Options(work_group=True, for_host=plan.device.runs_cpu_kernels))


def _dense(view: View, shape: tuple[int, ...]) -> View:
    assert prod(shape) == prod(view.geometry.shape)
    return view._replace(geometry=Geometry.dense(view.geometry.dtype, shape))
