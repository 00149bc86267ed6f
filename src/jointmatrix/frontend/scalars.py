"""The rules of scalar arithmetic: promotion and conversion, down to the IR's few operations."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from jointmatrix import dtypes, ir
from jointmatrix.dtypes import (
    DType,
    bfloat16,
    bit,
    boolean,
    float32,
    float64,
    int16,
    int32,
    int64,
    uint8,
    uint64,
)
from jointmatrix.errors import CompileError
from jointmatrix.frontend.tracing import describe, emit

Number = bool | int | float
BIT_OPERATORS = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
# These give another result if a Python integer is first wrapped to a narrow type.
_NEED_WHOLE_OPERANDS = {"floordiv", "mod", "shl", "shr", "min", "max"}
_WIDE_NUMBER = ir.Scalar(uint64, weak=True)  # a Python integer of 2**63 or more, or what is computed from one


def is_scalar(x: object) -> bool:
    return isinstance(x, Number) or (isinstance(x, ir.Value) and isinstance(x.type, ir.Scalar))


def type_of(x: Any) -> ir.Scalar:
    if isinstance(x, bool | float):
        return ir.Scalar(boolean if isinstance(x, bool) else float64, weak=True)
    if isinstance(x, int):
        return ir.Scalar(uint64 if x >= 2**63 else int64, weak=True)
    if not is_scalar(x):
        is_matrix = isinstance(x, ir.Value) and isinstance(x.type, ir.Matrix)
        remedy = "; m[0, 0] gives an element, and jm.reduce folds an axis to one" * is_matrix
        raise CompileError(f"a number is needed here, not {describe(x)}{remedy}")
    kind: ir.Scalar = x.type
    return kind


def common_type(x: ir.Scalar, y: ir.Scalar) -> ir.Scalar:
    if x.weak and y.weak and {x.dtype, y.dtype} == {int64, uint64}:
        return _WIDE_NUMBER
    if x.weak == y.weak:
        return ir.Scalar(dtypes.promote(x.dtype, y.dtype), x.weak)
    weak, strong = (x, y) if x.weak else (y, x)
    if dtypes.rank(weak.dtype) <= dtypes.rank(strong.dtype):
        return strong if strong.dtype is not bit or weak.dtype is boolean else ir.Scalar(weak.dtype)
    return ir.Scalar(float32 if weak.dtype.is_float else weak.dtype)


def joined_type(x: Any, y: Any) -> ir.Scalar:
    """The type of a variable that is `x` on one path and `y` on another. Each is a scalar, or its type.

    A Python number stays one where a narrow type may not hold it.
    """
    kinds = [z if isinstance(z, ir.Scalar) else type_of(z) for z in (x, y)]
    common = common_type(*kinds)
    for z, kind in zip((x, y), kinds):
        if not kind.weak or kind.dtype is boolean:
            continue
        has_short_range = common.dtype.is_float and common.dtype.exponent_bits < float32.exponent_bits
        if has_short_range and not (isinstance(z, Number) and _is_in_range(z, common.dtype)):
            return ir.Scalar(float32, weak=True)
        if _is_narrow(common.dtype) and not isinstance(z, Number):
            return kind
    return common


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bits < 32


def _is_in_range(number: Number, dtype: DType) -> bool:
    if abs(number) == math.inf:
        return not dtype.is_float8
    return not (0 < abs(number) < 2.0**dtype.min_exponent or dtype.largest < abs(number))


def _nearest(number: Number, dtype: DType) -> float:
    """`number` rounded once, ties to even. An 8-bit float saturates."""
    if dtype.is_float8 and abs(number) > dtype.largest:
        return dtype.largest if number > 0 else -dtype.largest
    if isinstance(number, float) and (dtype is float64 or number == 0 or not math.isfinite(number)):
        return number
    exact = abs(Fraction(number))
    exponent = max(exact.numerator.bit_length() - exact.denominator.bit_length(), dtype.min_exponent)
    unit = Fraction(2) ** (exponent - dtype.fraction_bits)
    rounded = round(exact / unit) * unit
    size = math.inf if rounded > dtype.largest else float(rounded)
    return -size if number < 0 else size


def _literal(number: Number, kind: ir.Scalar) -> ir.Value:
    dtype = kind.dtype
    if dtype is bit and number not in (0, 1):
        raise CompileError(f"a bit is 0 or 1, not {number}")
    if dtype.is_float:
        number = _nearest(number, dtype)
    elif dtype is boolean:
        number = bool(number)
    elif isinstance(number, float):
        low, high = dtypes.limits(dtype)
        number = 0 if math.isnan(number) else int(min(max(number, low), high))
    elif -(2**63) <= number < 2**64:
        number = dtypes.wrap(number, dtype)
    else:
        raise CompileError(f"an integer of {number.bit_length()} bits does not fit in any integer type")
    return emit("const", kind, value=number)


def convert(x: Any, dtype: DType, weak: bool = False) -> ir.Value:
    kind, source = ir.Scalar(dtype, weak), type_of(x).dtype
    if isinstance(x, Number):
        return _literal(x, kind)
    value: ir.Value = x
    if value.type == kind:
        return value
    if source is not dtype:
        if source.bits < 8:
            return convert(widened(value), dtype, weak)
        if dtype.bits < 8:
            return _to_narrow(value, dtype)
        if dtype is boolean:
            return convert(compare("ne", value, 0), boolean, weak)
        if source.is_small_float and dtype is not float32:
            return convert(convert(value, float32), dtype, weak)
        if dtype.is_small_float:
            value = _before_narrowing(value, dtype)
    return emit("cast", kind, value)


def container(dtype: DType) -> DType:
    """The type of a plain array that holds such values."""
    return dtypes.BY_NUMPY[dtype.numpy]


def widened(x: ir.Value) -> ir.Value:
    """A bit or 4-bit value as a byte."""
    return emit("bitcast", ir.Scalar(container(x.type.dtype)), x)


def narrowed(x: ir.Value, dtype: DType) -> ir.Value:
    """An integer that is known to fit, as a bit or 4-bit value."""
    return emit("bitcast", ir.Scalar(dtype), convert(x, container(dtype)))


def _to_narrow(x: ir.Value, dtype: DType) -> ir.Value:
    source = x.type.dtype
    if dtype is bit and source is not boolean:
        raise CompileError(f"only a boolean converts to bit, not {source}; compare it first, as in x > 0")
    low, high = dtypes.limits(dtype)
    byte = convert(x, container(dtype))
    if source.is_float:
        return narrowed(binary("min", binary("max", byte, low), high), dtype)
    return narrowed(binary("shr", binary("shl", byte, 4), 4), dtype)


def _computable(x: Any) -> Any:
    """Bits compute as booleans do."""
    return convert(x, boolean) if type_of(x).dtype is bit else x


def _operand(x: Any, dtype: DType) -> ir.Value:
    return x if isinstance(x, ir.Value) and x.type.dtype is dtype else convert(x, dtype)


def _before_narrowing(x: ir.Value, dtype: DType) -> ir.Value:
    """A float32 that rounds to `dtype` as `x` itself would: each inexact step on the way rounds to odd."""
    source = x.type.dtype
    if source is not float64 and not (dtype is bfloat16 and source.is_integer and source.bits > 16):
        return convert(x, float32)
    if source.is_integer and source.bits == 64:
        odd = binary("and", binary("or", x, binary("add", binary("and", x, 0x7FF), 0x7FF)), -0x800)
        fits = compare("lt", convert(unary("abs", x), uint64), 2**53)
        x = select(fits, x, odd)
    wide = convert(x, float64)
    near = convert(wide, float32)
    back = convert(near, float64)
    return _to_odd(near, compare("ne", back, wide), compare("lt", unary("abs", wide), unary("abs", back)))


def _to_odd(rounded: ir.Value, inexact: ir.Value, rounded_away: ir.Value) -> ir.Value:
    bits = bitcast(rounded, dtypes.unsigned(rounded.type.dtype.bits))
    truncated = binary("sub", bits, rounded_away)
    return bitcast(binary("or", truncated, inexact), rounded.type.dtype)


def bitcast(x: Any, dtype: DType) -> ir.Value:
    source = type_of(x)
    if source.weak:
        family = "float" if source.dtype.is_float else "int"
        x = convert(x, dtypes.BY_NAME.get(f"{family}{dtype.bits}", source.dtype))
    own = x.type.dtype
    if own.bits != dtype.bits or dtype is boolean:
        raise CompileError(
            f"bitcast keeps the width, but {own} has {own.bits} bits and {dtype} has "
            f"{1 if dtype is boolean else dtype.bits}; use jm.{dtypes.unsigned(own.bits)}"
        )
    return convert(x, dtype) if own.bits < 8 else emit("bitcast", ir.Scalar(dtype), x)


def index(x: Any, what: str = "an index") -> ir.Value:
    if not is_scalar(x) or not type_of(x).dtype.is_integer:
        raise CompileError(f"{what} must be an integer, not {describe(x)}")
    return _operand(x, int64)


def truth(x: Any) -> bool | ir.Value:
    if not isinstance(x, ir.Value):
        return bool(x)
    if not is_scalar(x):
        remedy = "test one element, as in m[0, 0], or choose for each with jm.where or inside jm.apply"
        raise CompileError(f"{x.type} is neither true nor false; {remedy}")
    return x if x.type.dtype is boolean else compare("ne", x, 0)


def select(condition: ir.Value, x: Any, y: Any) -> ir.Value:
    kind = common_type(type_of(x), type_of(y))
    return emit("select", kind, condition, _operand(x, kind.dtype), _operand(y, kind.dtype))


def _compute(name: str, kind: ir.Scalar, *operands: Any) -> ir.Value:
    """float32 is wide enough that rounding its result again gives a smaller float's own result."""
    if kind.dtype.is_small_float:
        return convert(_compute(name, ir.Scalar(float32), *operands), kind.dtype)
    values = [_operand(x, kind.dtype) for x in operands]
    if kind.dtype.bits == 4:
        wide = [binary("and", convert(x, uint8), 15) if name == "popcount" else widened(x) for x in values]
        return convert(emit(name, wide[0].type, *wide), kind.dtype)
    return emit(name, kind, *values)


