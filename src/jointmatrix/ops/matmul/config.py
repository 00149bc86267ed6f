"""Picks a GPU kernel and its tiles. These are pure functions: nothing is timed.

Every choice sums K in ascending order with instructions that give the same bits, so it may depend on
strides and on the number of processors. The parts of K, which do fix the bits, come from `split.py`.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, float32, float64, int8, int64
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target
from jointmatrix.ops.common.costs import tiles
from jointmatrix.ops.common.problem import PLAIN, MemoryLayout, Problem, ProductKind
from jointmatrix.ops.hopper import Pipeline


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
    acc_type: DType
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
    return fastest(target, (16, 8, 32), (a, b, problem.acc_type), sparse=form.sparse) is not None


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
    roomy = on_cores or problem.acc_type not in (int64, float64)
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
