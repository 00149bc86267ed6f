"""Checks a call and prepares its launch, for all calls that differ from it only in addresses and numbers."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import Allocator
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.compiler.capture import Hook, Known
from jointmatrix.compiler.language import cdiv
from jointmatrix.compiler.scalars import container
from jointmatrix.dtypes import DType, as_dtype, bit, float32, uint8
from jointmatrix.operands.array import allocator
from jointmatrix.ops import hooks
from jointmatrix.ops.bitmask import BitMask, as_function
from jointmatrix.ops.matmul import config
from jointmatrix.ops.matmul.launches import Arrays, prepare_product
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.problem import Form, Problem, Storage
from jointmatrix.ops.matmul.shapes import Shapes, as_matrix, broadcast, merge_batches, without_repeats
from jointmatrix.ops.matmul.tiles import Tail
from jointmatrix.ops.matmul.types import Types, choose_types, operand_types
from jointmatrix.runtime.places import Place

Copies = tuple[DType | None, DType | None]  # for each operand, the type of the K-major copy that it needs


class Call(NamedTuple):
    """`matmul`'s arguments after `on_a` and `on_b`. An alpha or beta that changes nothing is None."""

    a: Operand
    b: Operand
    c: View | None
    alpha: float | None
    beta: float | None
    epilogue: Callable[..., Any] | BitMask | None
    out: Operand | None
    out_dtype: object
    precision: object
    saturate: bool
    op: str


class Plan(NamedTuple):
    shapes: Shapes
    shape: tuple[int, ...]
    dtype: DType
    epilogue_type: DType  # what the epilogue is given
    allocate: Allocator  # the result, or its bytes
    # It takes the addresses of a, b, the result and any metadata, then the tail's values.
    launch: Launch | None = None  # None if the result is empty, or an operand must be copied first
    copies: Copies = (None, None)
    for_speed: bool = False  # the copies could be done without


def make_plan(call: Call, like: View, place: Place, may_repack: bool) -> Plan:
    """A new result is an array of `like`'s library."""
    shapes, form = Shapes.of(call.a.shape, call.b.shape), _form(call)
    types = _types(call, shapes.k)
    dtype, coordinates, epilogue = container(types.result), 0, as_function(call.epilogue)
    if epilogue is not None:
        coordinates = hooks.coordinate_count(epilogue, "epilogue", len(shapes.axes))
        if hooks.result_type(epilogue, types.epilogue, coordinates).dtype.is_float and not dtype.is_float:
            dtype = float32
    dtype = _result_type(call, shapes.result, dtype)
    stored = _stored(dtype, shapes.result)
    plan = Plan(shapes, shapes.result, dtype, types.epilogue, allocator(stored.shape, stored.dtype, like))
    c = call.c and call.c._replace(geometry=broadcast(call.c.geometry, plan.shape, "c"))
    if 0 in plan.shape:
        return plan
    if any(copies := _needed_copies(call, types)):
        return plan._replace(copies=copies)

    # A new result is dense and aligned, and the launch does not depend on its address otherwise.
    d = call.out.view if call.out else like._replace(address=0, geometry=stored, writable=True)
    arrays = _kernel_arrays(call, plan, c, d, merge=not coordinates)
    hook_axes, turned = shapes.axes[:coordinates], call.b.metadata is not None
    if turned:  # the instructions want the sparse operand on the left, so the transpose is computed
        arrays, types = arrays.transposed(), types._replace(a=types.b, b=types.a)
        last = len(shapes.batch) + 1
        hook_axes = tuple(axis if axis < last - 1 else 2 * last - 1 - axis for axis in hook_axes)

    *batch, m, n = arrays.d.shape
    problem = Problem(prod(batch), m, n, arrays.b.geometry.shape[-2], types.a, types.b, types.sum)
    c_sizes = arrays.c.geometry.shape[-2:] if arrays.c else (0, 0)
    flags = c_sizes[0] == 1, call.saturate, hook_axes, c_sizes[1] == 1
    tail = Tail(arrays.c, call.alpha, call.beta, epilogue and Hook(epilogue), types.work, *map(Known, flags))
    repacks = None
    if not place.runs_cpu_kernels:
        repacks = config.hopper_repacks(
            problem, place.target, Storage.of(arrays.a), Storage.of(arrays.b), form
        )
    if repacks and any(repacks) and may_repack:
        x, y = repacks[::-1] if turned else repacks
        widened = [container(z.dtype) if z.dtype.bits == 4 else z.dtype for z in (call.a, call.b)]
        return plan._replace(copies=(widened[0] if x else None, widened[1] if y else None), for_speed=True)
    launch = prepare_product(problem, form, place, arrays, tail, like, on_hopper=repacks == (False, False))
    if turned:
        return plan._replace(
            launch=lambda values, stream: launch([values[1], values[0], *values[2:]], stream)
        )
    return plan._replace(launch=launch)


