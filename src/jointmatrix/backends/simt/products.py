"""`mad` on matrices that are spread over lanes: tiled onto an instruction, or as scalar FMAs."""

from __future__ import annotations

import math
from abc import abstractmethod
from itertools import product

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Index, Val
from jointmatrix.backends.simt.fragments import Fragment, sweep
from jointmatrix.backends.simt.part import Part
from jointmatrix.dtypes import float16, float32
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.passes.slice_k import MAX_UNROLLED_ISSUES


class Products(Part):
    @abstractmethod
    def issue(
        self, row: Instruction, a: list[Val], b: list[Val], c: list[Val], *metadata: list[Val]
    ) -> list[Val]:
        """One matrix instruction. Operands and result are this lane's elements, in the row's order."""

    def op_mad(self, op: ir.Op, *operands: Fragment) -> Fragment:
        a, b, c, *metadata = (
            self.gpu.matrices.relayout(x, layout)
            for x, layout in zip(operands, self.gpu.layouts.product_layouts(op))
        )
        row, sizes = op.attrs["row"], (a.shape[COL], *c.shape)
        steps = (1, c.layout.period(ROW), c.layout.period(COL))
        steps = (row._shape("a")[COL], row.m, row.n) if row else steps
        issues = math.prod(-(size // -step) for size, step in zip(sizes, steps))
        rolled = any(x.rolled for x in (a, b, c, *metadata)) or issues > MAX_UNROLLED_ISSUES
        factors, sums = [x.indexable(rolled) for x in (a, b, *metadata)], c.copy_to(c.like(rolled))
        if not row and c.dtype is float16:
            sums = self._as_float32(sums)
        for k, top, left in sweep(self.code, sizes, steps, rolled):
            if row:
                self._instruction_step(row, factors, sums, top, left, k // steps[0])
            else:
                self._scalar_step(op, factors, sums, top, left, k)
        if sums.dtype is c.dtype:
            return sums
        result = c.like(rolled)
        for at in sums.offsets():
            result.set(*at, self.scalars.cast(sums.get(*at), float32, float16))
        return result

    def _as_float32(self, matrix: Fragment) -> Fragment:
        result = Fragment(self.code, float32, matrix.shape, matrix.layout, matrix.rolled)
        for at in matrix.offsets():
            result.set(*at, self.scalars.cast(matrix.get(*at), matrix.dtype, float32))
        return result

    def _instruction_step(
        self, row: Instruction, factors: list[Fragment], sums: Fragment, top: Index, left: Index, turn: Index
    ) -> None:
        def operand(matrix: Fragment, name: str) -> list[Val]:
            """What lies past K is zero, and so is the metadata of rows that nobody reads."""
            form, shape, along_k = row._operands[name], row._shape(name), ROW if name == "b" else COL
            corner = (turn * shape[ROW], left) if name == "b" else (top, turn * shape[COL])
            ragged = [x for x in ((ROW, COL) if name == "e" else [along_k]) if matrix.shape[x] % shape[x]]
            elements = []
            for i, j in form.elements:
                at = corner[ROW] + i, corner[COL] + j
                inside = self.code.all(
                    *(self.gpu.matrices.within(form.layout, matrix.shape[x], x, at[x]) for x in ragged)
                )
                elements.append(self.code.select(inside, matrix.get(*at), 0))
            return elements

        places = [(top + i, left + j) for i, j in row._operands["d"].elements]
        x, y, *metadata = map(operand, factors, "abe")
        for at, value in zip(places, self.issue(row, x, y, [sums.get(*at) for at in places], *metadata)):
            sums.set(*at, value)

    def _scalar_step(
        self, op: ir.Op, factors: list[Fragment], sums: Fragment, top: Index, left: Index, k: Index
    ) -> None:
        code, (a, b, *metadata), layout, dtype = self.code, factors, sums.layout, sums.dtype
        for i, j in product(*(layout.offsets(axis, layout.period(axis)) for axis in (ROW, COL))):
            if metadata:
                y = self._gathered(b, metadata[0], op.attrs["group"], (top + i, left + j), k)
            else:
                y = b.get(k, left + j)
            x, y = self.scalars.cast(a.get(top + i, k), a.dtype, dtype), self.scalars.cast(y, b.dtype, dtype)
            total = sums.get(top + i, left + j)
            total = code.intrinsic("fma", x, y, total) if dtype.is_float else x * y + total
            if dtype is not op.results[0].type.dtype:
                rounded = self.scalars.cast(self.scalars.cast(total, float32, float16), float16, float32)
                total = code.select(code.compare("eq", (k + 1) % ir.HALF_STEP, 0), rounded, total)
            sums.set(top + i, left + j, total)

    def _gathered(
        self, b: Fragment, metadata: Fragment, group: int, at: tuple[Index, Index], k: Index
    ) -> Val:
        """The element of B that meets column `k` of a sparse A, for the sum at `at`."""
        code, (row, col) = self.code, at
        byte = code.cast("zext", metadata.get(row, k // group) ^ ir.FIRST_SLOTS, "i32")
        first, slot = (
            (2 * k, byte >> k % 2 * 4 + 1 & 1) if group == 2 else (k // 2 * 4, byte >> k % 4 * 2 & 3)
        )
        if b.rolled:
            return b.get(first + slot, col)
        choices = [b.get(first + i, col) for i in range(group)]
        for bit in (1, 2)[: group // 2]:
            is_odd = code.compare("ne", slot & bit, 0)
            choices = [code.select(is_odd, odd, even) for even, odd in zip(choices[::2], choices[1::2])]
        return choices[0]
