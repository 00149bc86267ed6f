"""Matrix products with the bits that a chip gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jointmatrix import ir
from jointmatrix.backends.checker.fused import fma
from jointmatrix.backends.checker.scalars import bits_of, canonical, cast
from jointmatrix.backends.checker.subbyte import Elements, counts, unpacked
from jointmatrix.dtypes import DType, float16, float32, limits, sparse_group, tf32
from jointmatrix.isa import arithmetic
from jointmatrix.isa.arithmetic import TF32_DROPPED_BITS
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.targets import Target

_ZERO_EXPONENT = np.int16(-1000)  # so low that a product with zero never has the largest exponent


def product(
    target: Target, op: ir.Op, a: Elements, b: Elements, c: Elements, *metadata: Elements
) -> Elements:
    """The IR's `mad`, with the attributes of `op`."""
    row, dtype = op.attrs["row"], op.results[0].type.dtype
    if (kind := row.op if row else op.attrs["op"]) != "mul":
        return counts(a, b, c, kind)
    # From here on, both are [k, row of C, column of C].
    a, b = a.T[:, :, None], b[:, None, :]
    if metadata:
        b = b[_rows_met(metadata[0], sparse_group(row.a) if row else op.attrs["group"])[: len(a)], 0]
    if row is None:
        return _plain_product(a, b, c, dtype)
    return _instruction_product(target, row, unpacked(a, row.a, 0), unpacked(b, row.b, 0), c)


