"""The math functions of the kernel language. All but `exp2` give the same bits on every target."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jointmatrix import ir
from jointmatrix.compiler import elementary, frontend, language, matrices, scalars
from jointmatrix.compiler.tracing import current, emit, intrinsic
from jointmatrix.dtypes import float32, float64


def _evaluate(single: Callable[[Any], Any], double: Callable[[Any], Any], x: Any) -> Any:
    def on_scalar(element: Any) -> ir.Value:
        kind = scalars.as_float(scalars.type_of(element))
        function, dtype = (double, float64) if kind.dtype is float64 else (single, float32)
        return scalars.convert(
            frontend.inline(function, scalars.convert(element, dtype)), kind.dtype, kind.weak
        )

    return matrices.elementwise(on_scalar, x)


@intrinsic
def exp(x: Any) -> Any:
    """e to the power `x`."""
    return _evaluate(elementary.exp32, elementary.exp64, x)


@intrinsic
def _native_exp2(x: ir.Value) -> ir.Value:
    return emit("exp2", x.type, x)


def _exp2_32(x: Any) -> Any:
    return _native_exp2(x)


@intrinsic
def exp2(x: Any) -> Any:
    """2 to the power `x`. A float32 result below 2 ** -126 is 0. NVIDIA's chips use their own instruction."""
    native = current().target.vendor == "nvidia"
    return _evaluate(_exp2_32 if native else elementary.exp2_32, elementary.exp2_64, x)


@intrinsic
def log(x: Any) -> Any:
    """The natural logarithm."""
    return _evaluate(elementary.log32, elementary.log64, x)


@intrinsic
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _evaluate(elementary.tanh32, elementary.tanh64, x)


@intrinsic
def erf(x: Any) -> Any:
    """The error function."""
    return _evaluate(elementary.erf32, elementary.erf64, x)


frontend.ALIASES.update(
    {
        math.exp: exp,
        math.exp2: exp2,
        math.log: log,
        math.tanh: tanh,
        math.erf: erf,
        math.sqrt: language.sqrt,
    }
)
