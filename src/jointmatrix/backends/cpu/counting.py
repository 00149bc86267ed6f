"""The microkernels of 1-bit products, which sum the population count of `a op b`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.microkernels import Microkernel
from jointmatrix.backends.cpu.vectors import VectorBuilder, length
from jointmatrix.backends.llvm.builder import Builder, Val, vector
from jointmatrix.dtypes import int32, uint8, uint16

# The truth table of each of vpternlog's three operands. Combining them gives the table of a function.
_X, _Y, _Z = 0xF0, 0xCC, 0xAA


@dataclass(frozen=True)
class ByteCount(Microkernel):
    """Each byte of a word keeps its own count, which is all that Arm's instruction gives.

    A sum is held in `planes` registers. They start from zero, and `total` reads them after `span` words.
    """

    op: str = "and"

    planes: ClassVar[int] = 1
    span: ClassVar[int] = 31  # a byte gains at most 8 from a word

    def count(self, code: VectorBuilder, x: Val) -> Val:
        return code.intrinsic("ctpop", x)

    def add(self, code: VectorBuilder, a: Sequence[Val], b: Sequence[Val], held: Sequence[Val]) -> list[Val]:
        """Takes `stride` vectors of words from each operand."""
        x = code.cast("bitcast", code.binary(self.op, a[0], b[0]), vector(4 * length(a[0]), "i8"))
        return [held[0] + code.cast("bitcast", self.count(code, x), a[0].type)]  # no byte carries

    def total(self, code: VectorBuilder, held: Sequence[Val]) -> Val:
        pairs = (held[0] & 0x00FF00FF) + (held[0] >> 8 & 0x00FF00FF)
        return (pairs & 0xFFFF) + (pairs >> 16)


def _spread_nibbles(code: Builder, x: Val) -> Val:
    return (x | x << 4) & 0x0F0F


@dataclass(frozen=True)
class NibbleCount(ByteCount):
    """Counts by a table. Packing gives each nibble a byte, so a step needs no shift or mask."""

    last_steps = (_spread_nibbles,)
    span = 32

    def count(self, code: VectorBuilder, x: Val) -> Val:
        table = ", ".join(f"i8 {(i % 16).bit_count()}" for i in range(length(x)))
        return code.call(code.isa.byte_lookup, x.type, Val(code, x.type, f"<{table}>"), x)


@dataclass(frozen=True)
class CarryCount(ByteCount):
    """Two words go through a carry-save adder, whose carries are counted: five instructions, not six."""

    stride = 2
    planes = 2  # the counted carries, and the bits that have not carried yet
    span = 1 << 20

    def add(self, code: VectorBuilder, a: Sequence[Val], b: Sequence[Val], held: Sequence[Val]) -> list[Val]:
        def logic(table: int, *operands: Val) -> Val:
            return code.call(code.isa.three_way_logic, operands[0].type, *operands, code.const("i32", table))

        (twos, ones), toggle = held, _X ^ (_Y & _Z if self.op == "and" else _Y ^ _Z)
        after_one = logic(toggle, ones, a[0], b[0])
        after_two = logic(toggle, after_one, a[1], b[1])
        carries = logic(_X & ~_Y | _Y & ~_Z, ones, after_one, after_two)  # a bit that fell from 1 to 0
        return [twos + self.count(code, carries), after_two]

    def total(self, code: VectorBuilder, held: Sequence[Val]) -> Val:
        return held[0] + held[0] + self.count(code, held[1])


def choose(isa: InstructionSet, op: str) -> ByteCount:
    if isa.byte_lookup:
        return NibbleCount(int32, (uint16,), (uint16,), op=op)
    return (CarryCount if isa.three_way_logic else ByteCount)(int32, (uint8,), (uint8,), op=op)
