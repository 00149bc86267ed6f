"""`jm.Packed` and `jm.pack`: arrays of bits and 4-bit integers."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, as_dtype, limits, uint8
from jointmatrix.frontend.compound import Packing
from jointmatrix.frontend.scalars import container
from jointmatrix.language import cdiv
from jointmatrix.language.packed import PackedArray, with_item
from jointmatrix.operands import pickles
from jointmatrix.operands.elements import Index, computed, first_where, transposed
from jointmatrix.runtime.array import to_device


class Packed:
    """An array of `bit`, `int4` or `uint4`, whose neighbours along `axis` share a byte, lowest bits first.

    Each run along that axis starts on a byte, and the spare bits at its end are ignored. The constructor
    wraps a uint8 array with no copy.
    """

    __module__ = "jointmatrix"  # as pickles name it
    __slots__ = ("_data", "_packing", "_shape")

    def __init__(self, data: Any, dtype: Any, shape: Sequence[int], axis: int = -1) -> None:
        self._data, self._shape = data, as_shape(shape)
        self._packing = Packing(_packed_type(dtype), _as_axis(axis, self._shape))
        self._view()

    @property
    def data(self) -> Any:
        """The bytes. A write to them shows in the next call."""
        return self._data

    @property
    def dtype(self) -> DType:
        return self._packing.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def axis(self) -> int:
        """The axis that is packed, counted from 0."""
        return self._packing.axis

    @property
    def T(self) -> Packed:
        """A view with the axes reversed."""
        result = object.__new__(Packed)  # unchecked, so that PyTorch can trace it
        result._data, result._shape = transposed(self._data), self._shape[::-1]
        result._packing = Packing(self.dtype, len(self._shape) - 1 - self.axis)
        return result

    def unpack(self) -> Any:
        """The values as int8 (for `int4`) or uint8."""
        return computed(self._view(), self._shape, container(self.dtype), lambda index: self[index])  # type: ignore[index]

    def __repr__(self) -> str:
        return f"jm.Packed(shape={self._shape}, dtype={self.dtype}, axis={self.axis})"

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a jm.Packed is no NumPy array; use its .unpack() or its .data")

    def __getstate__(self) -> dict[str, Any]:
        return pickles.state({"data": self._data}, dtype=self.dtype.name, shape=self._shape, axis=self.axis)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Packed.__init__(self, **pickles.arguments(state, "Packed"))

    def _view(self) -> View:
        """It is checked each time, since some libraries' arrays can change their shape."""
        view = self._data if type(self._data) is View else as_view(self._data, "data")
        dtype, shape, _ = view.geometry
        if dtype is not uint8:
            raise TypeError(f"a Packed's data must be uint8, not {dtype}; jm.pack makes it from values")
        if shape != (wanted := _data_shape(self._shape, self._packing)):
            raise ValueError(f"{self!r} needs data of shape {wanted}, not {shape}; a shape counts elements")
        return view

    def _stored(self) -> tuple[Any, Hashable]:
        """The array within, and a key for all else."""
        return self._data, (self._shape, self.dtype, self.axis)

    def _in_kernel(self) -> PackedArray:
        return PackedArray.argument(self._view(), self._shape[self.axis], self._packing)

    def _moved(self, device: str) -> Packed:
        return Packed(to_device(self._data, device), self.dtype, self._shape, self.axis)


def as_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"a shape is a tuple of integers, not {shape!r}") from None
    if not sizes or min(sizes) < 0:
        raise ValueError(f"the shape needs at least one axis, and no negative size, but is {sizes}")
    return sizes


def _packed_type(dtype: Any) -> DType:
    if (element := as_dtype(dtype)).per_byte == 1:
        raise TypeError(f"only jm.bit, jm.int4 and jm.uint4 are packed, not {element}; pass a plain array")
    return element


def _as_axis(axis: int, shape: tuple[int, ...]) -> int:
    if not -len(shape) <= operator.index(axis) < len(shape):
        raise ValueError(f"axis {axis} is out of range for shape {shape}")
    return int(axis % len(shape))


def _data_shape(shape: tuple[int, ...], packing: Packing) -> tuple[int, ...]:
    return with_item(shape, packing.axis, cdiv(shape[packing.axis], packing.dtype.per_byte))


def check_range(x: Any, dtype: DType, name: str) -> None:
    """Refuses an array with a value that the integer type `dtype` does not hold."""
    view: Any = as_view(x, name)
    low, high = limits(dtype)

    def is_foreign(index: Index) -> Any:
        value = view[index]
        return not (value == int(value) and low <= int(value) <= high)

    if (index := first_where(view, view.geometry.shape, is_foreign)) is not None:
        remedy = "compare" if dtype.bits == 1 else "round and clip"
        raise ValueError(
            f"{dtype} holds the whole numbers from {low} to {high}, but {name}{list(index)} is "
            f"{to_device(x, 'cpu')[index]}; {remedy} the values first"
        )


def pack(x: Any, dtype: Any, axis: int = -1) -> Packed:
    """The values of `x` as `bit`, `int4` or `uint4`, on the same device. One out of range is an error."""
    view: Any = as_view(x, "x")
    element, shape = _packed_type(dtype), as_shape(view.geometry.shape)
    axis = _as_axis(axis, shape)
    check_range(x, element, "x")

    def byte(index: Index) -> Any:
        result = 0
        for place in range(element.per_byte):
            at = index[axis] * element.per_byte + place
            if at < view.shape[axis]:
                value = int(view[with_item(index, axis, at)]) & (1 << element.bits) - 1
                result |= value << place * element.bits
        return result

    data = computed(view, _data_shape(shape, Packing(element, axis)), uint8, byte)
    return Packed(data, element, shape, axis)
