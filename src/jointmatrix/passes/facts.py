"""What the passes may know of a launch's arguments. A work-group kernel is compiled once for each `Facts`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

from jointmatrix import ir
from jointmatrix.arrays.view import Geometry
from jointmatrix.dtypes import int64
from jointmatrix.ir.analysis import TILE_ACCESSES, Graph, deciders, is_array, reach
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.passes.divisibility import zeros_of
from jointmatrix.passes.split_k import find_split_k, uses_clusters
from jointmatrix.passes.tile_order import MAX_FEW_TILES, is_uneven, row_axis, tile_grid

MAX_COORDINATE = 2**30  # TMA's have 32 bits, and a tile's corner plus its side must not wrap
TMA_MAX_AXES, _TMA_MAX_STRIDE = 5, 2**40
_SECTOR_BYTES, _LINE_BYTES, _LONG_ROW_BYTES = 32, 128, 4096
_STREAMED_BYTES = 40 * 10**6  # a loop that reads a smaller array again finds it in L2
_OF_SIZES: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "floordiv": operator.floordiv,
    "min": min, "max": max,
}  # fmt: skip


class MemoryLayout(NamedTuple):
    axis: int  # along which neighbours are nearest
    aligned: bool  # they touch, and each run of them starts on 16 bytes
    unit: int  # the bytes, up to 16, that those runs start and end on; an element's if they do not touch
    in_reach: bool  # a tensor map can hold its sizes and strides

    @property
    def whole_chunks(self) -> bool:
        return self.unit == CHUNK_BYTES

    @staticmethod
    def of(geometry: Geometry, address: int) -> MemoryLayout:
        dtype, shape, strides = geometry
        long = [axis for axis, size in enumerate(shape) if size > 1]

        def is_aligned(axis: int) -> bool:
            others = (address, *(strides[i] for i in long if i != axis))
            touching = axis not in long or strides[axis] == dtype.itemsize
            return touching and all(number % CHUNK_BYTES == 0 for number in others)

        aligned = [axis for axis in range(len(shape)) if is_aligned(axis)]
        axis = aligned[-1] if aligned else min(long[::-1], key=lambda i: abs(strides[i]), default=0)
        unit = dtype.itemsize
        if shape and (axis not in long or strides[axis] == unit):
            unit = gcd(CHUNK_BYTES, address, shape[axis] * unit, *(strides[i] for i in long if i != axis))
        in_reach = (
            len(shape) <= TMA_MAX_AXES
            and all(0 < size <= MAX_COORDINATE // 2 for size in shape)
            and all(0 < strides[i] < _TMA_MAX_STRIDE for i in long)
        )
        return MemoryLayout(axis, bool(aligned), unit, in_reach)


class Call(NamedTuple):
    """What matters of a launch's addresses and numbers. It is found at each launch."""

    divisors: tuple[int, ...]  # the power of two, up to 16, that divides each of `Probe.watched`
    overlapping: tuple[int, ...]  # the arrays that share memory with another, of which one is written