def _wraps(x: Any, dtype: DType) -> bool:
    """Whether `x` is a Python integer that may not fit the integer type `dtype`."""
    kind = type_of(x)
    if not (kind.weak and kind.dtype.is_integer and dtype.is_integer) or kind.dtype is dtype:
        return False
    return not isinstance(x, int) or x != dtypes.wrap(x, dtype)


def _need_bits(symbol: str, dtype: DType) -> None:
    if dtype.is_float:
        raise CompileError(
            f"{symbol} works on integers, not on {dtype}; "
            f"take its bits with jm.bitcast(x, jm.{dtypes.unsigned(dtype.bits)})"
        )


def _refuse_wide_mask(mask: Any, dtype: DType) -> None:
    if isinstance(mask, int) and mask.bit_length() > dtype.bits and mask > 0:
        raise CompileError(
            f"the mask {mask:#x} has {mask.bit_length()} bits, but {dtype} has {dtype.bits}; "
            f"keep it within {(1 << dtype.bits) - 1:#x}, or convert the value to a wider type"
        )


def as_float(kind: ir.Scalar) -> ir.Scalar:
    return kind if kind.dtype.is_float else ir.Scalar(float64 if kind.weak else float32, kind.weak)


def _with_number(name: str, dtype: DType, number: Any, in_matrix: bool) -> DType:
    """The type of arithmetic on an integer of `dtype` and a Python integer."""
    is_constant, own = isinstance(number, int), type_of(number).dtype
    if dtype.bits == 64 or (dtype.bits == 32 and not is_constant and own is int64):
        return dtype
    if not _wraps(number, dtype):
        may_overflow = name in ("add", "sub", "mul") or (name == "floordiv" and number < 0)
        if in_matrix or dtype.bits == 32 or not may_overflow:
            return dtype
    return int32 if _is_narrow(dtype) and not _wraps(number, int16) else own


