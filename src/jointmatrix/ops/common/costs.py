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
# In a long run, power limits the clock, and an operand's row takes as much of it as so many sums. The fit's
# runs are too short to show that.
_OPERAND = 20


class Costs(NamedTuple):
    """In about nanoseconds. `tools/fit_costs.py` fits them so that they pick a card's fastest tiles."""

    launch: float
    step: float  # the least that one takes
    row: float  # for TMA to bring one row of a step
    missing_row: float  # more, if it is outside the array
    product: float  # for each element of a tile, in each step
    shared_row: float  # for a warpgroup to read one row of a step from shared memory
    write: float  # for each element of a tile
    piece: float  # for each TMA store of a warp's band
    send: float  # for each element of a tile whose K is split
    memory_byte: float
    cache_row: float  # for L2 to give one row of a step to any processor


HOPPER = Costs(1550, 65.4, 0.114, 6.05, 0.0168, 0.706, 0.000767, 67.2, 0.167, 0.000111, 0.00788)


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
    height, width = (cols, rows) if rows % WARPGROUP_M else tile  # the first kind of tile is transposed
    reads = costs.shared_row * height / WARPGROUP_M * (WARPGROUP_M + width)
    step = _overlapped(costs.step, loads, reads, costs.product * (area + _OPERAND * (rows + cols)))
    end = area * (costs.write + costs.send * (split_k > 1)) + costs.piece * width / gcd(width, WARPGROUP_M)
    memory = costs.memory_byte * batches * ((m + n) * k + m * n) * problem.a_type.itemsize
    cache = costs.cache_row * groups * depth * (rows + cols)
    return costs.launch + _overlapped(cdiv(groups, processors) * (depth * step + end), memory, cache)
