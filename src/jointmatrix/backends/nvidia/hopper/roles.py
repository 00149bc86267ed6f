"""Splits a program into a producer, which runs ahead and fills the rings, and the consumers that use them.

The producer is the program's slice that finds the tiles' corners. Both go through the same branches and
loops, so they claim the same slots in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.coordinates import MappedView
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.backends.nvidia.hopper.registers import REGISTERS
from jointmatrix.backends.nvidia.hopper.rings import CLUSTER, Ring
from jointmatrix.dtypes import int64, uint32, uint64
from jointmatrix.ir.analysis import CONTROL, Graph, nested
from jointmatrix.ir.rewriting import Int, Operand, Rewriter
from jointmatrix.passes.dead_code import has_effect, remove_dead_code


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
        self.next: dict[Ring, ir.Value] = {}

    def _allocate(self, ring: Ring) -> _Memory:
        tiles = []
        for member, site in zip(ring.members, ring.groups[0]):
            self.location = site.location
            tiles.append(self.shared((ring.depth, *member.storage), member.dtype))
        return _Memory(tiles, self.shared([ring.depth], uint64), self.shared([ring.depth], uint64))

    def run_body(self) -> None:
        self.location = self.program.location
        number = self.int(self.make("subgroup_id", ir.Scalar(int64)))
        for i, ring in enumerate(self.memory):
            initialise = partial(self.loop, (0, ring.depth, 1), [], partial(self._initialise, ring))
            self.branch(number.equals(i % self.workers), initialise)
        self.effect("cluster_barrier")
        self.branch(number < self.workers, partial(self._consume, number), partial(self._produce, number))

    def _initialise(self, ring: Ring, slot: ir.Value) -> None:
        self.effect("mbarrier_init", self.memory[ring].full, slot, arrivals=1)
        arrivals = self.workers * (CLUSTER if ring.multicast else 1)
        self.effect("mbarrier_init", self.memory[ring].empty, slot, arrivals=arrivals)

    def _start(self, is_consumer: bool) -> None:
        if self.workers > WARPGROUP:
            count = REGISTERS[self.workers // WARPGROUP][is_consumer]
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

                self.loop((0, ring.depth, 1), [self.next[ring]], drain, rolled=True)

        self._start(is_consumer=False)
        self.branch(number.equals(self.workers), produce)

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
        elif op.name == "ring_release":
            self.effect(
                "mbarrier_arrive", memory.empty, _slot(ticket), expect_bytes=0, cluster=ring.multicast
            )
        else:
            self._fill(op, ring, ticket)
        return []

    def _fill(self, op: ir.Op, ring: Ring, ticket: Int) -> None:
        memory, slot = self.memory[ring], _slot(ticket)
        self._wait_until_free(ring, ticket)
        self.effect("mbarrier_arrive", memory.full, slot, expect_bytes=ring.slot_bytes, cluster=False)
        for i, (member, site) in enumerate(zip(ring.members, op.attrs["sites"])):
            (view, *corner), self.location = op.operands[1 + 3 * i : 4 + 3 * i], site.location
            mapped, tile = MappedView(self.graph, view, site.axis), self.index(memory.tiles[i], slot)
            at, attrs = (
                mapped.coordinates(self, self.values, corner),
                {"multicast": member.multicast, **mapped.attrs},
            )
            self.effect("tma_load", tile, mapped.array, memory.full, slot, *at, writes=tile, **attrs)


def _slot(ticket: Int) -> Int:
    return (ticket // 2).to(int64)


def producer_of(program: ir.Program) -> ir.Program:
    return remove_dead_code(Rewriter(program).rewrite(), lambda op: op.name == "ring_fill")


def consumer_of(program: ir.Program) -> ir.Program:
    return remove_dead_code(Rewriter(program).rewrite(), lambda op: has_effect(op) and op.name != "ring_fill")


def join_roles(producer: ir.Program, consumer: ir.Program, rings: Sequence[Ring]) -> ir.Program:
    """The consumers keep their numbers, and the producer is the first of a warpgroup after them."""
    workers, cluster = consumer.options.subgroups, CLUSTER if any(x.multicast for x in rings) else 1
    options = replace(consumer.options, subgroups=workers + WARPGROUP, workers=workers, cluster=cluster)
    return replace(remove_dead_code(_Roles(producer, consumer, rings).rewrite()), options=options)
