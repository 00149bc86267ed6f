"""Moves tiles between memory and matrices.

Each move has a general path that checks every element, and a vector path for tiles that are inside,
contiguous and aligned. What is not known at compile time is tested once for the tile.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Condition, Index, Val, vector
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.products import ProductLowering
from jointmatrix.backends.simt.shared import CHUNK_BYTES, SHARED_POINTER, SharedArray
from jointmatrix.isa.layouts import COL, ROW

Corner = Sequence[Index]
Path = tuple[Condition, Callable[[], None]]


class Cursor:
    """A lane's place in a 2-D array, and the elements at steps from it."""

    def __init__(self, array: Strided, corner: Corner, origin: Corner) -> None:
        self.array, self.code = array, array.base.code
        self.at = [start + self.code.resize(offset, "i64") for start, offset in zip(corner, origin)]
        self.start = None if isinstance(array, SharedArray) else array.address(*self.at)
        self.in_range = cache(self._in_range)

    def _in_range(self, axis: int, step: Index) -> Condition:
        return self.code.compare("ult", self.at[axis] + self.code.resize(step, "i64"), self.array.shape[axis])

    def inside(self, row: Index, col: Index) -> Condition:
        return self.array.trusted or self.code.all(
            self.array.valid, self.in_range(ROW, row), self.in_range(COL, col)
        )

    def address(self, row: Index, col: Index) -> Val:
        array, code = self.array, self.code
        if isinstance(array, SharedArray):
            return code.cast("inttoptr", array.word(self.at, (row, col)), SHARED_POINTER)
        assert self.start is not None
        down, across = (array.offset(axis, code.resize(step, "i64")) for axis, step in enumerate((row, col)))
        return code.offset(code.offset(self.start, down), across)


