"""Products of bytes that each hold eight bits or two 4-bit values of K.

Both operands are packed alike, and integer sums have no order. So where the target lacks the instruction,
each place within the bytes is an 8-bit product of its own, and nothing is unpacked.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType, bit, int8, int32, uint8
from jointmatrix.frontend import matrices, operators, scalars
from jointmatrix.frontend.tracing import current, emit
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import CPU


def field(byte: ir.Value, place: int | ir.Value, dtype: DType) -> ir.Value:
    """One of the values in a byte, as int8."""
    binary = scalars.binary
    count = operators.binary("sub", 8 - dtype.bits, operators.binary("mul", place, dtype.bits))
    top = binary("shl", byte, scalars.convert(count, uint8))
    value = binary("shr", scalars.convert(top, int8) if dtype.kind == "int" else top, 8 - dtype.bits)
    return scalars.convert(value, int8)


def packed(matrix: ir.Value, axis: int) -> ir.Value:
    """The bytes of a matrix of bits or 4-bit values."""
    kind = matrix.type
    rows, cols = (-(size // -kind.dtype.per_byte) if x == axis else size for x, size in enumerate(kind.shape))
    return emit("pack", ir.Matrix(uint8, (rows, cols), kind.use), matrix, axis=axis)


def _row(b: ir.Value, c: ir.Value, types: tuple[DType, DType], op: str, sparse: bool) -> Instruction | None:
    shape = (*c.type.shape, b.type.shape[0] * types[0].per_byte)
    return fastest(current().target.name, shape, (*types, int32), op=op, sparse=sparse)


def _mad(
    a: ir.Value, b: ir.Value, c: ir.Value, types: tuple[DType, DType], op: str, *metadata: ir.Value
) -> ir.Value:
    return emit("mad", c.type, a, b, c, *metadata, row=_row(b, c, types, op, bool(metadata)), op=op, group=4)


def _planes(x: ir.Value, dtype: DType) -> list[ir.Value]:
    return [matrices.apply(partial(field, place=i, dtype=dtype), [x]) for i in range(dtype.per_byte)]


def widened(
    a: ir.Value, b: ir.Value, c: ir.Value, types: tuple[DType, DType], *metadata: ir.Value
) -> ir.Value:
    for x, y in zip(_planes(a, types[0]), _planes(b, types[1])):
        c = _mad(x, y, c, (int8, int8), "mul", *metadata)
    return c


def nibbles(
    a: ir.Value, b: ir.Value, c: ir.Value, types: tuple[DType, DType], *metadata: ir.Value
) -> ir.Value:
    if _row(b, c, types, "mul", bool(metadata)):
        return _mad(a, b, c, types, "mul", *metadata)
    return widened(a, b, c, types, *metadata)


def bits(a: ir.Value, b: ir.Value, c: ir.Value, op: str) -> Any:
    """`c` plus the population count of `a op b`, where `op` is "and" or "xor"."""
    types, binary = (bit, bit), operators.binary
    if _row(b, c, types, op, False) or current().target is CPU:
        return _mad(a, b, c, types, op)
    zero = matrices.fill(0, c.type)
    if op == "xor" and _row(b, c, types, "and", False):
        not_a, not_b = (operators.unary("invert", x) for x in (a, b))
        return _mad(not_a, b, _mad(a, not_b, c, types, "and"), types, "and")
    if _row(b, c, types, "xor", False):  # 2 (a & b) = a + b - (a ^ b)
        ones = _mad(a, matrices.fill(0, b.type), zero, types, "xor")
        ones = _mad(matrices.fill(0, a.type), b, ones, types, "xor")
        return binary("add", c, binary("shr", binary("sub", ones, _mad(a, b, zero, types, "xor")), 1))
    if op == "and":
        return widened(a, b, c, types)
    for x, y in zip(_planes(a, bit), _planes(b, bit)):  # as ±1, each bit that differs takes 2 off the sum
        x, y = (binary("sub", binary("add", z, z), 1) for z in (x, y))
        zero = _mad(x, y, zero, (int8, int8), "mul")
    return binary("add", c, binary("shr", binary("sub", 8 * b.type.shape[0], zero), 1))
