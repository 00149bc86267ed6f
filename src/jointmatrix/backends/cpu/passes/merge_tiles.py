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
from jointmatrix.backends.cpu.passes.room import Room
from jointmatrix.backends.cpu.passes.spans import Axis, divisor_of, span_of, starts_of
from jointmatrix.dtypes import int64
from jointmatrix.ir.analysis import Graph, inputs, is_matrix, reach
from jointmatrix.ir.rewriting import Index, Int, Operand, Rewriter

MIN_SIDE = 16  # a shorter side was chosen for a thin product: it ends with the output, but does not grow
MAX_SIDE, MAX_THIN_SIDE = 1024, 4096
SPLIT_SIDE = 64  # no block is cut smaller than this, or than a tile, to occupy more threads
UNIT = 32  # a block is a whole number of register blocks


@dataclass
class _Merged:
    """An axis of the loop along which tiles are merged."""

    position: int
    side: int
    span: set[Axis]
    factor: int = 1  # the tiles that a block has room for
    extent: Int | None = None  # of the block at hand


def _cdiv(x: Int, y: Index) -> Int:
    return x if isinstance(y, int) and y == 1 else (x - 1) // y + 1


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
        for position, side in enumerate(loop.attrs["tile"], len(loop.operands) - len(loop.attrs["tile"])):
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
        counts = [_cdiv(self.int(self[x]).max(0).min(2**62), side) for x, side in zip(loop.operands, sides)]
        lengths = [self.length(loop, axis, counts[axis.position] * axis.side) for axis in self.axes]
        merged = [axis.position for axis in self.axes]
        others = reduce(Int.__mul__, (x for i, x in enumerate(counts) if i not in merged), self.int(1))

        disjoint = ask_disjoint(self, self.in_place(loop))
        steps: list[Index] = [*sides]
        for axis, length, block in zip(self.axes, lengths, self.split(lengths, others)):
            steps[axis.position] = disjoint.select(block, axis.side)
            counts[axis.position] = _cdiv(length, steps[axis.position])

        def run_block(*indices: ir.Value) -> None:
            corner = [self.int(i) * step for i, step in zip(indices, steps)]
            for axis, length in zip(self.axes, lengths):
                axis.extent = (length - corner[axis.position]).min(steps[axis.position])
            self.run(body, *corner)

        region = self.build([ir.Scalar(int64)] * len(counts), run_block)
        self.emit("tiles", [], *counts, regions=[region], tile=(1,) * len(tile))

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

    def split(self, lengths: list[Int], others: Int) -> list[Int]:
        """The sides of a block. The longest is cut into one more part until the threads are 90% busy."""
        groups = (self.int(self.make("group_count", ir.Scalar(int64), axis=i)) for i in range(3))
        threads = reduce(Int.__mul__, groups).min(self.threads)
        rooms = [axis.side * axis.factor for axis in self.axes]
        smallest = [max(UNIT, min(axis.side, SPLIT_SIDE)) for axis in self.axes]

        def sides(parts: Sequence[Int]) -> list[Int]:
            even = (_cdiv(_cdiv(length, count), UNIT).max(1) * UNIT for length, count in zip(lengths, parts))
            return [side.min(room) for side, room in zip(even, rooms)]

        def refine(*values: ir.Value) -> list[Int]:
            parts = [*map(self.int, values)]
            block = sides(parts)
            blocks = reduce(Int.__mul__, map(_cdiv, lengths, block), others)
            is_uneven = blocks * 10 < _cdiv(blocks, threads) * threads * 9
            cuttable = [(side > least).select(side, 0) for side, least in zip(block, smallest)]
            longest = reduce(Int.max, cuttable)
            goes_on = pending = is_uneven & (longest > 0)
            for i, side in enumerate(cuttable):
                is_cut = pending & side.equals(longest)
                parts[i], pending = parts[i] + is_cut.to(int64), pending ^ is_cut
            return [goes_on, *parts]

        fewest = [_cdiv(length, room).max(1) for length, room in zip(lengths, rooms)]
        types = [ir.Scalar(int64)] * len(fewest)
        parts = self.emit("while", types, threads > 1, *fewest, regions=[self.build(types, refine)])
        return sides([*map(self.int, parts)])

    # The body

    def copy_region(self, region: ir.Region) -> ir.Region:
        return self.build([*map(self.kind, region.params)], lambda *params: self.run(region, *params))

    def enlarged(self, op: ir.Op) -> list[ir.Value]:
        kinds, operands = [*map(self.kind, op.results)], [self[x] for x in op.operands]
        extents = {
            i: _cdiv(axis.extent, axis.side // op.results[0].type.shape[i])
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
