"""`Sparse`, `Packed` and `Quantized` as tensors and plain values, and back with no check and no launch."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import BY_NAME
from jointmatrix.frontend.compound import Packing
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Block, Quantized
from jointmatrix.operands.sparse import Sparse, without_padding


class TracedSparse(Sparse):
    """While a call is traced, its tensors have no address to take."""

    __slots__ = ("_kept",)
    _kept: Tensor

    @property
    def _metadata(self) -> View:  # type: ignore[override]
        return _metadata_view(self, self._kept)

    @property
    def T(self) -> Sparse:
        return sparse_of(self._values, self._kept, self._shape, self._dtype.name, not self._transposed, True)


def _metadata_view(x: Sparse, kept: Tensor) -> View:
    return without_padding(as_view(kept, "metadata"), x._shape, x._dtype)


def sparse_parts(x: Sparse) -> tuple[Any, Any, tuple[int, ...], str, bool]:
    """The second is the validated metadata as the kernels read it, which may change with any release."""
    kept = x._kept if isinstance(x, TracedSparse) else x._metadata.owner
    return x._values, kept, x._shape, x._dtype.name, x._transposed


def sparse_of(
    values: Any, kept: Tensor, shape: tuple[int, ...], dtype: str, transposed: bool, traced: bool = False
) -> Sparse:
    x = object.__new__(TracedSparse if traced else Sparse)
    x._values, x._shape, x._dtype, x._transposed = values, shape, BY_NAME[dtype], transposed
    if isinstance(x, TracedSparse):
        x._kept = kept
    else:
        x._metadata = _metadata_view(x, kept)
    return x


def quantized_parts(x: Quantized) -> tuple[Any, Any, Any, Block]:
    return x.data, x.scales, x.zeros, x.block


def quantized_of(data: Any, scales: Any, zeros: Any, block: Block) -> Quantized:
    x = object.__new__(Quantized)
    x._data, x._scales, x._zeros, x._block = data, scales, zeros, block
    return x


def packed_parts(x: Packed) -> tuple[Any, str, tuple[int, ...], int]:
    return x.data, x.dtype.name, x.shape, x.axis


def packed_of(data: Any, dtype: str, shape: tuple[int, ...], axis: int) -> Packed:
    x = object.__new__(Packed)
    x._data, x._shape, x._packing = data, shape, Packing(BY_NAME[dtype], axis)
    return x
