"""Checks a call and prepares its launch, for all calls that differ from it only in addresses and numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import Allocator
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.dtypes import DType, as_dtype, bit, boolean, uint8, uint64
from jointmatrix.frontend.capture import Hook, Known
from jointmatrix.frontend.scalars import container
from jointmatrix.language import cdiv
from jointmatrix.language.packed import with_item
from jointmatrix.operands.array import allocator
from jointmatrix.operands.sparse import has_blocks
from jointmatrix.ops import hooks
from jointmatrix.ops.bitmask import BitMask, as_function
from jointmatrix.ops.hook_checks import Check, prepare_check
from jointmatrix.ops.matmul import accumulator, config, split, tf32x3
from jointmatrix.ops.matmul.copies import Copy, after_copies, k_major, tripled
from jointmatrix.ops.matmul.launches import Arrays, prepare_product
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.problem import Problem, ProductKind
from jointmatrix.ops.matmul.scaled import launch as scaled
from jointmatrix.ops.matmul.shapes import Shapes, as_matrix, broadcast, merge_batches, without_repeats
from jointmatrix.ops.matmul.tiles import Tail, rows_per_metadata_byte
from jointmatrix.ops.matmul.types import (
    Types,
    Wanted,
    choose_types,
    is_tripled,
    largest_value,
    operand_types,
    types_with_epilogue,
)
from jointmatrix.runtime.kernel import prepare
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
    # For the calls that a plan makes of itself.
    may_repack: bool = True
    parts: split.Parts | None = None  # into which K is split, if that is settled
    on_accumulator: Callable[..., Any] | BitMask | None = None  # last, since it is no part of a plan's key

    @property
    def other_views(self) -> list[View]:
        """Any metadata, then a's and b's scales and zeros."""
        a, b = self.a, self.b
        views = [metadata] if (metadata := a.metadata or b.metadata) else []
        return views + (a.scaling.views if a.scaling else []) + (b.scaling.views if b.scaling else [])


class Plan(NamedTuple):
    shapes: Shapes
    shape: tuple[int, ...]
    dtype: DType
    epilogue_type: DType  # what the epilogue is given
    check_epilogue: Check | None
    allocate: Allocator  # the result, or its bytes
    # It takes the addresses of a, b, the result and the call's `other_views`, then the tail's values.
    launch: Launch | None = None  # None if the result is empty
    partial_sums: accumulator.PartialSums | None = None


def make_plan(call: Call, like: View, place: Place) -> Plan:
    """A new result is an array of `like`'s library."""
    shapes, form = Shapes.of(call.a.shape, call.b.shape), _form(call)
    epilogue = as_function(call.epilogue)
    coordinates = 0 if epilogue is None else hooks.coordinate_count(epilogue, "epilogue", len(shapes.axes))
    types = _types(call, shapes, coordinates)
    sum_coordinates = accumulator.coordinate_count(call.on_accumulator, types.sum, len(shapes.axes))
    dtype = types.result if types.result.per_byte > 1 else container(types.result)
    given = types.epilogue
    if epilogue is not None:
        given = hooks.result_type(epilogue, given, coordinates).dtype
    stored = _stored(dtype, shapes.result)
    if dtype is bit and given not in (bit, boolean):
        raise TypeError(
            f"only a boolean becomes a bit, but the result is {given}; compare it, as in "
            "epilogue=lambda x: x > 0"
        )
    check = prepare_check(epilogue, "epilogue", types.epilogue, shapes.result, dtype)
    plan = Plan(
        shapes, shapes.result, dtype, types.epilogue, check, allocator(stored.shape, stored.dtype, like)
    )
    c = call.c and call.c._replace(geometry=broadcast(call.c.geometry, plan.shape, "c"))
    if 0 in plan.shape:
        return plan
    is_scaled = scaled.is_scaled(call.a, call.b)
    if (call.alpha == 0 and shapes.k) or (is_scaled and not shapes.k):
        return plan._replace(launch=_without_product(call, like, place))
    # A new result is dense and aligned, and the launch does not depend on its address otherwise.
    d = call.out.view if call.out else like._replace(address=0, geometry=stored, writable=True)
    if is_scaled:
        return _scaled(call, plan, types, c, d, (coordinates, sum_coordinates), like, place)
    if any(copies := _needed_copies(call, types)):
        return _copying(call, copies, like, place)
    if shapes.k and is_tripled(types, call.precision):
        count, length = tf32x3.cut(shapes, call.a.shape, call.b.shape)
        terms = tripled(call.a, False, count, length, like), tripled(call.b, True, count, length, like)
        return _on_copies(
            call._replace(precision="tf32", parts=split.Parts(count, 3 * length)), *terms, like, place
        )

    arrays = _kernel_arrays(call, plan, c, d, merge=not (coordinates or sum_coordinates))
    axes, is_hooked = shapes.axes, call.on_accumulator is not None
    is_plain = call.a.axis is call.b.axis is arrays.d.axis is None and not call.saturate
    problem = _problem(arrays, types)
    parts = _parts(call, shapes, types, form, place) if arrays.d.axis is None else split.Parts(1, shapes.k)

    # The instructions want a sparse operand on the left, and have few columns but never few rows.
    is_transposed = call.b.metadata is not None or (
        is_plain
        and not place.runs_cpu_kernels
        and config.has_few_rows(problem, place.target, *arrays.layouts)
    )
    if is_transposed:
        arrays, types, axes = arrays.transposed(), types._replace(a=types.b, b=types.a), _turned_axes(shapes)
        problem = _problem(arrays, types)

    # The Hopper kernel's copy of the metadata cannot be cut into parts.
    lacks_blocks = arrays.metadata and (call.parts is not None or not has_blocks(arrays.metadata))
    is_portable = place.runs_cpu_kernels or is_hooked or lacks_blocks
    repacks = None if is_portable else config.hopper_repacks(problem, place.target, *arrays.layouts, form)
    reaches_hopper = repacks is not None and (call.may_repack or not any(repacks))
    in_cluster = reaches_hopper and parts.fit_cluster and parts.number <= place.target.cluster
    in_two_kernels = parts.number > 1 and not (is_hooked or in_cluster)
    if repacks and any(repacks) and call.may_repack and not in_two_kernels:
        x, y = repacks[::-1] if is_transposed else repacks
        widened = [container(z.dtype) if z.dtype.bits == 4 else z.dtype for z in (call.a, call.b)]
        copies = widened[0] if x else None, widened[1] if y else None
        return _copying(call._replace(may_repack=False), copies, like, place)
    tail = _tail(call, arrays, types, axes[:coordinates])
    if in_two_kernels:
        launch = _in_parts(call, arrays, tail, types, parts, like, place)
    elif call.on_accumulator is None:
        launch = prepare_product(
            problem, form, place, arrays, tail, like, repacks == (False, False), parts.number
        )
    else:
        seen = call.on_accumulator, axes if sum_coordinates else None, plan.shape
        launch, sums = accumulator.prepare_hooked(*seen, problem, form, parts, arrays, tail)
        plan = plan._replace(partial_sums=sums)
    if is_transposed:
        return plan._replace(
            launch=lambda values, stream: launch([values[1], values[0], *values[2:]], stream)
        )
    return plan._replace(launch=launch)


