"""`reduce` and `scan` over lanes. Both go by the index's bits, each of which picks a lane or a register."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial, reduce

from jointmatrix import dtypes, ir
from jointmatrix.backends.llvm.builder import Index, Val
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.part import Part
from jointmatrix.isa.layouts import COL, ROW

Line = dict[int, Val]  # a lane's elements of one row or column, by their offsets


def _place(at: tuple[Index, Index], axis: int, i: int) -> tuple[Index, Index]:
    return (i, at[COL]) if axis == ROW else (at[ROW], i)


def _in_threes(combine: Callable[[Val, Val], Val], values: list[Val]) -> Val:
    """One instruction of newer chips takes the least or greatest of three integers."""
    while len(values) > 1:
        values = [*values[3:], reduce(combine, values[:3])]
    return values[0]


class Reductions(Part):
    def op_reduce(self, op: ir.Op, matrix: Fragment) -> Fragment:
        axis, kind, dtype, layout = op.attrs["axis"], op.attrs["kind"], matrix.dtype, matrix.layout
        low, high = (-math.inf, math.inf) if dtype.is_float else dtypes.limits(dtype)
        neutral = self.scalars.const({"add": -0.0, "min": high, "max": low}[kind], dtype)
        result = self.gpu.layouts.fragment(op.results[0], layout.without(axis), matrix.rolled)
        bits = [*reversed(range(max(matrix.shape[axis] - 1, layout.mask(axis)).bit_length()))]
        if kind != "add" or not dtype.is_float:  # any order is exact, and this one takes the fewest shuffles
            bits.sort(key=lambda bit: (axis, bit) in layout.lane_bits)
        for at in result.offsets():
            line = {
                i: self.code.select(
                    self.gpu.matrices.holds(matrix, axis, i), matrix.get(*_place(at, axis, i)), neutral
                )
                for i in layout.offsets(axis, matrix.shape[axis])
            }
            if kind != "add" and not dtype.is_float:
                line = {0: _in_threes(partial(self.scalars.compute, kind, dtype), [*line.values()])}
            for bit in bits:
                if (axis, bit) in layout.lane_bits:
                    partner = self.gpu.lane ^ 1 << layout.lane_bits.index((axis, bit))
                    others = {i: self.gpu.shuffle(x, partner) for i, x in line.items()}
                else:
                    others = {i - (1 << bit): line.pop(i) for i in [*line] if i >> bit}
                line.update({i: self.scalars.compute(kind, dtype, line[i], x) for i, x in others.items()})
            result.set(*at, line[0])
        return result

    def op_scan(self, op: ir.Op, matrix: Fragment) -> Fragment:
        axis, layout, code = op.attrs["axis"], matrix.layout, self.code
        combine: Callable[[Val, Val], Val] = partial(self.scalars.compute, op.attrs["kind"], matrix.dtype)
        lanes = {place[1]: 1 << i for i, place in enumerate(layout.lane_bits) if place and place[0] == axis}
        result, size = matrix.like(matrix.rolled), matrix.shape[axis]

        def step(line: Line, bit: int) -> Line:
            """Each element of a block's upper half takes in the last of its lower half."""
            half, below = 1 << bit, sum(lane for place, lane in lanes.items() if place < bit)
            source = (self.gpu.lane | below) & ~lanes.get(bit, 0)

            @cache
            def last(block: int) -> Val:
                x = line[block + (half - 1 & ~layout.mask(axis))]
                return self.gpu.shuffle(x, source) if below or bit in lanes else x

            if bit not in lanes:
                return {i: combine(last(i & -2 * half), x) if i & half else x for i, x in line.items()}
            is_upper = code.compare("ne", self.gpu.lane & lanes[bit], 0)
            return {
                i: code.select(is_upper, combine(last(i & -2 * half), x), x) if i + half < size else x
                for i, x in line.items()
            }

        for at in matrix.offsets(runs=(size, 1) if axis == ROW else (1, size)):
            line = {i: matrix.get(*_place(at, axis, i)) for i in layout.offsets(axis, size)}
            for bit in range((size - 1).bit_length()):
                line = step(line, bit)
            for i, x in line.items():
                result.set(*_place(at, axis, i), x)
        return result
