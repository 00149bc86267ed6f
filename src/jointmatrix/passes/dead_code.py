"""Removes the operations, and the values carried by loops and branches, that nothing needs."""

from __future__ import annotations

from collections.abc import Callable

from jointmatrix import ir
from jointmatrix.ir.analysis import CONTROL, PURE, Graph, deciders

_REMOVABLE = PURE | {"while", "load", "load_rows", "get", "stage", "buffer", "shared"}


def has_effect(op: ir.Op) -> bool:
    return op.name not in _REMOVABLE


def remove_dead_code(program: ir.Program, is_needed: Callable[[ir.Op], bool] = has_effect) -> ir.Program:
    """Keeps the operations that `is_needed` names, and what they need. The program changes in place."""
    graph = Graph(program)
    # Each value that a loop or branch carries, as the operation and its place among that one's results.
    slots: dict[ir.Value, tuple[ir.Op, int]] = {}
    for op in (op for op in graph.ops if op.name in CONTROL and op.results):
        places = [(op, i - len(op.results)) for i in range(len(op.results))]
        slots.update(zip(op.results, places))
        slots.update(zip(op.regions[0].params[::-1], places[::-1]))

    live: set[ir.Op | ir.Value | tuple[ir.Op, int]] = set()
    todo: list[ir.Op | ir.Value | tuple[ir.Op, int]] = [*filter(is_needed, graph.ops)]
    while todo:
        if (item := todo.pop()) in live:
            continue
        live.add(item)
        if isinstance(item, ir.Value):
            source = slots.get(item) or graph.maker.get(item)
            todo += [source] if source else []
        elif isinstance(item, ir.Op):
            todo += graph.around(item)[:1]
            yields = [x for region in item.regions for x in region.yields]
            todo += deciders(item) if item.name in CONTROL else item.operands + yields
        else:
            op, place = item
            todo += [op, *(region.yields[place] for region in op.regions)]
            todo += [op.operands[place]] if op.name != "if" else []

    for op in (op for op in graph.ops if op.name in CONTROL):
        lists = [op.results, *(region.yields for region in op.regions)]
        lists += [op.operands, op.regions[0].params] if op.name != "if" else []
        dead = {place for place in range(-len(op.results), 0) if (op, place) not in live}
        for values in lists:
            values[:] = [x for i, x in enumerate(values) if i - len(values) not in dead]
    for region in (program.body, *graph.parent):
        region.ops = [op for op in region.ops if op in live]
    return program
