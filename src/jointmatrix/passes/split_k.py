"""Finds the loop of a kernel that splits K in its source:

    for part in range(4):
        total += (a product that starts from zero)

No turn needs another's product, so the work-groups of a cluster can each take one turn, and then fold their
results in the loop's order. The bits stay those of the source.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.ir.analysis import Graph, captured, defined_in, is_matrix, nested
from jointmatrix.isa.targets import PORTABLE_CLUSTER, Target

SEND_PTX = 81  # the first with `st.async`
PROCESSORS = 132  # an H100's. On a smaller part of one, the clusters take more waves, and lose little
_MOST_WAVES = 4  # of clusters; each wave fills and drains its pipeline


class SplitK(NamedTuple):
    loop: ir.Op
    turns: range
    fold: ir.Op  # the `apply` that takes the total and a turn's result
    result: ir.Value  # of a turn


def _as_split_k(graph: Graph, loop: ir.Op) -> SplitK | None:
    start, stop, step = map(graph.constant, loop.operands[:3])
    if start is None or stop is None or not step or len(loop.results) != 1:
        return None
    body, turns = loop.regions[0], range(start, stop, step)
    total, fold = body.params[1], graph.made_by(body.yields[0], "apply")
    if not fold or graph.users[total] != [fold] or len(fold.operands) != 2 or len(fold.results) != 1:
        return None
    result, inside = fold.operands[fold.operands[0] is total], [*nested(loop)]
    is_sound = (
        turns[1:]
        and not turns[PORTABLE_CLUSTER:]
        and graph.users[fold.results[0]] == [loop]
        and not captured(fold) & defined_in(loop)
        and not any(op.writes or op.name == "stop" for op in inside)
        and any(op.name in ("mad", "wgmma") for op in inside)
    )
    fits = is_matrix(result) and result.type.shape == total.type.shape and result.type.dtype.itemsize == 4
    return SplitK(loop, turns, fold, result) if is_sound and fits else None


def find_split_k(graph: Graph, region: ir.Region) -> SplitK | None:
    """Among the statements of `region`. Each work-group repeats those before it, so they must not write."""
    for op in region.ops:
        if op.name == "for" and (found := _as_split_k(graph, op)):
            return found
        if any(x.writes for x in nested(op)):
            break
    return None


def uses_clusters(target: Target, tiles: int, split_k: int) -> bool:
    """Whether there can be a cluster for each tile, and it ends sooner than a work-group with a whole one."""
    waves = -(tiles * split_k // -PROCESSORS)
    is_possible = split_k <= target.cluster and target.ptx >= SEND_PTX
    return is_possible and waves <= _MOST_WAVES and waves < -(tiles // -PROCESSORS) * split_k
