"""Puts a barrier wherever two sub-groups could otherwise reach the same memory out of program order.

Arrays are told apart, but not their elements. A shared array that is marked `ordered` has its own waits.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.ir.analysis import CONTROL, VIEWS, Graph, is_array, nested
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.passes.facts import Facts

_READ, _WRITE, _UPDATE = "read", "write", "update"


class _Access(NamedTuple):
    array: ir.Value
    kind: str  # reads commute, and so do atomics of one kind whose results are not used
    is_async: bool  # only a barrier that completes every copy ends it

    def conflicts(self, other: _Access) -> bool:
        return self.array is other.array and (self.kind != other.kind or self.kind in (_WRITE, _UPDATE))


class _Barriers(Rewriter):
    def __init__(self, program: ir.Program, facts: Facts) -> None:
        super().__init__(program)
        self.graph = graph = Graph(program)
        overlapping = [program.body.params[i] for i in facts.overlapping]
        shared = [op.results[0] for op in graph.ops if op.name == "shared" and not op.attrs.get("ordered")]
        self.names = {
            x: overlapping[0] if x in overlapping else x for x in (*facts.written(program), *shared)
        }
        self.before: dict[ir.Op, bool] = {}  # the barriers to add, and whether each completes copies
        self._follow(program.body, frozenset())

    def _accesses(self, statement: ir.Op) -> set[_Access]:
        found = set()
        for op in (
            op for op in nested(statement) if op.name not in (*CONTROL, *VIEWS, "size", "exists", "prefetch")
        ):
            is_async = op.name == "copy" or (op.name == "store" and op.attrs.get("tma", False))
            for view in filter(is_array, op.operands):
                kind = self._kind(op) if view is op.writes else _READ
                arrays = (self.names[x] for x in self.graph.arrays(view) if x in self.names)
                found |= {_Access(array, kind, is_async) for array in arrays}
        return found

    def _kind(self, write: ir.Op) -> str:
        if write.name != "atomic":
            return _WRITE
        return _UPDATE if self.graph.users[write.results[0]] else str(write.attrs["kind"])

    def _follow(self, region: ir.Region, open_: frozenset[_Access]) -> frozenset[_Access]:
        """`open_` is the accesses since the last barrier. Returns those at the region's end."""
        for op in region.ops:
            is_whole = op.name not in CONTROL or op.attrs.get("divergent", False)
            accesses = self._accesses(op) if is_whole else set() if op.name == "if" else self._opening(op)
            clashes = [x for x in open_ if any(map(x.conflicts, accesses))]
            if clashes:
                self.before[op] = self.before.get(op, False) or any(x.is_async for x in clashes)
            if op in self.before:
                open_ = _after_barrier(open_, self.before[op])
            if op.name == "barrier":
                open_ = _after_barrier(open_, op.attrs["pending"] == 0)
            elif is_whole:
                open_ |= accesses
            elif op.name == "if":
                open_ = self._follow(op.regions[0], open_) | self._follow(op.regions[1], open_)
            else:
                open_ = self._loop(op, open_)
        return open_

    def _opening(self, loop: ir.Op) -> set[_Access]:
        """Those before the first barrier that the loop needs for itself. What they must wait for is better
        waited for once, before the first turn."""
        self._loop(loop, frozenset())
        statements = takewhile(lambda op: op not in self.before and op.name != "barrier", loop.regions[0].ops)
        return {x for op in statements for x in self._accesses(op)}

    def _loop(self, op: ir.Op, start: frozenset[_Access]) -> frozenset[_Access]:
        """Tiles come in no fixed order, so their writes need none among themselves."""
        accesses = self._accesses(op) if op.attrs.get("independent") else set()
        unordered = {x.array for x in accesses if isinstance(x.array.type, ir.Global)}
        unordered -= {x.array for x in accesses if x.kind != _WRITE}
        while True:
            end = self._follow(op.regions[0], start)
            again = {x for x in end if x.array not in unordered}
            if again <= start:
                return start | end
            start |= again

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op in self.before:
            self.effect("barrier", pending=0 if self.before[op] else None)
        return self.copy(op)


def _after_barrier(open_: Collection[_Access], completes_copies: bool) -> frozenset[_Access]:
    return frozenset(x for x in open_ if x.is_async and not completes_copies)


def synchronize(program: ir.Program, facts: Facts) -> ir.Program:
    return _Barriers(program, facts).rewrite()
