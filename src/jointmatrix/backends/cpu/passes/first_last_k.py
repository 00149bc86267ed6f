"""Saves two passes over a product's sums: the first step starts from zero, and the last writes to the array.

Each such `mad` becomes a `mad_step`. It also does the work of an `acc + 0.0` that follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import copysign

from jointmatrix import ir
from jointmatrix.backends.cpu.liveness import changes_memory
from jointmatrix.backends.cpu.overlap import ask_disjoint
from jointmatrix.backends.cpu.packing import THIN_ROWS
from jointmatrix.dtypes import boolean, uint64
from jointmatrix.ir.analysis import PURE, Graph, inputs, is_array, is_matrix, nested, reach
from jointmatrix.ir.rewriting import Int, Operand, Rewriter


def _has_steps(op: ir.Op) -> bool:
    if op.name != "mad" or len(op.operands) > 3 or op.attrs["row"] or op.attrs["op"] != "mul":
        return False
    kind = op.results[0].type
    return bool(kind.dtype.bits >= 32 and min(kind.shape) > THIN_ROWS)


class _FirstLastK(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)
        self.loops: dict[ir.Op, ir.Op] = {}  # round each product that is all of an accumulator's turn
        self.zeros: dict[ir.Op, ir.Op] = {}  # the fill that a product starts from
        self.stores: dict[ir.Op, ir.Op] = {}  # the store that it ends in
        self.additions: dict[ir.Op, ir.Op] = {}  # of the +0 that turns its sums of -0 into +0
        self.direct: dict[ir.Op, Int] = {}  # whether it has done that store's work
        for mad in filter(_has_steps, self.graph.ops):
            self.find_ends(mad)

    def only_user(self, x: ir.Value) -> ir.Op | None:
        return self.graph.users[x][0] if len(self.graph.users[x]) == 1 else None

    def is_zero(self, x: ir.Value) -> bool:
        value = self.graph.constant(x)
        return value == 0 and copysign(1, value) > 0

    def adds_zero(self, op: ir.Op) -> bool:
        if op.name != "apply" or len(op.operands) > 1 or len(op.results) != 1:
            return False
        body = op.regions[0]
        add = self.graph.made_by(body.yields[0], "add")
        if not add or any(x is not add and x.name != "const" for x in body.ops):
            return False
        return add.operands[0] is body.params[0] and self.is_zero(add.operands[1])

    def find_ends(self, mad: ir.Op) -> None:
        graph, whole, start, end = self.graph, mad, mad.operands[2], mad.results[0]
        body = graph.home[mad]
        loop = graph.parent.get(body)
        if loop and loop.name == "for" and (graph.constant(loop.operands[2]) or 0) > 0:
            slots = [i for i, pair in enumerate(zip(body.params[1:], body.yields)) if pair == (start, end)]
            if slots and self.only_user(start) and self.only_user(end):
                self.loops[mad] = whole = loop
                start, end = loop.operands[3 + slots[0]], loop.results[slots[0]]
        fill = graph.made_by(start, "fill", "fill_part")
        is_own = fill and self.only_user(start) and graph.home[fill] is graph.home[whole]
        if fill and is_own and self.is_zero(fill.operands[0]):
            self.zeros[mad] = fill
        if mad in self.zeros and (user := self.only_user(end)) and self.adds_zero(user):
            self.additions[mad], end = user, user.results[0]
        store = self.only_user(end)
        if store and store.name == "store" and self.may_write_early(whole, store):
            self.stores[mad] = store

    def between(self, whole: ir.Op, store: ir.Op) -> list[ir.Op]:
        ops = self.graph.home[whole].ops
        return [
            op for op in ops[ops.index(whole) + 1 : ops.index(store)] if op not in self.additions.values()
        ]

    def may_write_early(self, whole: ir.Op, store: ir.Op) -> bool:
        """Nothing else may touch the array from the product's start, nor say where the store goes."""
        graph = self.graph
        if graph.home[store] is not graph.home[whole] or changes_memory(whole):
            return False
        between = self.between(whole, store)
        if any(op.name not in PURE or op.regions or any(map(is_matrix, op.results)) for op in between):
            return False
        if not {*whole.results}.isdisjoint(x for op in between for x in op.operands):
            return False
        place = [store.operands[0], *store.operands[2:]]
        feeding = {graph.maker[x] for x in reach(inputs(whole), graph.sources) if x in graph.maker}
        reads = (op for op in (*feeding, *nested(whole)) if op.name not in PURE and op.name != "disjoint")
        read = {y for op in reads for x in filter(is_array, op.operands) for y in graph.arrays(x)}
        return {*whole.results}.isdisjoint(place) and read.isdisjoint(graph.arrays(place[0]))

    def runs(self, mad: ir.Op) -> Int:
        """Whether the product has any step."""
        if loop := self.loops.get(mad):
            return self.int(self[loop.operands[0]]) < self.int(self[loop.operands[1]])
        return self.int(1, boolean)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op in self.zeros.values():
            return [self[op.operands[0]]]  # it is made just before its product
        if op in self.additions.values():
            return [self[op.operands[0]]]
        for mad in (mad for mad in self.zeros | self.stores if self.loops.get(mad, mad) is op):
            self.begin(mad, op)
        if op in self.zeros or op in self.stores:
            return self.step(op)
        if op in self.direct:
            self.branch(self.direct[op], lambda: None, lambda: self.copy(op))
            return []
        return self.copy(op)

    def begin(self, mad: ir.Op, whole: ir.Op) -> None:
        if fill := self.zeros.get(mad):
            [zeros], (value, *extent) = fill.results, (self[x] for x in fill.operands)
            sizes = extent or zeros.type.shape
            self.values[zeros] = self.make("fill_part", zeros.type, value, *sizes, self.runs(mad))
        if store := self.stores.get(mad):
            self.run_ops(self.between(whole, store))
            self.direct[store] = self.runs(mad) & ask_disjoint(self)

    def step(self, mad: ir.Op) -> list[ir.Value]:
        is_first = is_last = self.int(1, boolean)
        if loop := self.loops.get(mad):
            i, start, stop, step = (
                self.int(self[x]) for x in (loop.regions[0].params[0], *loop.operands[:3])
            )
            is_first, is_last = i.equals(start), (stop - i).to(uint64) <= step.to(uint64)
        operands: list[Operand] = [self[x] for x in mad.operands]
        operands.append(is_first if mad in self.zeros else self.int(0, boolean))
        array = None
        if store := self.stores.get(mad):
            array, row, col = (self[x] for x in (store.operands[0], *store.operands[2:]))
            operands += [is_last & self.direct[store], array, row, col]
        return self.emit(
            "mad_step", [mad.results[0].type], *operands, writes=array, padded=mad in self.additions
        )


def fuse_ends(program: ir.Program) -> ir.Program:
    return _FirstLastK(program).rewrite()
