"""What turns a tile of `a @ b` into a tile of the result."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, int32
from jointmatrix.language import Array, Const, Matrix, Scalar, convert, load
from jointmatrix.ops.common.kernels.hooks import Hook, apply_hook

Index = tuple[Scalar, ...]


class Epilogue(NamedTuple):
    """`hook(alpha * acc + beta * c)`. A step that is not needed is None."""

    c: Array | None  # with the result's axes; any of them may have length 1
    alpha: Scalar | None
    beta: Scalar | None
    hook: Hook | None
    work_type: DType  # in which the hook's argument is computed
    # The op passes these as `Known`.
    c_is_row: Const
    saturate: Const
    hook_axes: Const
    c_is_column: Const = False


def batch_index(operand: Array, batch: Index) -> Index:
    """An axis of length 1 broadcasts."""
    return tuple(min(index, size - 1) for index, size in zip(batch, operand.shape))


def without_negative_zeros(acc: Matrix) -> Matrix:
    """A sum of -0 becomes +0 if K is padded, which depends on the tile. So it always does."""
    return acc + 0.0 if acc.dtype.is_float else acc


def _clamp_range(result: DType) -> tuple[int, int]:
    """Of `saturate=True`: what both int32 and the result hold."""
    is_signed = result.kind == "int" or not result.is_integer
    bits = min(result.bits - is_signed, 31) if result.is_integer else 31
    return -(1 << bits) if is_signed else 0, (1 << bits) - 1


def finish(acc: Matrix, d: Array, batch: Index, row: Scalar, col: Scalar, epilogue: Epilogue) -> Matrix:
    """The tile of `d` at (row, col), from its part of `a @ b`."""
    rows, cols = acc.shape
    x = convert(acc, epilogue.work_type)
    if epilogue.alpha is not None:
        x = x * epilogue.alpha
    if epilogue.c is not None:
        corner = 0 if epilogue.c_is_row else row, 0 if epilogue.c_is_column else col
        shape = 1 if epilogue.c_is_row else rows, 1 if epilogue.c_is_column else cols
        c = load(epilogue.c[batch_index(epilogue.c, batch)], corner, shape, dtype=epilogue.work_type)
        x = x + (c if epilogue.beta is None else c * epilogue.beta)
    if epilogue.saturate:
        low, high = _clamp_range(d.dtype if epilogue.hook is None else int32)
        x = convert(min(max(x, low), high), int32)
    if epilogue.hook is None and d.dtype.per_byte > 1:  # as a hook, it leaves the spare bits zero
        return apply_hook(lambda value: value, (), x, d, (*batch, row, col))
    if epilogue.hook is None:
        return convert(x, d.dtype)
    return apply_hook(epilogue.hook, epilogue.hook_axes, x, d, (*batch, row, col))
