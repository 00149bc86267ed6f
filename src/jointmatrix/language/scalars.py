"""The exact functions of a scalar, or of each element of a matrix."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import float32, tf32, uint32
from jointmatrix.errors import CompileError
from jointmatrix.frontend import matrices, operators, scalars
from jointmatrix.frontend.tracing import intrinsic
from jointmatrix.language import product
from jointmatrix.language.arguments import element_type


@intrinsic
def bitcast(x: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width."""
    return matrices.elementwise(partial(scalars.bitcast, dtype=element_type(dtype)), x)


@intrinsic
def round_to_tf32(x: Any) -> Any:
    """A float32 or tf32 rounded to 10 fraction bits: nearest, ties to even. The type stays."""

    def rounded(element: Any) -> ir.Value:
        kind = scalars.type_of(element)
        if not kind.weak and kind.dtype not in (float32, tf32):
            raise CompileError(f"round_to_tf32 takes float32, not {kind.dtype}; use jm.convert first")
        dtype = float32 if kind.weak else kind.dtype
        value, binary = scalars.convert(element, dtype), scalars.binary
        bits = scalars.bitcast(value, uint32)
        nudged = binary("add", binary("add", bits, 0xFFF), binary("and", binary("shr", bits, 13), 1))
        bits = scalars.select(scalars.compare("eq", value, value), nudged, 0x7FFFFFFF)
        return scalars.bitcast(binary("and", bits, product.TF32_BITS), dtype)

    return matrices.elementwise(rounded, x)


@intrinsic
def cdiv(x: Any, y: Any) -> Any:
    """`x / y` rounded up, for integers. It also works outside kernels."""
    if not isinstance(x, ir.Value) and not isinstance(y, ir.Value):
        return -(-operator.index(x) // operator.index(y)) if y else 0  # NumPy's own integers would wrap
    binary = operators.binary
    return binary("add", binary("floordiv", x, y), operators.compare("ne", binary("mod", x, y), 0))


@intrinsic
def fma(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, rounded once."""
    return matrices.elementwise(scalars.fma, x, y, z)


@intrinsic
def rint(x: Any) -> Any:
    """The nearest whole number, ties to even."""
    return matrices.elementwise(partial(scalars.unary, "rint"), x)


@intrinsic
def sqrt(x: Any) -> Any:
    """The square root, correctly rounded."""
    return matrices.elementwise(partial(scalars.unary, "sqrt"), x)


@intrinsic
def popcount(x: Any) -> Any:
    """How many bits of an integer are set."""
    return matrices.elementwise(partial(scalars.unary, "popcount"), x)
