"""Rotates a loop whose last product depends on an earlier one, so that other work runs beside a product.

The last product of each turn moves into the next, and is issued right behind that turn's first. The work
between the two then runs while it does. Warpgroups issue such a pair in turns, so that one's products run
beside the others' work too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper import registers
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.ir.analysis import PURE, Graph, inputs, is_array, is_matrix, nested
from jointmatrix.ir.rewriting import Index, Operand, Rewriter


class _Rotation(NamedTuple):
    """A loop's statements, in their new order."""

    slot: int  # which of the carried values the last product gives
    before: list[ir.Op]
    first: list[ir.Op]  # the first product, and its releases
    delayed: list[ir.Op]  # the last one, with its wait and its releases
    beside: list[ir.Op]  # what runs while that does
    after: list[ir.Op]  # what needs its result, or overwrites its registers
    held: list[ir.Value]  # what `delayed` needs of its own turn
    pinned: list[ir.Value]  # what its next A is made from


def _with_releases(ops: list[ir.Op], product: ir.Op) -> list[ir.Op]:
    start = stop = ops.index(product)
    while ops[stop + 1 :] and ops[stop + 1].name == "ring_release":
        stop += 1
    return ops[start : stop + 1]


def _dependents(ops: Sequence[ir.Op], values: set[ir.Value], chosen: Sequence[ir.Op] = ()) -> list[ir.Op]:
    """Those of `ops` that are chosen, or need one of those or one of `values`."""
    found, values = [], set(values)
    for op in ops:
        if op in chosen or values.intersection(inputs(op)):
            found.append(op)
            values.update(op.results)
    return found


def _delayed(ops: list[ir.Op], last: ir.Op) -> list[ir.Op] | None:
    """The last product with its tiles, its releases, and the waits that nothing else needs. None if its
    slots cannot be held into the next turn."""
    opening = ops.index(last)
    while ops[opening - 1].name in ("ring_wait", "ring_tile", "ring_claim"):
        opening -= 1
    waits = [op for op in ops[opening : ops.index(last)] if op.name == "ring_wait"]
    tiles = [op for op in ops if op.name == "ring_tile" and op.results[0] in last.operands]
    _, *releases = _with_releases(ops, last)
    if not {op.operands[0] for op in tiles} <= {op.operands[0] for op in releases}:
        return None
    if any(op.name == "ring_claim" for op in ops[ops.index(last) :]):
        return None
    # While the slot is held, the next turn waits for all of its own but those that are delayed.
    claims = Counter(op.attrs["ring"] for op in ops if op.name == "ring_claim")
    late = Counter(op.attrs["ring"] for op in waits)
    if any(ring.depth <= claims[ring] > late[ring] for ring in (op.attrs["ring"] for op in releases)):
        return None
    return [*waits, *tiles, last, *releases]


def _chain(graph: Graph, loop: ir.Op) -> tuple[ir.Op, ir.Op] | None:
    """The loop's first and last products, if the last needs the first and only the next turn needs it."""
    body, inside = loop.regions[0], [*loop.regions[0].walk()]
    products = [op for op in inside if op.name == "wgmma"]
    is_flat = all(graph.home[op] is body for op in inside if op.name in ("wgmma", "ring_claim"))
    writes_shared = any(op.writes and isinstance(op.writes.type, ir.Shared) for op in inside)
    if len(products) < 2 or not is_flat or writes_shared:
        return None
    first, last = products[0], products[-1]
    is_chain = last in _dependents(body.ops, {*first.results}) and graph.users[last.results[0]] == [loop]
    return (first, last) if is_chain else None


def _fit_together(graph: Graph, first: ir.Op, last: ir.Op, acc: ir.Value) -> bool:
    in_flight = {first.operands[0], *first.results, last.operands[0], acc}
    matrices = in_flight | registers.live_across(graph)[first]
    return registers.fits(graph.program, registers.count(matrices))


def _conversions(graph: Graph, matrix: ir.Value, ops: list[ir.Op]) -> tuple[ir.Value, list[ir.Op]]:
    """What a matrix is converted from, and those of `ops` that convert it."""
    steps, converters = [], {op.results[0]: op for op in ops if _only_converts(op)}
    while len(graph.users[matrix]) == 1 and (op := converters.get(matrix)):
        matrix = op.operands[0]
        steps.append(op)
    return matrix, steps


