"""Gives matrices their places in scratch memory, and reuses a place once its matrix is dead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.backends.cpu import transfer
from jointmatrix.backends.cpu.matrices import HEIGHT_STEP, Buffer, Extent, Tile, Window, row_pitch
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.llvm.lowering import ScalarVariable
from jointmatrix.dtypes import DType


class Storage:
    """One sub-group's tiles."""

    def __init__(self, code: VectorBuilder, base: Val) -> None:
        self.code, self.base = code, base
        self.size = 0
        self.buffers: list[Buffer] = []
        self.busy: set[Buffer | None] = set()  # what the operation at hand must leave alone

    def new(self, dtype: DType, shape: tuple[int, int], extent: Extent) -> Tile:
        pitch = row_pitch(shape[1] * dtype.itemsize, self.code.isa)
        size = (shape[0] + HEIGHT_STEP - 1) * pitch
        buffer = next((x for x in self.buffers if x.size == size and x not in self.busy), None)
        if buffer is None:
            buffer = Buffer(self.size, size)
            self.buffers.append(buffer)
            self.size += size
        self.busy.add(buffer)
        return self.place(Tile(dtype, shape, extent, buffer, self.base, pitch))

    def place(self, tile: Tile) -> Tile:
        """The tile with an address that is computed here, and so valid here."""
        return replace(tile, base=self.code.offset(self.base, tile.buffer.offset))

    def read(self, window: Window, like: Tile | ir.Matrix) -> Tile:
        tile = self.new(like.dtype, like.shape, window.extent)
        self.fill(tile, window)
        return tile

    def fill(self, tile: Tile, window: Window) -> None:
        transfer.read(self.code, window, tile.base, transfer.tile_layout(self.code, tile), window.extent)

    def assign(self, pairs: Sequence[tuple[MatrixVariable, Tile]]) -> None:
        """Assigns all at once: a value that lies in another variable's place is first put aside."""
        moves = [(variable.tile, value) for variable, value in pairs if variable.tile.buffer != value.buffer]
        overwritten = {target.buffer for target, _ in moves}
        self.busy.update(tile.buffer for variable, value in pairs for tile in (variable.tile, value))
        sources = [self.read(x.window(), x) if x.buffer in overwritten else x for _, x in moves]
        for (target, _), source in zip(moves, sources):
            self.fill(self.place(target), source.window())
        for variable, value in pairs:
            variable.resize(value.extent)


class MatrixVariable:
    """Has no place until its first value comes, and takes that value's place if it can."""

    tile: Tile

    def __init__(self, storage: Storage, taken: set[Buffer | None], trimmed: bool) -> None:
        self.storage = storage
        self.taken = taken  # by matrices that outlive the branch or loop, and by its other variables
        self.extent = [ScalarVariable(storage.code, "i64") for _ in range(2)] if trimmed else []

    def settle(self, first: Tile) -> None:
        if not hasattr(self, "tile"):
            self.storage.busy |= self.taken
            shared = first.buffer in self.taken
            self.tile = self.storage.new(first.dtype, first.shape, first.shape) if shared else first
            self.taken.add(self.tile.buffer)

    def resize(self, extent: Extent) -> None:
        for variable, size in zip(self.extent, extent):
            variable.write(size)

    def read(self) -> Tile:
        extent = (self.extent[0].read(), self.extent[1].read()) if self.extent else self.tile.shape
        return self.storage.place(replace(self.tile, extent=extent))

    def write(self, value: Tile) -> None:
        self.settle(value)
        self.storage.assign([(self, value)])
