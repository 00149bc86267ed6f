"""Matrix products with the bits that a chip gives."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jointmatrix.backends.checker.fused import fma
from jointmatrix.backends.checker.scalars import bits_of, cast
from jointmatrix.compiler.ir import HALF_STEP
from jointmatrix.dtypes import DType, float16, float32, float64, limits, tf32
from jointmatrix.isa.arithmetic import MIN_EXPONENT, TF32_DROPPED_BITS, BlockRule, block_rule
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.targets import Target

Elements = NDArray[Any]

_ZERO_EXPONENT = np.int16(-1000)  # so low that a product with zero never has the largest exponent


def plain_product(a: Elements, b: Elements, c: Elements, dtype: DType) -> Elements:
    """`mad` without a row of the table."""
    a, b = cast(a, dtype), cast(b, dtype)
    if not dtype.is_float:
        return np.asarray(a @ b + c)
    if dtype.bits > 16:
        return _fused_chain(a, b, c)
    a, b = cast(a, float32), cast(b, float32)
    for step in _steps(len(b), HALF_STEP):
        c = cast(_fused_chain(a[:, step], b[step], cast(c, float32)), dtype)
    return c


def instruction_product(target: Target, row: Instruction, a: Elements, b: Elements, c: Elements) -> Elements:
    """`row` for each of its K steps."""
    if padding := -len(b) % row.k:
        a = np.hstack([a, np.zeros((len(a), padding), a.dtype)])
        b = np.vstack([b, np.zeros((padding, b.shape[1]), b.dtype)])
    if row.c.is_integer:
        return _integer_product(row, a, b, c)
    if row.c is float64:
        return _fused_chain(a, b, c)
    return _block_product(block_rule(target, row), row, a, b, c)


def _steps(size: int, length: int) -> list[slice]:
    return [slice(start, start + length) for start in range(0, size, length)]


def _fused_chain(a: Elements, b: Elements, c: Elements) -> Elements:
    for k in range(len(b)):
        c = fma(a[:, k, None], b[k], c)
    return c


def _integer_product(row: Instruction, a: Elements, b: Elements, c: Elements) -> Elements:
    # float64 holds any sum of a matrix's 8-bit products exactly, and NumPy multiplies it far faster.
    a, b, total = a.astype(np.float64), b.astype(np.float64), c.astype(np.int64)
    for step in _steps(len(b), row.k if row.saturate else len(b)):
        total += (a[:, step] @ b[step]).astype(np.int64)
        if row.saturate:
            total = total.clip(*limits(row.c))
    return total.astype(c.dtype)


def _decode(x: Elements, dtype: DType) -> tuple[Elements, Elements]:
    """The values as float64, and the exponents that the rule gives them."""
    if dtype is tf32:
        x = (bits_of(x) >> TF32_DROPPED_BITS << TF32_DROPPED_BITS).view(np.float32)
    values = x.astype(np.float64, order="C")
    exponents = np.maximum(np.frexp(values)[1] - 1, MIN_EXPONENT[dtype]).astype(np.int16)
    return values, np.where(values == 0, _ZERO_EXPONENT, exponents)


def _block_product(rule: BlockRule, row: Instruction, a: Elements, b: Elements, c: Elements) -> Elements:
    """float64 is exact in all of this, and passes infinities and NaN on as the chips do."""
    (a, a_exponents), (b, b_exponents) = _decode(a.T, row.a), _decode(b, row.b)
    for block in _steps(len(b), rule.length):
        addend, addend_exponent = _decode(c, row.c)
        exponents = a_exponents[block, :, None] + b_exponents[block, None, :]
        largest = np.maximum(exponents.max(axis=0, initial=rule.exponent_floor), addend_exponent)
        scale = np.ldexp(1.0, rule.fraction_bits - largest)
        terms = a[block, :, None] * b[block, None, :]
        terms *= scale
        total = np.trunc(terms, out=terms).sum(axis=0) + np.trunc(addend * scale)
        c = _round_sum(total / scale, row.c)
    return c


def _round_sum(exact: Elements, dtype: DType) -> Elements:
    rounded = exact.astype(dtype.numpy)
    bits = bits_of(rounded)
    if dtype is not float16:
        bits -= (abs(rounded) > abs(exact)) & (abs(exact) < 2.0**128)
    bits[rounded == 0] = 0
    bits[np.isnan(exact)] = (1 << dtype.bits - 1) - 1
    return rounded
