"""Splits a program into a producer, which runs ahead and fills the rings, and the consumers that use them.

The producer is the program's slice that finds the tiles' corners. Both go through the same branches and
loops, so they claim the same slots in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import gcd
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.coordinates import MappedView
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.backends.nvidia.hopper.registers import shares
from jointmatrix.backends.nvidia.hopper.rings import CLUSTER, Member, Ring, Site
from jointmatrix.dtypes import int64, uint32, uint64
from jointmatrix.ir.analysis import CONTROL, Graph, nested
from jointmatrix.ir.rewriting import Int, Operand, Rewriter
from jointmatrix.isa.layouts import COL, LEAST_COPIED_BYTES, PANEL_BYTES
from jointmatrix.passes.dead_code import has_effect, remove_dead_code
from jointmatrix.passes.patches import Im2col, patches_of


class _Memory(NamedTuple):
    tiles: list[ir.Value]  # for each member
    full: ir.Value
    empty: ir.Value


class _Roles(Rewriter):
    """A ticket is twice its slot, plus the parity of its lap."""

    def __init__(self, producer: ir.Program, consumer: ir.Program, rings: Sequence[Ring]) -> None:
        super().__init__(consumer)
        self.producer, self.graph = producer, Graph(producer)
        self.workers = consumer.options.subgroups
        self.memory = {ring: self._allocate(ring) for ring in rings}
        self.gathers = any(ring.gathers for ring in rings)  # then a whole warpgroup produces
        self.number: Int
        self.next: dict[Ring, ir.Value] = {}

    def _allocate(self, ring: Ring) -> _Memory:
        tiles = []
        for member, site in zip(ring.members, ring.groups[0]):
            self.location = site.location
            tiles.append(self.shared((ring.depth, *member.storage), member.dtype))
        return _Memory(tiles, self.shared([ring.depth], uint64), self.shared([ring.depth], uint64))

    def run_body(self) -> None:
        self.location = self.program.location
        number = self.number = self.int(self.make("subgroup_id", ir.Scalar(int64)))
        for i, ring in enumerate(self.memory):
            initialise = partial(self.loop, (0, ring.depth, 1), [], partial(self._initialise, ring))
            self.branch(number.equals(i % self.workers), initialise)
        self.effect("cluster_barrier")
        self.branch(number < self.workers, partial(self._consume, number), partial(self._produce, number))

    def _initialise(self, ring: Ring, slot: ir.Value) -> None:
        copiers = WARPGROUP * ring.gathers
        self.effect("mbarrier_init", self.memory[ring].full, slot, arrivals=1 + copiers, copiers=copiers)
        arrivals = self.workers * (CLUSTER if ring.multicast else 1)
        self.effect("mbarrier_init", self.memory[ring].empty, slot, arrivals=arrivals)

    def _start(self, is_consumer: bool) -> None:
        if self.program.options.halved or (self.workers > WARPGROUP and not self.program.options.registers):
            count = shares(self.program)[is_consumer]
            self.effect("set_registers", count=count, grow=is_consumer)
        self.next = {ring: self.value(0, uint32) for ring in self.memory}

    def _consume(self, number: Int) -> None:
        self._start(is_consumer=True)
        takes_turns = any(op.name == "take_turn" for op in self.program.body.walk())
        if takes_turns:
            self.branch(number >= self.workers - WARPGROUP, lambda: self.effect("pass_turn"))
        self.run_ops(self.program.body.ops)
        if takes_turns:
            self.branch(number < WARPGROUP, lambda: self.effect("take_turn"))

    def _produce(self, number: Int) -> None:
        def produce() -> None:
            self.run_ops(self.producer.body.ops)
            # The neighbour's last releases land in this work-group's memory, which must still exist.
            for ring in (ring for ring in self.memory if ring.multicast):

                def drain(_: ir.Value, ticket: ir.Value) -> list[Int]:
                    self._wait_until_free(ring, self.int(ticket))
                    return [self._after(ring, self.int(ticket))]

                self._by_first(lambda: self.loop((0, ring.depth, 1), [self.next[ring]], drain, rolled=True))

        self._start(is_consumer=False)
        produce() if self.gathers else self.branch(number.equals(self.workers), produce)

    def _by_first(self, action: Callable[[], object]) -> None:
        """Of the producers."""

        def arm() -> None:
            action()

        self.branch(self.number.equals(self.workers), arm) if self.gathers else arm()

    def _after(self, ring: Ring, ticket: Int) -> Int:
        return (ticket >= 2 * ring.depth - 2).select(ticket & 1 ^ 1, ticket + 2)

    def _wait_until_free(self, ring: Ring, ticket: Int) -> None:
        self.effect("mbarrier_wait", self.memory[ring].empty, _slot(ticket), (ticket & 1 ^ 1).to(int64))

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name in CONTROL:
            claimed = dict.fromkeys(x.attrs["ring"] for x in nested(op) if x.name == "ring_claim")
            return self.copy_carrying(op, self.next, [*claimed])
        if not op.name.startswith("ring_"):
            return self.copy(op)
        ring = op.attrs["ring"]
        if op.name == "ring_claim":
            claim, self.next[ring] = self.next[ring], self._after(ring, self.int(self.next[ring])).value
            return [claim]
        ticket, memory = self.int(self[op.operands[0]]), self.memory[ring]
        if op.name == "ring_tile":
            tile = self.index(memory.tiles[op.attrs["member"]], _slot(ticket))
            return [tile if op.results[0].type.axes == (0, 1) else self.transpose(tile)]
        if op.name == "ring_wait":
            self.effect("mbarrier_wait", memory.full, _slot(ticket), (ticket & 1).to(int64))
            if ring.gathers:  # `wgmma` is to read what ordinary copies wrote
                self.effect("fence_shared", after_wait=True)
        elif op.name == "ring_release":
            attrs = {"cluster": ring.multicast, "after_loads": op.attrs["after_loads"]}
            self.effect("mbarrier_arrive", memory.empty, _slot(ticket), expect_bytes=0, **attrs)
        elif ring.gathers:
            self._wait_until_free(ring, ticket)
            self._by_first(partial(self._load, op, ring, ticket))
            self._gather(op, ring, ticket)
        else:

            def refill() -> None:
                self._wait_until_free(ring, ticket)
                self._load(op, ring, ticket)

            self._by_first(refill)
        return []

    def _sources(
        self, op: ir.Op, ring: Ring, ticket: Int, gathered: bool
    ) -> Iterator[tuple[Member, Site, ir.Value, list[ir.Value]]]:
        """Members, each with its site, its tile in the slot, and the view and corner that fill it."""
        for i, (member, site) in enumerate(zip(ring.members, op.attrs["sites"])):
            if member.gathered == gathered:
                self.location = site.location
                tile = self.index(self.memory[ring].tiles[i], _slot(ticket))
                yield member, site, tile, op.operands[1 + 3 * i : 4 + 3 * i]

    def _load(self, op: ir.Op, ring: Ring, ticket: Int) -> None:
        full, size = self.memory[ring].full, sum(x.bytes for x in ring.members if not x.gathered)
        self.effect("mbarrier_arrive", full, slot := _slot(ticket), expect_bytes=size, cluster=False)
        for member, site, tile, (view, *corner) in self._sources(op, ring, ticket, gathered=False):
            if patches_of(self.graph, view):
                self._load_pixels(tile, view, corner, full, slot)
                continue
            mapped = MappedView(self.graph, view, site.axis)
            at, attrs = mapped.coordinates(self, self.values, corner), mapped.attrs
            self.effect(
                "tma_load",
                tile,
                mapped.array,
                full,
                slot,
                *at,
                writes=tile,
                multicast=member.multicast,
                **attrs,
            )

    def _load_pixels(
        self, tile: ir.Value, view: ir.Value, corner: Sequence[ir.Value], full: ir.Value, slot: Int
    ) -> None:
        """In im2col mode. Each panel may belong to another tap."""
        im2col, cols = Im2col(self, self.graph, view), tile.type.shape[COL]
        (row, col), windows = im2col.corner([self[x] for x in corner]), im2col.windows
        box = tuple(x.value for x in (*windows.start, *windows.overhang, *windows.stride))
        pixel = im2col.pixel(row)
        for left in range(0, cols, gcd(cols, PANEL_BYTES // tile.type.dtype.itemsize)):
            down, across, channel = im2col.tap(col + left)
            at = (x.to(int64) for x in (*pixel, channel, down, across))
            self.effect(
                "tma_load_pixels", tile, im2col.image, full, slot, *at, writes=tile, box=box, left=left
            )

    def _gather(self, op: ir.Op, ring: Ring, ticket: Int) -> None:
        for _, site, tile, source in self._sources(op, ring, ticket, gathered=True):
            tile = tile if site.axis == COL else self.transpose(tile)
            attrs = {"why": site.why, "ahead": True, "unit": site.unit, "by_producers": True}
            self.effect("copy", tile, *(self[x] for x in source), writes=tile, **attrs)
        stores = any(site.why and site.unit < LEAST_COPIED_BYTES for site in op.attrs["sites"])
        self.effect("mbarrier_arrive_after_copies", self.memory[ring].full, _slot(ticket), stores=stores)


def _slot(ticket: Int) -> Int:
    return (ticket // 2).to(int64)


def producer_of(program: ir.Program) -> ir.Program:
    def is_needed(op: ir.Op) -> bool:
        return op.name == "ring_fill" or (op.name == "stop" and not op.attrs["by_lane"])

    return remove_dead_code(Rewriter(program).rewrite(), is_needed)


def consumer_of(program: ir.Program) -> ir.Program:
    return remove_dead_code(Rewriter(program).rewrite(), lambda op: has_effect(op) and op.name != "ring_fill")


def join_roles(producer: ir.Program, consumer: ir.Program, rings: Sequence[Ring]) -> ir.Program:
    """The consumers keep their numbers, and the producer is the first of a warpgroup after them."""
    workers, cluster = consumer.options.subgroups, CLUSTER if any(x.multicast for x in rings) else 1
    options = replace(consumer.options, subgroups=workers + WARPGROUP, workers=workers, cluster=cluster)
    return replace(remove_dead_code(_Roles(producer, consumer, rings).rewrite()), options=options)
