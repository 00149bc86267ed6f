"""Checks a call and prepares its launch, for all calls that differ from it only in addresses and numbers."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import Allocator
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.compiler.capture import Hook, Known
from jointmatrix.compiler.ir import Options
from jointmatrix.dtypes import BY_NUMPY, DType, as_dtype, float32
from jointmatrix.operands.array import allocator
from jointmatrix.ops import hooks
from jointmatrix.ops.bitmask import BitMask, as_function
from jointmatrix.ops.matmul import config, cpu
from jointmatrix.ops.matmul.hopper import hopper_matmul
from jointmatrix.ops.matmul.portable import portable_matmul
from jointmatrix.ops.matmul.problem import Problem, Storage
from jointmatrix.ops.matmul.repack import swapped
from jointmatrix.ops.matmul.shapes import Shapes, as_matrix, broadcast, merge_batches, without_repeats
from jointmatrix.ops.matmul.tiles import Tail
from jointmatrix.ops.matmul.types import choose_types
from jointmatrix.runtime.kernel import Kernel, prepare
from jointmatrix.runtime.places import Place


class Call(NamedTuple):
    """`matmul`'s arguments after `on_a` and `on_b`. An alpha or beta that changes nothing is None."""

    a: View
    b: View
    c: View | None
    alpha: float | None
    beta: float | None
    epilogue: Callable[..., Any] | BitMask | None
    out: View | None
    out_dtype: object
    precision: object
    saturate: bool


class Plan(NamedTuple):
    shapes: Shapes
    shape: tuple[int, ...]
    dtype: DType
    epilogue_type: DType  # what the epilogue is given
    allocate: Allocator
    # It takes the addresses of a, b and the result, then the values of (c, alpha, beta, epilogue).
    launch: Launch | None = None  # None if the result is empty, or an operand must be repacked first
    repack: tuple[bool, bool] = (False, False)


def make_plan(call: Call, like: View, place: Place, may_repack: bool) -> Plan:
    """A new result is an array of `like`'s library."""
    shapes = Shapes.of(call.a.geometry.shape, call.b.geometry.shape)
    a_type, b_type = call.a.geometry.dtype, call.b.geometry.dtype
    float_tail = float in (type(call.alpha), type(call.beta)) or bool(
        call.c and call.c.geometry.dtype.is_float
    )
    types = choose_types(a_type, b_type, shapes.k, call.precision, call.saturate, float_tail)
    dtype, coordinates, epilogue = types.result, 0, as_function(call.epilogue)
    if epilogue is not None:
        coordinates = hooks.coordinate_count(epilogue, "epilogue", len(shapes.axes))
        if hooks.result_type(epilogue, types.epilogue, coordinates).dtype.is_float and not dtype.is_float:
            dtype = float32
    dtype = _result_type(call, shapes.result, dtype)
    plan = Plan(shapes, shapes.result, dtype, types.epilogue, allocator(shapes.result, dtype, like))
    a, b, c, d = _kernel_arrays(call, plan, merge=not coordinates)
    if 0 in plan.shape:
        return plan

    *batch, m, n = d.geometry.shape
    problem = Problem(prod(batch), m, n, shapes.k, types.a, types.b, types.sum)
    flags = (
        Known(bool(c and c.geometry.shape[-2] == 1)),
        Known(call.saturate),
        Known(shapes.axes[:coordinates]),
    )
    tail = Tail(c, call.alpha, call.beta, epilogue and Hook(epilogue), types.work, *flags)
    repack = None
    if not place.runs_cpu_kernels:
        repack = config.hopper_repacks(problem, place.target, Storage.of(a), Storage.of(b))
    if repack and any(repack) and may_repack:
        return plan._replace(repack=repack)
    return plan._replace(launch=_launch(problem, place, a, b, d, tail, on_hopper=repack == (False, False)))


def _kernel_arrays(call: Call, plan: Plan, merge: bool) -> tuple[View, View, View | None, View]:
    """A, B, C and the result, each as (*batch, rows, columns)."""
    shapes, (a, b, c) = plan.shapes, call[:3]
    # A new result is dense and aligned, and the launch does not depend on its address otherwise.
    d = call.out or a._replace(address=0, geometry=Geometry.dense(plan.dtype, plan.shape), writable=True)
    arrays = [
        broadcast(as_matrix(b.geometry, 0), (*shapes.batch, shapes.k, shapes.n), "b"),
        broadcast(as_matrix(a.geometry, 1), (*shapes.batch, shapes.m, shapes.k), "a"),
        shapes.with_both_axes(d.geometry),
        *([shapes.with_both_axes(broadcast(c.geometry, plan.shape, "c"))] if c else []),
    ]
    arrays = merge_batches(*arrays) if merge else arrays
    return (
        a._replace(geometry=without_repeats(arrays[1])),
        b._replace(geometry=without_repeats(arrays[0])),
        c and c._replace(geometry=without_repeats(arrays[3], own_axes=1)),
        d._replace(geometry=arrays[2]),
    )


def _launch(
    problem: Problem, place: Place, a: View, b: View, d: View, tail: Tail, on_hopper: bool
) -> Launch | None:
    if place.runs_cpu_kernels:
        blocks, grid = cpu.configure(problem, place, tail, d.geometry.dtype)
        return prepare(Kernel(cpu.cpu_matmul, Options(trusted=True)), grid, a, b, d, tail, blocks)
    facts = problem, place.target, place.processors(), Storage.of(a), Storage.of(b)
    if on_hopper:
        hopper, groups = config.hopper_config(*facts, Storage.of(d), d.geometry.dtype)
        a, b = a if hopper.a_k_major else swapped(a), swapped(b) if hopper.b_k_major else b
        return prepare(Kernel(hopper_matmul, hopper.pipeline.options), groups, a, b, d, tail, hopper)
    portable, groups = config.portable_config(*facts)
    return prepare(Kernel(portable_matmul, portable.options), groups, a, b, d, tail, portable)


def _result_type(call: Call, shape: tuple[int, ...], default: DType) -> DType:
    asked = None if call.out_dtype is None else BY_NUMPY[as_dtype(call.out_dtype).numpy]
    if call.out is None:
        return asked or default
    dtype, out_shape, strides = call.out.geometry
    if out_shape != shape:
        raise ValueError(f"out has shape {out_shape}, but the result has shape {shape}")
    if asked not in (None, dtype):
        raise TypeError(f"out holds {dtype}, but out_dtype is {asked}; leave out_dtype out")
    reach = dtype.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape) if size > 1):
        if stride < reach and 0 not in shape:
            raise ValueError(
                f"elements of out may share memory (its strides are {strides} bytes); pass a copy"
            )
        reach += stride * (size - 1)
    return dtype
