"""An array, a `Packed`, a `Sparse` or a `Quantized`, as the product sees it."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType
from jointmatrix.frontend.compound import Packing
from jointmatrix.language.packed import PackedArray
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Block, Quantized
from jointmatrix.operands.sparse import Sparse


class Scaling(NamedTuple):
    scales: View
    zeros: View | None
    block: Block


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
            axis = -len(x.shape) if x._transposed else -1
            return Operand(values, x.dtype, x.shape, axis, metadata)
        return Operand.plain(as_view(x, name))

    @staticmethod
    def plain(view: View) -> Operand:
        return Operand(view, view.geometry.dtype, view.geometry.shape)

    def k_axis(self, is_b: bool) -> int:
        return -2 if is_b and len(self.shape) > 1 else -1

    def in_kernel(self) -> Any:
        """A result as an argument whose shape and indices count elements."""
        if self.axis is None:
            return self.view
        packing = Packing(self.dtype, len(self.shape) + self.axis)
        return PackedArray.result(self.view, self.shape[self.axis], packing)
