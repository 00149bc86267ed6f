"""Chooses each matrix's layout: which lane holds which element."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from jointmatrix import ir
from jointmatrix.backends.simt.coalescing import coalesced_layouts
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.part import Part
from jointmatrix.dtypes import DType
from jointmatrix.ir.analysis import carried
from jointmatrix.isa.layouts import COL, ROW, Layout

if TYPE_CHECKING:
    from jointmatrix.backends.simt.lowering import GpuLowering

_KEEP_LAYOUT = ("apply", "relabel", "flip", "columns", "unpack")


class Layouts(Part):
    """A matrix keeps the layout that it was made in, until an operation needs another."""

    def __init__(self, gpu: GpuLowering) -> None:
        super().__init__(gpu)
        self.wanted: dict[ir.Value, Layout] = {}
        self.coalesced = coalesced_layouts(self.program)
        self._kept = {*self.coalesced}  # the results of branches and loops that have no default layout
        self._follow_back(self.program.body)
        self.wanted |= self.coalesced

    @abstractmethod
    def default_layout(self, use: str, dtype: DType) -> Layout: ...

    def product_layouts(self, op: ir.Op) -> list[Layout]:
        if op.attrs["row"]:
            return [op.attrs["row"]._operands[name].layout for name in "abde"[: len(op.operands)]]
        # For scalar FMAs, a lane holds the whole rows of A and columns of B that its sums need.
        sums = self.default_layout("accumulator", op.results[0].type.dtype)
        return [sums.without(COL), sums.without(ROW), sums, sums.without(COL)]

    def _follow_back(self, region: ir.Region) -> None:
        for op in reversed(region.ops):
            self._look_back(op)
            for inner in op.regions:
                self._follow_back(inner)
            if op.name == "for":
                self._keep_loads(op)

    def _keep_loads(self, loop: ir.Op) -> None:
        """What a turn loads for the next goes round in the layout that the next one wants."""
        body = loop.regions[0]
        loaded = {op.results[0] for op in body.ops if op.name == "load"}
        for param, *others, last in zip(body.params[1:], loop.operands[3:], loop.results, body.yields):
            if last in loaded and param in self.wanted:
                self.wanted.update(dict.fromkeys((*others, last), self.wanted[param]))
                self._kept.update(others)

    def _look_back(self, op: ir.Op) -> None:
        """Lets a load make its matrix in the layout of the product that it ends in."""
        if op.name == "mad":
            self.wanted.update(zip(op.operands, self.product_layouts(op)))
        elif op.name == "if":
            self.wanted.update((x, self.wanted[y]) for x, y in carried(op) if y in self.wanted)
            self._kept.update(x for x in op.results if x in self.wanted)
        elif op.name in _KEEP_LAYOUT and (layouts := [*filter(None, map(self.wanted.get, op.results))]):
            layout = layouts[0].T if op.name == "flip" else layouts[0]
            if op.name == "unpack":
                layout = layout.scaled(op.attrs["axis"], 1 - op.results[0].type.dtype.per_byte.bit_length())
            self.wanted.update(dict.fromkeys(op.operands, layout))

    def fragment(self, value: ir.Value, layout: Layout | None = None, rolled: bool = False) -> Fragment:
        """An empty fragment for `value`."""
        kind = value.type
        layout = layout or self.wanted.get(value) or self.default_layout(kind.use, kind.dtype)
        return Fragment(self.code, kind.dtype, kind.shape, layout, rolled)

    def variable_fragment(self, value: ir.Value) -> Fragment:
        """An empty fragment for the result of a branch or a loop."""
        layout = None if value in self._kept else self.default_layout(value.type.use, value.type.dtype)
        return self.fragment(value, layout)
