"""Computes `(b.T @ a.T).T` where that suits `wgmma`, which takes only A from registers, and 64 rows at once.

A weight that is widened in the loop then need not go back through shared memory. The bits stay the same,
since the chip's sum of products does not depend on which factor comes first.
"""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP_M
from jointmatrix.frontend.matrices import flipped
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.isa.table import fastest
from jointmatrix.passes.fold import fold
from jointmatrix.passes.partition import Partition
from jointmatrix.passes.stage import Accesses


def _exchanged(program: ir.Program, op: ir.Op) -> Instruction | None:
    """The `mad`'s row with the types of A and B exchanged."""
    row: Instruction | None = op.attrs["row"]
    if row is None or row.sparse or row.saturate:
        return None
    shape, types = (row.m, row.n, row.k), (row.b, row.a, row.c)
    return row if row.a is row.b else fastest(program.target, shape, types, max_k=row.k)


def _gains(accesses: Accesses, op: ir.Op) -> bool:
    def is_readable(matrix: ir.Value, k_axis: int) -> bool:
        """By `wgmma`, as it comes from memory."""
        load = accesses.graph.made_by(matrix, "load")
        return load is not None and (matrix.type.dtype.bits == 16 or accesses.axis(load) == k_axis)

    rows, cols = op.results[0].type.shape
    is_thin = rows % WARPGROUP_M != 0
    b = op.operands[1]
    # Gathering bytes into a register A costs more than writing them back K-major.
    is_gathered = b.type.dtype.bits < 16 and accesses.graph.made_by(b, "load") is not None
    return (
        _exchanged(accesses.program, op) is not None
        and cols % WARPGROUP_M == 0
        and is_readable(op.operands[0], COL)
        and (is_thin or not (is_gathered or is_readable(b, ROW)))
    )


class _Transposes(Rewriter):
    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name != "mad":
            return self.copy(op)
        a, b, c = (self.make("flip", flipped(x.type), self[x]) for x in op.operands)
        product = self.make("mad", c.type, b, a, c, **op.attrs | {"row": _exchanged(self.program, op)})
        return [self.make("flip", op.results[0].type, product)]


def transposed(accesses: Accesses) -> ir.Program | None:
    """The program with all its products transposed, if each gains and nothing needs their rows whole."""
    partition = Partition(accesses.graph)
    if (
        partition.needs_bands
        or not partition.products
        or not all(_gains(accesses, op) for op in partition.products)
    ):
        return None
    return fold(_Transposes(accesses.program).rewrite(), accesses.facts)
