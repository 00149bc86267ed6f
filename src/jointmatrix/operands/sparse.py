"""`jm.Sparse`: half of each group's values, and the metadata that says which half."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import (
    DType,
    as_dtype,
    bit,
    boolean,
    sparse_group,
    tf32,
    uint4,
    uint8,
)
from jointmatrix.frontend.compound import Packing
from jointmatrix.frontend.scalars import container
from jointmatrix.ir import FIRST_SLOTS
from jointmatrix.language import cdiv
from jointmatrix.language.packed import PackedArray
from jointmatrix.language.sparse import SparseArray
from jointmatrix.operands import pickles
from jointmatrix.operands.elements import Index, computed, first_where, for_each, transposed
from jointmatrix.operands.packed import Packed, as_shape
from jointmatrix.runtime.array import scratch, to_device

_NIBBLES = {2: (0x4, 0xE), 4: (0x4, 0x8, 0x9, 0xC, 0xD, 0xE)}  # the valid ones, by the slots of a group
_ROW_ALIGNMENT = 16  # of the kept metadata, so that TMA can read it


class Sparse:
    """An array in which half of each group along the last axis is zero. See docs/reference/formats.md.

    The constructor validates the metadata, and keeps a copy of it. It does not copy the values.
    """

    __module__ = "jointmatrix"  # as pickles name it
    __slots__ = ("_dtype", "_metadata", "_shape", "_transposed", "_values")

    def __init__(self, values: Any, metadata: Any, shape: Sequence[int], dtype: Any) -> None:
        self._dtype, self._shape, self._transposed = sparse_type(dtype), as_shape(shape), False
        if self._dtype.bits == 4 and not isinstance(values, Packed):
            values = Packed(values, self._dtype, stored_shape(self._shape, self._dtype))
        self._values = values
        self._metadata = _kept(metadata, self._shape, self._dtype, self._view())

    @property
    def values(self) -> Any:
        """The stored values: an array, or a `Packed` for 4-bit types. A write shows in the next call."""
        return transposed(self._values) if self._transposed else self._values

    @property
    def metadata(self) -> Any:
        """A copy of the metadata. Changing it has no effect."""
        kept: Any = self._metadata
        result = computed(self._view(), kept.geometry.shape, uint8, lambda index: kept[index] ^ FIRST_SLOTS)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        return transposed(result) if self._transposed else result

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape[::-1] if self._transposed else self._shape

    @property
    def T(self) -> Sparse:
        """A view with the axes reversed, so that its groups lie along the first axis."""
        result = object.__new__(Sparse)
        result._dtype, result._shape, result._transposed = self._dtype, self._shape, not self._transposed
        result._values, result._metadata = self._values, self._metadata
        return result

    def to_dense(self) -> Any:
        """A plain array. 4-bit values come as int8 or uint8, and tf32 as float32."""
        return computed(self._view(), self.shape, container(self._dtype), lambda index: self[index])  # type: ignore[index]

    def __repr__(self) -> str:
        return f"jm.Sparse(shape={self.shape}, dtype={self._dtype})"

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a jm.Sparse is no NumPy array; use its .to_dense()")

    def __getstate__(self) -> dict[str, Any]:
        arrays = {"values": self._values, "metadata": (self.T if self._transposed else self).metadata}
        return pickles.state(arrays, shape=self._shape, dtype=self._dtype.name) | {
            "transposed": self._transposed
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Sparse.__init__(self, **pickles.arguments(state, "Sparse"))
        self._transposed = bool(state["transposed"])

    def _view(self) -> View:
        """Of the values, or of their bytes, with the groups along the last axis."""
        values, dtype, wanted = self._values, self._dtype, stored_shape(self._shape, self._dtype)
        if isinstance(values, Packed):
            view, found, shape = values._view(), values.dtype, values.shape
            if values.axis != len(shape) - 1:
                raise ValueError(f"values must be packed along their last axis, not along axis {values.axis}")
        else:
            view = as_view(values, "values")
            found, shape, _ = view.geometry
        if found is not (dtype if dtype.bits == 4 else container(dtype)):
            raise TypeError(f"the values of a Sparse of {dtype} must have that type, not {found}")
        if shape != wanted:
            raise ValueError(
                f"a Sparse of {dtype} and shape {self._shape} has values of shape {wanted}, not {shape}"
            )
        return view

    def _stored(self) -> tuple[Any, Hashable]:
        """The array of the values, and a key for all else but the metadata's address."""
        values, packing = self._values._stored() if self._dtype.bits == 4 else (self._values, None)
        return values, (self._shape, self._dtype, self._transposed, packing, self._metadata.device)

    def _views(self) -> list[Any]:
        """Of the values and the metadata, with the axes in the order of `shape`.

        A last group of one element always ends in padding. That is left out, since it may hold a NaN.
        """
        values = self._view()
        if self._dtype.is_float and self._dtype is not tf32 and self._shape[-1] % 4 == 1:
            *outer, length = values.geometry.shape
            values = values._replace(geometry=values.geometry._replace(shape=(*outer, length - 1)))
        axes = tuple(reversed(range(len(self._shape)))) if self._transposed else None
        return [x._replace(geometry=x.geometry.transposed(axes)) for x in (values, self._metadata)]

    def _in_kernel(self) -> SparseArray:
        values, metadata = self._views()
        axis = 0 if self._transposed else len(self._shape) - 1
        if self._dtype.bits == 4:
            values = PackedArray.argument(values, self._values.shape[-1], Packing(self._dtype, axis))
        nibbles = PackedArray.argument(metadata, 2 * self._metadata.geometry.shape[-1], Packing(uint4, axis))
        return SparseArray(values, nibbles, self._shape[-1], Packing(self._dtype, axis))

    def _moved(self, device: str) -> Sparse:
        if self._transposed:
            return self.T._moved(device).T
        return Sparse(
            to_device(self._values, device), to_device(self.metadata, device), self._shape, self._dtype
        )


