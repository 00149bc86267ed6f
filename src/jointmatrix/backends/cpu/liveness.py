"""Which matrices are still needed, and which need never be written down."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from jointmatrix import ir


def _matrices(values: Iterable[ir.Value]) -> set[ir.Value]:
    return {value for value in values if isinstance(value.type, ir.Matrix)}


def _with_inner(op: ir.Op) -> Iterator[ir.Op]:
    yield op
    for region in op.regions:
        yield from region.walk()


def changes_memory(op: ir.Op) -> bool:
    """Whether an array may differ after `op`. Other sub-groups run during a barrier."""
    names = "set", "store", "atomic", "copy", "barrier"
    return any(inner.writes or inner.name in names for inner in _with_inner(op))


def _captured(op: ir.Op) -> set[ir.Value]:
    """The matrices from outside that an operation's regions use."""
    used: set[ir.Value] = set()
    defined: set[ir.Value] = set()
    for inner in _with_inner(op):
        if inner is not op:
            used.update(inner.operands)
            defined.update(inner.results)
        for region in inner.regions:
            used.update(region.yields)
            defined.update(region.params)
    return _matrices(used - defined)


class Liveness:
    def __init__(self, body: ir.Region) -> None:
        # For each operation, the earlier matrices that are used after it; for a loop, also inside it.
        self.after: dict[ir.Op, set[ir.Value]] = {}
        # The matrices that can be read when they are used, at no extra cost and with the same result,
        # and the operations that use them.
        self.deferrable: dict[ir.Value, list[ir.Op]] = {}
        self._visit(body, set())

    def _visit(self, region: ir.Region, outside: set[ir.Value]) -> None:
        live = outside | _matrices(region.yields)
        pinned = set(live)
        users: defaultdict[ir.Value, list[ir.Op]] = defaultdict(list)
        for op in reversed(region.ops):
            for result in _matrices(op.results) - pinned:
                if len(users[result]) == 1 or all(user.name in ("mad", "mad_step") for user in users[result]):
                    self.deferrable[result] = users[result]
            captured = _captured(op) if op.regions else set()
            live = live - set(op.results)
            self.after[op] = live = live if op.name == "if" else live | captured
            for inner in op.regions:
                self._visit(inner, live)
            if changes_memory(op):
                pinned |= live
            pinned |= captured
            for operand in _matrices(op.operands):
                users[operand].append(op)
            live = live | captured | _matrices(op.operands)
