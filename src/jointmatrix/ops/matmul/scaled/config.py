"""Chooses how a product is scaled, its tiles, and the parts of K. Only shapes, types and target decide."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from jointmatrix.dtypes import DType, float16, float32, int32, tf32
from jointmatrix.isa.arithmetic import PROMOTION_STEP
from jointmatrix.isa.targets import CPU, Target
from jointmatrix.language import cdiv
from jointmatrix.operands.quantized import Block
from jointmatrix.ops.common.problem import Problem
from jointmatrix.ops.common.types import largest_sum
from jointmatrix.ops.matmul.kernels.scaled import Config, Scaling, Widening

PART_UNIT = 256  # parts of K are multiples of this, and so of every turn
_LEAST_STEP = 16
PROCESSORS = 132  # it fixes the order of summation, so it does not follow the card's size
_NARROW_COST = 1.15  # of a product in tiles of 128 columns, beside wider ones
_LEAST_PART, _MOST_PARTS = 512, 16


class Stored(NamedTuple):
    """An operand's types, and its block as (rows, K), with None for a whole axis."""

    dtype: DType
    scales: DType | None = None
    zeros: DType | None = None
    block: Block = (None, None)
    sparse: bool = False


class Schedule(NamedTuple):
    config: Config
    part: int  # the K of each part


def is_8_bit_product(a: Stored, b: Stored) -> bool:
    """Whether the chip's 8-bit instructions take the values as they are stored."""
    return a.zeros is b.zeros is None and a.dtype.bits == b.dtype.bits == 8


def _wide_type(a: Stored, b: Stored, problem: Problem, target: Target) -> DType:
    """That of the product of an operand that is widened."""
    if problem.acc_type is not float32:
        return problem.acc_type
    plain = [x.dtype for x in (a, b) if x.scales is None and x.dtype.bits > 8]
    if plain and plain[0].bits > 16:
        return problem.a_type  # float32, or tf32
    if target is CPU:
        return float32
    return plain[0] if plain else float16


def _arithmetic(a: Stored, b: Stored, problem: Problem, target: Target) -> Config:
    """All that fixes the bits, but for the parts of K."""
    width, total = a.block[1] or b.block[1], problem.acc_type
    most = PROMOTION_STEP << a.sparse
    step = gcd(width, most) if width else most
    if is_8_bit_product(a, b):
        left, right = (Widening(x.dtype, x.dtype, x.block) for x in (a, b))
        may_wrap = a.dtype.is_integer and largest_sum(a.dtype, b.dtype, problem.k) >= 2**31
        acc_type = total if a.dtype.is_float else int32
        return Config(
            left, right, "steps" if width or may_wrap else "total", acc_type, total, (0, 0, 0), step
        )

    wide = _wide_type(a, b, problem, target)
    # A scale is never rounded to 16 bits, where it could lose its digits or its range.
    scales_fit = wide.bits > 16 or {a.scales, b.scales} <= {wide, None}
    on_values = width and not a.sparse and (scales_fit or step < _LEAST_STEP)
    wide = float32 if on_values and not scales_fit else wide

    def widening(x: Stored) -> Widening:
        zeros_fit = x.zeros in (None, wide) or (
            x.zeros is not None and x.zeros.is_integer and x.zeros.bits == 8
        )
        return Widening(wide, wide if zeros_fit and wide is not tf32 else total, x.block)

    scaling: Scaling = "values" if on_values else "steps" if width else "total"
    return Config(widening(a), widening(b), scaling, total, total, (0, 0, 0), most if on_values else step)


def _columns(n: int, most: int) -> int:
    return min(most, max(8, 1 << (n - 1).bit_length()))


def _hopper_tile(config: Config, a: Stored, b: Stored, problem: Problem) -> Config:
    def count(rows: int, cols: int) -> int:
        return int(problem.batches * cdiv(problem.m, rows) * cdiv(problem.n, cols))

    rows, cols, step = 128, _columns(problem.n, 128), config.step
    depth = PROMOTION_STEP << a.sparse
    # Beside two sets of sums, the registers have no room for a scale of each column.
    is_uniform = config.scaling != "steps" or b.scales is None or (b.block[0] or 128) % 128 == 0
    is_narrow = config.a.dtype.bits == 8
    if problem.n > 128 and is_uniform and (is_narrow or config.scaling != "steps"):
        wide = 192 if a.sparse and config.a.dtype.is_float8 else 256
        waves = [cdiv(count(rows, x), PROCESSORS) * x for x in (wide, cols)]
        if waves[0] <= _NARROW_COST * waves[1] and (wide == 256 or config.scaling == "total"):
            cols = wide
    if not is_narrow and config.scaling != "steps" and not a.sparse:
        # One load brings the scales of several steps, and a step's widening runs beside the last's product.
        step, depth = 64 if cols > 128 else step, 2 * depth
        if cols <= 64 and PROCESSORS * 2 // 3 <= count(64, cols) <= PROCESSORS:
            rows, step = 64, depth  # that fills the card without parts of K
    return config._replace(tile=(rows, cols, depth), step=step)


def choose(a: Stored, b: Stored, problem: Problem, target: Target) -> Schedule:
    """`a` is the one that is sparse or widened, if any; else the taller one, if the other has few rows."""
    config, depth = _arithmetic(a, b, problem, target), PROMOTION_STEP << a.sparse
    if target is CPU:
        return Schedule(config._replace(tile=(256, _columns(problem.n, 256), depth)), problem.k)
    if config.a.dtype.bits > 16 or problem.acc_type.bits > 32:
        depth = config.step if config.scaling == "steps" else 0
        config = config._replace(tile=(64, _columns(problem.n, 64), max(32, depth)))
    elif target.name != "sm_90":
        has_two_sums = config.scaling == "steps" or config.a.dtype.bits == 8
        config = config._replace(tile=(128, _columns(problem.n, 64 if has_two_sums else 128), depth))
    else:
        config = _hopper_tile(config, a, b, problem)
    count = problem.batches * cdiv(problem.m, config.tile[0]) * cdiv(problem.n, config.tile[1])
    parts = max(1, min(_MOST_PARTS, PROCESSORS // count, problem.k // _LEAST_PART))
    return Schedule(config, cdiv(problem.k, parts * PART_UNIT) * PART_UNIT)
