"""Gives shared arrays their places. Buffers of one shape share a place if they are never in use together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.errors import CompileError
from jointmatrix.ir.analysis import VIEWS, Graph, nested
from jointmatrix.ir.rewriting import Operand, Rewriter

MAX_ALIGNMENT = 1024  # the period of the widest swizzle


class OutOfSharedMemory(CompileError):
    """Smaller stages or buffers may cure it."""

    def __init__(self, program: ir.Program, needed: int, largest: ir.Op) -> None:
        target, self.needed = program.target, needed
        remedy = "use smaller or fewer shared arrays"
        if program.options.work_group:
            shape, times = largest.results[0].type.shape[-2:], 2
            while needed > times**2 * target.shared_bytes:
                times *= 2
            smaller = tuple(max(side // times, 8) for side in shape)
            remedy = f"divide the sides of its tiles by {times}, so that this {shape} tile is {smaller}"
        super().__init__(
            f"the kernel needs {needed:,} bytes of shared memory, but {target.name} "
            f"has {target.shared_bytes:,} for a work-group; {remedy}",
            largest.location,
        )


def _alignment(kind: ir.Shared) -> int:
    """The power of two that divides its size."""
    return min(max(kind.storage_bytes & -kind.storage_bytes, 16), MAX_ALIGNMENT)


def total_bytes(kinds: Iterable[ir.Shared]) -> int:
    return sum(kind.storage_bytes + -kind.storage_bytes % _alignment(kind) for kind in kinds)


def allocations(program: ir.Program) -> list[ir.Op]:
    return [op for op in program.body.walk() if op.name == "shared"]


def place(program: ir.Program) -> None:
    """The most aligned come first, so none is padded."""
    ops, program.shared_bytes = allocations(program), 0
    for op in sorted(ops, key=lambda op: _alignment(op.results[0].type), reverse=True):
        kind = op.results[0].type
        op.attrs["offset"] = program.shared_bytes + -program.shared_bytes % _alignment(kind)
        program.shared_bytes = op.attrs["offset"] + kind.storage_bytes
    if program.shared_bytes > program.target.shared_bytes:
        largest = max(ops, key=lambda op: op.results[0].type.storage_bytes)
        raise OutOfSharedMemory(program, program.shared_bytes, largest)


def uses(graph: Graph, array: ir.Value) -> list[ir.Op]:
    """The operations that read or write an array or its views."""
    users = graph.users[array]
    return [x for op in users for x in (uses(graph, op.results[0]) if op.name in VIEWS else [op])]


def lifetime(graph: Graph, op: ir.Op) -> tuple[ir.Op, ir.Op]:
    """The first and the last statement, in the region of `op`, that use the array that it makes."""
    region = graph.home[op]
    statements = {graph.statement(user, region) for user in uses(graph, op.results[0])} or {op}
    ordered = [x for x in region.ops if x in statements]
    return ordered[0], ordered[-1]


def span(graph: Graph, first: ir.Op, last: ir.Op) -> range:
    """Of those statements and all between, as positions among all the operations."""
    return range(graph.position[first], graph.position[last] + len([*nested(last)]))


def are_apart(x: range, y: range) -> bool:
    return x.stop <= y.start or y.stop <= x.start


class _Pool(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        graph = Graph(program)
        self.places: dict[ir.Op, ir.Value] = {}
        taken: dict[ir.Op, list[range]] = {}
        for op in (op for op in graph.ops if op.name == "buffer"):
            kind, mine = op.results[0].type, span(graph, *lifetime(graph, op))
            plain = replace(kind, axes=(*sorted(kind.axes),))
            fitting = (
                x
                for x, spans in taken.items()
                if (x.results[0].type, x.attrs) == (plain, op.attrs)
                and all(are_apart(mine, y) for y in spans)
            )
            if not (allocation := next(fitting, None)):
                self.location = op.location
                self.make("shared", plain, **op.attrs)
                allocation = self.region.ops[-1]
            taken.setdefault(allocation, []).append(mine)
            self.places[op] = allocation.results[0]

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name != "buffer":
            return self.copy(op)
        place = self.places[op]
        return [place if place.type == op.results[0].type else self.transpose(place)]


def pool_buffers(program: ir.Program) -> ir.Program:
    """Turns each `buffer` into a view of a `shared` array."""
    return _Pool(program).rewrite()
