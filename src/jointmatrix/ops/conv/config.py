"""Picks a kernel's tiles. These are pure functions: nothing is timed.

A depthwise layer is a chain of FMAs on every target. Any other sums as `matmul` would on the matrix of
patches, whichever kernel runs. So all else may depend on strides and on the number of processors.
"""

from __future__ import annotations

from math import prod

import numpy as np

from jointmatrix.backends.interface import Grid
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP_M
from jointmatrix.dtypes import DType, bfloat16
from jointmatrix.ir.patches import BOX_CORNERS, BOX_STRIDES, PIXEL_OFFSETS
from jointmatrix.isa.layouts import CHUNK_BYTES, PANEL_BYTES
from jointmatrix.isa.targets import CPU, Target
from jointmatrix.language import cdiv
from jointmatrix.ops.conv.blocks import LINE, block_grid
from jointmatrix.ops.conv.depthwise import Staging
from jointmatrix.ops.conv.shapes import Shapes
from jointmatrix.ops.conv.windows import Divisor, overhang
from jointmatrix.ops.hopper import Pipeline, stage_count
from jointmatrix.ops.matmul import config, cpu
from jointmatrix.ops.matmul.config import HopperConfig, PortableConfig
from jointmatrix.ops.matmul.costs import tiles
from jointmatrix.ops.matmul.cpu import CpuConfig
from jointmatrix.ops.matmul.hopper_tiles import hopper_repacks
from jointmatrix.ops.matmul.problem import MemoryLayout, Problem

_DENSE = MemoryLayout(row_major=True, aligned=True, tma=True)
_K_MAJOR_B = _DENSE._replace(row_major=False)
_INSTRUCTION_BYTES = 32  # along K
_CACHE_LINE = 64
# Each Hopper tile, with its rate beside the best one's. Clusters gain nothing here.
_HOPPER_RATES = {
    (128, 256): 1.0, (128, 128): 0.93, (192, 128): 0.93, (256, 64): 0.85, (128, 64): 0.82, (64, 128): 0.8,
    (64, 64): 0.6, (128, 32): 0.44,
}  # fmt: skip
# TMA takes far longer to fill a row of filters with zeros than to load it: as long as this many sums.
_MISSING_FILTER_COST = 190
# With an odd number of rows, a shared array is not permuted, which makes its addresses cheap.
_THIN_ROOMS = ((15, 64), (23, 128), (47, 256))
_DEPTHWISE_ROOMS = (192, 320, 640)
_BLOCK_LINES = 8
# Left alone, the assembler takes so many that a processor holds too few of these work-groups.
THIN_REGISTERS, DEPTHWISE_REGISTERS = 128, 168


def step_length(a: DType, b: DType) -> int:
    """Of `on_accumulator`. Every target's instruction for these types divides it."""
    return 32 if a.bits == b.bits == 8 else 16


