"""Moves a last tile back into its arrays, since TMA takes twice as long for a row outside one.

It then computes some elements of the tile before it again, and stores the same bits. So this needs a body
that treats each row, or column, on its own, and one store for each tile, to an array that nothing reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from jointmatrix import ir
from jointmatrix.dtypes import int64, uint32
from jointmatrix.ir.analysis import deciders
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.passes.spans import divisor_of, span_of
from jointmatrix.passes.stage import Accesses

# The elements that a corner stays a multiple of, where memory runs along it: TMA is fastest on whole lines.
_OPERAND_UNIT, _OTHER_UNIT = 64, 16


class _Edges(Rewriter):
    def __init__(self, accesses: Accesses, loop: ir.Op, store: ir.Op) -> None:
        super().__init__(accesses.program)
        self.accesses, self.graph, self.tiles, self.store = accesses, accesses.graph, loop, store
        self.moves: dict[int, tuple[int, int, int]] = {}  # by the corner's position: axis, side and unit
        corner = loop.regions[0].params
        for position, side in enumerate(loop.attrs["tile"], len(corner) - len(loop.attrs["tile"])):
            axes = [axis for axis in (ROW, COL) if store.operands[2 + axis] is corner[position]]
            if axes and (span := span_of(self.graph, loop, position, side)):
                self.moves[position] = axes[0], side, gcd(side, self._unit(span, corner[position]))

    def _unit(self, span: set[tuple[ir.Value, int]], index: ir.Value) -> int:
        """A corner that is divided, as for a packed array, must leave no remainder."""
        accesses, users = self.accesses, self.graph.users[index]
        units = [1, *(divisor_of(self.graph, x, index) or 1 for op in users for x in op.results)]
        for op in (op for op in self.graph.ops if op.name in ("load", "store")):
            matrix = (op.results or op.operands[1:])[0]
            if (matrix, accesses.axis(op)) in span:
                units.append(_OPERAND_UNIT if matrix in accesses.feeding else _OTHER_UNIT)
        return max(units)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op is self.store:
            return self.copy(op, repeats=True)
        if op is not self.tiles:
            return self.copy(op)
        origin = self.graph.origin(self.store.operands[0])
        assert origin is not None

        def body(*corner: ir.Value) -> None:
            moved: list[Operand] = [*corner]
            for position, (axis, side, unit) in self.moves.items():
                size = self.int(self.make("size", ir.Scalar(int64), origin.array, axis=origin.axes[axis]))
                last = ((size.to(uint32) + (unit - 1)) // unit * unit).max(side) - side
                moved[position] = self.int(corner[position]).to(uint32).min(last).to(int64)
            self.run(op.regions[0], *moved)

        region = self.build([x.type for x in op.regions[0].params], body)
        return self.emit("tiles", [], *(self[x] for x in deciders(op)), regions=[region], **op.attrs)


def move_back(accesses: Accesses) -> ir.Program:
    graph, facts = accesses.graph, accesses.facts
    loops, writes = [op for op in graph.ops if op.name == "tiles"], [op for op in graph.ops if op.writes]
    if len(loops) != 1 or loops[0].results or [op.name for op in writes] != ["store"] or not facts.few_tiles:
        return accesses.program
    origin, reads = graph.origin(writes[0].operands[0]), (x for x in graph.ops if x.name in ("load", "get"))
    is_sound = (
        origin is not None
        and facts.layout(accesses.program, origin.array).in_reach
        and not any(map(accesses.is_written, reads))
        and not any(op.name in ("for", "while") for op in graph.around(writes[0]))
        and not any(op.name == "group_id" for op in graph.ops)
    )
    edges = _Edges(accesses, loops[0], writes[0]) if is_sound else None
    return edges.rewrite() if edges and edges.moves else accesses.program
