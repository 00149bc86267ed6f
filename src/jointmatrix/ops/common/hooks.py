"""Hooks: pure functions of an element, and perhaps of its coordinates."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType, bit, boolean, int64, unsigned
from jointmatrix.errors import CompileError
from jointmatrix.frontend import entry, interpreter, scalars
from jointmatrix.frontend.capture import Captured, Key
from jointmatrix.frontend.tracing import current, describe, intrinsic
from jointmatrix.isa.arithmetic import PROMOTION_STEP
from jointmatrix.ops.bitmask import as_function
from jointmatrix.ops.common.kernels.hooks import StepHook, between_steps

Function = Callable[..., Any] | Captured
KEPT = 1024
_EACH_AXIS = "one for each axis of its tensor, batch axes first"
_OF_THE_LAUNCH = ("group_id", "group_count", "subgroup_id", "shared")


def captured(hook: Any, name: str) -> Captured | None:
    """A function, a `BitMask` or None, as an argument of a plan."""
    return None if hook is None else Captured(as_function(hook), name, hook)


def coordinate_count(hook: Function, name: str, ndim: int, axes: str = _EACH_AXIS) -> int:
    """How many coordinates the hook takes after the value: none, or one for each axis of its tensor."""
    if not callable(hook := _function(hook)):
        raise TypeError(f"{name} must be a function, not {type(hook).__name__}")
    try:
        parameters = inspect.signature(hook).parameters.values()
    except ValueError:
        raise TypeError(f"{name} must be {entry.HOOK_RULE}, not {describe(hook)}") from None
    if any(x.kind is x.VAR_POSITIONAL for x in parameters):
        return ndim
    required = [x.name for x in parameters if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD]
    if len(required) not in (1, 1 + ndim):
        raise TypeError(
            f"{name} takes ({', '.join(required)}), but must take the value alone, or the value and "
            f"{ndim} coordinates: {axes}"
        )
    return len(required) - 1


def step_length(a: DType, b: DType) -> int:
    """Of `on_accumulator`, in stored elements. Every target's instruction for these types divides it."""
    return 32 if a.itemsize == b.itemsize == 1 and not a.is_float else 16


def scaled_step_length(is_sparse: bool) -> int:
    """Of `matmul`'s `on_accumulator` with 8-bit floats or a `Quantized`, in values of K."""
    return PROMOTION_STEP << is_sparse


def _function(hook: Function) -> Any:
    return hook.value if isinstance(hook, Captured) else hook


def result_type(hook: Function, dtype: DType, coordinates: int) -> ir.Scalar:
    return _result_type(Captured(_function(hook), "the hook").key, dtype, coordinates)


@lru_cache(maxsize=KEPT)
def _result_type(hook: Key, dtype: DType, coordinates: int) -> ir.Scalar:
    return entry.result_type(hook, lambda function: call_pure(function, *arguments(dtype, coordinates)))


def arguments(dtype: DType, coordinates: int) -> list[ir.Value]:
    """Stand-ins for an element and its coordinates."""
    return [ir.Value(ir.Scalar(dtype)), *(ir.Value(ir.Scalar(int64, True)) for _ in range(coordinates))]


def operand_coordinates(hook: Function, name: str, dtype: DType, ndim: int, axes: str = _EACH_AXIS) -> int:
    """`coordinate_count`, for a hook whose result keeps the type of its tensor."""
    count = coordinate_count(hook, name, ndim, axes)
    dtype = scalars.container(dtype) if dtype.is_float else dtype
    result = result_type(hook, dtype, count).dtype
    if dtype.is_float and result is unsigned(dtype.bits):
        raise TypeError(
            f"{name} returns {result}, but its operand stays {dtype}; end it with "
            f"jm.bitcast(bits, jm.{dtype}), or with jm.convert if the number is meant"
        )
    if dtype is bit and result not in (bit, boolean):
        raise TypeError(f"{name} returns {result}, but only a boolean becomes a bit; compare, or use `not`")
    if result.is_float and not dtype.is_float:
        raise TypeError(f"{name} returns a float, but its operand stays {dtype}; end it with jm.convert")
    return count


@intrinsic
def call_pure(hook: Any, *args: Any) -> Any:
    ops = current().region.ops
    start = len(ops)
    result = interpreter.call(hook, *args)
    for op in ir.Region(ops=ops[start:]).walk():
        if op.writes:
            raise CompileError("a hook must not write to an array; return the new value", op.location)
        if op.name in _OF_THE_LAUNCH:
            raise CompileError(
                f"a hook must not call jm.{op.name}, since an op's work-groups differ by device; "
                "take the element's coordinates, and capture arrays",
                op.location,
            )
    if not scalars.is_scalar(result):
        raise CompileError(f"a hook must return one number, not {describe(result)}")
    return result


def step_hook(hook: Captured) -> StepHook:
    """`on_accumulator` as a kernel takes it."""
    if not (isinstance(hook.value, partial) and hook.value.func is between_steps):
        return StepHook(hook, None)
    steps = Captured(hook.value.args[:2], "steps").holding(hook.values[:2])
    return StepHook(hook, steps)  # type: ignore[arg-type]
