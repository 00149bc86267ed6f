"""Picks a GPU kernel and its tiles. These are pure functions: nothing is timed.

Every choice sums K in ascending order with instructions that give the same bits, so it may depend on
strides and on the number of processors. The parts of K, which do fix the bits, come from `split.py`.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.backends.interface import Grid
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP, WARPGROUP_M
from jointmatrix.dtypes import DType, bit, float32, float64, int8, int64
from jointmatrix.frontend.scalars import container
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES, PANEL_BYTES
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target
from jointmatrix.language import cdiv
from jointmatrix.ops.hopper import Pipeline, chunk_width, stage_count
from jointmatrix.ops.matmul import costs
from jointmatrix.ops.matmul.costs import NARROW, Tile, tiles
from jointmatrix.ops.matmul.hopper import stage_bytes
from jointmatrix.ops.matmul.problem import PLAIN, MemoryLayout, Problem, ProductKind
from jointmatrix.ops.matmul.split_k_cluster import exchange_bytes

# Below this many multiplications in whole tiles, tensor maps and a pipeline cost more than they gain.
_HOPPER_MIN_WORK = 2**22
# An operand is repacked for TMA only if each of its elements is then used this many times.
_REPACK_MIN_USES = 256
_RARE_TILES = ((64, 64), (128, 128), (128, 256))
_SPARSE_TILES = ((64, 64), (64, 128), (128, 64), (128, 128), (128, 256))
# Shared memory limits a sparse product. This tile reads the least of it, but cannot hide its writes.
_DEEP_SPARSE_TILE, _DEEP_STEPS = (256, 192), 64
_LARGE_TILES = ((128, 192), (128, 256), _DEEP_SPARSE_TILE)
_ENOUGH_STAGES = 5
_STREAMED_BYTES = 40 * 10**6  # a loop that reads a smaller array again finds it in L2


class HopperConfig(NamedTuple):
    pipeline: Pipeline
    depth: int  # of a stage, along K
    group_m: int
    a_type: DType
    b_type: DType
    a_k_major: bool
    b_k_major: bool
    tma_store: bool
    stores_columns: bool = False  # the result lies in memory as its transpose
    form: ProductKind = PLAIN
    overlap_epilogue: bool = False  # a tile is written while the next one is summed
    evict_first: tuple[bool, bool, bool] = (False, False, False)  # A, B and the result: L2 need not keep it


class PortableConfig(NamedTuple):
    tile: tuple[int, int, int]
    part: tuple[int, int, int]  # what one sub-group multiplies at once
    stages: int
    group_m: int
    a_type: DType
    b_type: DType
    sum_type: DType
    a_k_major: bool
    b_k_major: bool
    aligned: bool  # both are; otherwise each copy finds out for itself
    form: ProductKind = PLAIN

    @property
    def options(self) -> Options:
        return Options(self.tile[0] // self.part[0] * (self.tile[1] // self.part[1]), unchecked=True)


def _has_instruction(problem: Problem, target: Target, form: ProductKind = PLAIN) -> bool:
    """Bits and 4-bit values have one wherever bytes do."""
    a, b = (int8 if dtype.per_byte > 1 else dtype for dtype in (problem.a_type, problem.b_type))
    return fastest(target, (16, 8, 32), (a, b, problem.sum_type), sparse=form.sparse) is not None


def has_wgmma(problem: Problem, target: Target, form: ProductKind = PLAIN) -> bool:
    """On this device, whose driver may be older than some forms. 4-bit values are widened to bytes."""
    a, b = (container(dtype) if dtype.per_byte > 1 else dtype for dtype in (problem.a_type, problem.b_type))
    types, shape = (a, b, problem.sum_type), (WARPGROUP_M, 8, 32)
    return fastest(target, shape, types, sparse=form.sparse, subgroups=WARPGROUP) is not None


def hopper_repacks(
    problem: Problem, target: Target, a: MemoryLayout, b: MemoryLayout, form: ProductKind = PLAIN
) -> tuple[bool, bool] | None:
    """Whether A and B must be repacked for the Hopper kernel. None if the portable kernel should run."""
    m, n, k = problem[1:4]
    if not has_wgmma(problem, target, form):
        return None
    count = tiles(problem, WARPGROUP_M, WARPGROUP_M)
    if count * WARPGROUP_M * WARPGROUP_M * k < _HOPPER_MIN_WORK or max(m, n, k, count) >= 2**30:
        return None
    if problem.a_type.bits == 4:  # there is no such `wgmma`, so both are widened
        return None if form.sparse or min(m, n) < _REPACK_MIN_USES else (True, True)
    transposes = problem.a_type.bits == 16  # `wgmma` reads all other types along K only
    repack_a = not (a.tma and (a.row_major or (transposes and not form.sparse)))
    repack_b = not (b.tma and (not b.row_major or transposes))
    if (repack_a and n < _REPACK_MIN_USES) or (repack_b and m < _REPACK_MIN_USES):
        return None
    return repack_a, repack_b


def has_few_rows(problem: Problem, target: Target, a: MemoryLayout, b: MemoryLayout) -> bool:
    """Whether the Hopper kernel should compute the transpose, in narrow tiles."""
    is_wide = problem.m <= NARROW and problem.m < problem.n and a.row_major
    return is_wide and hopper_repacks(problem, target, a, b) == (False, False)


def _hopper_tiles(
    problem: Problem, b: MemoryLayout, is_common: bool, form: ProductKind, parts: int
) -> list[Tile]:
    """The tiles to choose from. Rare layouts have few, which bounds the variants."""
    if problem.n <= NARROW and not b.row_major:
        return costs.narrow_tiles(problem, parts)
    choices = costs.wide_tiles(parts)
    if not is_common:
        return [tile for tile in choices if tile in _RARE_TILES]
    if form.sparse and parts == 1:
        # For bytes, that tile's metadata is more than one copy can bring.
        is_deep = costs.steps(problem) >= _DEEP_STEPS and problem.a_type.itemsize > 1
        return [*_SPARSE_TILES, *[_DEEP_SPARSE_TILE] * is_deep]
    return [tile for tile in choices if tile[1] % WARPGROUP_M == 0 or not b.row_major]


def _evict_first(problem: Problem, tile: Tile, parts: int, result_bytes: int) -> tuple[bool, bool, bool]:
    """Whether A, B and the result are too large for L2 to keep, and no later tile needs them.

    Evicting such an array first spares what else is there. To bound the variants, only the tiles that suit
    such a product do it, and only for one array.
    """
    (batches, m, n, k), (rows, cols) = problem[:4], tile
    row = batches * k * problem.a_type.itemsize * (cols <= 2 * WARPGROUP_M and parts <= 2)
    sizes = m * row * (n <= cols), n * row * (m <= 2 * rows), result_bytes * (tile in _LARGE_TILES)
    largest = sizes.index(max(sizes)) if max(sizes) >= _STREAMED_BYTES else None
    return largest == 0, largest == 1, largest == 2


def hopper_config(
    problem: Problem,
    target: Target,
    processors: int,
    a: MemoryLayout,
    b: MemoryLayout,
    d: MemoryLayout,
    d_type: DType,
    form: ProductKind = PLAIN,
    parts: int = 1,
) -> tuple[HopperConfig, Grid]:
    """K is shared among `parts` work-groups."""
    run = (problem.n if d.row_major else problem.m) * d_type.itemsize
    tma_store = d.tma and 8 <= d_type.bits <= 32 and run % CHUNK_BYTES == 0 and (d.row_major or form.sparse)
    is_common = a.row_major and tma_store
    choices = _hopper_tiles(problem, b, is_common, form, parts)
    rows, cols = tile = min(choices, key=lambda x: costs.nanoseconds(problem, x, parts, processors))
    tma_store &= not (cols <= NARROW and d.row_major)

    # A pair shares its loads of B. That helps large tiles in several waves, and any tile of a ragged
    # operand, unless the padding adds a wave.
    count, paired = tiles(problem, rows, cols), 2 * tiles(problem, 2 * rows, cols)
    waves = cdiv(count, processors)
    helps = (tile in _LARGE_TILES and waves > 1) or (b.ragged and cols > NARROW and problem.m > rows)
    fits = (
        min(processors, target.cluster) > 1
        and parts == 1
        and waves == cdiv(paired, processors - processors % 2)
    )
    cluster, slabs = 2 if helps and fits else 1, 2 if tile == _DEEP_SPARSE_TILE else 1

    room = target.shared_bytes - exchange_bytes(rows, cols, parts)
    each = stage_bytes(rows, cols, problem.a_type, form.sparse)
    more, fewer = (
        stage_count(room, each, tma_store * rows // WARPGROUP_M // slabs, boxes) for boxes in (1, 2)
    )
    stages, store_buffers = (more, 1) if fewer < more <= _ENOUGH_STAGES else (fewer, 2)
    fits_16_bits = (
        8 * problem.k < 2**16 and d_type.bits <= 32
        if problem.a_type is bit
        else d_type.bits == 16 and is_common
    )
    has_time = costs.steps(problem) >= cols // chunk_width(d_type, cols, tma_store)
    result_bytes = problem.batches * problem.m * problem.n * d_type.itemsize
    overlap = slabs > 1 or not form.sparse
    config = HopperConfig(
        Pipeline(rows, cols, problem.sum_type, stages, cluster, overlap, slabs, store_buffers, parts),
        PANEL_BYTES // problem.a_type.itemsize,
        16 // cluster,
        problem.a_type,
        problem.b_type,
        a.row_major,
        not b.row_major,
        tma_store,
        tma_store and not d.row_major,
        form,
        overlap_epilogue=fits_16_bits and has_time and waves > 1 and rows == 2 * WARPGROUP_M <= cols,
        evict_first=(False,) * 3
        if b.ragged
        else _evict_first(problem, tile, parts, result_bytes * tma_store),
    )
    return config, _hopper_grid(problem, config.pipeline, processors)


def _hopper_grid(problem: Problem, shape: Pipeline, processors: int) -> Grid:
    """If each work-group has one tile, the grid has the tiles' shape, which saves finding it by division."""
    team = shape.cluster * shape.parts
    down, across = problem.batches * cdiv(problem.m, shape.rows * shape.cluster), cdiv(problem.n, shape.cols)
    if shape.parts == 1 and team * down * across > processors:
        return processors - processors % team, 1, 1
    # Neighbours should share the larger operand.
    is_tall = problem.m >= 2 * problem.n and across > 1 and shape.parts == 1
    return (team, across, down) if is_tall else (team * down, across, 1)


