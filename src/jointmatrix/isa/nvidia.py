"""NVIDIA's rows: `mma.sync`, the WMMA combinations that are made of them, and Hopper's `wgmma`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product

from jointmatrix.dtypes import DType, bfloat16, float16, float32, float64, int8, int32, tf32, uint8
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW, Layout, Operand

PTX_NAMES = {
    float16: "f16", bfloat16: "bf16", tf32: "tf32", float32: "f32", float64: "f64",
    int8: "s8", uint8: "u8", int32: "s32",
}  # fmt: skip
_BYTE_PAIRS = list(product((int8, uint8), repeat=2))


def _quads(run: int, subgroups: int = 1) -> Layout:
    """Four lanes share a row and hold `run` neighbours each. Each warp of a warpgroup has 16 rows."""
    low = run.bit_length() - 1
    warps = ((ROW, 4), (ROW, 5)) if subgroups == 4 else ()
    return Layout(((COL, low), (COL, low + 1), (ROW, 0), (ROW, 1), (ROW, 2), *warps))


def _run(dtype: DType) -> int:
    return max(1, 32 // dtype.bits)


def default_layout(use: str, dtype: DType) -> Layout:
    """The layout that every `mma.sync` of this type expects."""
    if use == "accumulator":
        return _quads(2)
    return _quads(_run(dtype)) if use == "a" else _quads(_run(dtype)).T


@cache
def _operand(rows: int, cols: int, run: int, subgroups: int = 1) -> Operand:
    """Registers go along a run, then eight rows down, then across, then on to the next 16 rows."""
    layout = _quads(run, subgroups)
    elements = product(layout.offsets(ROW, rows), layout.offsets(COL, cols))
    return Operand(layout, tuple(sorted(elements, key=lambda at: (at[0] // 16, at[1] // run, *at))))


def _operands(m: int, n: int, k: int, dtype: DType) -> dict[str, Operand]:
    layout = default_layout("b", dtype)
    b = Operand(layout, tuple((row, col) for col in layout.offsets(COL, n) for row in layout.offsets(ROW, k)))
    return {"a": _operand(m, k, _run(dtype)), "b": b, "d": _operand(m, n, 2)}


def _suffix(*types: DType) -> str:
    return ".".join(PTX_NAMES[dtype] for dtype in types)


def _mma(m: int, k: int, a: DType, b: DType, c: DType, first: int, saturate: bool = False) -> Instruction:
    name = f"mma.sync.aligned.m{m}n8k{k}.row.col{'.satfinite' * saturate}.{_suffix(c, a, b, c)}"
    operands = _operands(m, 8, k, a)
    return Instruction(name, m, 8, k, a, b, c, c, saturate=saturate, _operands=operands, _chips=(first, None))


def _mma_rows() -> Iterator[Instruction]:
    for k, first in (8, 75), (16, 80):
        yield from (_mma(16, k, float16, float16, c, first) for c in (float32, float16))
        yield _mma(16, k, bfloat16, bfloat16, float32, 80)
        yield _mma(16, k // 2, tf32, tf32, float32, 80)
    for m, k, first in (8, 4, 80), (16, 4, 90), (16, 8, 90), (16, 16, 90):
        yield _mma(m, k, float64, float64, float64, first)
    for m, k, first in (8, 16, 75), (16, 16, 80), (16, 32, 80):
        for (a, b), saturate in product(_BYTE_PAIRS, (False, True)):
            yield _mma(m, k, a, b, int32, first, saturate)


def _wmma(m: int, n: int, k: int, a: DType, c: DType, d: DType, first: int, part_k: int) -> Instruction:
    name = f"wmma.m{m}n{n}k{k}.{_suffix(d, a, a, c)}"
    operands = _operands(m, n, k, a)
    return Instruction(name, m, n, k, a, a, c, d, _operands=operands, _chips=(first, None), _part_k=part_k)


def _wmma_rows() -> Iterator[Instruction]:
    for m, n in (16, 16), (8, 32), (32, 8):
        for c, d in product((float32, float16), repeat=2):
            yield _wmma(m, n, 16, float16, c, d, 75, 16)
        yield _wmma(m, n, 16, bfloat16, float32, float32, 80, 16)
        yield from (_wmma(m, n, 16, a, int32, int32, 75, 16) for a in (int8, uint8))
    # ptxas makes tf32 WMMA of two K = 4 steps, whose bits on sm_90 differ from one K = 8 step's.
    yield _wmma(16, 16, 8, tf32, float32, float32, 80, 4)
    yield _wmma(8, 8, 4, float64, float64, float64, 80, 4)


def _wgmma_rows() -> Iterator[Instruction]:
    floats = [(dtype, dtype, float32) for dtype in (float16, bfloat16, tf32)]
    for a, b, c in *floats, *((a, b, int32) for a, b in _BYTE_PAIRS):
        k = 256 // a.bits
        for n in range(8, 257, 8):
            if c is float32 or n <= 24 or n % 16 == 0:
                name = f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{_suffix(c, a, b)}"
                operands = {"a": _operand(64, k, _run(a), 4), "d": _operand(64, n, 2, 4)}
                yield Instruction(
                    name, 64, n, k, a, b, c, c, _operands=operands, _chips=(90, 90), _subgroups=4
                )


def rows() -> tuple[Instruction, ...]:
    return (*_wmma_rows(), *_mma_rows(), *_wgmma_rows())
