"""Checks a call and prepares its launches, for all calls that differ only in addresses and numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import Allocator
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Grid, Launch
from jointmatrix.dtypes import DType, as_dtype, tf32, uint8
from jointmatrix.frontend.capture import Capture, Hook, Known
from jointmatrix.frontend.scalars import container
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES, PANEL_BYTES
from jointmatrix.language import cdiv
from jointmatrix.language.float8 import widened_type
from jointmatrix.operands.array import allocator
from jointmatrix.ops import hooks
from jointmatrix.ops.conv import config, cpu, depthwise, operands
from jointmatrix.ops.conv.few_channels import thin_conv
from jointmatrix.ops.conv.hopper import hopper_conv
from jointmatrix.ops.conv.operands import in_whole_vectors, on_cpu, split
from jointmatrix.ops.conv.portable import portable_conv
from jointmatrix.ops.conv.shapes import Shape, Shapes, Sliding, conv_shapes
from jointmatrix.ops.conv.sums import Output
from jointmatrix.ops.conv.windows import Divisor, Windows
from jointmatrix.ops.hook_checks import Check, prepare_check
from jointmatrix.ops.matmul.costs import tiles as tile_count
from jointmatrix.ops.matmul.problem import MemoryLayout, Problem
from jointmatrix.ops.matmul.types import Types, Wanted, choose_types, is_tripled, types_with_epilogue
from jointmatrix.runtime.kernel import Kernel, prepare
from jointmatrix.runtime.places import Place

HOOKS = ("on_input", "on_weight", "epilogue", "on_accumulator")
# Tensor cores' error grows as a sum's length, and this sum is never split. Past 3 x 3 x 512 products,
# tf32x3 would not be near float32, so float32 is used.
MAX_TRIPLED_DEPTH = 4608


class Call(NamedTuple):
    x: View
    w: View
    bias: View | None
    on_input: Callable[..., Any] | None
    on_weight: Callable[..., Any] | None
    epilogue: Callable[..., Any] | None
    on_accumulator: Callable[..., Any] | None
    sliding: Sliding
    precision: object
    out_dtype: object


class Copy(NamedTuple):
    operand: int  # 0 for x, 1 for w
    allocate: Allocator
    launch: Launch  # takes the copy's address, the operand's, the hook's values, and then `sizes`
    sizes: tuple[int, ...]


class Plan(NamedTuple):
    allocate: Allocator
    tensors: tuple[tuple[DType, Shape], ...]  # what each of `HOOKS` sees
    # It takes the addresses of x and w or of their copies, the result's `writes` times, the values of
    # (bias, epilogue, on_accumulator), and then `sizes`.
    launch: Launch | None = None  # None if the result is empty
    copies: tuple[Copy, ...] = ()
    writes: int = 1
    sizes: tuple[int, ...] = ()
    checks: tuple[tuple[int, Check], ...] = ()  # each with its hook's place in `HOOKS`


class Choice(NamedTuple):
    """A kernel, and its arguments after x."""

    function: Callable[..., None]
    options: Options
    grid: int | Grid
    w: View
    out: Output
    sizes: tuple[Any, ...]
    constants: tuple[Any, ...]


def make_plan(call: Call, place: Place) -> Plan:
    x, w, bias = call[:3]
    shapes = conv_shapes(x.geometry.shape, w.geometry.shape, bias and bias.geometry.shape, call.sliding)
    types = _types(call, shapes.depth)
    batched = len(x.geometry.shape) == 4
    if not batched:
        x = x._replace(geometry=split(x.geometry, 0, 1, x.geometry.shape[0]))
    channels_last = _is_channels_last(x.geometry) or _is_channels_last(w.geometry)
    seen = x.geometry[:2], w.geometry[:2]
    triples = is_tripled(types, call.precision) and not shapes.depthwise and shapes.depth <= MAX_TRIPLED_DEPTH
    if triples:
        x_shape, w_shape = ((n, 3 * c, *rest) for _, (n, c, *rest) in seen)
        shapes, types = conv_shapes(x_shape, w_shape, None, call.sliding), types._replace(a=tf32, b=tf32)
    if types.a.is_float8 or types.b.is_float8:
        wide = widened_type(types.a, types.b, place.target)
        types = types._replace(a=wide, b=wide)
    out = _output(call, shapes, types, channels_last)

    images, filters, *pixels = shapes.result
    stored = (images, *pixels, filters) if channels_last else shapes.result
    axes = ((0, 3, 1, 2) if batched else (2, 0, 1)) if channels_last else None
    tensors = (
        *seen,
        (types.work, shapes.result),
        (types.sum, (*shapes.result, cdiv(shapes.depth, out.step.value))),
    )
    plan = Plan(allocator(stored if batched else stored[1:], out.d.geometry.dtype, x, axes), tensors)
    if 0 in shapes.result:
        return plan

    given = [getattr(call, name) for name in HOOKS]
    earlier: list[tuple[int, operands.Operand]] = []
    for index, view in enumerate((x, w)):
        if triples or view.geometry.dtype.is_float8:
            earlier += _converting(index, view, None if triples else types.a, call, place)
            x, w = (x, earlier[-1][1].view) if index else (earlier[-1][1].view, w)
            call = call._replace(on_weight=None) if index else call._replace(on_input=None)
    run = config.run_length(shapes, x.geometry.dtype, on_cpu(place))
    if on_cpu(place) and call.on_accumulator is not None:
        run = min(run, out.step.value)
    a = operands.image(x, call.on_input, run > 1, place)
    b = operands.filters(w, call.on_weight, not shapes.depthwise and not on_cpu(place), place)
    choice = _choose(shapes, types, place, a.view, b.view, out, run)
    # It does not `follow` the copy: started early, a masked layer took up to 7 us longer on an H100.
    kernel = Kernel(choice.function, choice.options)
    launch = prepare(kernel, choice.grid, a.view, choice.w, choice.out, *choice.sizes, *choice.constants)
    copies = [
        Copy(
            index,
            allocator((cdiv(view.geometry.span()[1], CHUNK_BYTES), CHUNK_BYTES), uint8, x),
            copy,
            _values(sizes),
        )
        for index, (view, copy, sizes) in (*earlier, (0, a), (1, b))
        if copy
    ]
    writes = 1 + (choice.out.planes is not None)
    return plan._replace(
        launch=launch,
        copies=tuple(copies),
        writes=writes,
        sizes=_values(choice.sizes),
        checks=tuple(_checks(given, tensors, types.result)),
    )


def _checks(given: list[Any], tensors: Any, result: DType) -> Iterator[tuple[int, Check]]:
    for index, (hook, name, (dtype, shape)) in enumerate(zip(given, HOOKS, tensors)):
        if check := prepare_check(hook, name, dtype, shape, result if name == "epilogue" else dtype):
            yield index, check


def _converting(
    index: int, view: View, wide: DType | None, call: Call, place: Place
) -> Iterator[tuple[int, operands.Operand]]:
    """The copies of x or w that widen it, or else triple it for tf32x3, each with that index."""
    if (hook := getattr(call, HOOKS[index])) is not None:
        copy = operands.copied(view, hook, HOOKS[index], True, place)
        yield index, copy
        view = copy.view
    if wide:
        yield index, operands.copied(view, None, HOOKS[index], True, place, wide)
    else:
        yield index, operands.tripled(view, bool(index), 1 if index else call.sliding.groups)


def _values(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    capture = Capture()
    capture.freeze(sizes, "sizes", vary=True)
    return tuple(capture.values)


def _is_channels_last(array: Geometry) -> bool:
    return 0 < abs(array.strides[1]) < abs(array.strides[2])


def _epilogue_coordinates(call: Call) -> int:
    return 0 if call.epilogue is None else hooks.coordinate_count(call.epilogue, "epilogue", 4, "n, k, p, q")


def _types(call: Call, depth: int) -> Types:
    asked = None if call.out_dtype is None else as_dtype(call.out_dtype)
    if asked and asked.per_byte > 1:
        raise TypeError(f"conv2d returns an array, so out_dtype cannot be {asked}; use jm.pack on its result")
    x, w, bias = call.x.geometry.dtype, call.w.geometry.dtype, call.bias and call.bias.geometry.dtype
    wanted = Wanted(asked and container(asked), bias, on_accumulator=call.on_accumulator is not None)
    choose = partial(choose_types, x, w, depth, call.precision, False, bool(bias and bias.is_float))
    return types_with_epilogue(choose, wanted, call.epilogue, _epilogue_coordinates(call))


def _output(call: Call, shapes: Shapes, types: Types, channels_last: bool) -> Output:
    """A new result is dense and aligned, and the launch does not depend on its address otherwise."""
    dtype, counts = types.result, [_epilogue_coordinates(call), 0]
    if call.on_accumulator is not None:
        axes = "n, k, p, q, step"
        counts[1] = hooks.operand_coordinates(call.on_accumulator, "on_accumulator", types.sum, 5, axes)

    # A depthwise layer is one product, whose columns are all the channels.
    groups = (1, shapes.groups) if shapes.depthwise else (shapes.groups, shapes.filters)
    area, new = shapes.out[0] * shapes.out[1], call.x._replace(address=0, writable=True)
    d = Geometry.dense(dtype, (shapes.pixels, *groups)).transposed((1, 0, 2))
    planes = Geometry.dense(dtype, (shapes.images, *groups, area)).transposed((1, 0, 3, 2))
    bias = call.bias
    return Output(
        new._replace(geometry=d),
        None if channels_last or area == 1 else new._replace(geometry=planes),
        bias and bias._replace(geometry=split(split(bias.geometry, 0, *groups), 1, 1, groups[1])),
        call.epilogue and Hook(call.epilogue),
        call.on_accumulator and Hook(call.on_accumulator),
        types.work,
        *map(Known, (*counts, config.step_length(types.a, types.b))),
    )


def _choose(shapes: Shapes, types: Types, place: Place, x: View, w: View, out: Output, run: int) -> Choice:
    groups, pixels, filters = out.d.geometry.shape
    problem = Problem(groups, pixels, filters, shapes.depth, types.a, types.b, types.sum)
    w = w._replace(geometry=split(w.geometry, 0, groups, filters))
    sizes, facts = (Windows.of(shapes),), (problem, place.target, place.processors())
    watched = out.on_accumulator is not None

    if on_cpu(place):
        blocks, grid = config.cpu_config(*facts, shapes.depthwise, out.step.value if watched else None)
        function = cpu.cpu_depthwise if shapes.depthwise else cpu.cpu_conv
        return Choice(function, Options(unchecked=True), grid, w, out, sizes, (blocks, run))

    def by_blocks(function: Any, tiles: Any, grid: Grid, more_sizes: Any, *constants: Any) -> Choice:
        by_image = split(out.d.geometry, 1, shapes.images, prod(shapes.out))
        planes = out.planes.geometry if out.planes else by_image
        lines = out._replace(planes=out.d._replace(geometry=split(planes, 2, *shapes.out)))
        registers = config.DEPTHWISE_REGISTERS if shapes.depthwise else config.THIN_REGISTERS
        options = replace(tiles.options, registers=registers)
        return Choice(function, options, grid, w, lines, sizes + more_sizes, (tiles, *constants))

    if shapes.depthwise and (staged := config.staged_config(shapes, problem, place.target)):
        tiles, pixels, staging, grid = staged
        return by_blocks(depthwise.staged_depthwise, tiles, grid, (staging,), run, pixels)
    if shapes.depthwise:
        tiles = config.depthwise_config(problem, roomy=False)
        count = tile_count(problem, *tiles.tile[:2])
        return Choice(depthwise.gathered_depthwise, tiles.options, count, w, out, sizes, (tiles, run))

    taps = split(w.geometry, 2, prod(shapes.taps), shapes.channels).transposed((0, 2, 1, 3))
    by_tap = w._replace(geometry=taps)
    if not watched and config.suits_hopper(
        shapes, problem, place.target, MemoryLayout.of(x), MemoryLayout.of(by_tap)
    ):
        hopper, count = config.hopper_config(*facts, out.planes is None, out.d.geometry.dtype)
        stages = Divisor.of(cdiv(shapes.channels * types.a.itemsize, PANEL_BYTES))
        return Choice(hopper_conv, hopper.pipeline.options, count, by_tap, out, (*sizes, stages), (hopper,))
    if run == 1 and (thin := config.thin_config(shapes, problem, place.target)):
        tiles, room, grid = thin
        padded = w._replace(geometry=in_whole_vectors(w.geometry))
        return by_blocks(thin_conv, tiles, grid, (), room)._replace(w=padded)
    tiles, count = config.portable_config(*facts, run)
    return Choice(portable_conv, tiles.options, count, w, out, sizes, (tiles, run))
