"""`reduce` and `scan` along an axis that is split among sub-groups, where the other axis is whole.

Float sums keep the IR's order. The functions below work along the columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.dtypes import int32, limits
from jointmatrix.frontend.matrices import MAX_SIDE, flipped
from jointmatrix.ir.rewriting import Index, Int
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, ROW
from jointmatrix.passes.exchange import Exchange
from jointmatrix.passes.partition import Split
from jointmatrix.passes.stage import shared_tile

_SLAB = 8  # the lines that one sub-group reduces at once
_COLUMN_UNIT = 32  # `columns` can cut any accumulator at its multiples without a shuffle


def fold_across(code: Exchange, op: ir.Op, part: ir.Value, split: Split) -> ir.Value:
    """This sub-group's part of the result. Every sub-group gets all of a `reduce`."""
    kind, how, axis = op.operands[0].type, op.attrs["kind"], op.attrs["axis"]
    is_long = kind.shape[axis] > MAX_SIDE
    if axis != (COL if is_long else ROW):
        part, kind, split = _flip(code, part), flipped(kind), (split[1], split[0])
    if not is_long:
        result = _reduce_short(code, part, kind, split, how)
    else:
        fold = _LongRows(code, kind, split, how)
        result = fold.reduce(part) if op.name == "reduce" else fold.scan(part)
    return result if axis == (COL if is_long else ROW) else _flip(code, result)


def _flip(code: Exchange, matrix: ir.Value) -> ir.Value:
    return code.make("flip", flipped(matrix.type), matrix)


def _columns(code: Exchange, matrix: ir.Value, start: int, count: int) -> ir.Value:
    kind = replace(matrix.type, shape=(matrix.type.shape[ROW], count))
    return matrix if kind == matrix.type else code.make("columns", kind, matrix, start=start)


def _reduce_short(code: Exchange, part: ir.Value, kind: ir.Matrix, split: Split, how: str) -> ir.Value:
    """Down the rows. The whole matrix goes through shared memory, some columns at a time, and each
    sub-group then folds a slab of them."""
    (rows, cols), (height, _) = kind.shape, code.grid.extent(split, kind.shape)
    top, row_type = code.corner(split, kind.shape)[ROW], replace(kind, shape=(1, cols))
    if height == rows and not (how == "add" and kind.dtype.is_float):
        part = code.make("reduce", row_type, part, kind=how, axis=ROW)
        rows = height = code.grid.count(split[ROW])
        top = code.place(split[ROW])
    widest = code.most_bytes // (height * kind.dtype.itemsize) // _COLUMN_UNIT * _COLUMN_UNIT
    width, slab = min(cols, max(widest, _COLUMN_UNIT)), min(_SLAB, cols)
    lines = code.make(
        "buffer",
        shared_tile(replace(kind, shape=(height, width + -width % slab)), COL),
        padded=width % slab != 0 or cols % slab != 0,
    )
    results = code.make(
        "buffer", ir.Shared(kind.dtype, (1, cols + -cols % (2 * _SLAB)), (0, 1)), padded=False
    )
    for left in range(0, cols, width):
        count = min(width, cols - left)
        piece = _columns(code, part, left, count)
        code.only_if(
            code.is_first_holder(split, kind.shape),
            lambda: code.effect("store", lines, piece, top, 0, writes=lines),
        )

        def fold(col: ir.Value) -> None:
            column = code.make("load", replace(kind, shape=(rows, slab)), lines, 0, col)
            total = code.make("reduce", replace(kind, shape=(1, slab)), column, kind=how, axis=ROW)
            code.effect("store", results, total, 0, code.int(col) + left, writes=results)

        code.loop((code.number * slab, count, code.grid.size * slab), [], fold, divergent=True, rolled=True)
    return code.make("load", row_type, results, 0, 0)


