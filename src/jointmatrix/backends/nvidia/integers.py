"""Widens two small integers to 16-bit floats with bit operations and one subtraction.

The conversion instruction has an eighth of their rate. An integer that is put into the fraction of a power of
two whose last place is 1 gives their sum, and subtracting the power is exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.nvidia.half2 import Half2
from jointmatrix.dtypes import DType, bfloat16, float16

_POWERS = {float16: 0x6400, bfloat16: 0x4300}  # 1024 and 128
_TWICE = 0x10001
_AND_XOR = 0x6A  # lop3's table for `a & b ^ c`


class Field(NamedTuple):
    """An integer within a byte."""

    byte: Val
    place: int | None  # None if lanes differ in it
    dtype: DType


class _Bits(NamedTuple):
    """The 16 bits `source >> shift & mask ^ flip`."""

    source: Val
    shift: int = 0
    mask: int = 0xFFFF
    flip: int = 0


class SmallIntegers:
    """Follows where values come from, by their names."""

    def __init__(self, half2: Half2) -> None:
        self.code, self.half2 = half2.code, half2
        self.unpacked: dict[str, Field] = {}
        self.masked: dict[str, _Bits] = {}
        self.floats: dict[str, tuple[Val, DType]] = {}  # the 8-bit integer that a float32 was

    def _and_xor(self, word: Val, mask: int, other: int) -> Val:
        """ptxas makes two instructions of this, given two constants."""
        return self.code.emit(
            "i32",
            f'call i32 asm "lop3.b32 $0, $1, {mask * _TWICE:#x}, {other * _TWICE:#x}, {_AND_XOR:#x};", '
            f'"=r,r"({word}) nounwind willreturn memory(none)',
        )

    def note_bitwise(self, result: Val, name: str, x: Val, y: Val) -> None:
        """An operation on uint16. Those with a constant can be done for both halves of a word at once."""
        x, y = (y, x) if name != "shr" and x.text.lstrip("-").isdigit() else (x, y)
        if not y.text.lstrip("-").isdigit():
            return
        number, (source, shift, mask, flip) = int(y.text) & 0xFFFF, self.masked.get(x.text, _Bits(x))
        if name == "shr" and shift + number < 16:
            self.masked[result.text] = _Bits(source, shift + number, mask >> number, flip >> number)
        elif name == "and":
            self.masked[result.text] = _Bits(source, shift, mask & number, flip & number)
        elif name == "or":
            self.masked[result.text] = _Bits(source, shift, mask & ~number, flip | number)
        elif name == "xor":
            self.masked[result.text] = _Bits(source, shift, mask, flip ^ number)

    def masked_pair(self, halves: Sequence[Val], join: Callable[[Sequence[Val], str], Val]) -> Val | None:
        """Two uint16 as a word, if both were shifted and masked alike."""
        low, high = (self.masked.get(x.text) for x in halves)
        if not (low and high and low[1:] == high[1:]):
            return None
        return self._and_xor(join([low.source, high.source], "i32") >> low.shift, low.mask, low.flip)

    def pair(
        self, floats: Sequence[Val], dtype: DType, join: Callable[[Sequence[Val], str], Val]
    ) -> Val | None:
        """Two float32 as a word of `dtype`, if they are such integers."""
        code, subtract = self.code, self.half2.instruction("sub", dtype)
        if not subtract or any(x.text not in self.floats for x in floats):
            return None
        (x, source), (y, other) = (self.floats[z.text] for z in floats)
        if source is not other:
            return None
        low, high, power = self.unpacked.get(x.text), self.unpacked.get(y.text), _POWERS[dtype]
        is_narrow = low and high and low.dtype is high.dtype and (low.dtype.kind == source.kind)
        bits = low.dtype.bits if low and is_narrow else 8
        if (
            low
            and high
            and bits < 8
            and low.byte.text == high.byte.text
            and (low.place, high.place) == (0, 1)
        ):
            word = code.cast("zext", low.byte, "i32") * (1 + (1 << 16 - bits))
        else:
            word = self._spread(join([x, y], "i16"))
        offset = 1 << bits - 1 if source.kind == "int" else 0
        if bits < 8 or dtype is float16:
            biased, bias = self._and_xor(word, (1 << bits) - 1, power + offset), power + offset
            return self.half2.call(subtract, biased, code.const("i32", bias * _TWICE))
        # bfloat16's fraction has 7 bits. The eighth doubles what is subtracted, or takes it away.
        biased = self._and_xor(word, 0x7F, power)
        bias_word = self._and_xor(word, 0x80, power) if offset else self._and_xor(word, 0x80, 0x80) * 0x86
        return self.half2.call(subtract, biased, bias_word)

    def _spread(self, pair: Val) -> Val:
        """Each byte in the low half of 16 bits."""
        word, zero = self.code.cast("zext", pair, "i32"), self.code.const("i32", 0)
        return self.code.call("llvm.nvvm.prmt", "i32", word, zero, self.code.const("i32", 0x4140))
