"""The tiles of the CPU's convolution."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.backends.cpu import isa
from jointmatrix.backends.cpu.executable import WORKSPACE_BYTES
from jointmatrix.backends.interface import Grid
from jointmatrix.dtypes import DType, bfloat16, int32, int64
from jointmatrix.isa.targets import CPU
from jointmatrix.language import cdiv
from jointmatrix.ops.matmul.problem import PLAIN, Problem, ProductKind
from jointmatrix.ops.matmul.tiles import (
    Tail,
)
from jointmatrix.runtime.places import Place

SIDES = (1024, 512, 256, 128)  # the room for a tile: the largest that fits all threads in the workspace
CHECKED_SIDE = 64
# Short rows of bits are summed so quickly that the sums must stay in the second-level cache.
SHORT_BYTES, CACHED_SIDE = 512, 256
NARROW = 8  # so few columns would leave most of each vector empty
# The room for so few rows, or columns, that `mad` does not pack the other operand; and the two other sides.
THIN_SIDES, THIN_LENGTH = (1, 4, 8), 4096
PACKED_ROW_BYTES, PACKED_B_BYTES = 2112, 544 << 10  # the most that `mad` needs for a row of A, and for B
ROW_UNIT, COLUMN_UNIT = 8, 32  # a tile is a whole number of register blocks, and of a packed result's bytes

# The costs that tiles are sized by, each as the number of multiply-adds that take as long.
PACK_COST = 24  # of one element of an operand
WAKE_COST = 2_000_000  # of using other threads at all, if sums have 32 bits
STRAGGLE = 0.1  # the part of a tile by which the last thread ends late


class CpuConfig(NamedTuple):
    tile: tuple[int, int, int]  # the most rows and columns, and the step along K
    fitted: bool  # the grid decides the size of a tile at run time
    transposed: bool  # it sums the transpose, so that vectors run down the columns
    a_type: DType
    b_type: DType
    sum_type: DType
    form: ProductKind = PLAIN
    stepped: bool = False  # it uses `mad_step`, which takes one step even if K is 0


def tile_side(size: Any, parts: Any, unit: int) -> Any:
    return cdiv(cdiv(size, parts), unit) * unit


def sums_bytes_widely(types: Problem | CpuConfig) -> bool:
    return types.sum_type is int64 and max(types.a_type.bits, types.b_type.bits) <= 8


def configure(
    problem: Problem, where: Place, tail: Tail, result_type: DType, form: ProductKind = PLAIN
) -> tuple[CpuConfig, Grid]:
    """Nothing here changes the result: each sum runs through K in ascending order.

    The checker has no `fill_part`, so it gets small tiles of a fixed size.
    """
    types = problem.a_type, problem.b_type, problem.sum_type
    if where.check:
        grid = cdiv(problem.m, CHECKED_SIDE), cdiv(problem.n, CHECKED_SIDE), problem.batches
        return CpuConfig((CHECKED_SIDE,) * 3, False, False, *types, form=form), grid
    threads = where.processors()
    side = _side(problem, threads, tail, result_type)
    if problem.a_type.bits == 1 and problem.k <= SHORT_BYTES:
        side = min(side, CACHED_SIDE)
    depth = 1024 if problem.a_type.itemsize == problem.b_type.itemsize == 1 else 256
    if problem.a_type is problem.b_type is bfloat16 and isa.selected().has_bfloat16_dot:
        depth = 512  # as many bytes as of float32, since they are not widened
    narrow = problem.n <= NARROW and problem.m >= COLUMN_UNIT and not form.sparse
    tile = (min(side, 512), COLUMN_UNIT, depth) if narrow else (side, side, depth)
    is_plain = where.target is CPU and not form.sparse and all(x.bits >= 8 for x in (*types, result_type))
    thin = next((x for x in THIN_SIDES if x >= min(problem.m, problem.n)), 0)
    if is_plain and thin:
        narrow = problem.n < problem.m
        tile = (THIN_LENGTH, thin, THIN_LENGTH) if narrow else (thin, THIN_LENGTH, THIN_LENGTH)
    stepped = is_plain and not (thin or sums_bytes_widely(problem))
    config = CpuConfig(tile, True, narrow, *types, form, stepped)
    return config, (*split(problem, max(tile[:2]), threads), problem.batches)


def _side(problem: Problem, threads: int, tail: Tail, result_type: DType) -> int:
    """A thread holds the sums, perhaps a tile of `c`, and the results unless they overwrite one of those."""
    sizes = [problem.sum_type.itemsize]
    if problem.sum_type is int64:
        sizes.append(int32.itemsize)
    if tail.c is not None and min(tail.c.geometry.shape[-2:]) > 1:
        sizes.append(tail.work_type.itemsize)
    if result_type.itemsize not in sizes:
        sizes.append(result_type.itemsize)

    def scratch_bytes(side: int) -> int:
        return side * ((side + COLUMN_UNIT) * sum(sizes) + PACKED_ROW_BYTES) + PACKED_B_BYTES

    return next((side for side in SIDES if threads * scratch_bytes(side) <= WORKSPACE_BYTES), SIDES[-1])


def split(problem: Problem, side: int, threads: int) -> tuple[int, int]:
    """The tiles down and across that should end soonest. Fewer tiles pack less; more share out better."""
    batches, m, n, k = problem[:4]

    def counts(size: int, unit: int) -> list[int]:
        fewest = cdiv(size, side)
        most = min(cdiv(size, unit), fewest + min(2 * threads, 32))
        return sorted({cdiv(size, tile_side(size, parts, unit)) for parts in range(fewest, most + 1)})

    def cost(split: tuple[int, int]) -> float:
        rows: int = tile_side(m, split[0], ROW_UNIT)
        cols: int = tile_side(n, split[1], COLUMN_UNIT)
        tiles = batches * split[0] * split[1]
        each = (rows * cols + PACK_COST * (rows + cols)) * max(k, 1)
        if tiles == 1 or threads == 1:
            return tiles * each
        rounds: int = cdiv(tiles, threads)
        return (rounds + STRAGGLE) * each + WAKE_COST * 32 / problem.sum_type.bits

    # On a tie, fewer tiles across: threads then share fewer lines of the result.
    return min(((x, y) for y in counts(n, COLUMN_UNIT) for x in counts(m, ROW_UNIT)), key=cost)
