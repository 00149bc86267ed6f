"""How each chip sums the products of a row of the table. docs/reference/arithmetic.md has the rules in full.

A rule takes `length` consecutive products and c, and its result is the c of the next `length`. The exponent
of a product is the sum of its factors'. The numbers are those of Xie et al. (arXiv 2511.10909) and Khattak
and Mikaitis (arXiv 2512.07004).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from jointmatrix.dtypes import DType, float16, float32, float64
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.targets import CDNA3, Target

TF32_DROPPED_BITS = 13
SHORT_FRACTION_BITS = 13  # of the sums of Ada's and Hopper's units for 8-bit floats
PROMOTION_STEP = 128  # the most products that `mad` gives such a unit before it adds their sum in float32


@dataclass(frozen=True)
class Rule:
    """But for `Chain`, a NaN result has every bit set but the sign."""

    length: int
    sum_type: DType  # if the row's c has another type, each issue converts it to this and back


@dataclass(frozen=True)
class Chain(Rule):
    """c = fma(a[k], b[k], c) for ascending k. Integers wrap, and tf32 loses its low bits first."""


@dataclass(frozen=True)
class Unmodelled(Chain):
    """No model of the instruction is published. The checker sums it as a chain, and emulation refuses it."""


@dataclass(frozen=True)
class Clamped(Rule):
    """c plus the exact sum of the products, clamped to int32."""


@dataclass(frozen=True)
class Truncated(Rule):
    """NVIDIA's. With E the largest exponent among the non-zero products and c, each is cut toward zero to a
    multiple of 2 ** (E - fraction_bits). Their exact sum is rounded toward zero to float32, or to the nearest
    float16. Zero is always +0.
    """

    fraction_bits: int
    exponent_floor: int  # the least that E can be

    @property
    def result_bits(self) -> int:
        """The fraction bits that the result keeps."""
        return min(self.fraction_bits, self.sum_type.fraction_bits)


@dataclass(frozen=True)
class Widened(Truncated):
    """What ptxas makes of 8-bit floats for `mma.sync` on sm_90 and sm_100. They become float16. From zero,
    one `Truncated` block takes the first two of each four products, and a second one the rest. Then c is
    added, rounded to nearest."""


@dataclass(frozen=True)
class FlushedTree(Rule):
    """CDNA2's: c + ((p0 + p1) + (p2 + p3)) for each four products, in float32, rounded to nearest. A zero or
    subnormal input of the instruction becomes +0, and a subnormal product or sum a zero of its sign."""

    leaves: int = 4


@dataclass(frozen=True)
class Floored(Rule):
    """CDNA3's. The products are summed as by `Truncated`, but without c; one of 2 ** 128 or more is infinite.

    With E the larger of their and c's exponent, that sum is cut toward minus infinity to `sum_bits` below E,
    and c to `fraction_bits` below it. Their total is cut likewise to `total_bits` below its own exponent,
    and rounded to the nearest float32. A total of exactly zero is +0.
    """

    fraction_bits: int = 24
    sum_bits: int = 32
    total_bits: int = 31


@dataclass(frozen=True)
class FlooredHalves(Floored):
    """CDNA3's for 8-bit floats. The even and the odd products are summed apart, and each sum is cut toward
    minus infinity to `fraction_bits` below the largest exponent of both. A c whose exponent lies more than
    `fraction_bits + 1` below that counts as zero."""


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


# The IR's operations that make a float32 NaN of their own, where the others only move bits.
NAN_MAKERS = frozenset({"add", "sub", "mul", "div", "sqrt", "rint", "fma", "min", "max"})


def has_one_nan(target: Target) -> bool:
    """Whether those, and conversions to and from float16, always give the NaN that `Rule` describes."""
    return target.vendor == "nvidia"


def products_in(row: Instruction) -> int:
    """How many products one issue adds to each element. A sparse row multiplies only what is stored."""
    return row.k // 2 if row.sparse else row.k


def rule_of(row: Instruction, target: Target) -> Rule:
    """Chips share rows, but not their rules. A rule never spans two machine instructions."""
    count = row._part_k or products_in(row)
    if row.saturate:
        return Clamped(count, row.c)
    if row.c.is_float and target.vendor == "amd" and (row.sparse or target.generation > CDNA3):
        return Unmodelled(count, float64 if row.a is float64 else float32)
    if row.c.is_integer or row.a is float64 or (target.vendor == "amd" and row.a.bits == 32):
        return Chain(count, row.c)
    if target.name == "gfx90a":
        return FlushedTree(count, float32)
    if target.name == "gfx942":
        return FlooredHalves(16, float32) if row.a.is_float8 else Floored(8, float32)
    unit = _UNITS[target.name]
    length, floor = min(unit.block_bits // row.a.bits, count), unit.exponent_floors[row.c]
    if row.a.is_float8 and not row.native:
        return Widened(length, row.c, unit.fraction_bits, floor)
    return Truncated(length, row.c, SHORT_FRACTION_BITS if has_short_sums(row) else unit.fraction_bits, floor)


def has_short_sums(row: Instruction) -> bool:
    """Whether it is Ada's or Hopper's for 8-bit floats."""
    return row.a.is_float8 and row.native and row._chips[0] in (89, 90)


def min_exponent(rule: Rule, dtype: DType) -> int:
    """The exponent that an operand's subnormals count as having."""
    return (float16 if isinstance(rule, Widened) else dtype).min_exponent
