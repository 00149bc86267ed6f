"""Whether the body of a `tiles` loop would do the same if its tiles were cut elsewhere along one axis.

It would if each position along that axis is computed on its own, and knows only its place in the whole: the
tile's corner plus its place in the tile. The axes of matrices that run along it are its span. One that is
packed has a fraction of the tile's length, and starts at that fraction of its corner.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from jointmatrix import ir
from jointmatrix.dtypes import int64
from jointmatrix.ir.analysis import PURE, Graph, carried, inputs, is_array, is_matrix, reach
from jointmatrix.passes.facts import MAX_COORDINATE

Axis = tuple[ir.Value, int]  # of a matrix
Start = tuple[int, ir.Value] | None  # an array's axis, and a corner that only the loop's index moves

_ALLOWED = PURE | {"load", "store", "get", "while", "part", "append", "empty_part"}
# Each of these leaves both axes as they are, or all but the one that it names.
_ALONG = ("part", "append", "reduce", "scan", "columns")
_KEEP_BOTH = ("relabel", "pack", "unpack")
_DIVISORS = (1, 2, 4, 8)  # of every block's side


def _links(op: ir.Op) -> Iterator[tuple[Axis, Axis]]:
    """The pairs of axes that an operation matches position by position."""
    if op.name in ("if", "for", "while"):
        yield from (((x, i), (y, i)) for x, y in carried(op) if is_matrix(x) for i in (0, 1))
    elif op.name == "apply":
        for i, size in enumerate(op.attrs["shape"]):
            full = [(x, i) for x in op.operands + op.results if x.type.shape[i] == size]
            yield from pairwise(full)
    elif op.name == "flip":
        yield from (((op.operands[0], i), (op.results[0], 1 - i)) for i in (0, 1))
    elif op.name == "mad":
        a, b, c, *metadata = op.operands
        yield from (((x, 0), (op.results[0], 0)) for x in (a, c, *metadata))
        yield from (((x, 1), (op.results[0], 1)) for x in (b, c))
    elif op.name in _ALONG + _KEEP_BOTH:
        kept = (0, 1) if op.name in _KEEP_BOTH else (1 - op.attrs.get("axis", 1),)
        yield from (((x, i), (op.results[0], i)) for x in filter(is_matrix, op.operands) for i in kept)


def _corner(op: ir.Op) -> Iterator[tuple[Axis, ir.Value]]:
    """Each axis of the matrix that is loaded or stored, and where it starts in the array."""
    if op.name in ("load", "store"):
        matrix = op.results[0] if op.name == "load" else op.operands[1]
        yield from (((matrix, i), x) for i, x in enumerate(op.operands[-2:]))


def divisor_of(graph: Graph, x: ir.Value, index: ir.Value) -> int | None:
    """The small power of two that `index` is divided by to give `x`."""
    op = graph.made_by(x, "floordiv")
    number = graph.constant(op.operands[1]) if op and op.operands[0] is index else 1 if x is index else None
    return number if number in _DIVISORS else None


def _shifts(ops: list[ir.Op], known: dict[ir.Value, float]) -> dict[ir.Value, float]:
    """By how much each sum grows when an element's tile starts one place later."""
    shifts = defaultdict(float, known)
    for op in ops:
        if op.name in ("add", "sub"):
            x, y = (shifts[x] for x in op.operands)
            shifts[op.results[0]] = x + y if op.name == "add" else x - y
    return shifts


