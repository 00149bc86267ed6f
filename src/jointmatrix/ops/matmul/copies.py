"""The copies of an operand that a hook, widening, tf32x3 or an unreadable layout calls for."""

from __future__ import annotations

from math import prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, sparse_group, uint8
from jointmatrix.frontend.capture import Captured
from jointmatrix.frontend.compound import Packing
from jointmatrix.ir import FIRST_SLOTS, Options
from jointmatrix.language import cdiv
from jointmatrix.language.packed import PackedArray, with_item
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.copy import copy_into, tripled_copy
from jointmatrix.ops.common.hook_checks import check_hook
from jointmatrix.ops.matmul.kernels import sparse_values
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.shapes import as_matrix, swapped, without_repeats
from jointmatrix.runtime.plan import Kernel, Recorder

_LINE_BYTES = 128  # TMA is fastest on runs that start on a line of L2


def hooked(plan: Recorder, operand: Operand, is_b: bool, hook: Captured | None) -> Operand:
    """The operand after `on_a` or `on_b`."""
    if hook is None:
        return operand
    dtype, shape = operand.dtype, operand.shape
    count = hooks.operand_coordinates(hook, hook.name, dtype, len(shape))
    check_hook(plan, hook, dtype, shape)
    if operand.metadata:
        return operand._replace(view=_stored_through(plan, operand, hook, count))
    return k_major(plan, operand, is_b, dtype, hook, count) if shape else operand


def hooked_array(plan: Recorder, x: View, hook: Captured) -> None:
    """Its result is a dense copy of an array with at least one axis, through the hook."""
    dtype, shape, _ = x.geometry
    count = hooks.operand_coordinates(hook, hook.name, dtype, len(shape))
    check_hook(plan, hook, dtype, shape)
    target, source = (z._replace(geometry=as_matrix(z.geometry, 1)) for z in (plan.result(shape, dtype), x))
    copy_into(plan, target, source, hook, (*range(-len(shape), 0),)[:count])


def k_major(
    plan: Recorder,
    operand: Operand,
    is_b: bool,
    dtype: DType,
    hook: Captured | None = None,
    coordinates: int = 0,
) -> Operand:
    """A copy in `dtype` whose runs along K start on 16 bytes. If it is packed, its spare bits are zero."""
    if operand.metadata:
        values = k_major(plan, Operand.plain(operand.view), is_b, operand.view.geometry.dtype)
        return operand._replace(view=values.view)
    shape, k_axis, is_packed = operand.shape, operand.k_axis(is_b), dtype.per_byte > 1
    ndim, is_transposed = len(shape), k_axis == -2
    geometry = as_matrix(operand.view.geometry, 1)
    keeps_batches = coordinates or (operand.axis or 0) < -2
    source: Any = operand.view._replace(geometry=geometry if keeps_batches else without_repeats(geometry))
    source = swapped(source) if is_transposed else source
    sizes = source.geometry.shape
    if operand.axis is not None:
        axis = len(sizes) + (-3 - operand.axis if is_transposed and operand.axis >= -2 else operand.axis)
        sizes = with_item(sizes, axis, shape[operand.axis])
        source = PackedArray.argument(source, sizes[axis], Packing(operand.dtype, axis))

    stored, length = uint8 if is_packed else dtype, cdiv(sizes[-1], dtype.per_byte)
    unit = _LINE_BYTES if length * stored.itemsize >= 8 * _LINE_BYTES else 16
    padded = (*sizes[:-1], length + -length % (unit // stored.itemsize))
    target = plan.scratch(padded, stored)
    target = target._replace(geometry=target.geometry._replace(shape=(*sizes[:-1], length)))
    axes = (-1,) if ndim == 1 else (*range(ndim - 2), *((-1, -2) if is_transposed else (-2, -1)))
    copy_into(
        plan,
        Operand(target, dtype, sizes, -1 if is_packed else None).in_kernel(),
        source,
        hook,
        axes[:coordinates],
    )
    view = _in_place_of(shape, k_axis, target)
    return Operand(view, dtype, shape, k_axis if is_packed else None, clean=True, scaling=operand.scaling)


def tripled(plan: Recorder, operand: Operand, is_b: bool, count: int, length: int) -> Operand:
    """The copy for tf32x3, with K in `count` parts of `length`."""
    k_axis = operand.k_axis(is_b)
    source = operand.view._replace(geometry=without_repeats(as_matrix(operand.view.geometry, 1)))
    copy = tripled_copy(plan, swapped(source) if k_axis == -2 else source, is_b, count, length)
    return Operand.plain(_in_place_of(operand.shape, k_axis, copy))


def _in_place_of(shape: tuple[int, ...], k_axis: int, copy: View) -> View:
    """A K-major copy, with the axes of an operand of this shape, and the repeats that it left out."""
    ndim, (dtype, held, strides) = len(shape), (swapped(copy) if k_axis == -2 else copy).geometry
    full = with_item(shape, ndim + k_axis, held[k_axis])
    strides = tuple(
        x if size == wanted else 0 for size, wanted, x in zip(held[-ndim:], full, strides[-ndim:])
    )
    return copy._replace(geometry=Geometry(dtype, full, strides))


def _stored_through(plan: Recorder, operand: Operand, hook: Captured, coordinates: int) -> View:
    """A sparse operand's stored values after the hook."""
    stored, shape, _ = operand.view.geometry
    result, axis = plan.scratch(shape, stored), len(shape) + (operand.axis or 0)
    config = sparse_values.Config(operand.dtype, axis, sparse_group(operand.dtype), FIRST_SLOTS, coordinates)
    kernel = Kernel(sparse_values.hook_values, Options(subgroups=4))
    arrays, count = (result, operand.view, operand.metadata), prod(shape)
    plan.launch(kernel, cdiv(count, sparse_values.SLOTS), *arrays, hook, operand.shape[axis], count, config)
    return result
