"""The Hopper kernel's tiles, and a model of the time that each takes.

The constants are fitted to an H100's times on some 400 products in float16, with a cold L2 cache. Only
their ranking of tiles matters, and it carries over to other types, since a step is always 128 bytes deep.
"""

from __future__ import annotations

from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.language import cdiv
from jointmatrix.ops.matmul.problem import Problem

Tile = tuple[int, int]

NARROW = 32  # the most columns of a tile for few tokens
_WIDE = [(64, 64), (64, 128), *((128, cols) for cols in (64, 128, 160, 192, 224, 256))]
# The larger the tile, the longer its parts take to meet.
_WIDE_IN_PARTS = {2: [(64, 64), (128, 64)]}

# How many work-groups an H100 runs at once, by the size of their clusters. They fix the order of summation,
# so they do not follow the card's size.
_AT_ONCE = {1: 132, 2: 132, 3: 117, 4: 120, 6: 102, 8: 112}
_NARROW_PARTS, _WIDE_PARTS = (2, 4, 8), (2, 3, 4, 6)
_MIN_STEPS = 3  # of a part

# In nanoseconds.
_ROW, _MISSING_ROW = 0.83, 0.74  # for TMA to bring one row of a step; and more, if it is outside the array
_PRODUCT, _WRITE, _SEND = 0.0164, 0.03, 0.152  # for each element of a tile: in each step, and at the end
_MEET = 310
_MEMORY_BYTE, _CACHE_BYTE = 1 / 2500, 1 / 13700


def tiles(problem: Problem, rows: int, cols: int) -> int:
    return int(problem.batches * cdiv(problem.m, rows) * cdiv(problem.n, cols))


def steps(problem: Problem, parts: int = 1) -> int:
    return int(cdiv(problem.k * problem.a_type.itemsize, PANEL_BYTES * parts))


def wide_tiles(parts: int) -> list[Tile]:
    return _WIDE if parts == 1 else _WIDE_IN_PARTS.get(parts, _WIDE[:1])


def narrow_tiles(problem: Problem, parts: int) -> list[Tile]:
    cols = NARROW if problem.n > NARROW // 2 else NARROW // 2
    return [(64, cols), (128, cols)] if parts == 1 else [(64, cols)]


def _overlapped(*times: float) -> float:
    """The time of things that go on at once, but hinder each other where they take about as long."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def nanoseconds(problem: Problem, tile: Tile, parts: int, processors: int) -> float:
    """Without what every launch takes."""
    (batches, m, n, k), (rows, cols) = problem[:4], tile
    groups, depth, inside = tiles(problem, *tile) * parts, steps(problem, parts), min(rows, m) + min(cols, n)
    loads = _ROW * (rows + cols) + _MISSING_ROW * (rows + cols - inside)
    step = _overlapped(loads, _PRODUCT * rows * cols)
    own = cdiv(groups, processors) * depth * step + _WRITE * rows * cols
    memory = _MEMORY_BYTE * batches * ((m + n) * k + m * n) * problem.a_type.itemsize
    cache = _CACHE_BYTE * groups * depth * inside * PANEL_BYTES
    return _overlapped(own, memory, cache) + (parts > 1) * (_MEET + _SEND * rows * cols)


def best_parts(problem: Problem) -> int:
    """Among how many work-groups of a cluster K is best shared, if both operands are K-major."""
    if problem.m < problem.n and problem.m <= NARROW:
        problem = problem._replace(m=problem.n, n=problem.m)
    is_narrow = problem.n <= NARROW

    def time(parts: int) -> float:
        choices = narrow_tiles(problem, parts) if is_narrow else wide_tiles(parts)
        if parts > 1:
            depth = steps(problem, parts)
            is_sound = depth >= _MIN_STEPS and (parts - 1) * depth < steps(problem)
            choices = [x for x in choices if is_sound and tiles(problem, *x) * parts <= _AT_ONCE[parts]]
        return min((nanoseconds(problem, x, parts, _AT_ONCE[parts]) for x in choices), default=float("inf"))

    return min((1, *(_NARROW_PARTS if is_narrow else _WIDE_PARTS)), key=time)
