"""Simplifies a work-group kernel, so that each operand of `mad` is a plain `load` wherever it can be."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.dtypes import boolean, tf32
from jointmatrix.frontend.matrices import flipped
from jointmatrix.ir.analysis import Graph, is_matrix, nested
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.divisibility import ALL_ZEROS, trailing_zeros
from jointmatrix.passes.facts import Facts

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}


class _Branches(Rewriter):
    """Takes the one arm of each branch that divisibility decides, such as a packed tile's shift."""

    def __init__(self, program: ir.Program, facts: Facts) -> None:
        super().__init__(program)
        zeros = trailing_zeros(program, facts.assumed_zeros(Graph(program)))
        self.known = {x: 0 for x, count in zeros.items() if count == ALL_ZEROS}

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        known = [self.known.get(x) for x in op.operands]
        if op.name == "if" and known[0] is not None:
            region = op.regions[not known[0]]
            results = self.run(region)
            self.known.update(
                (x, self.known[y]) for x, y in zip(op.results, region.yields) if y in self.known
            )
            return results
        if (number := self._number(op, known)) is not None:
            self.known[op.results[0]] = number
        return self.copy(op)

    def _number(self, op: ir.Op, known: list[int | None]) -> int | None:
        if op.name == "const" and not op.results[0].type.dtype.is_float:
            return int(op.attrs["value"])
        if op.name in _COMPARISONS and known[0] is not None and known[1] is not None:
            return int(_COMPARISONS[op.name](known[0], known[1]))
        if op.name == "select" and known[0] is not None:
            return known[1] if known[0] else known[2]
        if op.name == "cast" and op.operands[0].type.dtype is op.results[0].type.dtype is boolean:
            return known[0]
        return None


class _Transposes(Rewriter):
    """A load that is transposed, relabelled, cut or taken as tf32 is loaded so; but rows of 16 bytes are
    not cut. A loop that transposes its accumulator there and back, as a sparse B makes it, carries the
    transpose."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)
        self.folded: dict[ir.Op, ir.Value] = {}
        self.unflipped: dict[ir.Value, ir.Value] = {}
        self.fills: dict[ir.Value, ir.Value] = {}  # the scalar in each

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op in self.folded:
            return [self.folded.pop(op)]
        if op.name == "load":
            return [self._load(op.results[0], *(self[x] for x in op.operands))]
        if op.name == "flip":
            return [self._flip(self[op.operands[0]])]
        if op.name == "fill":
            [matrix] = self.copy(op)
            self.fills[matrix] = self[op.operands[0]]
            return [matrix]
        return self._loop(op) if op.name == "for" else self.copy(op)

    def _load(self, old: ir.Value, array: ir.Value, row: ir.Value, col: ir.Value) -> ir.Value:
        """Users that want the same tile, such as two products of one packed operand, share a load."""
        views, loads = (array, self.transpose(array)), dict[tuple[object, ...], ir.Value]()

        def load(old: ir.Value, is_flipped: bool, row: ir.Value, col: ir.Value) -> ir.Value:
            for user in self.graph.users[old]:
                if user.name == "flip":
                    self.folded[user] = load(user.results[0], not is_flipped, col, row)
                elif user.name == "relabel" or _is_view_as_tf32(user):
                    self.folded[user] = load(user.results[0], is_flipped, row, col)
                elif user.name == "columns" and self._is_cut(old):
                    start = (self.int(col) + user.attrs["start"]).value
                    self.folded[user] = load(user.results[0], is_flipped, row, start)
            if (key := (old.type, is_flipped, row, col)) not in loads:
                loads[key] = self.make("load", old.type, views[is_flipped], row, col)
            return loads[key]

        return load(old, False, row, col)

    def _is_cut(self, matrix: ir.Value) -> bool:
        """A row that a loop loads beside its products is staged, and so had better be one copy."""
        graph, (rows, cols) = self.graph, matrix.type.shape
        loops = [op for op in graph.around(graph.maker[matrix])[:1] if op.name == "for"]
        is_step_vector = rows == 1 and any(op.name == "mad" for loop in loops for op in nested(loop))
        return cols * matrix.type.dtype.itemsize > CHUNK_BYTES and not is_step_vector

    def _flip(self, matrix: ir.Value) -> ir.Value:
        if matrix in self.unflipped:
            return self.unflipped[matrix]
        if matrix in self.fills:
            return self.make("fill", flipped(matrix.type), self.fills[matrix])
        result = self.make("flip", flipped(matrix.type), matrix)
        self.unflipped[result] = matrix
        return result

    def _loop(self, op: ir.Op) -> list[ir.Value]:
        region, graph = op.regions[0], self.graph
        flips = [
            is_matrix(x) and graph.made_by(y, "flip") and all(user.name == "flip" for user in graph.users[x])
            for x, y in zip(region.params[1:], region.yields)
        ]

        def turn(values: Sequence[ir.Value]) -> list[ir.Value]:
            return [self._flip(x) if flip else x for x, flip in zip(values, flips)]

        def body(i: ir.Value, *carried: ir.Value) -> list[ir.Value]:
            return turn(self.run(region, i, *turn(carried)))

        operands = [self[x] for x in op.operands]
        return turn(self.loop(operands[:3], turn(operands[3:]), body, **op.attrs))


def _is_view_as_tf32(op: ir.Op) -> bool:
    if op.name != "apply" or len(op.operands) != 1 or [x.name for x in op.regions[0].ops] != ["cast"]:
        return False
    (cast,), body, source = op.regions[0].ops, op.regions[0], op.operands[0].type
    is_plain = cast.operands == body.params[:1] and cast.results == body.yields
    return is_plain and source.dtype.numpy == tf32.numpy and op.results[0].type == replace(source, dtype=tf32)


def fold(program: ir.Program, facts: Facts) -> ir.Program:
    return remove_dead_code(_Transposes(remove_dead_code(_Branches(program, facts).rewrite())).rewrite())
