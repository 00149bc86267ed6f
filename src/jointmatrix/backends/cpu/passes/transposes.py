"""Computes the transpose of a product with few columns, which would leave most of each vector empty."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix import ir
from jointmatrix.backends.cpu.packing import THIN_ROWS
from jointmatrix.frontend.matrices import flipped
from jointmatrix.ir.analysis import PURE, Graph, nested
from jointmatrix.ir.rewriting import Operand, Rewriter


def _is_loaded(graph: Graph, x: ir.Value) -> bool:
    """Whether a matrix is a load, or a function of one's elements, and so can be loaded transposed."""
    op = graph.made_by(x, "load", "apply")
    if op and op.name == "apply":
        takes_coordinates = any(graph.users[at] for at in op.regions[0].params[-2:])
        is_plain = len(op.operands) == len(op.results) == 1 and all(y.name in PURE for y in nested(op))
        return is_plain and not takes_coordinates and _is_loaded(graph, op.operands[0])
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
        self.flips: dict[tuple[ir.Value, ir.Region], ir.Value] = {}

    def flip(self, matrix: ir.Value) -> ir.Value:
        return self.make("flip", flipped(matrix.type), matrix)

    def loaded_flipped(self, x: ir.Value) -> ir.Value:
        if op := self.graph.made_by(x, "apply"):
            kind, source = flipped(x.type), self.loaded_flipped(op.operands[0])
            regions = [self.copy_region(op.regions[0])]
            return self.emit("apply", [kind], source, regions=regions, shape=kind.shape)[0]
        if (self[x], self.region) not in self.flips:  # several products share one load
            self.flips[self[x], self.region] = self.flip(self[x])
        return self.flips[self[x], self.region]

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if not (is_narrow(op) and _is_loaded(self.graph, op.operands[0])):
            return self.copy(op)
        a, b, c = self.loaded_flipped(op.operands[0]), *(self.flip(self[x]) for x in op.operands[1:])
        return [self.flip(self.make("mad", c.type, b, a, c, **op.attrs))]


def transpose_narrow(program: ir.Program) -> ir.Program:
    """`fold` then moves the transposes into the loads, and out of the loops."""
    return _Transposes(program).rewrite()
