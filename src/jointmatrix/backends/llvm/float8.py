"""Conversions between float32 and an 8-bit float of any exponent and fraction widths, for scalars or vectors.

None of them computes on a subnormal float32, which is slow on x86.
"""

from __future__ import annotations

from jointmatrix.backends.llvm.builder import Val, with_element
from jointmatrix.dtypes import DType, float32

_SIGN = 0x80


def _shift(dtype: DType) -> int:
    return float32.fraction_bits - dtype.fraction_bits


def _single_bits(exponent: int) -> int:
    """Of the float32 `2 ** exponent`."""
    return exponent + float32.bias << float32.fraction_bits


def widen(x: Val, dtype: DType) -> Val:
    code, word, single = x.code, with_element(x.type, "i32"), with_element(x.type, "float")
    byte = code.cast("zext", x, word)
    size = byte & _SIGN - 1
    normal = (size << _shift(dtype)) + _single_bits(-dtype.bias)
    count = code.cast("sitofp", size, single)
    subnormal = code.cast(
        "bitcast", code.binary("fmul", count, 2.0 ** (dtype.min_exponent - dtype.fraction_bits)), word
    )
    bits = code.select(code.compare("slt", size, 1 << dtype.fraction_bits), subnormal, normal)
    if dtype.specials == "ieee":
        infinity = (1 << dtype.exponent_bits) - 1 << dtype.fraction_bits
        bits = code.select(code.compare("ne", size, infinity), bits, _single_bits(float32.bias + 1))
        is_number = code.compare("sle", size, infinity)
    else:
        is_number = code.compare("ne", size if dtype.specials == "fn" else byte, dtype.nan_bits)
    return code.cast("bitcast", code.select(is_number, bits | (byte & _SIGN) << 24, float32.nan_bits), single)


def narrow(x: Val, dtype: DType) -> Val:
    """To nearest, ties to even. Whatever is too large becomes the largest finite value."""
    code, word, shift = x.code, with_element(x.type, "i32"), _shift(dtype)
    given = code.cast("bitcast", x, word)
    magnitude = given & float32.nan_bits
    size = code.intrinsic("umin", magnitude, code.cast("bitcast", code.const(x.type, dtype.largest), word))
    normal = size + ((1 << shift - 1) - 1) + (size >> shift & 1) - _single_bits(-dtype.bias) >> shift
    # Beside this power of two, a float32's last bit is the least subnormal, so an addition rounds.
    exponent = dtype.min_exponent + shift
    total = code.binary("fadd", code.cast("bitcast", size, x.type), 2.0**exponent)
    subnormal = code.cast("bitcast", total, word) - _single_bits(exponent)
    bits = code.select(code.compare("slt", size, _single_bits(dtype.min_exponent)), subnormal, normal)
    signed = bits | given >> 24 & _SIGN
    if dtype.specials == "fnuz":
        signed = code.select(code.compare("ne", bits, 0), signed, 0)
    is_number = code.compare("sle", magnitude, _single_bits(float32.bias + 1))
    return code.cast("trunc", code.select(is_number, signed, dtype.nan_bits), with_element(x.type, "i8"))
