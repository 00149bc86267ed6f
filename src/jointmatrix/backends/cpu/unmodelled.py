"""Refuses to emulate a product whose bits nobody has published."""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.errors import CompileError
from jointmatrix.isa.arithmetic import Unmodelled, rule_of
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import CPU, TARGETS, Target


def _has_model(target: Target, like: Instruction) -> bool:
    """Without an instruction, a product is a chain of FMAs, whose bits are known."""
    row = fastest(target, (like.m, like.n, like.k), (like.a, like.b, like.c), sparse=like.sparse)
    return row is None or not isinstance(rule_of(row, target), Unmodelled)


def refuse(program: ir.Program) -> None:
    for op in program.body.walk():
        row = op.attrs["row"] if op.name == "mad" else None
        if row and isinstance(rule_of(row, program.target), Unmodelled):
            others = [name for name, x in TARGETS.items() if x is not CPU and _has_model(x, row)]
            raise CompileError(
                f"{'sparse ' * row.sparse}{row.a} × {row.b} cannot be emulated for {program.target.name}: no "
                f"model of how {row.name} rounds is published. The chips that have one are "
                f"{', '.join(others)}; or pass check=True, which finds faults with plain arithmetic",
                op.location.of_user(),
            )
