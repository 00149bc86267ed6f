"""Operations on matrices that are spread over lanes."""

from __future__ import annotations

import math
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

from jointmatrix import dtypes, ir
from jointmatrix.backends.llvm.builder import Condition, Index, Val
from jointmatrix.backends.llvm.lowering import ScalarVariable, Variable
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.lanes import LaneLowering
from jointmatrix.dtypes import DType
from jointmatrix.errors import PerformanceWarning
from jointmatrix.isa.layouts import COL, ROW, Layout


class MatrixVariable:
    def __init__(self, lowering: MatrixLowering, like: Fragment) -> None:
        self.lowering, self.like = lowering, like
        self.words: list[ScalarVariable] = []

    def write(self, value: Fragment) -> None:
        value = self.lowering.relayout(value, self.like.layout)
        if self.like.rolled:
            value.copy_to(self.like)
            return
        words = self.lowering.flatten(value)
        self.words = self.words or [ScalarVariable(value.code, word.type) for word in words]
        for variable, word in zip(self.words, words):
            variable.write(word)

    def read(self) -> Fragment:
        if self.like.rolled:
            return self.like.copy_to(self.like.like())
        return self.lowering.unflatten(self.like, [variable.read() for variable in self.words])


class MatrixLowering(LaneLowering):
    """A matrix keeps the layout that it was made in, until an operation needs another."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self._wanted: dict[ir.Value, Layout] = {}
        self._may_warn = program.options.work_group or not program.options.trusted
        for op in reversed([*program.body.walk()]):
            self._look_back(op)

    @abstractmethod
    def default_layout(self, use: str, dtype: DType) -> Layout: ...

    def lower(self, op: ir.Op, *operands: Any) -> Any:
        """Warns of the first matrix of a user's kernel that does not fit in registers."""
        before = len(self.code.allocas)
        results = super().lower(op, *operands)
        if self._may_warn and (
            any("alloca [" in text for text in self.code.allocas[before:])
            or (isinstance(results, Fragment) and self._overfills(results))
        ):
            self._may_warn = False
            message = (
                f"a matrix of {self.program.name} does not fit in {self.program.target.name}'s registers, "
                f"and so lies in local memory, which is slow; use smaller tiles\n{op.location}"
            )
            warnings.warn_explicit(message, PerformanceWarning, *op.location.of_user()[:2])
        return results

    def _overfills(self, matrix: Fragment) -> bool:
        """A lane of a 32-lane chip has 255 registers, and the assembler spills what is left."""
        return self.program.target.lanes == 32 and len(matrix.registers) * matrix.dtype.itemsize >= 4 * 256

    # Layouts

    def _product_layouts(self, op: ir.Op) -> list[Layout]:
        if op.attrs["row"]:
            return [op.attrs["row"]._operands[name].layout for name in "abde"[: len(op.operands)]]
        # For scalar FMAs, a lane holds the whole rows of A and columns of B that its sums need.
        sums = self.default_layout("accumulator", op.results[0].type.dtype)
        return [sums.without(COL), sums.without(ROW), sums, sums.without(COL)]

    def _look_back(self, op: ir.Op) -> None:
        """Lets a load make its matrix in the layout of the product that it ends in."""
        if op.name == "mad":
            self._wanted.update(zip(op.operands, self._product_layouts(op)))
        elif (
            op.name in ("apply", "relabel", "flip", "columns")
            and op.results
            and op.results[0] in self._wanted
        ):
            layout = self._wanted[op.results[0]]
            self._wanted.update(dict.fromkeys(op.operands, layout.T if op.name == "flip" else layout))

    def fragment(self, value: ir.Value, layout: Layout | None = None, rolled: bool = False) -> Fragment:
        """An empty fragment for `value`."""
        kind = value.type
        layout = layout or self._wanted.get(value) or self.default_layout(kind.use, kind.dtype)
        return Fragment(self.code, kind.dtype, kind.shape, layout, rolled)

    def matrix_variable(self, value: ir.Value) -> Variable:
        return MatrixVariable(
            self, self.fragment(value, self.default_layout(value.type.use, value.type.dtype))
        )

    def _register_order(self, like: Fragment) -> list[tuple[Index, Index]]:
        by_column = bool(like.layout.mask(COL) & 1)
        return sorted(like.offsets(rolled=False), key=lambda at: at[::-1] if by_column else at)

    def flatten(self, matrix: Fragment) -> list[Val]:
        """A small matrix's registers, with neighbours packed as instructions take them."""
        return self.words([matrix.get(*at) for at in self._register_order(matrix)])

    def unflatten(self, like: Fragment, words: Sequence[Val]) -> Fragment:
        matrix = like.like()
        matrix.registers.update(zip(self._register_order(like), self.elements(words, like.type), strict=True))
        return matrix

    def holds(self, matrix: Fragment, axis: int, offset: Index) -> Condition:
        """Whether this lane's element at `offset` lies within the matrix, not in its padding."""
        return self.within(matrix.layout, matrix.shape[axis], axis, offset)

    def within(self, layout: Layout, size: int, axis: int, offset: Index) -> Condition:
        if isinstance(offset, int) and (offset >= size or offset + layout.mask(axis) < size):
            return offset < size
        return self.code.compare("ult", self.origin(layout)[axis] + offset, size)

    def first_holder(self, layout: Layout) -> Index:
        """The lowest lane that holds the same elements as this one."""
        if None not in layout.lane_bits:
            return self.lane
        return self.lane & sum(1 << index for index, place in enumerate(layout.lane_bits) if place)

    def is_first_holder(self, layout: Layout) -> Condition:
        return None not in layout.lane_bits or self.code.compare("eq", self.first_holder(layout), self.lane)

    def relayout(self, matrix: Fragment, layout: Layout) -> Fragment:
        """Each lane fetches its elements from the lanes that hold them.

        Where a lane bit of the new layout was a register bit of the old, lanes want different registers:
        each candidate is fetched, and one is kept.
        """
        old, new = matrix.layout, layout.fitted(matrix.shape)
        if old == new:
            return matrix
        result = Fragment(self.code, matrix.dtype, matrix.shape, new, matrix.rolled)
        matrix, origin = matrix.indexable(result.rolled), self.origin(new)
        masks = old.mask(ROW), old.mask(COL)
        choices = [
            [x for x in range(new.period(axis)) if not x & ~(new.mask(axis) & ~masks[axis])]
            for axis in (ROW, COL)
        ]
        local = all(place in (None, other) for place, other in zip(old.lane_bits, new.lane_bits))

        def lane_of(position: Sequence[Index]) -> Index:
            places = enumerate(old.lane_bits)
            return sum((position[place[0]] >> place[1] & 1) << index for index, place in places if place)

        base = lane_of(origin)
        wants = {
            choice: self.code.all(
                *(self.code.compare("eq", origin[x] & ~masks[x], choice[x]) for x in (ROW, COL))
            )
            for choice in product(*choices)
        }
        for row, col in result.offsets():
            source, value = base | lane_of((row, col)), self.code.const(matrix.type, 0)
            for (down, across), wanted in wants.items():
                candidate = matrix.get((row & ~masks[ROW]) | down, (col & ~masks[COL]) | across)
                candidate = candidate if local else self.shuffle(candidate, source)
                value = self.code.select(wanted, candidate, value) if down or across else candidate
            result.set(row, col, value)
        return result

    # Operations

    def op_fill(self, op: ir.Op, value: Val) -> Fragment:
        result = self.fragment(op.results[0])
        for at in result.offsets():
            result.set(*at, value)
        return result

    def op_relabel(self, op: ir.Op, matrix: Fragment) -> Fragment:
        return matrix

    def op_flip(self, op: ir.Op, matrix: Fragment) -> Fragment:
        result = self.fragment(op.results[0], matrix.layout.T, matrix.rolled)
        for row, col in matrix.offsets():
            result.set(col, row, matrix.get(row, col))
        return result

    def op_columns(self, op: ir.Op, matrix: Fragment) -> Fragment:
        layouts = matrix.layout, self.default_layout("accumulator", matrix.dtype), matrix.layout.without(COL)
        matrix = self.relayout(matrix, next(x for x in layouts if op.attrs["start"] % x.period(COL) == 0))
        result = self.fragment(op.results[0], matrix.layout)
        matrix = matrix.indexable(result.rolled)
        for row, col in result.offsets():
            result.set(row, col, matrix.get(row, col + op.attrs["start"]))
        return result

    def op_apply(self, op: ir.Op, *matrices: Fragment) -> list[Fragment]:
        code, shape, body = self.code, op.attrs["shape"], op.regions[0]
        whole = [matrix.layout for matrix in matrices if matrix.shape == shape]
        layout = whole[0] if whole else self.default_layout("accumulator", matrices[0].dtype)
        operands = [self.relayout(matrix, layout) for matrix in matrices]
        frame = Fragment(code, dtypes.uint8, shape, layout, any(matrix.rolled for matrix in operands))
        operands = [matrix.indexable(frame.rolled) for matrix in operands]
        results = [self.fragment(result, layout, frame.rolled) for result in op.results]
        writes = any(inner.writes for inner in body.walk())
        harmless = all(inner.name in ir.ARITHMETIC for inner in body.ops)
        repeated = writes and None in frame.layout.lane_bits
        origin = self.origin(frame.layout)

        with self.writing(writes), self.each_lane():
            for at in frame.offsets():
                elements = [matrix.get(*at) for matrix in operands]
                position = [code.value(self.wide(origin[axis] + at[axis])) for axis in (ROW, COL)]
                mine = harmless or code.all(
                    *(self.holds(frame, axis, at[axis]) for axis in (ROW, COL)),
                    not repeated or self.is_first_holder(frame.layout),
                )
                values = code.choose(
                    mine,
                    lambda: self.run(body, *elements, *position),
                    lambda: [code.const(x.type, 0) for x in results],
                )
                for result, value in zip(results, values):
                    result.set(
                        *at, self.shuffle(value, self.first_holder(frame.layout)) if repeated else value
                    )
        return results

    def op_reduce(self, op: ir.Op, matrix: Fragment) -> Fragment:
        axis, kind, dtype, layout = op.attrs["axis"], op.attrs["kind"], matrix.dtype, matrix.layout
        low, high = (-math.inf, math.inf) if dtype.is_float else dtypes.limits(dtype)
        neutral = self.scalars.const({"add": -0.0, "min": high, "max": low}[kind], dtype)
        result = self.fragment(op.results[0], layout.without(axis), matrix.rolled)
        for at in result.offsets():
            line = {
                i: self.code.select(
                    self.holds(matrix, axis, i),
                    matrix.get(*((i, at[COL]) if axis == ROW else (at[ROW], i))),
                    neutral,
                )
                for i in layout.offsets(axis, matrix.shape[axis])
            }
            if not dtype.is_float:  # any order is exact, and this one takes the fewest shuffles
                line = {0: reduce(partial(self.scalars.compute, kind, dtype), line.values())}
            for bit in reversed(range(max(matrix.shape[axis] - 1, layout.mask(axis)).bit_length())):
                if (axis, bit) in layout.lane_bits:
                    partner = self.lane ^ 1 << layout.lane_bits.index((axis, bit))
                    others = {i: self.shuffle(x, partner) for i, x in line.items()}
                else:
                    others = {i - (1 << bit): line.pop(i) for i in [*line] if i >> bit}
                line.update({i: self.scalars.compute(kind, dtype, line[i], x) for i, x in others.items()})
            result.set(*at, line[0])
        return result

    def op_pack(self, op: ir.Op, matrix: Fragment) -> Fragment:
        axis, bits, count, old = op.attrs["axis"], matrix.dtype.bits, matrix.dtype.per_byte, matrix.layout
        result = self.fragment(op.results[0], old.scaled(axis, 1 - count.bit_length()), matrix.rolled)
        start = self.code.resize(self.origin(old)[axis] & count - 1, "i8")
        partners = [
            i for i, place in enumerate(old.lane_bits) if place and place[0] == axis and 1 << place[1] < count
        ]
        for at in result.offsets():
            byte = self.code.const("i8", 0)
            for i in old.offsets(axis, count):
                place = [x * count + i if x_axis == axis else x for x_axis, x in enumerate(at)]
                element = self.code.select(self.holds(matrix, axis, place[axis]), matrix.get(*place), 0)
                byte |= (element & (1 << bits) - 1) << (start + i) * bits
            for index in partners:
                byte |= self.shuffle(byte, self.lane ^ 1 << index)
            if result.shape[axis] == 1 and old.mask(axis) >= count:  # every lane holds an axis of length 1
                first = sum(1 << i for i, place in enumerate(old.lane_bits) if not place or place[0] != axis)
                byte = self.shuffle(byte, self.lane & first)
            result.set(at[ROW], at[COL], byte)
        return result

    def op_unpack(self, op: ir.Op, matrix: Fragment) -> Fragment:
        axis, dtype = op.attrs["axis"], op.results[0].type.dtype
        result = self.fragment(
            op.results[0], matrix.layout.scaled(axis, dtype.per_byte.bit_length() - 1), matrix.rolled
        )
        matrix = matrix.indexable(result.rolled)
        for at in result.offsets():
            byte = matrix.get(*(x // dtype.per_byte if x_axis == axis else x for x_axis, x in enumerate(at)))
            top = byte << self.code.resize(8 - dtype.bits - at[axis] % dtype.per_byte * dtype.bits, "i8")
            result.set(*at, self.code.binary("ashr" if dtype.kind == "int" else "lshr", top, 8 - dtype.bits))
        return result
