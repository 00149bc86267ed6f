"""Gives each staged tile a ring of slots that TMA fills. `roles.py` lowers these operations.

ring_claim [ring]                           a ticket for the ring's next slot
ring_fill(ticket, *(array, row, col)) [ring, sites]
                                            the producer waits until the slot is free, and loads it
ring_wait(ticket) [ring]                    the consumers wait until it is full
ring_tile(ticket) [ring, member]            one of its tiles
ring_release(ticket) [ring, by_product]     they have read it; with `by_product`, once `wgmma` has ended
                     [after_loads]          as for `mbarrier_arrive`
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.dtypes import DType, uint32
from jointmatrix.errors import Location
from jointmatrix.ir.analysis import CONTROL, PURE, Graph, deciders
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.passes.patches import patches_of
from jointmatrix.passes.shared_memory import are_apart, lifetime, span, uses
from jointmatrix.passes.stage import SWIZZLE_ROWS

CLUSTER = 2
_MOST_TURNS, _MOST_SLOTS = 8, 16
_MBARRIER_BYTES = 16  # of a slot's two
_TICKET = ir.Scalar(uint32)
# What may stand between the first use of a slot and its product.
_BETWEEN = PURE - {"mad", *CONTROL} | {"stage", "load", "get"}
_LOOPS = ("for", "while")


class Member(NamedTuple):
    dtype: DType
    storage: tuple[int, ...]
    multicast: bool
    gathered: bool  # the producer's lanes copy it, since TMA cannot

    @property
    def bytes(self) -> int:
        return self.storage[0] * self.storage[1] * self.dtype.itemsize


class Site(NamedTuple):
    location: Location  # of the user's load
    axis: int  # of its tile, along which memory runs
    why: str | None  # it is gathered
    unit: int | None  # the bytes that are copied at once


@dataclass(eq=False)
class Ring:
    """Tiles that are first and last used together share a slot, and slots of one form share a ring."""

    name: str
    members: tuple[Member, ...]
    groups: list[list[ir.Op]] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)
    depth: int = 1
    per_turn: int = 1  # the slots that one turn of a loop takes
    is_hot: bool = False  # an innermost loop takes them
    most: int = 1  # that are of any use

    @property
    def slot_bytes(self) -> int:
        return sum(member.bytes for member in self.members)

    @property
    def multicast(self) -> bool:
        return any(member.multicast for member in self.members)

    @property
    def gathers(self) -> bool:
        return any(member.gathered for member in self.members)


def mark_multicast(program: ir.Program) -> bool:
    """Marks the stages that two work-groups with neighbouring tiles both fill, alike and as often."""
    graph = Graph(program)
    (loop,) = (op for op in graph.ops if op.name == "tiles")
    corner = loop.regions[0].params[: len(deciders(loop))]
    differing = {corner[-2 if len(loop.attrs["tile"]) > 1 else -1]}
    differing |= {op.results[0] for op in graph.ops if op.name == "group_id"}
    stages = [op for op in graph.ops if op.name == "stage" and loop in graph.around(op)]
    for op in stages:
        halves = op.results[0].type.storage[0] % (CLUSTER * SWIZZLE_ROWS) == 0
        is_plain = not op.attrs["why"] and not patches_of(graph, op.operands[0])
        op.attrs["multicast"] = halves and is_plain and not graph.needs(op) & differing
    return any(op.attrs["multicast"] for op in stages)


def _next_product(graph: Graph, op: ir.Op) -> ir.Op | None:
    """The first that is sure to run from `op` on, in the same turn. A load has ended once that has."""
    ops = graph.home[op].ops
    return next((x for x in ops[ops.index(op) :] if x.name == "wgmma"), None)


def _lifetime(graph: Graph, sites: Sequence[ir.Op]) -> tuple[ir.Op, ir.Op]:
    firsts, lasts = zip(*(lifetime(graph, op) for op in sites))
    return min(firsts, key=graph.position.__getitem__), max(lasts, key=graph.position.__getitem__)


def _release(graph: Graph, sites: Sequence[ir.Op]) -> dict[str, bool]:
    """What it waits for."""
    end = span(graph, *_lifetime(graph, sites)).stop
    products = [_next_product(graph, op) for site in sites for op in uses(graph, site.results[0])]
    are_covered = [op is not None and graph.position[op] < end for op in products]
    return {"by_product": any(are_covered), "after_loads": not all(are_covered)}


def _groups(graph: Graph) -> list[list[ir.Op]]:
    """The stages that share a slot. Those that are only read into registers, on the way to a product, join
    that product's, since each slot costs a wait and an arrival. Vectors join only a turn's first product: a
    later one's wait may yet move."""
    by_life: dict[tuple[ir.Op, ir.Op], list[ir.Op]] = defaultdict(list)
    for op in (op for op in graph.ops if op.name == "stage"):
        by_life[lifetime(graph, op)].append(op)
    openers = {first: sites for (first, _), sites in by_life.items() if first.name == "wgmma"}
    for first, last in [*by_life]:
        ops = graph.home[first].ops
        ahead = (op for op in ops[ops.index(first) :] if op.name not in _BETWEEN)
        product = next(ahead, None)
        is_first = not any(op.name == "wgmma" for op in ops[: ops.index(first)])
        is_vector = any(1 in op.results[0].type.shape for op in by_life[first, last])
        if (
            (is_first or not is_vector)
            and product in openers
            and graph.position[last] < graph.position[product]
        ):
            openers[product] += by_life.pop((first, last))
    return [sorted(sites, key=graph.position.__getitem__) for sites in by_life.values()]


