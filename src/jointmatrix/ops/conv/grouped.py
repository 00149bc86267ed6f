"""Launches the kernels for depthwise layers and for groups of a few channels, and picks their tiles.

No choice here changes a bit of the result. Arrays have PyTorch's axes: `x` and `y` are (n, c, h, w).
"""

from __future__ import annotations

from math import gcd, prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, bfloat16, float16, float32, int32, int64, unsigned
from jointmatrix.frontend.capture import Known
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.language import cdiv
from jointmatrix.ops.conv.kernels import depthwise, grouped
from jointmatrix.ops.conv.kernels.lines import ElementHook, Images, Result
from jointmatrix.ops.conv.shapes import Shapes
from jointmatrix.ops.matmul.types import Types
from jointmatrix.runtime.places import Place
from jointmatrix.runtime.plan import Kernel, Recorder

_MAX_HELD_TAPS = 81  # their weights stay in registers
_MAX_UNROLLED_TAPS = 32  # of one row of a larger window
_MAX_WEIGHT_REGISTERS = 144
_MAX_SHARED_BYTES = 24 << 10


def launch_depthwise(
    plan: Recorder,
    shapes: Shapes,
    types: Types,
    x: View,
    w: View,
    y: View,
    bias: View | None,
    epilogue: ElementHook | None,
    on_accumulator: ElementHook | None,
) -> None:
    place, index = plan.place, _index_type(shapes, x, y)
    config = depthwise_config(shapes, types, place, index, x.geometry, on_accumulator is not None)
    sides = zip(shapes.stride, shapes.dilation, config.shift, config.window)
    spacings = [shift * gap // step if shift < taps else 1 for step, gap, shift, taps in sides]
    axes = [
        depthwise.Axis._make(
            (*_scalars(index, *numbers), Known(1) if spacing == 1 else index.numpy.type(spacing))
        )
        for *numbers, spacing in zip(shapes.stride, shapes.dilation, shapes.before, spacings)
    ]
    strips = shapes.images * _parts(shapes.out[1], config.strip, spacings[1])
    down, across = cdiv(strips, config.tile[0]), cdiv(shapes.groups, config.tile[1])
    height = _band_height(cdiv(shapes.out[0], spacings[0]), down * across, place)
    plan.launch(
        Kernel(depthwise.depthwise, Options(work_group=True, for_host=place.runs_cpu_kernels)),
        (across, _parts(shapes.out[0], height, spacings[0]), down),
        _images(x, index),
        w._replace(geometry=w.geometry.transposed((2, 3, 0))),
        _result(y, bias, epilogue, types, index),
        _with_known_count(on_accumulator),
        *axes,
        *_scalars(index, height),
        config,
    )


def depthwise_config(
    shapes: Shapes, types: Types, place: Place, index: DType, x: Geometry, has_accumulator_hook: bool
) -> depthwise.Config:
    window = shapes.taps
    is_whole = prod(window) <= _MAX_HELD_TAPS and not has_accumulator_hook
    if not is_whole:
        window = 1, 1 if has_accumulator_hook or window[1] > _MAX_UNROLLED_TAPS else window[1]
    shift_r, shift_s = (
        min(step // gcd(step, gap), taps) for step, gap, taps in zip(shapes.stride, shapes.dilation, window)
    )
    if place.runs_cpu_kernels:
        tile, strip = (4, 64), 2
    else:
        words = prod(window) * types.sum.itemsize // 4
        in_lane, strip = 4 if words <= 12 else 2 if words <= 49 else 1, 4 // min(shift_s, 2)
        channels = 32 if abs(x.strides[1]) <= abs(x.strides[3]) else 1
        tile = place.target.lanes * (in_lane if channels > 1 else 1) // channels, channels
    return depthwise.Config(tile, strip, window, (shift_r, shift_s), is_whole, types.a, types.sum, index, 16)


def grouped_config(shapes: Shapes, types: Types, place: Place) -> grouped.Config | None:
    """None for a layer that the kernel does not suit."""
    channels, filters, dtype = shapes.channels, shapes.filters, types.a
    if (
        place.runs_cpu_kernels
        or place.target.vendor != "nvidia"
        or dtype not in (float16, bfloat16)[: 1 + (place.target.generation >= 80)]
        or (types.b, types.sum) != (dtype, float32)
        or shapes.groups == 1
        or shapes.depthwise
        or (filters % grouped.TILE_N and grouped.TILE_N % filters)
    ):
        return None
    groups = max(32 >> (max(channels, filters) - 1).bit_length(), grouped.TILE_N // filters, 1)
    per_word = 2 - channels % 2
    lines = max(shapes.reach[0] + 1, shapes.stride[0])
    pixels = (grouped.TILE_M - 1) * shapes.stride[1] + shapes.reach[1] + 1
    words = _padded(groups * channels * dtype.itemsize) // (per_word * dtype.itemsize)
    ring = 1 << (lines - 1).bit_length(), cdiv(pixels, 8) * 8, words
    if (
        cdiv(shapes.depth, 8) * cdiv(groups * filters, grouped.TILE_N) > _MAX_WEIGHT_REGISTERS
        or prod(ring) * per_word * dtype.itemsize > _MAX_SHARED_BYTES
    ):
        return None
    width = _padded(groups * filters * types.result.itemsize) // types.result.itemsize
    sliding = shapes.taps, shapes.stride, shapes.dilation
    return grouped.Config(groups, channels, filters, *sliding, dtype, per_word, ring, width)


def launch_grouped(
    plan: Recorder,
    config: grouped.Config,
    shapes: Shapes,
    types: Types,
    x: View,
    w: View,
    y: View,
    bias: View | None,
    epilogue: ElementHook | None,
) -> None:
    """`x` is channels-last and starts on whole words, and `w` is (filter, K)."""
    (n, c, *size), (image, _, *strides) = x.geometry[1:]
    word, index = unsigned(16 * config.per_word), _index_type(shapes, x, y)
    words = Geometry(word, (n, c // config.per_word, *size), (image, word.itemsize, *strides))
    pitch = shapes.out[1] + shapes.reach[1] // shapes.stride[1]
    across, down = cdiv(shapes.groups, config.groups), cdiv(shapes.images * pitch, grouped.TILE_M)
    height = _band_height(shapes.out[0], down * across, plan.place)
    plan.launch(
        Kernel(grouped.grouped, Options()),
        (across, cdiv(shapes.out[0], height), down),
        _images(x._replace(geometry=words), index),
        w._replace(geometry=w.geometry.transposed((1, 0))),
        _result(y, bias, epilogue, types, index),
        _scalars(index, *shapes.before),
        *_scalars(index, pitch, height),
        config._replace(index_type=index),
    )


def _parts(size: int, length: int, spacing: int) -> int:
    """How many parts of `length` outputs, which are `spacing` apart, cover an axis."""
    return int(cdiv(size, length * spacing) * spacing)


def _band_height(lines: int, columns: int, place: Place) -> int:
    """Tall bands read fewer lines twice, but there must be enough of them to fill the device."""
    bands = cdiv(place.processors() * (4 if place.runs_cpu_kernels else 32), columns)
    return int(cdiv(lines, bands))


def _padded(size: int) -> int:
    """The bytes of a shared row. With an odd number of chunks, eight rows lie in different banks."""
    return int((cdiv(size, CHUNK_BYTES) | 1) * CHUNK_BYTES)


def _index_type(shapes: Shapes, *arrays: View) -> DType:
    """int32 if it holds every row number, and the coordinates of all that a last tile computes in vain."""
    rows = (high - low for low, high in (x.geometry.span() for x in arrays))
    sides = zip(shapes.size, shapes.before, shapes.after, shapes.stride, shapes.dilation)
    farthest = max((size + before + abs(after) + 64 * step) * gap for size, before, after, step, gap in sides)
    return int32 if max(*rows, 2 * (shapes.images + 256) * farthest) < 2**31 else int64


def _scalars(dtype: DType, *numbers: int) -> tuple[Any, ...]:
    return tuple(map(dtype.numpy.type, numbers))


def _images(view: View, index: DType) -> Images:
    """A row is the greatest step that leads from a line's first pixel to all its others."""
    dtype, (count, channels, height, width), (image, channel, line, pixel) = view.geometry
    image, pixel = image * (count > 1), pixel * (width > 1)
    row = gcd(image, pixel)
    image_rows, pixel_rows = image // (row or 1), pixel // (row or 1)
    reaches = (count - 1) * image_rows, max(width - 1, 0) * pixel_rows
    first, rows = -sum(min(x, 0) for x in reaches), sum(map(abs, reaches)) + 1
    geometry = Geometry(dtype, (max(height, 1), rows * (height * width > 0), channels), (line, row, channel))
    lines = view._replace(address=view.address - first * row, geometry=geometry)
    return Images(lines, *_scalars(index, count, height, width, first, image_rows, pixel_rows))


def _with_known_count(hook: ElementHook | None) -> ElementHook | None:
    return hook and hook._replace(coordinates=Known(hook.coordinates))


def _result(y: View, bias: View | None, epilogue: ElementHook | None, types: Types, index: DType) -> Result:
    if bias is not None:
        dtype, (count,), (stride,) = bias.geometry
        bias = bias._replace(geometry=Geometry(dtype, (1, count), (0, stride)))
    return Result(_images(y, index), bias, _with_known_count(epilogue), types.work)
