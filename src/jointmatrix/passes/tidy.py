"""Computes what is constant of the passes' index arithmetic, and each other scalar or view only once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import wrap
from jointmatrix.ir.analysis import VIEWS
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.passes.dead_code import remove_dead_code

_REPEATABLE = ir.ARITHMETIC | {*VIEWS, "size", "exists", "group_id", "group_count", "subgroup_id"}
_FOLDS: dict[str, Callable[..., int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_, "or": operator.or_,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne, "min": min, "max": max,
}  # fmt: skip
_NEUTRAL = {"add": 0, "or": 0, "mul": 1}


class _Tidy(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.seen: dict[tuple[Any, ...], ir.Value] = {}
        self.integers: dict[ir.Value, int] = {}

    def run(self, region: ir.Region, *arguments: Operand) -> list[ir.Value]:
        outer, self.seen = self.seen, dict(self.seen)
        results, self.seen = super().run(region, *arguments), outer
        return results

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name not in _REPEATABLE:
            return self.copy(op)
        operands, kind = [self[x] for x in op.operands], op.results[0].type
        known = [self.integers.get(x) for x in operands]
        if op.name == "select" and known[0] is not None:
            return [operands[1 if known[0] else 2]]
        if op.name in _NEUTRAL and kind.dtype.is_integer and _NEUTRAL[op.name] in known:
            return [operands[1 - known.index(_NEUTRAL[op.name])]]
        name, attrs = op.name, op.attrs
        if None not in known and (name in _FOLDS or (name == "cast" and kind.dtype.is_integer)):
            number = _FOLDS.get(name, int)(*known)
            name, operands = "const", []
            attrs = {"value": wrap(number, kind.dtype) if kind.dtype.is_integer else bool(number)}
        key = name, kind.dtype, *operands, repr(attrs)
        if key not in self.seen:
            self.seen[key] = self.make(name, kind, *operands, **attrs)
            if name == "const" and not kind.dtype.is_float:
                self.integers[self.seen[key]] = attrs["value"]
        return [self.seen[key]]


def tidy(program: ir.Program) -> ir.Program:
    return remove_dead_code(_Tidy(program).rewrite())
