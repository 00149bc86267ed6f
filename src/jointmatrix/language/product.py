"""The rules of `mad`: which types have a meaning, and which instruction multiplies them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jointmatrix import dtypes, ir
from jointmatrix.dtypes import (
    DType,
    bit,
    float16,
    float32,
    float64,
    int8,
    int32,
    int64,
    sparse_group,
    tf32,
    uint32,
)
from jointmatrix.errors import CompileError
from jointmatrix.frontend import matrices, scalars
from jointmatrix.frontend.compound import Compound
from jointmatrix.frontend.tracing import constant, current, describe, emit
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.table import fastest, instructions
from jointmatrix.language import float8, subbyte

TF32_BITS = 0xFFFFE000


@dataclass(frozen=True)
class SparseMatrix(Compound):
    """The stored half of a tile, and the bytes of its metadata."""

    values: ir.Value
    metadata: ir.Value

    def __str__(self) -> str:
        return f"a sparse {self.shape} matrix of {self.dtype}, which only mad takes"

    @property
    def type(self) -> ir.Matrix:
        (rows, cols), use = self.values.type.shape, self.values.type.use
        return ir.Matrix(self.values.type.dtype, (rows, 2 * cols) if use == "a" else (2 * rows, cols), use)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.type.shape

    @property
    def T(self) -> SparseMatrix:
        return SparseMatrix(*map(matrices.flip, self))


def multiply(
    a: Any, b: Any, c: Any, out_dtype: DType | None, op: str, saturate: bool, instruction: Any
) -> ir.Value:
    _check_shapes(a, b, c)
    if isinstance(b, SparseMatrix):
        if isinstance(a, SparseMatrix):
            raise CompileError("only one operand of mad can be sparse, but both a and b are; make one dense")
        return matrices.flip(
            multiply(b.T, matrices.flip(a), matrices.flip(c), out_dtype, op, saturate, instruction)
        )
    types = a.type.dtype, b.type.dtype, c.type.dtype, out_dtype or c.type.dtype
    total = _sum_type(*types)
    of_bytes = total.is_integer and max(types[0].bits, types[1].bits) <= 8
    if saturate and not (of_bytes and types[2:] == (int32, int32)):
        raise CompileError(
            f"saturate=True is for 8-bit integers, or narrower, summed in int32, not for {_named(*types)}"
        )
    if op != "mul" and types[:2] != (bit, bit):
        raise CompileError(
            f"op must be 'mul' for {_named(*types)}, not {op!r}, which is for two operands of bits"
        )
    pinned = None if instruction is None else _pinned(instruction, types, op, isinstance(a, SparseMatrix))
    c = matrices.convert(c, pinned.c if pinned and pinned.a.is_float8 else total)

    if pinned:
        if pinned._subgroups > 1 and (why := float8.unfit_for_warpgroups(pinned, a.type, c.type)):
            raise CompileError(f"{pinned.name} cannot multiply these matrices: {why}")
        saturate = saturate or pinned.saturate
        row: Instruction | None = pinned
        if pinned._part_k or saturate != pinned.saturate:
            part = current().target.name, (pinned.m, pinned.n, pinned.k), (pinned.a, pinned.b, total)
            row = fastest(
                *part, saturate, pinned._part_k or pinned.k, pinned.op, pinned.sparse, emulated=True
            )
        if row is None:
            raise CompileError(f"{pinned.name} cannot saturate; leave out saturate or instruction")
        result = _issue(a, b, c, row, pinned.op)
    elif of_bytes and (saturate or total is int64):
        # K is at most 1024, so the product alone is exact in int32.
        exact = _fastest(a, b, matrices.fill(0, ir.Matrix(int32, c.type.shape, c.type.use)), op)
        result = matrices.apply(_saturating_add if saturate else _add, [c, exact])
    else:
        result = _fastest(a, b, c, op)
    return matrices.convert(result, types[3])


def _named(a: DType, b: DType, c: DType, d: DType) -> str:
    return f"{a} × {b} + {c}" + (f" to {d}" if d is not c else "")


def _check_shapes(a: Any, b: Any, c: Any) -> None:
    for operand, name, use in (a, "a", "a"), (b, "b", "b"), (c, "c", "accumulator"):
        kind = (
            operand.type if isinstance(operand, SparseMatrix) else matrices.type_of(operand, f"mad's {name}")
        )
        if kind.use != use:
            raise CompileError(
                f"mad's {name} must have use={use!r}, but is {kind}; "
                f"pass use={use!r} to jm.load or jm.convert"
            )
    (m, k), (depth, n) = a.type.shape, b.type.shape
    shapes = f"{a.type.shape}, {b.type.shape} and {c.type.shape}"
    if depth != k or c.type.shape != (m, n):
        raise CompileError(f"mad takes shapes (M, K), (K, N) and (M, N), not {shapes}")
    if not (current().options.unchecked or all(matrices.has_short_sides(x.type) for x in (a, b, c))):
        raise CompileError(
            f"mad takes M and N up to {matrices.MAX_SIDE} and K up to {matrices.MAX_K}, not {shapes}; "
            "loop over smaller tiles"
        )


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


def _pinned(instruction: Any, types: tuple[DType, ...], op: str, sparse: bool) -> Instruction:
    name = instruction.name if isinstance(instruction, Instruction) else constant(instruction, "instruction")
    target = current().target.name
    row = next((row for row in instructions(target) if row.name == name), None)
    if row is None:
        raise CompileError(
            f"{target} has no instruction {describe(name)}; pick one of jm.instructions({target!r}), or none"
        )
    if row._subgroups > 1 and not (row.a.is_float8 and current().options.work_group):
        raise CompileError(f"{name} needs {row._subgroups} sub-groups at once; pin an mma or wmma row")
    if types != (row.a, row.b, row.c, row.d):
        raise CompileError(
            f"{name} computes {_named(row.a, row.b, row.c, row.d)}, not {_named(*types)}; "
            "give the operands those types, and the result's as out_dtype"
        )
    if row.sparse != sparse:
        raise CompileError(
            f"{name} needs a {'sparse' if row.sparse else 'dense'} A; pin another row, or none"
        )
    if (row.op == "xor") != (op == "xor"):
        raise CompileError(f"{name} computes op={row.op!r}, not op={op!r}; pass that op, or pin another row")
    return row


def _stored(a: Any, b: ir.Value, in_bytes: bool) -> list[ir.Value]:
    """A, B and any metadata."""
    values, *metadata = a if isinstance(a, SparseMatrix) else [a]
    return (
        [subbyte.packed(values, 1), subbyte.packed(b, 0), *metadata] if in_bytes else [values, b, *metadata]
    )


def _issue(a: Any, b: ir.Value, c: ir.Value, row: Instruction | None, op: str) -> ir.Value:
    x, y, *metadata = _stored(a, b, a.type.dtype.bits < 8)
    group = sparse_group(a.type.dtype) // a.type.dtype.per_byte
    if row is None and a.type.dtype is tf32:
        x, y = (matrices.apply(_drop_low_bits, [operand]) for operand in (x, y))
    return emit("mad", c.type, x, y, c, *metadata, row=row, op=op, group=group)


def _fastest(a: Any, b: ir.Value, c: ir.Value, op: str) -> Any:
    types, sparse = (a.type.dtype, b.type.dtype), isinstance(a, SparseMatrix)
    if types[0].bits == types[1].bits < 8:
        x, y, *metadata = _stored(a, b, in_bytes=True)
        if types[0] is bit:
            return subbyte.bits(x, y, c, "xor" if op == "xor" else "and")
        return subbyte.nibbles(x, y, c, types, *metadata)
    if types[0].bits < 8 and sparse:
        raise CompileError(f"a sparse {types[0]} operand needs a 4-bit one beside it, not {types[1]}")
    if c.type.dtype is float32 and (types[0].is_float8 or types[1].is_float8):
        if row := float8.row_for(a.type, b.type, c.type, sparse):
            return float8.promoted(row, c, *_stored(a, b, in_bytes=False))
        a, b = (_converted(x, float8.widened_type(*types, current().target)) for x in (a, b))
    a, b = (matrices.convert(x, int8) if x.type.dtype.bits < 8 else x for x in (a, b))
    shape, all_types = (*c.type.shape, b.type.shape[0]), (a.type.dtype, b.type.dtype, c.type.dtype)
    return _issue(a, b, c, fastest(current().target.name, shape, all_types, sparse=sparse), op)


def _converted(x: Any, dtype: DType) -> Any:
    if isinstance(x, SparseMatrix):
        return SparseMatrix(matrices.convert(x.values, dtype), x.metadata)
    return matrices.convert(x, dtype)


def _drop_low_bits(x: ir.Value) -> ir.Value:
    return scalars.bitcast(scalars.binary("and", scalars.bitcast(x, uint32), TF32_BITS), float32)


def _add(x: ir.Value, y: ir.Value) -> ir.Value:
    return scalars.binary("add", x, y)


def _saturating_add(x: ir.Value, y: ir.Value) -> ir.Value:
    low, high = dtypes.limits(int32)
    exact = _add(scalars.convert(x, int64), y)
    return scalars.convert(scalars.binary("min", scalars.binary("max", exact, low), high), int32)