def _integer_type(name: str, x: Any, y: Any, common: ir.Scalar, in_matrix: bool) -> ir.Scalar:
    """The type of an operation on two integers, in which no Python integer among them is cut short."""
    first, second = type_of(x), type_of(y)
    if name in ("shl", "shr") and first.weak and first.dtype.is_integer:
        is_kept = (common.dtype.bits >= 32 and first.dtype is int64) or (
            in_matrix and not _wraps(x, common.dtype)
        )
        return common if is_kept and not common.weak else first
    if common.weak:
        return first if name == "sub" and first.dtype is int64 else common
    numbers = [z for z, kind in ((x, first), (y, second)) if kind.weak and kind.dtype.is_integer]
    if name in BIT_OPERATORS or not numbers:
        return common
    return ir.Scalar(_with_number(name, common.dtype, numbers[0], in_matrix))


def _across_signs(name: str, x: Any, y: Any, weak: bool) -> ir.Value:
    """min, max, floordiv or mod of a uint64 and a signed integer, which no one type holds."""
    if name in ("min", "max"):
        dtype, (low, high) = int64 if name == "min" else uint64, (convert(z, uint64) for z in (x, y))
        in_order = compare("lt", x, y)
        return convert(select(in_order, *((low, high) if name == "min" else (high, low))), dtype, weak)

    def signed(is_negative: ir.Value, size: ir.Value) -> ir.Value:
        return select(is_negative, unary("neg", size), size)

    negative = [compare("lt", z, 0) for z in (x, y)]
    top, bottom = (signed(sign, convert(z, uint64)) for sign, z in zip(negative, (x, y)))
    differ, rest = binary("xor", negative[0], negative[1]), binary("mod", top, bottom)
    is_lowered = binary("and", differ, compare("ne", rest, 0))
    if name == "mod":
        rest = signed(negative[1], select(is_lowered, binary("sub", bottom, rest), rest))
        return convert(rest, uint64 if type_of(y).dtype is uint64 else int64, weak)
    quotient = signed(differ, binary("add", binary("floordiv", top, bottom), is_lowered))
    is_unsigned = type_of(x).dtype is uint64 and not (isinstance(y, int) and y != 1)
    return convert(quotient, uint64 if is_unsigned else int64, weak)