def _turned_axes(shapes: Shapes) -> tuple[int, ...]:
    """The result's axes, among those of its transpose."""
    rows = len(shapes.batch)
    return tuple(axis if axis < rows else 2 * rows + 1 - axis for axis in shapes.axes)


def _scaled(
    call: Call,
    plan: Plan,
    types: Types,
    c: View | None,
    d: View,
    coordinates: tuple[int, int],
    like: View,
    place: Place,
) -> Plan:
    """For 8-bit floats or a `Quantized`. `coordinates` counts those of the epilogue and `on_accumulator`."""
    a, b, shapes = call.a, call.b, plan.shapes
    product = scaled.choose(a, b, _whole_problem(call, shapes, types), place.target, plan.dtype.per_byte > 1)
    if call.may_repack and any(copies := scaled.wanted_copies(product, place)):
        wanted = a.dtype if copies[0] else None, b.dtype if copies[1] else None
        return _copying(call._replace(may_repack=False), wanted, like, place)
    arrays, axes = _kernel_arrays(call, plan, c, d, merge=not (any(coordinates) or a.scaling)), shapes.axes
    if product.transposed:
        arrays, axes = arrays.transposed(), _turned_axes(shapes)
    tail = _tail(call, arrays, types, axes[: coordinates[0]])
    if call.on_accumulator is None:
        return plan._replace(launch=scaled.prepare_product(product, arrays, tail, like))
    hook, seen = as_function(call.on_accumulator), (*plan.shape, cdiv(shapes.k, scaled.hook_step(product)))
    check = prepare_check(hook, accumulator.NAME, types.sum, seen, types.sum)
    launch = scaled.prepare_observed(product, arrays, tail, like, hook, axes if coordinates[1] else None)
    return plan._replace(launch=launch, partial_sums=accumulator.PartialSums(types.sum, seen, check))