def _form(call: Call) -> Form:
    a, b, op = call.a, call.b, call.op
    if op not in ("mul", "and", "xor"):
        raise ValueError(f"op must be 'mul', 'and' or 'xor', not {op!r}")
    if op != "mul" and (a.dtype, b.dtype) != (bit, bit):
        raise ValueError(
            f"op must be 'mul' for {a.dtype} by {b.dtype}, not {op!r}, which is for bits; see jm.pack"
        )
    if a.metadata and b.metadata:
        raise TypeError("only one operand can be sparse, but both a and b are; use .to_dense() on one")
    for x, name, remedy in (a, "a", "compress a itself"), (b, "b", "pass jm.compress(b.T).T"):
        if x.metadata and x.axis != x.k_axis(name == "b"):
            raise ValueError(
                f"a sparse {name} must have its groups along K, but this one of shape {x.shape} has them "
                f"along axis {x.axis}; {remedy}"
            )
    return Form("xor" if op == "xor" else "mul", bool(a.metadata or b.metadata))


def _types(call: Call, k: int) -> Types:
    sparse = call.a if call.a.metadata else call.b if call.b.metadata else None
    a, b = operand_types(call.a.dtype, call.b.dtype, sparse and sparse.dtype, call.precision)
    float_tail = float in (type(call.alpha), type(call.beta)) or bool(
        call.c and call.c.geometry.dtype.is_float
    )
    return choose_types(a, b, k, call.precision, call.saturate, float_tail)


def _needed_copies(call: Call, types: Types) -> Copies:
    """The kernels multiply whole bytes that are packed along K. Spare bits must be zero: for XOR in both
    operands, else in one, which is the smaller unless the other is sparse and so padded already."""
    smaller_is_b = prod(call.b.shape) < prod(call.a.shape)
    has_zeros = call.op != "xor" and any(x.metadata or x.clean for x in (call.a, call.b))

    def needed(x: Operand, dtype: DType, is_b: bool) -> DType | None:
        if x.axis is None or x.metadata:
            return None
        is_tidy = x.clean or has_zeros or x.shape[x.axis] % x.dtype.per_byte == 0
        is_tidy |= call.op != "xor" and is_b != smaller_is_b
        return None if dtype is x.dtype and x.axis == x.k_axis(is_b) and is_tidy else dtype

    return needed(call.a, types.a, False), needed(call.b, types.b, True)


def _stored(dtype: DType, shape: tuple[int, ...]) -> Geometry:
    if dtype.per_byte == 1:
        return Geometry.dense(dtype, shape)
    if not shape:
        raise ValueError(
            f"a result of {dtype} is packed along its last axis, but that of two vectors has none"
        )
    return Geometry.dense(uint8, (*shape[:-1], cdiv(shape[-1], dtype.per_byte)))


def _kernel_arrays(call: Call, plan: Plan, c: View | None, d: View, merge: bool) -> Arrays:
    """Each as (*batch, rows, columns)."""
    shapes, batch = plan.shapes, plan.shapes.batch

    def batched(view: View, vector_axis: int) -> Geometry:
        matrix = as_matrix(view.geometry, vector_axis)
        return broadcast(matrix, (*batch, *matrix.shape[-2:]), "an operand")

    a, b = call.a, call.b
    packed_axis = None if plan.dtype.per_byte == 1 else shapes.axes[-1] - len(batch) - 2
    if packed_axis not in (None, -1, -2):
        raise ValueError(
            f"a result of {plan.dtype} cannot be packed along a batch axis; give b an axis of length 1"
        )
    by_row = [batched(a.view, 1), shapes.with_both_axes(d.geometry)]
    by_row += [shapes.with_both_axes(c.geometry)] if c else []
    by_row += [batched(a.metadata, 1)] if a.metadata else []
    found = [batched(b.view, 0), *by_row]
    found = merge_batches(*found) if merge and packed_axis != -2 else found
    y, x, result, *rest = found

    c = c and c._replace(geometry=without_repeats(rest[0], own_axes=0))
    metadata = a.metadata and a.metadata._replace(geometry=without_repeats(rest[-1]))
    if b.metadata:  # it has no batch axes of its own
        matrix = as_matrix(b.metadata.geometry, 0)
        metadata = b.metadata._replace(
            geometry=broadcast(matrix, (1,) * (len(y.shape) - 2) + matrix.shape, "b")
        )
    sizes = [*result.shape]
    sizes[packed_axis or -1] = cdiv(sizes[packed_axis or -1], plan.dtype.per_byte)
    stored = result._replace(shape=tuple(sizes))
    return Arrays(
        a.view._replace(geometry=without_repeats(x)),
        b.view._replace(geometry=without_repeats(y)),
        Operand(d._replace(geometry=stored), plan.dtype, result.shape, packed_axis),
        metadata,
        c,
    )


def _result_type(call: Call, shape: tuple[int, ...], default: DType) -> DType:
    asked = None if call.out_dtype is None else as_dtype(call.out_dtype)
    asked = container(asked) if asked and asked.per_byte == 1 else asked
    if (out := call.out) is None:
        return asked or default
    if out.metadata or out.axis not in (None, -1):
        raise TypeError("out must be a plain array, or a Packed that is packed along its last axis")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if asked not in (None, out.dtype):
        raise TypeError(f"out holds {out.dtype}, but out_dtype is {asked}; leave out_dtype out")
    stored, sizes, strides = out.view.geometry
    reach = stored.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, sizes) if size > 1):
        if stride < reach and 0 not in shape:
            raise ValueError(
                f"elements of out may share memory (its strides are {strides} bytes); pass a copy"
            )
        reach += stride * (size - 1)
    return out.dtype
