"""Cuts a product along K into several, each with its own slices of the operands. The bits stay the same.

This makes a work-group's tiles small enough for a ring in shared memory, and a sub-group's small enough for
its registers. A slice is loaded, and widened or scaled, just before its product.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from math import prod

from jointmatrix import ir
from jointmatrix.dtypes import float16
from jointmatrix.frontend.matrices import flipped
from jointmatrix.ir.analysis import PURE, Graph, nested
from jointmatrix.ir.rewriting import Index, Operand, Rewriter
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.passes.dead_code import remove_dead_code

MAX_REGISTERS = 256  # a matrix with more elements in each lane goes to local memory
MAX_UNROLLED_ISSUES = 2048  # and so do the operands of a `mad` of more instructions or FMAs
_MAX_UNROLLED_SLICES = 8
_K_AXES = (COL, ROW, COL)  # of A, B and the metadata
_REMADE = ("load", "fill", "apply", "relabel", "flip", "pack", "unpack")
# The lanes that hold the same elements of A and of B in a scalar product, at most.
_SCALAR_SHARERS = (16, 8)


def factors(op: ir.Op) -> list[ir.Value]:
    """A, B and any metadata."""
    return op.operands[:2] + op.operands[3:]


def least_step(op: ir.Op) -> int:
    """The fewest columns of A that a slice may have."""
    if row := op.attrs["row"]:
        return max(8, int(row._shape("a")[COL]))
    if op.results[0].type.dtype is float16:
        return ir.HALF_STEP
    is_wide = len(op.operands) == 3 and min(x.type.dtype.itemsize for x in op.operands[:2]) >= 4
    return 4 if is_wide else 8  # a lane reads 16 bytes of K at once


def tile_bytes(matrix: ir.Value) -> int:
    return int(prod(matrix.type.shape) * matrix.type.dtype.itemsize)


class _Slices(Rewriter):
    """`step_of` gives the columns of A in each slice of a product, and `is_large` says which operands
    are better loaded again than held whole."""

    def __init__(
        self,
        program: ir.Program,
        constant: Collection[ir.Value],
        step_of: Callable[[_Slices, ir.Op], int],
        is_large: Callable[[ir.Op, int], bool],
    ) -> None:
        super().__init__(program)
        self.is_staging = not program.options.unchecked and program.options.work_group
        self.graph, self.constant, self.step_of, self.is_large = Graph(program), constant, step_of, is_large

    def remakes(self, op: ir.Op, which: int) -> bool:
        """Whether a factor's slices are made afresh, not taken from the whole."""
        value = factors(op)[which]
        chain = self.chain(value)
        if chain is None or not all(self._may_repeat(x, op) for x in chain):
            return False
        return self.graph.home[self.graph.maker[value]] is self.graph.home[op] or self.is_large(op, which)

    def chain(self, value: ir.Value) -> set[ir.Op] | None:
        """The operations that make a matrix, if it comes only from loads and fills."""
        chain, todo = set(), [value]
        while todo:
            if not (op := self.graph.made_by(todo.pop(), *_REMADE)):
                return None
            if op not in chain:
                chain.add(op)
                todo += op.operands if op.name not in ("load", "fill") else []
        return chain

    def _may_repeat(self, op: ir.Op, at: ir.Op) -> bool:
        """Whether the operation gives the same result just before `at`."""
        graph = self.graph
        if any(x.name not in PURE and x.name not in ("load", "get") for x in nested(op)):
            return False
        read = {y for x in nested(op) if x.name in ("load", "get") for y in graph.arrays(x.operands[0])}
        if not (read := {x for x in read if x not in self.constant and not graph.made_by(x, "stage")}):
            return True
        outer = graph.statement(at, graph.home[op])
        between = [*graph.ops[graph.position[op] : graph.position[outer]], *nested(outer)]
        is_global = any(isinstance(x.type, ir.Global) for x in read)  # any two of those may overlap
        return not any(
            x.name == "barrier"
            or (
                x.writes
                and (read & graph.arrays(x.writes) or (is_global and isinstance(x.writes.type, ir.Global)))
            )
            for x in between
        )

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        depth = op.operands[0].type.shape[COL] if op.name == "mad" else 0
        if not depth or (step := self.step_of(self, op)) >= depth:
            return self.copy(op)
        remade = [self.remakes(op, which) for which in range(len(factors(op)))]
        if self.is_staging and depth // step <= _MAX_UNROLLED_SLICES and len(remade) > 2:
            remade[2] = False  # TMA takes as long for metadata's short rows as for whole ones
        acc, first = self[op.operands[2]], 0
        fmas = 0 if op.attrs["row"] else prod(acc.type.shape) * depth / self.program.target.lanes
        if all(remade) and (depth // step > _MAX_UNROLLED_SLICES or fmas > MAX_UNROLLED_ISSUES):
            step = max(step, 8)
            first = depth - depth % step

            def body(start: ir.Value, acc: ir.Value) -> list[ir.Value]:
                return [self._product(op, remade, self.int(start), step, acc)]

            [acc] = self.loop((0, first, step), [acc], body, rolled=True)
        for start in range(first, depth, step):
            acc = self._product(op, remade, start, min(step, depth - start), acc)
        return [acc]

    def _product(self, op: ir.Op, remade: list[bool], start: Index, size: int, acc: ir.Value) -> ir.Value:
        is_sparse, group = len(op.operands) > 3, op.attrs["group"]
        spans = [(start, size), (start * (1 + is_sparse), size << is_sparse)]
        spans += [(start // group, -(size // -group))] if is_sparse else []
        a, b, *metadata = (
            self._remake(x, axis, *span, {}) if again else self._cut(self[x], axis, *span)
            for x, axis, span, again in zip(factors(op), _K_AXES, spans, remade)
        )
        self.location = op.location
        return self.make("mad", acc.type, a, b, acc, *metadata, **op.attrs)

    def _cut(self, matrix: ir.Value, axis: int, start: Index, size: int) -> ir.Value:
        if axis == COL:
            return self.make("columns", _resized(matrix, COL, size), matrix, start=start)
        part = self._cut(self.make("flip", flipped(matrix.type), matrix), COL, start, size)
        return self.make("flip", flipped(part.type), part)

    def _remake(
        self, old: ir.Value, axis: int, start: Index, size: int, made: dict[tuple[ir.Value, int], ir.Value]
    ) -> ir.Value:
        if (old, axis) in made:
            return made[old, axis]
        op, size = self.graph.maker[old], min(size, old.type.shape[axis])
        inner = axis, start, size
        if op.name == "flip":
            inner = 1 - axis, start, size
        elif op.name == "pack" and op.attrs["axis"] == axis:
            count = op.operands[0].type.dtype.per_byte
            inner = axis, start * count, size * count
        elif op.name == "unpack" and op.attrs["axis"] == axis:
            count = old.type.dtype.per_byte
            inner = axis, start // count, -(size // -count)
        operands: list[Operand] = [
            self[x]
            if op.name in ("load", "fill") or (op.name == "apply" and x.type.shape[axis] == 1)
            else self._remake(x, *inner, made)
            for x in op.operands
        ]
        self.location, attrs, regions = op.location, op.attrs, []
        if op.name == "load":
            operands[1 + axis] = self.int(operands[1 + axis]) + start
        if op.name == "apply":

            def body(*params: ir.Value) -> list[ir.Value]:
                arguments: list[Operand] = [*params]
                arguments[axis - 2] = self.int(params[axis - 2]) + start
                return self.run(op.regions[0], *arguments)

            regions = [self.build([x.type for x in op.regions[0].params], body)]
            attrs = {"shape": _resized(old, axis, size).shape}
        types = [_resized(x, axis, size) for x in op.results]
        results = self.emit(op.name, types, *operands, regions=regions, **attrs)
        made.update(((x, axis), y) for x, y in zip(op.results, results))
        return made[old, axis]


def _resized(matrix: ir.Value, axis: int, size: int) -> ir.Matrix:
    (rows, cols), kind = matrix.type.shape, matrix.type
    resized: ir.Matrix = replace(kind, shape=(rows, size) if axis == COL else (size, cols))
    return resized


def fit_stages(program: ir.Program, constant: Collection[ir.Value], most_bytes: int) -> ir.Program:
    """Cuts each product of a work-group kernel until what it takes from shared memory has `most_bytes`."""

    def step_of(slices: _Slices, op: ir.Op) -> int:
        size = 0
        for which, value in enumerate(factors(op)):
            if slices.remakes(op, which):
                size += sum(tile_bytes(x.results[0]) for x in slices.chain(value) or () if x.name == "load")
            if which == 1 and not slices.graph.made_by(value, "load"):
                size += tile_bytes(value)
        step = depth = int(op.operands[0].type.shape[COL])
        while step > least_step(op) and (
            size * step > most_bytes * depth or step << len(op.operands) - 3 > 256
        ):
            step = 1 << (step - 1).bit_length() - 1
        return max(step, least_step(op))

    def is_large(op: ir.Op, which: int) -> bool:
        return which == 1 or tile_bytes(factors(op)[which]) > most_bytes  # only shared memory can hold B

    return remove_dead_code(_Slices(program, constant, step_of, is_large).rewrite())


def fit_registers(program: ir.Program, constant: Collection[ir.Value], always: bool) -> ir.Program:
    """Cuts a sub-group's products to one instruction's K: all of them, or those that would not fit."""
    lanes = program.target.lanes

    def is_large(op: ir.Op, which: int) -> bool:
        row = op.attrs["row"]
        sharers = 1 << row._operands["a"].layout.lane_bits.count(None) if row else _SCALAR_SHARERS[which == 1]
        return prod(factors(op)[which].type.shape) * sharers > MAX_REGISTERS * lanes

    def issues(op: ir.Op) -> int:
        row, size = op.attrs["row"], prod(op.results[0].type.shape) * op.operands[0].type.shape[COL]
        return int(size // (row.m * row.n * row._shape("a")[COL] if row else lanes))

    def is_cut(op: ir.Op) -> bool:
        return always or is_large(op, 0) or is_large(op, 1) or issues(op) > MAX_UNROLLED_ISSUES

    def step_of(slices: _Slices, op: ir.Op) -> int:
        depth = int(op.operands[0].type.shape[COL])
        remade = [slices.remakes(op, which) for which in range(len(factors(op)))]
        gains = all(again or not is_large(op, which) for which, again in enumerate(remade))
        is_short = all(remade) or issues(op) <= 8 * MAX_UNROLLED_ISSUES
        fits = prod(op.results[0].type.shape) <= MAX_REGISTERS * lanes
        return least_step(op) if is_cut(op) and gains and is_short and fits else depth

    if not any(op.name == "mad" and is_cut(op) for op in program.body.walk()):
        return program
    return remove_dead_code(_Slices(program, constant, step_of, is_large).rewrite())
