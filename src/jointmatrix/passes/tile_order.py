"""Turns each `tiles` into a `for` over the tiles that one work-group takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType, int64, uint32, uint64
from jointmatrix.ir.analysis import Graph, deciders, reach
from jointmatrix.ir.rewriting import Int, Operand, Rewriter

# Tiles go down this many rows before they go across, so that those that run together share operands in the
# cache. It is even, so work-groups 2i and 2i + 1 get neighbours in a column if the rows are even in number.
GROUP_M = 16
MAX_FEW_TILES = 2**26  # with no more tiles or work-groups, no number here passes 32 bits
_LONGEST_SIDE = 2**16  # that `_is_tall` tells apart, within 32 bits

Deal = tuple[Int, Callable[[Int], Int]]  # how many tiles a work-group takes, and the number of each


def row_axis(op: ir.Op) -> int:
    return len(deciders(op)) - min(len(op.attrs["tile"]), 2)


def is_uneven(graph: Graph, op: ir.Op) -> bool:
    """Whether the row of a tile decides how long a loop runs, as in causal attention."""
    body = op.regions[0]
    bounds = (x for inner in body.walk() if inner.name in ("for", "while") for x in deciders(inner))
    return body.params[row_axis(op)] in reach(bounds, graph.sources)


def _in_waves(total: Int, group: Int, groups: Int) -> Deal:
    """Every other wave is dealt backwards, which evens out work that grows along the batch. The last goes to
    the first work-groups, since the others may start late, behind the kernel before."""
    waves = total // groups

    def number(wave: Int) -> Int:
        return wave * groups + ((wave ^ waves) & 1).equals(0).select(group, groups - 1 - group)

    return waves + (number(waves) < total).to(total.dtype), number


def _in_runs(total: Int, group: Int, groups: Int) -> Deal:
    """Each takes neighbours, which a CPU's core then finds in one stretch of memory."""
    each, rest = total // groups, total % groups
    first = group * each + group.min(rest)
    return each + (group < rest).to(total.dtype), lambda turn: first + turn


def _in_pairs(total: Int, group: Int, groups: Int) -> Deal:
    """Two neighbours at a time, until that would leave some work-groups idle."""
    rounds, rest = total // (2 * groups), total % (2 * groups)
    last_pairs = rest.max(groups) - groups

    def number(turn: Int) -> Int:
        is_single = (turn >= 2 * rounds) & (group >= last_pairs)
        return turn // 2 * 2 * groups + is_single.select(last_pairs + group, 2 * group + (turn & 1))

    return 2 * rounds + (group < rest).to(total.dtype) + (group < last_pairs).to(total.dtype), number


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


def _is_tall(op: ir.Op, counts: Sequence[Any], cluster: Any) -> Any:
    """Neighbours should share the larger operand, for which L2 then answers both at once."""
    rows, cols = (min(side, _LONGEST_SIDE) for side in op.attrs["tile"])
    return (counts[0] * rows >= counts[1] * (2 * cols)) & (cluster <= 1)


