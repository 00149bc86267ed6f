"""Picks a GPU kernel and its tiles. These are pure functions: nothing is timed.

Every choice sums K in ascending order with instructions that give the same bits, so it may depend on
strides and on the number of processors.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.backends.simt.shared import CHUNK_BYTES, PANEL_BYTES
from jointmatrix.compiler.ir import Options
from jointmatrix.compiler.language import cdiv
from jointmatrix.dtypes import DType, bit, float64, int8, int64
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target
from jointmatrix.ops.hopper import SLAB, Pipeline, chunk_width, stage_count
from jointmatrix.ops.matmul.hopper import stage_bytes
from jointmatrix.ops.matmul.problem import PLAIN, Form, Problem, Storage

# Below this many multiplications in whole tiles, tensor maps and a pipeline cost more than they gain.
_HOPPER_MIN_WORK = 2**22
# An operand is repacked for TMA only if each of its elements is then used this many times.
_REPACK_MIN_USES = 256
# Each Hopper tile, with its rate beside the largest's: small tiles wait for shared memory.
_HOPPER_RATES = {
    (128, 256): 1.0, (128, 224): 0.98, (128, 192): 0.96, (128, 160): 0.92, (128, 128): 0.85,
    (64, 128): 0.6, (64, 64): 0.4,
}  # fmt: skip
_NARROW = (16, 32)  # the columns of the tiles for few tokens

Tile = tuple[int, int]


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
    m, n, k = problem[1:4]
    if target.name != "sm_90" or problem.sum_type is float64 or not _has_instruction(problem, target, form):
        return None
    count = tiles(problem, SLAB, SLAB)
    if count * SLAB * SLAB * k < _HOPPER_MIN_WORK or max(m, n, k, count) >= 2**30:
        return None
    if problem.a_type.bits == 4:  # there is no such `wgmma`, so both are widened
        return None if form.sparse or min(m, n) < _REPACK_MIN_USES else (True, True)
    transposes = problem.a_type.bits == 16  # `wgmma` reads all other types along K only
    repack_a = not (a.tma and (a.row_major or (transposes and not form.sparse)))
    repack_b = not (b.tma and (not b.row_major or transposes))
    if (repack_a and n < _REPACK_MIN_USES) or (repack_b and m < _REPACK_MIN_USES):
        return None
    return repack_a, repack_b


def has_few_rows(problem: Problem, target: Target, a: Storage, b: Storage) -> bool:
    """Whether the Hopper kernel should compute the transpose, in narrow tiles."""
    is_wide = problem.m <= _NARROW[-1] < problem.n and a.row_major and not b.row_major
    return is_wide and hopper_repacks(problem, target, a, b) == (False, False)


def _hopper_tiles(problem: Problem, a: Storage, b: Storage, tma_store: bool, form: Form) -> dict[Tile, float]:
    """The tiles to choose from, with their rates. Rare layouts have few, which bounds the variants."""
    if a.row_major and problem.n <= _NARROW[-1] and (form.sparse or not b.row_major):
        cols = SLAB if b.row_major else next(cols for cols in _NARROW if cols >= problem.n)
        return {(SLAB, cols): 1.0, (2 * SLAB, cols): 1.01}  # the time is that of reading A
    if not (a.row_major and tma_store):
        return {tile: _HOPPER_RATES[tile] for tile in ((128, 256), (128, 128), (64, 64))}
    unit = 128 if form.sparse else SLAB if b.row_major else 1
    return {tile: rate for tile, rate in _HOPPER_RATES.items() if tile[0] == SLAB or tile[1] % unit == 0}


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
    run = (problem.n if d.row_major else problem.m) * d_type.itemsize
    tma_store = d.tma and 8 <= d_type.bits <= 32 and run % CHUNK_BYTES == 0 and (d.row_major or form.sparse)
    rates = _hopper_tiles(problem, a, b, tma_store, form)
    rows, cols = min(rates, key=lambda x: cdiv(tiles(problem, *x), processors) * x[0] * x[1] / rates[x])
    is_narrow, is_common = cols in _NARROW, a.row_major and tma_store
    tma_store &= not (is_narrow and d.row_major)

    # A pair shares its loads of B. That is worth nothing in one wave, or if the padding adds a wave.
    count, paired = tiles(problem, rows, cols), 2 * tiles(problem, 2 * rows, cols)
    waves = cdiv(count, processors)
    pays = 1 < waves == cdiv(paired, processors - processors % 2 or 2)
    cluster = (
        2 if rows > SLAB and not is_narrow and (pays if is_common else cols == 256 and processors > 1) else 1
    )

    outboxes = 1 if form.sparse else 2  # which leaves a sparse product room for a fifth stage
    each = stage_bytes(rows, cols, problem.a_type, form.sparse)
    stages = stage_count(target.shared_bytes, each, tma_store * rows // SLAB, outboxes)
    depth = PANEL_BYTES // problem.a_type.itemsize
    fits_16_bits = 8 * problem.k < 2**16 if problem.a_type is bit else d_type.bits == 16 and is_common
    has_time = cdiv(problem.k, depth) >= cols // chunk_width(d_type, cols, tma_store)
    config = HopperConfig(
        Pipeline(rows, cols, problem.sum_type, stages, cluster, not form.sparse, outboxes=outboxes),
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
