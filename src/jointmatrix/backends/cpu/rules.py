"""The rules of `isa.arithmetic` as vector code. Each lane is one element of C.

The cutting rules work in float64, which is exact in all that they do, and which passes infinities and NaN on
as the chips do. Only the products of float16 and narrower types fit in float32, which is twice as fast. An
exponent e is held as 2 ** e, which this file calls a scale.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jointmatrix.backends.cpu.vectors import Step, VectorBuilder
from jointmatrix.backends.llvm.builder import Builder, Val, with_element
from jointmatrix.dtypes import DType, bfloat16, float16, float32, float64, tf32
from jointmatrix.isa import arithmetic
from jointmatrix.isa.arithmetic import TF32_DROPPED_BITS, Rule

_DOUBLE_BIAS, _DOUBLE_FRACTION_BITS = 1023, 52
_SPECIAL_SCALE = 2.0**400  # of infinity and NaN: above any sum's, and its square is finite

# `factors(plane)` gives a block's pairs of vectors from A and B, as that plane of each was packed.
Factors = Callable[[int], list[tuple[Val, Val]]]


@dataclass(frozen=True)
class Scale:
    """A packing step: the scale of each element, or 0 for a zero."""

    least_exponent: int

    def __call__(self, code: Builder, x: Val) -> Val:
        return code.select(_holds("une", x, 0.0), _scale(x, self.least_exponent), 0.0)


@dataclass(frozen=True)
class Flush:
    """A packing step: +0 for whatever is below this exponent."""

    least_exponent: int

    def __call__(self, code: Builder, x: Val) -> Val:
        return code.select(_holds("uge", code.intrinsic("fabs", x), 2.0**self.least_exponent), x, 0.0)


def word_type(rule: Rule, operand: DType) -> DType:
    """What the rule's operands are packed as."""
    if isinstance(rule, arithmetic.Truncated | arithmetic.Floored):
        fits_int32 = isinstance(rule, arithmetic.Widened) or rule.length << rule.fraction_bits + 2 <= 2**31
        return float32 if operand.exponent_bits <= float16.exponent_bits and fits_int32 else float64
    return rule.sum_type


def used_bits(dtype: DType) -> tuple[Step, ...]:
    """The steps to what an instruction reads of an operand."""
    return (-1 << TF32_DROPPED_BITS,) if dtype is tf32 else ()


def planes(rule: Rule, dtype: DType) -> tuple[tuple[Step, ...], ...]:
    """The steps to each packed copy of an operand: its values, and their scales if the rule needs them."""
    word = word_type(rule, dtype)
    values = (*used_bits(dtype), word)
    if isinstance(rule, arithmetic.Truncated | arithmetic.Floored):
        return values, (*used_bits(dtype), float64, Scale(arithmetic.min_exponent(rule, dtype)), word)
    if isinstance(rule, arithmetic.FlushedTree):
        return ((*values, Flush(dtype.min_exponent)),)
    return (values,)


def add_block(code: VectorBuilder, rule: Rule, operand: DType, factors: Factors, c: Val) -> Val:
    """`c` plus `rule.length` products."""
    return _RULES[type(rule)](code, rule, operand, factors, c)


def _chain(code: VectorBuilder, rule: Rule, operand: DType, factors: Factors, c: Val) -> Val:
    for x, y in factors(0):
        c = code.intrinsic("fma", x, y, c)
    return code.scalars.computed(c)


def _clamped(code: VectorBuilder, rule: Rule, operand: DType, factors: Factors, c: Val) -> Val:
    return code.intrinsic("sadd.sat", c, _tree(Val.__add__, [x * y for x, y in factors(0)]))


def _truncated(
    code: VectorBuilder, rule: arithmetic.Truncated, operand: DType, factors: Factors, c: Val
) -> Val:
    least, c = rule.sum_type.min_exponent, code.scalars.convert(c, (rule.sum_type, float64))
    scale = _larger(_larger(_largest_scale(factors), 2.0**rule.exponent_floor), Scale(least)(code, c))
    total = _truncated_sum(scale, rule.fraction_bits, [_multiply(x, y) for x, y in factors(0)])
    exact = _add(total, _cut("trunc", scale, rule.fraction_bits, c))
    rounding = "roundeven" if rule.sum_type is float16 else "trunc"
    rounded = _cut(rounding, _scale(exact, least), rule.result_bits, exact)
    return _result(code, _add(rounded, 0.0), float64, rule.sum_type)


def _widened(code: VectorBuilder, rule: arithmetic.Widened, operand: DType, factors: Factors, c: Val) -> Val:
    total = code.const(c.type, 0)
    for half in 0, 1:
        total = _truncated(code, rule, operand, _some(factors, 2, half), total)
    exact = _add(*(code.scalars.convert(x, (rule.sum_type, float32)) for x in (c, total)))
    return _result(code, exact, float32, rule.sum_type)