def portable_config(
    problem: Problem,
    target: Target,
    processors: int,
    a: MemoryLayout,
    b: MemoryLayout,
    form: ProductKind = PLAIN,
) -> tuple[PortableConfig, int]:
    """The configuration, and the number of work-groups."""
    size = max(problem.a_type.itemsize, problem.b_type.itemsize)
    on_cores = _has_instruction(problem, target, form)
    roomy = on_cores or problem.sum_type not in (int64, float64)
    large = roomy and min(problem.m, problem.n) > 64 and tiles(problem, 128, 128) >= processors
    side, part = (128, (64, 32)) if large else (64, (32, 32))
    if on_cores or size == 1:  # bytes that are summed in int64 still go through the int32 instruction
        part_k = max(32 // size, 16 if size == 8 and target.generation == 90 else 8)
        tile_k = min(32 if size == 8 else PANEL_BYTES // size, target.shared_bytes // (6 * side * size))
        tile_k = 1 << tile_k.bit_length() - 1
    else:
        part_k, tile_k = max(4, 16 // min(problem.a_type.itemsize, problem.b_type.itemsize)), 16
    if form.sparse:  # a sparse instruction has twice the K
        part_k, tile_k = (64 // size, PANEL_BYTES // size) if on_cores else (16, 16)
    stages = min(3 if on_cores else 4, target.shared_bytes // (2 * side * tile_k * size))
    if target.vendor == "amd":
        # These chips copy through registers, so a deep ring hides nothing. A second work-group does.
        most = target.shared_bytes // (8 * side * size)
        stages, tile_k = 2, min(tile_k, 1 << most.bit_length() - 1)
        part = (64, 64) if large and on_cores and target.lanes == 64 else part
    cols = side
    if large and target.name == "sm_90" and not form.sparse:
        if problem.a_type is problem.b_type is float64:  # one work-group runs while the other waits
            cols, tile_k, part_k = side // 2, 16, 8
        elif problem.a_type is problem.b_type is float32:
            tile_k, stages = 32, 3
    config = PortableConfig(
        (side, cols, tile_k),
        (*part, part_k),
        stages,
        8,
        *problem[4:],
        a.row_major,
        not b.row_major,
        a.aligned and b.aligned,
        form,
    )
    return config, tiles(problem, side, cols)