def find_rings(graph: Graph) -> list[Ring]:
    groups = _groups(graph)
    rings: list[Ring] = []
    for sites in groups:
        types, mine = [op.results[0].type for op in sites], span(graph, *_lifetime(graph, sites))
        members = tuple(
            Member(x.dtype, x.storage, op.attrs.get("multicast", False), bool(op.attrs["why"]))
            for x, op in zip(types, sites)
        )
        free = (x for x in rings if x.members == members and all(are_apart(mine, y) for y in x.spans))
        if not (ring := next(free, None)):
            rings.append(ring := Ring(f"ring{len(rings)}", members))
        ring.groups.append(sites)
        ring.spans.append(mine)

    loops = {x: [op for op in graph.around(x) if op.name in _LOOPS] for sites in groups for x in sites}
    outer = {op for around in loops.values() for op in around[1:]}
    turns = graph.program.options.stages or _MOST_TURNS
    for ring in rings:
        nearest = [next(iter(loops[sites[0]]), None) for sites in ring.groups]
        ring.per_turn = max(Counter(nearest).values())
        ring.is_hot = any(op and op not in outer for op in nearest)
        ring.most = min(_MOST_SLOTS, ring.per_turn * (turns if ring.is_hot else min(turns, 1 + any(nearest))))
    return rings


def deepen(rings: Sequence[Ring], room: int) -> None:
    """Shares out `room` bytes. A ring of an outer loop grows once the inner ones have three turns."""
    for ring in rings:
        ring.depth = 1
    room -= sum(ring.slot_bytes + _MBARRIER_BYTES for ring in rings)
    while growing := [x for x in rings if x.depth < x.most and x.slot_bytes + _MBARRIER_BYTES <= room]:
        ring = min(growing, key=lambda x: x.depth / x.per_turn * (1 if x.is_hot else 3))
        ring.depth += 1
        room -= ring.slot_bytes + _MBARRIER_BYTES


def stage_count(rings: Sequence[Ring]) -> int:
    return min((-(ring.depth // -ring.per_turn) for ring in rings if ring.is_hot), default=1)


class _Slots(Rewriter):
    def __init__(self, graph: Graph, rings: Sequence[Ring]) -> None:
        super().__init__(graph.program)
        self.graph = graph
        self.opening: dict[ir.Op, list[tuple[Ring, list[ir.Op]]]] = defaultdict(list)
        self.closing: dict[ir.Op, list[tuple[Ring, list[ir.Op]]]] = defaultdict(list)
        self.filling: dict[ir.Op, list[tuple[Ring, list[ir.Op]]]] = defaultdict(list)
        self.tickets: dict[ir.Op, ir.Value] = {}
        for ring in rings:
            for sites in ring.groups:
                first, last = _lifetime(graph, sites)
                # Only by its last tile's first use are all the corners known.
                known = max((lifetime(graph, op)[0] for op in sites), key=graph.position.__getitem__)
                self.filling[known].append((ring, sites))
                self.opening[first].append((ring, sites))
                self.closing[last].append((ring, sites))

    def visit(self, op: ir.Op) -> Sequence[Operand] | None:
        if op.name == "stage":
            return None
        for ring, sites in self.opening[op]:
            self.location = sites[0].location
            ticket = self.tickets[sites[0]] = self.make("ring_claim", _TICKET, ring=ring)
            self.effect("ring_wait", ticket, ring=ring)
            for i, (tile,) in enumerate(site.results for site in sites):
                self.values[tile] = self.make("ring_tile", tile.type, ticket, ring=ring, member=i)
        for ring, sites in self.filling[op]:
            self.location, sources = sites[0].location, (self[x] for site in sites for x in site.operands)
            described = tuple(
                Site(x.location, x.results[0].type.axes.index(1), x.attrs["why"], x.attrs["unit"])
                for x in sites
            )
            self.effect("ring_fill", self.tickets[sites[0]], *sources, ring=ring, sites=described)
        self.location = op.location
        results = self.copy(op)
        for ring, sites in self.closing[op]:
            self.location = sites[0].location
            self.effect("ring_release", self.tickets[sites[0]], ring=ring, **_release(self.graph, sites))
        return results


def use_rings(graph: Graph, rings: Sequence[Ring]) -> ir.Program:
    """A slot is claimed just before its first use, and released just after its last."""
    return _Slots(graph, rings).rewrite()
