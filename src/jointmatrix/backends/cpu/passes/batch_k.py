"""Joins the products of several turns of a loop into one with a longer K, so that sums move less often.

It applies to an accumulator that the loop only adds products to. An operand whose tiles lie side by side in
an array becomes one long load. Any other is still computed turn by turn, and appended to a long tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from jointmatrix import ir
from jointmatrix.backends.cpu import blockwise
from jointmatrix.backends.cpu.elementwise import window_steps
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.liveness import changes_memory
from jointmatrix.backends.cpu.packing import THIN_ROWS
from jointmatrix.dtypes import bfloat16
from jointmatrix.ir.analysis import PURE, Graph, is_matrix, nested, reach
from jointmatrix.ir.rewriting import Int, Operand, Rewriter
from jointmatrix.isa.arithmetic import Chain

DEPTH, BYTE_DEPTH = 256, 1024  # the K of a joined product, and of one of bytes
THIN_DEPTH = 4096  # of one with so few rows that it reads B where it lies
_K_AXES = {0: 1, 1: 0, 3: 1}  # of a `mad`'s operands, by position: A, B and the metadata
_READS = PURE | {"load", "get"}


def resized(kind: ir.Matrix, axis: int, factor: int) -> ir.Matrix:
    rows, cols = kind.shape
    return replace(kind, shape=(rows, cols * factor) if axis else (rows * factor, cols))


class _Loop:
    """What can be joined in one `for`."""

    def __init__(self, graph: Graph, op: ir.Op) -> None:
        self.graph, self.op, self.body = graph, op, op.regions[0]
        self.inner = {x for inner in op.regions[0].walk() for x in inner.results} | {*self.body.params}
        self.shift = cache(self._shift)
        chains = {i: self._chain(i) for i in range(len(op.results))}
        self.chains = {i: chain for i, chain in chains.items() if chain}
        self.mads = [mad for chain in self.chains.values() for mad in chain]
        self.operands = {
            (x, _K_AXES[i]): self._load(x, _K_AXES[i])
            for mad in self.mads
            for i, x in enumerate(mad.operands)
            if i in _K_AXES
        }

    def _chain(self, slot: int) -> list[ir.Op]:
        """The products that take a carried value round the loop, if nothing else uses it."""
        x, chain = self.body.params[slot + 1], list[ir.Op]()
        while len(users := self.graph.users[x]) == 1:
            if x is self.body.yields[slot]:
                # Joining interleaves two products in another order, which only integers allow.
                return chain if len(chain) == 1 or x.type.dtype.is_integer else []
            mad = users[0]
            if mad.name != "mad" or mad.operands[2] is not x or self.graph.home[mad] is not self.body:
                break
            if not self._joins(mad):
                break
            x, chain = mad.results[0], [*chain, mad]
        return []

    def _joins(self, mad: ir.Op) -> bool:
        """Whether a longer product has the same bits, and runs in register blocks."""
        a, b, c, *metadata = (x.type for x in mad.operands)
        if any(x.shape[1] % 16 and x.shape[1].bit_count() > 1 for x in (a, *metadata)):
            return False  # `append` writes whole vectors
        group = mad.attrs["group"] if metadata else 0
        steps = blockwise.steps_of(mad.attrs["row"], self.graph.program.target, c.dtype, group)
        if not isinstance(steps.rule, Chain):
            return False
        if metadata:
            return bool(c.dtype.is_integer and metadata[0].shape[1] * 2 * group == b.shape[0])
        return bool(c.dtype.is_integer or b.shape[0] % steps.length == 0)

    def _load(self, x: ir.Value, axis: int) -> list[tuple[ir.Op, int]]:
        """The load and the conversions that make `x`, each with its axis of K, if its tiles touch."""
        op = self.graph.made_by(x, "load", "relabel", "flip", "apply")
        if not op or x not in self.inner or (op.name == "apply" and window_steps(op) is None):
            return []
        if op.name != "load":
            before = self._load(op.operands[0], axis ^ (op.name == "flip"))
            return [*before, (op, axis)] if before else []
        wanted = [0, 0, 0]
        wanted[1 + axis] = x.type.shape[axis]
        return [(op, axis)] if [*map(self.shift, op.operands)] == wanted else []

    def _shift(self, x: ir.Value) -> int | None:
        """By how much a scalar or a view grows with each turn, if that is a constant."""
        if x not in self.inner:
            return 0
        if x is self.body.params[0]:
            return self.graph.constant(self.op.operands[2])
        op = self.graph.maker.get(x)
        if not op or op.regions or op.name not in _READS or any(map(is_matrix, op.operands)):
            return None
        shifts = [shift for y in op.operands if (shift := self.shift(y)) is not None]
        if len(shifts) < len(op.operands):
            return None
        if not any(shifts):
            return 0
        if op.name in ("add", "sub"):
            return shifts[0] + (shifts[1] if op.name == "add" else -shifts[1])
        factors = [*map(self.graph.constant, op.operands)]
        if op.name == "mul" and any(factors):
            return sum(shifts) * next(filter(None, factors))
        if op.name == "floordiv" and factors[1] and shifts[0] % factors[1] == 0:
            return shifts[0] // factors[1]
        return None

    def turns_joined(self, isa: InstructionSet) -> int:
        def most(mad: ir.Op) -> int:
            a, b = (x.type for x in mad.operands[:2])
            is_thin = a.shape[0] <= THIN_ROWS and all(self.operands.values())
            depth = (
                THIN_DEPTH
                if is_thin
                else BYTE_DEPTH
                if a.dtype.itemsize == 1 and not a.dtype.is_float
                else DEPTH << (a.dtype is b.dtype is bfloat16 and isa.has_bfloat16_dot)
            )
            return int(depth // b.shape[0])

        return max(1, min(map(most, self.mads)))


class _BatchK(Rewriter):
    def __init__(self, program: ir.Program, isa: InstructionSet) -> None:
        super().__init__(program)
        self.graph, self.isa = Graph(program), isa
        self.long: set[ir.Op] = set()

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name == "for" and not changes_memory(op) and (loop := _Loop(self.graph, op)).mads:
            if (factor := loop.turns_joined(self.isa)) > 1:
                return self.join(loop, factor)
            self.long.update(loop.mads)
        return self.copy(op, long=True) if op in self.long else self.copy(op)

    def join(self, loop: _Loop, factor: int) -> list[ir.Value]:
        start, stop, step = (self.int(self[x]) for x in loop.op.operands[:3])
        turns = self.turns(start, stop, step)

        def batch(turn: ir.Value, *carried: ir.Value) -> list[ir.Value]:
            first, count = start + step * self.int(turn), (turns - self.int(turn)).min(factor)
            results = [*carried]
            operands = self.run_turns(loop, factor, first, step, count, results)
            self.values[loop.body.params[0]] = first.value
            for key, path in loop.operands.items():
                if path:
                    operands[key] = self.long_load(loop, path, factor, count)
            for slot, chain in loop.chains.items():
                for mad in chain:
                    self.location = mad.location
                    xs = [
                        operands[x, _K_AXES[i]] if i in _K_AXES else results[slot]
                        for i, x in enumerate(mad.operands)
                    ]
                    [results[slot]] = self.copy(mad, xs, long=True)
            return results

        return self.loop((0, turns, factor), [self[x] for x in loop.op.operands[3:]], batch)

    def run_turns(
        self, loop: _Loop, factor: int, first: Int, step: Int, count: Int, carried: list[ir.Value]
    ) -> dict[tuple[ir.Value, int], ir.Value]:
        """Runs the body without its joined products. Updates `carried`, and gives the computed operands."""
        body, slots = loop.body, [i for i in range(len(carried)) if i not in loop.chains]
        computed = [key for key, path in loop.operands.items() if not path]
        ops = [op for op in body.ops if op not in loop.mads]
        if not slots and not computed and all(x.name in _READS for op in ops for x in nested(op)):
            return {}

        def turn(number: ir.Value, *values: ir.Value) -> list[ir.Value]:
            self.values[body.params[0]] = (first + step * self.int(number)).value
            self.values.update(zip((body.params[i + 1] for i in slots), values))
            self.run_ops(ops)
            results = [self[body.yields[i]] for i in slots]
            for (x, axis), tile in zip(computed, values[len(slots) :]):
                at = self.int(number) * x.type.shape[axis]
                results.append(self.make("append", tile.type, tile, self[x], at, axis=axis))
            return results

        tiles = [self.make("empty_part", resized(x.type, axis, factor), 0, 0) for x, axis in computed]
        results = self.loop((0, count, 1), [*(carried[i] for i in slots), *tiles], turn)
        for i, result in zip(slots, results):
            carried[i] = result
        return dict(zip(computed, results[len(slots) :]))

    def long_load(self, loop: _Loop, path: list[tuple[ir.Op, int]], factor: int, count: Int) -> ir.Value:
        (load, axis), *conversions = path
        needed = reach(load.operands, self.graph.sources)
        self.run_ops([op for op in loop.body.ops if needed.intersection(op.results)])
        kind = load.results[0].type
        x = self.make("load", resized(kind, axis, factor), *(self[y] for y in load.operands), **load.attrs)
        x = self.make("part", x.type, x, count * kind.shape[axis], axis=axis)
        for op, axis in conversions:
            kind, regions = resized(op.results[0].type, axis, factor), [*map(self.copy_region, op.regions)]
            attrs = op.attrs | {"shape": kind.shape} if op.name == "apply" else op.attrs
            [x] = self.emit(op.name, [kind], x, regions=regions, **attrs)
        return x


def batch_products(program: ir.Program, isa: InstructionSet) -> ir.Program:
    return _BatchK(program, isa).rewrite()
