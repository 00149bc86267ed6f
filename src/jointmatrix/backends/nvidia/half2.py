"""Does two 16-bit floats' arithmetic in one instruction, where that gives the same bits.

The IR widens the operands, computes in float32 and rounds. float32 has over twice their precision, so for a
sum, difference or product that equals rounding once. It does not for `fma` or a quotient.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from jointmatrix.backends.llvm.builder import Builder, Val
from jointmatrix.dtypes import DType, bfloat16, float16

_NAMES = {"add": "add.rn", "sub": "sub.rn", "mul": "mul.rn", "min": "min.NaN", "max": "max.NaN"}
_BFLOAT16_ARITHMETIC = 90
# Before that generation, bfloat16 has only `fma`: its three operands, with the constants 1, -1 and -0.
_AS_FMA = {"add": ("$1, c, $2", 0x3F80), "sub": ("$2, c, $1", 0xBF80), "mul": ("$1, $2, c", 0x8000)}
_MAX_DEPTH = 100


class Half2:
    """Follows what the scalar code computes, by the names of its values."""

    def __init__(self, code: Builder) -> None:
        self.code, self.generation = code, 0
        self.widened: dict[str, tuple[Val, DType]] = {}
        self.computed: dict[str, tuple[str, Sequence[Val]]] = {}
        self.rounded: dict[str, tuple[str, list[Val]]] = {}  # the instruction, and its 16-bit operands

    def instruction(self, name: str, dtype: DType) -> str | None:
        if name not in _NAMES or (self.generation < 80 and (dtype is bfloat16 or name in ("min", "max"))):
            return None
        if dtype is bfloat16 and self.generation < _BFLOAT16_ARITHMETIC and name in _AS_FMA:
            operands, constant = _AS_FMA[name]
            return f"{{ .reg .b32 c; mov.b32 c, {constant * 0x10001:#x}; fma.rn.bf16x2 $0, {operands}; }}"
        return f"{_NAMES[name]}.{'f16x2' if dtype is float16 else 'bf16x2'} $0, $1, $2;"

    def call(self, instruction: str, x: Val, y: Val) -> Val:
        text = f'call i32 asm "{instruction}", "=r,r,r"({x}, {y}) nounwind willreturn memory(none)'
        return self.code.emit("i32", text)

    def _as_half(self, x: Val, dtype: DType) -> Val | None:
        if not x.text.startswith("0x"):
            half, kind = self.widened.get(x.text, (None, None))
            return half if kind is dtype else None
        (number,) = struct.unpack(">d", bytes.fromhex(x.text[2:]))
        with np.errstate(all="ignore"):
            constant = np.array(number).astype(dtype.numpy)
        return self.code.const("i16", int(constant.view(np.uint16))) if float(constant) == number else None

    def note_rounding(self, result: Val, x: Val, dtype: DType) -> None:
        name, operands = self.computed.get(x.text, ("", ()))
        halves = [half for y in operands if (half := self._as_half(y, dtype)) is not None]
        if len(halves) == 2 and (instruction := self.instruction(name, dtype)):
            self.rounded[result.text] = instruction, halves

    def words(self, elements: Sequence[Val], join: Callable[[Sequence[Val], str], Val]) -> list[Val]:
        """Neighbours in pairs. The scalar code that this leaves unused is removed later."""

        @cache
        def word(x: Val, y: Val, depth: int) -> Val:
            (instruction, xs), (other, ys) = (self.rounded.get(z.text, ("", [])) for z in (x, y))
            if not instruction or instruction != other or depth > _MAX_DEPTH:
                return join([x, y], "i32")
            first, second = (word(*pair, depth + 1) for pair in zip(xs, ys))
            return self.call(instruction, first, second)

        return [word(x, y, 0) for x, y in zip(elements[::2], elements[1::2])]
