"""Spreads a work-group kernel over sub-groups: each matrix shrinks to one sub-group's part.

Every sub-group computes every scalar, and so all take the same branches. What may happen only once, or
could give two sub-groups two answers, is left to the first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.dtypes import int64
from jointmatrix.frontend.matrices import MAX_SIDE, flipped
from jointmatrix.ir.analysis import CONTROL, Graph, carried, is_matrix, nested
from jointmatrix.ir.rewriting import Int, Operand
from jointmatrix.isa.layouts import COL, ROW, Shape
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.exchange import Exchange
from jointmatrix.passes.folds import fold_across
from jointmatrix.passes.partition import MAD_SPLITS, WHOLE, Partition, Split, SubgroupGrid, across, whole_axis
from jointmatrix.passes.stage import shared_tile


class _Distribute(Exchange):
    def __init__(
        self, partition: Partition, grid: SubgroupGrid, written: Collection[ir.Value], most_bytes: int
    ) -> None:
        super().__init__(partition.graph.program, grid, most_bytes)
        self.partition, self.written = partition, written
        self.graph: Graph = partition.graph
        self.parts: dict[tuple[ir.Value, Split], ir.Value] = {}
        self.wanted: dict[ir.Value, dict[Split, None]] = defaultdict(dict)  # by the matrix's users
        self.by_lane = False
        for op in self.graph.ops:
            for value, split in self._demands(op):
                self.wanted[value][grid.fitted(split, value.type.shape)] = None

    def _working_split(self, op: ir.Op) -> Split:
        """The one in which an operation takes its matrices."""
        split, axis = self.partition.split(op), whole_axis(op)
        if op.name == "flip":
            return split[1], split[0]
        if axis is None or not self.grid.fitted(split, op.operands[0].type.shape)[axis]:
            return split
        is_one_way = self.grid.count(split[1 - axis]) == 1
        is_long = op.name == "scan" and op.operands[0].type.shape[axis] > MAX_SIDE
        return (
            split
            if op.name == "columns" or (is_one_way and (op.name == "reduce" or is_long))
            else across(axis)
        )

    def _demands(self, op: ir.Op) -> list[tuple[ir.Value, Split]]:
        if op.name in CONTROL:
            return [(x, self.partition.split(y)) for x, y in carried(op) if is_matrix(x) and y in op.results]
        if op.name == "mad":
            return [*zip(op.operands, MAD_SPLITS)]
        return [(x, self._working_split(op)) for x in op.operands if is_matrix(x)]

    def define(self, value: ir.Value, part: ir.Value, split: Split) -> None:
        """`part` is this sub-group's under `split`. The other splits that users want are made here, once."""
        split = self.grid.fitted(split, value.type.shape)
        for target in self.wanted[value]:
            is_b = value.type.use == "b" and target == self._operand_split(value)  # read from shared memory
            moved = part if target == split else self.move(part, value.type, split, target, at_once=is_b)
            self.parts[value, target] = moved

    def part(self, value: ir.Value, split: Split) -> ir.Value:
        if not is_matrix(value):
            return self[value]
        return self.parts[value, self.grid.fitted(split, value.type.shape)]

    def visit(self, op: ir.Op) -> Sequence[Operand] | None:
        if self.by_lane:
            return self.copy(op)
        if op.name in CONTROL:
            self._control(op)
            return None
        if op.name in ("set", "atomic", "prefetch") or (op.name == "get" and self._is_written(op)):
            is_used = op.results and self.graph.users[op.results[0]]
            return self.once(lambda: self.copy(op), op.results[0].type if is_used else None) or None
        if op.name == "stage":
            return [self._stage(op)]
        if not any(map(is_matrix, op.operands + op.results)):
            return self.copy(op)
        getattr(self, "_" + op.name, self._local)(op)
        return None

    def _control(self, op: ir.Op) -> None:
        count = len(op.results)
        splits = [self.partition.split(x) if is_matrix(x) else across(COL) for x in op.results]
        types = [self.part_type(x.type, s) if is_matrix(x) else x.type for x, s in zip(op.results, splits)]

        def parts(values: list[ir.Value]) -> list[ir.Value]:
            own = len(values) - count
            return [self[x] for x in values[:own]] + [*map(self.part, values[own:], splits)]

        def bind(olds: Sequence[ir.Value], news: Sequence[ir.Value]) -> None:
            for old, new, split in zip(olds[::-1], news[::-1], splits[::-1] + len(olds) * [across(COL)]):
                self.define(old, new, split) if is_matrix(old) else self.values.update({old: new})

        def convert(region: ir.Region) -> ir.Region:
            def body(*params: ir.Value) -> list[ir.Value]:
                bind(region.params, params)
                self.run_ops(region.ops)
                return parts(region.yields)

            own = [x.type for x in region.params[: len(region.params) - count]]
            return self.build(own + types if op.name != "if" else [], body)

        operands = parts(op.operands) if op.name != "if" else [self[op.operands[0]]]
        bind(
            op.results, self.emit(op.name, types, *operands, regions=[*map(convert, op.regions)], **op.attrs)
        )

    # Memory

    def _is_written(self, op: ir.Op) -> bool:
        return any(x in self.written for x in self.graph.arrays(op.operands[0]))

    def _stage(self, op: ir.Op) -> ir.Value:
        """An operand's tile grows to hold the padding of its parts."""
        tile, (load,) = op.results[0].type, self.graph.users[op.results[0]]
        if split := self._operand_split(matrix := load.results[0]):
            rows, cols = map(max, tile.shape, self.grid.extent(split, matrix.type.shape))
            tile = shared_tile(ir.Matrix(tile.dtype, (rows, cols), "a"), tile.axes.index(1))
        return self.make("stage", tile, *(self[x] for x in op.operands), **op.attrs)

    def _operand_split(self, matrix: ir.Value) -> Split | None:
        """If it is the A or B of a product."""
        products = (op for op in self.graph.users[matrix] if op.name == "mad")
        splits = (split for op in products for x, split in zip(op.operands[:2], MAD_SPLITS) if x is matrix)
        return next((self.grid.fitted(split, matrix.type.shape) for split in splits), None)

    def _window(self, op: ir.Op, shape: Shape, split: Split, clips: bool) -> list[Operand]:
        """The array and this sub-group's corner. With `clips`, the padding of a part is outside the array."""
        array, corner = self[op.operands[0]], [self.int(self[x]) for x in op.operands[-2:]]
        for axis in (
            axis for axis in (ROW, COL) if clips and self.grid.extent(split, shape)[axis] > shape[axis]
        ):
            array = self.make("slice", array.type, array, 0, corner[axis] + shape[axis], axis=axis)
        return [array, *(x + y for x, y in zip(corner, self.corner(split, shape)))]

    def _load(self, op: ir.Op) -> None:
        matrix, shape = op.results[0], op.results[0].type.shape
        is_staged = self.graph.made_by(op.operands[0], "stage")
        for split in self.wanted[matrix]:
            leaves_tile = self.grid.extent(split, shape) != shape and split != self._operand_split(matrix)
            attrs = op.attrs | {"checked": True} if is_staged and leaves_tile else op.attrs
            window = self._window(op, shape, split, clips=self._is_written(op))
            self.parts[matrix, split] = self.make(
                "load", self.part_type(matrix.type, split), *window, **attrs
            )

    def _clipped(self, op: ir.Op, matrix: ir.Value, split: Split) -> tuple[ir.Value, ir.Value, Int]:
        """A gather's or scatter's array, rows and column, with the padding of a part outside the array."""
        (height, width), col = matrix.type.shape, self.int(self[op.operands[-1]])
        array, rows = self[op.operands[0]], self.part(op.operands[-2], split)
        (top, left), extent = (f(split, (height, width)) for f in (self.corner, self.grid.extent))
        if extent[ROW] > height:
            rows = self.map(int64, lambda x, i, _: (self.int(i) + top < height).select(self.int(x), -1), rows)
        if extent[COL] > width:
            array = self.make("slice", array.type, array, 0, col + width, axis=COL)
        return array, rows, col + left

    def _load_rows(self, op: ir.Op) -> None:
        (matrix,), split = op.results, self._working_split(op)
        kind = self.part_type(matrix.type, split)
        self.define(matrix, self.make(op.name, kind, *self._clipped(op, matrix, split), **op.attrs), split)

    def _store_rows(self, op: ir.Op) -> None:
        matrix, split = op.operands[1], self._working_split(op)
        (array, rows, col), part = self._clipped(op, matrix, split), self.part(matrix, split)
        mine = self.is_first_holder(split, matrix.type.shape)
        self.only_if(mine, lambda: self.effect(op.name, array, part, rows, col, writes=array, **op.attrs))

    def _element(self, op: ir.Op) -> None:
        """Every sub-group holds it."""
        self.values[op.results[0]] = self.copy(op, [self.part(op.operands[0], WHOLE)])[0]

    def _fill(self, op: ir.Op) -> None:
        for split in self.wanted[op.results[0]]:
            kind = self.part_type(op.results[0].type, split)
            self.parts[op.results[0], split] = self.make("fill", kind, self[op.operands[0]])

    def _store(self, op: ir.Op) -> None:
        split, shape = self._working_split(op), op.operands[1].type.shape
        part, mine = self.part(op.operands[1], split), self.is_first_holder(split, shape)
        is_even = not any(size % side for size, side in zip(shape, part.type.shape))
        for axis in (
            axis for axis in (ROW, COL) if is_even and self.grid.extent(split, shape)[axis] > shape[axis]
        ):
            exists = self.int(self.corner(split, shape)[axis]) < shape[axis]
            mine = exists if mine is None else mine & exists
        array, *corner = self._window(op, shape, split, clips=not is_even)
        attrs = op.attrs | {"tma": op.attrs["tma"] and is_even}
        self.only_if(mine, lambda: self.effect("store", array, part, *corner, writes=array, **attrs))

    # Arithmetic

    def _mad(self, op: ir.Op) -> None:
        parts = [*map(self.part, op.operands, MAD_SPLITS)]
        self.define(op.results[0], self.make("mad", parts[2].type, *parts, **op.attrs), MAD_SPLITS[2])

    def _flip(self, op: ir.Op) -> None:
        part = self.part(op.operands[0], self._working_split(op))
        self.define(op.results[0], self.make("flip", flipped(part.type), part), self.partition.split(op))

    def _local(self, op: ir.Op) -> None:
        """An operation on one matrix that may need one of its axes whole."""
        (matrix,), (result,), split, axis = op.operands, op.results, self._working_split(op), whole_axis(op)
        part = self.part(matrix, split)
        if axis is not None and self.grid.fitted(split, matrix.type.shape)[axis]:
            if op.name == "columns":
                columns = range(op.attrs["start"], op.attrs["start"] + result.type.shape[COL])
                made = self.move(part, matrix.type, split, split, columns=columns)
            else:
                made = fold_across(self, op, part, split)
        else:
            split = self.grid.fitted(split, matrix.type.shape)
            made = self.make(op.name, self.part_type(result.type, split), part, **op.attrs)
        self.define(result, made, split)

    def _apply(self, op: ir.Op) -> None:
        split, shape, old = self._working_split(op), op.attrs["shape"], op.regions[0]
        corner, extent = self.corner(split, shape), self.grid.extent(split, shape)
        is_harmless = all(x.name in ir.ARITHMETIC or x.name == "size" for x in old.ops)
        first = self.is_first_holder(split, shape) if any(x.writes for x in nested(op)) else None

        def body(*params: ir.Value) -> Sequence[ir.Value]:
            at = [self.int(x) + start for x, start in zip(params[-2:], corner)]
            mine: Int | None = first
            for axis in (axis for axis in (ROW, COL) if extent[axis] > shape[axis] and not is_harmless):
                mine = at[axis] < shape[axis] if mine is None else mine & (at[axis] < shape[axis])
            if mine is None:
                return self.run(old, *params[:-2], *at)
            return self.branch(
                mine,
                lambda: self.run(old, *params[:-2], *at),
                lambda: [
                    self.make("const", x.type, value=0.0 if x.type.dtype.is_float else 0) for x in old.yields
                ],
            )

        operands, self.by_lane = [self.part(x, split) for x in op.operands], True
        region, self.by_lane = self.build([x.type for x in old.params], body), False
        types = [self.part_type(x.type, split) for x in op.results]
        parts = self.emit("apply", types, *operands, regions=[region], shape=self.grid.part(split, shape))
        for result, part in zip(op.results, parts):
            if first is not None and self.wanted[result]:  # the other holders did not run the body
                part = self.move(part, result.type, split, split)
            self.define(result, part, split)


def distribute(
    partition: Partition, grid: SubgroupGrid, written: Collection[ir.Value], most_bytes: int
) -> ir.Program:
    """`written` is the arrays that may change. `most_bytes` bounds each buffer between sub-groups."""
    program = remove_dead_code(_Distribute(partition, grid, written, most_bytes).rewrite())
    return replace(program, options=replace(program.options, subgroups=grid.size, unchecked=True))