def span_of(graph: Graph, loop: ir.Op, position: int, side: int) -> set[Axis]:
    """The span of the loop's index at `position`. It is empty if the body depends on where tiles are cut."""
    body = loop.regions[0]
    index, ops = body.params[position], [*body.walk()]
    if any(op.name not in _ALLOWED for op in ops):
        return set()
    neighbours: dict[Axis, list[Axis]] = defaultdict(list)
    for x, y in (pair for op in ops for pair in _links(op)):
        neighbours[x].append(y)
        neighbours[y].append(x)
    divisors = {x: divisor_of(graph, x, index) for x in (index, *(x for op in ops for x in op.results))}
    corners = {x: 1 / divisor for x, divisor in divisors.items() if divisor and side % divisor == 0}
    shifts = _shifts(ops, corners)
    span = {axis for op in ops for axis, start in _corner(op) if shifts[start]}
    while more := {y for x in span for y in neighbours[x]} - span:
        span |= more

    def share(axis: Axis) -> float:
        return axis[0].type.shape[axis[1]] / side if axis in span else 0

    places = {
        op.regions[0].params[i - 2]: -op.attrs["shape"][i] / side
        for op in ops
        if op.name == "apply"
        for i in (0, 1)
        if any((x, i) in span for x in op.operands)
    }
    shifts = _shifts(ops, corners | places)

    def is_far_from_wrapping(x: ir.Value) -> bool:
        if op := graph.made_by(x, "add", "sub", "mul", "floordiv", "min", "max"):
            return x.type.dtype is int64 and all(map(is_far_from_wrapping, op.operands))
        if (number := graph.constant(x)) is not None:
            return abs(number) <= MAX_COORDINATE
        return x is index or x in places or graph.made_by(x, "size") is not None

    def keeps_apart(op: ir.Op) -> bool:
        if op.name in ("add", "sub") or corners.keys() & op.results:
            return True
        if op.name in ("load", "store"):
            follows = all(shifts[start] == share(axis) for axis, start in _corner(op))
            return follows and (op.name == "load" or any(axis in span for axis, _ in _corner(op)))
        if op.name in ("lt", "le", "eq", "ne") and all(map(is_far_from_wrapping, op.operands)):
            return shifts[op.operands[0]] == shifts[op.operands[1]]  # as in `i < size - row`
        if any(shifts[x] for x in op.operands + [y for region in op.regions for y in region.yields]):
            return False
        linked = {axis for pair in _links(op) for axis in pair}
        made = [] if op.name in ("fill", "empty_part", "apply") else op.results
        touched = span.intersection((x, i) for x in op.operands + made for i in (0, 1))
        if op.name == "mad" and ((op.operands[0], 1) in span or (op.operands[1], 0) in span):
            return False
        return op.name == "apply" or touched <= linked

    own = {x for op in ops for x in op.results} | {x for op in ops for r in op.regions for x in r.params}
    lengths = {side // divisor for divisor in _DIVISORS if side % divisor == 0} - {1}
    fits = all(x in own and x.type.shape[i] in lengths and (x, 1 - i) not in span for x, i in span)
    if fits and all(map(keeps_apart, ops)) and _writes_in_place(graph, loop, index, span):
        return span
    return set()


def starts_of(graph: Graph, loop: ir.Op, index: ir.Value, span: set[Axis]) -> dict[ir.Value, set[Start]]:
    """Where the program's accesses to each array start along the span."""
    inside = {*loop.regions[0].walk()}
    varying = {x for op in inside for region in op.regions for x in region.params} | {*loop.regions[0].params}
    starts: dict[ir.Value, set[Start]] = defaultdict(set)
    for op in graph.ops:
        if op.name in PURE or op.name == "while":
            continue
        for view in filter(is_array, op.operands):
            origin, start = graph.origin(view), None
            for (matrix, i), x in _corner(op) if origin and op in inside else ():
                if origin and (matrix, i) in span and reach([x], graph.sources) & varying == {index}:
                    start = origin.axes[i], x
            for array in graph.arrays(view):
                starts[array].add(start)
    return starts


def _writes_in_place(graph: Graph, loop: ir.Op, index: ir.Value, span: set[Axis]) -> bool:
    """Whether each element of a written array is touched only by this loop, at one position of the axis."""
    program, starts = graph.program, starts_of(graph, loop, index, span)
    used = {array for x in inputs(loop) if is_array(x) for array in graph.arrays(x)}
    written = used.intersection(program.body.params[i] for i in program.written)
    return all(len(starts[x]) <= 1 and None not in starts[x] for x in written)
