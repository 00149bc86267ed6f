"""The arrays that a kernel sees, and its views of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.view import Geometry
from jointmatrix.dtypes import boolean, unsigned

# Picks elements of a storage: for each axis an integer, a slice, or an array with one index for each lane.
Key = tuple[Any, ...]


@dataclass(eq=False)
class Storage:
    """A whole array: an argument, or one work-group's shared array."""

    name: str
    address: int
    geometry: Geometry
    data: NDArray[Any]
    shared: bool = False
    padded: bool = False  # places that nobody wrote may be read

    @staticmethod
    def at(name: str, address: int, geometry: Geometry) -> Storage:
        dtype, shape, strides = geometry
        if 0 in shape:
            return Storage(name, address, geometry, np.empty(shape, dtype.numpy))
        if not shape:  # lanes can only index an array that has an axis
            return Storage.at(name, address, Geometry.dense(dtype, (1,)))
        words = unsigned(dtype.bits).numpy.str
        interface = {
            "version": 3,
            "data": (address, False),
            "typestr": words,
            "shape": shape,
            "strides": strides,
        }
        data = np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype.numpy)
        return Storage(name, address, geometry, data)

    def read(self, key: Key) -> Any:
        """The result may refer to the storage."""
        if self.geometry.dtype is boolean:
            return self.data.view(np.uint8)[key] != 0
        return self.data[key]

    def offset(self, indices: Sequence[Any]) -> Any:
        return sum(index * stride for index, stride in zip(indices, self.geometry.strides))

    def element(self, key: Key, position: Sequence[int] = ()) -> str:
        """Names `data[key][position]`."""
        shape = self.geometry.shape
        grids = (np.broadcast_to(grid, shape) for grid in np.indices(shape, sparse=True))
        return f"{self.name}[{', '.join(str(grid[key][tuple(position)]) for grid in grids)}]"


class Tile(NamedTuple):
    """The part of a 2-D tile that lies inside its array."""

    key: Key
    part: tuple[slice, ...]  # of the tile
    transposed: bool  # the key gives the part's transpose


class View(NamedTuple):
    storage: Storage
    axes: tuple[int, ...]  # which of the storage's axes it has
    origin: tuple[Any, ...]  # an index of the storage, of its first element; it may differ by lane
    valid: Any = True  # false where it was indexed out of range
    cut: tuple[Any, ...] | None = None  # the storage's shape, less what slices cut off

    @staticmethod
    def of(storage: Storage, axes: Sequence[int]) -> View:
        return View(storage, tuple(axes), (0,) * storage.data.ndim)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.cut or self.storage.geometry.shape)[axis] for axis in self.axes)

    def key(self, indices: Sequence[Any]) -> Key:
        """For indices of the view's first axes."""
        key = list(self.origin)
        for axis, index in zip(self.axes, indices):
            start = key[axis]
            if isinstance(index, slice):
                key[axis] = slice(start + index.start, start + index.stop)
            else:
                key[axis] = index if isinstance(index, str) else start + index
        return tuple(key)

    def contains(self, indices: Sequence[Any]) -> Any:
        inside = self.valid
        for index, size in zip(indices, self.shape):
            inside = inside & (index >= 0) & (index < size)
        return inside

    def at(self, *indices: Any) -> View:
        """Drops the first axes."""
        axes = self.axes[len(indices) :]
        return self._replace(axes=axes, origin=self.key(indices), valid=self.contains(indices))

    def with_first(self, axis: int) -> View:
        return self._replace(axes=(self.axes[axis], *self.axes[:axis], *self.axes[axis + 1 :]))

    def sliced(self, axis: int, start: Any, stop: Any) -> View:
        cut, origin, along = [*(self.cut or self.storage.geometry.shape)], [*self.origin], self.axes[axis]
        start = np.clip(start, 0, cut[along])
        cut[along], origin[along] = np.clip(stop, start, cut[along]) - start, origin[along] + start
        return self._replace(cut=(*cut,), origin=(*origin,))

    def tile(self, corner: Sequence[Any], shape: Sequence[int]) -> Tile | None:
        """None if nothing of it is inside."""
        inside, part = [], []
        for start, length, size in zip(map(int, corner), shape, self.shape):
            low, high = max(start, 0), min(start + length, size)
            if low >= high or not self.valid:
                return None
            inside.append(slice(low, high))
            part.append(slice(low - start, high - start))
        return Tile(self.key(inside), tuple(part), self.axes[0] > self.axes[1])


class EitherView(NamedTuple):
    """A view that lanes chose by a condition in which they differ."""

    condition: NDArray[np.bool_]
    chosen: View | EitherView
    other: View | EitherView
