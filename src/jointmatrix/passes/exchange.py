"""Moves a matrix between sub-groups, through shared memory. `synchronize` adds the barriers.

buffer [padded]     shared memory that is used from here to its last use. With `padded`, places that
                    nobody wrote may be read, into the padding of a part.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from jointmatrix import ir
from jointmatrix.dtypes import DType, int64
from jointmatrix.frontend.scalars import container
from jointmatrix.ir.rewriting import Index, Int, Operand, Rewriter
from jointmatrix.isa.layouts import COL, ROW, Shape
from jointmatrix.passes.partition import WHOLE, Share, Split, SubgroupGrid
from jointmatrix.passes.stage import SWIZZLE_ROWS, shared_tile

_PIECE_UNIT = 32  # of the pieces of a buffer's rows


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
        self,
        part: ir.Value,
        kind: ir.Matrix,
        source: Split,
        target: Split,
        at_once: bool = False,
        columns: range | None = None,
    ) -> ir.Value:
        """The part under `target` of a matrix of type `kind`, or of some of its `columns`. Only `source`'s
        first holders are asked. A large one goes in pieces, unless `at_once`."""
        if kind.dtype.bits < 8:
            byte = replace(kind, dtype=container(kind.dtype))
            moved = self.move(self._bitcast(part, byte.dtype), byte, source, target, columns=columns)
            return self._bitcast(moved, kind.dtype)
        columns = columns or range(kind.shape[COL])
        wanted = replace(kind, shape=(kind.shape[ROW], len(columns)))
        written, read = self.grid.extent(source, kind.shape), self.grid.extent(target, wanted.shape)
        whole = replace(
            kind, shape=(max(written[ROW], read[ROW]), max(written[COL], columns.start + read[COL]))
        )
        axis = ROW if kind.shape[COL] == 1 or (kind.use == "b" and kind.shape[ROW] > 1) else COL
        room = shared_tile(whole, axis)
        if whole.shape[1 - axis] < SWIZZLE_ROWS and not at_once:
            room = replace(room, storage=(whole.shape[1 - axis], room.storage[1]))
        result_type, padded = self.part_type(wanted, target), whole.shape != written
        writer = self.is_first_holder(source, kind.shape)
        start, end = self.corner(source, kind.shape), self.corner(target, wanted.shape)
        end[COL] += columns.start
        if room.storage_bytes <= self.most_bytes or at_once:
            buffer = self.make("buffer", room, padded=padded)
            self.only_if(writer, lambda: self.effect("store", buffer, part, *start, writes=buffer))
            return self.make("load", result_type, buffer, *end, **{"checked": True} if columns.start else {})

        # A piece is some of the buffer's rows; or, if they are long, a range of each.
        cut = int(SWIZZLE_ROWS * room.storage[1] * kind.dtype.itemsize > self.most_bytes)
        along, unit = room.axes.index(cut), _PIECE_UNIT if cut else SWIZZLE_ROWS
        length = max(self.most_bytes // (room.storage_bytes // room.storage[cut]) // unit, 1) * unit
        storage = (room.storage[0], length) if cut else (length, room.storage[1])
        buffer = self.make("buffer", replace(room, storage=storage), padded=True)

        def round_trip(first: ir.Value, result: ir.Value) -> list[ir.Value]:
            """Moves the piece from `first` on."""
            here, there = (
                [x - self.int(first) if i == along else x for i, x in enumerate(at)] for at in (start, end)
            )
            self.only_if(
                writer, lambda: self.effect("store", buffer, part, *here, writes=buffer, checked=True)
            )

            def choose(new: ir.Value, old: ir.Value, *at: ir.Value) -> ir.Value:
                place = self.int(at[along]) + there[along]
                return self.make("select", new.type, (place >= 0) & (place < length), new, old)

            fetched = self.make("load", result_type, buffer, *there, checked=True)
            return [self.map(kind.dtype, choose, fetched, result)]

        zero = self.make("const", ir.Scalar(kind.dtype), value=0.0 if kind.dtype.is_float else 0)
        bounds = 0, room.storage[cut], length
        return self.loop(bounds, [self.make("fill", result_type, zero)], round_trip, rolled=True)[0]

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