def _signs_differ(x: Any, y: Any) -> bool:
    """Whether `x` is a uint64, `y` is signed, and one is a Python integer that the other's type lacks."""
    if type_of(x).dtype is not uint64 or type_of(y).dtype.kind != "int":
        return False
    return type_of(x).weak or (isinstance(y, int) and y < 0)


def binary(name: str, x: Any, y: Any, in_matrix: bool = False) -> ir.Value:
    x, y = _computable(x), _computable(y)
    kind = common_type(type_of(x), type_of(y))
    if name == "div":
        return _compute(name, as_float(kind), x, y)
    if name in BIT_OPERATORS:
        _need_bits(BIT_OPERATORS[name], kind.dtype)
    if name in ("and", "or", "xor") and kind.dtype.is_integer:
        _refuse_wide_mask(x if isinstance(x, int) else y, kind.dtype)
    if name in ("floordiv", "mod") and kind.dtype.is_float:
        raise CompileError(f"// and % work on integers, not on {kind.dtype}; use / and jm.rint")
    if kind.dtype is boolean and name not in ("and", "or", "xor"):
        logical = {"mul": "and", "min": "and", "max": "or"} | ({} if kind.weak else {"add": "or"})
        name, kind = (logical[name], kind) if name in logical else (name, ir.Scalar(int64, weak=True))
    if name in ("min", "max", "floordiv", "mod") and (_signs_differ(x, y) or _signs_differ(y, x)):
        return _across_signs(name, x, y, kind.weak)
    if kind.dtype.is_integer:
        kind = _integer_type(name, x, y, kind, in_matrix)
    if kind == _WIDE_NUMBER and isinstance(y, int) and 0 < y < 2**63 and name in ("shr", "and"):
        return convert(_compute(name, kind, x, y), int64, weak=True)  # it fits, and may now go below zero
    if name in _NEED_WHOLE_OPERANDS and kind.dtype.bits < 64 and any(_wraps(z, kind.dtype) for z in (x, y)):
        return convert(_compute(name, ir.Scalar(int64), x, y), kind.dtype)
    return _compute(name, kind, x, y)


