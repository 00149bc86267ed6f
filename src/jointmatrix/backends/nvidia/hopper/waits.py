"""Waits for each `wgmma` as late as is safe, and holds back the release of its tiles until then.

One product may be in flight. It is waited for once the next has been issued, or before its result is read.
It is also waited for before the next one's C is computed, which ptxas does not always allow beside it.
It stays in flight round a loop only if all the loop's results go straight into other products, and it reads
no registers: ptxas would not notice their being overwritten there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.rings import Ring
from jointmatrix.dtypes import uint32
from jointmatrix.ir.analysis import Graph, inputs, is_matrix, nested
from jointmatrix.ir.rewriting import Int, Operand, Rewriter


class _Release(NamedTuple):
    op: ir.Op
    ticket: ir.Value
    number: int | None  # of its claim, among the ring's; None if `overlap` has seen to the ring's room
    condition: Int | None = None


@dataclass
class _InFlight:
    result: ir.Value  # of the old program
    buffers: set[ir.Value]  # the shared arrays that it reads, other than rings
    releases: list[_Release] = field(default_factory=list)
    successors: set[ir.Value] = field(default_factory=set)  # what takes its operands' registers in a loop


class _Waits(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)
        self.flying: _InFlight | None = None
        self.claims: Counter[Ring] = Counter()
        self.numbers: dict[ir.Value, int] = {}
        addends = (op.operands[2] for op in self.graph.ops if op.name == "wgmma")
        self.computed_addends = {x for x in addends if not self.graph.made_by(x, "wgmma", "fill")}

    def _wait(self, product: _InFlight, through: ir.Value, pending: int) -> None:
        """The matrix `through` passes through the wait, which keeps its readers behind it."""
        buffers = sorted(product.buffers, key=lambda x: self.graph.position[self.graph.maker[x]])
        operands = (self[x] for x in (through, *buffers))
        self.values[through] = self.make("wgmma_wait", through.type, *operands, pending=pending)
        location = self.location
        for op, ticket, _, condition in product.releases:
            self.location = op.location
            if condition is None:
                self.copy(op, [ticket])
            else:
                self.branch(condition, lambda: self.copy(op, [ticket]))
        self.location = location

    def finish(self) -> None:
        if product := self.flying:
            self.flying = None
            self._wait(product, product.result, 0)

    def _buffers(self, op: ir.Op) -> set[ir.Value]:
        arrays = (x for tile in op.operands[:2] if not is_matrix(tile) for x in self.graph.arrays(tile))
        return {x for x in arrays if self.graph.made_by(x, "shared")}

    def _disturbs(self, op: ir.Op, product: _InFlight) -> bool:
        """Whether the product must have ended before the statement."""
        if op.name == "wgmma" and op.operands[2] is product.result:
            return len(self.graph.users[product.result]) > 1
        if op.name == "ring_wait":  # the producer may need a slot that is held back
            ring = op.attrs["ring"]
            held = (x.number for x in product.releases if x.op.attrs["ring"] is ring and x.number is not None)
            return any(self.claims[ring] - number >= ring.depth for number in held)
        inner = [*nested(op)]
        return (
            product.result in inputs(op)
            or any(x in self.computed_addends or x in product.successors for x in op.results)
            or any(x.name in ("wgmma", "ring_wait") for x in inner[1:])
            or any(x.writes and self.graph.arrays(x.writes) & product.buffers for x in inner)
        )

    def visit(self, op: ir.Op) -> Sequence[Operand] | None:
        if self.flying and self._disturbs(op, self.flying):
            self.finish()
        if op.name == "wgmma":
            self._issue(op)
            return None
        if op.name == "ring_claim":
            self.claims[op.attrs["ring"]] += 1
            self.numbers[op.results[0]] = self.claims[op.attrs["ring"]]
        if op.name == "ring_release" and op.attrs["by_product"] and self.flying:
            self.flying.releases.append(_Release(op, self[op.operands[0]], self.numbers.get(op.operands[0])))
            return None
        if op.name == "for" and (product := self._goes_round(op)):
            return self._loop(op, product)
        return self.copy(op)

    def _issue(self, op: ir.Op) -> None:
        (result,), before = op.results, self.flying
        region, factors = self.graph.home[op], [*filter(is_matrix, (op.operands[0], *op.operands[5:]))]
        successors = {new for old, new in zip(region.params[::-1], region.yields[::-1]) if old in factors}
        self.values[result], self.flying = (
            self.copy(op)[0],
            _InFlight(result, self._buffers(op), [], successors),
        )
        if op.attrs.get("passes_turn"):
            self.effect("pass_turn")
        if before:
            self._wait(before, result if op.operands[2] is before.result else before.result, 1)

    def run(self, region: ir.Region, *arguments: Operand) -> list[ir.Value]:
        super().run(region, *arguments)
        if any(op.name == "wgmma" for op in region.ops):
            self.finish()
        return [self[x] for x in region.yields]

    def run_body(self) -> None:
        super().run_body()
        self.finish()

    def _goes_round(self, loop: ir.Op) -> ir.Op | None:
        body, users = loop.regions[0], self.graph.users
        products = [op for op in body.ops if op.name == "wgmma"]
        if not products or any(
            x is not loop and x.name != "wgmma" for op in products for x in users[op.results[0]]
        ):
            return None
        last = products[-1]
        if users[last.results[0]] != [loop] or is_matrix(last.operands[0]) or last.attrs["row"].sparse:
            return None
        readers = users[body.params[1 + body.yields.index(last.results[0])]]
        if len(readers) != 1 or readers[0].name != "wgmma" or self.graph.home[readers[0]] is not body:
            return None
        later, product = body.ops[body.ops.index(last) + 1 :], _InFlight(last.results[0], self._buffers(last))
        return None if any(op.name == "ring_wait" or self._disturbs(op, product) for op in later) else last

    def _loop(self, op: ir.Op, last: ir.Op) -> list[ir.Value]:
        body, count = op.regions[0], len(op.results)
        start, stop, step = (self.int(self[x]) for x in op.operands[:3])
        turns, initial = self.turns(start, stop, step), [self[x] for x in op.operands[3:]]
        slot, later = body.yields.index(last.results[0]), body.ops[body.ops.index(last) :]
        releases = [x for x in later if x.name == "ring_release" and x.attrs["by_product"]]

        def number(release: ir.Op) -> int | None:
            """Of the claim in the turn before, as counted at this turn's start."""
            ring = release.attrs["ring"]
            tickets = [
                x.results[0] for x in body.ops[::-1] if x.name == "ring_claim" and x.attrs["ring"] is ring
            ]
            return (
                self.claims[ring] - tickets.index(release.operands[0])
                if release.operands[0] in tickets
                else None
            )

        def turn(i: ir.Value, *carried: ir.Value) -> list[ir.Value]:
            held = [_Release(x, y, number(x), self.int(i) > 0) for x, y in zip(releases, carried[count:])]
            self.flying = _InFlight(body.params[1 + slot], self._buffers(last), held)
            results = Rewriter.run(self, body, start + step * self.int(i), *carried[:count])
            product, self.flying = self.flying, None
            return results + [x.ticket for x in product.releases]

        def run() -> list[ir.Value]:
            # Saying that there is a turn removes a path round the loop, on which ptxas would serialise.
            tickets = [self.value(0, uint32) for _ in releases]
            results = self.loop((0, turns.max(1), 1), initial + tickets, turn, **op.attrs)
            held = [_Release(x, y, None) for x, y in zip(releases, results[count:])]
            self.values.update(zip(op.results, results))
            self.flying = _InFlight(op.results[slot], self._buffers(last), held)
            self.finish()
            return [self[x] for x in op.results]

        return self.branch(turns > 0, run, lambda: initial)


def place_waits(program: ir.Program) -> ir.Program:
    return _Waits(program).rewrite()
