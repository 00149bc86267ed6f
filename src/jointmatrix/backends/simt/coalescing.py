"""Chooses layouts for the matrices that meet no product, and so are free to suit memory.

Such matrices form families that meet element by element. In a family's layout a lane holds runs of up to
16 bytes along the contiguous axis, and neighbouring lanes hold neighbouring runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import gcd, prod

from jointmatrix import ir
from jointmatrix.ir.analysis import CONTROL, TILE_ACCESSES, Graph, carried, is_matrix, nested
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, ROW, Layout
from jointmatrix.language import cdiv

_IN_ANY_LAYOUT = (*TILE_ACCESSES, "fill", "apply", "relabel", "flip", "columns", "reduce", "scan", "element")
_MOST_PADDED = 1.125  # the registers that longer runs of lanes may cost, beside the tightest layout
Family = dict[ir.Value, bool]  # whether each member is transposed


def _families(graph: Graph) -> Iterator[Family]:
    """A matrix of one element has only one layout, and so joins nothing."""
    links: dict[ir.Value, list[tuple[ir.Value, bool]]] = defaultdict(list)
    fixed: set[ir.Value] = set()
    for op in graph.ops:
        matrices = [x for x in op.operands + op.results if is_matrix(x) and x.type.shape != (1, 1)]
        if op.name not in (*CONTROL, *_IN_ANY_LAYOUT):
            fixed.update(matrices)
        for x, y in carried(op) if op.name in CONTROL else pairwise(matrices[:1] + matrices):
            if is_matrix(x):
                links[x].append((y, op.name == "flip" and x is not y))
                links[y].append((x, op.name == "flip" and x is not y))
    while links:
        todo, is_consistent = [next(iter(links))], True
        family = {todo[0]: False}
        while todo:
            x = todo.pop()
            for y, flips in links.pop(x):
                todo += [y] if y not in family else []
                is_consistent &= family.setdefault(y, family[x] ^ flips) == family[x] ^ flips
        if is_consistent and fixed.isdisjoint(family):
            yield family


def _contiguous(graph: Graph, view: ir.Value) -> tuple[int, bool]:
    """The view's axis along which memory most likely runs, and whether runs may start on 16 bytes."""
    if isinstance(view.type, ir.Shared):
        return view.type.axes.index(max(view.type.axes)), True
    if clip := graph.made_by(view, "slice"):
        return _contiguous(graph, clip.operands[0])
    if promise := graph.made_by(view, "aligned"):
        return promise.attrs["axis"], True
    origin = graph.origin(view, sliced=True)
    return origin.axes.index(max(origin.axes)) if origin else COL, not graph.program.options.work_group


def _layout(graph: Graph, family: Family) -> Layout:
    ops = dict.fromkeys(op for x in family for op in (graph.maker.get(x), *graph.users[x]) if op)
    shape = [max(x.type.shape[axis ^ flipped] for x, flipped in family.items()) for axis in (ROW, COL)]
    moved = {op: (op.results or op.operands[1:])[0] for op in ops if op.name in TILE_ACCESSES}
    moved = {op: x for op, x in moved.items() if x in family}
    axis, run, lanes = COL, 1, graph.program.target.lanes
    if moved:
        main = max(moved, key=lambda op: (prod(moved[op].type.shape), op.writes is not None))
        axis, may_align = _contiguous(graph, main.operands[0])
        axis ^= family[moved[main]]
        peers = (x for x in moved.values() if prod(x.type.shape) == prod(moved[main].type.shape))
        run = CHUNK_BYTES // min(x.type.dtype.itemsize for x in peers) if may_align else 1
    # An element that is written on its own should have its neighbours in the next lanes.
    if any(x.writes for op in ops if op.name == "apply" for x in nested(op)):
        run = 1
    run = gcd(run, shape[axis], 1 << max(prod(shape) // lanes, 1).bit_length() - 1)
    low, count = run.bit_length() - 1, lanes.bit_length() - 1

    def runs_in_a_lane(along: int) -> int:
        """With so many of the lane's bits along the axis."""
        return int(cdiv(shape[axis], run << along) * cdiv(shape[1 - axis], lanes >> along))

    choices = range(min(count, (shape[axis] // run - 1).bit_length()) + 1)
    least = min(map(runs_in_a_lane, choices))
    along = max(x for x in choices if runs_in_a_lane(x) <= _MOST_PADDED * least)
    return Layout((*((axis, low + i) for i in range(along)), *((1 - axis, i) for i in range(count - along))))


def coalesced_layouts(program: ir.Program) -> dict[ir.Value, Layout]:
    graph = Graph(program)
    layouts: dict[ir.Value, Layout] = {}
    for family in _families(graph):
        layout = _layout(graph, family)
        layouts |= {x: layout.T if flipped else layout for x, flipped in family.items()}
    return layouts
