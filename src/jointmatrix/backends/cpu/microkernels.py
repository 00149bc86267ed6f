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

    sum_type: DType  # of the registers
    a_types: tuple[DType, ...]  # the casts that pack A
    b_types: tuple[DType, ...]
    a_toggle: int = 0  # bits that are inverted in A; the product of B with those bits is taken off again

    unroll: ClassVar[int] = 4  # steps in one turn of the loop
    last_steps: ClassVar[tuple[Step, ...]] = ()  # what packs both operands after their casts
    stride: ClassVar[int] = 1  # the words of K that are taken together
    swaps_pairs: ClassVar[bool] = False  # each even k is packed after the odd one that follows it

    @property
    def word_bytes(self) -> int:
        """Of either operand."""
        return self.sum_type.itemsize

    @property
    def group(self) -> int:
        """How many values of k a word holds."""
        return self.word_bytes // self.a_types[-1].itemsize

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
class ArmDot(Microkernel):
    """sdot and udot multiply bytes of one sign. Where A has the other, its top bit is inverted."""

    unroll = 1  # given several steps, LLVM runs out of registers

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        name = "sdot" if self.b_types[-1] is int8 else "udot"
        quads = (code.cast("bitcast", x, "<16 x i8>") for x in (b, a))
        return code.call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", total.type, total, *quads)


@dataclass(frozen=True)
class Bfloat16Dot(Microkernel):
    """vdpbf16ps adds the second product of a pair first. With the pairs swapped it is a chain of FMAs, but
    that subnormal operands and sums are zeros."""

    swaps_pairs = True

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        pairs = (code.cast("bitcast", x, "<32 x bfloat>") for x in (b, a))
        return code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


@dataclass(frozen=True)
class SquareDot(Microkernel):
    """Arm's smmla, its kin and bfmmla: a word of two rows of A, by one of two columns of B, into 2 × 2 sums.

    usmmla takes the unsigned operand first. If that is B, each square of sums is held transposed.
    """

    unroll = 1

    @property
    def word_bytes(self) -> int:
        return 8

    @property
    def is_transposed(self) -> bool:
        return self.a_types[-1] is int8 and self.b_types[-1] is uint8

    def step(self, code: VectorBuilder, a: Val, b: Val, total: Val) -> Val:
        name, type = "bfmmla", "<8 x bfloat>"
        if self.sum_type.is_integer:
            signs = ("s", "us", "u")[(self.a_types + self.b_types).count(uint8)]
            name, type = f"{signs}mmla.v4i32.v16i8", "<16 x i8>"
        factors = (code.cast("bitcast", x, type) for x in ((b, a) if self.is_transposed else (a, b)))
        return code.call(f"llvm.aarch64.neon.{name}", total.type, total, *factors)

    def to_squares(self, code: VectorBuilder, upper: Val, lower: Val) -> list[Val]:
        """The left and the right square of two rows of four sums."""
        left = (0, 4, 1, 5) if self.is_transposed else (0, 1, 4, 5)
        return [code.shuffle(upper, lower, [i + shift for i in left]) for shift in (0, 2)]

    def to_rows(self, code: VectorBuilder, left: Val, right: Val) -> list[Val]:
        upper, down = ((0, 2, 4, 6), 1) if self.is_transposed else ((0, 1, 4, 5), 2)
        return [code.shuffle(left, right, [i + shift for i in upper]) for shift in (0, down)]


@dataclass(frozen=True)
class TileDot(Microkernel):
    """AMX multiplies 16 words of K at once. `amx.py` has its loops."""

    instruction: str = "tdpbf16ps"

    stride = 16
    block = 32, 2  # 2 × 2 tiles, as rows and vectors


def choose(isa: InstructionSet, a: DType, b: DType, c: DType, is_thin: bool = False) -> Microkernel:
    """A thin product reads B where it lies, a word to a lane, and so cannot have the sums of its columns."""
    if a is b is bfloat16 and c is float32:
        if isa.has_tiles:
            return TileDot(c, (a,), (b,))
        if isa.has_bfloat16_dot:
            return (Bfloat16Dot if isa.architecture == "x86_64" else SquareDot)(c, (a,), (b,))
    if {a, b} <= {int8, uint8} and c.is_integer and c.bits == 32:
        if isa.has_tiles:
            signs = "".join("s" if x is int8 else "u" for x in (a, b))
            return TileDot(c, (a,), (b,), instruction=f"tdpb{signs}d")
        if "i8mm" in isa.needs and not is_thin:
            return SquareDot(c, (a,), (b,))
        if "dotprod" in isa.needs and (a is b or not is_thin):
            return ArmDot(c, (a,), (b,), a_toggle=0 if a is b else 0x80)
        if isa.quad_dot and not is_thin:
            return QuadDot(c, (a,), (b,), a_toggle=0x80 if a is b else 0)
        if isa.pair_dot:
            return PairDot(c, (int16,), (int16,))
    sum_type = float32 if c.is_float and c.bits == 16 else c
    return Microkernel(sum_type, (c, sum_type), (c, sum_type))
