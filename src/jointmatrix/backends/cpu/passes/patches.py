"""A load from `patches` becomes a `gather_part`, of only what the `part`s after it keep."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix import ir
from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.dtypes import int64
from jointmatrix.frontend.matrices import flipped
from jointmatrix.ir.analysis import Graph
from jointmatrix.ir.rewriting import Int, Operand, Rewriter
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, ROW
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.divisibility import trailing_zeros, zeros_of
from jointmatrix.passes.patches import Im2col, has_patches, patches_of


class _Gathers(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph, self.zeros = Graph(program), trailing_zeros(program, {})
        self.chains: dict[ir.Op, list[ir.Op]] = {}  # each load and its parts, by the last of them
        for op in self.graph.ops:
            if op.name == "load" and patches_of(self.graph, op.operands[0]):
                chain = [op]
                while [x.name for x in self.graph.users[chain[-1].results[0]]] == ["part"]:
                    chain += self.graph.users[chain[-1].results[0]]
                self.chains[chain[-1]] = chain
        self.absorbed = {op for chain in self.chains.values() for op in chain}

    def visit(self, op: ir.Op) -> Sequence[Operand] | None:
        if op not in self.chains:
            return None if op in self.absorbed else self.copy(op)
        load, *parts = self.chains[op]
        im2col = Im2col(self, self.graph, load.operands[0])
        kind = flipped(op.results[0].type) if im2col.transposed else op.results[0].type
        row, col = im2col.corner([self[x] for x in load.operands[1:]])
        extent: list[Int] = [*map(self.int, kind.shape)]
        zeros = [zeros_of(kind.shape[COL]), self.zeros.get(load.operands[1 if im2col.transposed else 2], 0)]
        for part in parts:
            axis, count = part.attrs["axis"] ^ im2col.transposed, part.operands[1]
            extent[axis] = extent[axis].min(self.int(self[count]))
            zeros += [] if axis == ROW else [self.zeros.get(count, 0)]
        run_bytes = min(im2col.facts.run_bytes, CACHE_LINE, kind.dtype.itemsize << min(zeros))
        run = run_bytes // kind.dtype.itemsize if run_bytes >= CHUNK_BYTES else 1
        inside = (im2col.size[COL] - col).to(int64)
        regions = im2col.regions(row, col)
        tile = self.make("gather_part", kind, im2col.image, *extent, inside, regions=regions, run=run)
        return [self.make("flip", op.results[0].type, tile) if im2col.transposed else tile]


def gather_patches(program: ir.Program) -> ir.Program:
    if not has_patches(program):
        return program
    return remove_dead_code(_Gathers(program).rewrite())
