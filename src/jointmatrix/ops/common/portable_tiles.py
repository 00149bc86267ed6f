"""The product's tile on a GPU without `wgmma`, and for what Hopper's instructions cannot do."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import float32, float64, int8
from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target
from jointmatrix.language import cdiv
from jointmatrix.ops.common.costs import tiles
from jointmatrix.ops.common.problem import Problem

_LARGE, _SMALL = 128, 64
_SCALAR_DEPTH, _UNALIGNED_DEPTH = 16, 64
_WIDE_GAIN = 1.1  # the speed of float32 in tiles of twice the width


class Tiling(NamedTuple):
    tile: tuple[int, int, int]  # K counts elements
    stages: int


def _has_instruction(problem: Problem, target: Target, is_sparse: bool) -> bool:
    """Bits and 4-bit values have one wherever bytes do."""
    a, b = (int8 if dtype.per_byte > 1 else dtype for dtype in (problem.a_type, problem.b_type))
    return fastest(target, (16, 8, 32), (a, b, problem.acc_type), sparse=is_sparse) is not None


def portable_tiling(
    problem: Problem,
    target: Target,
    processors: int,
    is_sparse: bool,
    is_k_major: bool,
    is_aligned: bool = True,
) -> Tiling:
    """It changes no bit. The last two are of both operands."""
    size = max(problem.a_type.itemsize, problem.b_type.itemsize)
    on_cores = _has_instruction(problem, target, is_sparse)
    fills_card = min(problem.m, problem.n) > _SMALL and tiles(problem, _LARGE, _LARGE) >= processors
    side = _LARGE if fills_card and (on_cores or not (is_sparse or problem.acc_type.bits == 64)) else _SMALL
    if target.name == "sm_90" and problem.a_type is problem.b_type is problem.acc_type and not is_sparse:
        waves, wide_waves = (cdiv(tiles(problem, _LARGE, cols), processors) for cols in (_LARGE, 2 * _LARGE))
        if problem.a_type is float32:
            is_wide = side == _LARGE and is_k_major and 2 * wide_waves <= _WIDE_GAIN * waves
            return Tiling((side, 2 * side, 16) if is_wide else (side, side, 32), 3)
        if problem.a_type is float64 and side == _LARGE:  # one work-group runs while another waits
            return Tiling((side, side // 2, 16), 3)

    # Bytes that are summed in int64 still go through the int32 instruction.
    depth = max(32, PANEL_BYTES // size) if on_cores or (size == 1 and not is_sparse) else _SCALAR_DEPTH
    if is_sparse and not on_cores and problem.acc_type.bits == 64:  # a lane holds all of a step's B
        depth //= 2
    if not is_aligned:  # each element may then be copied by an instruction of its own
        depth = min(depth, _UNALIGNED_DEPTH)
    # AMD's chips copy through registers, so a deep ring hides nothing. A second work-group does.
    stages, rings = (2, 4) if target.vendor == "amd" else (3, 3) if on_cores else (4, 4)
    while rings * 2 * side * depth * size > target.shared_bytes and depth * size > PANEL_BYTES // 2:
        depth //= 2
    return Tiling((side, side, depth * problem.a_type.per_byte), stages)