def compare(name: str, x: Any, y: Any) -> ir.Value:
    """lt, le, eq or ne. Integers compare by value, whatever their types."""
    x, y = (widened(z) if type_of(z).dtype.bits < 8 else z for z in (x, y))
    kinds = type_of(x), type_of(y)
    kind = common_type(*kinds)
    dtype, result = kind.dtype, ir.Scalar(boolean, kind.weak)
    if dtype.is_integer and uint64 in (kinds[0].dtype, kinds[1].dtype):
        plain = emit(name, result, _operand(x, uint64), _operand(y, uint64))
        for signed, verdict in (x, name != "eq"), (y, name == "ne"):
            if type_of(signed).dtype.kind == "int" and not (isinstance(signed, int) and signed >= 0):
                return select(compare("lt", signed, 0), verdict, plain)
        return plain
    if _wraps(x, dtype) or _wraps(y, dtype):
        dtype = int64
    return emit(name, result, *(_operand(z, float32 if dtype.is_small_float else dtype) for z in (x, y)))


def unary(name: str, x: Any) -> ir.Value:
    """neg, abs, invert, popcount, sqrt or rint."""
    x = _computable(x)
    kind = type_of(x)
    if name in ("invert", "popcount"):
        _need_bits("~" if name == "invert" else "popcount", kind.dtype)
    if name == "sqrt":
        kind = as_float(kind)
    if (kind.dtype is boolean and name != "invert") or (name == "neg" and kind == _WIDE_NUMBER):
        kind = ir.Scalar(int64, weak=True)
    if name == "invert":
        return _compute("xor", kind, x, -1)
    if name == "rint" and not kind.dtype.is_float:
        return convert(x, kind.dtype, kind.weak)
    return _compute(name, kind, x)


def _at_least(x: Any, kind: ir.Scalar) -> Any:
    return x if type_of(x).weak and _is_narrow(kind.dtype) else _operand(x, kind.dtype)


def fma(x: Any, y: Any, z: Any) -> ir.Value:
    x, y, z = map(_computable, (x, y, z))
    kind = common_type(common_type(type_of(x), type_of(y)), type_of(z))
    if not kind.dtype.is_float:
        return binary("add", binary("mul", _at_least(x, kind), y), z)
    if not kind.dtype.is_small_float:
        return _compute("fma", kind, x, y, z)
    # The product is exact in float64. The sum's error (Knuth's two-sum) says how to round it to odd.
    x, y, z = (convert(_operand(value, float32), float64) for value in (x, y, z))
    product = binary("mul", x, y)
    total = binary("add", product, z)
    part = binary("sub", total, product)
    error = binary("add", binary("sub", product, binary("sub", total, part)), binary("sub", z, part))
    inexact = compare("lt", 0, unary("abs", error))
    away = binary("and", inexact, compare("ne", compare("lt", error, 0), compare("lt", total, 0)))
    return convert(_to_odd(total, inexact, away), kind.dtype)
