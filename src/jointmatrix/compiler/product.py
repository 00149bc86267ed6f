"""The rules of `mad`: which types have a meaning, and which instruction multiplies them."""

from __future__ import annotations

from typing import Any

from jointmatrix import dtypes
from jointmatrix.compiler import ir, matrices, scalars
from jointmatrix.compiler.tracing import constant, current, describe, emit
from jointmatrix.dtypes import DType, float16, float32, float64, int32, int64, tf32, uint32
from jointmatrix.errors import CompileError
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.table import fastest, instructions

TF32_BITS = 0xFFFFE000


def multiply(a: Any, b: Any, c: Any, out_dtype: DType | None, saturate: bool, instruction: Any) -> ir.Value:
    shape = _product_shape(a, b, c)
    types = a.type.dtype, b.type.dtype, c.type.dtype, out_dtype or c.type.dtype
    total = _sum_type(*types)
    target = current().target.name
    if saturate and (types[0].bits, types[1].bits, *types[2:]) != (8, 8, int32, int32):
        raise CompileError(f"saturate=True is for 8-bit integers summed in int32, not for {_named(*types)}")
    c = matrices.convert(c, total)

    if instruction is not None:
        pinned = _pinned(instruction, types)
        saturate = saturate or pinned.saturate
        row: Instruction | None = pinned
        if pinned._part_k or saturate != pinned.saturate:
            part = (pinned.m, pinned.n, pinned.k), (pinned.a, pinned.b, total)
            row = fastest(target, *part, saturate, pinned._part_k or pinned.k)
        result = emit("mad", c.type, a, b, c, row=row, op="mul")
    elif types[0].bits == types[1].bits == 8 and (saturate or total is int64):
        # K is at most 1024, so the product alone is exact in int32.
        exact = _fastest(a, b, matrices.fill(0, ir.Matrix(int32, c.type.shape, c.type.use)), shape)
        result = matrices.apply(_saturating_add if saturate else _add, [c, exact])
    else:
        result = _fastest(a, b, c, shape)
    return matrices.convert(result, types[3])


def _named(a: DType, b: DType, c: DType, d: DType) -> str:
    return f"{a} × {b} + {c}" + (f" to {d}" if d is not c else "")


def _product_shape(a: Any, b: Any, c: Any) -> tuple[int, int, int]:
    for operand, name, use in (a, "a", "a"), (b, "b", "b"), (c, "c", "accumulator"):
        kind = matrices.type_of(operand, f"mad's {name}")
        if kind.use != use:
            raise CompileError(
                f"mad's {name} must have use={use!r}, but is {kind}; "
                f"pass use={use!r} to jm.load or jm.convert"
            )
    (m, k), (depth, n) = a.type.shape, b.type.shape
    if depth != k or c.type.shape != (m, n) or (1 in (m, n, k) and not current().options.trusted):
        raise CompileError(
            "mad takes shapes (M, K), (K, N) and (M, N) with no size of 1, "
            f"not {a.type.shape}, {b.type.shape} and {c.type.shape}"
        )
    return m, n, k


def _sum_type(*types: DType) -> DType:
    a, b = types[:2]
    wide = any(dtype.bits == 64 for dtype in types)
    if all(dtype.is_integer for dtype in types):
        return int64 if wide else int32
    if not all(dtype.is_float for dtype in types):
        raise CompileError(
            f"mad of {_named(*types)} has no meaning: all must be floats, or all integers; use jm.convert"
        )
    if (a is tf32) != (b is tf32):
        raise CompileError(f"mad of {a} by {b} has no meaning: load both with dtype=jm.tf32, or neither")
    return float64 if wide else float16 if set(types) == {float16} else float32


def _pinned(instruction: Any, types: tuple[DType, ...]) -> Instruction:
    name = instruction.name if isinstance(instruction, Instruction) else constant(instruction, "instruction")
    target = current().target.name
    row = next((row for row in instructions(target) if row.name == name), None)
    if row is None:
        raise CompileError(
            f"{target} has no instruction {describe(name)}; pick one of jm.instructions({target!r}), or none"
        )
    if row._subgroups > 1:
        raise CompileError(f"{name} needs {row._subgroups} sub-groups at once; pin an mma or wmma row")
    if types != (row.a, row.b, row.c, row.d):
        raise CompileError(
            f"{name} computes {_named(row.a, row.b, row.c, row.d)}, not {_named(*types)}; "
            "give the operands those types, and the result's as out_dtype"
        )
    return row


def _fastest(a: ir.Value, b: ir.Value, c: ir.Value, shape: tuple[int, int, int]) -> ir.Value:
    row = fastest(current().target.name, shape, (a.type.dtype, b.type.dtype, c.type.dtype))
    if row is None and a.type.dtype is tf32:
        a, b = (matrices.apply(_drop_low_bits, [operand]) for operand in (a, b))
    return emit("mad", c.type, a, b, c, row=row, op="mul")


def _drop_low_bits(x: ir.Value) -> ir.Value:
    return scalars.bitcast(scalars.binary("and", scalars.bitcast(x, uint32), TF32_BITS), float32)


def _add(x: ir.Value, y: ir.Value) -> ir.Value:
    return scalars.binary("add", x, y)


def _saturating_add(x: ir.Value, y: ir.Value) -> ir.Value:
    low, high = dtypes.limits(int32)
    exact = _add(scalars.convert(x, int64), y)
    return scalars.convert(scalars.binary("min", scalars.binary("max", exact, low), high), int32)
