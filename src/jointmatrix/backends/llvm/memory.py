"""Arrays and their views during lowering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from jointmatrix.backends.llvm.builder import Condition, Index, Val
from jointmatrix.dtypes import DType


@dataclass(frozen=True)
class Strided:
    dtype: DType
    base: Val
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]  # in bytes
    valid: Condition = True  # false in a view that was indexed out of range
    aligned: bool = False  # the address, and each stride but the one between neighbours, is a multiple of 16
    unchecked: bool = False  # every access is known to be inside

    def offset(self, axis: int, index: Index) -> Index:
        return 0 if isinstance(index, int) and index == 0 else index * self.strides[axis]

    def address(self, *indices: Index) -> Val:
        offsets = (self.offset(axis, index) for axis, index in enumerate(indices))
        return self.base.code.offset(self.base, sum(offsets))

    def contains(self, *indices: Index) -> Condition:
        """Whether these indices of the first axes are in range."""
        if self.unchecked:
            return True
        code = self.base.code
        return code.all(self.valid, *(code.compare("ult", i, size) for i, size in zip(indices, self.shape)))

    def covers(self, corner: Sequence[Index], shape: Sequence[Index]) -> Condition:
        """Whether a whole tile is in range."""
        if self.unchecked:
            return True
        code = self.base.code
        starts = [code.compare("sge", start, 0) for start in corner]
        ends = [code.compare("sle", at, size - count) for at, count, size in zip(corner, shape, self.shape)]
        return code.all(self.valid, *starts, *ends)

    def index(self, i: Index) -> Self:
        base = self.base.code.offset(self.base, self.offset(0, i))
        return replace(
            self, base=base, shape=self.shape[1:], strides=self.strides[1:], valid=self.contains(i)
        )

    def with_first(self, axis: int) -> Self:
        """With that axis moved to the front."""
        shape, strides = ((x[axis], *x[:axis], *x[axis + 1 :]) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def slice(self, axis: int, start: Index, stop: Index) -> Self:
        code, size, is_head = self.base.code, self.shape[axis], isinstance(start, int) and start == 0
        start = 0 if is_head else code.clamp(start, 0, size)
        shape = (*self.shape[:axis], code.clamp(stop, start, size) - start, *self.shape[axis + 1 :])
        base = code.offset(self.base, self.offset(axis, start))
        return replace(self, base=base, shape=shape, aligned=self.aligned and is_head)

    def transpose(self) -> Self:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])
