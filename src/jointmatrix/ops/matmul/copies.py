"""The copies of an operand that a hook, widening, tf32x3 or an unreadable layout calls for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import Allocator, as_view
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.dtypes import DType, sparse_group, uint8
from jointmatrix.frontend.capture import Capture, Hook
from jointmatrix.frontend.compound import Packing
from jointmatrix.ir import FIRST_SLOTS
from jointmatrix.language import cdiv, convert
from jointmatrix.language.packed import PackedArray, with_item
from jointmatrix.operands.array import allocator
from jointmatrix.operands.elements import Index, computed
from jointmatrix.ops import bitmask, hooks
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.caches import keep
from jointmatrix.ops.hook_checks import Check, prepare_check
from jointmatrix.ops.hooks import call_pure
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.repack import prepare_copy, swapped
from jointmatrix.ops.matmul.shapes import as_matrix, without_repeats
from jointmatrix.ops.matmul.tf32x3 import prepare_tripled
from jointmatrix.runtime.streams import submit

_LINE_BYTES = 128  # TMA is fastest on runs that start on a line of L2
_hooks: dict[Hashable, tuple[int, Check | None]] = {}  # how many coordinates each takes, and its check


class Copy(NamedTuple):
    result: Operand  # as if at address 0
    allocate: Allocator
    launch: Launch  # it takes the addresses of the copy and the operand, then the hook's values


def hooked(operand: Operand, is_b: bool, hook: Callable[..., Any] | BitMask, name: str) -> Operand:
    view, dtype, shape = operand[:3]
    bitmask.check(hook, name, dtype, shape)
    function = bitmask.as_function(hook)
    capture = Capture()
    key = capture.freeze(Hook(function), name, True), name, dtype, shape, *[x.geometry for x in capture.views]
    if (facts := _hooks.get(key)) is None:
        count = hooks.operand_coordinates(function, name, dtype, len(shape))
        keep(_hooks, key, facts := (count, prepare_check(function, name, dtype, shape, dtype)))
    count, check = facts
    if check:
        check(capture)
    for read in view, *capture.views:
        read.library.refuse_gradients(read.owner)
    if operand.metadata:
        return operand._replace(view=as_view(_stored_through(operand, Hook(function), count), name))
    if not shape:
        return operand
    copy = k_major(operand, is_b, dtype, view, function, count)
    memory, address = copy.allocate()
    result = as_view(memory, name)._replace(geometry=copy.result.view.geometry)
    submit(copy.launch, [address, view.address, *capture.values], [result, view, *capture.views])
    return copy.result._replace(view=result)


def k_major(
    operand: Operand,
    is_b: bool,
    dtype: DType,
    like: View,
    hook: Callable[..., Any] | None = None,
    coordinates: int = 0,
) -> Copy:
    """A copy in `dtype` whose runs along K start on 16 bytes. If it is packed, its spare bits are zero."""
    if operand.metadata:
        copy = k_major(Operand.plain(operand.view), is_b, operand.view.geometry.dtype, like)
        return copy._replace(result=operand._replace(view=copy.result.view))
    shape, k_axis, is_packed = operand.shape, operand.k_axis(is_b), dtype.per_byte > 1
    ndim, is_transposed = len(shape), k_axis == -2
    geometry = as_matrix(operand.view.geometry, 1)
    keeps_batches = coordinates or (operand.axis or 0) < -2
    source: Any = operand.view._replace(geometry=geometry if keeps_batches else without_repeats(geometry))
    source = swapped(source) if is_transposed else source
    sizes, source_length = source.geometry.shape, []
    if operand.axis is not None:
        axis = len(sizes) + (-3 - operand.axis if is_transposed and operand.axis >= -2 else operand.axis)
        sizes, source_length = with_item(sizes, axis, shape[operand.axis]), [shape[operand.axis]]
        source = PackedArray(source, sizes[axis], Packing(operand.dtype, axis))

    stored, length = uint8 if is_packed else dtype, cdiv(sizes[-1], dtype.per_byte)
    unit = _LINE_BYTES if length * stored.itemsize >= 8 * _LINE_BYTES else 16
    padded = (*sizes[:-1], length + -length % (unit // stored.itemsize))
    rows = Geometry.dense(stored, padded)._replace(shape=(*sizes[:-1], length))
    target = like._replace(address=0, geometry=rows, writable=True)
    axes = (-1,) if ndim == 1 else (*range(ndim - 2), *((-1, -2) if is_transposed else (-2, -1)))
    argument = Operand(target, dtype, sizes, -1 if is_packed else None).in_kernel()
    prepared, target_length = (
        prepare_copy(argument, source, hook, axes[:coordinates]),
        [sizes[-1]] * is_packed,
    )

    def launch(values: Sequence[Any], stream: int) -> None:
        if prepared:
            prepared([values[0], *target_length, values[1], *source_length, *values[2:]], stream)

    view = _in_place_of(shape, k_axis, target)
    result = Operand(view, dtype, shape, k_axis if is_packed else None, clean=True, scaling=operand.scaling)
    return Copy(result, allocator(padded, stored, like), launch)


def tripled(operand: Operand, is_b: bool, count: int, length: int, like: View) -> Copy:
    """The copy for tf32x3, with K in `count` parts of `length`."""
    k_axis = operand.k_axis(is_b)
    source = operand.view._replace(geometry=without_repeats(as_matrix(operand.view.geometry, 1)))
    target, launch = prepare_tripled(swapped(source) if k_axis == -2 else source, is_b, count, length)
    assert launch is not None
    result = Operand.plain(_in_place_of(operand.shape, k_axis, target))
    return Copy(result, allocator(target.geometry.shape, operand.dtype, like), launch)


def _in_place_of(shape: tuple[int, ...], k_axis: int, copy: View) -> View:
    """A K-major copy, with the axes of an operand of this shape, and the repeats that it left out."""
    ndim, (dtype, held, strides) = len(shape), (swapped(copy) if k_axis == -2 else copy).geometry
    full = with_item(shape, ndim + k_axis, held[k_axis])
    strides = tuple(
        x if size == wanted else 0 for size, wanted, x in zip(held[-ndim:], full, strides[-ndim:])
    )
    return copy._replace(geometry=Geometry(dtype, full, strides))


def after_copies(copies: Sequence[Copy | None], launch: Launch) -> Launch:
    """A launch that copies some of its first arrays, and gives `launch` the copies."""
    # A copy's `result` refers to an operand of the first call, which a plan must not keep alive.
    steps = [(i, copy.allocate, copy.launch) for i, copy in enumerate(copies) if copy]

    def copy_first(values: Sequence[Any], stream: int) -> None:
        values, kept = [*values], []
        for i, allocate, copy in steps:
            memory, address = allocate()
            copy([address, values[i]], stream)
            values[i] = address
            kept.append(memory)
        launch(values, stream)

    return copy_first


def _stored_through(operand: Operand, hook: Any, coordinates: int) -> Any:
    """The hook of each stored value of a sparse operand. Skipped places and padding are not passed to it."""
    values: Any = operand.view
    metadata: Any = operand.metadata
    dtype, axis = operand.dtype, len(operand.shape) + (operand.axis or 0)
    width, group, length = dtype.per_byte, sparse_group(dtype), Hook(operand.shape[axis])  # type: ignore[arg-type]

    def slot(index: Index) -> Any:
        """A value, or a byte of two."""
        number, at = divmod(index[axis], group // width // 2)
        nibble = int(metadata[with_item(index, axis, number // 2)] ^ FIRST_SLOTS) >> number % 2 * 4
        first = number * group + (nibble >> 1 & 1 if group == 2 else nibble >> 2 * at & 3) * width

        def changed(value: Any, k: Any) -> Any:
            place = with_item(index, axis, k)[:coordinates]
            return convert(call_pure(hook, convert(value, dtype), *place), dtype) if k < length else 0

        if width == 1:
            return changed(values[index], first)
        low, high = [int(changed(values[index] >> 4 * i, first + i)) & 15 for i in range(2)]
        return low | high << 4

    return computed(values, values.geometry.shape, values.geometry.dtype, slot)
