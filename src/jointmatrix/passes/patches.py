"""Turns what reads a view of `patches` into reads of its image. Until then, it is staged as any array is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.dtypes import int32, int64, uint32, uint64
from jointmatrix.ir.analysis import Graph
from jointmatrix.ir.patches import Divisor, WindowFacts, Windows
from jointmatrix.ir.rewriting import Builder, Index, Int, Operand, Rewriter
from jointmatrix.passes.dead_code import remove_dead_code

_LONGEST_TILE = 2**16


def patches_of(graph: Graph, view: ir.Value) -> tuple[ir.Op, bool] | None:
    """The `patches` that a view comes from, and whether it is their transpose."""
    op = graph.made_by(view, "patches", "transpose", "slice")
    if op is None or op.name == "patches":
        return (op, False) if op else None
    found = patches_of(graph, op.operands[0])
    return found and (found[0], found[1] ^ (op.name == "transpose"))


class Im2col:
    """Emits the arithmetic that finds a view's rows and columns in its (n, h, w, c) image."""

    def __init__(self, code: Rewriter, graph: Graph, view: ir.Value) -> None:
        found = patches_of(graph, view)
        assert found is not None
        op, self.transposed = found
        self.code: Builder = code
        self.facts: WindowFacts = op.attrs["facts"]
        self.image, group, *numbers = (code[x] for x in op.operands)
        self.windows = windows = Windows.of([*map(code.int, numbers)])
        self.first_channel = code.int(group).to(int32) * windows.channels.value
        self.size = [windows.size[0], (code.int(group) >= 0).select(windows.size[1], 0)]
        transposed = self.transposed
        while cut := graph.made_by(view, "transpose", "slice"):
            view, transposed = cut.operands[0], transposed ^ (cut.name == "transpose")
            if cut.name == "slice":  # only passes slice it, and only from the start
                axis, stop = cut.attrs["axis"] ^ transposed, code.int(code[cut.operands[2]])
                self.size[axis] = stop.max(0).min(self.size[axis].to(int64)).to(int32)

    def upright(self, pair: Sequence[Index]) -> Sequence[Index]:
        return pair[::-1] if self.transposed else pair

    def corner(self, at: Sequence[ir.Value]) -> list[Int]:
        """The row and the column of a tile, as int32. If it lies far outside, it comes nearer."""
        row, col = at[::-1] if self.transposed else at
        near = (self.code.int(x).max(-_LONGEST_TILE).min(n.to(int64)) for x, n in zip((row, col), self.size))
        return [x.to(int32) for x in near]

    def _divide(self, x: Int, by: Divisor) -> tuple[Int, Int]:
        product = x.to(uint32).to(uint64) * by.factor.to(uint64)
        quotient = self.code.compute("shr", product, (by.shift & 63).to(uint64)).to(int32)
        return quotient, x - quotient * by.value

    def _past(self, axis: int) -> Int:
        return self.code.int(self.code.make("size", ir.Scalar(int64), self.image, axis=axis)).to(int32)

    def pixel(self, row: Int) -> list[Int]:
        """(n, h, w) of a window's corner. Outside the view, n is outside the image."""
        windows, inside = self.windows, row.to(uint32) < self.size[0].to(uint32)
        line, q = self._divide(inside.select(row, 0), windows.width)
        n, p = self._divide(line, windows.height)
        h, w = (x * stride + start for x, stride, start in zip((p, q), windows.stride, windows.start))
        return [inside.select(n, self._past(0)), h, w]

    def tap(self, col: Int) -> list[Int]:
        """(h, w, c) from a window's corner. Outside the view, c is outside the image."""
        windows, inside = self.windows, col.to(uint32) < self.size[1].to(uint32)
        tap, channel = self._divide(inside.select(col, 0), windows.channels)
        h, w = map(Int.__mul__, self._divide(tap, windows.taps_across), windows.dilation)
        return [h, w, inside.select(channel + self.first_channel, self._past(3))]

    def regions(self, row: Int, col: Int) -> list[ir.Region]:
        """Those of a `gather` of the tile at this corner."""
        code = self.code

        def region(indices: Callable[[Int], list[Int]]) -> ir.Region:
            return code.build([ir.Scalar(int32)], lambda i: indices(code.int(i)))

        return [
            region(lambda i: [*self.pixel(row + i), code.int(0, int32)]),
            region(lambda j: [code.int(0, int32), *self.tap(col + j)]),
        ]


class _Patches(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name not in ("load", "copy") or not patches_of(self.graph, op.operands[-3]):
            return self.copy(op)
        im2col = Im2col(self, self.graph, op.operands[-3])
        row, col = im2col.corner([self[x] for x in op.operands[-2:]])
        if op.name == "load":
            return [self._by_elements(op.results[0].type, im2col, row, col)]
        tile = self.transpose(self[op.operands[0]]) if im2col.transposed else self[op.operands[0]]
        size = tile.type.dtype.itemsize
        attrs = op.attrs | {"run": (op.attrs["unit"] or size) // size, "small": im2col.facts.is_small}
        attrs["through_l1"] = im2col.facts.fits_l1
        return self.emit(
            "gather", [], tile, im2col.image, regions=im2col.regions(row, col), writes=tile, **attrs
        )

    def _by_elements(self, kind: ir.Matrix, im2col: Im2col, row: Int, col: Int) -> ir.Value:
        def element(_: ir.Value, *at: ir.Value) -> list[ir.Value]:
            i, j = im2col.upright([self.int(x).to(int32) for x in at])
            (n, top, left), (h, w, c) = im2col.pixel(row + i), im2col.tap(col + j)
            indices = (x.to(int64) for x in (n, top + h, left + w, c))
            return [self.make("get", ir.Scalar(kind.dtype), im2col.image, *indices, checked=True)]

        places = self.make("fill", replace(kind, dtype=int32), self.value(0, int32))
        body = self.build([ir.Scalar(int32), *2 * [ir.Scalar(int64)]], element)
        return self.make("apply", kind, places, regions=[body], shape=kind.shape)


def has_patches(program: ir.Program) -> bool:
    return any(op.name == "patches" for op in program.body.walk())


def lower_patches(program: ir.Program) -> ir.Program:
    """For a GPU or the checker."""
    return remove_dead_code(_Patches(program).rewrite()) if has_patches(program) else program
