"""Which types a product multiplies, sums and returns in."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.compiler.scalars import container
from jointmatrix.dtypes import DType, boolean, float32, float64, int32, int64, limits, promote, tf32

PRECISIONS = (None, "tf32", "tf32x3")


class Types(NamedTuple):
    a: DType
    b: DType
    sum: DType
    work: DType  # of `alpha * (a @ b) + beta * c`
    epilogue: DType  # what the epilogue is given
    result: DType  # unless the epilogue or the caller says otherwise


def is_tripled(types: Types, precision: object) -> bool:
    """Whether the operands are to be copied as three tf32 terms each."""
    return precision == "tf32x3" and types.a is types.b is float32


def largest_sum(a: DType, b: DType, k: int) -> int:
    return k * max(map(abs, limits(a))) * max(map(abs, limits(b)))


def operand_types(a: DType, b: DType, sparse: DType | None, precision: object) -> tuple[DType, DType]:
    """What is multiplied. `sparse` is the type of the operand that is so, which cannot change."""
    if sparse and precision == "tf32x3" and container(a) is container(b) is float32:
        raise ValueError(
            f"precision='tf32x3' needs dense operands, not a Sparse of {sparse}; use its .to_dense(), "
            "or leave precision out"
        )
    if sparse is tf32 or (sparse and sparse.bits == 4):
        other = b if sparse is a else a
        if other.bits != sparse.bits or other.is_float != sparse.is_float:
            wanted = "float32" if sparse is tf32 else "a Packed of int4 or uint4"
            raise TypeError(f"a Sparse of {sparse} multiplies only {wanted}, not {other}; convert that first")
        return (tf32, tf32) if sparse is tf32 else (a, b)
    if sparse and precision == "tf32" and a is b is float32:
        raise ValueError("precision='tf32' needs the 1:2 pattern, not 2:4; use jm.compress(w, jm.tf32)")
    if a.bits == b.bits or a.is_float or b.is_float:
        return a, b
    return container(a), container(b)


def choose_types(a: DType, b: DType, k: int, precision: object, saturate: bool, float_tail: bool) -> Types:
    """`float_tail` says whether alpha, beta or c is a float."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be None, 'tf32' or 'tf32x3', not {precision!r}")
    if a.is_float != b.is_float or boolean in (a, b):
        raise TypeError(
            f"cannot multiply {a} by {b}: both must be floats, or both integers; convert one first"
        )
    if saturate and (max(a.bits, b.bits) > 8 or float_tail):
        what = "a float alpha, beta or c" if float_tail and a.bits <= 8 else f"{a} by {b}"
        raise ValueError(f"saturate=True is for 8-bit integers with an integer alpha, beta and c, not {what}")
    if a.is_float:
        total = float64 if float64 in (a, b) else float32
        operands = (tf32, tf32) if precision == "tf32" and a is b is float32 else (a, b)
        return Types(*operands, total, total, total, promote(a, b))
    if saturate:
        return Types(a, b, int32 if largest_sum(a, b, k) < 2**31 else int64, int64, int32, int32)
    total = int64 if 64 in (a.bits, b.bits) else int32
    work = float32 if float_tail else total
    return Types(a, b, total, work, work, work)
