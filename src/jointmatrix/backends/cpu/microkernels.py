"""The arithmetic of `mad`: for each kind of operand, how it is packed and how words multiply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.vectors import Step, VectorBuilder, length
from jointmatrix.backends.llvm.builder import Builder, Val, vector
from jointmatrix.dtypes import DType, float32, int8, int16, uint8, uint16


@dataclass(frozen=True)
class Microkernel:
    """One product for each lane: a fused multiply-add, or its wrapping integer form."""

    sum_type: DType  # of the registers; a word of either operand has its size
    a_types: tuple[DType, ...]  # the casts that pack A
    b_types: tuple[DType, ...]
    a_toggle: int = 0  # bits that are inverted in A; the product of B with those bits is taken off again

    unroll: ClassVar[int] = 4  # steps in one turn of the loop
    last_steps: ClassVar[tuple[Step, ...]] = ()  # what packs both operands after their casts
    span: ClassVar[int] = 0  # if not 0, sums start from zero, and go through `widen` after so many steps

    @property
    def group(self) -> int:
        """How many values of k a word holds."""
        return self.sum_type.itemsize // self.a_types[-1].itemsize

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        """Adds the products of two vectors of words."""
        return code.intrinsic("fma", a, b, total) if self.sum_type.is_float else total + a * b

    def widen(self, code: VectorBuilder, partial: Val) -> Val:
        return partial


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
class WordCount(Microkernel):
    """The population count of `a op b`, in one instruction."""

    op: str = "and"
    unroll = 1

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        return total + code.intrinsic("ctpop", code.binary(self.op, a, b))


@dataclass(frozen=True)
class ByteCount(WordCount):
    """Each byte of a word has its own count, which is all that Arm's instruction gives."""

    span = 31  # a byte gains at most 8 in a step

    def count(self, code: VectorBuilder, x: Val) -> Val:
        return code.intrinsic("ctpop", x)

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        x = code.cast("bitcast", code.binary(self.op, a, b), vector(4 * length(a), "i8"))
        return total + code.cast("bitcast", self.count(code, x), total.type)  # no byte carries into the next

    def widen(self, code: VectorBuilder, partial: Val) -> Val:
        pairs = (partial & 0x00FF00FF) + (partial >> 8 & 0x00FF00FF)
        return (pairs & 0xFFFF) + (pairs >> 16)


def _spread_nibbles(code: Builder, x: Val) -> Val:
    return (x | x << 4) & 0x0F0F


@dataclass(frozen=True)
class NibbleCount(ByteCount):
    """Counts by a table, after Mula. Packing gives each nibble a byte, so a step needs no shift or mask."""

    last_steps = (_spread_nibbles,)
    span = 32

    def count(self, code: VectorBuilder, x: Val) -> Val:
        table = ", ".join(f"i8 {(i % 16).bit_count()}" for i in range(length(x)))
        return code.call(code.isa.byte_lookup, x.type, Val(code, x.type, f"<{table}>"), x)


def choose(isa: InstructionSet, a: DType, b: DType, c: DType, op: str = "mul") -> Microkernel:
    if op != "mul" and isa.byte_lookup:
        return NibbleCount(c, (uint16,), (uint16,), op=op)
    if op != "mul":
        return (ByteCount if isa.architecture == "aarch64" else WordCount)(c, (a,), (b,), op=op)
    if {a, b} <= {int8, uint8} and c.is_integer and c.bits == 32:
        if isa.quad_dot:
            return QuadDot(c, (a,), (b,), a_toggle=0x80 if a is b else 0)
        if isa.pair_dot:
            return PairDot(c, (int16,), (int16,))
    sum_type = float32 if c.is_float and c.bits == 16 else c
    return Microkernel(sum_type, (c, sum_type), (c, sum_type))
