"""An op's launches, recorded once for each kind of call and replayed for all that differ from it only in
addresses and numbers.

An op is a function `record(plan, *arguments)` that allocates and launches through a `Recorder`. It is given
stand-ins for its arrays. Their addresses lie far apart, so each address that reaches a launch is a base,
which is an input or an allocation, plus an offset.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import Allocator, Axes
from jointmatrix.arrays.view import HOST, Geometry, View
from jointmatrix.backends.interface import ClusterRefused, Grid, Launch
from jointmatrix.dtypes import DType, uint8
from jointmatrix.frontend.capture import Captured
from jointmatrix.ir import Options
from jointmatrix.runtime.array import allocator
from jointmatrix.runtime.device import Device, device_of
from jointmatrix.runtime.kernel import Kernel, Persistent, persistent
from jointmatrix.runtime.streams import submit

__all__ = [
    "PLANS",
    "Captured",
    "ClusterRefused",
    "Grid",
    "Kernel",
    "Options",
    "Plan",
    "PlannedCall",
    "Recorder",
    "keep",
    "persistent",
]

MAX_KEYS = 2048
_SPACING = 1 << 80  # between stand-ins: no real address or number is near one
Check = Callable[[Captured], object]
Overlap = tuple[int, int, int]  # two arrays by their order in the call, and the distance of their addresses


class Plan(NamedTuple):
    # Takes the addresses and numbers of the call's arguments, in order, and perhaps a stream. It returns the
    # result, a tuple of several, or None.
    replay: Callable[..., Any]
    checks: Sequence[tuple[int, Check]]  # each for one `Captured`, by its order in the call
    notes: Any  # what `record` returned


PLANS: dict[Hashable, Plan] = {}


def keep(key: Hashable, plan: Plan) -> None:
    """An op may keep a plan under a second key, which is cheaper to find and decides all that the first does.

    A full table starts again, so that a look-up stays a plain dictionary's.
    """
    if len(PLANS) >= MAX_KEYS:
        PLANS.clear()
    PLANS[key] = plan


class PlannedCall:
    """A call of `record`, and its plan.

    The arguments may nest in tuples. A `View` and the contents of a `Captured` vary between calls, and all
    else is part of the key. So is all that the passes learn of the arrays: their alignment, and how those
    that are `written` overlap the others. The first array gives the stream, and the library of new arrays.
    """

    __slots__ = ("arguments", "captured", "key", "overlaps", "plan", "record", "values", "views", "written")

    def __init__(self, record: Callable[..., Any], *arguments: Any, written: Sequence[View] = ()) -> None:
        self.record, self.arguments = record, arguments
        self.values: list[Any] = []
        self.views: list[View] = []
        self.captured: list[Captured] = []
        kinds, views = self._kinds(arguments), self.views
        self.written: tuple[int, ...] = ()
        self.overlaps: tuple[Overlap, ...] = ()
        if written:
            self._find_overlaps(written)
        device = device_of(views)
        self.key = record, kinds, views[0].library, device, self.written, self.overlaps
        self.plan = PLANS.get(self.key) or self._recorded(device)

    def run(self) -> Any:
        """A stream may have no room for clusters. A plan without them then takes this one's place."""
        for index, check in self.plan.checks:
            check(self.captured[index])
        for index in self.written:
            self.views[index].library.note_write(self.views[index].owner)
        try:
            return submit(self.plan.replay, self.values, self.views)
        except ClusterRefused:
            self.plan = self._recorded(device_of(self.views).without_clusters())
            return submit(self.plan.replay, self.values, self.views)

    def _kinds(self, arguments: Iterable[Any]) -> tuple[Hashable, ...]:
        """Their part of the key. What varies is collected on the way."""
        return tuple([x if type(x) in _PLAIN else self._kind(x) for x in arguments])

    def _kind(self, x: Any) -> Any:
        if type(x) is View:
            self.values.append(x.address)
            self.views.append(x)
            return View, x.geometry, x.address & 15
        if isinstance(x, tuple):
            return type(x), self._kinds(x)
        if type(x) is Captured:
            self.values += x.values
            self.views += x.views
            self.captured.append(x)
            return Captured, x.key, *[(view.geometry, view.address & 15) for view in x.views]
        return type(x), x.hex() if type(x) is float else x

    def _find_overlaps(self, written: Sequence[View]) -> None:
        views, wanted = self.views, [*map(id, written)]
        self.written = tuple([i for i, view in enumerate(views) if id(view) in wanted])
        for i in self.written:
            array = views[i]
            if not array.writable:
                raise ValueError("an array that the op writes to is read-only; pass a writable one")
            for j, other in enumerate(views):
                if i != j and array.overlaps(other):
                    self.overlaps += ((i, j, other.address - array.address),)

    def _recorded(self, device: Device) -> Plan:
        recorder = Recorder(self, device)
        notes = self.record(recorder, *recorder.arguments)
        plan = Plan(recorder.replayer(), recorder.checks, notes)
        keep(self.key, plan)
        return plan


_PLAIN = {type(None), int, str, DType}


