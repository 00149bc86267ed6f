"""Stores a sub-group's part by TMA, some columns at a time, through store buffers of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from jointmatrix import ir
from jointmatrix.backends.simt.shared import PANEL_BYTES
from jointmatrix.dtypes import int64, uint64
from jointmatrix.ir.analysis import Graph
from jointmatrix.ir.rewriting import Builder, Int, Operand, Rewriter
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.passes.facts import CHUNK_BYTES, MAX_COORDINATE
from jointmatrix.passes.stage import SWIZZLE_ROWS

_MOST_ROWS = 32


def tensor_corner(
    code: Builder,
    graph: Graph,
    view: ir.Value,
    corner: Sequence[Int],
    axis: int,
    values: dict[ir.Value, ir.Value],
) -> tuple[ir.Value, tuple[int, ...], list[Int]]:
    """The parameter behind a 2-D view, its axes with the view's `axis` last, and a coordinate for each."""
    origin = graph.origin(view)
    assert origin is not None
    axes = (*origin.indices, origin.axes[1 - axis], origin.axes[axis])
    indices = [code.int(values[x]) for x in origin.indices.values()]
    return origin.array, axes, [*indices, corner[1 - axis], corner[axis]]


def _box(graph: Graph, op: ir.Op) -> ir.Shared | None:
    """The buffer for some columns of what is stored, if TMA can store it."""
    if op.name != "store" or not op.attrs.get("tma"):
        return None
    kind, (aligned,) = op.operands[1].type, [graph.maker[op.operands[0]]]
    rows, cols = kind.shape[ROW], gcd(kind.shape[COL], PANEL_BYTES // kind.dtype.itemsize)
    is_plain = aligned.attrs["axis"] == COL
    box = (
        ir.Shared(kind.dtype, (rows, cols), (0, 1))
        if is_plain
        else ir.Shared(kind.dtype, (cols, rows), (1, 0))
    )
    run = box.storage[1] * kind.dtype.itemsize
    fits = rows <= _MOST_ROWS and rows % SWIZZLE_ROWS == cols % SWIZZLE_ROWS == 0
    return box if fits and run >= CHUNK_BYTES and PANEL_BYTES % run == 0 else None


def store_buffers(program: ir.Program, count: int) -> dict[ir.Shared, ir.Shared]:
    """For each box, an array of `count` of them for each sub-group, or of one if they cannot alternate."""
    graph, counts = Graph(program), dict[ir.Shared, int]()
    for op in graph.ops:
        if box := _box(graph, op):
            pieces = op.operands[1].type.shape[COL] // box.shape[COL]
            counts[box] = gcd(counts.get(box, count), pieces)
    subgroups = program.options.subgroups
    return {
        box: ir.Shared(box.dtype, (subgroups, n, *box.storage), (0, 1, 2, 3)) for box, n in counts.items()
    }


class _Stores(Rewriter):
    def __init__(self, program: ir.Program, count: int) -> None:
        super().__init__(program)
        self.graph = Graph(program)
        number = self.int(self.make("subgroup_id", ir.Scalar(int64)))
        self.buffers = {
            box: self.index(self.make("shared", kind), number)
            for box, kind in store_buffers(program, count).items()
        }

    def run_body(self) -> None:
        super().run_body()
        if self.buffers:
            self.effect("tma_store_wait", pending=0)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name == "barrier" and op.attrs["pending"] == 0 and self.buffers:
            self.effect("tma_store_wait", pending=0, written=True)
        if not (box := _box(self.graph, op)):
            return self.copy(op)
        view, matrix, *corner = op.operands
        buffers, axis, (row, col) = self.buffers[box], box.axes.index(1), (self.int(self[x]) for x in corner)
        count, kind = buffers.type.shape[0], replace(matrix.type, shape=box.shape)
        for i, left in enumerate(range(0, matrix.type.shape[COL], box.shape[COL])):
            buffer = self.index(buffers, i % count)
            tile = buffer if axis == COL else self.transpose(buffer)
            self.effect("tma_store_wait", pending=count - 1)
            self.effect(
                "store", tile, self.make("columns", kind, self[matrix], start=left), 0, 0, writes=tile
            )
            self.effect("fence_shared")
            array, axes, at = tensor_corner(self, self.graph, view, (row, col + left), axis, self.values)

            def send() -> None:
                inside = (x.to(uint64).min(MAX_COORDINATE).to(int64) for x in at)
                self.effect("tma_store", array, buffer, *inside, writes=array, streams=False, axes=axes)

            def by_lanes() -> None:
                """TMA cannot store from a negative corner."""

                def some_columns(first: ir.Value) -> None:
                    piece = self.make("load", replace(kind, shape=(box.shape[ROW], 8)), tile, 0, first)
                    target = self[self.graph.maker[view].operands[0]]
                    self.effect("store", target, piece, row, col + left + self.int(first), writes=target)

                self.loop((0, box.shape[COL], 8), [], some_columns, rolled=True)
                self.effect("fence_shared", everywhere=True)
                self.effect("tma_store_wait", pending=0)  # this buffer started no store, to count among them

            self.branch((row | col + left) >= 0, send, by_lanes) if op.attrs["may_be_negative"] else send()
        return []


def store_by_tma(program: ir.Program, count: int) -> ir.Program:
    return _Stores(program, count).rewrite()
