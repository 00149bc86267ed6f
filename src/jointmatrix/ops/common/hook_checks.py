"""Checks what a hook captures, since the compiler sees only its type: that each mask fits its element, and
that each array that a coordinate indexes is long enough."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from jointmatrix import ir
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, bit, wrap
from jointmatrix.errors import CompileError
from jointmatrix.frontend import scalars
from jointmatrix.frontend.capture import Captured
from jointmatrix.frontend.tracing import Tracer, tracing
from jointmatrix.isa.targets import CPU
from jointmatrix.ops import bitmask
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.hook_trace import Known, Trace, in_hook, traced
from jointmatrix.runtime.array import _on_host
from jointmatrix.runtime.plan import Recorder

_Test = Callable[[Known, Sequence[View]], None]  # takes what the hook captures

_BITWISE = ("and", "or", "xor")


def check_hook(
    plan: Recorder, hook: Captured | None, dtype: DType, shape: tuple[int, ...], stored: DType | None = None
) -> None:
    """Makes each call check its hook, which sees a tensor of `dtype` and `shape` and has been compiled for
    it. Its result is converted to `stored`, if not to `dtype`."""
    if hook is None:
        return
    if type(hook.source) is bitmask.BitMask:
        plan.check(hook, lambda given: bitmask.check(given.source, given.name, dtype, shape))
        return
    if bitmask.is_its_function(hook.value) or 0 in shape:
        return
    stored, dtype = stored or dtype, scalars.container(dtype) if dtype.is_float else dtype
    trace = traced(hook.key, tuple(hook.names), dtype, hooks.coordinate_count(hook, hook.name, len(shape)))
    tests = [*_index_tests(trace, hook.name, shape, hook.views), *_mask_tests(trace, stored)]

    def check(given: Captured) -> None:
        values = dict(zip(trace.params, given.values))
        for test in tests:
            test(values, given.views)

    if tests:
        plan.check(hook, check)


def _choices(trace: Trace, value: ir.Value, looks_through: Callable[[ir.Op], bool]) -> list[ir.Value]:
    """What the value may be: the arms of its branches, and the first operand of some other operations."""
    found, todo = {}, [value]
    while todo:
        if (value := todo.pop()) not in found:
            op = trace.makers.get(value)
            inner = trace.arms(value) or (op.operands[:1] if op and looks_through(op) else [])
            found[value] = not inner
            todo += inner
    return [value for value, is_leaf in found.items() if is_leaf]


def _is_cast(op: ir.Op) -> bool:
    return op.name == "cast"


def _index_tests(trace: Trace, name: str, shape: tuple[int, ...], views: Sequence[View]) -> Iterator[_Test]:
    for op in trace.ops:
        if op.name in ("get", "index") and op.operands[0] in trace.arrays:
            param, axes = trace.arrays[op.operands[0]]
            sizes = trace.view(param, views).geometry.shape
            for axis, index in zip(axes[op.attrs.get("axis", 0) :], op.operands[1:]):
                choices = _choices(trace, index, _is_cast)
                for coordinate, length in zip(trace.coordinates, shape):
                    if coordinate in choices and sizes[axis] < length:
                        where = f"{name} indexes axis {axis} of `{trace.names[param]}`"
                        reach = index, trace.ops_for(index), coordinate, length, sizes[axis]
                        yield partial(_test_index, trace, op, where, *reach)


def _test_index(
    trace: Trace,
    op: ir.Op,
    where: str,
    index: ir.Value,
    steps: list[ir.Op],
    coordinate: ir.Value,
    length: int,
    size: int,
    given: Known,
    views: Sequence[View],
) -> None:
    """A `Packed` or `Sparse` is indexed by bytes as far as its length, and by the coordinate from there."""

    def is_outside(at: int) -> bool:
        return at >= size and trace.evaluate(steps, {**given, coordinate: at}, views).get(index) == at

    if not is_outside(length - 1):
        return
    first = bisect_left(range(length), True, key=is_outside)
    if any(op.results[0] in trace.used({**given, coordinate: at}, views) for at in (first, length - 1)):
        raise ValueError(
            f"{where}, which has length {first}, with the coordinate of an axis of length {length}; "
            f"give it that length\n{in_hook(op.location)}"
        )


def _as_written(trace: Trace, op: ir.Op) -> list[ir.Value]:
    """The operands before the operator promoted them. What one expression emits shares a location object."""
    operands = []
    for value in op.operands:
        while (maker := trace.makers.get(value)) and maker.location is op.location and maker.operands:
            if maker.name == "get":
                break
            value = maker.operands[0]
        operands.append(value)
    return operands


def _is_constant(trace: Trace, value: ir.Value) -> bool:
    return value in trace.makers and trace.makers[value].name == "const"


def _mask_tests(trace: Trace, stored: DType) -> Iterator[_Test]:
    """A Python integer takes the type that it meets. A NumPy number or an array's element keeps its own,
    so it loses bits only where the masked element is the hook's result."""

    def is_inversion(op: ir.Op) -> bool:
        last = trace.makers.get(op.operands[-1]) if op.name == "xor" else None
        return (
            last is not None
            and last.name == "const"
            and last.attrs["value"] == wrap(-1, op.results[0].type.dtype)
        )

    bitwise = [op for op in trace.ops if op.name in _BITWISE and op.results[0].type.dtype.is_integer]
    masked, returned = {trace.element}, {*_choices(trace, trace.result, _is_cast)}
    for op in reversed(bitwise):
        if op.results[0] in returned and not (op.name == "and" and _has_constant(trace, op)):
            returned.update(x for value in op.operands for x in _choices(trace, value, _is_cast))
    for op in bitwise:
        operands = _as_written(trace, op)
        for mask, other in operands, operands[::-1]:
            if is_element := not masked.isdisjoint(_choices(trace, other, _is_cast)):
                masked.add(op.results[0])
            if mask.type.weak and not other.type.weak:
                dtype = other.type.dtype
            elif is_element and op.results[0] in returned and stored is trace.element.type.dtype:
                dtype = stored
            else:
                continue
            if dtype.is_integer and dtype is not bit and not _is_constant(trace, mask):
                for value in _choices(trace, mask, is_inversion):
                    if value.type.dtype.bits > dtype.bits:
                        yield from _mask_test(trace, op, value, dtype)


