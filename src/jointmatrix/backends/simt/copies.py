"""`copy` and `copy_rows`: the work-group fills a shared tile, in 16-byte chunks where it can."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import gcd, prod
from typing import TYPE_CHECKING, NamedTuple

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Condition, Index, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.simt.fragments import sweep
from jointmatrix.backends.simt.part import Part
from jointmatrix.backends.simt.shared import SharedArray
from jointmatrix.backends.simt.tiles import Corner, Cursor
from jointmatrix.dtypes import unsigned
from jointmatrix.ir.analysis import captured, defined_in, nested
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, ROW
from jointmatrix.passes.facts import MAX_COORDINATE

if TYPE_CHECKING:
    from jointmatrix.backends.simt.lowering import GpuLowering

_BATCH = 8  # accesses that a lane has in flight
_MAX_STEPS = 16  # of an unrolled copy
_MAX_UNITS = 64  # for each lane, of a copy without branches


class Unit(NamedTuple):
    target: Val
    source: Val
    inside: Val  # of the source's array
    exists: Condition  # in the tile


class _Piece(NamedTuple):
    """What one lane copies at once: `down` rows below both cursors."""

    writer: Cursor
    reader: Cursor
    down: int
    exists: Condition


class _Band(NamedTuple):
    """The rows of a shared tile that one sub-group gathers."""

    top: Val
    height: int
    across: int  # lanes along a row
    width: int  # elements that a lane copies at once
    is_whole: bool  # whether every band lies inside the tile


class Copies(Part):
    def __init__(self, gpu: GpuLowering) -> None:
        super().__init__(gpu)
        self.gathered_rows: dict[ir.Op, dict[int, Val]] = {}

    def copy_chunk(self, target: Val, source: Val, size: Index) -> None:
        """Copies `size` bytes from global to shared memory, and fills up to 16 with zeros."""
        code, size = self.code, self.code.value(size, "i32")
        whole, chunk = code.compare("eq", size, CHUNK_BYTES), "<4 x i32>"
        [data] = code.choose(
            whole, lambda: [code.load(chunk, source, CHUNK_BYTES)], lambda: [code.const(chunk, 0)]
        )
        code.store(data, target, CHUNK_BYTES)
        with code.loop(0, size % CHUNK_BYTES, 1, '!"llvm.loop.unroll.disable"', "i32") as i:
            code.store(code.load("i8", code.offset(source, i)), code.offset(target, i))

    def op_copy(self, op: ir.Op, target: SharedArray, source: Strided, *corner: Val) -> None:
        code = self.code
        if target.contiguous_axis == ROW:
            target, source, corner = target.transpose(), source.transpose(), corner[::-1]
        chunked = target.contiguous_axis == COL and target.aligned and not isinstance(source, SharedArray)
        unit, size = op.attrs.get("unit"), prod(target.fixed_shape) * target.dtype.itemsize
        is_masked = unit and size <= _MAX_UNITS * unit * self.gpu.threads
        options = self.program.options
        if not (is_masked and (options.unchecked or options.subgroups > 1)):  # those need a barrier anyway
            self.gpu.sync_lanes()
        with code.when(target.valid):
            if unit and is_masked:
                self._copy_masked(target, source, corner, unit)
                return
            code.choose(
                chunked and self.gpu.tiles.runs_align(source, corner, COL, CHUNK_BYTES),
                lambda: code.choose(
                    source.covers(corner, target.fixed_shape),
                    lambda: self._copy_inside(target, source, corner),
                    lambda: self._copy_chunks(target, source, corner, inside=False),
                ),
                lambda: self._copy_elements(target, source, corner),
            )

    def _batches(
        self, target: SharedArray, source: Strided, corner: Corner, width: int
    ) -> Iterator[list[_Piece]]:
        """Deals out the tile's pieces of `width` elements to the lanes, along the rows."""
        code, (rows, cols) = self.code, target.fixed_shape
        across = cols // width
        count = rows * across
        length = min(_BATCH, -(count // -self.gpu.threads))
        for (start,) in sweep(code, [count], [length * self.gpu.threads], rolled=True):
            pieces: list[_Piece] = []
            for turn in range(length):
                number = self.gpu.thread + start + turn * self.gpu.threads
                exists = count % (length * self.gpu.threads) == 0 or code.compare("ult", number, count)
                if turn and self.gpu.threads % across == 0:
                    pieces.append(pieces[0]._replace(down=turn * self.gpu.threads // across, exists=exists))
                    continue
                origin = number // across, number % across * width
                pieces.append(
                    _Piece(
                        Cursor(target, (0, 0), origin),
                        self.gpu.tiles.cursor(source, corner, origin),
                        0,
                        exists,
                    )
                )
            yield pieces

    def _copy_inside(self, target: SharedArray, source: Strided, corner: Corner) -> None:
        """If a lane has the same chunk of a few rows, it steps from one to the next. Only the first one's
        row needs a product, which LLVM may move out of a loop along K."""
        code, (rows, cols), width = self.code, target.fixed_shape, CHUNK_BYTES // source.dtype.itemsize
        pitch, spare = divmod(self.gpu.threads, cols // width)
        if spare or rows % pitch or rows > _MAX_STEPS * pitch:
            self._copy_chunks(target, source, corner, inside=True)
            return
        top, left = self.gpu.thread // (cols // width), self.gpu.thread % (cols // width) * width
        writer = Cursor(target, (0, 0), (top, left))
        address = source.address(corner[ROW] + self.gpu.wide(top), self.gpu.wide(left))
        address = code.offset(address, corner[COL] * source.dtype.itemsize)
        step = self.gpu.opaque(code.value(source.offset(ROW, pitch)))
        for down in range(0, rows, pitch):
            self.copy_chunk(writer.address(down, 0), address, CHUNK_BYTES)
            address = code.offset(address, step)

    def _copy_masked(self, target: SharedArray, source: Strided, corner: Corner, unit: int) -> None:
        """With the promise of a `unit`, no branch is needed, so the assembler can spread the copies among a
        loop's products."""
        code, (rows, cols), width = self.code, target.fixed_shape, unit // source.dtype.itemsize
        across = gcd(cols // width, self.gpu.threads)  # the lanes along a row
        pitch = self.gpu.threads // across
        top, left = self.gpu.thread // across, self.gpu.thread % across * width
        row, col = (code.resize(code.clamp(x, -MAX_COORDINATE, MAX_COORDINATE), "i32") for x in corner)
        height, length = (code.value(code.resize(size, "i32")) for size in source.shape)
        writer, step = (
            Cursor(target, (0, 0), (top, left)),
            self.gpu.opaque(code.value(source.offset(ROW, pitch))),
        )
        start = code.offset(
            source.address(self.gpu.wide(top), self.gpu.wide(left)), source.offset(ROW, corner[ROW])
        )
        start, pieces = code.offset(start, source.offset(COL, corner[COL])), []
        for right in range(0, cols, across * width):
            limit = code.select(
                code.all(source.valid, code.compare("ult", left + col + right, length)), height, 0
            )
            address = code.offset(start, source.offset(COL, right))
            for down in range(0, rows, pitch):
                exists = down + pitch <= rows or code.compare("ult", top + down, rows)
                inside = code.value(code.all(exists, code.compare("ult", top + row + down, limit)))
                pieces.append(Unit(writer.address(down, right), address, inside, exists))
                address = code.offset(address, step)
        self.copy_units(pieces, unit)

    @contextmanager
    def rows_found_before(self, loop: ir.Op) -> Iterator[None]:
        """A producer finds its rows before a loop: shuffles take shared memory's time from `wgmma`."""
        outer = self.gathered_rows
        gathers = [x for x in nested(loop) if x.name == "copy_rows" and x.attrs.get("by_producers")]
        fixed = [x for x in gathers if x not in outer and not defined_in(loop) & captured(x)]
        self.gathered_rows = outer | {x: self._rows_to_copy(x) for x in fixed}
        yield
        self.gathered_rows = outer

    def _band(self, op: ir.Op) -> _Band:
        options, lanes, tile = self.program.options, self.program.target.lanes, op.operands[0].type
        first = options.workers or 0 if op.attrs.get("by_producers") else 0
        count, width = options.subgroups - first, op.attrs["unit"] // tile.dtype.itemsize
        across = gcd(tile.shape[COL] // width, lanes)
        pitch = lanes // across
        height = -(tile.shape[ROW] // -(count * pitch)) * pitch
        top = (self.gpu.thread // lanes - first) * height
        return _Band(top, height, across, width, height * count == tile.shape[ROW])

    def _rows_to_copy(self, op: ir.Op) -> dict[int, Val]:
        """The array's row for each of a lane's steps down its band. A lane finds one row's number, and tells
        those that copy the row."""
        code, band, lanes, rows = self.code, self._band(op), self.program.target.lanes, {}
        for done in range(0, band.height, lanes):
            with self.gpu.each_lane():
                [number] = self.gpu.run(op.regions[0], self.gpu.wide(band.top + done + self.gpu.lane))
            number = code.cast("trunc", code.value(code.clamp(number, -1, 2**31 - 1)), "i32")
            for down in range(done, min(band.height, done + lanes), lanes // band.across):
                rows[down] = self.gpu.shuffle_word(number, self.gpu.lane // band.across + (down - done))
        return rows

    def op_copy_rows(self, op: ir.Op, target: SharedArray, source: Strided, col: Val) -> None:
        code, band, size, pieces = self.code, self._band(op), source.dtype.itemsize, []
        top, left = band.top + self.gpu.lane // band.across, self.gpu.lane % band.across * band.width
        at = code.resize(code.clamp(col, -MAX_COORDINATE, MAX_COORDINATE), "i32") + left
        start = code.offset(source.base, code.resize(at, "i64", signed=True) * size)
        writer, (height, length) = (
            Cursor(target, (0, 0), (top, left)),
            (code.resize(n, "i32") for n in source.shape),
        )
        for down, row in (self.gathered_rows.get(op) or self._rows_to_copy(op)).items():
            exists = band.is_whole or code.compare("ult", top + down, target.fixed_shape[ROW])
            address = code.offset(start, source.offset(ROW, self.gpu.wide(row)))
            for right in range(0, target.fixed_shape[COL], band.across * band.width):
                tests = exists, code.compare("ult", row, height), code.compare("ult", at + right, length)
                ends = writer.address(down, right), code.offset(address, right * size)
                pieces.append(Unit(*ends, code.value(code.all(*tests)), exists))
        self.copy_units(pieces, op.attrs["unit"])

    def copy_units(self, pieces: list[Unit], size: int, through_l1: bool = False) -> None:
        """Copies `size` bytes for each piece, or writes zeros. A batch's loads precede its stores."""
        code = self.code
        if size == CHUNK_BYTES:
            for target, source, inside, exists in pieces:
                with code.when(exists):
                    self.copy_chunk(target, source, code.select(inside, code.const("i32", size), 0))
            return
        dtype = unsigned(8 * size)
        for batch in (pieces[i : i + 2 * _BATCH] for i in range(0, len(pieces), 2 * _BATCH)):
            values = [self.gpu.read_element(dtype, piece.source, piece.inside) for piece in batch]
            for piece, value in zip(batch, values):
                self.gpu.write_element(value, dtype, piece.target, piece.exists)

    def _copy_chunks(self, target: SharedArray, source: Strided, corner: Corner, inside: bool) -> None:
        code, size = self.code, source.dtype.itemsize
        for pieces in self._batches(target, source, corner, CHUNK_BYTES // size):
            for writer, reader, down, exists in pieces:
                length: Index = CHUNK_BYTES
                if not inside:
                    left = code.clamp(source.shape[COL] - reader.at[COL], 0, CHUNK_BYTES // size)
                    length = code.select(
                        reader.inside(down, 0), code.value(code.resize(left * size, "i32")), 0
                    )
                with code.when(exists):
                    self.copy_chunk(writer.address(down, 0), reader.address(down, 0), length)

    def _copy_elements(self, target: SharedArray, source: Strided, corner: Corner) -> None:
        for pieces in self._batches(target, source, corner, 1):
            values = [
                self.gpu.read_element(
                    source.dtype, reader.address(down, 0), self.code.all(exists, reader.inside(down, 0))
                )
                for _, reader, down, exists in pieces
            ]
            for (writer, _, down, exists), value in zip(pieces, values):
                self.gpu.write_element(value, target.dtype, writer.address(down, 0), exists)
