"""The operations on arrays: views, and access to elements and tiles."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jointmatrix import ir
from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.checker import scalars
from jointmatrix.backends.checker.groups import SubGroup
from jointmatrix.backends.checker.interpreter import anywhere, merge, only, operation
from jointmatrix.backends.checker.memory import EitherView, Key, Storage, View
from jointmatrix.backends.checker.ordering import Actor
from jointmatrix.backends.checker.races import (
    ATOMIC,
    LANES_REMEDY,
    READ,
    REPEATED_WRITE,
    WRITE,
    Access,
    LaneAccess,
    race,
)
from jointmatrix.errors import KernelFault
from jointmatrix.ir.analysis import flushes_subnormals

ALIGNMENT = 16
_SCATTER_REMEDY = "a store names this row twice; use jm.atomic_add, or -1 for a row that is to be dropped"


def _array_operation(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `operation`, for one whose first operand is an array that lanes may have chosen differently."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        @operation(name)
        def each_view(sub: SubGroup, op: ir.Op, array: View | EitherView, *operands: Any) -> Any:
            if isinstance(array, View):
                return handler(sub, op, array, *operands)
            results = []
            for condition, view in (array.condition, array.chosen), (~array.condition, array.other):
                if anywhere(sub, condition):
                    with only(sub, condition):
                        results.append(each_view(sub, op, view, *operands))
            return merge(array.condition, results[0], results[-1])

        return handler

    return register


def _access(sub: SubGroup, op: ir.Op, kind: str, actor: Actor) -> Access:
    """In a work-group kernel, the sub-groups that race hold the parts of one matrix."""
    remedy = None
    if sub.cluster.program.options.work_group:
        remedy = _SCATTER_REMEDY if op.name == "store_rows" else LANES_REMEDY if sub.lanes else None
    return Access(kind, actor, op.location, op.attrs.get("kind") in ("and", "or"), remedy)


def record(sub: SubGroup, op: ir.Op, kind: str, actor: Actor, storage: Storage, key: Key) -> None:
    if shadow := sub.cluster.shadows.get(storage):
        shadow.record(storage, key, _access(sub, op, kind, actor))


# Views


@lru_cache(maxsize=256)
def _shared_name(program: ir.Program, op: ir.Op) -> str:
    """The variable that the array is assigned to, if the source shows one."""
    if program.options.work_group:
        return f"(the compiler's {op.results[0].type.dtype} array for line {op.location.line})"
    on_its_line = [x for x in program.body.walk() if x.name == "shared" and x.location == op.location]
    place = op.location
    while (source := linecache.getline(place.file, place.line).strip()).startswith(
        "return "
    ) and place.caller:
        place = place.caller
    names = found[1].split(", ") if (found := re.match(r"(\w+(, \w+)*) = ", source)) else []
    if len(names) == len(on_its_line):
        return names[on_its_line.index(op)]
    return f"(the shared array of line {place.line})"


@operation("shared")
def _shared(sub: SubGroup, op: ir.Op) -> View:
    kind, name = op.results[0].type, _shared_name(sub.cluster.program, op)
    storage = sub.group.shared_array(name, op.attrs["offset"], Geometry.dense(kind.dtype, kind.storage))
    storage.padded = op.attrs.get("padded", False)
    return View.of(storage, kind.axes)


@_array_operation("size")
def _size(sub: SubGroup, op: ir.Op, array: View) -> Any:
    return np.int64(array.shape[op.attrs["axis"]])


@_array_operation("index")
def _index(sub: SubGroup, op: ir.Op, array: View, i: Any) -> View:
    array = array.with_first(op.attrs.get("axis", 0))
    check_range(sub, op, array, [i])
    return array.at(i)


@_array_operation("transpose")
def _transpose(sub: SubGroup, op: ir.Op, array: View) -> View:
    return array._replace(axes=array.axes[::-1])


@_array_operation("slice")
def _slice(sub: SubGroup, op: ir.Op, array: View, start: Any, stop: Any) -> View:
    return array.sliced(op.attrs["axis"], start, stop)


@_array_operation("exists")
def _exists(sub: SubGroup, op: ir.Op, array: View) -> Any:
    return np.bool_(array.valid)


@_array_operation("aligned")
def _aligned(sub: SubGroup, op: ir.Op, array: View) -> View:
    check_aligned(sub, op, array, op.attrs["axis"])
    return array


def check_aligned(sub: SubGroup, op: ir.Op, array: View, axis: int) -> None:
    storage = array.storage
    if not storage.data.size or 0 in array.shape:
        return
    strides = tuple(storage.geometry.strides[i] for i in array.axes)
    address = storage.address + storage.offset(array.origin)
    if anywhere(sub, address % ALIGNMENT != 0) or any(
        stride != storage.data.itemsize if i == axis % len(strides) else stride % ALIGNMENT
        for i, (size, stride) in enumerate(zip(array.shape, strides))
        if size > 1
    ):
        raise KernelFault(
            f"{storage.name} is not aligned along axis {axis}: neighbours must touch, and its address and "
            f"other strides be multiples of {ALIGNMENT} bytes, but it starts {np.max(address % ALIGNMENT)} "
            f"bytes past one and has strides {strides}",
            op.location,
        )


# Elements


def check_range(sub: SubGroup, op: ir.Op, array: View, indices: Sequence[Any]) -> None:
    if not anywhere(sub, outside := np.logical_not(array.contains(indices))):
        return
    who, key = sub.name, array.key([*indices, *[":"] * len(array.axes)])
    if sub.lanes:
        lane = int((sub.lanes.mask & outside).argmax())
        who, key = sub.lanes.describe(lane), tuple(i[lane] if isinstance(i, np.ndarray) else i for i in key)
    name, shape = array.storage.name, array.storage.geometry.shape
    element = f"{name}[{', '.join(map(str, key))}]"
    limits = (
        f"a slice of shape {tuple(int(np.min(n)) for n in array.shape)}" if array.cut else f"shape {shape}"
    )
    raise KernelFault(f"{element} is out of range for {limits}, in {who}", op.location)


def _reach(
    sub: SubGroup, op: ir.Op, kind: str, array: View, indices: Sequence[Any]
) -> tuple[Any, Key] | None:
    """Checks an access. Returns the lanes that make it (None outside lanes) and its key, if there are any."""
    storage, inside, key = array.storage, array.contains(indices), array.key(indices)
    if not (inside.all() if isinstance(inside, np.ndarray) else inside) and not op.attrs.get("checked"):
        check_range(sub, op, array, indices)
    if not anywhere(sub, inside):
        return None
    if not (lanes := sub.lanes):
        record(sub, op, kind, sub.actor, storage, key)
        return None, key
    active = np.flatnonzero(lanes.mask & inside)
    key = tuple(_pick(np.int64(index), active) for index in key)
    if shadow := sub.cluster.shadows.get(storage):
        access = _access(sub, op, kind, lanes.actor)
        lanes.logs.setdefault(shadow, []).append(LaneAccess(storage, key, active, access))
        shadow.record(storage, key, access)
    return active, key


def _pick(value: Any, active: NDArray[np.intp]) -> Any:
    return value[active] if isinstance(value, np.ndarray) else np.broadcast_to(value, active.shape)


def _spread(sub: SubGroup, active: Any, values: Any) -> Any:
    """The inverse of `_pick`, with 0 in the other lanes."""
    if not sub.lanes:
        return values
    result = np.zeros(len(sub.lanes.mask), values.dtype)
    result[active] = values
    return result


@_array_operation("get")
def _get(sub: SubGroup, op: ir.Op, array: View, *indices: Any) -> Any:
    if not (reached := _reach(sub, op, READ, array, indices)):
        return array.storage.data.dtype.type(0)
    active, key = reached
    return _spread(sub, active, array.storage.read(key))


@_array_operation("set")
def _set(sub: SubGroup, op: ir.Op, array: View, value: Any, *indices: Any) -> None:
    if reached := _reach(sub, op, WRITE, array, indices):
        active, key = reached
        array.storage.data[key] = _pick(value, active) if sub.lanes else np.asarray(value)
        sub.cluster.changes += 1


@_array_operation("atomic")
def _atomic(sub: SubGroup, op: ir.Op, array: View, value: Any, *indices: Any) -> Any:
    storage = array.storage
    if not (reached := _reach(sub, op, ATOMIC, array, indices)):
        return storage.data.dtype.type(0)
    active, key = reached

    def update(key: Key, operand: Any) -> Any:
        old = storage.read(key)
        flush = scalars.flushed if flushes_subnormals(op, sub.cluster.program.target) else lambda x: x
        new = scalars.combine(op.attrs["kind"], storage.geometry.dtype, flush(old), flush(operand))
        storage.data[key] = new = flush(new)
        sub.cluster.changes += new.tobytes() != old.tobytes()
        return old

    if not sub.lanes:
        return update(key, value)
    operands = _pick(value, active)
    old = np.empty(len(active), storage.data.dtype)
    for turn in _turns(storage.offset(key)):
        old[turn] = update(tuple(index[turn] for index in key), operands[turn])
    return _spread(sub, active, old)


def _turns(offsets: NDArray[np.int64]) -> list[NDArray[np.intp]]:
    """Splits lanes so that those with the same offset take turns, the lowest first."""
    order = np.argsort(offsets, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    return np.split(order[np.argsort(ranks, kind="stable")], np.bincount(ranks).cumsum()[:-1])


# Tiles


def read_tile(
    sub: SubGroup, op: ir.Op, actor: Actor, array: View, corner: Sequence[Any], shape: Sequence[int]
) -> NDArray[Any]:
    _check_trusted(sub, op, array, corner, shape)
    result = np.zeros(shape, array.storage.data.dtype)
    if tile := array.tile(corner, shape):
        record(sub, op, READ, actor, array.storage, tile.key)
        inside = array.storage.read(tile.key)
        result[tile.part] = inside.T if tile.transposed else inside
    return result


def read_scattered(
    sub: SubGroup, op: ir.Op, actor: Actor, array: View, indices: Sequence[Any]
) -> NDArray[Any]:
    """The elements at index arrays that broadcast together, with zeros outside the array."""
    grids = np.broadcast_arrays(*indices)
    inside = array.contains(grids)
    result = np.zeros(inside.shape, array.storage.data.dtype)
    if inside.any():
        key = array.key([grid[inside] for grid in grids])
        record(sub, op, READ, actor, array.storage, key)
        result[inside] = array.storage.read(key)
    return result


def _changes_no_write(sub: SubGroup, storage: Storage, key: Key, elements: NDArray[Any]) -> bool:
    """Whether the places that the kernel has written hold these bits already."""
    is_written = sub.cluster.shadows[storage].cells[storage][key].any(axis=-1)
    return bool(storage.data[key][is_written].tobytes() == elements[is_written].tobytes())


def write_tile(
    sub: SubGroup, op: ir.Op, actor: Actor, array: View, corner: Sequence[Any], elements: NDArray[Any]
) -> None:
    _check_trusted(sub, op, array, corner, elements.shape)
    if tile := array.tile(corner, elements.shape):
        _check_distinct(op, actor, array.storage, tile.key)
        inside = elements[tile.part].T if tile.transposed else elements[tile.part]
        is_repeat = op.attrs.get("repeats") and _changes_no_write(sub, array.storage, tile.key, inside)
        record(sub, op, REPEATED_WRITE if is_repeat else WRITE, actor, array.storage, tile.key)
        array.storage.data[tile.key] = inside
        sub.cluster.changes += 1


def write_rows(
    sub: SubGroup, op: ir.Op, array: View, rows: NDArray[Any], col: Any, elements: NDArray[Any]
) -> None:
    firsts: dict[int, int] = {}
    for i, row in enumerate(rows.tolist()):
        if (tile := array.tile((row, col), (1, elements.shape[1]))) and firsts.setdefault(row, i) != i:
            both = [(WRITE, f"row {n} of the matrix in {sub.name}", op.location) for n in (firsts[row], i)]
            raise race(array.storage.element(tile.key, (0, 0)), both, _SCATTER_REMEDY)
    for row, i in firsts.items():
        write_tile(sub, op, sub.actor, array, (row, col), elements[i : i + 1])


def _check_distinct(op: ir.Op, actor: Actor, storage: Storage, key: Key) -> None:
    """The elements of one store go to memory in no fixed order, so no two may overlap."""
    part, size = storage.data[key], storage.data.itemsize
    (near, count), (far, others) = sorted(zip(map(abs, part.strides), part.shape))
    if (near >= size or count == 1) and (far >= near * (count - 1) + size or others == 1):
        return
    offsets = np.add.outer(*(np.arange(n) * stride for n, stride in zip(part.shape, part.strides))).ravel()
    order = np.argsort(offsets, kind="stable")
    for clash in np.flatnonzero(np.diff(offsets[order]) < size)[:1]:
        names = [storage.element(key, divmod(i, part.shape[1])) for i in order[clash : clash + 2]]
        both = [(WRITE, f"{actor.name}, of {name}", op.location) for name in names]
        raise race(names[0], both, f"its strides {storage.geometry.strides} make elements share memory")


def _check_trusted(
    sub: SubGroup, op: ir.Op, array: View, corner: Sequence[Any], shape: Sequence[int]
) -> None:
    storage, cluster = array.storage, sub.cluster
    if op.attrs.get("whole") and storage.data.size:
        size, strides = storage.data.itemsize, storage.geometry.strides
        if not any(strides[i] == size and n * size % ALIGNMENT == 0 for i, n in zip(array.axes, array.shape)):
            raise KernelFault(f"{storage.name} does not end on {ALIGNMENT} bytes", op.location)
    if not (storage.shared and cluster.program.options.unchecked) or op.attrs.get("checked"):
        return
    first, size = array.key(corner), storage.data.itemsize
    unit = gcd(ALIGNMENT, shape[array.axes.index(max(array.axes))] * size)
    if not (array.contains(corner) and array.contains([at + n - 1 for at, n in zip(corner, shape)])):
        problem = f"is out of range for shape {storage.geometry.shape}"
    elif first[-1] * size % unit:
        problem = f"does not start on a multiple of {unit} bytes"
    else:
        return
    tile = f"the {tuple(shape)} tile at {storage.name}[{', '.join(map(str, first))}]"
    raise KernelFault(f"{tile} {problem}, which an unchecked kernel promises to avoid", op.location)
