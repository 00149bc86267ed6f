"""Divides in 32 bits where both numbers are known to be small. On a GPU, 64 bits take a subroutine."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix import ir
from jointmatrix.dtypes import int64, uint32
from jointmatrix.ir.analysis import Graph
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.passes.facts import MAX_COORDINATE, Facts

_DIVISIONS = ("floordiv", "mod")


class _Divisions(Rewriter):
    def __init__(self, program: ir.Program, facts: Facts) -> None:
        super().__init__(program)
        self.graph, self.facts = Graph(program), facts
        self.small: set[ir.Value] = set()  # int64, from 0 to `MAX_COORDINATE`

    def _is_small(self, op: ir.Op) -> bool:
        if op.name == "size":
            origin = self.graph.origin(op.operands[0])
            return origin is not None and self.facts.layout(self.program, origin.array).in_reach
        if op.name == "const":
            return op.results[0].type.dtype is int64 and 0 <= op.attrs["value"] <= MAX_COORDINATE
        return op.name in (*_DIVISIONS, "min", "max") and self.small.issuperset(op.operands)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        is_counted = op.name == "for" and self.small.issuperset(op.operands[:3])
        if is_counted or (op.name == "tiles" and self.facts.few_tiles):
            params = op.regions[0].params
            self.small.update(params[: len(params) - len(op.results)])
        if not self._is_small(op):
            return self.copy(op)
        self.small.update(op.results)
        if op.name not in _DIVISIONS or self.graph.made_by(op.operands[1], "const"):  # LLVM multiplies then
            return self.copy(op)
        return [self.compute(op.name, *(self.int(self[x]).to(uint32) for x in op.operands)).to(int64)]


def narrow_divisions(program: ir.Program, facts: Facts) -> ir.Program:
    return _Divisions(program, facts).rewrite()
