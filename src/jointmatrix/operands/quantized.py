"""`jm.Quantized`: a matrix of 4-bit or 8-bit values, with a scale and perhaps a zero for each block."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, as_dtype, boolean, float32, float64, tf32
from jointmatrix.language import cdiv, convert
from jointmatrix.operands import pickles
from jointmatrix.operands.elements import Index, computed, transposed
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.sparse import Sparse
from jointmatrix.runtime.array import to_device

Block = tuple[int | None, int | None]
SPARSE_UNIT = 16  # a sparse matrix's blocks are multiples of this along its groups


class Quantized:
    """The matrix `(data - zeros) * scales`, with one scale and zero for each block.

    docs/reference/formats.md has its layout.
    `None` in `block` is the whole axis, and a last block may be short. The constructor copies no array.
    """

    __module__ = "jointmatrix"  # as pickles name it
    __slots__ = ("_block", "_data", "_scales", "_zeros")

    def __init__(
        self, data: Any, scales: Any, zeros: Any = None, block: Sequence[int | None] = (1, 128)
    ) -> None:
        self._data, self._scales, self._block = data, scales, as_block(block)
        self._zeros = zeros.unpack() if isinstance(zeros, Packed) else zeros
        self._views()

    @property
    def data(self) -> Any:
        """An 8-bit array, a 4-bit `Packed` or an 8-bit `Sparse`. A write to it shows in the next call."""
        return self._data

    @property
    def scales(self) -> Any:
        return self._scales

    @property
    def zeros(self) -> Any:
        return self._zeros

    @property
    def block(self) -> Block:
        return self._block

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._data.shape)

    @property
    def T(self) -> Quantized:
        """A view with the axes exchanged, and so those of the block."""
        result = object.__new__(Quantized)  # unchecked, so that PyTorch can trace it
        result._data, result._scales = transposed(self._data), transposed(self._scales)
        result._zeros = None if self._zeros is None else transposed(self._zeros)
        result._block = self._block[1], self._block[0]
        return result

    def dequantize(self, dtype: Any = float32) -> Any:
        """A plain array of a float type. It is computed in float32, or in float64 beside that type."""
        if not (result := as_dtype(dtype)).is_float:
            raise TypeError(f"dequantize gives floats, not {result}; the stored values are in .data")
        (like, scale_view, _), data, scales, zeros = self._views(), self._data, self._scales, self._zeros
        wide = float64 if float64 in (result, scale_view.geometry.dtype) else float32
        height, width = block_sides(self._block, self.shape)

        def element(index: Index) -> Any:
            block, value = (index[0] // height, index[1] // width), convert(data[index], wide)
            return (value if zeros is None else value - convert(zeros[block], wide)) * convert(
                scales[block], wide
            )

        return computed(like, self.shape, float32 if result is tf32 else result, element)

    def __repr__(self) -> str:
        return f"jm.Quantized(shape={self.shape}, dtype={self._stored_form()[1]}, block={self._block})"

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a jm.Quantized is no NumPy array; use its .dequantize()")

    def __getstate__(self) -> dict[str, Any]:
        return pickles.state(
            {"data": self._data, "scales": self._scales, "zeros": self._zeros}, block=self._block
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        Quantized.__init__(self, **pickles.arguments(state, "Quantized"))

    def _stored(self) -> tuple[Any, Hashable]:
        """The array within the data, and a key for all else but the other arrays."""
        array, form = self._data._stored() if isinstance(self._data, Packed | Sparse) else (self._data, None)
        return array, (form, self._block, self._zeros is None)

    def _stored_form(self) -> tuple[View, DType]:
        """The view of the array within the data, and the type of its elements."""
        if isinstance(self._data, Packed | Sparse):
            return self._data._view(), self._data.dtype
        view = as_view(self._data, "data")
        return view, view.geometry.dtype

    def _views(self) -> tuple[View, View, View | None]:
        """Of the data, the scales and the zeros. They are checked each time, since some libraries' arrays can
        change their shape."""
        (data, dtype), shape, is_sparse = self._stored_form(), self.shape, isinstance(self._data, Sparse)
        if dtype is boolean or dtype.bits not in ((8,) if is_sparse else (4, 8)):
            raise TypeError(
                "a Quantized's data must be an 8-bit array, a 4-bit Packed or an 8-bit Sparse, not "
                f"{'a Sparse of ' * is_sparse}{dtype}; jm.quantize makes it from floats"
            )
        if len(shape) != 2:
            raise ValueError(f"a Quantized is a matrix, but its data has shape {shape}")
        scales = as_view(self._scales, "scales")
        zeros = None if self._zeros is None else as_view(self._zeros, "zeros")
        if not scales.geometry.dtype.is_float:
            raise TypeError(f"scales must be floats, not {scales.geometry.dtype}")
        wanted = block_counts(self._block, shape)
        for name, view in ("scales", scales), ("zeros", zeros):
            if view and view.geometry.shape != wanted:
                raise ValueError(
                    f"data of shape {shape} in blocks of {self._block} needs {name} of shape {wanted}, "
                    f"not {view.geometry.shape}"
                )
            if view and view.device != data.device:
                raise ValueError(
                    f"data is on {data.device}, but {name} is on {view.device}; move one of them"
                )
        if is_sparse:
            self._check_sparse(0 if self._data._transposed else 1)
        return data, scales, zeros

    def _check_sparse(self, axis: int) -> None:
        if self._zeros is not None:
            raise ValueError(
                "a Quantized of Sparse data takes no zeros, since its skipped places must stay 0"
            )
        if (side := self._block[axis]) and side % SPARSE_UNIT and side < self.shape[axis]:
            raise ValueError(
                f"along the groups of Sparse data, a block must be None or a multiple of {SPARSE_UNIT}, but "
                f"data of shape {self.shape} has blocks of {self._block}"
            )

    def _moved(self, device: str) -> Quantized:
        data, scales = to_device(self._data, device), to_device(self._scales, device)
        return Quantized(
            data, scales, None if self._zeros is None else to_device(self._zeros, device), self._block
        )


def as_block(block: Any) -> Block:
    try:
        rows, cols = (None if side is None else operator.index(side) for side in block)
    except (TypeError, ValueError):
        raise TypeError(
            f"block is two sides, each an integer or None for the whole axis, not {block!r}"
        ) from None
    if any(side is not None and side < 1 for side in (rows, cols)):
        raise ValueError(f"a block's sides must be positive, or None for the whole axis, not {block!r}")
    return rows, cols


def block_counts(block: Block, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if side is None else cdiv(size, side) for side, size in zip(block, shape))


def block_sides(block: Block, shape: tuple[int, ...]) -> tuple[int, ...]:
    """As numbers, from 1 up to the matrix's own."""
    return tuple(max(1, min(side or size, size)) for side, size in zip(block, shape))
