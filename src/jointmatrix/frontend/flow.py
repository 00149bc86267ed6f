"""Run-time branches and loops: finds the values that they change, and carries those through the IR.

Every write to a variable or a list goes into a journal. A body is traced, its writes are undone, and
what it changed is joined with what stood before. A loop is traced again until that settles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import boolean, int64, uint64, wrap
from jointmatrix.errors import CompileError
from jointmatrix.frontend import scalars
from jointmatrix.frontend.compound import Compound
from jointmatrix.frontend.tracing import NeedsUnrolling, current, describe, emit_many, inside, intrinsic

MAX_SPECULATED = 128  # a branch of up to this much plain arithmetic becomes a select


@dataclass(frozen=True)
class Unusable:
    """Stands for a value that the language cannot give. It is an error only if it is read."""

    reason: str


UNSET = Unusable("has no value on some path to here; assign it before the branch or loop")
_BY_LANE = Unusable("is assigned inside jm.parallel, whose turns are independent; use an array or an atomic")


class Frame(dict[str, Any]):
    """A function's variables."""

    def __init__(self, parent: Frame | None = None) -> None:
        self.parent, self.born = parent, current().spend()

    def __missing__(self, name: str) -> Unusable:
        return UNSET


class List(list[Any]):
    def __init__(self, items: Iterable[Any] = (), sealed: bool = False) -> None:
        super().__init__(items)
        self.born = current().spend(1 + len(self))
        self.sealed = sealed  # it may be known by another name, which a write would not reach


def write(container: Frame | List, key: Any, value: Any) -> None:
    current().journal.append((container, key, container[key]))
    container[key] = value


def usable(value: Any, name: str) -> Any:
    if isinstance(value, Unusable):
        raise NeedsUnrolling(f"{name} {value.reason}")
    return value


@dataclass(frozen=True, eq=False)
class _Slot:
    container: Frame | List
    key: Any

    def __hash__(self) -> int:
        return hash((id(self.container), self.key))

    def __eq__(self, other: Any) -> bool:
        return self.container is other.container and self.key == other.key

    def read(self) -> Any:
        return self.container[self.key]


@contextmanager
def _trial(region: ir.Region, by_lane: str | None = None) -> Iterator[dict[_Slot, Any]]:
    """Traces into `region`, then undoes the writes to older containers and gives their last values."""
    journal, changes = current().journal, dict[_Slot, Any]()
    mark, start = len(journal), current().spend()
    try:
        with inside(region, by_lane):
            yield changes
    finally:
        while len(journal) > mark:
            container, key, former = journal.pop()
            if container.born < start:
                changes.setdefault(_Slot(container, key), container[key])
                container[key] = former


@dataclass(frozen=True)
class _Group:
    """A tuple or list whose items differ between paths."""

    kind: type
    items: tuple[Any, ...]


def _same(x: Any, y: Any) -> bool:
    if x is y or type(x) is not type(y) or isinstance(x, List):
        return x is y
    if isinstance(x, _Group):
        return x.kind is y.kind and _same(x.items, y.items)
    if isinstance(x, tuple | Compound):
        return len(x) == len(y) and all(map(_same, x, y))
    return repr(x) == repr(y) if isinstance(x, float) else bool(x == y)


def _type(x: Any) -> ir.Type | None:
    if isinstance(x, ir.Type):
        return x
    return x.type if isinstance(x, ir.Value) else scalars.type_of(x) if scalars.is_scalar(x) else None


def _join(x: Any, y: Any, strict: bool) -> Any:
    """A pattern for both: `x` if they are the same, else with a type in each place where they differ."""
    if _same(x, y) or isinstance(x, Unusable):
        return x
    if isinstance(y, Unusable):
        return y
    kind, items = (x.kind, x.items) if isinstance(x, _Group) else (type(x), x)
    if isinstance(y, tuple | List | Compound) and kind is type(y) and len(items) == len(y):
        joined = tuple(_join(old, new, strict) for old, new in zip(items, y))
        return next((item for item in joined if isinstance(item, Unusable)), _Group(kind, joined))
    first, second = _type(x), _type(y)
    if first is not None and first == second:
        return first
    if isinstance(first, ir.Scalar) and isinstance(second, ir.Scalar):
        widens = all(z.dtype.is_integer and z.dtype is not uint64 for z in (first, second))
        if first.weak or second.weak or widens or not strict:
            return scalars.joined_type(x, y)
    return Unusable(
        f"is {first or describe(items)} on one path and {second or describe(y)} on another; "
        "a run-time branch or loop must keep its type (see jm.convert)"
    )


