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
from jointmatrix.ir.analysis import PURE, Graph, inputs, is_matrix, nested, reach
from jointmatrix.ir.rewriting import Index, Int, Operand, Rewriter
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.facts import MAX_COORDINATE, Facts
from jointmatrix.passes.shared_memory import lifetime, pool_buffers
from jointmatrix.passes.slice_k import tile_bytes

_MOST_REGISTERS = 192  # for the matrices of a loop


@dataclass
class _Loop:
    """The stages of a loop's body that can be filled ahead of time."""

    steps: list[list[ir.Op]] = field(default_factory=list)
    starts: list[ir.Op] = field(default_factory=list)  # the statement that each step starts with
    ends: dict[ir.Op, int] = field(default_factory=dict)  # the last step that uses each stage
    scalars: list[ir.Op] = field(default_factory=list)  # the statements that give the stages' corners
    carried: list[int] = field(default_factory=list)  # which of the loop's values those need
    may_overrun: bool = False  # those statements do no harm in a turn past the last
    last_use: ir.Op | None = None  # of any stage
    leading: list[ir.Op] = field(default_factory=list)  # what the turn before does for the first product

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
    plan.last_use = max((last for _, last in lives.values()), key=graph.position.__getitem__)
    varying = set(body.params)
    for op in body.walk():
        varying.update(op.results if varying.intersection(inputs(op)) and op not in lives else ())
    plan.may_overrun = not any(
        x.name in ("get", "while", "for") or (x.name == "index" and x.operands[1] in varying)
        for op in plan.scalars
        for x in nested(op)
    )
    plan.leading = _leading(graph, loop, plan, varying)
    return plan


def _leading(graph: Graph, loop: ir.Op, plan: _Loop, varying: set[ir.Value]) -> list[ir.Op]:
    """The loads of a turn's first product, with the scalars that place them, if there are registers to make
    them before the last product of the turn before. No product then waits for a barrier and a load."""
    body, tiles = loop.regions[0], [site.results[0] for site in plan.steps[0]]
    products = [op for op in body.ops if op.name == "mad"]
    if not all(op.attrs["row"] for op in products):  # many lanes hold each operand of a scalar product
        return []
    if len(products) < 2 or graph.position[products[-1]] < graph.position[plan.last_use or loop]:
        return []
    before = [op for op in body.ops[: body.ops.index(products[0])] if not varying.intersection(op.results)]
    loads = [op for op in before if op.name == "load" and op.operands[0] in tiles]
    needed = reach((x for op in loads for x in op.operands[1:]), graph.sources)
    made = {x for op in body.walk() for x in op.results}
    alive = {x for x in inputs(loop) if x not in made and x not in loop.operands}
    alive |= {op.results[0] for op in products if graph.made_by(op.operands[2], "fill", "apply")}
    matrices = filter(is_matrix, [*alive, *2 * [op.results[0] for op in loads]])
    if sum(map(tile_bytes, matrices)) > 4 * _MOST_REGISTERS * graph.program.target.lanes:
        return []
    return [op for op in before if op in loads or needed.intersection(op.results)] if loads else []


class _Prefetch(Rewriter):
    def __init__(self, graph: Graph, plans: dict[ir.Op, _Loop], ahead: int) -> None:
        super().__init__(graph.program)
        self.graph, self.plans, self.ahead = graph, plans, ahead

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op in self.plans:
            return _Pipeline(self, op).emit()
        if op.name != "stage":
            return self.copy(op)
        tile = self.make("buffer", op.results[0].type, padded=False)
        self.fill(op, tile, self[op.operands[0]], ahead=False)
        return [tile]

    def fill(self, site: ir.Op, tile: ir.Value, array: ir.Value, ahead: bool) -> None:
        self.location, corner = site.location, (self[x] for x in site.operands[1:])
        attrs = {"why": site.attrs["why"], "ahead": ahead, "unit": site.attrs["unit"]}
        self.effect("copy", tile, array, *corner, writes=tile, **attrs)


