"""TMA and `wgmma`. Their data moves at once, but their accesses go on until something has waited for them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import gcd
from operator import contains
from typing import Any

import numpy as np

from jointmatrix import ir
from jointmatrix.backends.checker.arrays import (
    ALIGNMENT,
    check_aligned,
    check_range,
    read_scattered,
    read_tile,
    write_tile,
)
from jointmatrix.backends.checker.groups import Cluster, SubGroup, Suspending, Wait, WorkGroup
from jointmatrix.backends.checker.hopper.mbarriers import MBarrier, MBarriers, find
from jointmatrix.backends.checker.interpreter import operation
from jointmatrix.backends.checker.matrices import Matrix, Unfinished, finished
from jointmatrix.backends.checker.memory import View
from jointmatrix.backends.checker.ordering import Actor, Clock, fenced, knows
from jointmatrix.backends.checker.products import product
from jointmatrix.backends.nvidia.hopper.language import BOX_SIDE, WARPGROUP
from jointmatrix.dtypes import int32, limits
from jointmatrix.errors import KernelFault, Location
from jointmatrix.ir.patches import BOX_CORNERS, BOX_STRIDES, PIXEL_OFFSETS
from jointmatrix.isa.layouts import PANEL_BYTES

_STORE, _WGMMA = "TMA store", "wgmma"
_WAITS = {_STORE: "tma_store_wait", _WGMMA: "wgmma_wait"}


def _proxy(sub: SubGroup, kind: str, marks: Clock, remedy: str) -> Actor:
    return Actor(f"a {kind} of {sub.name}", sub.cluster.number, sub.clock, marks, remedy, proxy=True)


class Queues:
    """Each sub-group's stores, and its products, end in the order in which they were started."""

    def __init__(self) -> None:
        self.started: dict[tuple[SubGroup, str], list[Location]] = defaultdict(list)

    def _marks(self, sub: SubGroup, kind: str, but: int = 0) -> Clock:
        return {f"{sub.name}, {kind}": len(self.started[sub, kind]) - but}

    def start(self, sub: SubGroup, op: ir.Op, kind: str) -> Actor:
        self.started[sub, kind].append(op.location)
        return _proxy(sub, kind, self._marks(sub, kind), f"a {kind} goes on until a {_WAITS[kind]} covers it")

    def wait(self, sub: SubGroup, kind: str, pending: int) -> Clock:
        sub.acquire(marks := self._marks(sub, kind, but=pending))
        return marks

    def finish(self, cluster: Cluster) -> None:
        for (sub, kind), locations in self.started.items():
            if not knows(sub.clock, self._marks(sub, kind)):
                message = (
                    f"{sub.name} ends while this {kind} may still read shared memory; call {_WAITS[kind]}"
                )
                raise KernelFault(message, locations[-1])


def _warpgroup(sub: SubGroup, op: ir.Op) -> list[SubGroup]:
    first = sub.index - sub.index % WARPGROUP
    members = sub.group.subgroups[first : first + WARPGROUP]
    if len(members) < WARPGROUP:
        raise KernelFault(f"{op.name} needs a whole warpgroup, and {sub.name} is not in one", op.location)
    return members


@operation("set_registers")
def _set_registers(sub: SubGroup, op: ir.Op) -> Suspending[None]:
    yield from sub.meet(op, _warpgroup(sub, op), None)


class Turns:
    """Warpgroups that take turns order no memory, but they can deadlock."""

    def __init__(self) -> None:
        self.passed: Counter[tuple[WorkGroup, int]] = Counter()  # to each warpgroup, by sub-groups
        self.taken: Counter[SubGroup] = Counter()

    def finish(self, cluster: Cluster) -> None:
        """A turn that nobody takes does no harm."""