def _without_product(call: Call, like: View, place: Place) -> Launch:
    """As in BLAS, an alpha of 0 reads neither operand: K becomes 0."""
    types = _operand_types(call) if scaled.is_scaled(call.a, call.b) else (call.a.dtype, call.b.dtype)

    def empty(x: Operand, is_b: bool) -> Operand:
        shape = with_item(x.shape, len(x.shape) + x.k_axis(is_b), 0)
        return Operand.plain(x.view._replace(geometry=Geometry.dense(container(types[is_b]), shape)))

    launch = make_plan(
        call._replace(a=empty(call.a, False), b=empty(call.b, True), op="mul"), like, place
    ).launch
    assert launch is not None
    tail_start = 3 + len(call.other_views)
    return lambda values, stream: launch([*values[:3], *values[tail_start:]], stream)


def _whole_problem(call: Call, shapes: Shapes, types: Types) -> Problem:
    """What fixes the bits: it follows the call's shapes, and not the axes that its strides let merge."""
    batches, m = prod(shapes.batch), shapes.m
    if prod(call.b.shape[:-2]) == 1:
        batches, m = 1, batches * m
    return Problem(batches, m, shapes.n, shapes.k, *types[:3])


def _parts(call: Call, shapes: Shapes, types: Types, form: ProductKind, place: Place) -> split.Parts:
    problem = _whole_problem(call, shapes, types)
    if call.parts or call.saturate or any(x.dtype.per_byte > 1 for x in (call.a, call.b)):
        return call.parts or split.Parts(1, shapes.k)
    if call.b.metadata:
        problem = problem._replace(m=problem.n, n=problem.m, a_type=types.b, b_type=types.a)
    return split.cut_sparse(problem, place.target) if form.sparse else split.cut(problem, place.target)


def _problem(arrays: Arrays, types: Types) -> Problem:
    *batch, m, n = arrays.d.shape
    return Problem(prod(batch), m, n, arrays.b.geometry.shape[-2], types.a, types.b, types.sum)


def _tail(call: Call, arrays: Arrays, types: Types, hook_axes: tuple[int, ...]) -> Tail:
    # A c that may be `out` is never broadcast, so that only the sub-group that writes an element reads it.
    may_be_out = call.c and call.out and call.c.geometry == call.out.view.geometry
    rows, cols = arrays.c.geometry.shape[-2:] if arrays.c and not may_be_out else (0, 0)
    epilogue = as_function(call.epilogue)
    flags = rows == 1, call.saturate, hook_axes, cols == 1, call.beta != 0
    return Tail(arrays.c, call.alpha, call.beta, epilogue and Hook(epilogue), types.work, *map(Known, flags))


def _copying(call: Call, types: Copies, like: View, place: Place) -> Plan:
    x, y = (
        k_major(z, is_b, dtype, like) if dtype else None
        for z, is_b, dtype in zip((call.a, call.b), (False, True), types)
    )
    return _on_copies(call, x, y, like, place)


def _on_copies(call: Call, x: Copy | None, y: Copy | None, like: View, place: Place) -> Plan:
    plan = make_plan(call._replace(a=x.result if x else call.a, b=y.result if y else call.b), like, place)
    assert plan.launch is not None
    return plan._replace(launch=after_copies((x, y), plan.launch))


