"""What passes ask about a program: who makes and uses a value, what it depends on, and what a view is of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from jointmatrix.dtypes import float32
from jointmatrix.ir.nodes import ARITHMETIC, Global, Matrix, Op, Program, Region, Shared, Value
from jointmatrix.isa.targets import Target

CONTROL = ("if", "for", "while", "tiles")
TILE_ACCESSES = ("load", "store", "load_rows", "store_rows")
VIEWS = ("index", "transpose", "aligned", "slice", "gathered", "patches")
# The operations that neither touch memory nor wait, unless something inside them does.
PURE = ARITHMETIC | {
    *VIEWS, "size", "exists", "group_id", "group_count", "subgroup_id", "fill", "relabel", "flip", "columns",
    "concatenate", "pack", "unpack", "apply", "reduce", "scan", "element", "mad", "if", "for", "tiles",
}  # fmt: skip


def is_matrix(value: Value) -> bool:
    return isinstance(value.type, Matrix)


def is_array(value: Value) -> bool:
    return isinstance(value.type, Global | Shared)


def flushes_subnormals(atomic: Op, target: Target) -> bool:
    array = atomic.operands[0].type
    is_sum = atomic.attrs["kind"] == "add" and array.dtype.numpy == float32.numpy
    return is_sum and isinstance(array, Global) and target.vendor == "nvidia"


def nested(op: Op) -> Iterator[Op]:
    """The operation, and all those inside it."""
    yield op
    for region in op.regions:
        yield from region.walk()


def inputs(op: Op) -> Iterator[Value]:
    """Every value that the operation, or one inside it, reads."""
    for inner in nested(op):
        yield from inner.operands
        for region in inner.regions:
            yield from region.yields


def defined_in(op: Op) -> set[Value]:
    """The results and parameters of the operation, and of all those inside it."""
    return {x for inner in nested(op) for x in chain(inner.results, *(r.params for r in inner.regions))}


def captured(op: Op) -> set[Value]:
    """The values from outside that the operation's regions read."""
    read = (chain(region.yields, *map(inputs, region.ops)) for region in op.regions)
    return {*chain(*read)} - defined_in(op)


def carried(op: Op) -> Iterator[tuple[Value, Value]]:
    """(from, to) for each way that a value passes unchanged through a branch or loop."""
    count = len(op.results)
    for region in op.regions if count else ():
        sources = [region.yields[-count:]] + ([] if op.name == "if" else [op.operands[-count:]])
        for values in sources:
            yield from zip(values, op.results)
            if op.name != "if":
                yield from zip(values, region.params[-count:])


def deciders(op: Op) -> list[Value]:
    """The values that decide whether, and how often, the operation's regions run."""
    if op.name == "while":
        return [op.operands[0], op.regions[0].yields[0]]
    if op.name == "tiles":
        return op.operands[: len(op.operands) - len(op.results)]
    return op.operands[: {"if": 1, "for": 3, "parallel": 1}.get(op.name, 0)]


def reach(start: Iterable[Value], edges: Mapping[Value, list[Value]]) -> set[Value]:
    reached = set(start)
    todo = [*reached]
    while todo:
        new = set(edges.get(todo.pop(), ())) - reached
        reached |= new
        todo += new
    return reached


class Origin(NamedTuple):
    """A view as its array, an index for each axis that it dropped, and the axes that it has. Some of those
    may be sliced, from a start to a stop."""

    array: Value
    indices: dict[int, Value]
    axes: tuple[int, ...]
    slices: dict[int, tuple[Value, Value]]
    gathered: bool = False


class Graph:
    """The def-use graph of a program, which must not change while this is used."""

    def __init__(self, program: Program) -> None:
        self.program, self.ops = program, [*program.body.walk()]
        self.position = {op: i for i, op in enumerate(self.ops)}
        self.maker = {result: op for op in self.ops for result in op.results}
        self.home: dict[Op, Region] = dict.fromkeys(program.body.ops, program.body)
        self.parent: dict[Region, Op] = {}
        self.users: dict[Value, list[Op]] = defaultdict(list)  # a yield is a use by its region's operation
        self.sources: dict[Value, list[Value]] = defaultdict(list)  # through data and through control
        self.loop_of: dict[Value, Op] = {}  # for the index of a `for`, and the corner of a `tiles`
        self._aliases: dict[Value, list[Value]] = defaultdict(list)
        for op in self.ops:
            self._add(op)

    def _add(self, op: Op) -> None:
        for region in op.regions:
            self.parent[region] = op
            self.home.update(dict.fromkeys(region.ops, region))
        read = op.operands + [x for region in op.regions for x in region.yields]
        for value in read:
            self.users[value].append(op)
        params = [x for region in op.regions for x in region.params]
        if op.name in CONTROL:
            self.loop_of.update(dict.fromkeys(params[: len(params) - len(op.results)], op))
            for source, result in carried(op):
                self.sources[result].append(source)
                self._aliases[result].append(source)
            for value in op.results + params:
                self.sources[value] += deciders(op)
            return
        for value in params:
            self.sources[value] += op.operands
        for value in op.results:
            self.sources[value] += read
        if op.name in VIEWS:
            self._aliases[op.results[0]].append(op.operands[0])

    def made_by(self, value: Value, *names: str) -> Op | None:
        op = self.maker.get(value)
        return op if op and op.name in names else None

    def constant(self, value: Value) -> int | None:
        op = self.made_by(value, "const")
        return op.attrs["value"] if op else None

    def around(self, op: Op) -> list[Op]:
        """The operations that this one is inside, the nearest first."""
        parent = self.parent.get(self.home[op])
        return [parent, *self.around(parent)] if parent else []

    def statement(self, op: Op, region: Region) -> Op:
        """The operation of `region` that is `op`, or has it inside."""
        return next(x for x in (op, *self.around(op)) if self.home[x] is region)

    def needs(self, op: Op) -> set[Value]:
        """All that decides whether the operation runs, and on what."""
        return reach([*op.operands, *(x for outer in self.around(op) for x in deciders(outer))], self.sources)

    def arrays(self, view: Value) -> set[Value]:
        """The parameters and allocations that it may be a view of."""
        return {x for x in reach([view], self._aliases) if x not in self._aliases}

    def origin(self, view: Value, sliced: bool = False) -> Origin | None:
        """None for patches, or if a branch or a loop chooses the view. With `sliced`, each axis may have been
        sliced once."""
        if view not in self._aliases:
            return Origin(view, {}, (*range(view.type.ndim),), {})
        op = self.made_by(view, *VIEWS)
        if not op or op.name == "patches" or not (whole := self.origin(op.operands[0], sliced)):
            return None
        if op.name == "gathered":
            return whole._replace(gathered=True)
        if op.name in ("aligned", "transpose"):
            return whole if op.name == "aligned" else whole._replace(axes=whole.axes[::-1])
        axis = whole.axes[op.attrs.get("axis", 0)]
        if axis in whole.slices or (op.name == "slice" and not sliced):
            return None
        if op.name == "slice":
            return whole._replace(slices=whole.slices | {axis: (op.operands[1], op.operands[2])})
        rest = tuple(x for x in whole.axes if x != axis)
        return whole._replace(indices=whole.indices | {axis: op.operands[1]}, axes=rest)