class Facts(NamedTuple):
    """Parameters are named by their positions."""

    layouts: tuple[tuple[int, MemoryLayout], ...]
    zeros: tuple[tuple[int, int], ...]  # the trailing zero bits of integers
    overlapping: tuple[int, ...]
    few_tiles: bool  # each `tiles` can count in 32 bits
    paired: bool  # work-groups 2i and 2i + 1 always take tiles that are neighbours in a column
    one_each: bool = False  # a persistent grid is as well one with a cluster for each tile
    split_k: bool = False  # and each work-group of that cluster should take one part of K
    streamed: int | None = None  # an array that is too large for L2 to keep, and that no later tile needs

    def layout(self, program: ir.Program, array: ir.Value) -> MemoryLayout:
        return dict(self.layouts)[program.body.params.index(array)]

    def written(self, program: ir.Program) -> set[ir.Value]:
        """The arrays whose contents may change while the kernel runs."""
        return {program.body.params[i] for i in (*program.written, *self.overlapping)}

    def assumed_zeros(self, graph: Graph) -> dict[ir.Value, int]:
        program = graph.program
        known = {program.body.params[i]: count for i, count in self.zeros}
        for op in (op for op in graph.ops if op.name == "size"):
            origin = graph.origin(op.operands[0])
            if origin and isinstance(origin.array.type, ir.Global):
                layout = self.layout(program, origin.array)
                if layout.whole_chunks and origin.axes[op.attrs["axis"]] == layout.axis:
                    known[op.results[0]] = zeros_of(CHUNK_BYTES // origin.array.type.dtype.itemsize)
        return known


@lru_cache(maxsize=1024)
def _spans(geometries: tuple[Geometry, ...]) -> list[tuple[int, int]]:
    return [geometry.span() for geometry in geometries]


class Probe:
    """Finds the facts of one program's launches."""

    def __init__(self, program: ir.Program) -> None:
        self.graph = graph = Graph(program)
        params = program.body.params
        self.arrays = [i for i, x in enumerate(params) if is_array(x)]
        self.writes = [n for n, i in enumerate(self.arrays) if i in program.written]
        corners = (x for op in graph.ops if op.name in TILE_ACCESSES for x in op.operands[-2:])
        bounds = (x for op in graph.ops if op.name == "slice" for x in op.operands[1:])
        dividends = (op.operands[0] for op in graph.ops if op.name == "mod")
        needed = reach([*corners, *bounds, *dividends], graph.sources)
        self.numbers = [
            i for i, x in enumerate(params) if x in needed and not is_array(x) and x.type.dtype.is_integer
        ]
        self.watched = self.arrays + self.numbers
        self.loops = [op for op in graph.ops if op.name == "tiles"]
        self.is_only_tiles = self._is_only_tiles()
        self.split_k = find_split_k(graph, self.loops[0].regions[0]) if self.is_only_tiles else None

    def _is_only_tiles(self) -> bool:
        """Whether the kernel does the same on any grid: all its effects are in one `tiles`."""
        graph = self.graph
        return (
            graph.program.options.work_group
            and len(self.loops) == 1
            and not graph.around(self.loops[0])
            and not any(op.name in ("group_id", "group_count") for op in graph.ops)
            and all(self.loops[0] in graph.around(op) for op in graph.ops if op.writes)
        )

    @cached_property
    def _axes_of(self) -> dict[int, set[int]]:
        """For each array that tiles are loaded from or stored to, the axes of `tiles` that place them all."""
        graph, params, found = self.graph, self.graph.program.body.params, dict[int, set[int]]()
        corner = self.loops[0].regions[0].params[: len(deciders(self.loops[0]))]
        for op in (op for op in graph.ops if op.name in ("load", "store")):
            needed = reach([op.operands[0], *op.operands[-2:]], graph.sources)
            axes = {axis for axis, x in enumerate(corner) if x in needed}
            for i in (params.index(x) for x in graph.arrays(op.operands[0]) if x in params):
                found[i] = found.get(i, axes) & axes
        return found

    @cached_property
    def _operands(self) -> set[int]:
        """The arrays that an A or a B is loaded from."""
        graph, params = self.graph, self.graph.program.body.params
        loads = (op for op in graph.ops if op.name == "load" and op.results[0].type.use != "accumulator")
        return {params.index(x) for op in loads for x in graph.arrays(op.operands[0]) if x in params}

    def _streamed(self, counts: list[int], geometries: Sequence[Geometry]) -> int | None:
        """The largest such array. Two tiles that are neighbours in a column run together. Short rows that
        share lines of L2 would lose them before their neighbours have come."""
        sizes = {}
        for i, axes in self._axes_of.items():
            most = [1 + (axis == row_axis(self.loops[0])) for axis in range(len(counts))]
            dtype, shape, strides = geometries[self.arrays.index(i)]
            shares_lines = any(dtype.itemsize < x < _LONG_ROW_BYTES and x % _LINE_BYTES for x in strides)
            if not shares_lines and all(
                axis in axes or count <= most[axis] for axis, count in enumerate(counts)
            ):
                sizes[i] = dtype.itemsize * prod(size for size, stride in zip(shape, strides) if stride)
        return max((i for i in sizes if sizes[i] >= _STREAMED_BYTES), key=sizes.__getitem__, default=None)

    def _evaluate(self, value: ir.Value, geometries: Sequence[Geometry]) -> int | None:
        """An integer that the arrays' sizes decide, and that has 30 bits all the way."""
        op, number = self.graph.maker.get(value), None
        if op and op.name == "size" and (origin := self.graph.origin(op.operands[0])):
            array = self.arrays.index(self.graph.program.body.params.index(origin.array))
            number = geometries[array].shape[origin.axes[op.attrs["axis"]]]
        elif op and op.name == "const" and value.type.dtype is int64:
            number = op.attrs["value"]
        elif op and op.name in _OF_SIZES and value.type.dtype is int64:
            x, y = (self._evaluate(operand, geometries) for operand in op.operands)
            number = (
                None
                if x is None or y is None or (op.name, y) == ("floordiv", 0)
                else _OF_SIZES[op.name](x, y)
            )
        return number if number is not None and 0 <= number <= MAX_COORDINATE else None

    def _tile_counts(self, loop: ir.Op, geometries: Sequence[Geometry]) -> list[int] | None:
        sizes = [self._evaluate(x, geometries) for x in deciders(loop)]
        sides = (1,) * (len(sizes) - len(loop.attrs["tile"])) + loop.attrs["tile"]
        counts = [-(size // -side) for size, side in zip(sizes, sides) if size is not None]
        return counts if len(counts) == len(sizes) else None

    def call(self, values: Sequence[Any], geometries: tuple[Geometry, ...]) -> Call:
        divisors = tuple([(x := values[i] | CHUNK_BYTES) & -x for i in self.watched])
        bounds = [
            (values[i] + low, values[i] + high) for i, (low, high) in zip(self.arrays, _spans(geometries))
        ]
        overlapping = {
            self.arrays[n]
            for written in self.writes
            for other, (low, high) in enumerate(bounds)
            if other != written and low < bounds[written][1] and bounds[written][0] < high
            for n in (written, other)
        }
        return Call(divisors, (*sorted(overlapping),))

    def facts(self, call: Call, geometries: Sequence[Geometry], groups: int, is_persistent: bool) -> Facts:
        """`groups` is about the size of the grid."""
        layouts = zip(self.arrays, map(MemoryLayout.of, geometries, call.divisors))
        zeros = zip(self.numbers, map(zeros_of, call.divisors[len(self.arrays) :]))
        counts = [self._tile_counts(op, geometries) for op in self.loops]
        few_tiles = all(x is not None and max(prod(x), groups) <= MAX_FEW_TILES for x in counts)
        facts = Facts((*layouts,), (*zeros,), call.overlapping, few_tiles, paired=False)
        if not is_persistent or len(self.loops) != 1 or not counts[0]:
            return facts
        loop, total, turns = self.loops[0], prod(counts[0]), len(self.split_k.turns) if self.split_k else 1
        if self.graph.program.options.row_major:  # such short tiles are slower in pairs, or if evicted first
            return facts._replace(one_each=self.is_only_tiles and 0 < total <= groups)
        is_hopper = self.graph.program.target.name == "sm_90"
        facts = facts._replace(streamed=self._streamed(counts[0], geometries) if is_hopper else None)
        if is_hopper and uses_clusters(self.graph.program.target, total, turns):
            return facts._replace(one_each=True, split_k=True)
        is_even = counts[0][row_axis(loop)] % 2 == 0 and not is_uneven(self.graph, loop)
        # A pair shares its loads. In one wave that pays only where rows straddle sectors, which slows TMA.
        strides = (x for i in self._operands for x in geometries[self.arrays.index(i)].strides)
        is_ragged = is_hopper and any(x % _SECTOR_BYTES == CHUNK_BYTES for x in strides)
        if is_even and groups > 1 and (total > groups or is_ragged):
            return facts._replace(paired=True)
        return facts._replace(one_each=self.is_only_tiles and 0 < total <= groups)

    def tile_grid(self, geometries: Sequence[Geometry], cluster: int) -> tuple[int, int, int]:
        """For a program that was scheduled with `Facts.one_each`."""
        return tile_grid(self.loops[0], self._tile_counts(self.loops[0], geometries) or (), cluster)
