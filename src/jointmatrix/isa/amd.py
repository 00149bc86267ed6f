"""AMD's rows: CDNA's MFMA and RDNA's WMMA instructions, and what the compiler makes of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

from jointmatrix.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float16,
    float32,
    float64,
    int4,
    int8,
    int32,
    tf32,
    uint4,
    uint8,
)
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW, Layout, Operand
from jointmatrix.isa.targets import CDNA2, CDNA3, CDNA4, RDNA3, RDNA4

_Chips = tuple[int, int]  # the first and the last generation

_NAMES = {
    int4: "i4",
    int8: "i8",
    int32: "i32",
    float16: "f16",
    bfloat16: "bf16",
    float32: "f32",
    float64: "f64",
}
_UNSIGNED = {int4: uint4, int8: uint8}
_HALVES = (bfloat16, float16)


def _layout(side: int, run: int | None, generation: int) -> Layout:
    """B's and D's: `side` lanes lie along a row, and the next `side` are `run` rows further down.

    With no `run`, they hold the same elements again.
    """
    across, lane_bits = side.bit_length() - 1, 5 if generation >= RDNA3 else 6
    down = ((ROW, run.bit_length() - 1 + bit) if run else None for bit in range(lane_bits - across))
    return Layout((*((COL, bit) for bit in range(across)), *down))


def _factor_run(dtype: DType, generation: int) -> int | None:
    """How many neighbours along K a lane holds, in the generation's longest dense instruction."""
    if dtype.bits > 16:
        return 1
    run_bytes = {CDNA2: 4 * dtype.itemsize, CDNA3: 8, CDNA4: 16, RDNA3: 0, RDNA4: 8}[generation]
    return run_bytes // dtype.itemsize or None


def _sum_run(dtype: DType, generation: int) -> int:
    return 1 if dtype is float64 or generation == RDNA3 else 8 if generation == RDNA4 else 4


def default_layout(use: str, dtype: DType, generation: int) -> Layout:
    """The layout that the 16 × 16 instruction of this type expects, as it is issued."""
    run = _sum_run(dtype, generation) if use == "accumulator" else _factor_run(dtype, generation)
    layout = _layout(16, run, generation)
    return layout if use == "b" else layout.T


def scalar_layout(generation: int) -> Layout:
    """Of sums that no instruction makes. A lane holds whole rows of A and columns of B, so lanes lie in a
    square, or near one."""
    return _layout(8, 1, generation)


def is_swapped(row: Instruction) -> bool:
    """Whether the same instruction can take B first."""
    return not row.sparse and (row.a.is_integer or row.a is row.b)


@cache
def as_issued(row: Instruction) -> Instruction:
    """Given B first, an instruction makes the transpose, with the same bits.

    A lane's sums then lie in one row, as its part of A does. So they become the next product's A with few
    moves or none, a row is reduced mostly within a lane, and it is stored in vectors.
    """
    if not is_swapped(row):
        return row
    sums = row._operands["d"]
    transposed = Operand(sums.layout.T, tuple(at[::-1] for at in sums.elements))
    return replace(row, _operands={**row._operands, "d": transposed})


