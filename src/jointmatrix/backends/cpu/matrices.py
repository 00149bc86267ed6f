"""How a matrix is held on the CPU: in scratch memory, still in its array, or as a formula."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import cast

from jointmatrix import ir
from jointmatrix.backends.cpu.isa import CACHE_LINE, InstructionSet
from jointmatrix.backends.cpu.vectors import Step, round_up
from jointmatrix.backends.llvm.builder import Index, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.dtypes import DType, boolean

# Register blocks come in heights at most this far apart, so the last one may reach past a matrix.
HEIGHT_STEP = 4

Extent = tuple[Index, Index]
Rows = tuple[Val, Index]  # the address of a first element, and the bytes between rows


def row_pitch(row_bytes: int, isa: InstructionSet) -> int:
    """Whole register blocks fit in a row, and rows do not meet in a few sets of the cache."""
    pitch: int = round_up(row_bytes, isa.panel_bytes)
    return pitch + CACHE_LINE if pitch % (4 * CACHE_LINE) == 0 else pitch


@dataclass(frozen=True)
class Buffer:
    """A range of a sub-group's scratch memory."""

    offset: int
    size: int


@dataclass(frozen=True)
class Tile:
    """A row-major matrix in scratch memory. Loops may run past its rows and columns, into padding."""

    dtype: DType
    shape: tuple[int, int]
    extent: Extent  # the rows and columns that exist: the shape, unless `fill_part` gave fewer
    buffer: Buffer
    base: Val
    pitch: int

    def address(self, row: Index, col: Index) -> Val:
        return self.base.code.offset(self.base, row * self.pitch + col * self.dtype.itemsize)

    def window(self) -> Window:
        array = Strided(self.dtype, self.base, self.extent, (self.pitch, self.dtype.itemsize))
        return Window(array, (0, 0), self.extent, (), self.buffer)


class ArrayRows(Tile):
    """A leaf of a formula that may still lie in its array. Its pitch is then a run-time value."""

    @staticmethod
    def of(tile: Tile, rows: Rows) -> ArrayRows:
        return ArrayRows(tile.dtype, tile.shape, tile.extent, tile.buffer, rows[0], cast(int, rows[1]))


@dataclass(frozen=True)
class Window:
    """A matrix that has not been read yet, so that its user can take it in the layout that it needs."""

    array: Strided
    corner: Extent
    extent: Extent
    steps: tuple[Step, ...] = ()  # what is done to each element
    buffer: Buffer | None = None  # if the array is a tile

    @property
    def is_as_stored(self) -> bool:
        """Whether it is an array's own bytes. Those of a boolean may be other than 0 and 1."""
        return self.buffer is None and not self.steps and self.array.dtype is not boolean

    def then(self, *steps: Step) -> Window:
        return replace(self, steps=self.steps + steps)

    def flip(self) -> Window:
        return replace(self, array=self.array.transpose(), corner=self.corner[::-1], extent=self.extent[::-1])

    def part(self, row: Index, col: Index, extent: Extent) -> Window:
        return replace(self, corner=(self.corner[0] + row, self.corner[1] + col), extent=extent)

    def inside(self) -> tuple[Index, Index, Index, Index]:
        """The rows and the columns that lie in the array, as top, bottom, left and right."""
        array, code = self.array, self.array.base.code
        bounds: list[Index] = []
        for start, size, count in zip(self.corner, array.shape, self.extent):
            size = size if array.valid is True else code.select(array.valid, code.value(size), 0)
            first = code.clamp(0 - start, 0, count)
            bounds += [first, code.clamp(size - start, first, count)]
        top, bottom, left, right = bounds
        return top, bottom, left, right


@dataclass(frozen=True)
class Formula:
    """An `apply` that has not run yet, so that it can run in the loop of the `apply` that uses it."""

    op: ir.Op
    operands: tuple[Matrix, ...]
    extent: Extent

    @property
    def depth(self) -> int:
        return 1 + max((x.depth for x in self.operands if isinstance(x, Formula)), default=0)

    @property
    def reads_arrays(self) -> bool:
        """Whether it, or a formula within it, indexes an array."""
        inner = (x.reads_arrays for x in self.operands if isinstance(x, Formula))
        return any(inner) or any(op.name == "get" for op in self.op.regions[0].walk())


Matrix = Tile | Window | Formula


def buffers(values: Iterable[object]) -> set[Buffer | None]:
    """Where the matrices among these values have their elements."""
    found: set[Buffer | None] = set()
    for value in values:
        if isinstance(value, Formula):
            found |= buffers(value.operands)
        elif isinstance(value, Tile | Window):
            found.add(value.buffer)
    return found
