"""The math functions of the kernel language. All but `exp2` give the same bits on every target."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import boolean, float32, float64, uint64
from jointmatrix.errors import CompileError
from jointmatrix.frontend import entry, matrices, scalars
from jointmatrix.frontend.builtins import BUILTINS
from jointmatrix.frontend.tracing import current, describe, emit, intrinsic
from jointmatrix.language import elementary, philox, trigonometry
from jointmatrix.language.scalars import rint, sqrt


def _evaluate(single: Callable[[Any], Any], double: Callable[[Any], Any], x: Any) -> Any:
    def on_scalar(element: Any) -> ir.Value:
        kind = scalars.as_float(scalars.type_of(element))
        function, dtype = (double, float64) if kind.dtype is float64 else (single, float32)
        return scalars.convert(entry.inline(function, scalars.convert(element, dtype)), kind.dtype, kind.weak)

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
def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return _evaluate(elementary.log2_32, elementary.log2_64, x)


def _rsqrt(x: Any) -> Any:
    return 1.0 / sqrt(x)


@intrinsic
def rsqrt(x: Any) -> Any:
    """1 over the square root."""
    return _evaluate(_rsqrt, _rsqrt, x)


@intrinsic
def sin(x: Any) -> Any:
    """The sine of an angle in radians."""
    return _evaluate(trigonometry.sin32, trigonometry.sin64, x)


@intrinsic
def cos(x: Any) -> Any:
    """The cosine of an angle in radians."""
    return _evaluate(trigonometry.cos32, trigonometry.cos64, x)


@intrinsic
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _evaluate(elementary.tanh32, elementary.tanh64, x)


@intrinsic
def erf(x: Any) -> Any:
    """The error function."""
    return _evaluate(elementary.erf32, elementary.erf64, x)


def _floor(x: Any) -> Any:
    nearest = rint(x)
    return nearest - 1.0 if nearest > x else nearest


def _ceil(x: Any) -> Any:
    return -_floor(-x)  # which gives -0 above -1


def _whole(function: Callable[[Any], Any], x: Any) -> Any:
    dtype = x.type.dtype if matrices.is_matrix(x) else scalars.type_of(x).dtype
    return _evaluate(function, function, x) if dtype.is_float else x


@intrinsic
def floor(x: Any) -> Any:
    """The largest whole number that is not above `x`, in `x`'s type."""
    return _whole(_floor, x)


@intrinsic
def ceil(x: Any) -> Any:
    """The smallest whole number that is not below `x`, in `x`'s type."""
    return _whole(_ceil, x)


@intrinsic
def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` holds and `y` elsewhere, in the type that `max(x, y)` has."""
    in_matrix = any(map(matrices.is_matrix, (condition, x, y)))

    def choose(yes: Any, no: Any, test: Any) -> ir.Value:
        kind = scalars.type_of(yes)
        if kind != scalars.type_of(no):
            kind = scalars.binary("max", yes, no, in_matrix).type
        scalars.type_of(test)  # it must be a number
        test = scalars.convert(scalars.truth(test), boolean)
        return scalars.select(test, *(scalars.convert(z, kind.dtype, kind.weak) for z in (yes, no)))

    return matrices.elementwise(choose, x, y, condition)  # in this order, the values give the use


@intrinsic
def random(seed: Any, counter: Any) -> Any:
    """A uint32: the first word of Philox-4x32-10, with `seed` as its key and `counter` as its first words."""

    def on_scalars(*numbers: Any) -> Any:
        for name, x in zip(("seed", "counter"), numbers):
            if not scalars.is_scalar(x) or not scalars.type_of(x).dtype.is_integer:
                raise CompileError(f"the {name} of random must be an integer, not {describe(x)}")
        return entry.inline(philox.first_word, *(scalars.convert(x, uint64) for x in numbers))

    return matrices.elementwise(on_scalars, seed, counter)


entry.ALIASES.update(
    {
        math.exp: exp,
        math.exp2: exp2,
        math.log: log,
        math.log2: log2,
        math.sin: sin,
        math.cos: cos,
        math.floor: lambda x: BUILTINS[int](floor(x)),
        math.ceil: lambda x: BUILTINS[int](ceil(x)),
        math.tanh: tanh,
        math.erf: erf,
        math.sqrt: sqrt,
    }
)
