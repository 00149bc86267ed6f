"""The operations of a whole work-group.

The language does not say which sub-group does which part of a `parallel` or a `copy`. So such work comes
only after what all of them know, and only before whoever has heard from all of them since.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jointmatrix import ir
from jointmatrix.backends.checker.arrays import read_scattered, read_tile, write_tile
from jointmatrix.backends.checker.groups import Lanes, SubGroup, Suspending
from jointmatrix.backends.checker.interpreter import operation, run_lanes
from jointmatrix.backends.checker.memory import View
from jointmatrix.backends.checker.ordering import NEVER, Actor, common, join
from jointmatrix.errors import KernelFault
from jointmatrix.ir.patches import SMALL_REACH

_ITERATIONS_AT_ONCE = 1 << 16  # bounds the memory that a long `parallel` takes


@operation("barrier")
def _barrier(sub: SubGroup, op: ir.Op) -> Suspending[None]:
    group = sub.group
    members = group.subgroups[: sub.cluster.program.options.workers]
    arrivals = yield from sub.meet(op, members, (sub, sub.release()))
    sub.acquire(join(clock for _, clock in arrivals))
    if arrivals[-1][0] is sub and op.attrs["pending"] is not None:
        marks = {member.name: clock[member.name] for member, clock in arrivals}
        while len(group.copies) > op.attrs["pending"]:
            for copy in group.copies.pop(0):
                copy.marks = marks
        group.copies.append([])


def _start_copy(sub: SubGroup, op: ir.Op, *operands: Any) -> Suspending[Actor | None]:
    """The last sub-group to arrive moves the data, as the actor that this gives it."""
    group, by_producers = sub.group, op.attrs.get("by_producers")
    members = group.subgroups[sub.cluster.program.options.workers if by_producers else 0 :]
    arrivals = yield from sub.meet(op, members, (sub, sub.clock, operands))
    if arrivals[-1][0] is not sub:
        return None
    if any(theirs != operands for _, _, theirs in arrivals):
        message = f"the sub-groups of {group.name} make one copy together, so must give it the same arguments"
        raise KernelFault(message, op.location)
    clock = common([clock for _, clock, _ in arrivals])
    remedy = "a copy goes on until the barrier that completes it"
    actor = Actor(f"a copy in {group.name}", sub.cluster.number, clock, NEVER, remedy)
    (group.producers_copies if by_producers else group.copies[-1]).append(actor)
    return actor


@operation("copy")
def _copy(sub: SubGroup, op: ir.Op, destination: View, source: View, *corner: Any) -> Suspending[None]:
    if actor := (yield from _start_copy(sub, op, destination, source, corner)):
        _check_unit(op, source, corner, destination.axes.index(max(destination.axes)))
        elements = read_tile(sub, op, actor, source, corner, destination.shape)
        write_tile(sub, op, actor, destination, (0, 0), elements)


@operation("copy_rows")
def _copy_rows(sub: SubGroup, op: ir.Op, destination: View, source: View, col: Any) -> Suspending[None]:
    if actor := (yield from _start_copy(sub, op, destination, source, col)):
        _check_unit(op, source, (0, col), 1)
        rows, cols = map(np.arange, destination.shape)
        lanes = Lanes(actor, lambda i: f"row {i} of {actor.name}", np.ones(len(rows), bool))
        [numbers] = yield from run_lanes(sub, lanes, op.regions[0], rows)
        elements = read_scattered(sub, op, actor, source, ((numbers + 0 * rows)[:, None], col + cols))
        write_tile(sub, op, actor, destination, (0, 0), elements)


def _check_unit(op: ir.Op, source: View, corner: tuple[Any, ...], axis: int) -> None:
    (dtype, shape, strides), along = source.storage.geometry, source.axes[axis]
    if (unit := op.attrs.get("unit") or dtype.itemsize) == dtype.itemsize:
        return
    steps = [x for i, x in enumerate(strides) if i != along and shape[i] > 1]
    places = source.origin[along], source.shape[axis], corner[axis]
    ends = source.storage.address, *(int(x) * dtype.itemsize for x in places)
    if (strides[along] != dtype.itemsize and shape[along] > 1) or any(x % unit for x in (*steps, *ends)):
        raise KernelFault(f"{source.storage.name} does not come in aligned runs of {unit} bytes", op.location)


@operation("gather")
def _gather(sub: SubGroup, op: ir.Op, destination: View, source: View) -> Suspending[None]:
    if not (actor := (yield from _start_copy(sub, op, destination, source))):
        return
    parts = []
    for region, count in zip(op.regions, destination.shape):
        lanes = Lanes(actor, lambda i: f"row or column {i} of {actor.name}", np.ones(count, bool))
        indices = yield from run_lanes(sub, lanes, region, np.arange(count, dtype=np.int32))
        parts.append(np.stack([np.broadcast_to(index, count) for index in indices]))
    grids = parts[0][:, :, None] + parts[1][:, None, :]
    if op.attrs["small"] and not all(0 <= x <= SMALL_REACH for x in parts[1][1:3].flat):
        raise KernelFault(f"this gather's window reaches over {SMALL_REACH} pixels", op.location)
    if op.attrs["run"] > 1:
        _check_runs(sub, op, source, grids.reshape(len(grids), -1, op.attrs["run"]))
    write_tile(sub, op, actor, destination, (0, 0), read_scattered(sub, op, actor, source, [*grids]))


def _check_runs(sub: SubGroup, op: ir.Op, source: View, runs: Any) -> None:
    """`runs` is indexed by the source's axis, the run, and the place within it."""
    length, inside = runs.shape[2], source.contains([*runs])
    _check_unit(op, source, (0,) * len(runs), len(runs) - 1)
    promised = np.repeat(runs[:, :, :1], length, axis=2)
    promised[-1] += np.arange(length) - promised[-1] % length
    if (inside.any(1) & ~(inside & (runs == promised).all(0)).all(1)).any():
        raise KernelFault(f"this gather's columns do not come in aligned runs of {length}", op.location)


@operation("parallel")
def _parallel(sub: SubGroup, op: ir.Op, count: Any) -> Suspending[None]:
    group, width = sub.group, sub.cluster.program.target.lanes
    arrivals = yield from sub.meet(op, group.subgroups, (sub.release(), sub.actor.marks))
    clock, marks = common([clock for clock, _ in arrivals]), join(marks for _, marks in arrivals)
    remedy = "a parallel loop implies no barrier, so put one after it"
    for start in range(0, count, _ITERATIONS_AT_ONCE):
        iterations = np.arange(start, min(count, start + _ITERATIONS_AT_ONCE), dtype=np.int64)
        mine = iterations[iterations // width % len(group.subgroups) == sub.index]
        if len(mine):
            actor = Actor(f"a parallel loop in {sub.name}", sub.cluster.number, clock, marks, remedy)
            lanes = Lanes(actor, lambda i: f"iteration {mine[i]} in {sub.name}", np.ones(len(mine), bool))
            yield from run_lanes(sub, lanes, op.regions[0], mine)