def _types(pattern: Any) -> list[ir.Type]:
    if isinstance(pattern, _Group):
        return [kind for item in pattern.items for kind in _types(item)]
    return [pattern] if isinstance(pattern, ir.Type) else []


def _flatten(pattern: Any, value: Any) -> list[ir.Value]:
    if isinstance(pattern, _Group):
        if isinstance(value, List):
            value.sealed = True
        return [leaf for part, item in zip(pattern.items, value) for leaf in _flatten(part, item)]
    if isinstance(pattern, ir.Scalar):
        if isinstance(value, int) and pattern.dtype.is_integer and wrap(value, pattern.dtype) != value:
            raise CompileError(
                f"a value is {value} on one path and {pattern} on another, which cannot hold that; "
                "widen the other with int(...), or wrap this one with jm.convert"
            )
        return [scalars.convert(value, pattern.dtype, pattern.weak)]
    return [value] if isinstance(pattern, ir.Type) else []


def _build(pattern: Any, leaves: Iterator[ir.Value]) -> Any:
    if not isinstance(pattern, _Group):
        return next(leaves) if isinstance(pattern, ir.Type) else pattern
    items = [_build(item, leaves) for item in pattern.items]
    if pattern.kind is List:
        return List(items, sealed=True)
    return getattr(pattern.kind, "_make", tuple)(items)


def _write_all(patterns: dict[_Slot, Any], leaves: Iterator[ir.Value]) -> None:
    for slot, pattern in patterns.items():
        if isinstance(slot.container, List) and slot.container.sealed:  # the join copied its former items
            raise NeedsUnrolling(
                "a list has its items assigned, and is also rebound, in one run-time branch or loop; "
                "build a new list instead of assigning items"
            )
        write(slot.container, slot.key, _build(pattern, leaves))


def branch(test: Any, yes: Callable[[], Any], no: Callable[[], Any], speculate: bool = True) -> Any:
    """`yes() if test else no()`."""
    condition = scalars.truth(test)
    if isinstance(condition, bool):
        return yes() if condition else no()
    regions, results, changes = [ir.Region(), ir.Region()], [], []
    for region, arm in zip(regions, (yes, no)):
        with _trial(region) as changed:
            results.append(arm())
        changes.append(changed)
    slots = [*(changes[0] | changes[1])]
    ends = [
        (result, *(arm.get(slot, slot.read()) for slot in slots)) for result, arm in zip(results, changes)
    ]
    whole = _Group(tuple, tuple(_join(x, y, strict=False) for x, y in zip(*ends)))
    for region, end in zip(regions, ends):
        with inside(region):
            region.yields = _flatten(whole, end)

    types, ops = _types(whole), regions[0].ops + regions[1].ops
    cheap = len(ops) <= MAX_SPECULATED and all(op.name in ir.ARITHMETIC or op.name == "size" for op in ops)
    if speculate and cheap and all(isinstance(kind, ir.Scalar) for kind in types):
        current().region.ops += ops
        leaves = iter([scalars.select(condition, x, y) for x, y in zip(regions[0].yields, regions[1].yields)])
    else:
        leaves = iter(emit_many("if", types, condition, regions=regions))
    result = _build(whole.items[0], leaves)
    _write_all(dict(zip(slots, whole.items[1:])), leaves)
    return usable(result, "the result")


@intrinsic
def rarely(test: Any, rare: Callable[[], Any], usual: Any) -> Any:
    """`rare() if test else usual`, always as a branch. It is for the library's own kernels."""
    return branch(test, rare, lambda: usual, speculate=False)


