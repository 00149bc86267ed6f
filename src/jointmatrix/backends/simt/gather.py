"""`gather`: each lane fills the same 16-byte chunks of a few rows.

Locating a row or a column takes divisions, so lanes that need the same ones share that work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import gcd
from typing import TYPE_CHECKING, NamedTuple

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Condition, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.simt.copies import Unit
from jointmatrix.backends.simt.part import Part
from jointmatrix.backends.simt.shared import SharedArray
from jointmatrix.backends.simt.tiles import Cursor
from jointmatrix.ir.analysis import defined_in, inputs
from jointmatrix.ir.patches import SMALL_REACH
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, LEAST_COPIED_BYTES, PANEL_BYTES, ROW

if TYPE_CHECKING:
    from jointmatrix.backends.simt.lowering import GpuLowering

_LOADS_IN_FLIGHT = 32
_HALF = 16  # bits of a mask, for each axis of the image
_NEVER = 1 << SMALL_REACH + 1  # every row's mask has this bit

# What a row or a column adds to the address, and then to each index; or in a small window, its mask.
Position = Sequence[Val]


class _Lanes(NamedTuple):
    """How they cover the tile: `pitch` rows of `across` chunks at a time."""

    top: Val
    left: Val
    pitch: int
    across: int
    run: int  # the elements that are read at once
    is_copied: bool  # a run goes to shared memory without passing through registers


class Gather(Part):
    def __init__(self, gpu: GpuLowering) -> None:
        super().__init__(gpu)
        self.found_rows: dict[ir.Op, list[Position]] = {}

    def _lanes(self, op: ir.Op) -> _Lanes:
        workers = self.program.options.workers if op.attrs.get("by_producers") else 0
        first, tile = (workers or 0) * self.program.target.lanes, op.operands[0].type
        thread, threads, width = (
            self.gpu.thread - first,
            self.gpu.threads - first,
            CHUNK_BYTES // tile.dtype.itemsize,
        )
        across = gcd(tile.shape[COL] // width, threads, PANEL_BYTES // CHUNK_BYTES)
        pitch = threads // across
        if op.attrs["run"] * tile.dtype.itemsize >= LEAST_COPIED_BYTES:
            return _Lanes(thread // across, thread % across * width, pitch, across, op.attrs["run"], True)
        # With so few channels, the same tap of neighbouring pixels lies in few cache lines.
        return _Lanes(thread % pitch, thread // pitch * width, pitch, across, 1, False)

    @contextmanager
    def rows_found_before(self, loop: ir.Op) -> Iterator[None]:
        """Those that do not change in the loop. LLVM would not move their shuffles out of it."""
        outer, self.found_rows = self.found_rows, dict(self.found_rows)
        for op in (op for op in loop.regions[0].walk() if op.name == "gather" and op not in outer):
            if (needed := _invariant_inputs(loop, op)) is not None:
                self.gpu.run(ir.Region(ops=needed))
                self.found_rows[op] = self._rows(op, self.gpu.values[op.operands[1]])
        yield
        self.found_rows = outer

    def op_gather(self, op: ir.Op, target: SharedArray, source: Strided) -> None:
        code, lanes, (rows, cols) = self.code, self._lanes(op), target.fixed_shape
        writer, places = Cursor(target, (0, 0), lanes[:2]), self.found_rows.get(op) or self._rows(op, source)
        size, locate, chunks = source.dtype.itemsize, partial(self._column, op, source), []
        runs = range(0, CHUNK_BYTES // size, lanes.run)
        # Neighbouring rows copy a chunk's runs in different orders, and so write to different banks.
        starts = [lanes.top * lanes.run % runs.stop ^ j if lanes.is_copied else j for j in runs]
        self.gpu.sync_lanes()
        for right in range(0, cols, lanes.across * runs.stop):
            if lanes.is_copied:
                columns = [locate(lanes.left + right + j) for j in starts]
            else:
                columns = self._shared_out(locate, lanes.left + right, runs, gcd(lanes.pitch, runs.stop))
            for down, row in zip(range(0, rows, lanes.pitch), places):
                exists = down + lanes.pitch <= rows or code.compare("ult", lanes.top + down, rows)
                start, chunk = code.offset(source.base, row[0]), writer.address(down, right)
                chunks.append(pieces := list[Unit]())
                for j, column in zip(starts, columns):
                    ends = (
                        code.offset(chunk, j * size),
                        code.offset(start, code.resize(column[0], "i64", True)),
                    )
                    pieces.append(Unit(*ends, self._inside(op, source, row, column), exists))
                if len(chunks) * len(columns) >= _LOADS_IN_FLIGHT:
                    self._fill(op, chunks, source, lanes)
        self._fill(op, chunks, source, lanes)

    def _fill(self, op: ir.Op, chunks: list[list[Unit]], source: Strided, lanes: _Lanes) -> None:
        """Empties the list. All its loads precede its stores."""
        code, gpu = self.code, self.gpu
        if lanes.is_copied:
            gpu.copies.copy_units(
                [x for chunk in chunks for x in chunk],
                lanes.run * source.dtype.itemsize,
                op.attrs["through_l1"],
            )
        else:
            loaded = [[gpu.read_element(source.dtype, x.source, x.inside) for x in chunk] for chunk in chunks]
            for (piece, *_), elements in zip(chunks, loaded):
                with code.when(piece.exists):
                    code.store(code.pack(gpu.words(elements)), piece.target, CHUNK_BYTES)
        chunks.clear()

    def _shared_out(
        self, locate: Callable[[Val], Position], first: Val, steps: range, sharers: int
    ) -> list[Position]:
        """The places at these steps from `first`, which is the same in so many neighbouring lanes."""
        if min(sharers, len(steps)) == 1:
            return [locate(first + step) for step in steps]
        gpu, places = self.gpu, list[Position]()
        for done in range(0, len(steps), sharers):
            mine = locate(first + (gpu.lane % sharers + done) * steps.step)
            for lane in ((gpu.lane & -sharers) + i for i in range(min(sharers, len(steps) - done))):
                places.append([x if x.text == "0" else gpu.shuffle(x, lane) for x in mine])
        return places

    def _rows(self, op: ir.Op, source: Strided) -> list[Position]:
        lanes = self._lanes(op)
        steps = range(0, op.operands[0].type.shape[ROW], lanes.pitch)
        return self._shared_out(
            partial(self._row, op, source), lanes.top, steps, lanes.across if lanes.is_copied else 1
        )

    # In a small window, a row's mask has a bit for each line and each column of the window that is outside
    # the image. A column's has the two bits of its own tap. So one instruction tests an element.

    def _inside(self, op: ir.Op, source: Strided, row: Position, column: Position) -> Val:
        if op.attrs["small"]:
            return self.code.value(self.code.compare("eq", row[1] & column[1], 0), "i1")
        tests = (self._has(source, axis, i + j) for axis, (i, j) in enumerate(zip(row[1:], column[1:])))
        return self.code.value(self.code.all(*tests), "i1")

    def _has(self, source: Strided, axis: int, index: Val) -> Condition:
        return self.code.compare("ult", index, self.code.resize(source.shape[axis], "i32"))

    def _row(self, op: ir.Op, source: Strided, position: Val) -> Position:
        code, (indices, offset) = self.code, self.gpu.locate(op.regions[0], source, position)
        if not op.attrs["small"]:
            return offset, *indices

        def inside(axis: int) -> Val:
            ends = 0 - indices[axis], code.resize(source.shape[axis], "i32") - indices[axis]
            low, high = (code.const("i32", 1) << code.clamp(x, 0, SMALL_REACH + 1) for x in ends)
            return high - low

        return offset, code.select(self._has(source, 0, indices[0]), inside(1) | inside(2) << _HALF, 0) ^ -1

    def _column(self, op: ir.Op, source: Strided, position: Val) -> Position:
        code, (indices, offset) = self.code, self.gpu.locate(op.regions[1], source, position)
        if not op.attrs["small"]:
            return offset, *indices
        bits = code.const("i32", 1) << indices[1] | code.const("i32", 1 << _HALF) << indices[2]
        return code.cast("trunc", offset, "i32"), code.select(self._has(source, 3, indices[3]), bits, _NEVER)


def _invariant_inputs(loop: ir.Op, gather: ir.Op) -> list[ir.Op] | None:
    """The loop's operations that a gather's rows need, if all are arithmetic on values from outside it."""
    region, within = gather.regions[0], defined_in(loop) - defined_in(gather)
    wanted, needed = {gather.operands[1], *region.yields, *(x for op in region.ops for x in inputs(op))}, []
    for op in reversed([*loop.regions[0].walk()]):
        if op.name in (*ir.ARITHMETIC, "size") and not (within & wanted).isdisjoint(op.results):
            wanted = wanted - {*op.results} | {*op.operands}
            needed.append(op)
    return None if wanted & within else needed[::-1]
