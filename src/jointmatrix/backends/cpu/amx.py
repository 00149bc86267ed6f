"""The innermost loops of `mad` on AMX: 2 × 2 tiles of sums, from two tiles of A and two of B."""

from __future__ import annotations

from itertools import product
from typing import Any

from jointmatrix.backends.cpu.first_last_k import Ends
from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.backends.cpu.matrices import Rows
from jointmatrix.backends.cpu.microkernels import TileDot
from jointmatrix.backends.cpu.packing import Plan
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Index, Val, vector

ROWS, ROW_BYTES = 16, 64  # of a tile register
_SUMS, _A, _B = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the registers


def multiply_block(
    code: VectorBuilder,
    plan: Plan,
    a: Val,
    b: Val,
    c: Val,
    rows: Index,
    cols: Index,
    steps: Val,
    *fields: Any,
) -> None:
    """A last, shorter block is cut into equal halves, so it reaches at most one row past the matrix."""
    kernel, a_pitch, b_layout = plan.kernel, plan.a_layout.pitch, plan.b_layout
    assert isinstance(kernel, TileDot)
    word, ends = plan.c_type.itemsize, Ends(*fields)

    def move(name: str, register: int, base: Val, offset: Index, pitch: Index) -> None:
        at = code.offset(base, offset)
        code.call(f"llvm.x86.{name}", "void", code.const("i8", register), at, code.value(pitch))

    def move_sums(name: str, block: Rows, half: Val) -> None:
        for i, j in product((0, 1), (0, 1)):
            move(name, _SUMS[i][j], block[0], half * (i * block[1]) + j * ROW_BYTES, block[1])

    with code.range(0, rows, 2 * ROWS) as row:
        half = code.value(code.least((rows - row + 1) >> 1, ROWS))
        with code.when(code.value(code.compare("eq", row, 0)) | code.value(code.compare("ne", half, ROWS))):
            _configure(code, half)
        with code.range(0, cols, b_layout.panel) as col:
            block = code.offset(c, row * plan.c_pitch + col * word)
            move_sums("tileloadd64", ends.source(code, (block, plan.c_pitch)), half)
            panel = code.offset(b, b_layout.offset(0, col))
            with code.range(0, steps, ROWS) as k:
                for i, j in product((0, 1), (0, 1)):
                    if j == 0:
                        move("tileloadd64", _A[i], a, (row + half * i) * a_pitch + k * word, a_pitch)
                    if i == 0:  # B passes by, and should not push A out of the first-level cache
                        move(
                            "tileloaddt164", _B[j], panel, k * b_layout.pitch + j * ROW_BYTES, b_layout.pitch
                        )
                    registers = (code.const("i8", x) for x in (_SUMS[i][j], _A[i], _B[j]))
                    code.call(f"llvm.x86.{kernel.instruction}", "void", *registers)
                # The next block of sums, some rows at each step.
                with code.range(k * (2 * ROWS) // steps, (k + ROWS) * (2 * ROWS) // steps) as ahead:
                    for line in range(b_layout.pitch, 2 * b_layout.pitch, CACHE_LINE):
                        code.prefetch(code.offset(block, ahead * plan.c_pitch + line), level=2)
            move_sums("tilestored64", ends.target(code, (block, plan.c_pitch), row, col, word), half)
    code.call("llvm.x86.tilerelease", "void")


def _configure(code: VectorBuilder, rows: Val) -> None:
    """LDTILECFG reads the palette at byte 0, each register's width from byte 16, and its rows from 48."""
    config, registers = code.alloca(vector(64, "i8"), 64), _B[-1] + 1
    fixed = [1, *[0] * 15, *[ROW_BYTES, 0] * registers, *[0] * 16, *[ROWS] * registers, *[0] * 8]
    code.store(code.constants("i8", fixed), config)
    code.store(code.splat(code.cast("trunc", rows, "i8"), _B[0]), code.offset(config, 48))
    code.call("llvm.x86.ldtilecfg", "void", config)
