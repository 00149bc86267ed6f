"""Lets gathered rows be staged as any other tile. Between these two passes, such a load is a plain one:

gathered(array) number(i)           a view whose row i is the array's row `number(i)`

What then fills a shared tile from it becomes:

copy_rows(shared, array, col) number(i) [unit]      as `copy`, where runs of `unit` bytes lie along the rows
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.dtypes import int64
from jointmatrix.frontend.matrices import flipped
from jointmatrix.ir.analysis import PURE, Graph, nested
from jointmatrix.ir.rewriting import Index, Operand, Rewriter
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.facts import Facts
from jointmatrix.passes.fold import fold
from jointmatrix.passes.stage import Accesses

_INDEX = ir.Scalar(int64)


class _Views(Rewriter):
    def __init__(self, accesses: Accesses) -> None:
        super().__init__(accesses.program)
        self.accesses, self.graph = accesses, accesses.graph
        self.known: dict[tuple[ir.Value, Index, Index], ir.Value] = {}

    def _has_formula(self, matrix: ir.Value) -> bool:
        """Whether one element can be computed alone, at any time."""
        todo, seen = [matrix], set()
        while todo:
            if not (
                op := self.graph.made_by(todo.pop(), "load", "fill", "apply", "relabel", "flip", "columns")
            ):
                return False
            for x in nested(op):
                if self.accesses.is_written(x) if x.name in ("load", "get") else x.name not in PURE:
                    return False
            todo += op.operands if op.name not in ("load", "fill") and op not in seen else []
            seen.add(op)
        return True

    def _element(self, matrix: ir.Value, *at: Index) -> ir.Value:
        row, col = (0 if size == 1 else i for size, i in zip(matrix.type.shape, at))
        if (matrix, row, col) not in self.known:
            self.known[matrix, row, col] = self._computed(self.graph.maker[matrix], matrix, row, col)
        return self.known[matrix, row, col]

    def _computed(self, op: ir.Op, matrix: ir.Value, row: Index, col: Index) -> ir.Value:
        if op.name == "fill":
            return self[op.operands[0]]
        if op.name == "load":
            array, *corner = (self[x] for x in op.operands)
            at = (self.int(start) + i for start, i in zip(corner, (row, col)))
            return self.make("get", ir.Scalar(matrix.type.dtype), array, *at, checked=True)
        if op.name == "apply":
            elements = [self._element(x, row, col) for x in op.operands]
            return self.run(op.regions[0], *elements, row, col)[op.results.index(matrix)]
        place = (col, row) if op.name == "flip" else (row, col + op.attrs.get("start", 0))
        return self._element(op.operands[0], *place)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        accesses = self.accesses
        if op.name != "load_rows" or op.results[0] not in accesses.upstream:
            return self.copy(op)
        array, rows, col = op.operands
        if accesses.axis(op) != COL or not accesses.unit(op):
            return self.copy(op, why="the kernel writes its array, or its rows are not contiguous")
        if not self._has_formula(rows):
            return self.copy(op, why="its row numbers do not come from arrays that stay as they are")

        def number(i: ir.Value) -> list[ir.Value]:
            self.known = {}
            is_inside = self.int(i) < rows.type.shape[ROW]
            return self.branch(is_inside, lambda: [self._element(rows, self.int(i), 0)], lambda: [-1])

        view = self.make("gathered", array.type, self[array], regions=[self.build([_INDEX], number)])
        return [self.make("load", op.results[0].type, view, 0, self[col])]


def view_gathers(program: ir.Program, facts: Facts) -> ir.Program:
    """For the gathers that feed a product, and whose row numbers can be found ahead of time."""
    if not any(op.name == "load_rows" for op in program.body.walk()):
        return program
    return fold(_Views(Accesses(program, facts)).rewrite(), facts)


class _Rows(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)

    def _resolve(self, view: ir.Value) -> tuple[ir.Value, ir.Region, bool] | None:
        """The array with what later views did to its columns, the rows' numbers, and if it is transposed."""
        if op := self.graph.made_by(view, "gathered"):
            return self[op.operands[0]], op.regions[0], False
        op = self.graph.made_by(view, "transpose", "aligned", "slice")
        if not op or not (found := self._resolve(op.operands[0])):
            return None
        array, numbers, is_transposed = found
        if op.name == "transpose":
            return array, numbers, not is_transposed
        assert op.attrs["axis"] ^ is_transposed == COL
        bounds = (self[x] for x in op.operands[1:])
        return self.make(op.name, array.type, array, *bounds, axis=COL), numbers, is_transposed

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name not in ("load", "copy") or not (found := self._resolve(op.operands[-3])):
            return self.copy(op)
        array, numbers, is_transposed = found
        top, left = [self.int(self[x]) for x in op.operands[-2:]][:: -1 if is_transposed else 1]

        def number(i: ir.Value) -> list[ir.Value]:
            return self.run(numbers, top + self.int(i))

        if op.name == "copy":
            tile = self.transpose(self[op.operands[0]]) if is_transposed else self[op.operands[0]]
            regions = [self.build([_INDEX], number)]
            return self.emit("copy_rows", [], tile, array, left, regions=regions, writes=tile, **op.attrs)
        kind = flipped(op.results[0].type) if is_transposed else op.results[0].type
        column = replace(kind, dtype=int64, shape=(kind.shape[ROW], 1))
        body = self.build(3 * [_INDEX], lambda _, i, j: number(i))
        rows = self.make("apply", column, self.make("fill", column, 0), regions=[body], shape=column.shape)
        matrix = self.make("load_rows", kind, array, rows, left, **op.attrs)
        return [self.make("flip", op.results[0].type, matrix) if is_transposed else matrix]


def lower_gathers(program: ir.Program) -> ir.Program:
    has_views = any(op.name == "gathered" for op in program.body.walk())
    return remove_dead_code(_Rows(program).rewrite()) if has_views else program
