"""The two ends of a long product. Its first step starts from zero, and its last one writes to the array.

That saves two passes over sums that are too many for the second-level cache.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jointmatrix.backends.cpu import transfer
from jointmatrix.backends.cpu.matrices import Extent, Rows, Tile
from jointmatrix.backends.cpu.packing import Plan
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Condition, Index, Val
from jointmatrix.backends.llvm.memory import Strided


class Ends(NamedTuple):
    """As it is made, it says that sums come from their tile and go back there."""

    is_first: Condition = False
    # The register blocks that start within so many rows and columns go to this array instead.
    base: Val | None = None
    pitch: Index = 0
    rows: Index = 0
    cols: Index = 0

    def part(self, row: Index, col: Index, size: int) -> Ends:
        if self.base is None:
            return self
        base = self.base.code.offset(self.base, row * self.pitch + col * size)
        return self._replace(base=base, rows=self.rows - row, cols=self.cols - col)

    def source(self, code: VectorBuilder, block: Rows) -> Rows:
        if self.is_first is False:
            return block
        row_bytes = code.isa.long_block[1] * code.isa.vector_bytes
        code.globals["zeros"] = f"@zeros = internal constant [{row_bytes} x i8] zeroinitializer, align 64"
        return either(code, self.is_first, (Val(code, "ptr", "@zeros"), 0), block)

    def target(self, code: VectorBuilder, block: Rows, row: Val, col: Val, size: int) -> Rows:
        if self.base is None:
            return block
        is_direct = code.all(code.compare("slt", row, self.rows), code.compare("slt", col, self.cols))
        return either(
            code, is_direct, (code.offset(self.base, row * self.pitch + col * size), self.pitch), block
        )


def either(code: VectorBuilder, condition: Condition, x: Rows, y: Rows) -> Rows:
    return code.select(condition, x[0], y[0]), code.select(condition, code.value(x[1]), y[1])


def takes_vectors(
    code: VectorBuilder, tile: Tile, array: Strided, corner: Extent, width: int = 1
) -> Condition:
    """Whether the tile's rows can be stored at `corner` unchecked, `width` elements at a time."""
    return code.all(
        array.covers(corner, tile.extent),
        code.compare("eq", array.strides[1], tile.dtype.itemsize),
        code.compare("eq", tile.extent[1] % width, 0),
    )


def direct_part(
    code: VectorBuilder, plan: Plan, sums: Tile, is_last: Condition, array: Strided, corner: Extent
) -> Ends:
    """Whole register blocks can be written to an array whose rows are contiguous."""
    (rows, cols), size = sums.extent, sums.dtype.itemsize
    fits = code.all(is_last, takes_vectors(code, sums, array, corner))

    def covered(length: Index, block: int, step: int) -> Val:
        """Leaves out a last block that reaches past the end. It shrinks only in steps."""
        rest = code.value(length % block)
        return code.select(fits, length - code.select(code.compare("ne", rest % step, 0), rest, 0), 0)

    rows = covered(rows, plan.height, plan.height_step)
    cols = covered(cols, plan.b_layout.panel, code.isa.panel_bytes // size)
    return Ends(False, array.address(*corner), array.strides[0], rows, cols)


def write_rest(code: VectorBuilder, sums: Tile, ends: Ends, array: Strided, corner: Extent) -> None:
    """Writes the sums that went back to their tile."""
    rows, cols = sums.extent
    for top, left, extent in (
        (0, ends.cols, (ends.rows, cols - ends.cols)),
        (ends.rows, 0, (rows - ends.rows, cols)),
    ):
        part = replace(sums, base=sums.address(top, left), extent=extent)
        transfer.write(code, part, array, (corner[0] + top, corner[1] + left))
