"""An array, a `Packed`, a `Sparse` or a `Quantized`, as the product sees it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType
from jointmatrix.frontend.compound import Packing
from jointmatrix.language.packed import PackedArray
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Block, Quantized
from jointmatrix.operands.sparse import Sparse, has_blocks


class Scaling(NamedTuple):
    scales: View
    zeros: View | None
    block: Block

    @property
    def views(self) -> list[View]:
        return [self.scales, self.zeros] if self.zeros else [self.scales]


class Operand(NamedTuple):
    view: View  # of what is stored: elements, or their bytes
    dtype: DType
    shape: tuple[int, ...]
    axis: int | None = None  # that is packed or compressed, from the end
    metadata: View | None = None
    clean: bool = False  # its spare bits are known to be zero
    scaling: Scaling | None = None

    @staticmethod
    def of(x: Any, name: str) -> Operand:
        if isinstance(x, Quantized):
            return Operand.of(x.data, name)._replace(scaling=Scaling(*x._views()[1:], x.block))
        if isinstance(x, Packed):
            return Operand(x._view(), x.dtype, x.shape, x.axis - len(x.shape))
        if isinstance(x, Sparse):
            values, metadata = x._views()
            return Operand(values, x.dtype, x.shape, -len(x.shape) if x._transposed else -1, metadata)
        return Operand.plain(as_view(x, name))

    @staticmethod
    def plain(view: View) -> Operand:
        return Operand(view, view.geometry.dtype, view.geometry.shape)

    @property
    def key(self) -> Hashable:
        """All that a plan depends on. The metadata's geometry follows from the shape."""
        copies = self.metadata and has_blocks(self.metadata)
        key = self.view.geometry, self.view.address & 15, self[1:4], copies, self.clean
        if self.scaling:
            return key, self.scaling.block, *((x.geometry, x.address & 15) for x in self.scaling.views)
        return key

    def k_axis(self, is_b: bool) -> int:
        return -2 if is_b and len(self.shape) > 1 else -1

    def in_kernel(self) -> Any:
        """A dense operand as an argument whose shape and indices count elements."""
        if self.axis is None:
            return self.view
        packing = Packing(self.dtype, len(self.shape) + self.axis)
        return PackedArray(self.view, self.shape[self.axis], packing)  # type: ignore[arg-type]
