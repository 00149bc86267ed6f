"""The functions that make, multiply and fold matrices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from jointmatrix import dtypes, ir
from jointmatrix.dtypes import boolean, float32, int32
from jointmatrix.frontend import interpreter, matrices, scalars
from jointmatrix.frontend.tracing import collective, constant, emit, intrinsic, one_of
from jointmatrix.language import product
from jointmatrix.language.arguments import element_type


@intrinsic
def fill(value: Any, shape: Any, dtype: Any, use: str = "accumulator") -> Any:
    """A matrix with `value` in each place."""
    return matrices.fill(value, matrices.checked_type(element_type(dtype), shape, use))


@intrinsic
def mad(
    a: Any,
    b: Any,
    c: Any,
    *,
    out_dtype: Any = None,
    op: str = "mul",
    saturate: bool = False,
    instruction: Any = None,
) -> Any:
    """`a @ b + c`, in `c`'s type or `out_dtype`. `instruction` pins a row of `jm.instructions`.

    On bits, `op` is "and" or "xor", and the results are summed by population count.
    """
    collective("mad")
    one_of(op, "op", "mul", "and", "xor")
    result = None if out_dtype is None else element_type(out_dtype)
    return product.multiply(a, b, c, result, op, bool(constant(saturate, "saturate")), instruction)


@intrinsic
def convert(x: Any, dtype: Any = None, use: str | None = None) -> Any:
    """The same scalar or matrix in another type or use."""
    result = x if dtype is None else matrices.convert(x, element_type(dtype))
    if use is None or matrices.type_of(result, "what is given a use").use == use:
        return result
    collective("convert")
    return emit("relabel", matrices.checked_type(result.type.dtype, result.type.shape, use), result)


@intrinsic
def apply(fn: Callable[..., Any], m: Any, *more: Any, coords: bool = False) -> Any:
    """The matrix of `fn(x, ...)`, or with `coords` of `fn(x, ..., row, col)`. It sees each element once."""
    return matrices.apply(partial(interpreter.call, fn), [m, *more], bool(constant(coords, "coords")))


@intrinsic
def reduce(m: Any, op: str, axis: int) -> Any:
    """The "sum", "max", "min", "argmax" or "argmin" along an axis, which stays with length 1."""
    collective("reduce")
    kind = matrices.type_of(m, "what is reduced")
    one_of(op, "the reduction", "sum", "max", "min", "argmax", "argmin")
    axis = one_of(axis, "axis", 0, 1, -1, -2) % 2
    if op.startswith("arg"):

        def place(x: ir.Value, best: ir.Value, *position: ir.Value) -> ir.Value:
            """If there is a NaN, it is the best, and equals nothing."""
            is_best = scalars.binary("or", scalars.compare("eq", x, best), scalars.compare("ne", x, x))
            return scalars.select(is_best, scalars.convert(position[axis], int32), kind.shape[axis])

        return reduce(matrices.apply(place, [m, reduce(m, op[3:], axis)], coords=True), "min", axis)
    return _fold("reduce", m, op, axis, (1, kind.shape[1]) if axis == 0 else (kind.shape[0], 1))


@intrinsic
def scan(m: Any, op: str, axis: int) -> Any:
    """The running "sum", "max" or "min" along an axis, up to and including each element."""
    collective("scan")
    shape = matrices.type_of(m, "what is scanned").shape
    one_of(op, "the scan", "sum", "max", "min")
    return _fold("scan", m, op, one_of(axis, "axis", 0, 1, -1, -2) % 2, shape)


def _fold(name: str, m: ir.Value, op: str, axis: int, shape: tuple[int, int]) -> ir.Value:
    """`reduce` or `scan`, in a type that is wide enough."""
    kind, how = m.type, "add" if op == "sum" else op
    is_widened = op == "sum" or kind.dtype is boolean or kind.dtype.bits < 8
    dtype = int32 if is_widened and not kind.dtype.is_float and kind.dtype.bits < 32 else kind.dtype
    dtype = float32 if dtype.is_float8 else dtype
    wide = float32 if dtype.is_small_float else dtype
    total = emit(name, ir.Matrix(wide, shape, kind.use), matrices.convert(m, wide), kind=how, axis=axis)
    if op != "sum" and kind.dtype is dtypes.bit:
        total = matrices.convert(total, boolean)
    return matrices.convert(total, dtype if op == "sum" else kind.dtype)
