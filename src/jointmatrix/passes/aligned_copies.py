"""Takes the branches out of a pipelined sub-group kernel's copies, where the launch's facts allow it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.passes.facts import Facts
from jointmatrix.passes.stage import Accesses


class _AlignedCopies(Rewriter):
    def __init__(self, program: ir.Program, facts: Facts) -> None:
        super().__init__(program)
        self.accesses = Accesses(program, facts)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name != "copy" or (axis := self._axis_of_chunks(op)) is None:
            return self.copy(op)
        tile, array, *corner = (self[x] for x in op.operands)
        array = self.make("aligned", array.type, array, axis=axis)
        return self.copy(op, [tile, array, *corner], unit=CHUNK_BYTES)

    def _axis_of_chunks(self, copy: ir.Op) -> int | None:
        """The axis along which both arrays come in whole chunks of 16 bytes, if there is one."""
        tile, read = copy.operands[0].type, replace(copy, operands=copy.operands[1:])
        if not isinstance(read.operands[0].type, ir.Global) or self.accesses.unit(read) != CHUNK_BYTES:
            return None
        axis = self.accesses.axis(read)
        is_along_rows = axis is not None and tile.axes[axis] == len(tile.storage) - 1
        return axis if is_along_rows and tile.storage[-1] * tile.dtype.itemsize % CHUNK_BYTES == 0 else None


def align_copies(program: ir.Program, facts: Facts) -> ir.Program:
    return _AlignedCopies(program, facts).rewrite()
