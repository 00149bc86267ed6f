"""Predicated vector moves, `ldmatrix`, `stmatrix` and prefetches."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Condition, Index, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.nvidia.assembly import registers, state_space
from jointmatrix.backends.simt.fragments import Fragment, sweep
from jointmatrix.backends.simt.shared import SharedArray
from jointmatrix.backends.simt.tiles import Corner, Cursor, Path, Tiles
from jointmatrix.dtypes import unsigned
from jointmatrix.isa import nvidia
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, ROW

if TYPE_CHECKING:
    from jointmatrix.backends.nvidia.lowering import NvidiaLowering

_CACHE_LINE = 128


class NvidiaTiles(Tiles):
    gpu: NvidiaLowering

    def read_run(self, type: str, address: Val, inside: Condition, size: int) -> Val:
        if isinstance(inside, bool):
            return super().read_run(type, address, inside, size)
        if (count := size // 4) < 2:
            return self.code.cast("bitcast", self.gpu.read_element(unsigned(8 * size), address, inside), type)
        text = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
        text += f"@${count} ld.{state_space(address)}.v{count}.b32 {registers(0, count)}, [${count + 1}];"
        words = self.gpu.asm(text, inside, address, outputs=count * ["i32"], memory="read")
        return self.code.cast("bitcast", self.code.pack(words), type)

    def write_run(self, value: Val, address: Val, inside: Condition, size: int) -> None:
        if isinstance(inside, bool):
            super().write_run(value, address, inside, size)
        elif (count := size // 4) < 2:
            self.gpu.write_element(
                self.code.cast("bitcast", value, f"i{8 * size}"), unsigned(8 * size), address, inside
            )
        else:
            self.gpu.asm(
                f"@$0 st.{state_space(address)}.v{count}.b32 [$1], {registers(2, count)};",
                inside,
                address,
                *self.gpu.split(value, "i32"),
            )

    def op_prefetch(self, op: ir.Op, array: Strided, *corner: Val) -> None:
        """One request for each cache line along the rows; if columns are what is contiguous, along those."""
        if isinstance(array, SharedArray):
            return
        code, width = self.code, _CACHE_LINE // array.dtype.itemsize
        level = (
            "L2" if self.gpu.waits_before else "L1"
        )  # L1 would keep what the kernel before still overwrites

        def along_rows(array: Strided, corner: Corner, rows: int, cols: int) -> None:
            lines = -(cols // -width)
            with code.loop(self.gpu.lane, rows * lines, 32, type="i32") as i:
                cursor = Cursor(array, corner, (i // lines, i % lines * width))
                self.gpu.asm(
                    f"@$0 prefetch.global.{level} [$1];",
                    code.value(cursor.inside(0, 0)),
                    cursor.address(0, 0),
                )

        code.choose(
            code.compare("eq", array.strides[ROW], array.dtype.itemsize),
            lambda: along_rows(array.transpose(), corner[::-1], *op.attrs["shape"][::-1]),
            lambda: along_rows(array, corner, *op.attrs["shape"]),
        )

    def collective_path(self, array: Strided, corner: Corner, matrix: Fragment, store: bool) -> Path | None:
        """`ldmatrix` and `stmatrix` move up to four blocks of 8 × 16 bytes. Each lane names a row."""
        code, dtype = self.code, array.dtype
        if not isinstance(array, SharedArray) or dtype.bits > 32 or dtype.kind == "bool":
            return None
        axis = array.contiguous_axis
        if axis is None or not array.aligned or (store and self.gpu.generation < 90):
            return None
        natural = nvidia.default_layout("a", dtype)
        layout = matrix.layout if axis == COL else matrix.layout.T
        transposed = dtype.bits == 16 and layout == natural.T
        block = [8, 8]
        block[axis] = CHUNK_BYTES // dtype.itemsize
        if not (transposed or layout == natural) or any(
            size % side for size, side in zip(matrix.shape, block)
        ):
            return None
        # Blocks go down first, which is the order of the registers of `mma.sync`.
        counts = [size // side for size, side in zip(matrix.shape, block)]
        down, across = next(
            (i, j)
            for i, j in ((2, 2), (4, 1), (1, 4), (2, 1), (1, 2), (1, 1))
            if counts[ROW] % i == counts[COL] % j == 0
        )
        count, run_axis = down * across, 1 - axis if transposed else axis
        form = f"sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"

        def move() -> None:
            number = self.gpu.lane >> 3 & count - 1
            origin: list[Index] = [number % down * block[ROW], number // down * block[COL]]
            origin[1 - axis] += self.gpu.lane & 7
            cursor = Cursor(array, corner, origin)
            for row, col in sweep(
                code, matrix.shape, (down * block[ROW], across * block[COL]), matrix.rolled
            ):
                places = [
                    (
                        row + i * block[ROW] + e * (run_axis == ROW),
                        col + j * block[COL] + e * (run_axis == COL),
                    )
                    for j in range(across)
                    for i in range(down)
                    for e in range(4 // dtype.itemsize)
                ]
                address = cursor.address(row, col)
                if store:
                    words = [
                        code.cast("bitcast", x, "i32")
                        for x in self.gpu.words([matrix.get(*at) for at in places])
                    ]
                    self.gpu.asm(f"stmatrix.{form} [$0], {registers(1, count)};", address, *words)
                    continue
                words = self.gpu.asm(
                    f"ldmatrix.{form} {registers(0, count)}, [${count}];", address, outputs=["i32"] * count
                )
                for at, element in zip(places, self.gpu.elements(words, matrix.type)):
                    matrix.set(*at, element)

        return code.all(
            array.covers(corner, matrix.shape), self.runs_align(array, corner, axis, CHUNK_BYTES)
        ), move
