"""The arithmetic of `mad`: for each kind of operand, how it is packed and how words multiply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.vectors import Step, VectorBuilder, length
from jointmatrix.backends.llvm.builder import Val, vector
from jointmatrix.dtypes import DType, bfloat16, float32, int8, int16, uint8


@dataclass(frozen=True)
class Microkernel:
    """One product for each lane: a fused multiply-add, or its wrapping integer form."""

    sum_type: DType  # of the registers; a word of either operand has its size
    a_types: tuple[DType, ...]  # the casts that pack A
    b_types: tuple[DType, ...]
    a_toggle: int = 0  # bits that are inverted in A; the product of B with those bits is taken off again

    unroll: ClassVar[int] = 4  # steps in one turn of the loop
    last_steps: ClassVar[tuple[Step, ...]] = ()  # what packs both operands after their casts
    stride: ClassVar[int] = 1  # the words of K that are taken together

    @property
    def group(self) -> int:
        """How many values of k a word holds."""
        return self.sum_type.itemsize // self.a_types[-1].itemsize

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        """Adds the products of two vectors of words."""
        return code.intrinsic("fma", a, b, total) if self.sum_type.is_float else total + a * b


@dataclass(frozen=True)
class PairDot(Microkernel):
    """Bytes widened to int16, since x86's product of bytes (pmaddubsw) saturates."""

    unroll = 1  # given several steps, LLVM regroups the additions and runs out of registers

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        pairs = (code.cast("bitcast", x, vector(2 * length(x), "i16")) for x in (a, b))
        return total + code.call(code.isa.pair_dot, total.type, *pairs)


@dataclass(frozen=True)
class QuadDot(Microkernel):
    """VNNI multiplies unsigned by signed bytes. Where A has B's sign, its top bit is inverted."""

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        unsigned_first = (a, b) if self.b_types[-1] is int8 else (b, a)
        quads = (code.cast("bitcast", x, vector(4 * length(x), "i8")) for x in unsigned_first)
        return code.call(code.isa.quad_dot, total.type, total, *quads)


@dataclass(frozen=True)
class TileDot(Microkernel):
    """AMX multiplies 16 words of K at once. `amx.py` has its loops."""

    instruction: str = "tdpbf16ps"

    stride = 16
    block = 32, 2  # 2 × 2 tiles, as rows and vectors


def choose(isa: InstructionSet, a: DType, b: DType, c: DType) -> Microkernel:
    if isa.has_tiles and a is b is bfloat16 and c is float32:
        return TileDot(c, (a,), (b,))
    if {a, b} <= {int8, uint8} and c.is_integer and c.bits == 32:
        if isa.has_tiles:
            signs = "".join("s" if x is int8 else "u" for x in (a, b))
            return TileDot(c, (a,), (b,), instruction=f"tdpb{signs}d")
        if isa.quad_dot:
            return QuadDot(c, (a,), (b,), a_toggle=0x80 if a is b else 0)
        if isa.pair_dot:
            return PairDot(c, (int16,), (int16,))
    sum_type = float32 if c.is_float and c.bits == 16 else c
    return Microkernel(sum_type, (c, sum_type), (c, sum_type))
