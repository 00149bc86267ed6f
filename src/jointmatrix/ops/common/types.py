"""Which types a product multiplies, sums and returns in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jointmatrix.dtypes import DType, boolean, float32, float64, int32, int64, limits, promote, tf32, uint64
from jointmatrix.frontend.scalars import container
from jointmatrix.ops.common import hooks

PRECISIONS = (None, "tf32", "tf32x3")


class Types(NamedTuple):
    a: DType
    b: DType
    acc: DType
    work: DType  # of `alpha * (a @ b) + beta * c`
    epilogue: DType  # what the epilogue is given
    result: DType


class Wanted(NamedTuple):
    """What a call does with its sums."""

    result: DType | None = None  # None for the default
    addend: DType | None = None  # of c
    largest_alpha: int = 1  # in magnitude, as far as the types tell
    largest_beta: int = 1
    epilogue: bool = False
    on_accumulator: bool = False


def is_tripled(types: Types, precision: object) -> bool:
    """Whether the operands are to be copied as three tf32 terms each."""
    return precision == "tf32x3" and types.a is types.b is types.acc is float32


def largest_value(dtype: DType) -> int:
    """In magnitude, of an integer type."""
    return max(map(abs, limits(dtype)))


def largest_sum(a: DType, b: DType, k: int) -> int:
    return k * largest_value(a) * largest_value(b)


def factor_type(dtype: DType, acc_type: DType) -> DType:
    """As `mad` takes an operand. Integers whose sum could pass int64 may be summed as floats."""
    return acc_type if acc_type.is_float and not dtype.is_float else dtype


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


def choose_types(
    a: DType, b: DType, k: int, precision: object, saturate: bool, has_float: bool, wanted: Wanted
) -> Types:
    """`has_float` says whether alpha, beta or c is a float. No step is narrower than the result."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be None, 'tf32' or 'tf32x3', not {precision!r}")
    if a.is_float != b.is_float or boolean in (a, b):
        raise TypeError(
            f"cannot multiply {a} by {b}: both must be floats, or both integers; convert one first"
        )
    if saturate and (max(a.bits, b.bits) > 8 or has_float):
        what = "a float alpha, beta or c" if has_float and a.bits <= 8 else f"{a} by {b}"
        raise ValueError(f"saturate=True is for 8-bit integers with an integer alpha, beta and c, not {what}")
    if a.is_float:
        result = wanted.result or (float32 if a is b and a.is_float8 else promote(a, b))
        total = float64 if float64 in (a, b) else _float_for(result)
        operands = (tf32, tf32) if precision == "tf32" and a is b is float32 else (a, b)
        return Types(*operands, total, total, total, result)
    if saturate:
        return Types(a, b, _holding(largest_sum(a, b, k)), int64, int32, wanted.result or int32)
    result = wanted.result or (float32 if has_float else _default_integer(a, b, wanted.addend))
    total, work = _integer_steps(a, b, k, has_float, wanted._replace(result=result))
    return Types(a, b, total, work, work, result)


def types_with_epilogue(
    choose: Callable[[Wanted], Types], wanted: Wanted, epilogue: Callable[..., Any] | None, coordinates: int
) -> Types:
    """An epilogue that returns a float makes the default result of an integer product float32."""
    types = choose(wanted := wanted._replace(epilogue=epilogue is not None))
    if epilogue is None or not hooks.result_type(epilogue, types.epilogue, coordinates).dtype.is_float:
        return types
    return types if wanted.result or types.result.is_float else choose(wanted._replace(result=float32))


def _holds(wide: DType, narrow: DType) -> bool:
    return limits(wide)[0] <= limits(narrow)[0] and limits(narrow)[1] <= limits(wide)[1]


def _float_for(result: DType) -> DType:
    """float32 has too few digits for an integer of 32 bits."""
    return float64 if result is float64 or (result.is_integer and result.bits >= 32) else float32


def _holding(size: int, may_round: bool = False) -> DType:
    return int32 if size < 2**31 else float64 if may_round and size >= 2**63 else int64


def _default_integer(*given: DType | None) -> DType:
    types = [*dict.fromkeys(filter(None, given))]
    for dtype in int32, int64, uint64:
        if all(_holds(dtype, x) for x in types):
            return dtype
    names = " and ".join(map(str, types))
    raise TypeError(f"no one integer type holds {names}; choose the result's with out_dtype")


def _integer_steps(a: DType, b: DType, k: int, has_float: bool, wanted: Wanted) -> tuple[DType, DType]:
    """The types of the sum, and of `alpha * (a @ b) + beta * c`.

    An integer result is right modulo its range, so its steps may wrap. Those that end in a float must not.
    A sum that cannot pass int32 stays there, where the matrix instructions are.
    """
    result, largest = wanted.result or int32, largest_sum(a, b, max(k, 1))
    if has_float:
        total = _holding(largest, may_round=not wanted.on_accumulator)
        return total, float64 if total is float64 else _float_for(result)
    widest = uint64 if a.kind == b.kind == "uint" and uint64 in (a, b, result) else int64
    if result.is_float:
        may_round = not (wanted.epilogue or wanted.on_accumulator)  # hooks are given integers
        added = wanted.largest_beta * largest_value(wanted.addend) if wanted.addend else 0
        work = _holding(largest * wanted.largest_alpha + added, may_round)
        return _holding(largest, may_round), widest if work is int64 else work
    if all(_holds(int32, dtype) for dtype in (a, b, result)):
        return int32, int32
    return int64 if wanted.on_accumulator else _holding(largest), widest
