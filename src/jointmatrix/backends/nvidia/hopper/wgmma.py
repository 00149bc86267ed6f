"""Lowers `wgmma` and its waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.nvidia.assembly import registers
from jointmatrix.backends.nvidia.matrices import metadata_layout
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.part import Part
from jointmatrix.backends.simt.shared import SharedArray
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW

if TYPE_CHECKING:
    from jointmatrix.backends.nvidia.lowering import NvidiaLowering

_SWIZZLES = {128: 1, 64: 2, 32: 3}  # as a matrix descriptor has them, by the bytes in a panel's row


class Wgmma(Part):
    gpu: NvidiaLowering

    def _descriptors(self, tile: SharedArray, k_axis: int, steps: range, top: Val | int = 0) -> list[Val]:
        """One matrix descriptor for each K step. Its fields count 16 bytes: the address in bits 0 to 13,
        the distance between panels from bit 16, and that between groups of eight rows from bit 32.
        The swizzle is in the top two bits."""
        code = self.code
        panels = 16 if tile.contiguous_axis == k_axis else tile.panel_stride
        start = (tile.base + tile.offset(1 - k_axis, top) >> 4 & 0x3FFF) | panels >> 4 << 16
        width = tile.panel_width * tile.dtype.itemsize
        high = code.const("i32", _SWIZZLES[width] << 30 | 8 * width >> 4)
        return [self.gpu.join([start + (tile.offset(k_axis, k) >> 4), high], "i64") for k in steps]

    def _a_registers(self, row: Instruction, a: Fragment, left: int) -> list[Val]:
        words = self.gpu.words([a.get(i, left + j) for i, j in row._operands["a"].elements])
        return [self.code.cast("bitcast", word, "i32") for word in words]

    def _copier(self) -> Callable[[Val], Val]:
        ones = self.gpu.all_ones()
        return lambda word: word & ones

    def op_wgmma(
        self,
        op: ir.Op,
        a: SharedArray | Fragment,
        b: SharedArray,
        c: Fragment,
        accumulate: Val,
        top: Val,
        *metadata: Fragment,
    ) -> Fragment:
        row, depth, sums = op.attrs["row"], op.attrs["depth"], self._sums(c)
        if accumulate.text == "0":  # nothing need be put into the registers
            sums = [Val(self.code, x.type, "undef") for x in sums]
        a_steps = range(0, depth, row._shape("a")[COL])
        b_steps = range(0, depth << row.sparse, row._shape("b")[ROW])
        b_parts = self._descriptors(b, ROW, b_steps, op.attrs.get("left", 0))
        flags = ", 1, 1" * row.a.is_float
        copy = self._copier() if op.attrs.get("copies") else lambda word: word
        if isinstance(a, Fragment):
            a = self.gpu.matrices.relayout(a, self.gpu.layouts.default_layout("a", a.dtype))
            a_parts = [[copy(x) for x in self._a_registers(row, a, left)] for left in a_steps]
        else:
            a_parts = [[x] for x in self._descriptors(a, COL, a_steps, top)]
            flags += f", {int(a.contiguous_axis == ROW)}" * (row.a.bits == 16)
        flags += f", {int(b.contiguous_axis == COL)}" * (row.a.bits == 16)
        n = len(sums)  # operand n says whether to accumulate, and each instruction's own follow it
        inputs, products = [self.scalars.truth(accumulate)], []
        for i, (x, y) in enumerate(zip(a_parts, b_parts)):
            first, rest = n + len(inputs), [y, *(copy(self._metadata(row, matrix, i)) for matrix in metadata)]
            names = [registers(first, len(x)) if len(x) > 1 else f"${first}"]
            names += [f"${first + len(x) + j}" for j in range(len(rest))] + ["0"] * row.sparse
            products.append(
                f"{row.name} {registers(0, n)}, {', '.join(names)}, {1 if i else f'${n}'}{flags};"
            )
            inputs += x + rest
        text = f"wgmma.fence.sync.aligned; {' '.join(products)} wgmma.commit_group.sync.aligned;"
        return self._from_sums(op, self.gpu.asm(text, *inputs, tied=sums))

    def _metadata(self, row: Instruction, matrix: Fragment, turn: int) -> Val:
        matrix, left = self.gpu.matrices.relayout(matrix, metadata_layout(row)), turn * row._shape("e")[COL]
        return self.gpu.metadata_word([matrix.get(i, left + j) for i, j in row._operands["e"].elements])

    def op_concatenate(self, op: ir.Op, left: Fragment, right: Fragment) -> Fragment:
        result = self.gpu.layouts.fragment(
            op.results[0], self.gpu.layouts.default_layout("accumulator", left.dtype)
        )
        for start, part in (0, left), (left.shape[COL], right):
            part = self.gpu.matrices.relayout(part, result.layout)
            for row, col in part.offsets():
                result.set(row, start + col, part.get(row, col))
        return result

    def op_not_before(self, op: ir.Op, x: Fragment | Val) -> Fragment | Val:
        # The event only counts, but ptxas moves nothing past it.
        text = "pmevent 0;" if op.attrs.get("fence") else ""
        if isinstance(x, Val):
            return self.gpu.asm(text, tied=[x])[0]
        return self.gpu.matrices.unflatten(x, self.gpu.asm(text, tied=self.gpu.matrices.flatten(x)))

    def op_wgmma_wait(self, op: ir.Op, c: Fragment, *read: SharedArray) -> Fragment:
        # The sums pass through the wait, so that no use of them can move above it.
        return self._from_sums(
            op, self.gpu.asm(f"wgmma.wait_group.sync.aligned {op.attrs['pending']};", tied=self._sums(c))
        )

    def _places(self, c: Fragment) -> list[tuple[int, int]]:
        return [(row, col + i) for col in range(0, c.shape[COL], 8) for row in (0, 8) for i in (0, 1)]

    def _sums(self, c: Fragment) -> list[Val]:
        c = self.gpu.matrices.relayout(c, self.gpu.layouts.default_layout("accumulator", c.dtype))
        return [c.get(*at) for at in self._places(c)]

    def _from_sums(self, op: ir.Op, sums: Sequence[Val]) -> Fragment:
        result = self.gpu.layouts.fragment(
            op.results[0], self.gpu.layouts.default_layout("accumulator", op.results[0].type.dtype)
        )
        result.registers.update(zip(self._places(result), sums))
        return result