def _has_constant(trace: Trace, op: ir.Op) -> bool:
    return any(_is_constant(trace, x) for x in op.operands)


def _mask_test(trace: Trace, op: ir.Op, mask: ir.Value, dtype: DType) -> Iterator[_Test]:
    maker, steps = trace.makers.get(mask), trace.ops_for(mask)
    array = trace.arrays.get(maker.operands[0]) if maker and maker.name == "get" else None

    def test(given: Known, views: Sequence[View]) -> None:
        if array:
            largest = int(_on_host(trace.view(array[0], views)).max(initial=0))
        else:
            largest = trace.evaluate(steps, given, views).get(mask, 0)
        if largest >> dtype.bits > 0 and {mask, op.results[0]} <= trace.used(given, views):
            _refuse_as_a_literal(op, largest, dtype)

    is_harmless = maker is not None and maker.name == "const" and maker.attrs["value"] >> dtype.bits <= 0
    if array or not (is_harmless or trace.sources(mask) & {trace.element, *trace.coordinates}):
        yield test


def _refuse_as_a_literal(op: ir.Op, mask: int, dtype: DType) -> None:
    try:
        with tracing(Tracer(CPU, ir.Options(), op.location)):
            scalars.binary(op.name, ir.Value(ir.Scalar(dtype)), mask)
    except CompileError as error:
        raise CompileError(error.args[0], in_hook(op.location)) from None
