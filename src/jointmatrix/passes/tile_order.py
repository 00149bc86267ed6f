"""Turns each `tiles` into a `for` over the tiles that one work-group takes."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix import ir
from jointmatrix.dtypes import int64, uint64
from jointmatrix.ir.rewriting import Int, Operand, Rewriter

# Tiles go down this many rows before they go across, so that those that run together share operands in the
# cache. It is even, so work-groups 2i and 2i + 1 get neighbours in a column if the rows are even in number.
GROUP_M = 16


class _TileOrder(Rewriter):
    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name != "tiles":
            return self.copy(op)
        rank, tile = len(op.operands) - len(op.results), op.attrs["tile"]
        sides = (1,) * (rank - len(tile)) + tile
        sizes = [self.int(self[x]).max(0).to(uint64) for x in op.operands[:rank]]
        counts = [(size + (side - 1)) // side for size, side in zip(sizes, sides)]
        total, group, groups = counts[0], self.int(0), self.int(1)
        for count in counts[1:]:
            total = total * count
        for axis in range(3):
            group = group + groups * self.int(self.make("group_id", ir.Scalar(int64), axis=axis))
            groups = groups * self.int(self.make("group_count", ir.Scalar(int64), axis=axis))
        group, groups = group.to(uint64), groups.to(uint64)

        def number(wave: Int) -> Int:
            """Every other wave is dealt backwards, which evens out tiles whose work grows along an axis."""
            return wave * groups + (wave & 1).equals(0).select(group, groups - 1 - group)

        def body(wave: ir.Value, *carried: ir.Value) -> list[ir.Value]:
            indices = _indices(number(self.int(wave).to(uint64)), counts, len(tile) > 1)
            return self.run(op.regions[0], *(i.to(int64) * side for i, side in zip(indices, sides)), *carried)

        waves = total // groups
        waves = waves + (number(waves) < total).to(uint64)
        initial = [self[x] for x in op.operands[rank:]]
        return self.loop(
            (0, waves.to(int64), 1), initial, body, independent=op.attrs.get("independent", False)
        )


def _indices(number: Int, counts: list[Int], grouped: bool) -> list[Int]:
    """A tile's index along each axis."""
    if len(counts) == 1:
        return [number]
    outer = counts[: -1 - grouped]
    inner = counts[-1] * counts[-2] if grouped else counts[-1]
    batch = _indices(number // inner, outer, False) if outer else []
    number = number % inner if outer else number
    if not grouped:
        return [*batch, number]
    down, across = counts[-2:]
    first, number = number // (across * GROUP_M) * GROUP_M, number % (across * GROUP_M)
    height = (down - first).min(GROUP_M)
    return [*batch, first + number % height, number // height]


def order_tiles(program: ir.Program) -> ir.Program:
    return _TileOrder(program).rewrite() if any(op.name == "tiles" for op in program.body.walk()) else program
