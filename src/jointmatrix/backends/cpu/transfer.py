"""Moves elements between arrays of any strides and the layouts of scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import gcd

from jointmatrix.backends.cpu.matrices import Extent, Tile, Window
from jointmatrix.backends.cpu.vectors import Step, VectorBuilder, length, round_up
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType

SQUARE = 16  # the side of the blocks that are transposed in registers
ROWS_AHEAD = 8  # a tile's rows are too short for the processor's own prefetcher


@dataclass(frozen=True)
class Layout:
    """Where `read` puts each element. A word holds `group` elements of one column."""

    pitch: int  # bytes between rows of words
    step: int  # bytes between the words of a row
    width: int  # how many words are written at once
    group: int = 1
    panel: int = 0  # if not 0, the columns come in panels of this many,
    panel_pitch: int = 0  # which lie so many bytes apart
    exact: bool = False  # there is no padding after a row
    toggle: int = 0  # bits that are inverted in each element
    swapped: bool = False  # each two elements that share four bytes change places

    def offset(self, row: Index, col: Index) -> Index:
        """Of the word that holds an element."""
        down = row // self.group * self.pitch
        if not self.panel:
            return down + col * self.step
        return down + col % self.panel * self.step + col // self.panel * self.panel_pitch


def tile_layout(code: VectorBuilder, tile: Tile) -> Layout:
    return Layout(tile.pitch, tile.dtype.itemsize, vector_width(code, tile.shape[1]))


def vector_width(code: VectorBuilder, cols: int) -> int:
    """The largest power of two that fits both a row and a register."""
    return min(code.isa.lanes, 1 << cols.bit_length() - 1)


def read(code: VectorBuilder, window: Window, target: Val, layout: Layout, size: Extent) -> None:
    """Fills `size` rows and columns at `target`: the window's elements, and zeros where it has none."""
    source = window.array.address(*window.corner)
    dtype, strides = window.array.dtype, window.array.strides
    code.routine(_read, dtype, window.steps, layout, target, source, *strides, *size, *window.inside())


def write(code: VectorBuilder, tile: Tile, array: Strided, corner: Extent) -> None:
    """Stores the part of a tile that falls inside `array`."""
    inside = Window(array, corner, tile.extent).inside()
    layout, target = tile_layout(code, tile), array.address(*corner)
    code.routine(_write, tile.dtype, layout, tile.base, target, *array.strides, *inside)


def lines(code: VectorBuilder, tile: Tile, numbers: Tile) -> Iterator[tuple[Val, Tile]]:
    """A loop round the caller's code: each row's number, and that row as a tile."""
    with code.range(0, code.least(tile.extent[0], numbers.extent[0])) as i:
        line = replace(tile, base=tile.address(i, 0), extent=(1, tile.extent[1]))
        yield code.load("i64", numbers.address(i, 0)), line


def copy(code: VectorBuilder, target: Strided, source: Strided, corner: Extent) -> None:
    """Fills a shared array, whose shape and strides are constants."""
    size = target.dtype.itemsize
    window = Window(source, corner, (target.shape[0], target.shape[1]))
    if target.strides[1] != size:
        target, window = target.transpose(), window.flip()
    (pitch, step), cols = target.strides, target.shape[1]
    assert isinstance(pitch, int) and isinstance(step, int) and isinstance(cols, int)
    layout = Layout(pitch, step, vector_width(code, cols) if step == size else 1, exact=True)
    with code.when(target.valid):
        read(code, window, target.base, layout, window.extent)


@dataclass(frozen=True)
class _Blocks:
    """A way to move whole blocks, for arrays whose elements touch along one axis."""

    shape: tuple[int, int]
    move: Callable[[Val, Val], None]