def sparse_type(dtype: Any) -> DType:
    if (element := as_dtype(dtype)) in (bit, boolean):
        raise TypeError(f"a sparse array holds floats, or integers of 4 bits or more, not {element}")
    return element


def stored_shape(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    group = sparse_group(dtype)
    return (*shape[:-1], cdiv(shape[-1], group) * group // 2)


def metadata_shape(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return (*shape[:-1], cdiv(shape[-1], 2 * sparse_group(dtype)))


def _kept(metadata: Any, shape: tuple[int, ...], dtype: DType, like: View) -> View:
    """A validated copy in the IR's form, in which a spare nibble is valid too."""
    given: Any = as_view(metadata, "metadata")
    wanted, group = metadata_shape(shape, dtype), sparse_group(dtype)
    if given.geometry.dtype is not uint8:
        raise TypeError(f"metadata must be uint8, not {given.geometry.dtype}")
    if given.geometry.shape != wanted:
        raise ValueError(
            f"a Sparse of {dtype} and shape {shape} has metadata of shape {wanted}, "
            f"not {given.geometry.shape}"
        )
    memory = scratch((*wanted[:-1], wanted[-1] + -wanted[-1] % _ROW_ALIGNMENT), uint8, like)
    kept: Any = without_padding(memory, shape, dtype)
    groups, valid = cdiv(shape[-1], group), _NIBBLES[group // dtype.per_byte]
    is_odd = groups % 2

    def keep(index: Index) -> None:
        byte = given[index] ^ FIRST_SLOTS
        kept[index] = byte & 15 if is_odd and index[-1] == kept.shape[-1] - 1 else byte

    def nibble(index: Index) -> Any:
        return (kept[(*index[:-1], index[-1] // 2)] ^ FIRST_SLOTS) >> index[-1] % 2 * 4 & 15

    for_each(like, wanted, keep)
    if index := first_where(like, (*shape[:-1], groups), lambda index: nibble(index) not in valid):
        *row, number = index
        found = to_device(metadata, "cpu")[(*row, number // 2)] >> number % 2 * 4 & 15
        raise ValueError(
            f"metadata{[*row, number // 2]} has the {('low', 'high')[number % 2]} nibble {found:#x} for "
            f"{place(index, group, shape)}, but it must be one of {', '.join(map(hex, valid))}"
        )
    return kept  # type: ignore[no-any-return]


def without_padding(memory: View, shape: tuple[int, ...], dtype: DType) -> View:
    """A `Sparse`'s `_metadata`, given the whole of the array that owns it."""
    return memory._replace(geometry=memory.geometry._replace(shape=metadata_shape(shape, dtype)))


def place(index: Index, group: int, shape: tuple[int, ...]) -> str:
    """Names the group at `index`."""
    *row, number = index
    columns = f"columns {number * group} to {min(number * group + group, shape[-1]) - 1}"
    return f"row {row[0] if len(row) == 1 else tuple(row)}, {columns}" if row else columns