class Recorder:
    """Collects an op's allocations and launches. Nothing runs yet."""

    def __init__(self, call: PlannedCall, device: Device) -> None:
        self.device = device
        self.checks: list[tuple[int, Check]] = []
        self._bases: list[int] = []  # the stand-in of each input, and then of each allocation
        self._views: list[View] = []
        self._captured: list[Captured] = []
        self._allocators: dict[int, Allocator] = {}  # by base
        self._results: list[int] = []
        self._launches: list[tuple[Launch, list[Any]]] = []
        self._first_with = _groups(len(call.views), call.overlaps)
        self._call = call
        self.arguments = self._stand_in(call.arguments)

    def scratch(self, shape: tuple[int, ...], dtype: DType, axes: Axes = None) -> View:
        """A dense array of `shape`, transposed by `axes`, which lives from its first launch to its last."""
        allocate = allocator((prod(shape) * dtype.itemsize,), uint8, self._views[0])
        return self._allocation(allocate, Geometry.dense(dtype, shape).transposed(axes))

    def result(self, shape: tuple[int, ...], dtype: DType, axes: Axes = None) -> View:
        """As `scratch`, but the plan returns it."""
        self._results.append(len(self._bases))
        allocate = allocator(shape, dtype, self._views[0], axes)
        return self._allocation(allocate, Geometry.dense(dtype, shape).transposed(axes))

    def launch(self, kernel: Kernel, grid: int | Sequence[int] | Persistent, *arguments: Any) -> None:
        """As `kernel[grid](*arguments)`. A number that is not part of a `Captured` is the same each time."""
        launch, capture = kernel._record(grid, arguments, self.device)
        if any(view.owner is not None for view in capture.views):
            raise TypeError("a kernel was given an array that is no argument or allocation of its plan")
        if launch:
            self._launches.append((launch, capture.values))

    def check(self, captured: Captured, check: Check) -> None:
        """Before each call's launches, `check` is given what that call has in the place of `captured`."""
        self.checks.append((self._captured.index(captured), check))

    def replayer(self) -> Callable[..., Any]:
        """The plan as straight-line Python, since the host's time decides a small product's."""
        like = self._views[0]
        names: dict[str, Any] = {f"allocate{base}": allocate for base, allocate in self._allocators.items()}
        head = ["def replay(inputs, stream=0):"]
        if like.device != HOST:
            names["current_stream"] = like.library.stream_finder(like.device)
            head = ["def replay(inputs, stream=None):", "if stream is None: stream = current_stream()"]
        exec(compile("\n    ".join([*head, *self._statements(names)]), "<plan>", "exec"), names)
        return names.pop("replay")  # type: ignore[no-any-return]

    def _statements(self, names: dict[str, Any]) -> Iterator[str]:
        uses = [[_base(x) for x in values] for _, values in self._launches]
        last_use = {base: step for step, bases in enumerate(uses) for base in bases}
        waiting = dict.fromkeys(self._allocators)

        def allocations(bases: Iterable[int | None]) -> Iterator[str]:
            for base in bases:
                if base in waiting:
                    del waiting[base]
                    yield f"array{base}, address{base} = allocate{base}()"

        def expression(value: Any) -> str:
            if (base := _base(value)) is None:
                names[name := f"constant{len(names)}"] = value
                return name
            start = f"address{base}" if base in self._allocators else f"inputs[{base}]"
            return f"{start} + {offset}" if (offset := value - self._bases[base]) else start

        for step, (launch, values) in enumerate(self._launches):
            names[f"launch{step}"] = launch
            yield from allocations(uses[step])
            yield f"launch{step}([{', '.join(map(expression, values))}], stream)"
            for base in self._allocators.keys() & uses[step]:
                if last_use[base] == step and base not in self._results:
                    yield f"del array{base}"
        yield from allocations(self._results)
        yield "return " + ", ".join(f"array{base}" for base in self._results)

    def _new_base(self, low_bits: int) -> int:
        self._bases.append((len(self._bases) + 1) * _SPACING + low_bits)
        return self._bases[-1]

    def _allocation(self, allocate: Allocator, geometry: Geometry) -> View:
        self._allocators[len(self._bases)] = allocate
        return self._views[0]._replace(address=self._new_base(0), geometry=geometry, writable=True)

    def _stand_in(self, x: Any) -> Any:
        if type(x) is View:
            index, address = len(self._views), self._new_base(x.address & 15)
            if (first := self._first_with[index]) != index:
                address = self._views[first].address + x.address - self._call.views[first].address
            self._views.append(x._replace(address=address, writable=index in self._call.written, owner=None))
            return self._views[-1]
        if type(x) is Captured:
            arrays = dict(zip(x.view_slots, x.views))
            # A number's stand-in is odd, so the passes assume nothing of it.
            parts = [
                self._stand_in(arrays[i]) if i in arrays else self._new_base(1) for i in range(len(x.values))
            ]
            self._captured.append(x.holding(parts))
            return self._captured[-1]
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)([self._stand_in(item) for item in x])
        return x


def _base(value: Any) -> int | None:
    """None for a constant."""
    return (value + _SPACING // 2) // _SPACING - 1 if type(value) is int and value > _SPACING // 2 else None


def _groups(count: int, overlaps: Sequence[Overlap]) -> list[int]:
    """For each array, the first of those that a chain of overlaps joins it to. They share one base."""
    firsts = [*range(count)]
    for i, j, _ in overlaps:
        kept, dropped = sorted((firsts[i], firsts[j]))
        firsts = [kept if first == dropped else first for first in firsts]
    return firsts
