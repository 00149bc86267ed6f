"""mbarriers and the cluster barrier.

An mbarrier is a counter of the vector clocks: its number of completed phases. A program is right only if each
arrival and each wait meets the same phase in every schedule, and that is what is checked.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.checker.arrays import check_range, record
from jointmatrix.backends.checker.groups import Cluster, SubGroup, Suspending, Wait, WorkGroup
from jointmatrix.backends.checker.interpreter import operation
from jointmatrix.backends.checker.memory import View
from jointmatrix.backends.checker.ordering import NEVER, Actor, Clock, join, knows
from jointmatrix.backends.checker.races import WRITE
from jointmatrix.errors import KernelFault, Location

_CLUSTER_BARRIERS = "cluster barriers"  # the counter of those that have been passed
_NEIGHBOURS = {"the cluster's barrier has been waited for": 1}


@dataclass(eq=False)
class MBarrier:
    name: str
    counter: str  # in the clocks; two arrays may have one name
    group: WorkGroup
    arrivals: int  # in each phase
    creator: SubGroup
    visible: Clock  # what others must know to use it
    phase: int = 0
    completed: Clock = field(default_factory=dict)  # what the end of the last phase knew
    # Of the current phase:
    arrived: list[Clock] = field(default_factory=list)
    landed: list[Clock] = field(default_factory=list)  # the clocks at which its loads were started
    bytes_due: int = 0
    passed: list[tuple[Actor, Location]] = field(default_factory=list)  # the waits that it let through
    # The last load, and arrival from a neighbour, by the work-groups that must outlive them.
    incoming: dict[tuple[WorkGroup, str], tuple[Clock, str, Location]] = field(default_factory=dict)

    @property
    def marks(self) -> Clock:
        """Known to whoever has seen the current phase end."""
        return {self.counter: self.phase + 1}

    def arrive(self, sub: SubGroup, op: ir.Op, clock: Clock, expect_bytes: int) -> None:
        self._check_phase(sub, op, "arrival")
        if len(self.arrived) == self.arrivals:
            message = f"too many arrivals at {self.name}: {sub.name} exceeds the {self.arrivals} of a phase"
            raise KernelFault(message, op.location)
        if sub.group is not self.group:
            self.incoming[self.group, "arrival"] = self.marks, sub.name, op.location
        self.arrived.append(clock)
        self.bytes_due += expect_bytes
        self._advance()

    def receive(self, sub: SubGroup, op: ir.Op, clock: Clock, size: int) -> None:
        """Counts the bytes of a load."""
        self._check_phase(sub, op, "load")
        self.incoming[self.group, "load"] = self.marks, sub.name, op.location
        self.landed.append(clock)
        self.bytes_due -= size
        self._advance()

    def _check_phase(self, sub: SubGroup, op: ir.Op, what: str) -> None:
        if sub.clock.get(self.counter, 0) < self.phase:
            raise KernelFault(
                f"too many arrivals or bytes at {self.name}: this {what} by {sub.name} may count for phase "
                f"{self.phase - 1} or {self.phase}, as nothing orders it after the end of the first",
                op.location,
            )

    def _advance(self) -> None:
        cluster = self.group.cluster
        cluster.changes += 1
        if len(self.arrived) < self.arrivals or self.bytes_due:
            return
        self.completed = join([*self.arrived, *self.landed, self.marks])
        for waiter, location in self.passed:
            if not knows(self.completed, waiter.marks):
                raise self.lapped(waiter.name, location, self.phase)
        self.phase += 1
        self.arrived, self.landed, self.passed = [], [], []

    def lapped(self, who: str, location: Location, phase: int) -> KernelFault:
        return KernelFault(
            f"the wait by {who} can be lapped: nothing keeps phase {phase} of {self.name} from ending first, "
            "which flips the parity that it waits for",
            location,
        )


class MBarriers:
    """Those of one cluster, by work-group and address."""

    def __init__(self) -> None:
        self.all: dict[tuple[WorkGroup, int], MBarrier] = {}
        self.ready: set[WorkGroup] = set()  # those that have passed a `cluster_barrier`

    def finish(self, cluster: Cluster) -> None:
        known = {group: join(sub.clock for sub in group.subgroups) for group in cluster.groups}
        for barrier in self.all.values():
            for (group, what), (marks, who, location) in barrier.incoming.items():
                if not knows(known[group], marks):
                    raise KernelFault(
                        f"{group.name} may end before this {what} by {who} reaches {barrier.name}; "
                        "wait for that phase first",
                        location,
                    )


def _address(sub: SubGroup, op: ir.Op, barriers: View, index: Any) -> int:
    check_range(sub, op, barriers, [index])
    return int(barriers.storage.address + barriers.storage.offset(barriers.key([index])))


def find(sub: SubGroup, op: ir.Op, group: WorkGroup, barriers: View, index: Any) -> MBarrier:
    """The mbarrier at that place in `group`."""
    known, key = sub.cluster.extension(MBarriers).all, (group, _address(sub, op, barriers, index))
    barrier = known.get(key)
    is_there = group is sub.group or knows(sub.clock, _NEIGHBOURS)
    if not (barrier and is_there) or (sub is not barrier.creator and not knows(sub.clock, barrier.visible)):
        raise KernelFault(
            f"{sub.name} uses the mbarrier {barriers.storage.element(barriers.key([index]))} of {group.name} "
            "before its init is visible; call mbarrier_init, then cluster_barrier",
            op.location,
        )
    return barrier


@operation("cluster_barrier")
def _cluster_barrier(sub: SubGroup, op: ir.Op) -> Suspending[None]:
    is_local = op.attrs.get("local", False)
    yield from sub.meet(op, sub.group.subgroups if is_local else sub.cluster.subgroups, None)
    sub.acquire(
        {_CLUSTER_BARRIERS: sub.clock.get(_CLUSTER_BARRIERS, 0) + 1} | ({} if is_local else _NEIGHBOURS)
    )
    sub.cluster.extension(MBarriers).ready.add(sub.group)
    sub.cluster.changes += 1


@operation("cluster_wait")
def _cluster_wait(sub: SubGroup, op: ir.Op) -> Suspending[None]:
    ready = sub.cluster.extension(MBarriers).ready
    yield Wait(lambda: len(ready) == len(sub.cluster.groups), "for the rest of its cluster", op.location)
    sub.acquire(_NEIGHBOURS)


@operation("mbarrier_init")
def _init(sub: SubGroup, op: ir.Op, barriers: View, index: Any) -> None:
    address, storage, key = _address(sub, op, barriers, index), barriers.storage, barriers.key([index])
    remedy = "an mbarrier is initialised once, and then only used as one"
    record(sub, op, WRITE, Actor(sub.name, sub.cluster.number, sub.clock, NEVER, remedy), storage, key)
    name, counter = (f"{label} of {sub.group.name}" for label in (storage.element(key), address))
    visible = {_CLUSTER_BARRIERS: sub.clock.get(_CLUSTER_BARRIERS, 0) + 1}
    barrier = MBarrier(name, counter, sub.group, op.attrs["arrivals"], sub, visible)
    sub.cluster.extension(MBarriers).all[sub.group, address] = barrier


@operation("mbarrier_arrive")
def _arrive(sub: SubGroup, op: ir.Op, barriers: View, index: Any) -> None:
    clock = sub.release()
    for group in sub.cluster.groups if op.attrs["cluster"] else [sub.group]:
        barrier = find(sub, op, group, barriers, index)
        barrier.arrive(sub, op, clock, op.attrs["expect_bytes"])


@operation("mbarrier_arrive_after_copies")
def _arrive_after_copies(sub: SubGroup, op: ir.Op, barriers: View, index: Any) -> None:
    barrier = find(sub, op, sub.group, barriers, index)
    while sub.group.producers_copies:
        sub.group.producers_copies.pop().marks = barrier.marks
    barrier.arrive(sub, op, sub.release(), 0)


@operation("mbarrier_wait")
def _wait(sub: SubGroup, op: ir.Op, barriers: View, index: Any, parity: Any) -> Suspending[None]:
    barrier = find(sub, op, sub.group, barriers, index)
    # The earliest phase in which the wait can pass, whatever this schedule has completed by now.
    phase = sub.clock.get(barrier.counter, 0)
    phase += phase % 2 == int(parity) % 2
    if barrier.phase < phase:
        reason = f"for phase {phase - 1} of {barrier.name} to end"
        yield Wait(lambda: barrier.phase >= phase, reason, op.location)
    if barrier.phase > phase:
        raise barrier.lapped(sub.name, op.location, phase)
    sub.acquire(barrier.completed)
    barrier.passed.append((sub.actor, op.location))
