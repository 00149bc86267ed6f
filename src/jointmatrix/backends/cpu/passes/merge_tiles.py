"""Runs a `tiles` loop on blocks as large as the caches allow, so that each packed operand is used more.

The matrices get room for the largest block. The size of a block is chosen at run time, to share the work
evenly among the threads, and a block ends where the arrays that it writes do. If arguments overlap, the order
of the tiles may matter, and so a block is one tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from jointmatrix import ir
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.overlap import ask_disjoint
from jointmatrix.backends.cpu.packing import THIN_ROWS
from jointmatrix.backends.cpu.passes.batch_k import resized
from jointmatrix.backends.cpu.passes.blocks import Side, cdiv, choose_block
from jointmatrix.backends.cpu.passes.room import Room
from jointmatrix.dtypes import int64
from jointmatrix.ir.analysis import Graph, inputs, is_matrix, reach
from jointmatrix.ir.rewriting import Index, Int, Operand, Rewriter
from jointmatrix.passes.spans import Axis, divisor_of, span_of, starts_of

MIN_SIDE = 16  # a shorter side was chosen for a thin product: it ends with the output, but does not grow
MAX_SIDE, MAX_THIN_SIDE = 1024, 4096
ROW_UNIT, COLUMN_UNIT = 8, 32  # a block is whole vectors, and whole bytes of a packed array


@dataclass
class _Merged:
    """An axis of the loop along which tiles are merged."""

    position: int
    side: int
    span: set[Axis]
    factor: int = 1  # the tiles that a block has room for
    extent: Int | None = None  # of the block at hand


class _MergeTiles(Rewriter):
    def __init__(self, program: ir.Program, isa: InstructionSet, threads: int) -> None:
        super().__init__(program)
        self.graph, self.isa, self.threads = Graph(program), isa, threads
        self.axes: list[_Merged] = []  # of the loop at hand

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name == "tiles" and (axes := self.mergeable(op)):
            self.axes = axes
            self.choose_room(op)
            self.merge(op)
            self.axes = []
            return []
        return self.enlarged(op) if self.axes else self.copy(op)

    def mergeable(self, loop: ir.Op) -> list[_Merged]:
        graph, axes = self.graph, list[_Merged]()
        needs = graph.needs(loop) | reach(inputs(loop), graph.sources)
        if loop.results or any(graph.made_by(x, "group_id") for x in needs):
            return []
        if not any(op.name == "mad" for op in loop.regions[0].walk()):
            return []
        sides = loop.attrs["tile"][-2:]
        for position, side in enumerate(sides, len(loop.operands) - len(sides)):
            span = span_of(graph, loop, position, side) if side > 1 else set()
            if span and all(span.isdisjoint(axis.span) for axis in axes):
                axes.append(_Merged(position, side, span))
        return axes

    # The room

    def kind(self, x: ir.Value) -> ir.Type:
        return self.matrix_kind(x) if is_matrix(x) else x.type

    def matrix_kind(self, x: ir.Value) -> ir.Matrix:
        kind: ir.Matrix = x.type
        for axis in self.axes:
            for i in (i for i in (0, 1) if (x, i) in axis.span):
                kind = resized(kind, i, axis.factor)
        return kind

    def choose_room(self, loop: ir.Op) -> None:
        """Doubles the shorter side while the matrices fit."""
        room = Room(self.graph, loop.regions[0], self.isa, self.matrix_kind)
        is_thin = all(op.results[0].type.shape[0] <= THIN_ROWS for op in room.products)
        growing = [axis for axis in self.axes if axis.side >= MIN_SIDE]
        while growing:
            axis = min(growing, key=lambda axis: axis.side * axis.factor)
            axis.factor *= 2
            is_short = axis.side * axis.factor <= (MAX_THIN_SIDE if is_thin else MAX_SIDE)
            if not (is_short and room.fits_cache() and room.fits_workspace(self.threads)):
                axis.factor //= 2
                growing.remove(axis)

    # The loop

    def merge(self, loop: ir.Op) -> None:
        body, tile = loop.regions[0], loop.attrs["tile"]
        sides = (1,) * (len(loop.operands) - len(tile)) + tile
        counts = [cdiv(self.int(self[x]).max(0).min(2**62), side) for x, side in zip(loop.operands, sides)]
        lengths = {i: count * side for i, (count, side) in enumerate(zip(counts, sides))}
        lengths |= {axis.position: self.length(loop, axis, lengths[axis.position]) for axis in self.axes}
        plane = [self.side(loop, i, lengths) for i in range(len(sides))[-min(len(tile), 2) :]]
        batches = reduce(Int.__mul__, counts[: -len(plane)], self.int(1))
        if len(plane) == 1:  # a loop inside runs along the other axis
            plane.insert(0, Side(self.int(MAX_SIDE), MAX_SIDE, MAX_SIDE))
        block = choose_block(self, plane[0], plane[1], batches, self.threads_at_work())

        disjoint = ask_disjoint(self, self.in_place(loop))
        steps: list[Index] = [*sides]
        for axis in self.axes:
            steps[axis.position] = disjoint.select(block[axis.position - len(sides)], axis.side)
            counts[axis.position] = cdiv(lengths[axis.position], steps[axis.position])

        def run_block(*indices: ir.Value) -> None:
            corner = [self.int(i) * step for i, step in zip(indices, steps)]
            for axis in self.axes:
                axis.extent = (lengths[axis.position] - corner[axis.position]).min(steps[axis.position])
            self.run(body, *corner)

        region = self.build([ir.Scalar(int64)] * len(counts), run_block)
        self.emit("tiles", [], *counts, regions=[region], tile=(1,) * len(tile), in_runs=True)

    def in_place(self, loop: ir.Op) -> list[tuple[ir.Value, ir.Value]]:
        """Each written array with another that is only touched at the same places, and so may be the same."""
        params, indices = self.program.body.params, loop.regions[0].params
        starts = [starts_of(self.graph, loop, indices[axis.position], axis.span) for axis in self.axes]
        return [
            (x, y)
            for x in (params[i] for i in self.program.written)
            for y in params
            if y is not x and y.type == x.type and all(None not in z[x] and z[x] == z[y] for z in starts)
        ]

    def length(self, loop: ir.Op, axis: _Merged, covered: Int) -> Int:
        """How much of what the tiles cover can reach an array."""
        sizes = []
        for store in (op for op in loop.regions[0].walk() if op.name == "store"):
            view, matrix, *corner = store.operands
            i, origin = int((matrix, 1) in axis.span), self.graph.origin(view)
            divisor = divisor_of(self.graph, corner[i], loop.regions[0].params[axis.position])
            if not origin or not divisor:
                return covered
            size = self.int(self.make("size", ir.Scalar(int64), origin.array, axis=origin.axes[i]))
            sizes.append(size.min(2**59) * divisor)
        return reduce(Int.max, sizes, self.int(0)).min(covered)

    def side(self, loop: ir.Op, position: int, lengths: dict[int, Int]) -> Side:
        """Along an axis of the tile that is not merged, a block is one tile."""
        side = loop.attrs["tile"][position - len(loop.operands)]
        if not (axis := next((axis for axis in self.axes if axis.position == position), None)):
            return Side(lengths[position], side, side)
        is_across = any(self.graph.made_by(x, "mad") and i == 1 for x, i in axis.span)
        return Side(lengths[position], COLUMN_UNIT if is_across else ROW_UNIT, side * axis.factor)

    def threads_at_work(self) -> Int:
        groups = (self.int(self.make("group_count", ir.Scalar(int64), axis=i)) for i in range(3))
        return reduce(Int.__mul__, groups).min(self.threads)

    # The body

    def copy_region(self, region: ir.Region) -> ir.Region:
        return self.build([*map(self.kind, region.params)], lambda *params: self.run(region, *params))

    def enlarged(self, op: ir.Op) -> list[ir.Value]:
        kinds, operands = [*map(self.kind, op.results)], [self[x] for x in op.operands]
        extents = {
            i: cdiv(axis.extent, axis.side // op.results[0].type.shape[i])
            for axis in self.axes
            for i in (0, 1)
            if axis.extent is not None and op.results and (op.results[0], i) in axis.span
        }
        if op.name == "fill" and extents:
            sizes = (extents.get(i, size) for i, size in enumerate(op.results[0].type.shape))
            return self.emit("fill_part", kinds, *operands, *sizes)
        attrs = op.attrs
        if op.name == "apply":
            attrs = attrs | {"shape": (*(max(x.type.shape[i] for x in operands) for i in (0, 1)),)}
        regions, writes = [*map(self.copy_region, op.regions)], op.writes and self[op.writes]
        results = self.emit(op.name, kinds, *operands, regions=regions, writes=writes, **attrs)
        for i, extent in extents.items() if op.name == "load" else ():
            results = self.emit("part", kinds, *results, extent, axis=i)
        return results


def merge_into_blocks(program: ir.Program, isa: InstructionSet, threads: int) -> ir.Program:
    return _MergeTiles(program, isa, threads).rewrite()
