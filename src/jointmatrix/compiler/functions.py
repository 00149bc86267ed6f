"""The math functions of the kernel language. Each is computed the same way on every target."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jointmatrix import ir
from jointmatrix.compiler import elementary, frontend, language, matrices, scalars
from jointmatrix.compiler.tracing import intrinsic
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
    {math.exp: exp, math.log: log, math.tanh: tanh, math.erf: erf, math.sqrt: language.sqrt}
)
