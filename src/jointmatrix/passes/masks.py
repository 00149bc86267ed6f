"""Keeps a mask's cost to the tiles that it cuts.

A mask is a `select` inside `apply` that chooses, by an element's coordinates alone, between something of that
element and something else. The coordinates' ranges often decide it for a whole tile, which then takes a
branch without it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.dtypes import boolean, int64
from jointmatrix.ir.analysis import Graph, reach
from jointmatrix.ir.rewriting import Int, Operand, Rewriter
from jointmatrix.passes.dead_code import remove_dead_code

_UNIFORM = ir.ARITHMETIC | {"size", "exists"}
_MONOTONIC = ("add", "sub", "neg", "mul", "min", "max", "cast")
_COMPARISONS = ("lt", "le")
_LARGEST = 2**30
_LEAST_ELEMENTS = 4096  # a smaller mask costs less than finding out


class _Bounds(NamedTuple):
    low: Int
    high: Int


class _Masks(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)
        self.decided: dict[ir.Value, bool] = {}  # the conditions of masks, in the branch that is being made

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name == "select" and op.operands[0] in self.decided:
            return [self[op.operands[2 - self.decided[op.operands[0]]]]]
        if op.name != "apply" or op.attrs["shape"][0] * op.attrs["shape"][1] < _LEAST_ELEMENTS:
            return self.copy(op)
        guard = next(iter(self.graph.around(op)), None)
        if guard and guard.name == "if" and reach(guard.operands, self.graph.sources) & {*self.graph.loop_of}:
            return self.copy(op)  # the kernel has chosen its tiles itself
        tile = _Tile(self, op)
        if not (masks := tile.masks()):
            return self.copy(op)

        def without_masks() -> list[ir.Value]:
            self.decided = masks
            results, self.decided = self.copy(op), {}
            return results

        is_clear = self.int(True, boolean)
        for condition, wanted in masks.items():
            is_clear &= tile.is_always(condition, wanted)
        return self.branch(is_clear & tile.is_small, without_masks, lambda: self.copy(op))


class _Tile:
    """Bounds over all the elements of one `apply`. They are emitted ahead of it."""

    def __init__(self, code: _Masks, op: ir.Op) -> None:
        self.code, self.graph, self.body, self.shape = code, code.graph, op.regions[0], op.attrs["shape"]
        self.placed, self.varying = {*self.body.params[-2:]}, {*self.body.params[:-2]}
        for inner in self.body.ops:
            if inner.name not in _UNIFORM or self.varying.intersection(inner.operands):
                self.varying.update(inner.results)
            elif self.placed.intersection(inner.operands):
                self.placed.update(inner.results)
        self.known: dict[ir.Value, _Bounds] = {}

    def masks(self) -> dict[ir.Value, bool]:
        """Their conditions, and the value with which each leaves an element alone."""
        masks = {}
        for op in self.body.ops:
            if op.name == "select" and op.operands[0] in self.placed and self._is_test(op.operands[0]):
                yes, no = (x in self.varying for x in op.operands[1:])
                if yes != no:
                    masks[op.operands[0]] = yes
        if masks:
            needed = reach(masks, self.graph.sources) - self.placed - self.varying
            self.code.run_ops([op for op in self.body.ops if needed.intersection(op.results)])
            self.is_small = self.code.int(True, boolean)  # all the bounds are, and so nothing has wrapped
        return masks

    def _is_test(self, value: ir.Value) -> bool:
        if value not in self.placed:
            return True
        op = self.graph.maker[value]
        if op.name in _COMPARISONS:
            return all(map(self._is_bounded, op.operands))
        is_logic = op.name in ("select", "and", "or", "cast") or self._is_negation(op)
        return is_logic and all(x.type.dtype is boolean and self._is_test(x) for x in op.operands)

    def _is_negation(self, op: ir.Op) -> bool:
        return op.name == "xor" and self.graph.constant(op.operands[1]) is True

    def _is_bounded(self, value: ir.Value) -> bool:
        op = self.graph.maker.get(value)
        if value.type.dtype is not int64 or value not in self.placed or op is None:
            return value.type.dtype is int64
        return op.name in _MONOTONIC and all(map(self._is_bounded, op.operands))

    def is_always(self, value: ir.Value, wanted: bool) -> Int:
        """Whether a condition is sure to be `wanted` in every element."""
        if value not in self.placed:
            return self.code.int(self.code[value]) ^ (not wanted)
        op = self.graph.maker[value]
        if op.name in _COMPARISONS:
            x, y = map(self._bounds, op.operands)
            return self.code.compute(op.name, *((x.high, y.low) if wanted else (x.low, y.high))) ^ (
                not wanted
            )
        if self._is_negation(op):
            return self.is_always(op.operands[0], not wanted)
        parts = [self.is_always(x, wanted) for x in op.operands[op.name == "select" :]]
        if op.name == "select":
            first = [self.is_always(op.operands[0], x) for x in (True, False)]
            return (first[0] & parts[0]) | (first[1] & parts[1])
        return parts[0] & parts[-1] if (op.name == "and") == wanted else parts[0] | parts[-1]

    def _bounds(self, value: ir.Value) -> _Bounds:
        if value not in self.known:
            low, high = self.known[value] = self._find_bounds(value)
            self.is_small &= (low > -_LARGEST) & (high < _LARGEST)
        return self.known[value]

    def _find_bounds(self, value: ir.Value) -> _Bounds:
        code = self.code
        if value not in self.placed:
            return _Bounds(code.int(code[value]), code.int(code[value]))
        if value in self.body.params:
            return _Bounds(code.int(0), code.int(self.shape[self.body.params[-2:].index(value)] - 1))
        op = self.graph.maker[value]
        x, *others = map(self._bounds, op.operands)
        if not others:
            return x if op.name == "cast" else _Bounds(0 - x.high, 0 - x.low)
        first, *rest = (code.compute(op.name, a, b) for a in x for b in others[0])
        return _Bounds(
            first.min(rest[0]).min(rest[1].min(rest[2])), first.max(rest[0]).max(rest[1].max(rest[2]))
        )


def skip_masks(program: ir.Program) -> ir.Program:
    return remove_dead_code(_Masks(program).rewrite())