@operation("take_turn")
def _take_turn(sub: SubGroup, op: ir.Op, *read: View) -> Suspending[None]:
    turns, mine = sub.cluster.extension(Turns), (sub.group, sub.index // WARPGROUP)
    turns.taken[sub] += 1
    yield Wait(lambda: turns.passed[mine] >= WARPGROUP * turns.taken[sub], "for its turn", op.location)


@operation("pass_turn")
def _pass_turn(sub: SubGroup, op: ir.Op) -> None:
    following = (sub.index + WARPGROUP) % (sub.cluster.program.options.workers or WARPGROUP) // WARPGROUP
    sub.cluster.extension(Turns).passed[sub.group, following] += 1
    sub.cluster.changes += 1


@operation("fence_shared")
def _fence_shared(sub: SubGroup, op: ir.Op) -> None:
    phases = (x.counter for x in sub.cluster.extension(MBarriers).all.values())
    seen = {x: sub.clock[x] for x in phases if x in sub.clock} if op.attrs.get("after_wait") else {}
    sub.acquire(fenced({**seen, **sub.actor.marks}))
    sub.release()


# TMA


def _check_tensor(sub: SubGroup, op: ir.Op, array: View, corner: Sequence[Any]) -> None:
    name, (dtype, shape, strides) = array.storage.name, array.storage.geometry
    check_aligned(sub, op, array, len(array.axes) - 1)
    low, high = limits(int32)
    if 0 in shape or any(stride < 0 and size > 1 for size, stride in zip(shape, strides)):
        problem = (
            f"an array that is not empty and has no negative strides, not {shape} with strides {strides}"
        )
    elif corner[-1] * dtype.itemsize % ALIGNMENT or not all(low <= at <= high for at in corner):
        problem = f"a 32-bit corner, aligned to {ALIGNMENT} bytes, not {tuple(map(int, corner))}"
    else:
        return
    raise KernelFault(f"TMA cannot reach {name}: it needs {problem}", op.location)


def _in_order(sub: SubGroup, op: ir.Op, array: View, corner: Sequence[Any]) -> tuple[View, Sequence[Any]]:
    """With the axes in the order of the corner, whose first coordinates are then the user's indices."""
    array = array._replace(axes=op.attrs.get("axes", array.axes))
    _check_tensor(sub, op, array, corner)
    if op.attrs.get("ragged"):
        stop, *batch, row, col = corner
        corner, size = (*batch, row - array.shape[-2] + stop, col), array.shape[-2]
        if not 0 <= stop <= size or min(row, corner[-2]) < 0:
            raise KernelFault(f"this tile starts before {array.storage.name} does", op.location)
        array = array.sliced(len(batch), 0, stop)
    if "axes" in op.attrs:
        check_range(sub, op, array, corner[:-2])
    return array, corner


def _loader(sub: SubGroup, barrier: MBarrier) -> Actor:
    remedy = f"a TMA load goes on until a wait has seen phase {barrier.phase} of {barrier.name} end"
    return _proxy(sub, "TMA load", barrier.marks, remedy)


def _in_group(tile: View, group: WorkGroup) -> View:
    own = tile.storage
    return tile._replace(storage=group.shared_array(own.name, own.address, own.geometry))


@operation("tma_load")
def _tma_load(
    sub: SubGroup, op: ir.Op, tile: View, array: View, barriers: View, index: Any, *corner: Any
) -> None:
    array, (*batch, row, col) = _in_order(sub, op, array, corner)
    groups = sub.cluster.groups if op.attrs["multicast"] else [sub.group]
    rows, cols = tile.shape[0] // len(groups), tile.shape[1]
    top = groups.index(sub.group) * rows
    if rows > BOX_SIDE:
        raise KernelFault(f"TMA copies at most {BOX_SIDE} rows at once, not {rows}", op.location)
    for group in groups:
        barrier = find(sub, op, group, barriers, index)
        actor = _loader(sub, barrier)
        elements = read_tile(sub, op, actor, array.at(*batch), (row + top, col), (rows, cols))
        write_tile(sub, op, actor, _in_group(tile, group), (top, 0), elements)
        barrier.receive(sub, op, sub.release(), elements.nbytes)


@operation("tma_load_pixels")
def _tma_load_pixels(
    sub: SubGroup, op: ir.Op, tile: View, array: View, barriers: View, index: Any, *place: Any
) -> None:
    _check_tensor(sub, op, array, place[:4])
    (image, *first, channel), offset = map(int, place[:4]), [*map(int, place[4:])]
    low, high, strides = np.reshape([sub.values[x] for x in op.attrs["box"]], (3, 2)).tolist()
    walks = [range(low[i], array.shape[1 + i] + high[i], strides[i] or 1) for i in (0, 1)]
    fields = zip((low, high, strides, offset), (BOX_CORNERS, BOX_CORNERS, BOX_STRIDES, PIXEL_OFFSETS))
    if any(x not in allowed for pair, allowed in fields for x in pair) or not all(
        map(contains, walks, first)
    ):
        raise KernelFault(
            f"TMA cannot walk from {first} in the box {low} to {high} by {strides}, at {offset}",
            op.location,
        )
    start = (image * len(walks[0]) + walks[0].index(first[0])) * len(walks[1]) + walks[1].index(first[1])
    line, across = np.divmod(start + np.arange(tile.shape[0])[:, None], len(walks[1]))
    images, down = np.divmod(line, len(walks[0]))
    h, w = (low[i] + count * strides[i] + offset[i] for i, count in enumerate((down, across)))
    barrier = find(sub, op, sub.group, barriers, index)
    actor = _loader(sub, barrier)
    channels = channel + np.arange(gcd(tile.shape[1], PANEL_BYTES // array.storage.data.itemsize))
    elements = read_scattered(sub, op, actor, array, [images, h, w, channels])
    write_tile(sub, op, actor, tile, (0, op.attrs["left"]), elements)
    barrier.receive(sub, op, sub.release(), elements.nbytes)


@operation("send")
def _send(
    sub: SubGroup, op: ir.Op, tile: View, matrix: Matrix, rank: Any, barriers: View, index: Any
) -> None:
    group, elements = sub.cluster.groups[rank], finished(op, matrix)
    barrier = find(sub, op, group, barriers, index)
    write_tile(sub, op, _loader(sub, barrier), _in_group(tile, group), (0, 0), elements)
    barrier.receive(sub, op, sub.release(), elements.nbytes)


@operation("receive")
def _receive(sub: SubGroup, op: ir.Op, tile: View, like: Matrix) -> Matrix:
    return read_tile(sub, op, sub.actor, tile, (0, 0), tile.shape)


@operation("tma_store")
def _tma_store(sub: SubGroup, op: ir.Op, array: View, tile: View, *corner: Any) -> None:
    if min(corner) < 0:
        raise KernelFault(f"TMA cannot store at the negative corner {tuple(map(int, corner))}", op.location)
    array, (*batch, row, col) = _in_order(sub, op, array, corner)
    reader = sub.cluster.extension(Queues).start(sub, op, _STORE)
    writer = _proxy(sub, _STORE, _written(reader.marks), "a TMA store may write until the kernel ends")
    elements = read_tile(sub, op, reader, tile, (0, 0), tile.shape)
    write_tile(sub, op, writer, array.at(*batch), (row, col), elements)


@operation("tma_store_wait")
def _tma_store_wait(sub: SubGroup, op: ir.Op) -> None:
    marks = sub.cluster.extension(Queues).wait(sub, _STORE, op.attrs["pending"])
    if op.attrs.get("written"):
        sub.acquire(_written(marks))


def _written(marks: Clock) -> Clock:
    return {f"{counter}, written": count for counter, count in marks.items()}


# wgmma


@operation("wgmma")
def _wgmma(
    sub: SubGroup, op: ir.Op, a: View | Matrix, b: View, c: Matrix, accumulate: Any, top: Any, *metadata: Any
) -> Suspending[Matrix]:
    yield from sub.meet(op, _warpgroup(sub, op), None)
    actor = sub.cluster.extension(Queues).start(sub, op, _WGMMA)
    row, depth = op.attrs["row"], op.attrs["depth"]
    if isinstance(a, View):  # the instruction is the warpgroup's, so each sub-group answers for all of A
        band = np.split(read_tile(sub, op, actor, a, (top, 0), (row.m, depth)), WARPGROUP)[
            sub.index % WARPGROUP
        ]
    else:
        band = finished(op, a)
    y = read_tile(sub, op, actor, b, (0, op.attrs.get("left", 0)), (depth << row.sparse, row.n))
    addend = c.elements if isinstance(c, Unfinished) else c
    addend = addend if accumulate else np.zeros_like(addend)
    result = product(sub.cluster.program.target, op, band, y, addend, *metadata)
    return Unfinished(result, actor, op.location)


@operation("concatenate")
def _concatenate(sub: SubGroup, op: ir.Op, *parts: Matrix) -> Matrix:
    return np.concatenate([finished(op, part) for part in parts], axis=1)


@operation("not_before")
def _not_before(sub: SubGroup, op: ir.Op, m: Matrix) -> Matrix:
    return m


@operation("wgmma_wait")
def _wgmma_wait(sub: SubGroup, op: ir.Op, c: Matrix, *read: View) -> Matrix:
    sub.cluster.extension(Queues).wait(sub, _WGMMA, op.attrs["pending"])
    return c.elements if isinstance(c, Unfinished) and sub.actor.pdl_wait(c.actor) else c
