"""Records a call's launches: copies of the operands, the product, and any sum of K's parts."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, sparse_group
from jointmatrix.frontend.capture import Known
from jointmatrix.frontend.scalars import container
from jointmatrix.language import cdiv
from jointmatrix.language.packed import with_item
from jointmatrix.ops.common.copy import copy_into
from jointmatrix.ops.common.hook_checks import check_hook
from jointmatrix.ops.common.hopper_tiles import hopper_repacks
from jointmatrix.ops.common.problem import Problem
from jointmatrix.ops.common.types import (
    Types,
    is_tripled,
)
from jointmatrix.ops.matmul import accumulator, split, tf32x3
from jointmatrix.ops.matmul.arrays import kernel_arrays, transposed_axes
from jointmatrix.ops.matmul.call import Call, Checked, check, multiplied_types, stored_result
from jointmatrix.ops.matmul.copies import hooked, k_major, tripled
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue
from jointmatrix.ops.matmul.launches import Arrays, Product, has_clusters, launch_anywhere, launch_on_hopper
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.scaled import launch as scaled
from jointmatrix.ops.matmul.shapes import Shapes, as_matrix, broadcast
from jointmatrix.ops.matmul.split import SplitK
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import Recorder

Copies = tuple[DType | None, DType | None]  # for each operand, the type of the K-major copy that it needs


class Result(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


def record(plan: Recorder, call: Call) -> Result:
    call = call._replace(a=hooked(plan, call.a, False, call.on_a), b=hooked(plan, call.b, True, call.on_b))
    checked = check(call)
    dtype, shape, out = checked.dtype, checked.shapes.result, call.out
    stored = stored_result(dtype, shape)
    check_hook(plan, call.epilogue, checked.types.epilogue, shape, dtype)
    if out is None:
        _multiply(plan, call, checked, plan.result(stored.shape, stored.dtype))
    elif _reads_from(call, out.view):
        draft = plan.scratch(stored.shape, stored.dtype)
        _multiply(plan, call, checked, draft)
        copy_into(plan, _as_matrices(out.view), _as_matrices(draft))
    else:
        _multiply(plan, call, checked, out.view)
    return Result(dtype, shape)


def _reads_from(call: Call, out: View) -> bool:
    """Each element of c is read by those who write it, so the very same array may be both."""
    is_c = call.c and (call.c.address, call.c.geometry) == (out.address, out.geometry)
    read = [None if is_c else call.c]
    for x in call.a, call.b:
        read += [x.view, x.metadata, *(x.scaling[:2] if x.scaling else ())]
    read += [view for hook in (call.epilogue, call.on_accumulator) if hook for view in hook.views]
    return any(view and out.overlaps(view) for view in read)


def _as_matrices(view: View) -> View:
    array = view.geometry
    return view._replace(geometry=as_matrix(array if array.shape else Geometry.dense(array.dtype, (1,)), 1))


def _multiply(
    plan: Recorder,
    call: Call,
    checked: Checked,
    d: View,
    split_k: SplitK | None = None,
    may_repack: bool = True,
) -> None:
    """The copies that the operands' types call for, and then the product. `split_k` settles K's parts."""
    shapes, is_scaled = checked.shapes, scaled.is_scaled(call.a, call.b)
    c = call.c and call.c._replace(geometry=broadcast(call.c.geometry, shapes.result, "c"))
    if 0 in shapes.result:
        return
    if (call.alpha == 0 and shapes.k) or (is_scaled and not shapes.k):
        checked = check(call := _without_product(call))
    elif is_scaled:
        _scaled(plan, call, checked, c, d)
        return
    if any(copies := _needed_copies(call, checked.types)):
        checked = check(call := _copied(plan, call, copies))
    if checked.shapes.k and is_tripled(checked.types, call.precision):
        count, length = tf32x3.cut(shapes, call.a.shape, call.b.shape)
        a, b = tripled(plan, call.a, False, count, length), tripled(plan, call.b, True, count, length)
        checked = check(call := call._replace(a=a, b=b, precision="tf32"))
        split_k = None if checked.dtype.per_byte > 1 else SplitK(count, 3 * length)
    _product(plan, call, checked, c, d, split_k, may_repack)


def _product(
    plan: Recorder,
    call: Call,
    checked: Checked,
    c: View | None,
    d: View,
    fixed_split: SplitK | None,
    may_repack: bool,
) -> None:
    """Chooses how K is split, and any copies that TMA needs to read the operands."""
    (shapes, kind, types, _, coordinates, acc_coordinates), device = checked, plan.device
    arrays = kernel_arrays(call, checked, c, d, merge=not (coordinates or acc_coordinates))
    axes, split_k = shapes.axes, fixed_split or _split_k(call, checked, device)
    if is_transposed := call.b.metadata is not None:  # the instructions want a sparse operand on the left
        arrays, axes = arrays.transposed(), transposed_axes(shapes)
        types = types._replace(a=types.b, b=types.a)
    *batch, m, n = arrays.d.shape
    problem = Problem(prod(batch), m, n, arrays.b.geometry.shape[-2], types.a, types.b, types.acc)
    product = Product(problem, kind, arrays, _epilogue(call, arrays, types, axes[:coordinates]))
    if hook := call.on_accumulator:
        accumulator.launch_observed(
            plan, product, split_k, hook, axes if acc_coordinates else None, shapes.result
        )
        return

    repacks = (
        None if device.runs_cpu_kernels else hopper_repacks(problem, device.target, *arrays.layouts, kind)
    )
    on_hopper = repacks is not None and (may_repack or not any(repacks))
    if split_k.parts > 1 and not (on_hopper and has_clusters(product, split_k, device.target)):
        _in_parts(plan, product, split_k, call.precision)
    elif on_hopper and repacks and any(repacks):
        x, y = repacks[::-1] if is_transposed else repacks
        widened = [container(z.dtype) if z.dtype.bits == 4 else z.dtype for z in (call.a, call.b)]
        call = _copied(plan, call, (widened[0] if x else None, widened[1] if y else None))
        _multiply(plan, call, check(call), d, split_k, may_repack=False)
    elif on_hopper:
        launch_on_hopper(plan, product, split_k)
    else:
        launch_anywhere(plan, product)


def _scaled(plan: Recorder, call: Call, checked: Checked, c: View | None, d: View) -> None:
    """For 8-bit floats or a `Quantized`."""
    shapes, _, types, dtype, coordinates, acc_coordinates = checked
    problem, device = _whole_problem(call, shapes, types), plan.device
    product = scaled.choose(call.a, call.b, problem, device.target, dtype.per_byte > 1)
    if any(wanted := scaled.wanted_copies(product, device)):
        call = _copied(plan, call, (call.a.dtype if wanted[0] else None, call.b.dtype if wanted[1] else None))
        product = scaled.choose(call.a, call.b, problem, device.target, dtype.per_byte > 1)
    arrays = kernel_arrays(call, checked, c, d, merge=not (coordinates or acc_coordinates or call.a.scaling))
    arrays, axes = (
        (arrays.transposed(), transposed_axes(shapes)) if product.transposed else (arrays, shapes.axes)
    )
    epilogue = _epilogue(call, arrays, types, axes[:coordinates])
    if (hook := call.on_accumulator) is None:
        scaled.launch_product(plan, product, arrays, epilogue)
    else:
        check_hook(plan, hook, types.acc, (*shapes.result, cdiv(shapes.k, scaled.hook_step(product))))
        scaled.launch_observed(plan, product, arrays, epilogue, hook, axes if acc_coordinates else None)


def _without_product(call: Call) -> Call:
    """As in BLAS, an alpha of 0 reads neither operand: K becomes 0."""
    types = multiplied_types(call) if scaled.is_scaled(call.a, call.b) else (call.a.dtype, call.b.dtype)

    def empty(x: Operand, is_b: bool) -> Operand:
        shape = with_item(x.shape, len(x.shape) + x.k_axis(is_b), 0)
        return Operand.plain(x.view._replace(geometry=Geometry.dense(container(types[is_b]), shape)))

    return call._replace(a=empty(call.a, False), b=empty(call.b, True), op="mul")


def _whole_problem(call: Call, shapes: Shapes, types: Types) -> Problem:
    """What fixes the bits: it follows the call's shapes, and not the axes that its strides let merge."""
    batches, m = prod(shapes.batch), shapes.m
    if prod(call.b.shape[:-2]) == 1:
        batches, m = 1, batches * m
    return Problem(batches, m, shapes.n, shapes.k, *types[:3])