def _some(factors: Factors, run: int, half: int) -> Factors:
    """The even or the odd runs of so many products."""
    return lambda plane: [pair for k, pair in enumerate(factors(plane)) if k // run % 2 == half]


def _flushed_tree(
    code: VectorBuilder, rule: arithmetic.FlushedTree, operand: DType, factors: Factors, c: Val
) -> Val:
    least = float32.min_exponent

    def flushed(x: Val) -> Val:
        zero = code.intrinsic("copysign", code.const(x.type, 0.0), x)
        return code.select(_holds("uge", code.intrinsic("fabs", x), 2.0**least), x, zero)

    def add(x: Val, y: Val) -> Val:
        return flushed(_add(x, y))

    products, c = [flushed(_multiply(x, y)) for x, y in factors(0)], Flush(least)(code, c)
    for start in range(0, rule.length, rule.leaves):
        c = add(c, _tree(add, products[start : start + rule.leaves]))
    return code.scalars.canonical(c)


def _floored(code: VectorBuilder, rule: arithmetic.Floored, operand: DType, factors: Factors, c: Val) -> Val:
    least, c = float32.min_exponent, code.scalars.convert(c, (float32, float64))

    def overflowed(x: Val) -> Val:
        in_range = _holds("olt", code.intrinsic("fabs", x), 2.0**128)
        return code.select(in_range, x, _multiply(x, float("inf")))

    def summed(factors: Factors) -> tuple[Val, Val]:
        products = [_multiply(x, y) for x, y in factors(0)]
        if operand is bfloat16:
            products = [overflowed(x) for x in products]
        scale = _larger(_largest_scale(factors), 2.0 ** (2 * least))
        return scale, _add(_truncated_sum(scale, rule.fraction_bits, products), 0.0)

    if isinstance(rule, arithmetic.FlooredHalves):
        scales, totals = zip(*(summed(_some(factors, 1, half)) for half in (0, 1)))
        total = _cut("floor", scale := _larger(*scales), rule.fraction_bits, *totals)
        c = code.select(
            _holds("oge", _multiply(_scale(c, least), 2.0 ** (rule.fraction_bits + 1)), scale), c, 0.0
        )
    else:
        scale, total = summed(factors)
    scale = _larger(scale, _scale(c, least))
    total = _add(_cut("floor", scale, rule.sum_bits, total), _cut("floor", scale, rule.fraction_bits, c))
    return _result(code, _cut("floor", _scale(total, least), rule.total_bits, total), float64, float32)


_RULES: dict[type, Callable[[VectorBuilder, Any, DType, Factors, Val], Val]] = {
    arithmetic.Chain: _chain,
    arithmetic.Clamped: _clamped,
    arithmetic.Truncated: _truncated,
    arithmetic.FlushedTree: _flushed_tree,
    arithmetic.Floored: _floored,
    arithmetic.FlooredHalves: _floored,
    arithmetic.Widened: _widened,
}


def _holds(test: str, x: Val, y: Val | float) -> Val:
    return x.code.emit(with_element(x.type, "i1"), f"fcmp {test} {x}, {x.code.value(y, x.type).text}")


def _add(x: Val, y: Val | float) -> Val:
    return x.code.binary("fadd", x, y)


def _multiply(x: Val, y: Val | float) -> Val:
    return x.code.binary("fmul", x, y)


def _larger(x: Val, y: Val | float) -> Val:
    return x.code.select(_holds("ogt", x, y), x, y)


def _at_most(x: Val, limit: float) -> Val:
    """NaN counts as above the limit."""
    return x.code.select(_holds("olt", x, limit), x, limit)


def _tree(combine: Callable[[Val, Val], Val], terms: Sequence[Val]) -> Val:
    """Combines neighbours, then neighbouring pairs, and so on."""
    half = len(terms) // 2
    return combine(_tree(combine, terms[:half]), _tree(combine, terms[half:])) if half else terms[0]


def _largest_scale(factors: Factors) -> Val:
    scale = _tree(_larger, [_multiply(x, y) for x, y in factors(1)])
    return _at_most(scale.code.cast("fpext", scale, with_element(scale.type, "double")), _SPECIAL_SCALE)


def _scale(x: Val, least_exponent: int) -> Val:
    code = x.code
    field = code.cast("bitcast", x, with_element(x.type, "i64")) & 0x7FF << _DOUBLE_FRACTION_BITS
    return _at_most(_larger(code.cast("bitcast", field, x.type), 2.0**least_exponent), _SPECIAL_SCALE)


def _inverse(scale: Val, bits: int) -> Val:
    """`2 ** bits / scale`."""
    field = scale.code.cast("bitcast", scale, with_element(scale.type, "i64"))
    return scale.code.cast("bitcast", (2 * _DOUBLE_BIAS + bits << _DOUBLE_FRACTION_BITS) - field, scale.type)


def _cut(rounding: str, scale: Val, bits: int, *terms: Val) -> Val:
    """The sum of the terms, each rounded to a multiple of `scale / 2 ** bits`."""
    inverse = _inverse(scale, bits)
    total = _tree(_add, [scale.code.intrinsic(rounding, _multiply(x, inverse)) for x in terms])
    return _multiply(total, _multiply(scale, 2.0**-bits))


def _truncated_sum(scale: Val, bits: int, products: Sequence[Val]) -> Val:
    """As `_cut`, toward zero. float32 products are summed in int32: each is under 2 ** (bits + 2)."""
    code, type = scale.code, products[0].type
    if type == scale.type:
        return _cut("trunc", scale, bits, *products)
    # Only a block of zeros has so small a scale that its inverse would overflow.
    inverse = code.cast("fptrunc", _at_most(_inverse(scale, bits), 2.0**127), type)
    counts = [code.cast("fptosi", _multiply(x, inverse), with_element(type, "i32")) for x in products]
    total = _multiply(
        code.cast("sitofp", _tree(Val.__add__, counts), scale.type), _multiply(scale, 2.0**-bits)
    )
    plain = code.cast("fpext", _tree(_add, products), scale.type)
    return code.select(_holds("olt", code.intrinsic("fabs", plain), float("inf")), total, plain)


def _result(code: VectorBuilder, x: Val, source: DType, dtype: DType) -> Val:
    return code.scalars.canonical(code.scalars.convert(x, (source, dtype)), like=x)