def _sweep(
    code: VectorBuilder,
    array: Strided,
    bounds: tuple[Index, ...],
    by_rows: _Blocks,
    by_columns: _Blocks,
    single: Callable[[Val, Val], None],
) -> None:
    """Covers a rectangle with blocks where the strides allow, and the rest with single elements."""
    top, bottom, left, right = bounds

    def cover(blocks: _Blocks) -> list[Val]:
        height, width = blocks.shape
        rows = (round_up(top, height), bottom // height * height, height)
        cols = (round_up(left, width), right // width * width, width)
        if blocks is by_rows:
            with code.range(*rows) as row, code.range(*cols) as col:
                blocks.move(row, col)
        else:
            with code.range(*cols) as col, code.range(*rows) as row:
                blocks.move(row, col)
        return [code.value(x) for x in (*rows[:2], *cols[:2])]

    def touch(axis: int) -> bool | Val:
        return code.compare("eq", array.strides[axis], array.dtype.itemsize)

    nothing = [code.const("i64", 0)] * 4
    done_top, done_bottom, done_left, done_right = code.choose(
        touch(1),
        lambda: cover(by_rows),
        lambda: code.choose(touch(0), lambda: cover(by_columns), lambda: nothing),
    )
    gaps = (done_top ^ top) | (done_bottom ^ bottom) | (done_left ^ left) | (done_right ^ right)
    with code.when(code.compare("ne", gaps, 0)), code.range(top, bottom) as row:
        crosses = code.all(
            code.compare("sle", done_top, row),
            code.compare("slt", row, done_bottom),
            code.compare("slt", done_left, done_right),
        )
        skipped = code.select(crosses, done_right - done_left, 0)
        with code.range(left, right - skipped) as i:
            single(row, code.select(code.compare("slt", i, done_left), i, i + skipped))


def _read(
    code: VectorBuilder,
    dtype: DType,
    steps: tuple[Step, ...],
    layout: Layout,
    target: Val,
    source: Val,
    row_stride: Index,
    col_stride: Index,
    rows: Index,
    cols: Index,
    *bounds: Index,
) -> None:
    array = Strided(dtype, source, (), (row_stride, col_stride))
    element, size = llvm_type(dtype), dtype.itemsize
    group, side = layout.group, min(SQUARE, layout.width)

    def converted(x: Val) -> Val:
        x = code.scalars.convert(code.scalars.stored(x, dtype), (dtype, *steps))
        return x ^ layout.toggle

    def get(count: int, address: Val) -> Val:
        return converted(code.load(vector(count, element), address))

    def in_order(x: Val) -> Val:
        return code.shuffle(x, x, [i ^ 1 for i in range(length(x))]) if layout.swapped else x

    def put(x: Val, row: Index, col: Index) -> None:
        code.store(in_order(x), code.offset(target, layout.offset(row, col)))

    def move_rows(row: Val, col: Val) -> None:
        starts = [code.offset(source, (row + i) * row_stride + col * size) for i in range(group)]
        if isinstance(row_stride, Val):
            for start in starts:
                code.prefetch(code.offset(start, row_stride * ROWS_AHEAD), level=2)
        put(code.interleave([get(layout.width, start) for start in starts]), row, col)

    def move_square(row: Val, col: Val) -> None:
        starts = [code.offset(source, row * size + (col + i) * col_stride) for i in range(side)]
        columns = [get(side * group, start) for start in starts]
        if group > 1:
            columns = [
                code.cast("bitcast", in_order(x), vector(side, f"i{8 * layout.step}")) for x in columns
            ]
        elif layout.swapped:
            columns = [columns[i ^ 1] for i in range(side)]
        first = code.offset(target, layout.offset(row, col))
        for i, words in enumerate(code.transpose(columns)):
            code.store(words, code.offset(first, i * layout.pitch))

    def move_element(row: Val, col: Val) -> None:
        offset = layout.offset(row, col) + row % group * (layout.step // group)
        offset = offset ^ 2 if layout.swapped else offset
        code.store(converted(code.load(element, array.address(row, col))), code.offset(target, offset))

    top, bottom, left, right = bounds
    width = gcd(cols, layout.width) if layout.exact and isinstance(cols, int) else layout.width
    margins = code.value(top) | left | (bottom ^ rows) | (right ^ cols)
    with code.when(code.compare("ne", margins, 0)), code.range(0, rows, group) as row:
        filled = code.all(
            code.compare("sle", top, row),
            code.compare("sle", row + group, bottom),
            code.compare("eq", left, 0),
        )
        with code.range(code.select(filled, code.value(right // width * width), 0), cols, width) as col:
            put(converted(code.const(vector(width * group, element), 0)), row, col)
    by_rows, by_columns = (
        _Blocks((group, layout.width), move_rows),
        _Blocks((side * group, side), move_square),
    )
    _sweep(code, array, bounds, by_rows, by_columns, move_element)


def _write(
    code: VectorBuilder,
    dtype: DType,
    layout: Layout,
    source: Val,
    target: Val,
    row_stride: Index,
    col_stride: Index,
    *bounds: Index,
) -> None:
    array = Strided(dtype, target, (), (row_stride, col_stride))
    element, side = llvm_type(dtype), min(SQUARE, layout.width)

    def get(type: str, row: Val, col: Val) -> Val:
        return code.load(type, code.offset(source, layout.offset(row, col)))

    def move_row(row: Val, col: Val) -> None:
        address = code.offset(target, row * row_stride + col * dtype.itemsize)
        code.store(get(vector(layout.width, element), row, col), address)

    def move_square(row: Val, col: Val) -> None:
        for i, column in enumerate(
            code.transpose([get(vector(side, element), row + i, col) for i in range(side)])
        ):
            code.store(column, code.offset(target, row * dtype.itemsize + (col + i) * col_stride))

    def move_element(row: Val, col: Val) -> None:
        code.store(get(element, row, col), array.address(row, col))

    by_rows, by_columns = _Blocks((1, layout.width), move_row), _Blocks((side, side), move_square)
    _sweep(code, array, bounds, by_rows, by_columns, move_element)
