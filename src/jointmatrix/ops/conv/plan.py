"""Checks a call of `conv2d`, and records its copies and its kernel."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, as_dtype, tf32
from jointmatrix.frontend.capture import Captured
from jointmatrix.frontend.scalars import container
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.language import cdiv
from jointmatrix.language.float8 import widened_type
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.hook_checks import check_hook
from jointmatrix.ops.common.types import Types, Wanted, choose_types, is_tripled, types_with_epilogue
from jointmatrix.ops.conv import grouped, operands
from jointmatrix.ops.conv.dense import launch_dense
from jointmatrix.ops.conv.kernels.lines import ElementHook
from jointmatrix.ops.conv.operands import split
from jointmatrix.ops.conv.shapes import Shapes, Sliding, conv_shapes
from jointmatrix.runtime.plan import Recorder

# Tensor cores' error grows as a sum's length, and this sum is never split. Past 3 x 3 x 512 products,
# tf32x3 would not be near float32, so float32 is used.
MAX_TRIPLED_DEPTH = 4608


class Call(NamedTuple):
    x: View
    w: View
    bias: View | None
    on_input: Captured | None
    on_weight: Captured | None
    on_accumulator: Captured | None
    epilogue: Captured | None
    sliding: Sliding
    precision: object
    out_dtype: object


def record(plan: Recorder, call: Call) -> list[DType]:
    """Returns the type that each of the four hooks sees."""
    x, w, bias = call.x, call.w, call.bias
    shapes = conv_shapes(x.geometry.shape, w.geometry.shape, bias and bias.geometry.shape, call.sliding)
    types = _types(call, shapes.depth)
    y = _result(plan, call, shapes, types.result)
    x = x if len(x.geometry.shape) == 4 else split(x, 0, 1, x.geometry.shape[0])
    seen = [x.geometry[:2], w.geometry[:2]]

    shapes, types, triples = _as_multiplied(plan, shapes, types, call.precision)
    on_accumulator = None
    if call.on_accumulator:
        count = hooks.operand_coordinates(
            call.on_accumulator, "on_accumulator", types.acc, 5, "n, k, p, q, step"
        )
        on_accumulator = ElementHook(call.on_accumulator, count)
    if 0 not in shapes.result:
        _launch(plan, call._replace(x=x), shapes, types, y, on_accumulator, triples)

    steps = cdiv(shapes.depth, hooks.step_length(types.a, types.b))
    seen += (types.acc, (*shapes.result, steps)), (types.work, shapes.result)
    check_hook(plan, call.on_input, *seen[0])
    check_hook(plan, call.on_weight, *seen[1])
    check_hook(plan, call.on_accumulator, *seen[2])
    check_hook(plan, call.epilogue, *seen[3], types.result)
    return [dtype for dtype, _ in seen]


def launch_layer(plan: Recorder, shapes: Shapes, x: View, w: View, y: View, precision: object) -> None:
    """A convolution without bias or hooks, as a step of another plan. `shapes` has its windows."""
    sliding = Sliding(shapes.stride, shapes.before, shapes.dilation, shapes.groups)
    call = Call(x, w, None, None, None, None, None, sliding, precision, y.geometry.dtype)
    shapes, types, triples = _as_multiplied(plan, shapes, _types(call, shapes.depth), precision)
    _launch(plan, call, shapes, types, y, None, triples)


def _as_multiplied(
    plan: Recorder, shapes: Shapes, types: Types, precision: object
) -> tuple[Shapes, Types, bool]:
    """Those of the operands' copies, and whether they are tripled for tf32x3."""
    triples = is_tripled(types, precision) and not shapes.depthwise and shapes.depth <= MAX_TRIPLED_DEPTH
    if triples:
        shapes, types = shapes._replace(channels=3 * shapes.channels), types._replace(a=tf32, b=tf32)
    if types.a.is_float8 or types.b.is_float8:
        wide = widened_type(types.a, types.b, plan.device.target)
        types = types._replace(a=wide, b=wide)
    return shapes, types, triples


def _launch(
    plan: Recorder,
    call: Call,
    shapes: Shapes,
    types: Types,
    y: View,
    on_accumulator: ElementHook | None,
    triples: bool,
) -> None:
    def converted(view: View, hook: Captured | None, is_filters: bool) -> tuple[View, Captured | None]:
        """The operand widened, or tripled for tf32x3, after its hook; and that hook, if it has yet to run."""
        if not (triples or view.geometry.dtype.is_float8):
            return view, hook
        view = operands.copied(plan, view, hook, True) if hook else view
        if triples:
            return operands.tripled(plan, view, is_filters, 1 if is_filters else shapes.groups), None
        return operands.copied(plan, view, None, True, types.a), None

    (x, on_input), (w, on_weight) = (
        converted(call.x, call.on_input, False),
        converted(call.w, call.on_weight, True),
    )
    epilogue = ElementHook(call.epilogue, _epilogue_coordinates(call)) if call.epilogue else None
    in_runs = (
        shapes.groups if shapes.depthwise else shapes.channels
    ) * x.geometry.dtype.itemsize % CHUNK_BYTES == 0
    if shapes.depthwise:
        x = operands.image(
            plan, x, on_input, in_runs and (plan.device.runs_cpu_kernels or on_input is not None)
        )
        w = operands.copied(plan, w, on_weight, False) if on_weight else w
        grouped.launch_depthwise(plan, shapes, types, x, w, y, call.bias, epilogue, on_accumulator)
    elif not on_accumulator and (config := grouped.grouped_config(shapes, types, plan.device)):
        x, w = operands.image(plan, x, on_input, True), operands.filters(plan, w, on_weight)
        grouped.launch_grouped(plan, config, shapes, types, x, w, y, call.bias, epilogue)
    else:
        x, w = operands.image(plan, x, on_input, in_runs), operands.filters(plan, w, on_weight)
        launch_dense(plan, shapes, types, x, w, y, call.bias, epilogue, on_accumulator)


def _is_channels_last(array: Geometry) -> bool:
    return 0 < abs(array.strides[-3]) < abs(array.strides[-2])


def _result(plan: Recorder, call: Call, shapes: Shapes, dtype: DType) -> View:
    """With a batch axis, even if the one that the caller gets has none."""
    (images, filters, *size), is_batch = shapes.result, len(call.x.geometry.shape) == 4
    if _is_channels_last(call.x.geometry) or _is_channels_last(call.w.geometry):
        stored, axes = (*size, filters), (0, 3, 1, 2) if is_batch else (2, 0, 1)
    else:
        stored, axes = (filters, *size), None
    y = plan.result((images, *stored) if is_batch else stored, dtype, axes)
    return y if is_batch else split(y, 0, 1, filters)


def _epilogue_coordinates(call: Call) -> int:
    return 0 if call.epilogue is None else hooks.coordinate_count(call.epilogue, "epilogue", 4, "n, k, p, q")


def _types(call: Call, depth: int) -> Types:
    asked = None if call.out_dtype is None else as_dtype(call.out_dtype)
    if asked and asked.per_byte > 1:
        raise TypeError(f"conv2d returns an array, so out_dtype cannot be {asked}; use jm.pack on its result")
    x, w, bias = call.x.geometry.dtype, call.w.geometry.dtype, call.bias and call.bias.geometry.dtype
    wanted = Wanted(asked and container(asked), bias, on_accumulator=call.on_accumulator is not None)
    choose = partial(choose_types, x, w, depth, call.precision, False, bool(bias and bias.is_float))
    epilogue = call.epilogue.value if call.epilogue else None
    return types_with_epilogue(choose, wanted, epilogue, _epilogue_coordinates(call))
