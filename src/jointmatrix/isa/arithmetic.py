"""How each chip sums the products of a matrix instruction.

Integer rows are exact, and float64 rows are a chain of fused multiply-adds. The others follow a `BlockRule`.
The numbers are those of Xie et al. (arXiv 2511.10909) and Khattak and Mikaitis (arXiv 2512.07004).
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, bfloat16, float16, float32, tf32
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.targets import Target

TF32_DROPPED_BITS = 13

# A subnormal counts as having its type's smallest exponent.
MIN_EXPONENT: dict[DType, int] = {float16: -14, bfloat16: -126, tf32: -126, float32: -126}


class BlockRule(NamedTuple):
    """K is cut into blocks, and each block's result is the next one's c.

    A product is exact, and its exponent is the sum of its factors'. With E the largest exponent among a
    block's non-zero products and c, each is cut toward zero to a multiple of 2 ** (E - fraction_bits).
    Their exact sum is rounded toward zero to float32, or to the nearest float16. Zero is always +0, and NaN
    has every bit set but the sign.
    """

    length: int
    fraction_bits: int
    exponent_floor: int  # the least that E can be


class _Unit(NamedTuple):
    block_bits: int  # of A, in one block
    fraction_bits: int
    exponent_floors: dict[DType, int]  # by the accumulator's type


# Turing multiplies only float16, whose products never reach the float32 floor.
_TURING_TO_ADA = _Unit(128, 24, {float32: -132, float16: -20})
_HOPPER_AND_BLACKWELL = _Unit(256, 25, {float32: -133, float16: -21})

_UNITS = {
    **dict.fromkeys(("sm_75", "sm_80", "sm_86", "sm_89"), _TURING_TO_ADA),
    **dict.fromkeys(("sm_90", "sm_100", "sm_120"), _HOPPER_AND_BLACKWELL),
}


def block_rule(target: Target, row: Instruction) -> BlockRule:
    """The rule of a float16, bfloat16 or tf32 row. A block never spans two machine instructions."""
    unit = _UNITS[target.name]
    length = min(unit.block_bits // row.a.bits, row._part_k or row.k)
    return BlockRule(length, unit.fraction_bits, unit.exponent_floors[row.c])