class _Pipeline:
    """Emits one loop. `state` is the carried values of the turn that is being fetched, and `firsts` has each
    ring's first slot of the turn that runs."""

    def __init__(self, code: _Prefetch, op: ir.Op) -> None:
        self.code, self.op, self.body, self.plan = code, op, op.regions[0], code.plans[op]
        self.start, stop, self.step = (code.int(code[x]) for x in op.operands[:3])
        self.turns = code.turns(self.start, stop, self.step)
        self.sites = [*self.plan.rings().values()]
        self.depths = [self.plan.depth(sites, code.ahead) for sites in self.sites]
        self.rings = []
        for sites, depth in zip(self.sites, self.depths):
            kind, code.location = sites[0].results[0].type, sites[0].location
            ring = ir.Shared(kind.dtype, (depth, *kind.storage), (0, 1, 2))
            self.rings.append(code.make("buffer", ring, ordered=True, padded=bool(self.plan.leading)))
        code.location = op.location
        self.is_branchless = self.plan.may_overrun and all(site.attrs["unit"] for site in self.plan.ends)
        self.state = [code[op.operands[3 + i]] for i in self.plan.carried]
        self.firsts: Sequence[Index] = [0] * len(self.rings)

    def _slot(self, ring: int, later: int) -> Index:
        depth = self.depths[ring]
        slot = self.firsts[ring] + later % depth
        return slot % depth if isinstance(slot, int) else (slot >= depth).select(slot - depth, slot)

    def _tile(self, site: ir.Op, turns_later: int) -> ir.Value:
        ring = next(i for i, sites in enumerate(self.sites) if site in sites)
        later = turns_later * len(self.sites[ring]) + self.sites[ring].index(site)
        tile = self.code.index(self.rings[ring], self._slot(ring, later))
        return tile if site.results[0].type.axes == (0, 1) else self.code.transpose(tile)

    def _owed(self, position: int) -> list[tuple[ir.Op, int]]:
        """The stages of the step at `position` from a turn's start, and how many turns later that is."""
        turns_later, step = divmod(position, len(self.plan.steps))
        return [(site, turns_later) for site in self.plan.steps[step]]

    def _fetch(self, turn: Index, site: ir.Op, turns_later: int) -> None:
        code, plan, body = self.code, self.plan, self.body
        values, location, exists = dict(code.values), code.location, self.turns > turn + turns_later
        is_branchless = self.is_branchless and isinstance(turn, Int)

        def copy() -> list[ir.Value]:
            code.values[body.params[0]] = (self.start + self.step * (turn + turns_later)).value
            code.values.update(zip((body.params[1 + i] for i in plan.carried), self.state))
            code.run_ops(plan.scalars)
            array, axis = code[site.operands[0]], site.results[0].type.axes.index(1)
            if is_branchless:  # a turn past the last fills its slots with zeros
                array = code.make("slice", array.type, array, 0, exists.select(MAX_COORDINATE, 0), axis=axis)
            code.fill(site, self._tile(site, turns_later), array, ahead=True)
            return [code[body.yields[i]] for i in plan.carried] if site is plan.steps[-1][-1] else self.state

        self.state = copy() if is_branchless else code.branch(exists, copy, lambda: self.state)
        code.values, code.location = values, location

    def _barrier(self) -> None:
        self.code.effect("barrier", pending=self.code.ahead - 1)

    def _open(self, turns_later: int) -> list[ir.Value]:
        """Completes a turn's first step, and makes its leading loads."""
        code, values = self.code, dict(self.code.values)
        self._barrier()
        code.values.update((x.results[0], self._tile(x, turns_later)) for x in self.plan.steps[0])
        code.run_ops(self.plan.leading)
        loaded, code.values = [code[op.results[0]] for op in self.plan.leading if op.name == "load"], values
        return loaded

    def emit(self) -> list[ir.Value]:
        code, initial = self.code, [self.code[x] for x in self.op.operands[3:]]
        for position in range(code.ahead):
            if position:
                self._barrier()
            for owed in self._owed(position):
                self._fetch(0, *owed)
        carried = [*initial, *self.state, *(code.value(0, uint32) for _ in self.rings)]
        carried += self._open(0) if self.plan.leading else []
        results = code.loop((0, self.turns, 1), carried, self._turn, **self.op.attrs | {"rolled": True})
        if code.graph.around(self.op) or self.op is not [*code.plans][-1]:
            code.effect("barrier", pending=0)  # the rings are free again
        return results[: len(initial)]

    def _turn(self, number: ir.Value, *carried: ir.Value) -> list[Operand]:
        code, plan, turn, rest = self.code, self.plan, self.code.int(number), iter(carried)
        own, self.state, firsts = ([next(rest) for _ in x] for x in (self.op.results, self.state, self.rings))
        self.firsts, loaded = [*map(code.int, firsts)], [*rest]
        early = dict(zip((op for op in plan.leading if op.name == "load"), loaded))
        code.values.update(zip(self.body.params, [(self.start + self.step * turn).value, *own]))
        owed: list[tuple[ir.Op, int]] = []

        def pay(count: int) -> None:
            for _ in owed[:count]:
                self._fetch(turn, *owed.pop(0))

        for op in (op for op in self.body.ops if op not in plan.ends):
            if op in plan.starts:
                pay(len(owed))
                step = plan.starts.index(op)
                code.location = plan.steps[step][0].location
                if step or not plan.leading:
                    self._barrier()
                code.values.update((x.results[0], self._tile(x, 0)) for x in plan.steps[step])
                owed += self._owed(step + code.ahead)
            if op.name == "mad":  # the copies are spread among the products
                pay(1)
            elif any(x.name == "mad" for x in nested(op)):
                pay(len(owed))
            if op in early:
                code.values[op.results[0]] = early[op]
            else:
                code.run_ops([op])
            if op is plan.last_use:
                pay(len(owed))
                loaded = self._open(1) if plan.leading else []
        moved = [self._slot(i, len(sites)) for i, sites in enumerate(self.sites)]
        return [*(code[x] for x in self.body.yields), *self.state, *moved, *loaded]


def schedules(program: ir.Program, facts: Facts, most_ahead: int) -> Iterator[ir.Program]:
    """The program with ever shallower rings, and at last with none. Its `stages` replaces `most_ahead`."""
    graph, written = Graph(program), facts.written(program)
    plans = {op: plan for op in graph.ops if op.name == "for" and (plan := _plan(graph, op, written))}
    length = max((len(plan.steps) for plan in plans.values()), default=0)
    if hint := program.options.stages:
        most_ahead = min(hint - 1, 8) * length
    for ahead in range(most_ahead if plans else 0, -1, -1):
        rewritten = _Prefetch(graph, plans if ahead else {}, ahead).rewrite()
        yield replace(pool_buffers(remove_dead_code(rewritten)), stages=1 + ahead // max(1, length))
