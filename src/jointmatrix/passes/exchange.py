"""Moves a matrix between sub-groups, through shared memory. `synchronize` adds the barriers.

buffer [padded]     shared memory that is used from here to its last use. With `padded`, places that
                    nobody wrote may be read, into the padding of a part.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from jointmatrix import ir
from jointmatrix.compiler.matrices import flipped
from jointmatrix.compiler.scalars import container
from jointmatrix.dtypes import DType, int64
from jointmatrix.ir.rewriting import Index, Int, Operand, Rewriter
from jointmatrix.isa.layouts import COL, ROW, Shape
from jointmatrix.passes.partition import WHOLE, Share, Split, SubgroupGrid
from jointmatrix.passes.stage import SWIZZLE_ROWS, shared_tile

_SLAB = 8  # the columns that one sub-group reduces at once
_COLUMN_UNIT = 32  # `columns` can cut any accumulator at its multiples without a shuffle


class Exchange(Rewriter):
    """A matrix of the new program is one sub-group's part. `most_bytes` bounds a buffer."""

    def __init__(self, program: ir.Program, grid: SubgroupGrid, most_bytes: int) -> None:
        super().__init__(program)
        self.grid, self.most_bytes = grid, most_bytes
        self.number = self.int(self.make("subgroup_id", ir.Scalar(int64)))

    def place(self, share: Share) -> Index:
        """Which of an axis's parts this sub-group holds."""
        if self.grid.count(share) == 1:
            return 0
        return {"rows": self.number // self.grid.cols, "cols": self.number % self.grid.cols}.get(
            share or "", self.number
        )

    def corner(self, split: Split, shape: Shape) -> list[Index]:
        shares, part = self.grid.fitted(split, shape), self.grid.part(split, shape)
        return [self.place(share) * side for share, side in zip(shares, part)]

    def part_type(self, kind: ir.Matrix, split: Split) -> ir.Matrix:
        return replace(kind, shape=self.grid.part(split, kind.shape))

    def is_first_holder(self, split: Split, shape: Shape) -> Int | None:
        """None if no two sub-groups hold the same part."""
        shares = self.grid.fitted(split, shape)
        if prod(map(self.grid.count, shares)) == self.grid.size:
            return None
        idle: Share = "cols" if "rows" in shares else "rows" if "cols" in shares else "all"
        return self.int(self.place(idle)).equals(0)

    def only_if(self, condition: Int | None, action: Callable[[], object]) -> None:
        """Only some sub-groups take this branch, so no barrier may go into it."""
        if condition is None:
            action()
            return
        regions = [ir.Region(), ir.Region()]
        with self.inside(regions[0]):
            action()
        self.effect("if", condition, regions=regions, divergent=True)

    def map(
        self, dtype: DType, function: Callable[..., Operand], *matrices: ir.Value, use: str | None = None
    ) -> ir.Value:
        """`function` takes an element of each matrix, then its row and column."""
        types = [*(ir.Scalar(x.type.dtype) for x in matrices), ir.Scalar(int64), ir.Scalar(int64)]
        body, kind = self.build(types, lambda *params: [function(*params)]), matrices[0].type
        result = ir.Matrix(dtype, kind.shape, use or kind.use)
        return self.make("apply", result, *matrices, regions=[body], shape=kind.shape)

    def _bitcast(self, matrix: ir.Value, dtype: DType) -> ir.Value:
        return self.map(dtype, lambda x, *_: self.make("bitcast", ir.Scalar(dtype), x), matrix)

    def move(
        self, part: ir.Value, kind: ir.Matrix, source: Split, target: Split, at_once: bool = False
    ) -> ir.Value:
        """The part under `target` of a matrix of type `kind`. Only `source`'s first holders are asked. A
        large one goes in pieces, unless `at_once`."""
        if kind.dtype.bits < 8:
            byte = container(kind.dtype)
            moved = self.move(self._bitcast(part, byte), replace(kind, dtype=byte), source, target)
            return self._bitcast(moved, kind.dtype)
        written, read = (self.grid.extent(split, kind.shape) for split in (source, target))
        whole = replace(kind, shape=(max(written[ROW], read[ROW]), max(written[COL], read[COL])))
        axis = ROW if kind.shape[COL] == 1 or (kind.use == "b" and kind.shape[ROW] > 1) else COL
        room = shared_tile(whole, axis)
        if 1 in kind.shape:
            room = replace(room, storage=(1, room.storage[1]))
        result_type, padded = self.part_type(kind, target), whole.shape != written
        writer = self.is_first_holder(source, kind.shape)
        start, end = (self.corner(split, kind.shape) for split in (source, target))
        runs = self.most_bytes // (room.storage_bytes // room.storage[0]) // SWIZZLE_ROWS * SWIZZLE_ROWS
        if room.storage[0] <= max(runs, SWIZZLE_ROWS) or at_once:
            buffer = self.make("buffer", room, padded=padded)
            self.only_if(writer, lambda: self.effect("store", buffer, part, *start, writes=buffer))
            return self.make("load", result_type, buffer, *end)

        runs = max(runs, SWIZZLE_ROWS)
        buffer = self.make("buffer", replace(room, storage=(runs, room.storage[1])), padded=True)

        def round_trip(first: ir.Value, result: ir.Value) -> list[ir.Value]:
            """Moves the runs from `first` on."""
            here, there = (
                [x - self.int(first) if i != axis else x for i, x in enumerate(at)] for at in (start, end)
            )
            self.only_if(
                writer, lambda: self.effect("store", buffer, part, *here, writes=buffer, checked=True)
            )

            def choose(new: ir.Value, old: ir.Value, *at: ir.Value) -> ir.Value:
                run = self.int(at[1 - axis]) + there[1 - axis]
                return self.make("select", new.type, (run >= 0) & (run < runs), new, old)

            fetched = self.make("load", result_type, buffer, *there, checked=True)
            return [self.map(kind.dtype, choose, fetched, result)]

        zero = self.make("const", ir.Scalar(kind.dtype), value=0.0 if kind.dtype.is_float else 0)
        return self.loop((0, room.storage[0], runs), [self.make("fill", result_type, zero)], round_trip)[0]

    def reduce_across(self, part: ir.Value, kind: ir.Matrix, split: Split, how: str, axis: int) -> ir.Value:
        """Reduces along an axis that is split, where the other is whole. Every sub-group gets the result.

        A float sum must keep its order, so the whole matrix goes through shared memory, some columns at a
        time, and each sub-group then folds a slab of them.
        """
        if axis == COL:
            turned = self.make("flip", flipped(part.type), part)
            result = self.reduce_across(turned, flipped(kind), (split[1], split[0]), how, ROW)
            return self.make("flip", flipped(result.type), result)
        (rows, cols), (height, _), top = (
            kind.shape,
            self.grid.extent(split, kind.shape),
            self.corner(split, kind.shape)[ROW],
        )
        row_type = replace(kind, shape=(1, cols))
        if height == rows and not (how == "add" and kind.dtype.is_float):
            part = self.make("reduce", row_type, part, kind=how, axis=ROW)
            rows = height = self.grid.count(split[ROW])
            top = self.place(split[ROW])
        widest = self.most_bytes // (height * kind.dtype.itemsize) // _COLUMN_UNIT * _COLUMN_UNIT
        width, slab = min(cols, max(widest, _COLUMN_UNIT)), min(_SLAB, cols)
        # Columns that `pack` left, or a float64's K, need not be a multiple of a slab.
        lines = self.make(
            "buffer",
            shared_tile(replace(kind, shape=(height, width + -width % slab)), COL),
            padded=width % slab != 0 or cols % slab != 0,
        )
        results = self.make(
            "buffer", ir.Shared(kind.dtype, (1, cols + -cols % (2 * _SLAB)), (0, 1)), padded=False
        )
        for left in range(0, cols, width):
            count = min(width, cols - left)
            piece = part
            if count < cols:
                piece = self.make(
                    "columns", replace(part.type, shape=(part.type.shape[ROW], count)), part, start=left
                )
            self.only_if(
                self.is_first_holder(split, kind.shape),
                lambda: self.effect("store", lines, piece, top, 0, writes=lines),
            )

            def fold(col: ir.Value) -> None:
                column = self.make("load", replace(kind, shape=(rows, slab)), lines, 0, col)
                total = self.make("reduce", replace(kind, shape=(1, slab)), column, kind=how, axis=ROW)
                self.effect("store", results, total, 0, self.int(col) + left, writes=results)

            self.loop(
                (self.number * slab, count, self.grid.size * slab), [], fold, divergent=True, rolled=True
            )
        return self.make("load", self.part_type(row_type, WHOLE), results, 0, 0)

    def once(self, action: Callable[[], list[ir.Value]], result: ir.Scalar | None) -> list[ir.Value]:
        """The first sub-group does `action`, and with `result` tells the others the scalar that it gave."""
        first = self.is_first_holder(WHOLE, (1, 1))
        if first is None:
            return action()
        if result is None:
            self.only_if(first, action)
            return []
        cell = self.make("buffer", ir.Shared(result.dtype, (1,), (0,)), padded=False)
        self.only_if(first, lambda: self.effect("set", cell, *action(), 0, writes=cell))
        return [self.make("get", result, cell, 0)]
