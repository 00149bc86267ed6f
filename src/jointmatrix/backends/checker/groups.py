"""The state of a running cluster, its work-groups and their sub-groups."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from jointmatrix import ir
from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.checker.memory import Storage
from jointmatrix.backends.checker.ordering import Actor, Clock, join
from jointmatrix.backends.checker.races import LaneAccess, Shadow
from jointmatrix.backends.interface import Grid
from jointmatrix.errors import Location

T = TypeVar("T")


class Wait(NamedTuple):
    """What a suspended sub-group yields to the scheduler."""

    is_over: Callable[[], bool]
    reason: str
    location: Location


Suspending = Generator[Wait, None, T]


class Extension(Protocol):
    """What a vendor's operations keep for one cluster."""

    def finish(self, cluster: Cluster) -> None:
        """Checks what the cluster leaves undone."""


E = TypeVar("E", bound=Extension)


@dataclass(eq=False)
class Cluster:
    program: ir.Program
    grid: Grid
    number: int
    shadows: dict[Storage, Shadow]  # of the arrays that are watched
    groups: list[WorkGroup] = field(default_factory=list)
    changes: int = 0  # counts whatever could end another sub-group's spinning
    meetings: dict[tuple[str, SubGroup], list[Any]] = field(default_factory=dict)
    extensions: dict[type, Any] = field(default_factory=dict)

    @property
    def subgroups(self) -> list[SubGroup]:
        return [sub for group in self.groups for sub in group.subgroups]

    def extension(self, kind: type[E]) -> E:
        if kind not in self.extensions:
            self.extensions[kind] = kind()
        found: E = self.extensions[kind]
        return found

    def finish(self) -> None:
        for extension in self.extensions.values():
            extension.finish(self)
        # Its parts refer to each other, so their memory would otherwise wait for the garbage collector.
        for group in self.groups:
            for sub in group.subgroups:
                sub.values.clear()
            group.shared.clear()
        self.shadows.clear()


class WorkGroup:
    def __init__(self, cluster: Cluster, position: Grid) -> None:
        self.cluster, self.position = cluster, position
        axes = max((axis + 1 for axis, size in enumerate(cluster.grid) if size > 1), default=1)
        self.name = f"work-group {position[0] if axes == 1 else position[:axes]}"
        self.shared: dict[int, Storage] = {}  # by offset
        self.copies: list[list[Actor]] = [[]]  # those in flight, split at each barrier
        self.producers_copies: list[Actor] = []  # those that no mbarrier awaits yet
        self.subgroups = [SubGroup(self, index) for index in range(cluster.program.options.subgroups)]

    def shared_array(self, name: str, offset: int, geometry: Geometry) -> Storage:
        if offset not in self.shared:
            data = np.zeros(geometry.shape, geometry.dtype.numpy)
            self.shared[offset] = storage = Storage(name, offset, geometry, data, shared=True)
            self.cluster.shadows[storage] = Shadow([storage])
        return self.shared[offset]


@dataclass(eq=False)
class Lanes:
    """The elements of an `apply`, or iterations of a `parallel`, that a sub-group runs all at once."""

    actor: Actor
    describe: Callable[[int], str]
    mask: NDArray[np.bool_]  # those that control flow has led here
    logs: dict[Shadow, list[LaneAccess]] = field(default_factory=dict)


class SubGroup:
    def __init__(self, group: WorkGroup, index: int) -> None:
        self.group, self.cluster, self.index = group, group.cluster, index
        self.name = f"sub-group {index} of {group.name}"
        self.values: dict[ir.Value, Any] = {}
        self.lanes: Lanes | None = None
        self.actor = Actor(self.name, self.cluster.number, {self.name: 1}, {self.name: 1})

    @property
    def clock(self) -> Clock:
        return self.actor.clock

    def acquire(self, clock: Clock) -> None:
        """What it does from now on comes after all that `clock` knows."""
        self.actor = Actor(self.name, self.cluster.number, join((self.clock, clock)), self.actor.marks)

    def release(self) -> Clock:
        """A clock that knows what it has done so far, and nothing that it does later."""
        clock = self.clock
        marks = {self.name: clock[self.name] + 1}
        self.actor = Actor(self.name, self.cluster.number, {**clock, **marks}, marks)
        return clock

    def meet(self, op: ir.Op, members: Sequence[SubGroup], gift: T) -> Suspending[list[T]]:
        """Waits until all `members` reach such an operation, and returns what each brought.

        This alone orders nothing. The last to arrive goes on first.
        """
        meetings, key = self.cluster.meetings, (op.name, members[0])
        gifts = meetings.setdefault(key, [])
        gifts.append(gift)
        self.cluster.changes += len(members) > 1
        if len(gifts) == len(members):
            del meetings[key]
        else:
            yield Wait(lambda: len(gifts) == len(members), f"for the others to reach {op.name}", op.location)
        return gifts
