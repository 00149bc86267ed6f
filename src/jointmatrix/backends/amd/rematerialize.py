"""The lowering for a kernel that would spill registers. It computes again what LLVM would keep."""

from __future__ import annotations

from typing import Any

from jointmatrix import ir
from jointmatrix.backends.amd.layouts import AmdLayouts
from jointmatrix.backends.amd.lowering import AmdLowering
from jointmatrix.isa import amd
from jointmatrix.isa.targets import RDNA3, RDNA4

_ASK_FOR_THE_LANE = ("load", "store", "apply", "copy", "gather", "reduce")
_OWN_LANE, _ALL = 0xE4, 15  # DPP's control for the permutation (0, 1, 2, 3), and its masks of rows and banks


class _Layouts(AmdLayouts):
    def _look_back(self, op: ir.Op) -> None:
        """RDNA3 wants each element of an operand in two lanes. One that is cut into slices is held once."""
        super()._look_back(op)
        if op.name == "columns" and self.program.target.generation == RDNA3:
            kind = op.operands[0].type
            if kind.use != "accumulator" and op.results[0] in self.wanted:
                self.wanted[op.operands[0]] = amd.default_layout("a", kind.dtype, RDNA4)


class RematerializingLowering(AmdLowering):
    layouts_class = _Layouts

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self._may_warn = False  # the first lowering has

    def lower(self, op: ir.Op, *operands: Any) -> Any:
        """LLVM moves each element's address and coordinates out of a loop, and gives each a register. It
        cannot move what comes from a cross-lane operation, even one that takes the lane's own value."""
        if self.by_lane or op.name not in _ASK_FOR_THE_LANE:
            return super().lower(op, *operands)
        code, before = self.code, (self.thread, self.lane)
        controls = *(code.const("i32", x) for x in (_OWN_LANE, _ALL, _ALL)), code.const("i1", True)
        thread = code.intrinsic("amdgcn.mov.dpp", self.thread, *controls)
        self.thread = thread & (1 << (self.threads - 1).bit_length()) - 1
        self.lane = thread & self.program.target.lanes - 1
        results = super().lower(op, *operands)
        self.thread, self.lane = before
        return results
