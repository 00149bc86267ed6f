"""An array as the back ends see it: an address and a geometry."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from jointmatrix.dtypes import DType

if TYPE_CHECKING:
    from jointmatrix.arrays.libraries import Library

HOST = "cpu"  # a device is "cpu", "cuda:N" or "hip:N"


class Geometry(NamedTuple):
    """All that is known of an array but its address. Strides count bytes, and may be zero or negative."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(dtype: DType, shape: tuple[int, ...]) -> Geometry:
        strides = tuple(dtype.itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Geometry(dtype, shape, strides)

    def transposed(self, axes: tuple[int, ...] | None) -> Geometry:
        """With these axes, in this order; with None, as it is."""
        if axes is None:
            return self
        return Geometry(self.dtype, tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes))

    def span(self) -> tuple[int, int]:
        """The bytes that the elements lie in, from the array's address; (0, 0) if there are none."""
        return _span(*self)


@lru_cache(maxsize=1024)  # each call with `out` asks for several
def _span(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return sum(min(0, r) for r in reaches), sum(max(0, r) for r in reaches) + dtype.itemsize


class View(NamedTuple):
    address: int
    geometry: Geometry
    device: str
    writable: bool
    library: Library
    owner: Any  # keeps the memory alive

    def overlaps(self, other: View) -> bool:
        (low, high), (other_low, other_high) = self.geometry.span(), other.geometry.span()
        gap = other.address - self.address
        return max(low, gap + other_low) < min(high, gap + other_high)