class _LongRows:
    """Parts are a power of two wide, so the highest bits of a column's number say which part has it."""

    def __init__(self, code: Exchange, kind: ir.Matrix, split: Split, how: str) -> None:
        self.code, self.kind, self.how = code, kind, how
        self.width, self.count = code.grid.part(split, kind.shape)[COL], code.grid.count(split[COL])
        self.place, self.writer = code.int(code.place(split[COL])), code.is_first_holder(split, kind.shape)
        self.pitch = CHUNK_BYTES // kind.dtype.itemsize

    def _combined(self, x: ir.Value, y: ir.Value, condition: Int | None = None) -> ir.Value:
        """`y`, where the condition does not hold."""

        def element(first: ir.Value, second: ir.Value, *_: ir.Value) -> ir.Value:
            both = self.code.make(self.how, first.type, first, second)
            return both if condition is None else self.code.make("select", both.type, condition, both, second)

        return self.code.map(self.kind.dtype, lambda b, a, *at: element(a, b), y, x)

    def _tree(self, matrices: Sequence[ir.Value]) -> ir.Value:
        """In the order of `reduce`."""
        while len(matrices) > 1:
            half = 1 << (len(matrices) - 1).bit_length() - 1
            pairs = [*map(self._combined, matrices, matrices[half:])]
            matrices = [*pairs, *matrices[len(pairs) : half]]
        return matrices[0]

    def _shared(self, matrix: ir.Value, pitch: int) -> ir.Value:
        """A buffer with each part's matrix, `pitch` columns apart. Those that nobody reads are stored too:
        LLVM would move their sums into the branch, and keep all the terms in registers until then."""
        code, shape = self.code, (self.kind.shape[ROW], self.count * pitch)
        buffer = code.make("buffer", ir.Shared(self.kind.dtype, shape, (0, 1)), padded=False)
        code.only_if(
            self.writer, lambda: code.effect("store", buffer, matrix, 0, self.place * pitch, writes=buffer)
        )
        return buffer

    def _load(self, buffer: ir.Value, col: Index, width: int) -> ir.Value:
        return self.code.make("load", replace(self.kind, shape=(self.kind.shape[ROW], width)), buffer, 0, col)

    def _without_padding(self, piece: ir.Value, start: Int) -> ir.Value:
        """The matrix's columns from `start` on, in which those past its end change no fold."""
        code, dtype, size = self.code, self.kind.dtype, self.kind.shape[COL]
        low, high = (-float("inf"), float("inf")) if dtype.is_float else limits(dtype)
        number = {"add": -0.0 if dtype.is_float else 0, "min": high, "max": low}[self.how]
        neutral = code.make("const", ir.Scalar(dtype), value=number)
        left = (size - start).to(int32)
        return code.map(
            dtype,
            lambda x, _, j: code.make("select", x.type, code.int(j).to(int32) < left, x, neutral),
            piece,
        )

    def _reduced(self, matrix: ir.Value) -> ir.Value:
        kind = replace(matrix.type, shape=(matrix.type.shape[ROW], 1))
        return self.code.make("reduce", kind, matrix, kind=self.how, axis=COL)

    def _reduced_part(self, part: ir.Value) -> ir.Value:
        """Without the padding of the part in which the matrix ends."""
        whole, rest = divmod(self.kind.shape[COL], self.width)
        if not rest:
            return self._reduced(part)
        code = self.code
        arms = [
            code.build([], lambda: [self._reduced(_columns(code, part, 0, n))]) for n in (self.width, rest)
        ]
        return code.make("if", arms[0].yields[0].type, self.place < whole, regions=arms, divergent=True)

    def reduce(self, part: ir.Value) -> ir.Value:
        if self.how != "add" or not self.kind.dtype.is_float:  # any order is exact
            buffer = self._shared(self._reduced_part(part), self.pitch)
            starts = range(0, self.kind.shape[COL], self.width)
            return self._tree([self._load(buffer, i * self.pitch, 1) for i in range(len(starts))])
        # The parts meet first, then pieces of them. Each sub-group does that for one strip of every piece.
        room = self.code.most_bytes // (self.count * self.kind.shape[ROW] * self.kind.dtype.itemsize)
        span = min(1 << max(room, self.pitch).bit_length() - 1, self.width)  # of each part, in a buffer
        strips = min(1 << self.count.bit_length() - 1, span // self.pitch)
        strip = min(span // strips, self.code.program.target.lanes)
        total = self._tree([*self._strips(part, span, strip, strips)])
        return self._reduced(self._load(self._shared(total, strip), 0, strip * strips))

    def _strips(self, part: ir.Value, span: int, strip: int, strips: int) -> Iterator[ir.Value]:
        """This sub-group's strip of each piece, summed over the parts."""
        mine = self.place % strips * strip
        for start in range(0, self.width, span):
            buffer = self._shared(_columns(self.code, part, start, span), span)
            for piece in range(0, span, strip * strips):
                terms = [self._load(buffer, mine + i * span + piece, strip) for i in range(self.count)]
                for i, first in enumerate(range(start + piece, self.count * self.width, self.width)):
                    if first + strip * strips > self.kind.shape[COL]:
                        terms[i] = self._without_padding(terms[i], mine + first)
                yield self._tree(terms)

    def scan(self, part: ir.Value) -> ir.Value:
        code = self.code
        part = code.make("scan", part.type, part, kind=self.how, axis=COL)
        for half in (1 << bit for bit in range((self.count - 1).bit_length())):
            buffer = self._shared(_columns(code, part, self.width - 1, 1), self.pitch)
            before = self._load(buffer, ((self.place & -half) - 1).max(0) * self.pitch, 1)
            part = self._combined(before, part, code.compute("ne", self.place & half, 0))
        return part