def loop(name: str, operands: Sequence[ir.Value], body: Callable[[ir.Region], None], **attrs: Any) -> None:
    """`body` adds the region's own parameters and yields; the carried values follow those."""
    patterns: dict[_Slot, Any] = {}
    by_lane = "parallel" if name == "parallel" else None
    settled = False
    while not settled:
        whole = _Group(tuple, (*patterns.values(),))
        region, carried = ir.Region(), [ir.Value(kind) for kind in _types(whole)]
        with _trial(region, by_lane) as changes:
            _write_all(patterns, iter(carried))
            body(region)
        settled = True
        for slot, value in changes.items():
            before = patterns.get(slot, slot.read())
            pattern = _join(before, value, strict=True)
            if not _same(before, pattern):
                patterns[slot], settled = _BY_LANE if by_lane else pattern, False
    with inside(region):
        region.params += carried
        region.yields += _flatten(whole, [changes[slot] for slot in patterns])
    initial = _flatten(whole, [slot.read() for slot in patterns])
    _write_all(patterns, iter(emit_many(name, _types(whole), *operands, *initial, regions=[region], **attrs)))


def counted_loop(name: str, bounds: Sequence[Any], body: Callable[[ir.Value], None]) -> None:
    """`for` or `parallel`."""

    def trace(region: ir.Region) -> None:
        region.params = [ir.Value(ir.Scalar(int64, weak=True))]
        body(region.params[0])

    loop(name, [scalars.index(bound, "a loop's bound") for bound in bounds], trace)


class _MayBreak(Exception):
    """Ends the tracing of a `for` that has to be a `while`."""


def range_loop(bounds: Sequence[Any], body: Callable[[ir.Value], Any]) -> None:
    """`body` gives whether the loop goes on. Only if that is not always so is it a `while`."""

    def whole_turn(index: ir.Value) -> None:
        if body(index) is not True:
            raise _MayBreak

    try:
        counted_loop("for", bounds, whole_turn)
    except _MayBreak:
        _breakable_loop(*(scalars.convert(bound, int64, weak=True) for bound in bounds), body=body)


def _breakable_loop(
    start: ir.Value, stop: ir.Value, step: ir.Value, *, body: Callable[[ir.Value], Any]
) -> None:
    """The index is computed from a count of turns, so that the passes see what it is a multiple of."""
    binary, compare, state = scalars.binary, scalars.compare, Frame()
    state["turns"], rises = 0, compare("lt", 0, step)
    stride = scalars.convert(scalars.unary("abs", step), uint64)

    def trace(region: ir.Region) -> None:
        index = binary("add", start, binary("mul", state["turns"], step))
        goes_on = body(index)
        write(state, "turns", binary("add", state["turns"], 1))
        left = scalars.select(rises, binary("sub", stop, index), binary("sub", index, stop))
        has_next = compare("lt", stride, scalars.convert(left, uint64))  # the next index itself might wrap
        region.yields = [scalars.convert(binary("and", goes_on, has_next), boolean)]

    falls = binary("and", compare("lt", step, 0), compare("lt", stop, start))
    first = scalars.select(rises, compare("lt", start, stop), falls)
    loop("while", [scalars.convert(first, boolean)], trace)


def while_loop(test: Callable[[], Any], body: Callable[[], Any]) -> None:
    """`body` gives whether the loop goes on. If not, `test` is not evaluated."""

    def trace(region: ir.Region) -> None:
        again = branch(body(), lambda: scalars.truth(test()), lambda: False)
        region.yields = [scalars.convert(again, boolean)]

    first = scalars.truth(test())
    if first is not False:
        loop("while", [scalars.convert(first, boolean)], trace)


@contextmanager
def for_each_element(region: ir.Region) -> Iterator[None]:
    """The body of `apply`."""
    with _trial(region, "apply") as changes:
        yield
    if changes:
        raise CompileError("a function inside apply cannot change a list from outside; return the value")