def _rotation(graph: Graph, loop: ir.Op) -> _Rotation | None:
    if not (chain := _chain(graph, loop)):
        return None
    (first, last), body, ops = chain, loop.regions[0], loop.regions[0].ops
    slot, start = body.yields.index(last.results[0]), ops.index(first)
    acc = body.params[1 + slot]
    is_needed_early = acc in body.yields or _dependents(ops[: start + 1], {acc})
    if is_needed_early or not _fit_together(graph, first, last, acc) or not (delayed := _delayed(ops, last)):
        return None
    made = {x for op in delayed for x in op.results}
    own = {*body.params, *(x for op in ops for x in op.results)} - made
    held = [*dict.fromkeys(x for op in delayed for x in op.operands if x in own)]

    moved = [*_with_releases(ops, first), *(op for op in delayed if op.name != "ring_tile")]
    rest = [op for op in ops[start:] if op not in moved]
    source, conversions = _conversions(graph, last.operands[0], rest)
    after = _dependents(rest, {acc}, conversions)
    if any(x.name not in PURE for op in after for x in nested(op)):
        after = rest[rest.index(after[0]) :]
    beside = [op for op in rest if op not in after]
    pinned = [source] if is_matrix(source) and graph.maker.get(source) in beside else []
    return _Rotation(slot, ops[:start], _with_releases(ops, first), delayed, beside, after, held, pinned)


def _only_converts(op: ir.Op) -> bool:
    is_cast = (
        op.name == "apply"
        and len(op.operands) == len(op.results) == 1
        and all(x.name == "cast" for x in op.regions[0].ops)
    )
    return is_cast or op.name == "relabel"


class _Rotate(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)
        self.takes_turns = program.options.subgroups > WARPGROUP

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name != "for" or not (plan := _rotation(self.graph, op)):
            return self.copy(op)
        start, stop, step = (self.int(self[x]) for x in op.operands[:3])
        turns, body = self.turns(start, stop, step), op.regions[0]
        initial = [self[x] for x in op.operands[3:]]
        count = len(initial) - 1
        # A barrier for these must come before the turn is taken: the others cannot reach one within it.
        operands = (x for product in plan.first + plan.delayed for x in product.operands if is_array(x))
        buffers = [self[x] for x in operands if not self.graph.made_by(x, "ring_tile")]

        def with_acc(others: Sequence[ir.Value], acc: ir.Value) -> list[ir.Value]:
            return [*others[: plan.slot], acc, *others[plan.slot :]]

        def delayed(held: Sequence[ir.Value]) -> ir.Value:
            values = dict(self.values)
            self.values.update(zip(plan.held, held))
            self.run_ops(plan.delayed)
            acc, self.values = self[body.yields[plan.slot]], values
            return acc

        def turn(
            number: Index, others: Sequence[ir.Value], held: Sequence[ir.Value] | None
        ) -> list[ir.Value]:
            acc = body.params[1 + plan.slot]
            self.values.update(
                zip(body.params, [(start + step * number).value, *with_acc(others, initial[plan.slot])])
            )
            self.run_ops(plan.before)
            if self.takes_turns:
                self.effect("take_turn", *buffers)
            self.run_ops(plan.first)
            if held is not None:
                self.values[acc] = delayed(held)
            if self.takes_turns:  # right behind the last of its products, before any wait
                next(x for x in self.region.ops[::-1] if x.name == "wgmma").attrs["passes_turn"] = True
            self.run_ops(plan.beside)
            for x in [acc, *plan.pinned] if held is not None else ():
                self.values[x] = self.make("not_before", x.type, self[x])
            self.run_ops(plan.after)
            return [self[x] for x in (*body.yields[: plan.slot], *body.yields[plan.slot + 1 :], *plan.held)]

        def run() -> list[ir.Value]:
            state = turn(0, initial[: plan.slot] + initial[plan.slot + 1 :], None)
            state = self.loop(
                (1, turns, 1), state, lambda i, *x: turn(self.int(i), x[:count], x[count:]), **op.attrs
            )
            return with_acc(state[:count], delayed(state[count:]))

        return self.branch(turns > 0, run, lambda: initial)


def overlap(program: ir.Program) -> ir.Program:
    return _Rotate(program).rewrite()