def run_length(shapes: Shapes, dtype: DType, on_cpu: bool) -> int:
    """How many channels of a channels-last input are read at once."""
    channels = shapes.groups if shapes.depthwise else shapes.channels
    lengths = [size // dtype.itemsize for size in [_CACHE_LINE] * on_cpu + [CHUNK_BYTES]]
    return next((length for length in lengths if channels % length == 0), 1)


def suits_hopper(shapes: Shapes, problem: Problem, target: Target, x: MemoryLayout, w: MemoryLayout) -> bool:
    """Each tap is padded to whole stages. That keeps the bits only if it is whole instructions."""
    tap_bytes = shapes.channels * problem.a_type.itemsize
    unit = _INSTRUCTION_BYTES if shapes.groups == 1 else PANEL_BYTES  # no group may read the next one's
    corners = (*(-x for x in shapes.before), *overhang(shapes))
    return (
        hopper_repacks(problem, target, _DENSE, _K_MAJOR_B) is not None
        and x.tma
        and w.tma
        and tap_bytes % unit == 0
        and 2 * tap_bytes >= PANEL_BYTES
        and all(x in BOX_CORNERS for x in corners)
        and all(x in BOX_STRIDES for x in shapes.stride)
        and all(x in PIXEL_OFFSETS for x in shapes.reach)
    )


def hopper_config(
    problem: Problem, target: Target, processors: int, channels_last: bool, d_type: DType
) -> tuple[HopperConfig, int]:
    """The configuration, and the number of work-groups."""

    def time(tile: tuple[int, int]) -> float:
        stage = prod(tile) / _HOPPER_RATES[tile] + -problem.n % tile[1] * _MISSING_FILTER_COST
        return float(cdiv(tiles(problem, *tile), processors) * stage)

    rows, cols = min(_HOPPER_RATES, key=time)
    slabs = 2 if rows == 4 * WARPGROUP_M else 1
    whole_chunks = problem.n * d_type.itemsize % CHUNK_BYTES == 0 and cols * d_type.itemsize >= PANEL_BYTES
    tma_store = channels_last and d_type.bits <= 32 and whole_chunks
    stages = stage_count(
        target.shared_bytes, (rows + cols) * PANEL_BYTES, tma_store * rows // WARPGROUP_M // slabs
    )
    pipeline = Pipeline(rows, cols, problem.sum_type, stages, slabs=slabs)
    depth = PANEL_BYTES // problem.a_type.itemsize
    chosen = HopperConfig(pipeline, depth, 1, problem.a_type, problem.b_type, True, True, tma_store)
    return chosen, min(tiles(problem, rows, cols), processors)


def portable_config(
    problem: Problem, target: Target, processors: int, run: int
) -> tuple[PortableConfig, int]:
    """The product's configuration, with a narrower tile for few filters: gathering A is the greater cost."""
    chosen, _ = config.portable_config(problem, target, processors, _DENSE, _K_MAJOR_B)
    (rows, cols, depth), (part_m, part_n, part_k) = chosen.tile, chosen.part
    if problem.n <= 64 and problem.sum_type.bits == 32:
        rows, cols = 128, _narrow(problem.n)
        part_m, part_n = 32, cols
    size = max(problem.a_type.itemsize, problem.b_type.itemsize)
    while depth * size > PANEL_BYTES // 2 and depth > max(part_k, 16) and (rows > cols or run == 1):
        depth //= 2
    chosen = chosen._replace(tile=(rows, cols, depth), part=(part_m, part_n, part_k), group_m=1)
    return chosen, tiles(problem, rows, cols)


def _narrow(filters: int) -> int:
    return 64 if filters > 32 else 32 if filters > 16 else 16


def _under_block(shapes: Shapes) -> tuple[int, ...]:
    """The lines and columns of the input that a block's windows cover."""
    sides = zip((_BLOCK_LINES, LINE), shapes.stride, shapes.reach)
    return tuple((count - 1) * stride + reach + 1 for count, stride, reach in sides)


def thin_config(
    shapes: Shapes, problem: Problem, target: Target
) -> tuple[PortableConfig, tuple[int, int], Grid] | None:
    """The configuration, the room for the input, and the grid. None if that input does not fit."""
    (lines, width), size = _under_block(shapes), problem.a_type.itemsize
    room = next((x for x in _THIN_ROOMS if lines < x[0] and width * shapes.channels <= x[1]), None)
    if room is None or problem.sum_type.bits > 32 or 2 * prod(room) * size > target.shared_bytes:
        return None
    chosen, filters = config.portable_config(problem, target, 1, _DENSE, _K_MAJOR_B)[0], _narrow(problem.n)
    chosen = chosen._replace(
        tile=(_BLOCK_LINES * LINE, filters, 32), part=(2 * LINE, filters, chosen.part[2]), stages=3
    )
    return chosen, room, block_grid(shapes, problem, _BLOCK_LINES, filters)


def depthwise_config(problem: Problem, roomy: bool = True) -> PortableConfig:
    """A part is tall, since all its rows share one row of weights."""
    tile = _BLOCK_LINES * LINE, 32 if problem.a_type.itemsize <= 2 else 16, 1
    rows = 32 if problem.sum_type.bits > 32 else 128 if roomy else 64
    return PortableConfig(tile, (rows, 16, 1), 3, 1, *problem[4:], True, True, True)


def staged_config(
    shapes: Shapes, problem: Problem, target: Target
) -> tuple[PortableConfig, int, Staging, Grid] | None:
    """For a depthwise layer: as `thin_config`, with how the input lies in its room."""
    (lines, width), phases = _under_block(shapes), shapes.stride[1]
    pitch = cdiv(width, phases)
    room = next((x for x in _DEPTHWISE_ROOMS if lines * phases * pitch <= x), 0)
    # A large room leaves a processor few work-groups, so each needs more sub-groups.
    chosen = depthwise_config(problem, roomy=room < _DEPTHWISE_ROOMS[-1])
    if not 0 < room * chosen.tile[1] * problem.a_type.itemsize <= target.shared_bytes:
        return None
    staging = Staging(np.int32(lines), Divisor.of(phases), Divisor.of(pitch))
    return chosen, room, staging, block_grid(shapes, problem, _BLOCK_LINES, chosen.tile[1])


def cpu_config(
    problem: Problem, target: Target, threads: int, depthwise: bool, step: int | None
) -> tuple[CpuConfig, Grid]:
    """A tile of patches stays in the second-level cache until `mad` has packed it."""
    side = 64 if depthwise else 256
    depth = step or 1024 // max(problem.a_type.itemsize, 4 * problem.a_type.is_float)
    down, across = cpu.split(problem, side, threads)
    # AMX sums two steps of bfloat16 at once, so with it `on_accumulator` would change the bits.
    stepped = (
        target is CPU
        and step is None
        and problem.a_type is not bfloat16
        and not cpu.sums_bytes_widely(problem)
    )
    chosen = CpuConfig((side, side, depth), True, False, *problem[4:], stepped=stepped)
    return chosen, (across, down, problem.batches)
