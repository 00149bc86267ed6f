"""Refuses to emulate a product whose bits nobody has published."""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.errors import CompileError
from jointmatrix.isa.arithmetic import Unmodelled, rule_of
from jointmatrix.isa.table import instructions
from jointmatrix.isa.targets import CPU, TARGETS, Target


def _has_model(target: Target, sparse: bool) -> bool:
    """Of every type: one that the chip lacks may be widened to another."""
    rows = (row for row in instructions(target) if sparse or not row.sparse)
    return target is not CPU and not any(isinstance(rule_of(row, target), Unmodelled) for row in rows)


def refuse(program: ir.Program) -> None:
    for op in program.body.walk():
        row = op.attrs["row"] if op.name == "mad" else None
        if row and isinstance(rule_of(row, program.target), Unmodelled):
            others = [name for name, x in TARGETS.items() if _has_model(x, row.sparse)]
            raise CompileError(
                f"{'sparse ' * row.sparse}{row.a} × {row.b} cannot be emulated for {program.target.name}: no "
                f"model of how {row.name} rounds is published. The chips that have one are "
                f"{', '.join(others)}; or pass check=True, which finds faults with plain arithmetic",
                op.location.of_user(),
            )
