"""AMD's rows: the MFMA instructions of CDNA 2 and 3, and what the compiler makes of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from jointmatrix.dtypes import DType, bfloat16, float16, float32, float64, int8, int32, tf32, uint8
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW, Layout, Operand
from jointmatrix.isa.targets import CDNA2, CDNA3

_SUFFIXES = {
    CDNA2: {int8: "i8", float16: "f16", bfloat16: "bf16_1k", float32: "f32", float64: "f64"},
    CDNA3: {int8: "_i8", float16: "_f16", bfloat16: "_bf16", float32: "_f32", float64: "_f64"},
}


def _layout(side: int, run: int) -> Layout:
    """B's and D's: `side` lanes lie along a row, and the next `side` are `run` rows further down."""
    across, low = side.bit_length() - 1, run.bit_length() - 1
    return Layout((*((COL, bit) for bit in range(across)), *((ROW, low + bit) for bit in range(6 - across))))


def _factor_run(dtype: DType, generation: int) -> int:
    """How many neighbours along K a lane holds."""
    return 1 if dtype.bits > 16 else 8 if dtype.bits <= 8 and generation >= CDNA3 else 4


def _sum_run(dtype: DType) -> int:
    return 1 if dtype is float64 else 4


def default_layout(use: str, dtype: DType, generation: int) -> Layout:
    """The layout that the 16 × 16 instruction of this type expects."""
    if use == "accumulator":
        return _layout(16, _sum_run(dtype))
    layout = _layout(16, _factor_run(dtype, generation))
    return layout.T if use == "a" else layout


def _mfma(side: int, a: DType, c: DType, generation: int) -> Instruction:
    run = _factor_run(a, generation)
    k, factors, sums = 64 // side * run, _layout(side, run), _layout(side, _sum_run(c))
    operands = {
        "a": Operand(factors.T, tuple((0, i) for i in range(run))),
        "b": Operand(factors, tuple((i, 0) for i in range(run))),
        "d": Operand(sums, tuple((i, 0) for i in sums.offsets(ROW, side))),
    }
    name = f"v_mfma_{c.kind[0]}{c.bits}_{side}x{side}x{k}{_SUFFIXES[generation][a]}"
    chips = (generation, generation)
    return Instruction(name, side, side, k, a, a, c, c, _operands=operands, _chips=chips, _time=side // 16)


def _rows(generation: int) -> Iterator[Instruction]:
    yield from (_mfma(side, int8, int32, generation) for side in (32, 16))
    yield _mfma(16, float64, float64, generation)
    yield from (_mfma(side, a, float32, generation) for a in (bfloat16, float16) for side in (32, 16))


def _stand_ins(generation: int) -> Iterator[Instruction]:
    for side, a, b, saturate in product((32, 16), (int8, uint8), (int8, uint8), (False, True)):
        if uint8 in (a, b) or saturate:
            yield replace(_mfma(side, int8, int32, generation), a=a, b=b, saturate=saturate)
    yield replace(_mfma(16, float16, float32, generation), c=float16, d=float16)
    yield from (replace(_mfma(16, float32, float32, generation), a=a, b=a) for a in (float32, tf32))


def rows() -> tuple[Instruction, ...]:
    return (*_rows(CDNA2), *_rows(CDNA3))


def stand_ins() -> tuple[Instruction, ...]:
    """Rows for the other types, each named after the instruction that does its work.

    Integer rows are exact. A float16 accumulator is widened before the instruction and rounded after it.
    float32 is a chain of fused multiply-adds, and so is tf32 once its low bits are dropped.
    """
    return (*_stand_ins(CDNA2), *_stand_ins(CDNA3))
