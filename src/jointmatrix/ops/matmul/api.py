"""`jm.matmul`. A call that was seen before costs one look-up, one allocation and one launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.compiler.capture import Capture, Hook
from jointmatrix.operands.array import empty
from jointmatrix.ops import hooks
from jointmatrix.ops.matmul.plan import Call, Plan, make_plan
from jointmatrix.ops.matmul.repack import copy_into, repacked, swapped
from jointmatrix.ops.matmul.shapes import as_matrix, without_repeats
from jointmatrix.ops.matmul.types import largest_sum
from jointmatrix.runtime.places import place_of
from jointmatrix.runtime.streams import submit

_KEPT_PLANS = 1024
_plans: dict[Any, Plan] = {}


def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    op: str = "mul",
    saturate: bool = False,
    precision: str | None = None,
    out_dtype: Any = None,
    out: Any = None,
    on_a: Callable[..., Any] | None = None,
    on_b: Callable[..., Any] | None = None,
    epilogue: Callable[..., Any] | None = None,
) -> Any:
    """`epilogue(alpha * (a @ b) + beta * c)`, with NumPy's rules for batches and vectors.

    Floats are summed in float32 (float64 in float64) and return their own type; integers are summed in
    int32 and return it. `precision="tf32"` lets float32 use tensor cores. `on_a` and `on_b` change each
    element of an operand before it is multiplied. docs/matmul.md has the details.
    """
    if op != "mul":
        raise ValueError(f"op must be 'mul' for operands that are not bits, not {op!r}")
    x, y = as_view(a, "a"), as_view(b, "b")
    left = x if on_a is None else _hooked(x, 1, on_a, "on_a")
    right = y if on_b is None else _hooked(y, 0, on_b, "on_b")
    addend = None if c is None else as_view(c, "c")
    target = None if out is None else as_view(out, "out")
    factors = _factor(alpha, "alpha", x), _factor(beta, "beta", x)
    call = tuple.__new__(
        Call, (left, right, addend, *factors, epilogue, target, out_dtype, precision, bool(saturate))
    )
    result = _run(call, x, may_repack=True)
    return result if out is None else out


def _factor(number: Any, name: str, a: View) -> float | None:
    if type(number) is int and number == 1:
        return None
    if isinstance(number, np.generic):
        number = number.item()
    if not isinstance(number, int | float):
        raise TypeError(f"{name} must be a Python or NumPy number, not {type(number).__name__}")
    return None if number == 1 and a.geometry.dtype.is_float else +number


def _run(call: Call, like: View, may_repack: bool) -> Any:
    """The result, unless it went to `call.out`. A new one is an array of `like`'s library."""
    a, b, c, alpha, beta, epilogue, out = call[:7]
    views, values = [a, b], []
    key: tuple[Any, ...] = (a.geometry, b.geometry, a.address & 15, b.address & 15, may_repack, call[7:])
    if not (c is alpha is beta is epilogue is None):
        capture = Capture()
        tail = [
            capture.freeze(x, name, True)
            for x, name in zip((c, alpha, beta, epilogue and Hook(epilogue)), Call._fields[2:])
        ]
        key += (*tail, *[view.geometry for view in capture.views])
        views, values = views + capture.views, capture.values
    for view in views:
        view.library.refuse_gradients(view.owner)
    if out is not None:
        if not out.writable:
            raise ValueError("out is read-only; pass a writable array, or leave out out")
        key += (out.geometry, out.address & 15)
    place = place_of(views if out is None else [*views, out])
    plan = _plans.get((place, key))
    if plan is None:
        plan = make_plan(call, place, may_repack)
        if len(_plans) >= _KEPT_PLANS:
            _plans.clear()
        _plans[place, key] = plan
    if call.saturate:
        _refuse_overflow(call, plan)

    if plan.launch is None and any(plan.repack):
        a, b = _k_major(a, 1) if plan.repack[0] else a, _k_major(b, 0) if plan.repack[1] else b
        return _run(call._replace(a=a, b=b), like, may_repack=False)
    if out is None:
        result, address = empty(plan.shape, plan.dtype, like)
        if plan.launch:
            submit(plan.launch, [a.address, b.address, address, *values], [like, *views])
        return like.library.adopt(result, like)
    # Each element of c is read by those who write it, so the very same array may be both.
    others = views if c is None or c[:2] != out[:2] else views[:2] + views[3:]
    if any(out.overlaps(view) for view in others):
        draft = as_view(empty(plan.shape, plan.dtype, like)[0], "out")
        _run(call._replace(out=draft), like, may_repack)
        copy_into(
            *(view._replace(geometry=plan.shapes.with_both_axes(view.geometry)) for view in (out, draft))
        )
    elif plan.launch:
        submit(plan.launch, [a.address, b.address, out.address, *values], [*views, out])
    return None


def _refuse_overflow(call: Call, plan: Plan) -> None:
    """The total is clamped once, so it must be exact in int64."""
    largest = abs(call.alpha or 1) * largest_sum(call.a.geometry.dtype, call.b.geometry.dtype, plan.shapes.k)
    if call.c is not None:
        largest += abs(call.beta or 1) * 2**call.c.geometry.dtype.bits
    if largest >= 2**63:
        raise ValueError(
            "with saturate=True, alpha * (a @ b) + beta * c must fit in int64; use a c of 32 bits, and a smaller alpha and beta"
        )


def _hooked(operand: View, k_axis: int, hook: Callable[..., Any], name: str) -> View:
    dtype, shape, _ = operand.geometry
    count = hooks.coordinate_count(hook, name, len(shape))
    if not dtype.is_float and hooks.result_type(hook, dtype, count).dtype.is_float:
        raise TypeError(f"{name} returns a float, but its operand stays {dtype}; end it with jm.convert")
    operand.library.refuse_gradients(operand.owner)
    return _k_major(operand, k_axis, hook, count) if shape else operand


def _k_major(
    operand: View, k_axis: int, hook: Callable[..., Any] | None = None, coordinates: int = 0
) -> View:
    """A copy that is contiguous along K, which is axis `k_axis` of the last two."""
    shape = operand.geometry.shape
    geometry = as_matrix(operand.geometry, k_axis)
    source = operand._replace(geometry=geometry if coordinates else without_repeats(geometry))
    axes = (-1,) if len(shape) == 1 else (*range(len(shape) - 2), *((-2, -1) if k_axis else (-1, -2)))
    copy = repacked(source if k_axis else swapped(source), hook, axes[:coordinates])
    _, sizes, strides = (copy if k_axis or len(shape) == 1 else swapped(copy)).geometry
    strides = tuple(
        stride if size == full else 0
        for size, full, stride in zip(sizes[-len(shape) :], shape, strides[-len(shape) :])
    )
    return copy._replace(geometry=operand.geometry._replace(strides=strides))
