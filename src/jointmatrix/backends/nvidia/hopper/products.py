"""Chooses `wgmma` for the products that it can do with the same bits.

Where a loop's `wgmma` reads registers that were set before the loop, ptxas 12.4 and 13.0 let a later product
of the turn overwrite them, without a word. So an A from outside the loop goes through shared memory, and any
other operand that an optimiser might move out of the loop is copied in each turn.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.language import WARP_M, WARPGROUP, WARPGROUP_M
from jointmatrix.dtypes import boolean, int64
from jointmatrix.ir.analysis import CONTROL, Graph, is_matrix, reach
from jointmatrix.ir.rewriting import Int, Operand, Rewriter
from jointmatrix.isa.arithmetic import rule_of
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target
from jointmatrix.language import cdiv
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.partition import SubgroupGrid
from jointmatrix.passes.stage import shared_tile


def wgmma_row(target: Target, op: ir.Op) -> Instruction | None:
    """The one that takes the place of a `mad`'s own row."""
    own, cols, depth = op.attrs["row"], op.results[0].type.shape[COL], op.operands[0].type.shape[COL]
    if own is None or own.saturate:
        return None
    shape, types = (WARPGROUP_M, cols, own.k), (own.a, own.b, own.c)
    row = fastest(target, shape, types, op=own.op, sparse=own.sparse, subgroups=WARPGROUP)
    if row is None or row.n != cols or depth % row._shape("a")[COL]:
        return None
    return row if own.c.is_integer or rule_of(row, target) == rule_of(own, target) else None


def needs_wgmma(program: ir.Program) -> ir.Op | None:
    """A `mad` whose bits no other instruction gives, as with 8-bit floats."""
    products = (op for op in program.body.walk() if op.name == "mad" and op.attrs["row"])
    return next((op for op in products if op.attrs["row"]._subgroups > 1), None)


def warpgroup_grid(program: ir.Program) -> SubgroupGrid | str:
    """Bands of 16 rows, one for each sub-group; or why the program cannot have them."""
    products = [op for op in program.body.walk() if op.name == "mad"]
    if not any(wgmma_row(program.target, op) for op in products):
        return "wgmma has no form for its products"
    groups = cdiv(max(op.results[0].type.shape[ROW] for op in products), WARPGROUP_M)
    return SubgroupGrid(WARPGROUP * groups, 1, (WARP_M, 8))


def _loops(graph: Graph, op: ir.Op) -> list[ir.Op]:
    """Those around the operation, the nearest first."""
    return [x for x in graph.around(op) if x.name in ("for", "while")]


def _is_within(graph: Graph, value: ir.Value, loop: ir.Op) -> bool:
    regions = (loop.regions[0], *(region for op in loop.regions[0].walk() for region in op.regions))
    return any(value in region.params or any(value in op.results for op in region.ops) for region in regions)


def _varying(graph: Graph, loop: ir.Op) -> set[ir.Value]:
    """The matrices whose every element is sure to come from a load or a product of this turn."""
    fresh = {x for op in loop.regions[0].walk() if op.name in ("load", "mad") for x in op.results}
    found = set(fresh)

    def varies(op: ir.Op, place: int) -> bool:
        if op.name in CONTROL:
            return all(region.yields[place - len(op.results)] in found for region in op.regions)
        if op.name == "reduce":
            return bool(fresh & reach(op.operands, graph.sources))
        if op.name == "apply":  # coordinates may choose a constant for some elements
            *elements, row, col = (graph.users[x] for x in op.regions[0].params)
            return not (row or col) and any(users and x in found for x, users in zip(op.operands, elements))
        return bool(found.intersection(op.operands))

    def follow(region: ir.Region) -> None:
        for op in region.ops:
            for inner in op.regions:
                follow(inner)
            found.update(x for place, x in enumerate(op.results) if is_matrix(x) and varies(op, place))

    follow(loop.regions[0])
    return found


class _Products(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = graph = Graph(program)
        self.chosen = {op: row for op in graph.ops if (row := self._row(op))}
        self.parked: dict[ir.Op, dict[ir.Value, None]] = defaultdict(
            dict
        )  # each A, by the loop that it precedes
        self.buffers: dict[tuple[ir.Op, ir.Value], ir.Value] = {}
        for op in (op for op in self.chosen if not self._in_shared(op.operands[0], COL)):
            if loop := self._loop_after_a(op):
                self.parked[loop][op.operands[0]] = None

    def _row(self, op: ir.Op) -> Instruction | None:
        is_possible = op.name == "mad" and self._in_shared(op.operands[1], ROW)
        return wgmma_row(self.program.target, op) if is_possible else None

    def _in_shared(self, matrix: ir.Value, k_axis: int) -> ir.Op | None:
        """The load that gives the matrix, if `wgmma` can read its tile instead."""
        load = self.graph.made_by(matrix, "load")
        if not load or not self.graph.made_by(load.operands[0], "stage", "buffer"):
            return None
        if k_axis == COL and matrix.type.shape[ROW] == 1:  # every band has that row
            return None
        is_k_major = load.operands[0].type.axes[k_axis] == 1
        return load if is_k_major or matrix.type.dtype.bits == 16 else None

    def _loop_after_a(self, op: ir.Op) -> ir.Op | None:
        """The outermost loop around a product that its A is made before."""
        loops = _loops(self.graph, op)[::-1] if op.operands[0].type.shape[ROW] > 1 else []
        return next((loop for loop in loops if not _is_within(self.graph, op.operands[0], loop)), None)

    def _band(self) -> Int:
        return self.int(self.make("subgroup_id", ir.Scalar(int64))) * WARP_M

    def _park(self, a: ir.Value) -> ir.Value:
        whole = replace(a.type, shape=(WARP_M * self.program.options.subgroups, a.type.shape[COL]))
        buffer = self.make("buffer", shared_tile(whole, COL), padded=False)
        self.effect("store", buffer, self[a], self._band(), 0, writes=buffer)
        return buffer

    def _a(self, op: ir.Op) -> tuple[ir.Value, Operand]:
        """In registers, or else a shared tile and the warpgroup's first row in it."""
        a = op.operands[0]
        if load := self._in_shared(a, COL):
            return self[load.operands[0]], self.int(self[load.operands[1]]) & -WARPGROUP_M
        if loop := self._loop_after_a(op):
            return self.buffers[loop, a], self._band() & -WARPGROUP_M
        return self[a], 0

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        self.buffers.update({(op, a): self._park(a) for a in self.parked.get(op, ())})
        if op not in self.chosen:
            return self.copy(op)
        (a, top), (_, b, c, *metadata) = self._a(op), op.operands
        fill = self.graph.made_by(c, "fill")
        is_zero = fill is not None and repr(self.graph.constant(fill.operands[0])) in ("0", "0.0")
        tile, accumulates = self[self.graph.maker[b].operands[0]], self.value(not is_zero, boolean)
        operands = a, tile, self[c], accumulates, top, *(self[x] for x in metadata)
        attrs = {"row": self.chosen[op], "depth": op.operands[0].type.shape[COL]}
        in_registers, loops = op.operands[: is_matrix(a)] + metadata, _loops(self.graph, op)
        if in_registers and loops and not _varying(self.graph, loops[0]).issuperset(in_registers):
            attrs["copies"] = True
        return [self.make("wgmma", c.type, *operands, **attrs)]


def choose_wgmma(program: ir.Program) -> ir.Program:
    """Nothing waits for them yet."""
    return remove_dead_code(_Products(program).rewrite())
