"""Which lane of a sub-group holds which element of a matrix."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

ROW, COL = 0, 1
CHUNK_BYTES = 16  # what wide loads, asynchronous copies and TMA are aligned to
LEAST_COPIED_BYTES = 4  # by an asynchronous copy
PANEL_BYTES = 128  # the widest rows of a shared tile that one swizzle covers
Shape = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    """Each bit of the lane number is one bit of the row or column; the other bits choose a register.

    So an element's position is its lane's origin plus an offset that is the same in all lanes, and
    one layout serves matrices of any size. Lanes that differ only in a `None` bit hold the same elements.
    """

    lane_bits: tuple[tuple[int, int] | None, ...]  # (axis, bit), from the lane's lowest bit up

    @property
    def T(self) -> Layout:
        return Layout(tuple(place and (1 - place[0], place[1]) for place in self.lane_bits))

    def without(self, axis: int) -> Layout:
        """The layout in which each lane holds all of `axis`."""
        return Layout(tuple(place if place and place[0] != axis else None for place in self.lane_bits))

    def fitted(self, shape: Shape) -> Layout:
        """The layout for `shape`: an axis of length 1 is repeated over the lanes, ready to broadcast."""
        layout = self.without(ROW) if shape[ROW] == 1 else self
        return layout.without(COL) if shape[COL] == 1 else layout

    def scaled(self, axis: int, shift: int) -> Layout:
        """The layout when coordinates along `axis` are shifted left. Lanes that then coincide share."""
        moved = ((axis, at[1] + shift) if at and at[0] == axis else at for at in self.lane_bits)
        return Layout(tuple(at if at and at[1] >= 0 else None for at in moved))

    def mask(self, axis: int) -> int:
        """The bits of a coordinate that come from the lane."""
        return sum(1 << place[1] for place in self.lane_bits if place and place[0] == axis)

    def period(self, axis: int) -> int:
        """The length after which the pattern of lanes repeats."""
        return 1 << self.mask(axis).bit_length()

    def offsets(self, axis: int, size: int) -> list[int]:
        """The coordinates below `size` that lane 0 holds."""
        mask = self.mask(axis)
        return [offset for offset in range(size) if not offset & mask]

    def origin(self, lane: int) -> Shape:
        position = [0, 0]
        for index, place in enumerate(self.lane_bits):
            if place:
                position[place[0]] |= (lane >> index & 1) << place[1]
        return position[ROW], position[COL]


@dataclass(frozen=True)
class Operand:
    """An instruction's operand: its layout, and lane 0's elements in register order, low bits first."""

    layout: Layout
    elements: tuple[Shape, ...]

    @cached_property
    def shape(self) -> Shape | None:
        """Of the matrix that the lanes hold together. None if an element is missing, or listed twice."""
        layout = self.layout
        rows, cols = ((max(at[axis] for at in self.elements) | layout.mask(axis)) + 1 for axis in (ROW, COL))
        whole = [*product(layout.offsets(ROW, rows), layout.offsets(COL, cols))]
        count = len(whole) << sum(place is not None for place in layout.lane_bits)
        return (rows, cols) if sorted(self.elements) == whole and count == rows * cols else None

    def positions(self) -> NDArray[np.int64]:
        """`[lane, element] -> (row, col)`."""
        origins = [self.layout.origin(lane) for lane in range(1 << len(self.layout.lane_bits))]
        return np.array(origins, np.int64)[:, None] + np.array(self.elements, np.int64)
