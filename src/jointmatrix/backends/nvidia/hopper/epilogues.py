"""Finds what of a tile's epilogue can wait for the next tile's products, beside the store itself."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.ir.analysis import Graph, captured, defined_in
from jointmatrix.ir.rewriting import Rewriter


class Epilogue(NamedTuple):
    """What is stored follows from `source` element by element, and from nothing else of its tile."""

    source: ir.Value
    steps: list[ir.Op]

    def piece(self, code: Rewriter, held: ir.Value) -> ir.Value:
        """Emits it for some columns of the source."""
        for op in self.steps:
            kind, code.location = replace(op.results[0].type, shape=held.type.shape), op.location
            held = code.make("apply", kind, held, regions=[code.copy_region(op.regions[0])], shape=kind.shape)
        return held


def narrowest(graph: Graph, loop: ir.Op, stored: ir.Value) -> Epilogue:
    """From the matrix that takes the fewest registers, on the way to one that `loop` stores. A load would
    hold the next product up, so no step after it has one."""
    best, value, steps, own = Epilogue(stored, []), stored, list[ir.Op](), defined_in(loop)
    while (op := graph.made_by(value, "apply")) and len(op.operands) == len(op.results) == 1:
        body = op.regions[0]
        is_placed = any(graph.users[x] for x in body.params[1:]) or captured(op) & own
        if is_placed or any(x.name not in ir.ARITHMETIC for x in body.ops):
            break
        (value,), steps = op.operands, [op, *steps]
        if value.type.shape == stored.type.shape and 8 <= value.type.dtype.bits < best.source.type.dtype.bits:
            best = Epilogue(value, steps)
    return best
