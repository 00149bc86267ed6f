"""The operations on matrices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jointmatrix import ir
from jointmatrix.backends.checker import scalars
from jointmatrix.backends.checker.arrays import read_scattered, read_tile, write_rows, write_tile
from jointmatrix.backends.checker.groups import Lanes, SubGroup, Suspending
from jointmatrix.backends.checker.interpreter import computed, operation, run_lanes
from jointmatrix.backends.checker.memory import View
from jointmatrix.backends.checker.ordering import Actor
from jointmatrix.backends.checker.products import product
from jointmatrix.backends.checker.subbyte import Elements, packed, unpacked
from jointmatrix.errors import KernelFault, Location


class Unfinished(NamedTuple):
    """A matrix that an asynchronous operation may still be computing."""

    elements: Elements
    actor: Actor
    location: Location


Matrix = Elements | Unfinished


def finished(op: ir.Op, matrix: Matrix) -> Elements:
    if isinstance(matrix, Unfinished):
        raise KernelFault(
            f"an unfinished accumulator is used ({matrix.actor.remedy}).\n"
            f"It comes from {matrix.actor.name}:\n{matrix.location}\nIt is used here:",
            op.location,
        )
    return matrix


@operation("load")
def _load(sub: SubGroup, op: ir.Op, array: View, *corner: Any) -> Elements:
    return read_tile(sub, op, sub.actor, array, corner, op.results[0].type.shape)


@operation("store")
def _store(sub: SubGroup, op: ir.Op, array: View, matrix: Matrix, *corner: Any) -> None:
    write_tile(sub, op, sub.actor, array, corner, finished(op, matrix))


@operation("load_rows")
def _load_rows(sub: SubGroup, op: ir.Op, array: View, rows: Matrix, col: Any) -> Elements:
    cols = col + np.arange(op.results[0].type.shape[1])
    return read_scattered(sub, op, sub.actor, array, (finished(op, rows), cols))


@operation("store_rows")
def _store_rows(sub: SubGroup, op: ir.Op, array: View, matrix: Matrix, rows: Matrix, col: Any) -> None:
    write_rows(sub, op, array, finished(op, rows)[:, 0], col, finished(op, matrix))


@operation("element")
def _element(sub: SubGroup, op: ir.Op, matrix: Matrix) -> Any:
    return finished(op, matrix)[0, 0]


@operation("prefetch")
def _prefetch(sub: SubGroup, op: ir.Op, *operands: Any) -> None:
    """A hint, which reads nothing."""


@operation("fill")
def _fill(sub: SubGroup, op: ir.Op, value: Any) -> Elements:
    return np.full(op.results[0].type.shape, value)


@operation("relabel")
def _relabel(sub: SubGroup, op: ir.Op, matrix: Matrix) -> Elements:
    return finished(op, matrix)


@operation("flip")
def _flip(sub: SubGroup, op: ir.Op, matrix: Matrix) -> Elements:
    return finished(op, matrix).T


@operation("columns")
def _columns(sub: SubGroup, op: ir.Op, matrix: Matrix) -> Elements:
    start = op.attrs["start"]
    return finished(op, matrix)[:, start : start + op.results[0].type.shape[1]]


@operation("pack")
def _pack(sub: SubGroup, op: ir.Op, matrix: Matrix) -> Elements:
    return packed(finished(op, matrix), op.operands[0].type.dtype, op.attrs["axis"])


@operation("unpack")
def _unpack(sub: SubGroup, op: ir.Op, matrix: Matrix) -> Elements:
    kind = op.results[0].type
    return unpacked(finished(op, matrix), kind.dtype, op.attrs["axis"])[: kind.shape[0], : kind.shape[1]]


@operation("apply")
def _apply(sub: SubGroup, op: ir.Op, *matrices: Matrix) -> Suspending[list[Elements]]:
    rows, cols = shape = op.attrs["shape"]
    count = rows * cols
    elements = [np.broadcast_to(finished(op, matrix), shape).ravel() for matrix in matrices]
    lanes = Lanes(sub.actor, lambda i: f"element {divmod(int(i), cols)} in {sub.name}", np.ones(count, bool))
    coordinates = np.divmod(np.arange(count, dtype=np.int64), cols)
    results = yield from run_lanes(sub, lanes, op.regions[0], *elements, *coordinates)
    return [np.broadcast_to(result, count).reshape(shape) for result in results]


@operation("reduce")
def _reduce(sub: SubGroup, op: ir.Op, matrix: Matrix) -> Any:
    axis, dtype = op.attrs["axis"], op.results[0].type.dtype
    x = finished(op, matrix).swapaxes(0, axis).copy()
    while (n := len(x)) > 1:
        half = 1 << (n - 1).bit_length() - 1
        x[: n - half] = scalars.combine(op.attrs["kind"], dtype, x[: n - half], x[half:])
        x = x[:half]
    return computed(sub, x.swapaxes(0, axis))


@operation("scan")
def _scan(sub: SubGroup, op: ir.Op, matrix: Matrix) -> Any:
    axis, dtype = op.attrs["axis"], op.results[0].type.dtype
    x = finished(op, matrix).swapaxes(0, axis).copy()
    for half in (1 << bit for bit in range((len(x) - 1).bit_length())):
        upper = np.flatnonzero(np.arange(len(x)) & half)
        x[upper] = computed(sub, scalars.combine(op.attrs["kind"], dtype, x[(upper & -half) - 1], x[upper]))
    return x.swapaxes(0, axis)


@operation("mad")
def _mad(sub: SubGroup, op: ir.Op, *matrices: Matrix) -> Any:
    return computed(sub, product(sub.cluster.program.target, op, *(finished(op, x) for x in matrices)))
