"""Fills staged tiles by `copy`, for chips without TMA and arrays out of its reach.

A loop's tiles go round rings in shared memory. Its body is a series of steps, each of which first uses some
tiles. A step starts with one barrier, which completes those tiles and frees earlier ones, and it starts the
copies of the step that comes `ahead` steps later, in this turn or another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jointmatrix import ir
from jointmatrix.dtypes import uint32
from jointmatrix.ir.analysis import PURE, Graph, inputs, is_matrix, nested
from jointmatrix.ir.rewriting import Index, Operand, Rewriter
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.shared_memory import lifetime, pool_buffers


@dataclass
class _Loop:
    """The stages of a loop's body that can be filled ahead of time."""

    steps: list[list[ir.Op]] = field(default_factory=list)
    starts: list[ir.Op] = field(default_factory=list)  # the statement that each step starts with
    ends: dict[ir.Op, int] = field(default_factory=dict)  # the last step that uses each stage
    scalars: list[ir.Op] = field(default_factory=list)  # the statements that give the stages' corners
    carried: list[int] = field(default_factory=list)  # which of the loop's values those need

    def rings(self) -> dict[ir.Shared, list[ir.Op]]:
        """Tiles of one shape share a ring."""
        rings = defaultdict(list)
        for site in (site for step in self.steps for site in step):
            rings[replace(site.results[0].type, axes=(0, 1))].append(site)
        return rings

    def depth(self, sites: list[ir.Op], ahead: int) -> int:
        """The slots from the oldest tile that is still in use to the newest that is on its way."""
        length, steps = len(self.steps), {site: i for i, step in enumerate(self.steps) for site in step}
        turns = range(2 + ahead // length)
        tiles = [(turn * length + steps[x], turn * length + self.ends[x]) for turn in turns for x in sites]
        held = (
            [i for i, (start, end) in enumerate(tiles) if start <= now + ahead and end >= now]
            for now in range(length)
        )
        return max(places[-1] - places[0] + 1 for places in held if places)


def _scalar_slice(
    graph: Graph, loop: ir.Op, site: ir.Op, written: Collection[ir.Value]
) -> tuple[set[ir.Op], set[int]] | None:
    """The statements and carried values that give a stage's operands, if they can run turns ahead."""
    body, statements, carried = loop.regions[0], set(), set()
    todo = [*site.operands]
    while todo:
        value = todo.pop()
        if value in body.params[1:] and (i := body.params.index(value) - 1) not in carried:
            carried.add(i)
            todo.append(body.yields[i])
        elif (op := graph.maker.get(value)) and graph.home[op] is body and op not in statements:
            statements.add(op)
            todo += inputs(op)
    for op in (x for statement in statements for x in nested(statement)):
        is_steady = op.name == "get" and all(
            isinstance(x.type, ir.Global) and x not in written for x in graph.arrays(op.operands[0])
        )
        if any(map(is_matrix, op.results)) or not (op.name in PURE or op.name == "while" or is_steady):
            return None
    return None if any(x in written for x in graph.arrays(site.operands[0])) else (statements, carried)


def _plan(graph: Graph, loop: ir.Op, written: Collection[ir.Value]) -> _Loop | None:
    body, plan = loop.regions[0], _Loop()
    inner = (x for op in body.ops if op.name in ("for", "while") for x in nested(op))
    slices = {
        op: found
        for op in body.ops
        if op.name == "stage" and (found := _scalar_slice(graph, loop, op, written))
    }
    if not slices or any(x.name == "stage" for x in inner):
        return None
    lives, is_new_step = {site: lifetime(graph, site) for site in slices}, True
    for op in body.ops:
        for site in (site for site, (first, _) in lives.items() if first is op):
            if is_new_step:
                plan.steps.append([])
                plan.starts.append(op)
            plan.steps[-1].append(site)
            is_new_step = False
        plan.ends.update((site, len(plan.steps) - 1) for site, (_, last) in lives.items() if last is op)
        is_new_step |= any(x.name == "mad" for x in nested(op))
    plan.scalars = [op for op in body.ops if any(op in statements for statements, _ in slices.values())]
    plan.carried = sorted({i for _, carried in slices.values() for i in carried})
    return plan


class _Prefetch(Rewriter):
    def __init__(self, program: ir.Program, plans: dict[ir.Op, _Loop], ahead: int) -> None:
        super().__init__(program)
        self.plans, self.ahead = plans, ahead

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op in self.plans:
            return _Pipeline(self, op).emit()
        if op.name != "stage":
            return self.copy(op)
        tile = self.make("buffer", op.results[0].type, padded=False)
        self.effect(
            "copy", tile, *(self[x] for x in op.operands), writes=tile, why=op.attrs["why"], ahead=False
        )
        return [tile]


class _Pipeline:
    """Emits one loop."""

    def __init__(self, code: _Prefetch, op: ir.Op) -> None:
        self.code, self.op, self.body, self.plan, self.ahead = (
            code,
            op,
            op.regions[0],
            code.plans[op],
            code.ahead,
        )
        self.start, stop, self.step = (code.int(code[x]) for x in op.operands[:3])
        self.turns = code.turns(self.start, stop, self.step)
        self.sites = [*self.plan.rings().values()]
        self.depths = [self.plan.depth(sites, self.ahead) for sites in self.sites]
        self.rings = []
        for sites, depth in zip(self.sites, self.depths):
            kind, code.location = sites[0].results[0].type, sites[0].location
            self.rings.append(
                code.make("buffer", ir.Shared(kind.dtype, (depth, *kind.storage), (0, 1, 2)), ordered=True)
            )
        code.location = op.location

    def _slot(self, ring: int, first: Index, later: int) -> Index:
        depth = self.depths[ring]
        slot = first + later % depth
        return slot % depth if isinstance(slot, int) else (slot >= depth).select(slot - depth, slot)

    def _tile(self, site: ir.Op, firsts: Sequence[Index], turns_later: int) -> ir.Value:
        """`firsts` has each ring's first slot of the current turn."""
        code, ring = self.code, next(i for i, sites in enumerate(self.sites) if site in sites)
        later = turns_later * len(self.sites[ring]) + self.sites[ring].index(site)
        tile = code.index(self.rings[ring], self._slot(ring, firsts[ring], later))
        return tile if site.results[0].type.axes == (0, 1) else code.transpose(tile)

    def _fetch(
        self, turn: Index, position: int, firsts: Sequence[Index], state: list[ir.Value]
    ) -> list[ir.Value]:
        """Starts the copies of the step at `position` from this turn's start. `state` has the carried values
        of the turn that this step is in. Returns them for the step after it."""
        code, plan, body = self.code, self.plan, self.body
        turns_later, step = divmod(position, len(plan.steps))
        values, location = dict(code.values), code.location

        def copies() -> list[ir.Value]:
            code.values[body.params[0]] = (self.start + self.step * (turn + turns_later)).value
            code.values.update(zip((body.params[1 + i] for i in plan.carried), state))
            code.run_ops(plan.scalars)
            for site in plan.steps[step]:
                tile, code.location = self._tile(site, firsts, turns_later), site.location
                operands = (code[x] for x in site.operands)
                code.effect("copy", tile, *operands, writes=tile, why=site.attrs["why"], ahead=True)
            return [code[body.yields[i]] for i in plan.carried] if step == len(plan.steps) - 1 else state

        results = code.branch(self.turns > turn + turns_later, copies, lambda: state)
        code.values, code.location = values, location
        return results

    def emit(self) -> list[ir.Value]:
        code, plan, count = self.code, self.plan, len(self.op.results)
        initial = [code[x] for x in self.op.operands[3:]]
        state = [initial[i] for i in plan.carried]
        code.effect("barrier", pending=None)  # the rings may have been in use
        for position in range(self.ahead):
            if position:
                code.effect("barrier", pending=self.ahead - 1)
            state = self._fetch(0, position, [0] * len(self.rings), state)
        firsts = [code.int(0, uint32) for _ in self.rings]
        return code.loop(
            (0, self.turns, 1), [*initial, *state, *firsts], self._turn, **self.op.attrs | {"rolled": True}
        )[:count]

    def _turn(self, number: ir.Value, *carried: ir.Value) -> list[Operand]:
        code, plan, count, turn = self.code, self.plan, len(self.op.results), self.code.int(number)
        state, firsts = [*carried[count : -len(self.rings)]], [*map(code.int, carried[-len(self.rings) :])]
        code.values.update(zip(self.body.params, [(self.start + self.step * turn).value, *carried[:count]]))
        owed: int | None = None  # a step's copies are issued behind its first product
        for op in (op for op in self.body.ops if op not in plan.ends):
            if op in plan.starts:
                step = plan.starts.index(op)
                code.location = plan.steps[step][0].location
                code.effect("barrier", pending=self.ahead - 1)
                code.values.update((x.results[0], self._tile(x, firsts, 0)) for x in plan.steps[step])
                owed = step + self.ahead
            has_product = any(x.name == "mad" for x in nested(op))
            if op.name == "mad":
                code.run_ops([op])
            if has_product and owed is not None:
                state, owed = self._fetch(turn, owed, firsts, state), None
            if op.name != "mad":
                code.run_ops([op])
        if owed is not None:
            state = self._fetch(turn, owed, firsts, state)
        moved = [self._slot(i, first, len(self.sites[i])) for i, first in enumerate(firsts)]
        return [*(code[x] for x in self.body.yields), *state, *moved]


def schedules(program: ir.Program, written: Collection[ir.Value], most_ahead: int) -> Iterator[ir.Program]:
    """The program with ever shallower rings, and at last with none. A `stages` hint replaces `most_ahead`."""
    graph = Graph(program)
    plans = {op: plan for op in graph.ops if op.name == "for" and (plan := _plan(graph, op, written))}
    length = max((len(plan.steps) for plan in plans.values()), default=0)
    if hint := program.options.stages:
        most_ahead = min(hint - 1, 8) * length
    for ahead in range(most_ahead if plans else 0, -1, -1):
        rewritten = _Prefetch(program, plans if ahead else {}, ahead).rewrite()
        yield replace(pool_buffers(remove_dead_code(rewritten)), stages=1 + ahead)
