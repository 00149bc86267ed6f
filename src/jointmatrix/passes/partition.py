"""Decides how many sub-groups a work-group has, and which part of each matrix each one holds."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Literal

from jointmatrix import ir
from jointmatrix.frontend.matrices import MAX_SIDE, has_short_sides
from jointmatrix.ir.analysis import CONTROL, Graph, carried, is_matrix
from jointmatrix.isa.layouts import COL, ROW, Shape
from jointmatrix.language import cdiv
from jointmatrix.passes.slice_k import factors

# The sub-groups form a grid. An axis of a matrix is split among its rows, its columns or all of it, or is
# whole in each sub-group.
Share = Literal["rows", "cols", "all"] | None
Split = tuple[Share, Share]
WHOLE: Split = (None, None)
MAD_SPLITS: tuple[Split, ...] = (("rows", None), (None, "cols"), ("rows", "cols"), ("rows", None))

_UNIT = 8  # the sides of a part are multiples of this
_MAX_SUBGROUPS = 8  # with more, each would have too few registers
_MAX_AMD_SUBGROUPS = 16  # RDNA's each keep all their registers, and CDNA's bands share its four SIMDs evenly
_MAX_SUBGROUPS_WITHOUT_PRODUCTS = 16
_WORDS_IN_A_LANE = 32  # of accumulators, before another sub-group is worth having
_KEEPS_AXIS_WHOLE = {"reduce": None, "scan": None, "pack": None, "unpack": None, "columns": COL}

Node = ir.Value | ir.Op


def whole_axis(op: ir.Op) -> int | None:
    """The axis that a sub-group must hold whole to do this operation alone."""
    return op.attrs.get("axis", _KEEPS_AXIS_WHOLE[op.name]) if op.name in _KEEPS_AXIS_WHOLE else None


def long_axis(shape: Shape) -> int | None:
    """The axis that must be split, since the other is too short to share out."""
    axis = COL if shape[COL] >= shape[ROW] else ROW
    return axis if shape[axis] > MAX_SIDE and shape[1 - axis] < _UNIT * _MAX_SUBGROUPS else None


def across(axis: int) -> Split:
    """The split that leaves `axis` whole."""
    return (None, "all") if axis == ROW else ("all", None)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _turned(split: Split, flipped: bool) -> Split:
    return (split[1], split[0]) if flipped else split


@dataclass(frozen=True)
class SubgroupGrid:
    rows: int
    cols: int
    units: Shape = (_UNIT, _UNIT)  # of the parts that "rows" and "cols" make

    @property
    def size(self) -> int:
        return self.rows * self.cols

    def count(self, share: Share) -> int:
        return {None: 1, "rows": self.rows, "cols": self.cols, "all": self.size}[share]

    def fitted(self, split: Split, shape: Shape) -> Split:
        """One name for all the splits that give `shape` the same parts."""

        def plain(share: Share, size: int) -> Share:
            if size == 1 or self.count(share) == 1:
                return None
            return "rows" if share == "all" and self.cols == 1 else share

        return plain(split[ROW], shape[ROW]), plain(split[COL], shape[COL])

    def part(self, split: Split, shape: Shape) -> Shape:
        """Parts are equal, so the last ones may reach past the matrix, or lie wholly outside it.

        Those of a long side are a power of two, so that a fold's first steps are between whole parts.
        """

        def side(share: Share, size: int) -> int:
            if share and size > MAX_SIDE:
                return _power_of_two(cdiv(size, self.count(share)))
            unit = {"rows": self.units[ROW], "cols": self.units[COL]}.get(share or "", _UNIT)
            return int(unit * cdiv(size, unit * self.count(share))) if share else size

        split = self.fitted(split, shape)
        return side(split[ROW], shape[ROW]), side(split[COL], shape[COL])

    def extent(self, split: Split, shape: Shape) -> Shape:
        """Of all the parts together."""
        split, (rows, cols) = self.fitted(split, shape), self.part(split, shape)
        return rows * self.count(split[ROW]), cols * self.count(split[COL])


def _largest_shape(op: ir.Op) -> Shape | None:
    return max((x.type.shape for x in op.results + op.operands if is_matrix(x)), key=prod, default=None)


class Partition:
    """Matrices that meet element by element form a family with one split, which products fix first.

    Where two families meet that cannot agree, the matrix goes through shared memory. Loads and fills belong
    to no family: they are made in each split that is asked for.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._links: dict[Node, tuple[Node, bool]] = {}  # toward the family's head, and if it is transposed
        self._splits: dict[Node, Split] = {}
        self.products = [op for op in graph.ops if op.name == "mad"]
        for op in self.products:
            self._splits[op] = MAD_SPLITS[2]
        making = [op for op in graph.ops if op.name not in (*CONTROL, "load", "fill")]
        for op in making:
            for result in filter(is_matrix, op.results):
                self._join(op, result)
        for op in (op for op in graph.ops if op.name in CONTROL):
            for source, result in (pair for pair in carried(op) if is_matrix(pair[0])):
                self._join(source, result)
        for op in self.products:
            self._join(op, op.operands[2])
        for op in (op for op in making if op.name != "mad"):
            for operand in filter(is_matrix, op.operands):
                self._join(op, operand, op.name == "flip")

        sums = {self._head(op)[0] for op in self.products}
        constrained = [op for op in making if whole_axis(op) is not None]
        nodes: list[Node] = [*constrained, *(x for op in self.products for x in factors(op))]
        # Whether some sub-group needs whole rows of what a product gives.
        banded = [node for node in nodes if self._head(node)[0] in sums]
        self.needs_bands = bool(banded)
        # Bands load all of B. A result that is only packed is cheaper to exchange.
        self._has_bands = any(not (isinstance(node, ir.Op) and node.name == "pack") for node in banded)
        for op in self.products:
            for value, split in zip(factors(op), (MAD_SPLITS[0], across(ROW), MAD_SPLITS[3])):
                self._prefer(value, split)
        shapes = {op: shape for op in making if (shape := _largest_shape(op))}
        by_size = sorted(shapes, key=lambda op: -prod(shapes[op]))
        for op in by_size:
            if (axis := long_axis(shapes[op])) is not None:
                self._prefer(op, across(1 - axis))
        for op in constrained:
            self._prefer(op, across(whole_axis(op) or ROW))
        for op in by_size:
            self._prefer(op, across(ROW if shapes[op][COL] > _MAX_SUBGROUPS * shapes[op][ROW] else COL))

    def is_free(self, node: Node) -> bool:
        return isinstance(node, ir.Value) and self.graph.made_by(node, "load", "fill") is not None

    def _head(self, node: Node) -> tuple[Node, bool]:
        flipped = False
        while node in self._links:
            node, turn = self._links[node]
            flipped ^= turn
        return node, flipped

    def _join(self, x: Node, y: Node, flipped: bool = False) -> None:
        (head, x_flipped), (other, y_flipped) = self._head(x), self._head(y)
        flipped ^= x_flipped ^ y_flipped
        if head is other or self.is_free(x) or self.is_free(y):
            return
        if other in self._splits:
            split = _turned(self._splits[other], flipped)
            if self._splits.setdefault(head, split) != split:
                return
        self._links[other] = head, flipped

    def _prefer(self, node: Node, split: Split) -> None:
        head, flipped = self._head(node)
        self._splits.setdefault(head, _turned(split, flipped))

    def split(self, node: Node) -> Split:
        """Of a matrix, or of an operation's results."""
        head, flipped = self._head(node)
        return _turned(self._splits.setdefault(head, across(COL)), flipped)

    def grid(self) -> SubgroupGrid:
        """The one that suits instructions of one sub-group."""
        target = self.graph.program.target
        lanes = target.lanes
        limit = (
            _MAX_AMD_SUBGROUPS
            if target.vendor == "amd" and (lanes == 32 or self._has_bands)
            else _MAX_SUBGROUPS
        )
        matrices = [x for op in self.graph.ops for x in op.results if is_matrix(x)]
        if not self.products:
            if not (largest := max(matrices, key=lambda x: prod(x.type.shape), default=None)):
                return SubgroupGrid(1, 1)
            node = next(iter(self.graph.users[largest]), largest) if self.is_free(largest) else largest
            is_by_columns = self.split(node)[COL] is not None
            is_by_columns ^= isinstance(node, ir.Op) and node.name == "flip"
            size, side = prod(largest.type.shape), largest.type.shape[is_by_columns]
            if side <= MAX_SIDE:
                worth = cdiv(size, lanes * _WORDS_IN_A_LANE // 2)
                return SubgroupGrid(min(_MAX_SUBGROUPS, worth, cdiv(side, _UNIT)), 1)
            most = min(_MAX_SUBGROUPS_WITHOUT_PRODUCTS, cdiv(size, lanes * _WORDS_IN_A_LANE))
            return SubgroupGrid(cdiv(side, _power_of_two(cdiv(side, most))), 1)
        op = max(self.products, key=lambda op: prod(op.results[0].type.shape))
        kind, row = op.results[0].type, op.attrs["row"]
        units = (row.m, row.n) if row else (_UNIT, _UNIT)
        # With few rows, it is B that needs the sub-groups.
        sums = max(kind.shape[ROW], 32) * kind.shape[COL]
        if row and kind.dtype.bits == 64 and target.vendor == "nvidia":
            # Eight sub-groups would take all the registers, however small their parts. Four leave half.
            limit = min(limit, max(limit // 2, cdiv(sums, 2 * lanes * _WORDS_IN_A_LANE)))
        # Long rows need their sub-groups too, however small the products are.
        long = (x.type for x in matrices if not has_short_sides(x.type))
        least = min(limit, cdiv(max((prod(x.shape) for x in long), default=1), lanes * _WORDS_IN_A_LANE))
        most = max(least, min(limit, cdiv(sums, lanes * _WORDS_IN_A_LANE)))
        if self._has_bands:
            height = SubgroupGrid(limit, 1, units).part(MAD_SPLITS[0], kind.shape)[ROW]
            return SubgroupGrid(max(least, cdiv(kind.shape[ROW], height)), 1, units)

        def cost(grid: SubgroupGrid) -> tuple[int, int, int, int]:
            """The work in each sub-group, then what it loads."""
            rows, cols = grid.part(MAD_SPLITS[2], kind.shape)
            return rows * cols, rows + cols, grid.size, grid.rows

        sides = [(rows, cols) for rows in range(1, most + 1) for cols in range(1, most // rows + 1)]
        return min((SubgroupGrid(*pair, units) for pair in sides if prod(pair) >= least), key=cost)
