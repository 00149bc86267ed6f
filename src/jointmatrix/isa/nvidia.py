"""NVIDIA's rows: `mma.sync`, the WMMA combinations that are made of them, and Hopper's `wgmma`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product

from jointmatrix.dtypes import (
    DType,
    bfloat16,
    bit,
    float8_e4m3fn,
    float8_e5m2,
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

PTX_NAMES = {
    float16: "f16", bfloat16: "bf16", tf32: "tf32", float32: "f32", float64: "f64",
    int8: "s8", uint8: "u8", int32: "s32", int4: "s4", uint4: "u4", bit: "b1",
    float8_e4m3fn: "e4m3", float8_e5m2: "e5m2",
}  # fmt: skip
_BYTE_PAIRS = list(product((int8, uint8), repeat=2))
_NIBBLE_PAIRS = list(product((int4, uint4), repeat=2))
_FLOAT8_PAIRS = list(product((float8_e4m3fn, float8_e5m2), repeat=2))
_ADA, _HOPPER, _BLACKWELL, _RTX_BLACKWELL = 89, 90, 100, 120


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


@cache
def _b_operand(depth: int, cols: int, run: int) -> Operand:
    layout = _quads(run).T
    elements = product(layout.offsets(COL, cols), layout.offsets(ROW, depth))
    return Operand(layout, tuple((row, col) for col, row in elements))


@cache
def _metadata_operand(run: int, subgroups: int) -> Operand:
    """The bytes of the word that each lane passes with selector 0, for A with `run` values in a register.

    With floats, a word serves two rows, and half the lanes' words are not read.
    """
    rows = _quads(1, subgroups).lane_bits[2:]
    if run == 4:
        return Operand(Layout(((ROW, 3), (COL, 2), *rows)), ((0, 0), (0, 1), (0, 2), (0, 3)))
    return Operand(Layout(((COL, 1), None, *rows)), ((0, 0), (0, 1), (8, 0), (8, 1)))


def _operands(
    m: int, n: int, k: int, dtype: DType, sparse: bool = False, subgroups: int = 1
) -> dict[str, Operand]:
    """In bytes, bits and 4-bit values lie as 8-bit ones do. A warpgroup reads B from shared memory."""
    depth, run = k // dtype.per_byte, _run(dtype) // dtype.per_byte
    return {
        "a": _operand(m, depth >> sparse, run, subgroups),
        **({"b": _b_operand(depth, n, run)} if subgroups == 1 else {}),
        "d": _operand(m, n, 2, subgroups),
        **({"e": _metadata_operand(run, subgroups)} if sparse else {}),
    }


def _suffix(*types: DType) -> str:
    return ".".join(PTX_NAMES[dtype] for dtype in types)


def _native_until(a: DType, op: str) -> int | None:
    """ptxas builds the later chips' from 8-bit products, and Hopper's XOR from two ANDs."""
    return None if a.bits >= 8 else _HOPPER if op == "and" else _ADA


def _mma(
    m: int,
    k: int,
    a: DType,
    b: DType,
    c: DType,
    first: int,
    saturate: bool = False,
    op: str = "mul",
    sparse: bool = False,
) -> Instruction:
    name = f"mma{'.sp' * sparse}.sync.aligned.m{m}n8k{k}.row.col{'.satfinite' * saturate}."
    name += _suffix(c, a, b, c) + f".{op}.popc" * (a is bit)
    operands, chips, last = _operands(m, 8, k, a, sparse), (first, None), _native_until(a, op)
    return Instruction(
        name, m, 8, k, a, b, c, c, op, sparse, saturate, _operands=operands, _chips=chips, _native_until=last
    )


def _mma_rows() -> Iterator[Instruction]:
    for k, first in (8, 75), (16, 80):
        yield from (_mma(16, k, float16, float16, c, first) for c in (float32, float16))
        yield _mma(16, k, bfloat16, bfloat16, float32, 80)
        yield _mma(16, k // 2, tf32, tf32, float32, 80)
    for m, k, first in (8, 4, 80), (16, 4, 90), (16, 8, 90), (16, 16, 90):
        yield _mma(m, k, float64, float64, float64, first)
    for m, k_bytes, first in (8, 16, 75), (16, 16, 80), (16, 32, 80):
        for (a, b), saturate in product(_BYTE_PAIRS + _NIBBLE_PAIRS, (False, True)):
            yield _mma(m, k_bytes * a.per_byte, a, b, int32, first, saturate)
        yield _mma(m, k_bytes * 8, bit, bit, int32, first, op="xor")
        yield _mma(m, k_bytes * 8, bit, bit, int32, 80, op="and")


def _sparse_rows() -> Iterator[Instruction]:
    for a, c in (float16, float16), (float16, float32), (bfloat16, float32), (tf32, float32):
        yield _mma(16, 512 // a.bits, a, a, c, 80, sparse=True)
    for (a, b), saturate in product(_BYTE_PAIRS + _NIBBLE_PAIRS, (False, True)):
        yield _mma(16, 512 // a.bits, a, b, int32, 80, saturate, sparse=True)


def _float8_rows() -> Iterator[Instruction]:
    """On sm_90 and sm_100, ptxas builds these from float16 instructions. How it does so for the sparse ones
    is not published, so those chips do not list them."""
    for a, b in _FLOAT8_PAIRS:
        dense = [replace(_mma(16, 32, a, b, c, _ADA), _ptx=ptx) for c, ptx in ((float32, 84), (float16, 87))]
        for row in *dense, replace(_mma(16, 64, a, b, float32, _ADA, sparse=True), _ptx=84):
            yield replace(row, _chips=(_ADA, _ADA))
            yield replace(row, _chips=(_RTX_BLACKWELL, None))
        yield from (replace(row, _chips=(_HOPPER, _BLACKWELL), native=False) for row in dense)


def _wmma(
    m: int, n: int, k: int, a: DType, c: DType, d: DType, first: int, part_k: int, op: str = "mul"
) -> Instruction:
    name = f"wmma.m{m}n{n}k{k}.{_suffix(d, a, a, c)}" + f".{op}" * (a is bit)
    operands, chips, last = _operands(m, n, k, a), (first, None), _native_until(a, op)
    return Instruction(
        name, m, n, k, a, a, c, d, op, _operands=operands, _chips=chips, _native_until=last, _part_k=part_k
    )


def _wmma_rows() -> Iterator[Instruction]:
    for m, n in (16, 16), (8, 32), (32, 8):
        for c, d in product((float32, float16), repeat=2):
            yield _wmma(m, n, 16, float16, c, d, 75, 16)
        yield _wmma(m, n, 16, bfloat16, float32, float32, 80, 16)
        yield from (_wmma(m, n, 16, a, int32, int32, 75, 16) for a in (int8, uint8))
    # ptxas makes tf32 WMMA of two K = 4 steps, whose bits on sm_90 differ from one K = 8 step's.
    yield _wmma(16, 16, 8, tf32, float32, float32, 80, 4)
    yield _wmma(8, 8, 4, float64, float64, float64, 80, 4)
    for op, first in ("xor", 75), ("and", 80):
        yield _wmma(8, 8, 128, bit, int32, int32, first, 128, op)


def _wgmma_rows() -> Iterator[Instruction]:
    types = [(dtype, dtype, float32) for dtype in (float16, bfloat16, tf32)]
    types += [(a, b, int32) for a, b in _BYTE_PAIRS] + [(a, b, float32) for a, b in _FLOAT8_PAIRS]
    for (a, b, c), sparse in *product(types, (False, True)), ((bit, bit, int32), False):
        k, op = 256 // a.bits << sparse, "and" if a is bit else "mul"
        ptx = 84 if a.kind != b.kind else 82 if sparse else 80
        row = partial(Instruction, _chips=(90, 90), _ptx=ptx, _subgroups=4)
        ending = f"k{k}.{_suffix(c, a, b)}" + ".and.popc" * (a is bit)
        for n in range(8, 257, 8):
            if c is float32 or n <= 24 or n % 16 == 0:
                name = f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.m64n{n}{ending}"
                yield row(name, 64, n, k, a, b, c, c, op, sparse, _operands=_operands(64, n, k, a, sparse, 4))


def rows() -> tuple[Instruction, ...]:
    return (*_wmma_rows(), *_mma_rows(), *_sparse_rows(), *_float8_rows(), *_wgmma_rows())
