"""Where the elements of a shared array lie.

Its type decides. The last two axes are stored as panels of at most 128 bytes a row, and each row's 16-byte
chunks are permuted by the row's number, so that a column is spread over all banks. These are also the
layouts that Hopper's copy engine writes and its warpgroup instructions read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd, prod
from operator import xor
from typing import Self

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Index, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.isa.layouts import CHUNK_BYTES, PANEL_BYTES

PERIOD_ROWS = 8
SHARED_POINTER = "ptr addrspace(3)"
_ACROSS, _DOWN = -1, -2  # the last two axes of the storage


@dataclass(frozen=True)
class SharedArray(Strided):
    """`base` is a 32-bit address from before the permutation."""

    roles: tuple[int, ...] = ()  # each axis's place in the storage, from its end
    panel_width: int = 0  # in elements; 0 if the array is stored plainly
    panel_stride: int = 0
    swizzle: tuple[tuple[int, int], ...] = ()  # the address is XORed with each `address >> shift & mask`

    @staticmethod
    def of(kind: ir.Shared, base: Val, unchecked: bool) -> SharedArray:
        size, storage = kind.dtype.itemsize, kind.storage
        strides = [size * prod(storage[axis + 1 :]) for axis in range(len(storage))]
        row_bytes = storage[-1] * size
        roles = tuple(axis - len(storage) for axis in kind.axes)
        array = SharedArray(
            kind.dtype, base, kind.shape, (), True, row_bytes % CHUNK_BYTES == 0, unchecked, roles
        )
        if len(storage) > 1 and storage[-2] % PERIOD_ROWS == 0 and row_bytes % (2 * CHUNK_BYTES) == 0:
            panel = strides[-2] = gcd(row_bytes, PANEL_BYTES)
            # 8-byte elements are read four each from four rows at once, or eight each from two.
            is_wide = size == 8 and panel == PANEL_BYTES
            swizzle = ((1, 0x40), (3, 0x20)) if is_wide else ((3, panel - CHUNK_BYTES),)
            array = replace(
                array, panel_width=panel // size, panel_stride=storage[-2] * panel, swizzle=swizzle
            )
        return replace(array, strides=tuple(strides[axis] for axis in kind.axes))

    def offset(self, axis: int, index: Index) -> Index:
        index = self.base.code.resize(index, "i32")
        if self._crosses_panels(axis):
            return (
                index // self.panel_width * self.panel_stride + index % self.panel_width * self.strides[axis]
            )
        return index * self.strides[axis]

    def _crosses_panels(self, axis: int) -> bool:
        return self.roles[axis] == _ACROSS and 0 < self.panel_width < self.fixed_shape[axis]

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.shape if isinstance(size, int))

    @property
    def contiguous_axis(self) -> int | None:
        return self.roles.index(_ACROSS) if _ACROSS in self.roles else None

    def word(self, indices: Sequence[Index], steps: Sequence[Index] = ()) -> Val:
        """The 32-bit address of `indices + steps`.

        Whole periods of constant steps, and the base of a whole tile, are added after the permutation,
        so that a tile's accesses share a few addresses that do not change with the stage of a pipeline.
        """
        inner: Index = 0
        outer: Index = 0
        for axis, index in enumerate(indices):
            step, role = steps[axis] if steps else 0, self.roles[axis]
            # In a lone panel, a step of its whole width would be taken for one into the next row.
            in_one_panel = role == _ACROSS and self.panel_width and not self._crosses_panels(axis)
            if isinstance(step, int) and not in_one_panel:
                period = (
                    {_ACROSS: self.panel_width, _DOWN: PERIOD_ROWS}.get(role, 1) if self.panel_width else 1
                )
                outer, step = outer + self.offset(axis, step - step % period), step % period
            code = self.base.code
            inner = inner + self.offset(axis, code.resize(index, "i32") + code.resize(step, "i32"))
        if _ACROSS in self.roles and _DOWN in self.roles:
            return self.base + self._permuted(inner) + outer
        return self.base.code.value(self._permuted(self.base + inner)) + outer

    def _permuted(self, address: Index) -> Index:
        return reduce(xor, (address >> shift & mask for shift, mask in self.swizzle), address)

    def address(self, *indices: Index) -> Val:
        return self.base.code.cast("inttoptr", self.word(indices), SHARED_POINTER)

    def index(self, i: Index) -> Self:
        view = replace(self, base=self.base + self.offset(0, i), valid=self.contains(i))
        return replace(view, shape=self.shape[1:], strides=self.strides[1:], roles=self.roles[1:])

    def transpose(self) -> Self:
        return replace(super().transpose(), roles=self.roles[::-1])