class _TileOrder(Rewriter):
    def __init__(self, program: ir.Program, dtype: DType, one_each: bool) -> None:
        super().__init__(program)
        self.graph, self.dtype, self.one_each = Graph(program), dtype, one_each

    def _own_indices(self, op: ir.Op, counts: list[Int]) -> list[Int]:
        """On the grid of `tile_grid`."""
        near, far = (self.int(self.make("group_id", ir.Scalar(int64), axis=i)).to(self.dtype) for i in (1, 2))
        if len(op.attrs["tile"]) == len(counts) == 2:
            is_tall = _is_tall(op, counts, self.int(self.make("group_count", ir.Scalar(int64), axis=0)))
            return [is_tall.select(far, near), is_tall.select(near, far)]
        axis = row_axis(op)
        others = _indices(far, counts[:axis] + counts[axis + 1 :], False) if counts[1:] else []
        return [*others[:axis], near, *others[axis:]]

    def _grid(self) -> tuple[Int, Int]:
        """This work-group's number, and how many there are."""
        ids, counts = (
            [self.int(self.make(name, ir.Scalar(int64), axis=axis)).to(self.dtype) for axis in range(3)]
            for name in ("group_id", "group_count")
        )
        return ids[0] + counts[0] * (ids[1] + counts[1] * ids[2]), counts[0] * counts[1] * counts[2]

    def _row_by_row(self, op: ir.Op, counts: list[Int], sides: Sequence[int], total: Int) -> list[ir.Value]:
        """Each turn adds the grid's size to the indices, with carries, and so takes no division."""
        (group, groups), rank = self._grid(), len(counts)
        steps = _indices(groups, counts, False)

        def body(_: ir.Value, *carried: ir.Value) -> list[Operand]:
            indices, carry = [*map(self.int, carried[:rank])], self.int(0, self.dtype)
            results = self.run(
                op.regions[0], *(i.to(int64) * x for i, x in zip(indices, sides)), *carried[rank:]
            )
            for axis in reversed(range(rank)):
                moved = indices[axis] + steps[axis] + carry
                wraps = moved >= counts[axis]
                indices[axis], carry = wraps.select(moved - counts[axis], moved), wraps.to(self.dtype)
            return [*indices, *results]

        turns, first = (total + groups - 1 - group) // groups, _indices(group, counts, False)
        initial, independent = [self[x] for x in op.operands[rank:]], op.attrs.get("independent", False)
        return self.loop((0, turns.to(int64), 1), [*first, *initial], body, independent=independent)[rank:]

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name != "tiles":
            return self.copy(op)
        rank, tile, uneven = len(deciders(op)), op.attrs["tile"], is_uneven(self.graph, op)
        sides = (1,) * (rank - len(tile)) + tile
        sizes = [self.int(self[x]).max(0).to(self.dtype) for x in deciders(op)]
        counts = [(size + (side - 1)) // side for size, side in zip(sizes, sides)]
        initial, independent = [self[x] for x in op.operands[rank:]], op.attrs.get("independent", False)
        if self.one_each:
            corner = (i.to(int64) * side for i, side in zip(self._own_indices(op, counts), sides))
            return self.run(op.regions[0], *corner, *initial)
        total = counts[0]
        for count in counts[1:]:
            total = total * count
        if self.program.options.row_major:
            return self._row_by_row(op, counts, sides, total)
        deal = _in_pairs if uneven else _in_runs if op.attrs.get("in_runs") else _in_waves
        turns, number = deal(total, *self._grid())

        def body(turn: ir.Value, *carried: ir.Value) -> list[ir.Value]:
            indices, axis = (
                _indices(number(self.int(turn).to(self.dtype)), counts, len(tile) > 1),
                row_axis(op),
            )
            if uneven:  # the last row, the first, the last but one: each pair has the same work
                half = indices[axis] // 2
                indices[axis] = (indices[axis] & 1).equals(0).select(counts[axis] - 1 - half, half)
            return self.run(op.regions[0], *(i.to(int64) * side for i, side in zip(indices, sides)), *carried)

        return self.loop((0, turns.to(int64), 1), initial, body, independent=independent)


def tile_grid(op: ir.Op, counts: Sequence[int], cluster: int) -> tuple[int, int, int]:
    """The grid that has a cluster for each tile, whose corner then takes no division."""
    down = counts[row_axis(op)]
    if len(op.attrs["tile"]) == len(counts) == 2 and _is_tall(op, counts, cluster):
        return cluster, counts[1], down
    return cluster, down, prod(counts) // down


def order_tiles(program: ir.Program, few_tiles: bool = False, one_each: bool = False) -> ir.Program:
    """With `one_each`, the program is for the grid of `tile_grid`."""
    if not any(op.name == "tiles" for op in program.body.walk()):
        return program
    return _TileOrder(program, uint32 if few_tiles else uint64, one_each).rewrite()