def _row(name: str, side: int, k: int, a: DType, run: int | None, chips: _Chips, sparse: bool) -> Instruction:
    """`name` has a place for the sums' type and the shape. `run` is B's. A sparse A and its metadata lie as
    the dense A would."""
    c = int32 if a.is_integer else float64 if a is float64 else float32
    factors, sums = _layout(side, run, chips[0]), _layout(side, _sum_run(c, chips[0]), chips[0])

    def column(layout: Layout, length: int) -> Operand:
        return Operand(layout, tuple((i, 0) for i in layout.offsets(ROW, length)))

    def line(shift: int) -> Operand:
        layout = factors.T.scaled(COL, -shift)
        return Operand(layout, tuple((0, i) for i in layout.offsets(COL, k // a.per_byte >> shift)))

    operands = {"a": line(sparse), "b": column(factors, k // a.per_byte), "d": column(sums, side)}
    if sparse:
        operands["e"] = line(3)
    name = name.format(f"{_NAMES[c]}_{side}x{side}x{k}")
    return Instruction(
        name, side, side, k, a, a, c, c, sparse=sparse, _operands=operands, _chips=chips, _time=side // 16
    )


def _mfma(side: int, a: DType, chips: _Chips, sparse: bool = False) -> Instruction:
    run = (_factor_run(a, chips[0]) or 0) << sparse
    suffix = _NAMES[a] + "_1k" * (a is bfloat16) if chips[0] == CDNA2 else f"_{_NAMES[a]}"
    name = ("v_smfmac_{}" if sparse else "v_mfma_{}") + suffix
    return _row(name, side, 64 // side * run, a, run, chips, sparse)


def _wmma(a: DType, generation: int, sparse: bool = False) -> Instruction:
    run = _factor_run(a, generation)
    k = 32 if sparse or (a is int4 and generation == RDNA4) else 16
    name = ("v_swmmac_{}_" if sparse else "v_wmma_{}_") + _NAMES[a].replace("i", "iu")
    return _row(name, 16, k, a, run and run << sparse, (generation, generation), sparse)


def _float8(like: Instruction, fp8: DType, bf8: DType) -> Iterator[Instruction]:
    """The four instructions that have the shape and layouts of one for int8."""
    start = like.name.replace("i32", "f32").rpartition("_")[0]
    for (a, first), (b, second) in product([(fp8, "fp8"), (bf8, "bf8")], repeat=2):
        yield replace(like, name=f"{start}_{first}_{second}", a=a, b=b, c=float32, d=float32)


def _rows() -> Iterator[Instruction]:
    for chips in (CDNA2, CDNA2), (CDNA3, CDNA4):
        yield from (_mfma(side, int8, chips) for side in (32, 16))
        yield _mfma(16, float64, chips)
        yield from (_mfma(side, a, chips) for a in _HALVES for side in (32, 16))
    for a, side in product((int8, *_HALVES), (32, 16)):
        yield _mfma(side, a, (CDNA4, CDNA4))
    for a, side in product((int8, *_HALVES), (32, 16)):
        yield _mfma(side, a, (CDNA3, CDNA4), sparse=True)
    for generation, a in product((RDNA3, RDNA4), (int4, int8, *_HALVES)):
        yield _wmma(a, generation)
    yield from (_wmma(a, RDNA4, sparse=True) for a in (int8, *_HALVES))
    for sparse in False, True:
        for side in 32, 16:
            like = _mfma(side, int8, (CDNA3, CDNA3), sparse)
            yield from _float8(like, float8_e4m3fnuz, float8_e5m2fnuz)
            yield from _float8(replace(like, _chips=(CDNA4, CDNA4)), float8_e4m3fn, float8_e5m2)
        yield from _float8(_wmma(int8, RDNA4, sparse), float8_e4m3fn, float8_e5m2)


def _stand_ins() -> Iterator[Instruction]:
    for row in _rows():
        if row.a.is_integer:
            signs = row.a, _UNSIGNED[row.a]
            for a, b, saturate in [*product(signs, signs, (False, True))][1:]:
                yield replace(row, a=a, b=b, saturate=saturate)
        elif row.a is float16 and row.m == 16 and row.k >> row.sparse == 16:
            yield replace(row, c=float16, d=float16)
    for chips, a in product([(CDNA2, CDNA2), (CDNA3, CDNA4)], (float32, tf32)):
        yield replace(_mfma(16, float32, chips), a=a, b=a)


def rows() -> tuple[Instruction, ...]:
    return tuple(_rows())


def stand_ins() -> tuple[Instruction, ...]:
    """Rows for the other types, each named after the instruction that does its work.

    Integer rows are exact. A float16 accumulator is widened before the instruction and rounded after it.
    float32 is a chain of fused multiply-adds, and so is tf32 once its low bits are dropped.
    """
    return tuple(_stand_ins())