def _rows_met(metadata: Elements, group: int) -> Elements:
    """The row of B for each column and row of a sparse A. Two 4-bit values are one element here."""
    fields = ((metadata.T[:, None] ^ ir.FIRST_SLOTS) >> np.arange(0, 8, 2)[:, None] & 3).reshape(
        -1, len(metadata)
    )
    slots = fields[::2] // 2 if group == 2 else fields
    k = np.arange(len(slots))[:, None]
    return np.asarray(slots + (2 * k if group == 2 else k // 2 * 4))


def _plain_product(a: Elements, b: Elements, c: Elements, dtype: DType) -> Elements:
    a, b = cast(a, dtype), cast(b, dtype)
    if not dtype.is_float:
        return np.asarray(_exact_product(a, b) + c)
    if (exact := _whole_product(a, b, c)) is not None:
        return exact
    if dtype.bits > 16:
        return _fused_chain(a, b, c)
    a, b = cast(a, float32), cast(b, float32)
    for step in _steps(len(b), ir.HALF_STEP):
        c = cast(_fused_chain(a[step], b[step], cast(c, float32)), dtype)
    return c


def _instruction_product(target: Target, row: Instruction, a: Elements, b: Elements, c: Elements) -> Elements:
    rule, count = arithmetic.rule_of(row, target), arithmetic.products_in(row)
    if padding := -len(b) % count:
        a, b = (np.concatenate([x, np.zeros((padding, *x.shape[1:]), x.dtype)]) for x in (a, b))
    if row.c.is_integer:
        return _integer_product(rule, a, b, c)
    if row.a is tf32:
        a, b = ((bits_of(x) >> TF32_DROPPED_BITS << TF32_DROPPED_BITS).view(np.float32) for x in (a, b))
    if not arithmetic.has_short_sums(row) and (exact := _whole_product(a, b, c)) is not None:
        return exact
    if isinstance(rule, arithmetic.Unmodelled):
        return _plain_product(a, b, c, row.c)
    if isinstance(rule, arithmetic.Chain):
        return _fused_chain(a, b, c)
    x, y = (
        _decode(z, float16 if isinstance(rule, arithmetic.Widened) else t)
        for z, t in ((a, row.a), (b, row.b))
    )
    for block in _steps(len(b), rule.length):
        c = _RULES[type(rule)](rule, x.part(block), y.part(block), _decode(c, rule.sum_type))
        c = cast(c, row.c) if block.stop % count == 0 else c
    return c


def _steps(size: int, length: int) -> list[slice]:
    return [slice(start, start + length) for start in range(0, size, length)]


def _fused_chain(a: Elements, b: Elements, c: Elements) -> Elements:
    for x, y in zip(a, b):
        c = fma(x, y, c)
    return c


def _exact_product(a: Elements, b: Elements) -> Elements:
    """For types in which the order of summation does not matter."""
    return np.asarray(a[:, :, 0].T @ b[:, 0] if b.shape[1] == 1 else (a * b).sum(axis=0, dtype=a.dtype))


def _whole_product(a: Elements, b: Elements, c: Elements) -> Elements | None:
    """A short cut for floats that are whole numbers, so small that no rule drops a bit of any sum."""
    x, y, z = (values.astype(np.float64) for values in (a, b, c))
    if not all((values == np.rint(values)).all() for values in (x, y, z)) or np.signbit(z[z == 0]).any():
        return None
    limit = 2**11 if c.dtype == np.float16 else 2**20
    is_small = (_exact_product(abs(x), abs(y)) + abs(z) < limit).all()
    return (_exact_product(x, y) + z).astype(c.dtype) if is_small else None


def _integer_product(rule: arithmetic.Rule, a: Elements, b: Elements, c: Elements) -> Elements:
    # float64 holds any sum of a matrix's 8-bit products exactly, and NumPy multiplies it far faster.
    a, b, total = a.astype(np.float64), b.astype(np.float64), c.astype(np.int64)
    clamps = isinstance(rule, arithmetic.Clamped)
    for step in _steps(len(b), rule.length if clamps else len(b)):
        total += _exact_product(a[step], b[step]).astype(np.int64)
        if clamps:
            total = total.clip(*limits(rule.sum_type))
    return total.astype(c.dtype)


class _Numbers(NamedTuple):
    """float64 is exact in all that the rules do, and passes infinities and NaN on as the chips do."""

    dtype: DType
    values: Elements
    exponents: Elements

    def part(self, block: slice | Elements) -> _Numbers:
        return _Numbers(self.dtype, self.values[block], self.exponents[block])


def _decode(x: Elements, dtype: DType) -> _Numbers:
    values = x.astype(np.float64, order="C")
    exponents = np.maximum(np.frexp(values)[1] - 1, dtype.min_exponent).astype(np.int16)
    return _Numbers(dtype, values, np.where(values == 0, _ZERO_EXPONENT, exponents))


def _cut(rounding: np.ufunc, x: Elements, exponent: Elements) -> Elements:
    """To a multiple of 2 ** exponent."""
    unit = np.ldexp(1.0, exponent)
    return np.asarray(rounding(x / unit) * unit)


def _truncated(rule: arithmetic.Truncated, a: _Numbers, b: _Numbers, c: _Numbers) -> Any:
    largest = np.maximum((a.exponents + b.exponents).max(axis=0, initial=rule.exponent_floor), c.exponents)
    scale = np.ldexp(1.0, rule.fraction_bits - largest)
    terms = a.values * b.values
    terms *= scale
    exact = (np.trunc(terms, out=terms).sum(axis=0) + np.trunc(c.values * scale)) / scale
    rounded = exact.astype(c.dtype.numpy)
    bits = bits_of(rounded)
    if c.dtype is not float16:
        bits -= (abs(rounded) > abs(exact)) & (abs(exact) < 2.0**128)
        dropped = c.dtype.fraction_bits - rule.result_bits
        bits[...] = bits >> dropped << dropped
    bits[rounded == 0] = 0
    return canonical(rounded)


def _widened(rule: arithmetic.Widened, a: _Numbers, b: _Numbers, c: _Numbers) -> Any:
    total, is_first = np.zeros(c.values.shape), np.arange(rule.length) % 4 < 2
    for chosen in is_first, ~is_first:
        total = _truncated(rule, a.part(chosen), b.part(chosen), _decode(total, c.dtype))
    return canonical(c.values.astype(c.dtype.numpy) + total)


def _flushed_tree(rule: arithmetic.FlushedTree, *operands: _Numbers) -> Any:
    def flushed(x: Elements) -> Elements:
        return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(0, x), x)

    a, b, c = (
        np.where(abs(x.values) < 2.0**x.dtype.min_exponent, 0, x.values).astype(np.float32) for x in operands
    )
    terms = flushed(a * b)
    while len(terms) > rule.length // rule.leaves:
        terms = flushed(terms[::2] + terms[1::2])
    for term in terms:
        c = flushed(c + term)
    return canonical(c)


def _floored(rule: arithmetic.Floored, a: _Numbers, b: _Numbers, c: _Numbers) -> Any:
    least, terms = float32.min_exponent, a.values * b.values
    terms[abs(terms) >= 2.0**128] *= np.inf
    count = 2 if isinstance(rule, arithmetic.FlooredHalves) else 1
    terms, exponents = (x.reshape(-1, count, *x.shape[1:]) for x in (terms, a.exponents + b.exponents))
    tops = exponents.max(axis=0, initial=2 * least)
    sums, largest = (
        _cut(np.trunc, terms, tops - rule.fraction_bits).sum(axis=0, initial=0.0),
        tops.max(axis=0),
    )
    total = _cut(np.floor, sums, largest - rule.fraction_bits).sum(axis=0)
    is_lost = (count > 1) & (c.exponents < largest - rule.fraction_bits - 1) & np.isfinite(c.values)
    largest = np.maximum(largest, np.maximum(c.exponents, least))
    total = _cut(np.floor, total, largest - rule.sum_bits)
    total += _cut(np.floor, np.where(is_lost, 0, c.values), largest - rule.fraction_bits)
    own = np.maximum(np.frexp(total)[1] - 1, least)
    return canonical(_cut(np.floor, total, own - rule.total_bits).astype(np.float32))


_RULES: dict[type, Callable[..., Elements]] = {
    arithmetic.Truncated: _truncated,
    arithmetic.FlushedTree: _flushed_tree,
    arithmetic.Floored: _floored,
    arithmetic.FlooredHalves: _floored,
    arithmetic.Widened: _widened,
}
