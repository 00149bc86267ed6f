"""Gives shared arrays their places. Buffers of one shape share a place if they are never in use together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod

from jointmatrix import ir
from jointmatrix.errors import CompileError
from jointmatrix.ir.analysis import VIEWS, Graph, is_matrix, nested
from jointmatrix.ir.rewriting import Operand, Rewriter

MAX_ALIGNMENT = 1024  # the period of the widest swizzle


def _alignment(kind: ir.Shared) -> int:
    """The power of two that divides its size."""
    return min(max(kind.storage_bytes & -kind.storage_bytes, 16), MAX_ALIGNMENT)


def total_bytes(kinds: Iterable[ir.Shared]) -> int:
    return sum(kind.storage_bytes + -kind.storage_bytes % _alignment(kind) for kind in kinds)


def allocations(program: ir.Program) -> list[ir.Op]:
    return [op for op in program.body.walk() if op.name == "shared"]


def place(program: ir.Program) -> bool:
    """Returns whether they fit. The most aligned come first, so none is padded."""
    program.shared_bytes = 0
    for op in sorted(allocations(program), key=lambda op: _alignment(op.results[0].type), reverse=True):
        kind = op.results[0].type
        op.attrs["offset"] = program.shared_bytes + -program.shared_bytes % _alignment(kind)
        program.shared_bytes = op.attrs["offset"] + kind.storage_bytes
    return program.shared_bytes <= program.target.shared_bytes


def too_large(program: ir.Program, source: ir.Program | None = None) -> CompileError:
    """For a program that does not fit. `source` is the work-group kernel that the passes made it from."""
    ops, target = allocations(program), program.target
    location = max(ops, key=lambda op: op.results[0].type.storage_bytes).location
    remedy = "use smaller or fewer shared arrays"
    if source:

        def divided(shape: tuple[int, ...], times: int) -> tuple[int, ...]:
            return (*shape[:-2], *(min(side, max(side // times // 8, 1) * 8) for side in shape[-2:]))

        def fits(times: int) -> bool:
            kinds = (op.results[0].type for op in ops)
            return (
                total_bytes(replace(x, storage=divided(x.storage, times)) for x in kinds)
                <= target.shared_bytes
            )

        made = (x for op in source.body.walk() if op.location == location for x in op.results if is_matrix(x))
        shape = max((x.type.shape for x in made), key=prod, default=None)
        times = next(filter(fits, (2, 4, 8, 16, 32)), None)
        remedy = "hold fewer tiles at once"
        if shape and times:
            smaller = divided(shape, times)
            remedy = f"divide the sides of its tiles by {times}, so that this {shape} tile is {smaller}"
    return CompileError(
        f"the kernel needs {program.shared_bytes:,} bytes of shared memory, but {target.name} "
        f"has {target.shared_bytes:,} for a work-group; {remedy}",
        location,
    )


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
