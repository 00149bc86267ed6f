"""The IR's scalar arithmetic in LLVM. Each method also takes vectors."""

from __future__ import annotations

import numpy as np

from jointmatrix.backends.llvm import float8
from jointmatrix.backends.llvm.builder import Builder, Val, mangle, with_element
from jointmatrix.dtypes import DType, boolean, float16

_FLOAT_INTRINSICS = {
    "abs": "fabs", "min": "minimum", "max": "maximum", "sqrt": "sqrt", "rint": "roundeven", "fma": "fma",
}  # fmt: skip
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


def llvm_type(dtype: DType) -> str:
    """How an element is held, in registers and in memory. A boolean is a byte that is 0 or 1, and a
    float of under 32 bits is its bits: no target computes in those types."""
    if dtype.is_float and dtype.bits > 16:
        return "float" if dtype.bits == 32 else "double"
    return f"i{8 * dtype.itemsize}"


class Scalars:
    """A back end overrides what its chip does better."""

    def __init__(self, code: Builder) -> None:
        self.code = code

    def const(self, number: float, dtype: DType) -> Val:
        if dtype.is_small_float:
            number = int(np.array(number, dtype.numpy).view(f"u{dtype.itemsize}"))
        return self.code.const(llvm_type(dtype), number)

    def truth(self, x: Val) -> Val:
        return self.code.cast("trunc", x, with_element(x.type, "i1"))

    def compute(self, name: str, dtype: DType, *args: Val) -> Val:
        """One of `ir.ARITHMETIC` but `const`, `select` and the casts, on operands of `dtype`."""
        code = self.code
        if name in _FLOAT_COMPARISONS:
            x, y = args
            if dtype.is_float:
                test = f"fcmp {_FLOAT_COMPARISONS[name]}"
            else:
                test = "icmp " + (name if name in ("eq", "ne") else _sign(dtype) + name)
            flag = code.emit(with_element(x.type, "i1"), f"{test} {x}, {y.text}")
            return code.cast("zext", flag, with_element(x.type, "i8"))
        if not dtype.is_float:
            return self._integer(name, dtype, *args)
        if name in _FLOAT_INTRINSICS:
            return code.intrinsic(_FLOAT_INTRINSICS[name], *args)
        if name == "neg":
            return code.emit(args[0].type, f"fneg {args[0]}")
        return self.float_binary(name, *args)

    def float_binary(self, name: str, x: Val, y: Val) -> Val:
        """add, sub, mul or div, rounded once and never fused."""
        return self.code.binary("f" + name, x, y)

    def _integer(self, name: str, dtype: DType, x: Val, *more: Val) -> Val:
        code, signed = self.code, dtype.kind == "int"
        match name:
            case "neg":
                return 0 - x
            case "abs":
                return code.intrinsic("abs", x, code.const("i1", 0)) if signed else x
            case "popcount":
                return code.intrinsic("ctpop", x)
            case "min" | "max":
                return code.intrinsic(_sign(dtype) + name, x, *more)
            case "floordiv" | "mod":
                return self._divide(x, more[0], signed)[name == "mod"]
            case "shr" if signed:
                last = code.const(x.type, dtype.bits - 1)
                return code.binary("ashr", x, code.intrinsic("umin", more[0], last))
            case "shl" | "shr":
                # Unmasked, LLVM would leave the test to PTX's shift, which sees only 32 bits of the count.
                count = more[0] & dtype.bits - 1
                shifted = x << count if name == "shl" else x >> count
                return code.select(code.compare("ult", more[0], dtype.bits), shifted, 0)
        return code.binary(name, x, more[0])

    def _divide(self, x: Val, y: Val, signed: bool) -> tuple[Val, Val]:
        """Python's divmod. The divisors on which a processor traps (0, and -1 when signed) never reach it."""
        code = self.code
        if not signed:
            safe = code.compare("ne", y, 0)
            divisor = code.select(safe, y, 1)
            return code.select(safe, x // divisor, 0), x % divisor
        if y.text.isdigit() and int(y.text).bit_count() == 1:
            return code.binary("ashr", x, int(y.text).bit_length() - 1), x & int(y.text) - 1
        safe = code.compare("ugt", y + 1, 1)
        divisor = code.select(safe, y, 1)
        quotient, rest = code.binary("sdiv", x, divisor), code.binary("srem", x, divisor)
        below = code.all(code.compare("ne", rest, 0), code.compare("slt", rest ^ divisor, 0))
        floor = code.select(below, quotient - 1, quotient)
        return code.select(safe, floor, x * y), code.select(below, rest + divisor, rest)

    def cast(self, x: Val, source: DType, dtype: DType) -> Val:
        """The IR's `cast`; also from a small float to float64."""
        code, type = self.code, with_element(x.type, llvm_type(dtype))
        if source is dtype:
            return x
        if source.is_small_float:
            return code.cast("fpext", self.widen(x, source), type)
        if dtype.is_small_float:
            return self.narrow(x, dtype)
        if source.is_float and dtype.is_float:
            return code.cast("fpext" if dtype.bits > source.bits else "fptrunc", x, type)
        if source.is_float:
            return code.call(f"llvm.fpto{_sign(dtype)}i.sat.{mangle(type)}.{mangle(x.type)}", type, x)
        if dtype.is_float:
            return code.cast(f"{_sign(source)}itofp", x, type)
        return code.value(code.resize(x, type, signed=source.kind == "int"))

    def widen(self, x: Val, source: DType) -> Val:
        """A small float as float32."""
        if source.is_float8:
            return float8.widen(x, source)
        code, type = self.code, with_element(x.type, "float")
        if source is float16:
            return code.cast("fpext", code.cast("bitcast", x, with_element(x.type, "half")), type)
        return code.cast("bitcast", code.cast("zext", x, with_element(x.type, "i32")) << 16, type)

    def narrow(self, x: Val, dtype: DType) -> Val:
        """A float32 rounded to a small float."""
        if dtype.is_float8:
            return float8.narrow(x, dtype)
        code, type = self.code, with_element(x.type, "i16")
        if dtype is float16:
            return code.cast("bitcast", code.cast("fptrunc", x, with_element(x.type, "half")), type)
        # LLVM's own bfloat conversion is a library call on most processors, or flushes subnormals.
        bits = code.cast("bitcast", x, with_element(x.type, "i32"))
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        is_number = code.emit(with_element(x.type, "i1"), f"fcmp ord {x}, {x.text}")
        return code.cast("trunc", code.select(is_number, rounded, 0x7FFF), type)

    def stored(self, x: Val, dtype: DType) -> Val:
        """An element that was read from memory, where any byte but 0 is true."""
        return self.code.intrinsic("umin", x, self.code.const(x.type, 1)) if dtype is boolean else x


def _sign(dtype: DType) -> str:
    return "s" if dtype.kind == "int" else "u"
