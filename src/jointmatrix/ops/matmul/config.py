"""Picks a GPU kernel and its tiles. These are pure functions: nothing is timed.

Every choice sums K in ascending order with instructions that give the same bits, so it may depend on
strides and on the number of processors.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.backends.simt.shared import PANEL_BYTES
from jointmatrix.compiler.ir import Options
from jointmatrix.compiler.language import cdiv
from jointmatrix.dtypes import DType, bit, float64, int8, int64
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target
from jointmatrix.ops.hopper import SLAB, Pipeline, chunk_width, stage_count
from jointmatrix.ops.matmul.hopper import stage_bytes
from jointmatrix.ops.matmul.problem import PLAIN, Form, Problem, Storage

# Below this many multiplications, setting up tensor maps and a pipeline costs more than it gains.
_HOPPER_MIN_WORK = 2**22
# An operand is repacked for TMA only if each of its elements is then used this many times.
_REPACK_MIN_USES = 256
# Each Hopper tile, with its rate beside the largest's: small tiles wait for shared memory.
_HOPPER_RATES = {(128, 256): 1.0, (128, 128): 0.85, (64, 128): 0.6, (64, 64): 0.4}
_FEW_COLUMNS = 16


class HopperConfig(NamedTuple):
    pipeline: Pipeline
    depth: int  # of a stage, along K
    swath: int
    a_type: DType
    b_type: DType
    a_k_major: bool
    b_k_major: bool
    tma_store: bool
    stores_columns: bool = False  # the result lies in memory as its transpose
    form: Form = PLAIN
    defers: bool = False  # a tile is written while the next one is summed


class PortableConfig(NamedTuple):
    tile: tuple[int, int, int]
    part: tuple[int, int, int]  # what one sub-group multiplies at once
    stages: int
    swath: int
    a_type: DType
    b_type: DType
    sum_type: DType
    a_k_major: bool
    b_k_major: bool
    aligned: bool  # both are; otherwise each copy finds out for itself
    form: Form = PLAIN

    @property
    def options(self) -> Options:
        return Options(self.tile[0] // self.part[0] * (self.tile[1] // self.part[1]), trusted=True)


def tiles(problem: Problem, rows: int, cols: int) -> int:
    return int(problem.batches * cdiv(problem.m, rows) * cdiv(problem.n, cols))


def _has_instruction(problem: Problem, target: Target, form: Form = PLAIN) -> bool:
    """Bits and 4-bit values have one wherever bytes do."""
    a, b = (int8 if dtype.per_byte > 1 else dtype for dtype in (problem.a_type, problem.b_type))
    return fastest(target.name, (16, 8, 32), (a, b, problem.sum_type), sparse=form.sparse) is not None


def hopper_repacks(
    problem: Problem, target: Target, a: Storage, b: Storage, form: Form = PLAIN
) -> tuple[bool, bool] | None:
    """Whether A and B must be repacked for the Hopper kernel. None if the portable kernel should run."""
    batches, m, n, k = problem[:4]
    if target.name != "sm_90" or problem.sum_type is float64 or not _has_instruction(problem, target, form):
        return None
    if batches * m * n * k < _HOPPER_MIN_WORK or max(m, n, k, tiles(problem, SLAB, SLAB)) >= 2**30:
        return None
    if problem.a_type.bits == 4:  # there is no such `wgmma`, so both are widened
        return None if form.sparse or min(m, n) < _REPACK_MIN_USES else (True, True)
    transposes = problem.a_type.bits == 16  # `wgmma` reads all other types along K only
    repack_a = not (a.tma and (a.row_major or (transposes and not form.sparse)))
    repack_b = not (b.tma and (not b.row_major or transposes))
    if (repack_a and n < _REPACK_MIN_USES) or (repack_b and m < _REPACK_MIN_USES):
        return None
    return repack_a, repack_b


def _hopper_tile(problem: Problem, processors: int, b: Storage, form: Form) -> tuple[int, int]:
    def time(tile: tuple[int, int]) -> float:
        return float(cdiv(tiles(problem, *tile), processors) * tile[0] * tile[1] / _HOPPER_RATES[tile])

    if form.sparse and problem.n <= _FEW_COLUMNS:  # the time is that of reading A
        return SLAB if tiles(
            problem, SLAB, SLAB
        ) <= processors else 2 * SLAB, SLAB if b.row_major else _FEW_COLUMNS
    return min(_HOPPER_RATES, key=time)


def hopper_config(
    problem: Problem,
    target: Target,
    processors: int,
    a: Storage,
    b: Storage,
    d: Storage,
    d_type: DType,
    form: Form = PLAIN,
) -> tuple[HopperConfig, int]:
    """The configuration, and the number of work-groups."""
    rows, cols = _hopper_tile(problem, processors, b, form)
    count, paired = tiles(problem, rows, cols), 2 * tiles(problem, 2 * rows, cols)
    # A pair shares its loads of B. That is worth nothing in one wave, or if the padding adds a wave.
    waves = cdiv(count, processors)
    is_large = rows > SLAB and cols > _FEW_COLUMNS
    cluster = 2 if is_large and 1 < waves == cdiv(paired, processors - processors % 2 or 2) else 1
    depth = PANEL_BYTES // problem.a_type.itemsize
    if d.row_major:
        fits_tma = problem.n * d_type.itemsize % 16 == 0 and cols * d_type.itemsize >= PANEL_BYTES
    else:
        fits_tma = problem.m * d_type.itemsize % 16 == 0 and form.sparse
    tma_store = d.tma and 8 <= d_type.bits <= 32 and fits_tma
    each = stage_bytes(rows, cols, problem.a_type, form.sparse)
    stages = stage_count(target.shared_bytes, each, tma_store * rows // SLAB)
    fits_16_bits = 8 * problem.k < 2**16 if problem.a_type is bit else d_type.bits == 16
    has_time = cdiv(problem.k, depth) >= cols // chunk_width(d_type, cols, tma_store)
    config = HopperConfig(
        Pipeline(rows, cols, problem.sum_type, stages, cluster, overlap=not form.sparse),
        depth,
        16 // cluster,
        problem.a_type,
        problem.b_type,
        a.row_major,
        not b.row_major,
        tma_store,
        tma_store and not d.row_major,
        form,
        defers=fits_16_bits and has_time and waves > 1 and cols == 256,
    )
    return config, min(paired if cluster > 1 else count, processors - processors % cluster)


def portable_config(
    problem: Problem, target: Target, processors: int, a: Storage, b: Storage, form: Form = PLAIN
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
    if target.lanes == 64:
        # These chips copy through registers, so a deep ring hides nothing. A second work-group does.
        stages, tile_k = 2, min(tile_k, target.shared_bytes // (8 * side * size))
        part = (64, 64) if large and on_cores else part
    config = PortableConfig(
        (side, side, tile_k),
        (*part, part_k),
        stages,
        8,
        *problem[4:],
        a.row_major,
        not b.row_major,
        a.aligned and b.aligned,
        form,
    )
    return config, tiles(problem, side, side)
