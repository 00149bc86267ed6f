"""One lane's part of a matrix.

Elements are named by their offset from the lane's origin (see `Layout`). A small fragment is a set of
registers, and the code on it is unrolled. A large one lies in the lane's own memory, and is looped over.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product

from jointmatrix.backends.llvm.builder import Builder, Index, Val
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType
from jointmatrix.isa.layouts import COL, ROW, Layout, Shape
from jointmatrix.passes.slice_k import MAX_REGISTERS

_PADDING = 32  # no instruction's side is longer, so a loop's last step stays inside the memory
ROLLED = '!"llvm.loop.unroll.disable"'


class Fragment:
    def __init__(
        self, code: Builder, dtype: DType, shape: Shape, layout: Layout, in_memory: bool = False
    ) -> None:
        self.code, self.dtype, self.shape, self.layout = code, dtype, shape, layout.fitted(shape)
        self.type = llvm_type(dtype)
        self.registers: dict[tuple[Index, Index], Val] = {}
        self.memory: Val | None = None
        if in_memory or is_large(self.layout, shape):
            rows, cols = (len(self.layout.offsets(axis, _padded(shape[axis]))) for axis in (ROW, COL))
            self.memory = code.alloca(f"[{rows * cols} x {self.type}]")
            self._strides = (cols * dtype.itemsize, dtype.itemsize)

    def like(self, in_memory: bool = False) -> Fragment:
        return Fragment(self.code, self.dtype, self.shape, self.layout, in_memory)

    def _address(self, memory: Val, at: tuple[Index, Index]) -> Val:
        parts = (_squeeze(at[axis], self.layout.mask(axis)) * self._strides[axis] for axis in (ROW, COL))
        return self.code.offset(memory, sum(parts))

    def get(self, row: Index, col: Index) -> Val:
        """An axis of length 1 broadcasts. What lies beyond the shape is unspecified."""
        at = (0 if self.shape[ROW] == 1 else row, 0 if self.shape[COL] == 1 else col)
        if self.memory is not None:
            return self.code.load(self.type, self._address(self.memory, at), self.dtype.itemsize)
        return self.registers[at] if at in self.registers else self.code.const(self.type, 0)

    def set(self, row: Index, col: Index, value: Val) -> None:
        if any(isinstance(at, int) and at >= size for at, size in zip((row, col), self.shape)):
            return
        if self.memory is not None:
            self.code.store(value, self._address(self.memory, (row, col)), self.dtype.itemsize)
        else:
            self.registers[row, col] = value

    @property
    def rolled(self) -> bool:
        return self.memory is not None

    def offsets(self, rolled: bool | None = None, runs: Shape = (1, 1)) -> Iterator[tuple[Index, Index]]:
        """Each element, or the first of each run."""
        rolled = self.rolled if rolled is None else rolled
        if not rolled:
            yield from product(*(self.layout.offsets(x, self.shape[x])[:: runs[x]] for x in (ROW, COL)))
            return
        counts = [len(self.layout.offsets(axis, self.shape[axis])) for axis in (ROW, COL)]
        for row, col in sweep(self.code, counts, runs, rolled):
            yield _spread(row, self.layout.mask(ROW)), _spread(col, self.layout.mask(COL))

    def copy_to(self, other: Fragment) -> Fragment:
        for at in self.offsets():
            other.set(*at, self.get(*at))
        return other

    def indexable(self, rolled: bool) -> Fragment:
        """The same elements, in memory if a loop is to index them."""
        return self.copy_to(self.like(in_memory=True)) if rolled and not self.rolled else self


def is_large(layout: Layout, shape: Shape) -> bool:
    return len(layout.offsets(ROW, shape[ROW])) * len(layout.offsets(COL, shape[COL])) > MAX_REGISTERS


def sweep(
    code: Builder, sizes: Sequence[int], steps: Sequence[int], rolled: bool
) -> Iterator[tuple[Index, ...]]:
    """A nest of ranges: each point in turn, or once the indices of loops around the caller's code."""
    if not rolled:
        yield from product(*(range(0, size, step) for size, step in zip(sizes, steps)))
        return
    with ExitStack() as loops:
        yield tuple(
            loops.enter_context(code.loop(0, size, step, ROLLED, "i32")) if size > step else 0
            for size, step in zip(sizes, steps)
        )


def _padded(size: int) -> int:
    return size if size == 1 else size + -size % _PADDING


def _bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def _spread(number: Index, mask: int) -> Index:
    """Inserts a zero at each bit of `mask`."""
    for bit in _bits(mask):
        number = (number >> bit << bit + 1) | (number & (1 << bit) - 1)
    return number


def _squeeze(number: Index, mask: int) -> Index:
    """Removes the bits of `mask`."""
    for bit in reversed(_bits(mask)):
        number = (number >> bit + 1 << bit) | (number & (1 << bit) - 1)
    return number