class TileLowering(ProductLowering):
    @abstractmethod
    def opaque(self, x: Val) -> Val:
        """`x`, of which LLVM knows nothing."""

    def cursor(self, array: Strided, corner: Corner, origin: Corner) -> Cursor:
        """LLVM would compute the place of each element of a global tile ahead of the loops around it,
        and keep them all in registers. So it is not shown the tile's corner and strides."""
        if not isinstance(array, SharedArray):
            strides = tuple(self.opaque(x) if isinstance(x, Val) else x for x in array.strides)
            array, corner = replace(array, strides=strides), [self.opaque(self.code.value(x)) for x in corner]
        return Cursor(array, corner, origin)

    def collective_path(self, array: Strided, corner: Corner, matrix: Fragment, store: bool) -> Path | None:
        """A vendor's instruction that moves the whole tile, if it has one for this layout."""
        return None

    def runs_align(self, array: Strided, corner: Corner, axis: int, size: int) -> Condition:
        """Whether the tile is contiguous along `axis`, in runs that start on multiples of `size` bytes."""
        code, count = self.code, size // array.dtype.itemsize
        if count == 1 and size < CHUNK_BYTES:
            return True
        if isinstance(array, SharedArray) and (array.contiguous_axis != axis or not array.aligned):
            return array.contiguous_axis == axis and array.trusted and array.fixed_shape[axis] % count == 0
        contiguous = code.compare("eq", array.strides[axis], array.dtype.itemsize)
        if array.aligned and array.strides[axis] == array.dtype.itemsize:
            return self.program.options.trusted or code.compare("eq", corner[axis] & count - 1, 0)
        bits = code.cast("ptrtoint", array.base, "i64") | array.strides[1 - axis]
        on_boundary = code.compare("eq", (bits | corner[axis] * array.dtype.itemsize) & size - 1, 0)
        return code.all(contiguous, on_boundary)

    def _vector_path(self, array: Strided, corner: Corner, matrix: Fragment, store: bool) -> Path:
        code, layout, size = self.code, matrix.layout, array.dtype.itemsize
        if any(matrix.shape[axis] % layout.period(axis) for axis in (ROW, COL)):
            return False, lambda: None
        # A run ends at the lowest bit that belongs to the lane, to the shape or to 16 bytes.
        ends = [layout.mask(axis) | matrix.shape[axis] | CHUNK_BYTES // size for axis in (ROW, COL)]
        runs = [end & -end for end in ends]
        axis = ROW if runs[ROW] > runs[COL] else COL
        if isinstance(array, SharedArray) or array.aligned:
            axis = ROW if array.strides[ROW] == size else COL
            in_runs = array.aligned or (array.trusted and array.shape[axis] % runs[axis] == 0)
            runs[axis] = runs[axis] if in_runs and array.strides[axis] == size else 1
        run, runs[1 - axis] = runs[axis], 1
        type = (
            matrix.type
            if run == 1
            else vector(run * size // 4, "i32")
            if run * size > 4
            else f"i{run * size * 8}"
        )

        def move() -> None:
            cursor = Cursor(array, corner, self.origin(layout))
            with code.when(not store or self.is_first_holder(layout)):
                for row, col in matrix.offsets(runs=(runs[ROW], runs[COL])):
                    places = [(row + i, col) if axis == ROW else (row, col + i) for i in range(run)]
                    address = cursor.address(row, col)
                    if store:
                        code.store(
                            self.join(self.words([matrix.get(*at) for at in places]), type),
                            address,
                            run * size,
                        )
                        continue
                    loaded = code.load(type, address, run * size)
                    words = self.split(loaded, "i32") if size < 4 < run * size else [loaded]
                    for at, element in zip(places, self.elements(words, matrix.type)):
                        matrix.set(*at, self.scalars.stored(element, array.dtype))

        contiguous = run == 1 or self.runs_align(array, corner, axis, run * size)
        return code.all(array.covers(corner, matrix.shape), contiguous), move

    def _wide_store_path(self, array: Strided, corner: Corner, matrix: Fragment) -> Path | None:
        """Where four lanes hold neighbouring words of a row, they swap words until each has 16 bytes."""
        code, layout, run = self.code, matrix.layout, 4 // array.dtype.itemsize
        low, width = run.bit_length() - 1, 16 * run
        if (
            isinstance(array, SharedArray)
            or not (
                array.aligned
                and array.strides[COL] == array.dtype.itemsize
                and self.program.options.work_group
            )
            or not (
                run and layout.lane_bits[:2] == ((COL, low), (COL, low + 1)) and layout.period(COL) == 4 * run
            )
            or (None in layout.lane_bits or matrix.rolled)
            or (matrix.shape[ROW] % layout.period(ROW) or matrix.shape[COL] % width)
        ):
            return None

        def move() -> None:
            top, left = self.origin(layout)
            cursor = Cursor(array, corner, (top, left * 4))
            for row, col in product(
                layout.offsets(ROW, matrix.shape[ROW]), range(0, matrix.shape[COL], width)
            ):
                places = (col + 4 * run * word + i for word in range(4) for i in range(run))
                words = [
                    code.cast("bitcast", x, "i32") for x in self.words([matrix.get(row, j) for j in places])
                ]
                for bit in 1, 2:
                    is_upper = code.compare("ne", self.lane & bit, 0)
                    for i in (i for i in range(4) if not i & bit):
                        given = self.shuffle_word(
                            code.select(is_upper, words[i], words[i | bit]), self.lane ^ bit
                        )
                        words[i], words[i | bit] = (
                            code.select(is_upper, given, words[i]),
                            code.select(is_upper, words[i | bit], given),
                        )
                code.store(code.pack(words), cursor.address(row, col), CHUNK_BYTES)

        return array.covers(corner, matrix.shape), move

    def _move(self, array: Strided, corner: Corner, matrix: Fragment, store: bool) -> Fragment:
        code = self.code

        def checked() -> None:
            cursor = self.cursor(array, corner, self.origin(matrix.layout))
            first = not store or self.is_first_holder(matrix.layout)
            for row, col in matrix.offsets():
                mine = self.holds(matrix, ROW, row), self.holds(matrix, COL, col)
                inside, address = code.all(first, *mine, cursor.inside(row, col)), cursor.address(row, col)
                if store:
                    self.write_element(matrix.get(row, col), array.dtype, address, inside)
                else:
                    matrix.set(row, col, self.read_element(array.dtype, address, inside))

        def arm(path: Callable[[], None]) -> list[Val]:
            path()
            return [] if store or matrix.rolled else self.flatten(matrix)

        condition, fast = (
            self.collective_path(array, corner, matrix, store)
            or (store and self._wide_store_path(array, corner, matrix))
            or self._vector_path(array, corner, matrix, store)
        )
        if isinstance(condition, bool):
            (fast if condition else checked)()
            return matrix
        words = code.choose(condition, lambda: arm(fast), lambda: arm(checked))
        return self.unflatten(matrix, words) if words else matrix

    def op_load(self, op: ir.Op, array: Strided, *corner: Val) -> Fragment:
        array = replace(array, trusted=False) if op.attrs.get("checked") else array
        return self._move(array, corner, self.fragment(op.results[0]), store=False)

    def op_store(self, op: ir.Op, array: Strided, matrix: Fragment, *corner: Val) -> None:
        array = replace(array, trusted=False) if op.attrs.get("checked") else array
        with self.writing():
            self._move(array, corner, matrix, store=True)
