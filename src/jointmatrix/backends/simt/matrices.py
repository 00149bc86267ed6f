"""Operations on matrices that are spread over lanes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from jointmatrix import dtypes, ir
from jointmatrix.backends.llvm.builder import Condition, Index, Val
from jointmatrix.backends.llvm.lowering import ScalarVariable
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.part import Part
from jointmatrix.dtypes import DType
from jointmatrix.isa.layouts import COL, ROW, Layout


class MatrixVariable:
    def __init__(self, matrices: Matrices, like: Fragment) -> None:
        self.matrices, self.like = matrices, like
        self.words: list[ScalarVariable] = []

    def write(self, value: Fragment) -> None:
        value = self.matrices.relayout(value, self.like.layout)
        if self.like.rolled:
            value.copy_to(self.like)
            return
        words = self.matrices.flatten(value)
        self.words = self.words or [ScalarVariable(value.code, word.type) for word in words]
        for variable, word in zip(self.words, words):
            variable.write(word)

    def read(self) -> Fragment:
        if self.like.rolled:
            return self.like.copy_to(self.like.like())
        return self.matrices.unflatten(self.like, [variable.read() for variable in self.words])


class Matrices(Part):
    def register_order(self, like: Fragment) -> list[tuple[Index, Index]]:
        by_column = bool(like.layout.mask(COL) & 1)
        return sorted(like.offsets(rolled=False), key=lambda at: at[::-1] if by_column else at)

    def flatten(self, matrix: Fragment) -> list[Val]:
        """A small matrix's registers, with neighbours packed as instructions take them."""
        return self.gpu.words([matrix.get(*at) for at in self.register_order(matrix)])

    def unflatten(self, like: Fragment, words: Sequence[Val]) -> Fragment:
        matrix = like.like()
        matrix.registers.update(
            zip(self.register_order(like), self.gpu.elements(words, like.type), strict=True)
        )
        return matrix

    def holds(self, matrix: Fragment, axis: int, offset: Index) -> Condition:
        """Whether this lane's element at `offset` lies within the matrix, not in its padding."""
        return self.within(matrix.layout, matrix.shape[axis], axis, offset)

    def within(self, layout: Layout, size: int, axis: int, offset: Index) -> Condition:
        if isinstance(offset, int) and (offset >= size or offset + layout.mask(axis) < size):
            return offset < size
        return self.code.compare("ult", self.gpu.origin(layout)[axis] + offset, size)

    def first_holder(self, layout: Layout) -> Index:
        """The lowest lane that holds the same elements as this one."""
        if None not in layout.lane_bits:
            return self.gpu.lane
        return self.gpu.lane & sum(1 << index for index, place in enumerate(layout.lane_bits) if place)

    def is_first_holder(self, layout: Layout) -> Condition:
        return None not in layout.lane_bits or self.code.compare(
            "eq", self.first_holder(layout), self.gpu.lane
        )

    def _lane_of(self, layout: Layout, position: Sequence[Index]) -> Index:
        """The first that holds this element."""
        places = enumerate(layout.lane_bits)
        return sum((position[place[0]] >> place[1] & 1) << index for index, place in places if place)

    def relayout(self, matrix: Fragment, layout: Layout) -> Fragment:
        """Each lane fetches its elements from the lanes that hold them.

        Where a lane bit of the new layout was a register bit of the old, lanes want different registers:
        each candidate is fetched, and one is kept.
        """
        old, new = matrix.layout, layout.fitted(matrix.shape)
        if old == new:
            return matrix
        result = Fragment(self.code, matrix.dtype, matrix.shape, new, matrix.rolled)
        matrix, origin = matrix.indexable(result.rolled), self.gpu.origin(new)
        masks = old.mask(ROW), old.mask(COL)
        choices = [
            [x for x in range(new.period(axis)) if not x & ~(new.mask(axis) & ~masks[axis])]
            for axis in (ROW, COL)
        ]
        local = all(place in (None, other) for place, other in zip(old.lane_bits, new.lane_bits))
        base = self._lane_of(old, origin)
        wants = {
            choice: self.code.all(
                *(self.code.compare("eq", origin[x] & ~masks[x], choice[x]) for x in (ROW, COL))
            )
            for choice in product(*choices)
        }
        for row, col in result.offsets():
            source, value = base | self._lane_of(old, (row, col)), self.code.const(matrix.type, 0)
            for (down, across), wanted in wants.items():
                candidate = matrix.get((row & ~masks[ROW]) | down, (col & ~masks[COL]) | across)
                candidate = candidate if local else self.gpu.shuffle(candidate, source)
                value = self.code.select(wanted, candidate, value) if down or across else candidate
            result.set(row, col, value)
        return result

    def op_fill(self, op: ir.Op, value: Val) -> Fragment:
        result = self.gpu.layouts.fragment(op.results[0])
        for at in result.offsets():
            result.set(*at, value)
        return result

    def op_relabel(self, op: ir.Op, matrix: Fragment) -> Fragment:
        return matrix

    def op_flip(self, op: ir.Op, matrix: Fragment) -> Fragment:
        result = self.gpu.layouts.fragment(op.results[0], matrix.layout.T, matrix.rolled)
        for row, col in matrix.offsets():
            result.set(col, row, matrix.get(row, col))
        return result

    def op_columns(self, op: ir.Op, matrix: Fragment) -> Fragment:
        """Unless the start is a whole period of the layout, elements move to other lanes."""
        start, layout = op.attrs["start"], matrix.layout
        result = self.gpu.layouts.fragment(op.results[0], layout)
        matrix, mask = matrix.indexable(result.rolled), layout.mask(COL)
        if start % layout.period(COL) == 0 and result.layout == layout:
            for row, col in result.offsets():
                result.set(row, col, matrix.get(row, col + start))
            return result
        origin, spread = self.gpu.origin(result.layout), result.layout.mask(COL)
        for row, _ in result.offsets(runs=(1, result.shape[COL])):
            for col in result.layout.offsets(COL, result.shape[COL]):
                wanted = self.code.value(origin[COL] + col + start, "i32")
                holder = self._lane_of(layout, (origin[ROW], wanted))
                places = (x + col + start for x in range(spread + 1) if not x & ~spread)
                first, *others = sorted({x & ~mask for x in places if x < matrix.shape[COL]})
                value = self.gpu.shuffle(matrix.get(row, first), holder)
                for offset in others:
                    is_there = self.code.compare("eq", wanted & ~mask, offset)
                    value = self.code.select(
                        is_there, self.gpu.shuffle(matrix.get(row, offset), holder), value
                    )
                result.set(row, col, value)
        return result

    def op_apply(self, op: ir.Op, *matrices: Fragment) -> list[Fragment]:
        code, shape, body = self.code, op.attrs["shape"], op.regions[0]
        whole = [matrix.layout for matrix in matrices if matrix.shape == shape]
        whole += [self.gpu.layouts.coalesced[x] for x in op.operands if x in self.gpu.layouts.coalesced]
        layout = whole[0] if whole else self.gpu.layouts.default_layout("accumulator", matrices[0].dtype)
        operands = [self.relayout(matrix, layout) for matrix in matrices]
        frame = Fragment(code, dtypes.uint8, shape, layout, any(matrix.rolled for matrix in operands))
        operands = [matrix.indexable(frame.rolled) for matrix in operands]
        results = [self.gpu.layouts.fragment(result, layout, frame.rolled) for result in op.results]
        writes = any(inner.writes for inner in body.walk())
        harmless = all(inner.name in ir.ARITHMETIC for inner in body.ops)
        repeated = writes and None in frame.layout.lane_bits
        origin = self.gpu.origin(frame.layout)

        with self.gpu.writing(writes), self.gpu.each_lane():
            for at in frame.offsets():
                elements = [matrix.get(*at) for matrix in operands]
                position = [code.value(self.gpu.wide(origin[axis] + at[axis])) for axis in (ROW, COL)]
                mine = harmless or code.all(
                    *(self.holds(frame, axis, at[axis]) for axis in (ROW, COL)),
                    not repeated or self.is_first_holder(frame.layout),
                )
                values = code.choose(
                    mine,
                    lambda: self.gpu.run(body, *elements, *position),
                    lambda: [code.const(x.type, 0) for x in results],
                )
                for result, value in zip(results, values):
                    result.set(
                        *at, self.gpu.shuffle(value, self.first_holder(frame.layout)) if repeated else value
                    )
        return results

    def op_element(self, op: ir.Op, matrix: Fragment) -> Val:
        return matrix.get(0, 0)

    def op_pack(self, op: ir.Op, matrix: Fragment) -> Fragment:
        axis, bits, count, old = op.attrs["axis"], matrix.dtype.bits, matrix.dtype.per_byte, matrix.layout
        result = self.gpu.layouts.fragment(
            op.results[0], old.scaled(axis, 1 - count.bit_length()), matrix.rolled
        )
        start = self.code.resize(self.gpu.origin(old)[axis] & count - 1, "i8")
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
                byte |= self.gpu.shuffle(byte, self.gpu.lane ^ 1 << index)
            if result.shape[axis] == 1 and old.mask(axis) >= count:  # every lane holds an axis of length 1
                first = sum(1 << i for i, place in enumerate(old.lane_bits) if not place or place[0] != axis)
                byte = self.gpu.shuffle(byte, self.gpu.lane & first)
            result.set(at[ROW], at[COL], byte)
        return result

    def op_unpack(self, op: ir.Op, matrix: Fragment) -> Fragment:
        """Lanes that want parts of one byte each hold it."""
        axis, dtype = op.attrs["axis"], op.results[0].type.dtype
        shift = dtype.per_byte.bit_length() - 1
        layout = self.gpu.layouts.wanted.get(op.results[0]) or matrix.layout.scaled(axis, shift)
        result = self.gpu.layouts.fragment(op.results[0], layout, matrix.rolled)
        matrix = self.relayout(matrix, result.layout.scaled(axis, -shift)).indexable(result.rolled)
        first = self.gpu.origin(result.layout)[axis] if result.layout.mask(axis) % dtype.per_byte else 0
        for at in result.offsets():
            byte = matrix.get(*(x // dtype.per_byte if x_axis == axis else x for x_axis, x in enumerate(at)))
            result.set(*at, self.unpacked(byte, (first + at[axis]) % dtype.per_byte, dtype))
        return result

    def unpacked(self, byte: Val, place: Index, dtype: DType) -> Val:
        top = byte << self.code.resize(8 - dtype.bits - place * dtype.bits, "i8")
        return self.code.binary("ashr" if dtype.kind == "int" else "lshr", top, 8 - dtype.bits)
