"""Issues MFMA and WMMA instructions."""

from __future__ import annotations

from dataclasses import replace

from jointmatrix import ir
from jointmatrix.backends.amd import intrinsics
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.products import Products
from jointmatrix.dtypes import DType, float16, float32, tf32, uint8
from jointmatrix.isa import amd
from jointmatrix.isa.arithmetic import TF32_DROPPED_BITS, products_in
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL

# For each k, what `_byte_product` lacks, by the number of unsigned operands.
_BYTE_BIAS = (0, -128, 128 * 128 - 256)


class AmdProducts(Products):
    def op_mad(self, op: ir.Op, *operands: Fragment) -> Fragment:
        sums, row = super().op_mad(op, *operands), op.attrs["row"]
        if row and not row.saturate and (bias := _bias(row)):
            steps = -(operands[0].shape[COL] // -row._shape("a")[COL])
            for at in sums.offsets():
                sums.set(*at, sums.get(*at) + steps * bias)
        return sums

    def _instruction_step(
        self, row: Instruction, factors: list[Fragment], sums: Fragment, top: Index, left: Index, turn: Index
    ) -> None:
        super()._instruction_step(amd.as_issued(row), factors, sums, top, left, turn)

    def issue(
        self, row: Instruction, a: list[Val], b: list[Val], c: list[Val], *metadata: list[Val]
    ) -> list[Val]:
        """`op_mad` adds the bias of unsigned bytes, once for all steps."""
        code, scalars = self.code, self.scalars
        x, y = self._factor(row, row.a, a), self._factor(row, row.b, b)
        if amd.is_swapped(row):
            row, x, y = replace(row, a=row.b, b=row.a), y, x
        indices = [self.gpu.join([byte ^ ir.FIRST_SLOTS for byte in e], f"i{8 * len(e)}") for e in metadata]
        if row.c is float16:
            c = [scalars.cast(element, float16, float32) for element in c]
        sums = code.const(vector(len(c), "i32"), _bias(row)) if row.saturate else code.pack(c)
        if _bias(row):
            sums = self._byte_product(row, x, y, sums, indices)
        else:
            sums = intrinsics.multiply(code, row, x, y, sums, *indices)
        d = [code.extract(sums, index) for index in range(len(c))]
        if row.c is float16:
            return [scalars.cast(element, float32, float16) for element in d]
        return [code.intrinsic("sadd.sat", *pair) for pair in zip(c, d)] if row.saturate else d

    def _factor(self, row: Instruction, dtype: DType, elements: list[Val]) -> Val:
        """A lane's part of A or B, as the intrinsic takes it."""
        code = self.code
        if dtype is tf32:
            bits = code.cast("bitcast", elements[0], "i32")
            return code.cast("bitcast", bits & -1 << TF32_DROPPED_BITS, "float")
        return self.gpu.join(self.gpu.words(elements), intrinsics.factor_type(row, dtype, len(elements)))

    def _byte_product(self, row: Instruction, x: Val, y: Val, sums: Val, indices: list[Val]) -> Val:
        """The instruction is signed. An unsigned x is (x ^ 0x80) + 128, and 128 y is -128 ~y - 128."""
        code = self.code
        low_x, low_y = (
            code.const(z.type, 0x8080808080808080 if z.type == "i64" else 0x80808080) for z in (x, y)
        )
        x, y = x ^ low_x if row.a is uint8 else x, y ^ low_y if row.b is uint8 else y
        sums = intrinsics.multiply(code, row, x, y, sums, *indices)
        if row.a is uint8:
            sums = intrinsics.multiply(code, row, low_x, y ^ -1, sums, *indices)
        if row.b is uint8:
            sums = intrinsics.multiply(code, row, x ^ -1, low_y, sums, *indices)
        return sums


def _bias(row: Instruction) -> int:
    return 0 if intrinsics.has_sign_flags(row) else products_in(row) * _BYTE_BIAS[(row.a, row.b).count(uint8)]
