"""Chooses `wgmma` for the products that it can do with the same bits."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.language import WARP_M, WARPGROUP, WARPGROUP_M
from jointmatrix.compiler.language import cdiv
from jointmatrix.dtypes import boolean
from jointmatrix.ir.analysis import Graph
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.isa.arithmetic import rule_of
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.partition import SubgroupGrid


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


def warpgroup_grid(program: ir.Program) -> SubgroupGrid | str:
    """Bands of 16 rows, one for each sub-group; or why the program cannot have them."""
    products = [op for op in program.body.walk() if op.name == "mad"]
    if not any(wgmma_row(program.target, op) for op in products):
        return "wgmma has no form for its products"
    groups = cdiv(max(op.results[0].type.shape[ROW] for op in products), WARPGROUP_M)
    return SubgroupGrid(WARPGROUP * groups, 1, (WARP_M, 8))


class _Products(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)

    def _in_shared(self, matrix: ir.Value, k_axis: int) -> ir.Op | None:
        """The load that gives the matrix, if `wgmma` can read its tile instead."""
        load = self.graph.made_by(matrix, "load")
        if not load or not self.graph.made_by(load.operands[0], "stage", "buffer"):
            return None
        is_k_major = load.operands[0].type.axes[k_axis] == 1
        return load if is_k_major or matrix.type.dtype.bits == 16 else None

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        row = op.name == "mad" and wgmma_row(self.program.target, op)
        if not row or not (b := self._in_shared(op.operands[1], ROW)):
            return self.copy(op)
        a, c, metadata = op.operands[0], op.operands[2], op.operands[3:]
        top: Operand = 0
        if load := self._in_shared(a, COL):
            a, top = load.operands[0], self.int(self[load.operands[1]]) & -WARPGROUP_M
        fill = self.graph.made_by(c, "fill")
        is_zero = fill is not None and repr(self.graph.constant(fill.operands[0])) in ("0", "0.0")
        operands = self[a], self[b.operands[0]], self[c], self.value(not is_zero, boolean), top
        depth = op.operands[0].type.shape[COL]
        return [self.make("wgmma", c.type, *operands, *(self[x] for x in metadata), row=row, depth=depth)]


def choose_wgmma(program: ir.Program) -> ir.Program:
    """Nothing waits for them yet."""
    return remove_dead_code(_Products(program).rewrite())
