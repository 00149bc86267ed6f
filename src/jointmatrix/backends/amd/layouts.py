"""AMD's layouts. Products of one type may differ in theirs, so loops and branches follow the product."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jointmatrix import ir
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.layouts import Layouts
from jointmatrix.dtypes import DType
from jointmatrix.isa import amd
from jointmatrix.isa.layouts import COL, ROW, Layout

if TYPE_CHECKING:
    from jointmatrix.backends.simt.lowering import GpuLowering


class AmdLayouts(Layouts):
    def __init__(self, gpu: GpuLowering) -> None:
        super().__init__(gpu)
        self._kept_layouts: dict[ir.Value, Layout] = {}  # by the results of loops and branches
        self._follow_operands(self.program.body)
        # Sums that become an operand change layout once they are narrow, not on their way out of a branch.
        branched = (x for op in self.program.body.walk() if op.name == "if" for x in op.results)
        self._kept -= {x for x in self._kept & {*branched} if x.type.use == "accumulator"} - {*self.coalesced}
        for op in reversed([*self.program.body.walk()]):
            self._follow_sums(op)

    def default_layout(self, use: str, dtype: DType) -> Layout:
        return amd.default_layout(use, dtype, self.program.target.generation)

    def product_layouts(self, op: ir.Op) -> list[Layout]:
        if row := op.attrs["row"]:
            return [amd.as_issued(row)._operands[name].layout for name in "abde"[: len(op.operands)]]
        sums = amd.scalar_layout(self.program.target.generation)
        return [sums.without(COL), sums.without(ROW), sums, sums.without(COL)]

    def _follow_operands(self, region: ir.Region) -> None:
        """A branch gives an operand the layout of its product, which may not be its type's usual one."""
        for op in reversed(region.ops):
            self._look_back(op)
            for inner in op.regions:
                for result, value in zip(op.results, inner.yields):
                    if op.name == "if" and result in self.wanted and result.type.use != "accumulator":
                        self._kept_layouts[result] = self.wanted[value] = self.wanted[result]
                self._follow_operands(inner)

    def _follow_sums(self, op: ir.Op) -> None:
        """Some products have a layout of their own, which their sums keep round a loop."""
        if op.name == "mad":
            self._kept_layouts[op.results[0]] = self.product_layouts(op)[2]
        for region in op.regions:
            for result, value in zip(reversed(op.results), reversed(region.yields)):
                if value in self._kept_layouts:
                    self._kept_layouts[result] = self._kept_layouts[value]
        if op.name in ("for", "while"):
            for result, start in zip(reversed(op.results), reversed(op.operands)):
                if result in self._kept_layouts:
                    self.wanted[start] = self._kept_layouts[result]

    def variable_fragment(self, value: ir.Value) -> Fragment:
        if value in self._kept_layouts:
            return self.fragment(value, self._kept_layouts[value])
        return super().variable_fragment(value)
