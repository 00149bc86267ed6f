"""`gather`: each lane fills the same 16-byte chunks of a few rows, so it locates few rows and few columns."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Condition, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.simt.copies import Unit
from jointmatrix.backends.simt.part import Part
from jointmatrix.backends.simt.shared import SharedArray
from jointmatrix.backends.simt.tiles import Cursor
from jointmatrix.ir.patches import SMALL_REACH
from jointmatrix.isa.layouts import CHUNK_BYTES, LEAST_COPIED_BYTES, PANEL_BYTES

_LOADS_IN_FLIGHT = 32
_HALF = 16  # bits of a mask, for each axis of the image
_NEVER = 1 << SMALL_REACH + 1  # every row's mask has this bit


class _Place(NamedTuple):
    """What a row or a column adds to the indices and to the address."""

    indices: list[Val]
    offset: Val
    mask: Val | None = None


class Gather(Part):
    def op_gather(self, op: ir.Op, target: SharedArray, source: Strided) -> None:
        code, gpu, (rows, cols), run = self.code, self.gpu, target.fixed_shape, op.attrs["run"]
        workers = self.program.options.workers if op.attrs.get("by_producers") else 0
        first = (workers or 0) * self.program.target.lanes
        thread, threads, size = gpu.thread - first, gpu.threads - first, source.dtype.itemsize
        run = run if run * size >= LEAST_COPIED_BYTES else 1
        width, by_units = CHUNK_BYTES // size, run * size >= LEAST_COPIED_BYTES
        across = gcd(cols // width, threads, PANEL_BYTES // CHUNK_BYTES)
        pitch = threads // across
        # Neighbours in a row are read at once only by whole chunks. Otherwise neighbouring pixels are nearer.
        top, left = (thread // across, thread % across) if run == width else (thread % pitch, thread // pitch)
        left *= width

        is_inside = self._by_masks if op.attrs.get("small") else self._by_indices(source)
        writer, chunks = Cursor(target, (0, 0), (top, left)), []
        places = {down: self._row(op, source, top + down) for down in range(0, rows, pitch)}
        gpu.sync_lanes()
        for right in range(0, cols, across * width):
            columns = [(j, self._column(op, source, left + (right + j))) for j in range(0, width, run)]
            for down, row in places.items():
                exists = down + pitch <= rows or code.compare("ult", top + down, rows)
                start, chunk = code.offset(source.base, row.offset), writer.address(down, right)
                ends = ((code.offset(chunk, j * size), code.offset(start, x.offset), x) for j, x in columns)
                chunks.append([Unit(to, of, is_inside(row, x), exists) for to, of, x in ends])
                if len(chunks) * width // run >= _LOADS_IN_FLIGHT:
                    self._fill(chunks, source, run * size, by_units)
        self._fill(chunks, source, run * size, by_units)

    def _fill(self, chunks: list[list[Unit]], source: Strided, unit: int, by_units: bool) -> None:
        """Empties the list. All its loads precede its stores."""
        code, gpu = self.code, self.gpu
        if by_units:
            gpu.copies.copy_units([piece for chunk in chunks for piece in chunk], unit)
        else:
            loaded = [[gpu.read_element(source.dtype, x.source, x.inside) for x in chunk] for chunk in chunks]
            for (piece, *_), elements in zip(chunks, loaded):
                with code.when(piece.exists):
                    code.store(code.pack(gpu.words(elements)), piece.target, CHUNK_BYTES)
        chunks.clear()

    def _by_indices(self, source: Strided) -> Callable[[_Place, _Place], Val]:
        code = self.code
        sizes = [code.resize(size, "i32") for size in source.shape]

        def is_inside(row: _Place, column: _Place) -> Val:
            tests = (code.compare("ult", i + j, n) for i, j, n in zip(row.indices, column.indices, sizes))
            return code.value(code.all(*tests), "i1")

        return is_inside

    # In a small window, a row's mask has a bit for each line and each column of the window that is outside
    # the image. A column's has the two bits of its own tap. So one instruction tests an element.

    def _by_masks(self, row: _Place, column: _Place) -> Val:
        assert row.mask is not None and column.mask is not None
        return self.code.value(self.code.compare("eq", row.mask & column.mask, 0), "i1")

    def _has(self, source: Strided, axis: int, index: Val) -> Condition:
        return self.code.compare("ult", index, self.code.resize(source.shape[axis], "i32"))

    def _row(self, op: ir.Op, source: Strided, position: Val) -> _Place:
        code, (indices, offset) = self.code, self.gpu.locate(op.regions[0], source, position)
        if not op.attrs.get("small"):
            return _Place(indices, offset)

        def inside(axis: int) -> Val:
            ends = 0 - indices[axis], code.resize(source.shape[axis], "i32") - indices[axis]
            low, high = (code.const("i32", 1) << code.clamp(x, 0, SMALL_REACH + 1) for x in ends)
            return high - low

        mask = code.select(self._has(source, 0, indices[0]), inside(1) | inside(2) << _HALF, 0) ^ -1
        return _Place(indices, offset, mask)

    def _column(self, op: ir.Op, source: Strided, position: Val) -> _Place:
        code = self.code
        if not op.attrs.get("small"):
            return _Place(*self.gpu.locate(op.regions[1], source, position))
        indices = self.gpu.run(op.regions[1], position)
        offset = sum(i * code.resize(stride, "i32") for i, stride in zip(indices[1:], source.strides[1:]))
        bits = code.const("i32", 1) << indices[1] | code.const("i32", 1 << _HALF) << indices[2]
        mask = code.select(self._has(source, 3, indices[3]), bits, _NEVER)
        return _Place(indices, code.value(code.resize(offset, "i64", signed=True)), mask)
