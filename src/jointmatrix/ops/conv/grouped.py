"""Launches the kernels for depthwise layers and for groups of a few channels, and picks their tiles.

No choice here changes a bit of the result. Arrays have PyTorch's axes: `x` and `y` are (n, c, h, w).
"""

from __future__ import annotations

from math import ceil, gcd, prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, bfloat16, float16, float32, int32, int64, unsigned
from jointmatrix.frontend.capture import Known
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.language import cdiv
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.types import Types
from jointmatrix.ops.conv.kernels import depthwise, grouped
from jointmatrix.ops.conv.kernels.lines import ElementHook, Images, Result
from jointmatrix.ops.conv.shapes import Pair, Shapes
from jointmatrix.passes.facts import MemoryLayout
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import Kernel, Recorder

# A depthwise kernel's channels in a lane, outputs in a strip and turns ahead, and the registers that they may
# take. The first that fits is used. Memory's latency needs about 2 KiB on its way to each sub-group.
_DEPTHWISE_TILES = (
    (4, 4, 2, 170),
    (4, 2, 2, 160),
    (2, 4, 3, 170),
    (2, 4, 1, 225),
    (1, 4, 4, 170),
    (1, 4, 1, 225),
)
_PLANAR_TILE = 1, 2, 4, 170  # first, where lanes lie along a line: a load then touches fewer sectors
_MAX_UNROLLED_TAPS = 32  # of one row of a window that fits none
_MAX_WEIGHT_REGISTERS = 144  # of the grouped kernel
_LINE_REGISTERS, _MAX_REPEATS = 16, 4  # that kernel moves as many for a line of a tile
_MAX_SHARED_BYTES = 24 << 10
_REGISTER_FILE, _MAX_REGISTERS = 65536, 255
_THREE_RESIDENT = 168  # the registers with which a quarter of a processor holds three sub-groups
_WORTH_COMPILING = 2**20  # multiplications; with fewer, the CPU runs one variant for all windows
_SETUP_LINES = 3  # a band's start takes as long as this many lines, beside those that it loads in advance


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
    device, index = plan.device, _index_type(shapes, x, y)
    config = depthwise_config(shapes, types, device, index, x, on_accumulator is not None)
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
    registers = _depthwise_registers(config, device)
    setup = ((config.window[0] - 1) // config.shift[0] + _SETUP_LINES) / 2  # those turns skip most FMAs
    height = _band_height(cdiv(shapes.out[0], spacings[0]), setup, down * across, registers, device)
    plan.launch(
        Kernel(depthwise.depthwise, Options(work_group=True, for_host=device.runs_cpu_kernels)),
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
    shapes: Shapes, types: Types, device: Device, index: DType, x: View, has_accumulator_hook: bool
) -> depthwise.Config:
    layout = MemoryLayout.of(x.geometry, x.address)
    in_vectors = layout.axis == 1 and layout.whole_chunks
    channels = 1 if layout.axis != 1 else 16 if shapes.groups <= 16 else 32

    def config(window: Pair, in_lane: int, strip: int, ahead: int) -> depthwise.Config:
        tile = (2, 64) if device.runs_cpu_kernels else (device.target.lanes * in_lane // channels, channels)
        sides = zip(shapes.stride, shapes.dilation, window)
        down, across = (min(step // gcd(step, gap), taps) for step, gap, taps in sides)
        step = hooks.step_length(types.a, types.b)
        return depthwise.Config(tile, strip, window, (down, across), ahead, types.a, types.acc, index, step)

    is_small = device.runs_cpu_kernels and prod(shapes.result) * shapes.depth < _WORTH_COMPILING
    if has_accumulator_hook or is_small:
        return config((1, 1), 1 + in_vectors, 4, 0)
    for in_lane, strip, ahead, most in (_PLANAR_TILE,) * (channels == 1) + _DEPTHWISE_TILES:
        whole = config(shapes.taps, in_lane, strip, 1 if device.runs_cpu_kernels else ahead)
        suits = (in_vectors or in_lane == 1) and (strip >= in_lane or whole.shift[1] > 1)
        if suits and _depthwise_registers(whole, device) <= most:
            return whole
    window = 1, shapes.taps[1] if shapes.taps[1] <= _MAX_UNROLLED_TAPS else 1
    rows = [config(window, in_lane, strip, 0) for in_lane, strip in ((1 + in_vectors, 8), (1, 8), (1, 2))]
    return next((x for x in rows if _depthwise_registers(x, device) <= _THREE_RESIDENT), rows[-1])


def _depthwise_registers(config: depthwise.Config, device: Device) -> int:
    """About as many as ptxas takes."""
    columns = (config.strip - 1) * config.shift[1] + config.window[1]
    inputs, sums = config.shift[0] * columns, cdiv(config.window[0], config.shift[0]) * config.strip
    size = (prod(config.window) + sums + inputs) * config.acc_type.itemsize
    size += config.ahead * inputs * config.factor_type.itemsize
    in_lane = 1 if device.runs_cpu_kernels else prod(config.tile) // device.target.lanes
    return int(in_lane * size // 4 + columns + 3 * config.strip + 16)


def grouped_config(shapes: Shapes, types: Types, device: Device) -> grouped.Config | None:
    """None for a layer that the kernel does not suit."""
    channels, filters, dtype = shapes.channels, shapes.filters, types.a
    if (
        device.runs_cpu_kernels
        or device.target.vendor != "nvidia"
        or dtype not in (float16, bfloat16)[: 1 + (device.target.generation >= 80)]
        or (types.b, types.acc) != (dtype, float32)
        or shapes.groups == 1
        or shapes.depthwise
        or (filters % grouped.TILE_N and grouped.TILE_N % filters)
    ):
        return None
    groups = max(32 >> (max(channels, filters) - 1).bit_length(), grouped.TILE_N // filters, 1)
    per_word = 2 - channels % 2
    in_turn = 2 if shapes.stride == (1, 1) else 1
    lines = max(shapes.reach[0] + 1 - shapes.stride[0], 0) + in_turn * shapes.stride[0]
    pixels = shapes.stride[1] * (grouped.TILE_M + shapes.reach[1] // shapes.stride[1])
    words = _padded(groups * channels * dtype.itemsize) // (per_word * dtype.itemsize)
    ring = 1 << (lines - 1).bit_length(), cdiv(pixels + 1, 8) * 8, words
    if (
        _weight_registers(shapes, groups) > _MAX_WEIGHT_REGISTERS
        or prod(ring) * per_word * dtype.itemsize > _MAX_SHARED_BYTES
    ):
        return None
    width = _padded(groups * filters * types.result.itemsize) // types.result.itemsize
    sliding = shapes.taps, shapes.stride, shapes.dilation
    return grouped.Config(groups, channels, filters, *sliding, dtype, per_word, ring, width, in_turn)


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
    # The last windows of an image may end in the padding of the next.
    span, before = (shapes.out[1] - 1) * shapes.stride[1] + shapes.reach[1] + 1, shapes.before[1]
    pitch = max(shapes.out[1], cdiv(max(min(before + size[1], span), span - before), shapes.stride[1]))
    across, down = cdiv(shapes.groups, config.groups), cdiv(shapes.images * pitch, grouped.TILE_M)
    registers = (
        _THREE_RESIDENT
        if _weight_registers(shapes, config.groups) <= _MAX_WEIGHT_REGISTERS // 2
        else _MAX_REGISTERS
    )
    # A tile of small images is less work than loading the filters, so a sub-group takes several.
    is_light = shapes.out[0] * prod(shapes.stride) * _LINE_REGISTERS < 2 * _weight_registers(
        shapes, config.groups
    )
    repeats = min(cdiv(down * across, _resident(registers, plan.device)), _MAX_REPEATS) if is_light else 1
    down, setup = cdiv(down, repeats), shapes.reach[0] // shapes.stride[0] + _SETUP_LINES
    height = _band_height(shapes.out[0], setup, down * across, registers, plan.device)
    plan.launch(
        Kernel(grouped.grouped, Options(registers=registers)),
        (across, cdiv(shapes.out[0], height), down),
        _images(x._replace(geometry=words), index),
        w._replace(geometry=w.geometry.transposed((1, 0))),
        _result(y, bias, epilogue, types, index),
        _scalars(index, *shapes.before),
        *_scalars(index, pitch, height),
        config._replace(repeats=repeats, index_type=index),
    )


def _weight_registers(shapes: Shapes, groups: int) -> int:
    return int(cdiv(shapes.depth, 8) * cdiv(groups * shapes.filters, grouped.TILE_N))


def _parts(size: int, length: int, spacing: int) -> int:
    """How many parts of `length` outputs, which are `spacing` apart, cover an axis."""
    return int(cdiv(size, length * spacing) * spacing)


def _resident(registers: int, device: Device) -> int:
    """How many work-groups of one sub-group the device runs at once."""
    quarter = _REGISTER_FILE // 4 // (32 * cdiv(registers, 8) * 8)
    return int(device.processors() * (1 if device.runs_cpu_kernels else 4 * max(quarter, 1)))


def _band_height(lines: int, setup: float, columns: int, registers: int, device: Device) -> int:
    """Tall bands load fewer lines twice, but a last wave of few leaves the device idle for longer."""

    def time(height: int) -> float:
        waves = cdiv(lines, height) * columns / _resident(registers, device)
        return float((waves + ceil(waves)) * (height + setup))

    return min((int(cdiv(lines, bands)) for bands in range(1, min(lines, 256) + 1)), key=time)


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
