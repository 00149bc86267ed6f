"""Computes the transpose of a product with few columns, which would leave most of each vector empty."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix import ir
from jointmatrix.backends.cpu.elementwise import window_steps
from jointmatrix.backends.cpu.packing import THIN_ROWS
from jointmatrix.frontend.matrices import flipped
from jointmatrix.ir.analysis import Graph
from jointmatrix.ir.rewriting import Operand, Rewriter


def _is_loaded(graph: Graph, x: ir.Value) -> bool:
    """Whether a matrix is read from its array as it is used, and so can be transposed for nothing."""
    op = graph.made_by(x, "load", "apply")
    if op and op.name == "apply":
        return window_steps(op) is not None and _is_loaded(graph, op.operands[0])
    return op is not None


def is_narrow(op: ir.Op) -> bool:
    if op.name != "mad" or len(op.operands) > 3:
        return False
    (rows, cols), row = op.results[0].type.shape, op.attrs["row"]
    return bool(cols <= THIN_ROWS < rows and (not row or row.a is row.b))


class _Transposes(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)

    def flip(self, matrix: ir.Value) -> ir.Value:
        return self.make("flip", flipped(matrix.type), matrix)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if not (is_narrow(op) and _is_loaded(self.graph, op.operands[0])):
            return self.copy(op)
        a, b, c = (self.flip(self[x]) for x in op.operands)
        return [self.flip(self.make("mad", c.type, b, a, c, **op.attrs))]


def transpose_narrow(program: ir.Program) -> ir.Program:
    """`fold` then moves the transposes into the loads, and out of the loops."""
    return _Transposes(program).rewrite()
