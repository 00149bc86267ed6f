"""Picks a kernel's tiles. These are pure functions: nothing is timed.

A depthwise layer is a chain of FMAs on every target. Any other sums as `matmul` would on the matrix of
patches, whichever kernel runs. So all else may depend on strides and on the number of processors.
"""

from __future__ import annotations

from math import prod

from jointmatrix.backends.interface import Grid
from jointmatrix.backends.nvidia.hopper.language import BOX_CORNERS, BOX_STRIDES, PIXEL_OFFSETS
from jointmatrix.backends.simt.shared import CHUNK_BYTES, PANEL_BYTES
from jointmatrix.compiler.language import cdiv
from jointmatrix.dtypes import DType
from jointmatrix.isa.targets import CPU, Target
from jointmatrix.ops.conv.shapes import Shapes
from jointmatrix.ops.conv.thin import LINE, ThinConfig
from jointmatrix.ops.conv.windows import overhang
from jointmatrix.ops.hopper import SLAB, Pipeline, stage_count
from jointmatrix.ops.matmul import config, cpu
from jointmatrix.ops.matmul.config import HopperConfig, PortableConfig, tiles
from jointmatrix.ops.matmul.cpu import CpuConfig
from jointmatrix.ops.matmul.problem import Problem, Storage

_DENSE = Storage(row_major=True, aligned=True, tma=True)
_K_MAJOR_B = _DENSE._replace(row_major=False)
_INSTRUCTION_BYTES = 32  # along K
_CACHE_LINE = 64
THIN = 4, 2
# With an odd number of rows, a shared array is not permuted, which makes its addresses cheap.
_THIN_ROOMS = ((15, 64), (23, 128), (47, 256))
# (rows, columns, slabs of a consumer), with the tile's rate beside the best one's.
_HOPPER_RATES = {
    (128, 256, 1): 1.0, (192, 128, 1): 0.9, (256, 128, 2): 0.95, (128, 128, 1): 0.8, (256, 64, 2): 0.6,
    (64, 128, 1): 0.55, (64, 64, 1): 0.35,
}  # fmt: skip


def step_length(a: DType, b: DType) -> int:
    """Of `on_accumulator`. Every target's instruction for these types divides it."""
    return 32 if a.bits == b.bits == 8 else 16


def run_length(shapes: Shapes, dtype: DType, on_cpu: bool) -> int:
    """How many channels of a channels-last input are read at once."""
    channels = shapes.groups if shapes.depthwise else shapes.channels
    lengths = [size // dtype.itemsize for size in [_CACHE_LINE] * on_cpu + [CHUNK_BYTES]]
    return next((length for length in lengths if channels % length == 0), 1)


def suits_hopper(shapes: Shapes, problem: Problem, target: Target) -> bool:
    """Each tap is padded to whole stages. That keeps the bits only if it is whole instructions."""
    tap_bytes = shapes.channels * problem.a_type.itemsize
    unit = _INSTRUCTION_BYTES if shapes.groups == 1 else PANEL_BYTES  # no group may read the next one's
    corners = (*(-x for x in shapes.before), *overhang(shapes))
    return (
        config.hopper_repacks(problem, target, _DENSE, _K_MAJOR_B) is not None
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

    def time(tile: tuple[int, int, int]) -> float:
        return float(cdiv(tiles(problem, *tile[:2]), processors) * tile[0] * tile[1] / _HOPPER_RATES[tile])

    rows, cols, slabs = min(_HOPPER_RATES, key=time)
    return hopper_variant(problem, target, processors, channels_last, d_type, rows, cols, slabs, 1)


def hopper_variant(
    problem: Problem,
    target: Target,
    processors: int,
    channels_last: bool,
    d_type: DType,
    rows: int,
    cols: int,
    slabs: int,
    cluster: int,
) -> tuple[HopperConfig, int]:
    whole_chunks = problem.n * d_type.itemsize % CHUNK_BYTES == 0 and cols * d_type.itemsize >= PANEL_BYTES
    tma_store = channels_last and d_type.bits <= 32 and whole_chunks
    stages = stage_count(target.shared_bytes, (rows + cols) * PANEL_BYTES, tma_store * rows // SLAB // slabs)
    pipeline = Pipeline(rows, cols, problem.sum_type, stages, cluster, slabs=slabs)
    depth = PANEL_BYTES // problem.a_type.itemsize
    chosen = HopperConfig(pipeline, depth, 1, problem.a_type, problem.b_type, True, True, tma_store)
    return chosen, min(cluster * tiles(problem, cluster * rows, cols), processors - processors % cluster)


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
    chosen = chosen._replace(tile=(rows, cols, depth), part=(part_m, part_n, part_k), swath=1)
    return chosen, tiles(problem, rows, cols)


def thin_config(shapes: Shapes, problem: Problem, target: Target) -> tuple[ThinConfig, Grid] | None:
    """None if the input under a block does not fit."""
    subgroups, lines = THIN
    height = (subgroups * lines - 1) * shapes.stride[0] + shapes.reach[0] + 1
    width = ((LINE - 1) * shapes.stride[1] + shapes.reach[1] + 1) * shapes.channels
    room = next((room for room in _THIN_ROOMS if height < room[0] and width <= room[1]), None)
    if (
        room is None
        or problem.sum_type.bits > 32
        or 2 * prod(room) * problem.a_type.itemsize > target.shared_bytes
    ):
        return None
    filters, part_k = (
        _narrow(problem.n),
        config.portable_config(problem, target, 1, _DENSE, _K_MAJOR_B)[0].part[2],
    )
    across = cdiv(shapes.out[1], LINE) * cdiv(problem.n, filters)
    grid = across, cdiv(shapes.out[0], subgroups * lines), shapes.images * shapes.groups
    return ThinConfig(subgroups, lines, filters, room, part_k, *problem[4:]), grid


def _narrow(filters: int) -> int:
    return 64 if filters > 32 else 32 if filters > 16 else 16


def depthwise_config(problem: Problem) -> tuple[PortableConfig, int]:
    """A part is tall, since all its rows share one row of weights."""
    tile, part = ((128, 32, 1), (64, 16, 1)) if problem.sum_type.bits == 32 else ((64, 32, 1), (32, 16, 1))
    return PortableConfig(tile, part, 3, 1, *problem[4:], True, True, True), tiles(problem, *tile[:2])


def cpu_config(
    problem: Problem, target: Target, threads: int, depthwise: bool, step: int | None
) -> tuple[CpuConfig, Grid]:
    """A tile of patches stays in the second-level cache until `mad` has packed it."""
    side = 64 if depthwise else 256
    depth = step or 1024 // max(problem.a_type.itemsize, 4 * problem.a_type.is_float)
    down, across = cpu.split(problem, side, threads)
    chosen = CpuConfig((side, side, depth), True, False, *problem[4:], emulated=target is not CPU)
    return chosen, (across, down, problem.batches)