def _in_parts(
    call: Call, arrays: Arrays, tail: Tail, types: Types, parts: split.Parts, like: View, place: Place
) -> Launch:
    shape, k = arrays.d.shape, arrays.b.geometry.shape[-2]
    stack = like._replace(address=0, geometry=split.stack_of(shape, types.sum, parts.number), writable=True)
    # Each stored array with its axis of K, and how many of K an element stands for.
    stored = [(arrays.a, -1, 2 if arrays.metadata else 1), (arrays.b, -2, 1)]
    stored += [(arrays.metadata, -1, rows_per_metadata_byte(types.a))] if arrays.metadata else []
    products = []
    for first, count, length in parts.runs(k):
        views = [split.in_parts(x, shape, axis, first, count, parts.length // n) for x, axis, n in stored]
        x, y, out = map(Operand.plain, (*views[:2], split.in_stack(stack, shape, first, count)))
        if arrays.metadata:
            x = Operand(x.view, types.a, (*x.shape[:-1], length), -1, views[2])
        whole = split.Parts(1, length)
        inner = Call(x, y, None, None, None, None, out, None, call.precision, False, "mul", parts=whole)
        offsets = [part.address - view.address for part, (view, *_) in zip(views, stored)]
        products.append((make_plan(inner, like, place).launch, out.view.address, offsets))
    allocate = allocator((prod(stack.geometry.shape), types.sum.itemsize), uint8, like)
    add = prepare(split.ADD_PARTS, split.tile_total(shape), stack, arrays.d.view, tail)

    def launch(values: Sequence[Any], stream: int) -> None:
        assert add
        (_memory, address), tail_start = allocate(), 1 + len(stored)
        for multiply, in_stack, offsets in products:
            assert multiply
            a, b, *metadata = map(operator.add, [*values[:2], *values[3:tail_start]], offsets)
            multiply([a, b, address + in_stack, *metadata], stream)
        add([address, values[2], *values[tail_start:]], stream)

    return launch


def _form(call: Call) -> ProductKind:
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
    return ProductKind("xor" if op == "xor" else "mul", bool(a.metadata or b.metadata))


def _operand_types(call: Call) -> tuple[DType, DType]:
    sparse = call.a if call.a.metadata else call.b if call.b.metadata else None
    if not scaled.is_scaled(call.a, call.b):
        return operand_types(call.a.dtype, call.b.dtype, sparse and sparse.dtype, call.precision)
    if sparse and not sparse.scaling:  # its pattern may not suit the other's type, or the precision
        operand_types(call.a.dtype, call.b.dtype, sparse.dtype, call.precision)
    return scaled.float_types(call.a, call.b)


def _types(call: Call, shapes: Shapes, coordinates: int) -> Types:
    a, b = _operand_types(call)
    c = call.c and call.c.geometry.dtype
    float_tail = float in (type(call.alpha), type(call.beta)) or bool(c and c.is_float)
    alpha, beta = (1 if factor is None else largest_value(uint64) for factor in (call.alpha, call.beta))
    wanted = Wanted(
        _asked_type(call, shapes.result), c, alpha, beta, on_accumulator=call.on_accumulator is not None
    )
    choose = partial(choose_types, a, b, shapes.k, call.precision, call.saturate, float_tail)
    return types_with_epilogue(choose, wanted, as_function(call.epilogue), coordinates)


def _needed_copies(call: Call, types: Types) -> Copies:
    """The kernels multiply whole bytes that are packed along K. Spare bits must be zero: for XOR in both
    operands, else in one, which is the smaller, or the dense one: a user may write to a Sparse's padding."""
    smaller_is_b = bool(call.a.metadata) or (not call.b.metadata and prod(call.b.shape) < prod(call.a.shape))
    has_zeros = call.op != "xor" and (call.a.clean or call.b.clean)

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


def _asked_type(call: Call, shape: tuple[int, ...]) -> DType | None:
    asked = None if call.out_dtype is None else as_dtype(call.out_dtype)
    asked = container(asked) if asked and asked.per_byte == 1 else asked
    if (out := call.out) is None:
        return asked
    if out.metadata or out.scaling or out.axis not in (None, -1):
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
