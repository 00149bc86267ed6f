"""The CPU product. A work-group sums one large tile; `mad` packs its operands and blocks for the caches."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.backends.cpu.executable import WORKSPACE_BYTES
from jointmatrix.backends.cpu.language import fill_part
from jointmatrix.backends.interface import Grid
from jointmatrix.compiler.language import Const, cdiv, fill, group_count, group_id, load, mad, store
from jointmatrix.dtypes import DType, int32, int64
from jointmatrix.ops.matmul.problem import Problem
from jointmatrix.ops.matmul.tiles import batch_index, finish, place

SIDES = (1024, 512, 256)  # the room for a tile; the largest that lets all threads fit in the workspace
CHECKED_SIDE = 64
ROW_UNIT, COLUMN_UNIT = 4, 32  # a tile is a whole number of register blocks

# The costs that tiles are sized by, each as the number of multiply-adds that take as long.
PACK_COST = 24  # of one element of an operand
WAKE_COST = 4_000_000  # of using other threads at all
STRAGGLE = 0.1  # the part of a tile by which the last thread ends late


class CpuConfig(NamedTuple):
    tile: tuple[int, int, int]  # the most rows and columns, and the step along K
    fitted: bool  # the grid decides the size of a tile at run time
    a_type: DType
    b_type: DType
    sum_type: DType


def tile_side(size: Any, parts: Any, unit: int) -> Any:
    return cdiv(cdiv(size, parts), unit) * unit


def cpu_matmul(a: Any, b: Any, d: Any, tail: Any, config: Const) -> None:
    """The grid counts the tiles down, the tiles across and the batches."""
    tile_m, tile_n, tile_k = config.tile
    (m, n), down, across = d.shape[-2:], group_count(0), group_count(1)
    rows, cols = tile_m, tile_n
    if config.fitted:
        rows, cols = tile_side(m, down, ROW_UNIT), tile_side(n, across, COLUMN_UNIT)
    number = (group_id(2) * across + group_id(1)) * down + group_id(0)
    batch, row, col = place(number, d, (rows, cols), 4)
    a, b = a[batch_index(a, batch)], b[batch_index(b, batch)]

    def zeros(dtype: DType) -> Any:
        if config.fitted:
            return fill_part(0, (tile_m, tile_n), dtype, (min(rows, m - row), min(cols, n - col)))
        return fill(0, (tile_m, tile_n), dtype)

    sums = zeros(config.sum_type)
    for k in range(0, a.shape[1], tile_k):
        x = load(a, (row, k), (tile_m, tile_k), "a", config.a_type)
        y = load(b, (k, col), (tile_k, tile_n), "b", config.b_type)
        if config.sum_type is int64 and config.a_type.bits == config.b_type.bits == 8:
            sums += mad(x, y, zeros(int32))  # one step's sum is exact in int32
        else:
            sums = mad(x, y, sums)
    store(d[batch], (row, col), finish(sums, d, batch, row, col, tail))


def configure(problem: Problem, threads: int, checked: bool = False) -> tuple[CpuConfig, Grid]:
    """Nothing here changes the result: each sum runs through K in ascending order.

    The checker has no `fill_part`, so `checked` asks for small tiles of a fixed size.
    """
    types = problem.a_type, problem.b_type, problem.sum_type
    if checked:
        grid = cdiv(problem.m, CHECKED_SIDE), cdiv(problem.n, CHECKED_SIDE), problem.batches
        return CpuConfig((CHECKED_SIDE,) * 3, False, *types), grid
    # Beside the sums there may be a tile of `c` and one of results, and the packed operands.
    size = problem.sum_type.itemsize
    side = next((x for x in SIDES if threads * (3 * x * x * size + 2048 * x) <= WORKSPACE_BYTES), SIDES[-1])
    depth = 1024 if problem.a_type.bits == problem.b_type.bits == 8 else 256
    return CpuConfig((side, side, depth), True, *types), (*_split(problem, side, threads), problem.batches)


def _split(problem: Problem, side: int, threads: int) -> tuple[int, int]:
    """The tiles down and across that should end soonest. Fewer tiles pack less; more share out better."""
    batches, m, n, k = problem[:4]

    def counts(size: int, unit: int) -> list[int]:
        fewest = cdiv(size, side)
        most = min(cdiv(size, unit), fewest + min(2 * threads, 32))
        return sorted({cdiv(size, tile_side(size, parts, unit)) for parts in range(fewest, most + 1)})

    def cost(split: tuple[int, int]) -> float:
        rows, cols = tile_side(m, split[0], ROW_UNIT), tile_side(n, split[1], COLUMN_UNIT)
        tiles, each = batches * split[0] * split[1], (rows * cols + PACK_COST * (rows + cols)) * max(k, 1)
        if tiles == 1 or threads == 1:
            return tiles * each
        return (cdiv(tiles, threads) + STRAGGLE) * each + WAKE_COST

    return min(((x, y) for x in counts(m, ROW_UNIT) for y in counts(n, COLUMN_UNIT)), key=cost)
