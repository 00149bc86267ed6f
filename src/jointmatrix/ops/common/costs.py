"""A model of the time that a product takes in a given tile, where TMA feeds `wgmma`.

Only its ranking of tiles matters. That holds for all types, since a step is always 128 bytes of K.
"""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.language import cdiv
from jointmatrix.ops.common.problem import Problem

Tile = tuple[int, int]
WARPGROUP_M = 64  # the rows of one `wgmma`
_BAND = 16  # the rows that a warp stores
# In a long run, power limits the clock, and an operand's row takes as much of it as so many sums. The fit's
# runs are too short to show that.
_OPERAND = 20


class Costs(NamedTuple):
    """In nanoseconds. `tools/fit_costs.py` fits them to a card."""

    launch: float
    step: float  # the least that one takes
    row: float  # for TMA to bring one row of a step
    missing_row: float  # more, if it is outside the array
    product: float  # for each element of a tile, in each step
    write: float  # for each element of a tile
    narrow_write: float  # more, divided by the elements in each run that is stored
    send: float  # for each element of a tile whose K is split
    memory_byte: float
    cache_row: float  # for L2 to give one row of a step to any processor


HOPPER = Costs(4930, 178, 0.286, 3.86, 0.0162, 0.000876, 0.328, 0.023, 0.000249, 0.00266)


def tiles(problem: Problem, rows: int, cols: int) -> int:
    return int(problem.batches * cdiv(problem.m, rows) * cdiv(problem.n, cols))


def steps(problem: Problem, split_k: int = 1) -> int:
    return int(cdiv(problem.k * problem.a_type.itemsize, PANEL_BYTES * split_k))


def _overlapped(*times: float) -> float:
    """The time of things that go on at once, but hinder each other where they take about as long."""
    return float(sum(time**4 for time in times) ** (1 / 4))


def nanoseconds(problem: Problem, tile: Tile, split_k: int, processors: int, costs: Costs = HOPPER) -> float:
    (batches, m, n, k), (rows, cols) = problem[:4], tile
    groups, depth, area = tiles(problem, *tile) * split_k, steps(problem, split_k), rows * cols
    loads = costs.row * (rows + cols) + costs.missing_row * (max(rows - m, 0) + max(cols - n, 0))
    step = _overlapped(costs.step, loads, costs.product * (area + _OPERAND * (rows + cols)))
    run = _BAND if rows % WARPGROUP_M else gcd(cols, WARPGROUP_M)  # the first kind of tile is transposed
    end = area * (costs.write + costs.narrow_write / run + costs.send * (split_k > 1))
    memory = costs.memory_byte * batches * ((m + n) * k + m * n) * problem.a_type.itemsize
    cache = costs.cache_row * groups * depth * (rows + cols)
    return costs.launch + _overlapped(cdiv(groups, processors) * (depth * step + end), memory, cache)