def _split_k(call: Call, checked: Checked, device: Device) -> SplitK:
    shapes, kind, types, dtype = checked[:4]
    problem = _whole_problem(call, shapes, types)
    if call.saturate or any(x.per_byte > 1 for x in (call.a.dtype, call.b.dtype, dtype)):
        return SplitK(1, shapes.k)
    if call.b.metadata:
        problem = problem._replace(m=problem.n, n=problem.m, a_type=types.b, b_type=types.a)
    return split.choose_split(problem, kind, device.target)


def _epilogue(call: Call, arrays: Arrays, types: Types, hook_axes: tuple[int, ...]) -> Epilogue:
    c = None if call.beta == 0 else arrays.c  # as in BLAS, it is then not read
    # A c that may be `out` is never broadcast, so that only the sub-group that writes an element reads it.
    may_be_out = call.c and call.out and call.c.geometry == call.out.view.geometry
    rows, cols = c.geometry.shape[-2:] if c and not may_be_out else (0, 0)
    flags = rows == 1, call.saturate, hook_axes, cols == 1
    return Epilogue(c, call.alpha, call.beta, call.epilogue, types.work, *map(Known, flags))


def _copied(plan: Recorder, call: Call, types: Copies) -> Call:
    a = k_major(plan, call.a, False, types[0]) if types[0] else call.a
    return call._replace(a=a, b=k_major(plan, call.b, True, types[1]) if types[1] else call.b)


def _in_parts(plan: Recorder, product: Product, split_k: SplitK, precision: object) -> None:
    """K's parts as a batch of products, and a kernel that adds their sums."""
    problem, _, arrays, epilogue = product
    parts = split.scratch_for_parts(plan, arrays.d.view, problem.acc_type, split_k.parts)
    # Each stored array with its axis of K, and how many of K an element stands for.
    stored = [(arrays.a, -1, 2 if arrays.metadata else 1), (arrays.b, -2, 1)]
    stored += [(arrays.metadata, -1, 2 * sparse_group(problem.a_type))] if arrays.metadata else []
    for first, count, length in split_k.runs(problem.k):
        cut = partial(split.in_parts, shape=arrays.d.shape, first=first, count=count)
        views = [cut(x, k_axis=axis, length=split_k.length // n) for x, axis, n in stored]
        x, y, out = map(Operand.plain, (*views[:2], split.some_parts(parts, first, count)))
        if arrays.metadata:
            x = Operand(x.view, problem.a_type, (*x.shape[:-1], length), -1, views[2])
        inner = Call(x, y, out=out, precision=precision)
        _multiply(plan, inner, check(inner), out.view, SplitK(1, length))
    split.launch_sum(plan, parts, arrays.d.view, epilogue)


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
