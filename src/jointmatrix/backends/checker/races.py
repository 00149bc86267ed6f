"""Shadow memory: who last touched each element, and whether the next access is ordered after them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jointmatrix.backends.checker.memory import Key, Storage
from jointmatrix.backends.checker.ordering import Actor, fenced, knows
from jointmatrix.errors import KernelFault, Location

READ, WRITE, ATOMIC = "read", "write", "atomic update"
REPEATED_WRITE = "write of a tile that may overlap its neighbour"  # with the same bits, so two do not race
LANES_REMEDY = "elements and iterations run in no fixed order; give each its own element, or use atomics"


class UnwrittenRead(KernelFault):
    """A read of shared memory that may yet turn out to race with its write."""


class Access(NamedTuple):
    kind: str
    actor: Actor
    location: Location
    partial: bool = False  # it sets some bits of a byte, which need not have been written before
    remedy: str | None = None  # for a race with another that has the same one, where no barrier could help


class History(NamedTuple):
    """All that a later access to a cell must be ordered after."""

    write: Access | None = None
    since: tuple[Access, ...] = ()  # reads and atomics, none of which follows another of its kind

    @property
    def is_written(self) -> bool:
        return self.write is not None or any(access.partial for access in self.since)

    def conflict(self, access: Access) -> tuple[Access, str] | None:
        """An access that races with this one, and the remedy."""
        actor = access.actor
        for earlier in (self.write, *self.since):
            if earlier is None or earlier.kind == access.kind != WRITE:
                continue
            if earlier.actor.cluster != actor.cluster:
                return earlier, "nothing orders two work-groups; give each its own elements, or use atomics"
            if not actor.pdl_wait(earlier.actor):
                return earlier, (earlier.remedy == access.remedy and access.remedy) or earlier.actor.remedy
            needs_fence = actor.proxy and not earlier.actor.proxy and earlier.kind != READ
            if needs_fence and not knows(actor.clock, fenced(earlier.actor.marks)):
                return earlier, "the writer must call fence_shared in between"
        return None

    def after(self, access: Access) -> History:
        if access.kind == WRITE:
            return History(access)
        actor = access.actor
        # Nothing can follow an access by a cluster that has ended, so one of each kind stands for all.
        ended = {old.kind: old for old in self.since if old.actor.cluster != actor.cluster}
        running = [
            old
            for old in self.since
            if old.actor.cluster == actor.cluster
            and not (old.kind == access.kind and actor.pdl_wait(old.actor))
        ]
        return History(self.write, (*ended.values(), *running, access))


def race(element: str, accesses: Sequence[tuple[str, str, Location]], remedy: str) -> KernelFault:
    """Each access is its kind, who makes it, and where."""
    (kind, who, location), (later_kind, later_who, later_location) = accesses
    return KernelFault(
        f"race on {element}: {remedy}.\n"
        f"One is the {kind} by {who}:\n{location}\nThe other is the {later_kind} by {later_who}:",
        later_location,
    )


class Shadow:
    """Watches a run of memory that one or more arrays lie in.

    A cell is the largest unit that no element straddles. It holds the number of a history, which the cells of
    a tile share, so an access costs one check for each distinct history, not for each element.
    """

    def __init__(self, storages: Sequence[Storage]) -> None:
        spans = [_span(storage) for storage in storages]
        self.start, end = min(low for low, _ in spans), max(high for _, high in spans)
        self.unit = gcd(*(step for storage in storages for step in self._steps(storage)))
        cells = np.zeros((end - self.start) // self.unit, np.int32)
        self.cells = {storage: self._view(cells, storage) for storage in storages}
        self.histories = [History()]
        self.numbers = {History(): 0}

    def _steps(self, storage: Storage) -> tuple[int, ...]:
        return storage.address - self.start, storage.data.itemsize, *_strides(storage)

    def _view(self, cells: NDArray[np.int32], storage: Storage) -> NDArray[np.int32]:
        """The storage's shape, and one more axis for the cells of an element."""
        first, width, *strides = (step // self.unit for step in self._steps(storage))
        size = cells.itemsize
        shape, steps = (*storage.data.shape, width), [size * stride for stride in (*strides, 1)]
        return np.ndarray(shape, cells.dtype, cells, size * first, steps)

    def record(self, storage: Storage, key: Key, access: Access) -> None:
        cells = self.cells[storage]
        before = cells[key]
        first = before.flat[0]
        numbers = [first] if (before == first).all() else np.unique(before)

        def element(number: Any) -> str:
            return storage.element(key, np.argwhere(before == number)[0][:-1])

        unwritten, after = None, []
        for number in numbers:
            history = self.histories[number]
            if conflict := history.conflict(access):
                both = [(x.kind, x.actor.name, x.location) for x in (conflict[0], access)]
                raise race(element(number), both, conflict[1])
            if (
                storage.shared
                and not storage.padded
                and not (history.is_written or access.kind == WRITE or access.partial)
            ):
                unwritten = unwritten or element(number)
            after.append(self._number(history.after(access)))
        cells[key] = after[0] if len(after) == 1 else np.take(after, np.searchsorted(numbers, before))
        if unwritten:
            message = f"{access.actor.name} reads {unwritten}, which is unwritten; write shared memory first"
            raise UnwrittenRead(message, access.location)

    def _number(self, history: History) -> int:
        number = self.numbers.setdefault(history, len(self.histories))
        if number == len(self.histories):
            self.histories.append(history)
        return number

    def cell_numbers(self, storage: Storage, key: Key) -> NDArray[np.int64]:
        """`[lane, cell]`, for a key with one index for each lane."""
        first = (storage.address - self.start + storage.offset(key)) // self.unit
        return np.asarray(first[:, None] + np.arange(storage.data.itemsize // self.unit))


def _strides(storage: Storage) -> list[int]:
    return [
        stride if size > 1 else 0 for size, stride in zip(storage.geometry.shape, storage.geometry.strides)
    ]


def _span(storage: Storage) -> tuple[int, int]:
    low, high = storage.geometry.span()
    return storage.address + low, storage.address + high


def _overlapping(storages: Iterable[Storage]) -> Iterator[list[Storage]]:
    group: list[Storage] = []
    for storage in sorted(storages, key=_span):
        if group and _span(storage)[0] >= max(_span(other)[1] for other in group):
            yield group
            group = []
        group.append(storage)
    yield group


def watch(storages: Iterable[Storage], written: set[Storage]) -> dict[Storage, Shadow]:
    """Shadows for the arrays that are written, and for those that may share memory with them."""
    shadows: dict[Storage, Shadow] = {}
    for group in _overlapping(storage for storage in storages if storage.data.size):
        if written.intersection(group):
            shadows |= dict.fromkeys(group, Shadow(group))
    return shadows


class LaneAccess(NamedTuple):
    storage: Storage
    key: Key
    lanes: NDArray[np.int64]
    access: Access


def check_lanes(shadow: Shadow, log: Sequence[LaneAccess], describe: Callable[[int], str]) -> None:
    """Looks for a race between the lanes of one `apply` or `parallel`, which to the shadow are one actor."""
    if {entry.access.kind for entry in log} in ({READ}, {ATOMIC}):
        return
    tables = [_table(shadow, number, entry) for number, entry in enumerate(log)]
    table = np.concatenate(tables, axis=1)
    cells, lanes, kinds, entries, positions = table[:, np.argsort(table[0], kind="stable")]
    starts = np.flatnonzero(np.diff(cells, prepend=-1))

    def varies(values: Any) -> Any:
        return np.minimum.reduceat(values, starts) != np.maximum.reduceat(values, starts)

    is_write = kinds == _KINDS.index(WRITE)
    racing = varies(lanes) & (varies(kinds) | is_write[starts])
    if not racing.any():
        return
    rows = np.flatnonzero(cells == cells[starts[racing.argmax()]])
    pair = next(
        sorted((row, rivals[0]))
        for row in (*rows[is_write[rows]], *rows)
        if len(rivals := rows[(lanes[rows] != lanes[row]) & (is_write[row] | (kinds[rows] != kinds[row]))])
    )
    both = [(log[entries[i]].access.kind, describe(lanes[i]), log[entries[i]].access.location) for i in pair]
    storage, key, *_ = log[entries[pair[1]]]
    raise race(storage.element(key, [positions[pair[1]]]), both, LANES_REMEDY)


_KINDS = (READ, WRITE, ATOMIC)


def _table(shadow: Shadow, number: int, entry: LaneAccess) -> NDArray[np.int64]:
    """Five numbers for each cell that was touched: the cell, lane, kind, entry, and place in the entry."""
    cells = shadow.cell_numbers(entry.storage, entry.key)
    kind, positions = _KINDS.index(entry.access.kind), np.arange(len(cells))
    columns = np.broadcast_arrays(cells, entry.lanes[:, None], kind, number, positions[:, None])
    return np.stack(columns).reshape(len(columns), -1)
