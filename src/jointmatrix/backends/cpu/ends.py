"""The two ends of a long product. Its first step starts from zero, and its last one writes to the array.

That saves two passes over sums that are too many for the second-level cache.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jointmatrix.backends.cpu import transfer
from jointmatrix.backends.cpu.matrices import Extent, Rows, Tile
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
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

    def from_column(self, col: Index, size: int) -> Ends:
        if self.base is None:
            return self
        return self._replace(base=self.base.code.offset(self.base, col * size), cols=self.cols - col)

    def source(self, code: VectorBuilder, block: Rows) -> Rows:
        if self.is_first is False:
            return block
        code.globals["zeros"] = (
            f"@zeros = internal constant [{code.isa.panel_bytes} x i8] zeroinitializer, align 64"
        )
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
    code: VectorBuilder,
    sums: Tile,
    is_last: Condition,
    array: Strided,
    corner: Extent,
    block: tuple[int, int],
) -> Ends:
    """Whole register blocks can be written to an array whose rows are contiguous.

    `block` is their height, and the step in which a last one's shrinks.
    """
    (rows, cols), (height, step), size = sums.extent, block, sums.dtype.itemsize
    fits = code.all(is_last, takes_vectors(code, sums, array, corner))
    rest, panel = code.value(rows % height), code.isa.panel_bytes // size
    rows = rows - code.select(code.compare("eq", round_up(rest, step), rest), code.const("i64", 0), rest)
    rows, cols = (code.select(fits, code.value(x), 0) for x in (rows, cols // panel * panel))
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
