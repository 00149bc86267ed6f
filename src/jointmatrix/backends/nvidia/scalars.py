"""The scalar operations that NVIDIA's chips have instructions for."""

from __future__ import annotations

from jointmatrix.backends.llvm.builder import Builder, Val
from jointmatrix.backends.llvm.scalars import Scalars
from jointmatrix.backends.nvidia.half2 import Half2
from jointmatrix.backends.nvidia.integers import SmallIntegers
from jointmatrix.dtypes import DType, float16, float32, uint16
from jointmatrix.isa import nvidia

_PURE = "nounwind willreturn memory(none)"


class NvidiaScalars(Scalars):
    def __init__(self, code: Builder) -> None:
        super().__init__(code)
        self.narrowed: dict[str, tuple[Val, str]] = {}  # what each small float was rounded from, and to
        self.widened: dict[str, tuple[Val, str]] = {}  # the 8-bit float that a float32 was, and its type
        self.converts_float8, self.half2 = False, Half2(code)
        self.integers = SmallIntegers(self.half2)

    def cast(self, x: Val, source: DType, dtype: DType) -> Val:
        result = super().cast(x, source, dtype)
        if source.is_integer and source.bits == 8 and dtype is float32:
            self.integers.floats[result.text] = x, source
        return result

    def compute(self, name: str, dtype: DType, *args: Val) -> Val:
        if name == "exp2":
            return self.code.call("llvm.nvvm.ex2.approx.ftz.f", "float", *args)
        result = super().compute(name, dtype, *args)
        if dtype is float32:
            self.half2.computed[result.text] = name, args
        elif dtype is uint16 and len(args) == 2:
            self.integers.note_bitwise(result, name, *args)
        return result

    def _pair_name(self, dtype: DType) -> str | None:
        """PTX's type for two of these 8-bit floats, if the chip converts them."""
        is_native = self.converts_float8 and dtype.is_float8 and dtype in nvidia.PTX_NAMES
        return nvidia.PTX_NAMES[dtype] + "x2" if is_native else None

    def widen_pair(self, pair: Val, name: str) -> Val:
        """Two 8-bit floats in an i16, as two float16 in an i32."""
        return self.code.emit("i32", f'call i32 asm "cvt.rn.f16x2.{name} $0, $1;", "=r,h"({pair}) {_PURE}')

    def narrow_pair(self, low: Val, high: Val, name: str) -> Val:
        text = f'"cvt.rn.satfinite.{name}.f32 $0, $2, $1;", "=h,f,f"({low}, {high})'
        return self.code.emit("i16", f"call i16 asm {text} {_PURE}")

    def widen(self, x: Val, source: DType) -> Val:
        if not (name := self._pair_name(source)):
            result = super().widen(x, source)
            self.half2.widened[result.text] = x, source
            return result
        halves = self.widen_pair(self.code.cast("zext", x, "i16"), name)
        result = super().widen(self.code.cast("trunc", halves, "i16"), float16)
        self.widened[result.text] = x, name
        return result

    def narrow(self, x: Val, dtype: DType) -> Val:
        if name := self._pair_name(dtype):
            result = self.code.cast("trunc", self.narrow_pair(x, x, name), "i8")
            self.narrowed[result.text] = x, name
            return result
        if dtype.is_float8:
            return super().narrow(x, dtype)
        type = "half" if dtype is float16 else "bfloat"
        result = self.code.cast("bitcast", self.code.cast("fptrunc", x, type), "i16")
        self.narrowed[result.text] = x, type
        self.half2.note_rounding(result, x, dtype)
        return result
