"""NVIDIA's layouts, and `apply` on pairs of 16-bit floats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Index, Val
from jointmatrix.backends.nvidia.integers import Field
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.layouts import Layouts
from jointmatrix.backends.simt.matrices import Matrices
from jointmatrix.dtypes import DType
from jointmatrix.isa import nvidia
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import Layout

if TYPE_CHECKING:
    from jointmatrix.backends.nvidia.lowering import NvidiaLowering


def metadata_layout(row: Instruction) -> Layout:
    """Within one warp's band."""
    return Layout(row._operands["e"].layout.lane_bits[:5])


class NvidiaLayouts(Layouts):
    def default_layout(self, use: str, dtype: DType) -> Layout:
        return nvidia.default_layout(use, dtype)

    def _look_back(self, op: ir.Op) -> None:
        if op.name == "wgmma" and op.attrs["row"].sparse:
            self.wanted[op.operands[-1]] = metadata_layout(op.attrs["row"])
        if op.name == "wgmma" and isinstance(op.operands[0].type, ir.Matrix):
            self.wanted[op.operands[0]] = self.default_layout("a", op.operands[0].type.dtype)
        super()._look_back(op)


class NvidiaMatrices(Matrices):
    gpu: NvidiaLowering

    def op_apply(self, op: ir.Op, *matrices: Fragment) -> list[Fragment]:
        def paired(matrix: Fragment) -> Fragment:
            elements, half2 = [matrix.get(*at) for at in self.register_order(matrix)], self.gpu.scalars.half2
            if len(elements) % 2 or elements[0].text not in half2.rounded:
                return matrix
            return self.unflatten(matrix, half2.words(elements, self.gpu.join))

        return [x if x.rolled else paired(x) for x in super().op_apply(op, *matrices)]

    def unpacked(self, byte: Val, place: Index, dtype: DType) -> Val:
        result = super().unpacked(byte, place, dtype)
        self.gpu.scalars.integers.unpacked[result.text] = Field(
            byte, place if isinstance(place, int) else None, dtype
        )
        return result
