"""Happens-before, by vector clocks. A verdict therefore holds for every schedule, not just the one run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

# How far each of some counters is known to have got: a sub-group's ticks, an mbarrier's phases, and so on.
# A clock is never changed, so keeping one costs nothing.
Clock = Mapping[str, int]

NEVER: Clock = {"never": 1}


def join(clocks: Iterable[Clock]) -> Clock:
    """What any of them knows."""
    joined: dict[str, int] = {}
    for clock in clocks:
        for counter, count in clock.items():
            if count > joined.get(counter, 0):
                joined[counter] = count
    return joined


def common(clocks: Sequence[Clock]) -> Clock:
    """What all of them know."""
    return {counter: min(clock.get(counter, 0) for clock in clocks) for counter in clocks[0]}


def knows(clock: Clock, marks: Clock) -> bool:
    return all(clock.get(counter, 0) >= count for counter, count in marks.items())


def fenced(marks: Clock) -> Clock:
    """The marks that say that the same sub-groups have since passed a proxy fence."""
    return {f"{counter}, fenced": count for counter, count in marks.items()}


@dataclass(eq=False, slots=True)
class Actor:
    """Whatever accesses memory: a sub-group between two synchronisations, a copy in flight, and so on."""

    name: str
    cluster: int
    clock: Clock  # what came before it
    marks: Clock  # what one must know to come after it
    remedy: str = "put a barrier between the two accesses"
    proxy: bool = False  # it sees ordinary writes only once their writers have fenced

    def pdl_wait(self, other: Actor) -> bool:
        return other is self or knows(self.clock, other.marks)
