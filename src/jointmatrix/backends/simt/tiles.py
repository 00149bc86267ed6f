"""Moves tiles between memory and matrices.

Each move has a general path that checks every element, and vector paths for tiles that are contiguous
and aligned. What is not known at compile time is tested once for the tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import product

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Condition, Index, Val, vector
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.part import Part
from jointmatrix.backends.simt.shared import SHARED_POINTER, SharedArray
from jointmatrix.dtypes import int8, int16, int32, uint8, uint16
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, ROW

Corner = Sequence[Index]
Path = tuple[Condition, Callable[[], None]]
_WITHIN_INT32 = int8, uint8, int16, uint16, int32


class Cursor:
    """A lane's place in a 2-D array, and the elements at steps from it."""

    def __init__(self, array: Strided, corner: Corner, origin: Corner) -> None:
        self.array, self.code = array, array.base.code
        self.at = [start + self.code.resize(offset, "i64") for start, offset in zip(corner, origin)]
        self.start = array.base if isinstance(array, SharedArray) else array.address(*self.at)
        self.in_range = cache(self._in_range)

    def _in_range(self, axis: int, step: Index) -> Condition:
        return self.code.compare("ult", self.at[axis] + self.code.resize(step, "i64"), self.array.shape[axis])

    def inside(self, row: Index, col: Index) -> Condition:
        return self.array.unchecked or self.code.all(
            self.array.valid, self.in_range(ROW, row), self.in_range(COL, col)
        )

    def address(self, row: Index, col: Index) -> Val:
        array, code = self.array, self.code
        if isinstance(array, SharedArray):
            return code.cast("inttoptr", array.word(self.at, (row, col)), SHARED_POINTER)
        down, across = (array.offset(axis, code.resize(step, "i64")) for axis, step in enumerate((row, col)))
        return code.offset(code.offset(self.start, down), across)


class GatherCursor(Cursor):
    """Its rows are not neighbours: `rows` gives the array's row for each step down."""

    def __init__(self, array: Strided, rows: Callable[[Index], Val], col: Index, left: Index) -> None:
        super().__init__(array, (0, col), (0, left))
        self.rows = cache(rows)
        self.row_start = cache(lambda row: self.code.offset(self.start, array.offset(ROW, self.rows(row))))

    def _in_range(self, axis: int, step: Index) -> Condition:
        return super()._in_range(axis, self.rows(step) if axis == ROW else step)

    def address(self, row: Index, col: Index) -> Val:
        if isinstance(self.array, SharedArray):
            return super().address(self.rows(row), col)
        return self.code.offset(self.row_start(row), self.array.offset(COL, self.code.resize(col, "i64")))


class Gather32Cursor(GatherCursor):
    """For row numbers that fit int32. One comparison and one wide product then serve each row."""

    def __init__(self, array: Strided, rows: Callable[[Index], Val], col: Index, left: Index) -> None:
        code = array.base.code
        super().__init__(array, lambda row: code.cast("trunc", rows(row), "i32"), col, left)
        self.row_start = cache(
            lambda row: code.offset(self.start, array.offset(ROW, code.resize(self.rows(row), "i64")))
        )
        self.height = code.value(code.resize(code.clamp(array.shape[ROW], 0, 2**31), "i32"), "i32")

    def inside(self, row: Index, col: Index) -> Condition:
        code, array = self.code, self.array
        limit = code.select(code.all(array.valid, self.in_range(COL, col)), self.height, 0)
        return code.compare("ult", self.rows(row), limit)


def _widened_from_int32(program: ir.Program) -> set[ir.Value]:
    """The int64 matrices whose elements are known to fit int32."""
    found = set()
    for op in (op for op in program.body.walk() if op.name == "apply"):
        body = op.regions[0]
        casts = {x.results[0]: x.operands[0].type.dtype for x in body.ops if x.name == "cast"}
        found |= {m for m, x in zip(op.results, body.yields) if casts.get(x) in _WITHIN_INT32}
    return found


class Tiles(Part):
    @cached_property
    def _short_rows(self) -> set[ir.Value]:
        return _widened_from_int32(self.program)

    def cursor(self, array: Strided, corner: Corner, origin: Corner) -> Cursor:
        """LLVM would compute the place of each element of a global tile ahead of the loops around it,
        and keep them all in registers. So it is not shown the tile's corner and strides."""
        return Cursor(*self._hidden(array, corner), origin)

    def _hidden(self, array: Strided, corner: Corner) -> tuple[Strided, Corner]:
        if isinstance(array, SharedArray):
            return array, corner
        strides = tuple(self.gpu.opaque(x) if isinstance(x, Val) else x for x in array.strides)
        return replace(array, strides=strides), [self.gpu.opaque(self.code.value(x)) for x in corner]

    def collective_path(self, array: Strided, corner: Corner, matrix: Fragment, store: bool) -> Path | None:
        """A vendor's instruction that moves the whole tile, if it has one for this layout."""
        return None

    def runs_align(self, array: Strided, corner: Corner, axis: int, size: int) -> Condition:
        """Whether the tile is contiguous along `axis`, in runs that start on multiples of `size` bytes."""
        code, count = self.code, size // array.dtype.itemsize
        if count == 1 and size < CHUNK_BYTES:
            return True
        if isinstance(array, SharedArray) and (array.contiguous_axis != axis or not array.aligned):
            return array.contiguous_axis == axis and array.unchecked and array.fixed_shape[axis] % count == 0
        contiguous = code.compare("eq", array.strides[axis], array.dtype.itemsize)
        if array.aligned and array.strides[axis] == array.dtype.itemsize:
            is_promised = (
                array.unchecked if isinstance(array, SharedArray) else self.program.options.unchecked
            )
            return is_promised or code.compare("eq", corner[axis] & count - 1, 0)
        bits = code.cast("ptrtoint", array.base, "i64") | array.strides[1 - axis]
        on_boundary = code.compare("eq", (bits | corner[axis] * array.dtype.itemsize) & size - 1, 0)
        return code.all(contiguous, on_boundary)

    def read_run(self, type: str, address: Val, inside: Condition, size: int) -> Val:
        """`size` aligned bytes, or zeros without touching them."""
        code = self.code
        return code.choose(inside, lambda: [code.load(type, address, size)], lambda: [code.const(type, 0)])[0]

    def write_run(self, value: Val, address: Val, inside: Condition, size: int) -> None:
        with self.code.when(inside):
            self.code.store(value, address, size)

    def _run_of(self, array: Strided, matrix: Fragment) -> tuple[int, int]:
        """The axis and the length of what a lane can move at once."""
        layout, size = matrix.layout, array.dtype.itemsize
        # A run ends at the lowest bit that belongs to the lane, to the shape or to 16 bytes.
        ends = [layout.mask(axis) | matrix.shape[axis] | CHUNK_BYTES // size for axis in (ROW, COL)]
        runs = [end & -end for end in ends]
        if not isinstance(array, SharedArray) and not array.aligned:
            # The first lanes are neighbours along the axis that the layout was chosen for.
            first = layout.lane_bits[0]
            axis = first[0] if first else ROW if runs[ROW] > runs[COL] else COL
            return axis, runs[axis]
        axis = ROW if array.strides[ROW] == size else COL
        in_runs = array.aligned or (array.unchecked and array.shape[axis] % runs[axis] == 0)
        return axis, runs[axis] if in_runs and array.strides[axis] == size else 1

    def _move_runs(
        self, cursor: Cursor, matrix: Fragment, store: bool, axis: int, run: int, masked: bool
    ) -> None:
        """If `masked`, each run is wholly inside the array or wholly outside. Otherwise all are inside."""
        code, dtype = self.code, cursor.array.dtype
        size, first = run * dtype.itemsize, not store or self.gpu.matrices.is_first_holder(matrix.layout)
        type = matrix.type if run == 1 else vector(size // 4, "i32") if size > 4 else f"i{8 * size}"
        with code.when(first):
            for row, col in matrix.offsets(runs=(run, 1) if axis == ROW else (1, run)):
                places = [(row + i, col) if axis == ROW else (row, col + i) for i in range(run)]
                address = cursor.address(row, col)
                inside = not masked or self._is_inside(cursor, matrix, row, col)
                if store:
                    value = self.gpu.join(self.gpu.words([matrix.get(*at) for at in places]), type)
                    self.write_run(value, address, inside, size)
                    continue
                loaded = self.read_run(type, address, inside, size)
                words = self.gpu.split(loaded, "i32") if dtype.itemsize < 4 < size else [loaded]
                for at, element in zip(places, self.gpu.elements(words, matrix.type)):
                    matrix.set(*at, self.scalars.stored(element, dtype))

    def _is_inside(self, cursor: Cursor, matrix: Fragment, row: Index, col: Index) -> Condition:
        mine = self.gpu.matrices.holds(matrix, ROW, row), self.gpu.matrices.holds(matrix, COL, col)
        return self.code.all(*mine, cursor.inside(row, col))

    def _vector_path(self, array: Strided, corner: Corner, matrix: Fragment, store: bool) -> Path | None:
        if any(matrix.shape[axis] % matrix.layout.period(axis) for axis in (ROW, COL)):
            return None
        axis, run = self._run_of(array, matrix)

        def move() -> None:
            cursor = Cursor(array, corner, self.gpu.origin(matrix.layout))
            self._move_runs(cursor, matrix, store, axis, run, masked=False)

        contiguous = run == 1 or self.runs_align(array, corner, axis, run * array.dtype.itemsize)
        return self.code.all(array.covers(corner, matrix.shape), contiguous), move

    def _masked_path(
        self, op: ir.Op, array: Strided, corner: Corner, matrix: Fragment, rows: Fragment | None
    ) -> Path | None:
        """For a tile that may leave its array, so long as no run does so in its middle."""
        code, (axis, run) = self.code, self._run_of(array, matrix)
        if run == 1 or isinstance(array, SharedArray) or (rows and axis == ROW):
            return None
        store = op.writes is not None
        length = code.value(array.shape[axis])
        is_within = code.compare("sle", corner[axis], length - matrix.shape[axis])
        ends_well = code.value(code.compare("eq", length & run - 1, 0)) | code.value(is_within)

        def move() -> None:
            cursor = self._place(op, array, corner, matrix, rows)
            self._move_runs(cursor, matrix, store, axis, run, masked=True)

        if op.attrs.get("whole") and array.aligned:
            return True, move
        return code.all(self.runs_align(array, corner, axis, run * array.dtype.itemsize), ends_well), move

    def _place(
        self, op: ir.Op, array: Strided, corner: Corner, matrix: Fragment, rows: Fragment | None
    ) -> Cursor:
        origin = self.gpu.origin(matrix.layout)
        if not rows:
            return self.cursor(array, corner, origin)
        is_short = op.operands[-2] in self._short_rows and not isinstance(array, SharedArray)
        kind = Gather32Cursor if is_short else GatherCursor
        return kind(array, lambda row: rows.get(row, 0), corner[COL], origin[COL])

    def _wide_path(self, array: Strided, corner: Corner, matrix: Fragment, store: bool) -> Path | None:
        """Where four lanes hold neighbouring words of a product's row or column, they move 16 bytes each,
        and swap words."""
        code, layout, run = self.code, matrix.layout, 4 // array.dtype.itemsize
        axis = layout.lane_bits[0][0] if layout.lane_bits[0] else COL
        low, width = run.bit_length() - 1, 16 * run
        if (
            isinstance(array, SharedArray)
            or (self.program.options.work_group and not array.aligned)
            or not (run and layout.lane_bits[:2] == ((axis, low), (axis, low + 1)))
            or (layout.period(axis) != 4 * run or None in layout.lane_bits or matrix.rolled)
            or (matrix.shape[1 - axis] % layout.period(1 - axis) or matrix.shape[axis] % width)
            or (array.aligned and array.strides[axis] != array.dtype.itemsize)
        ):
            return None

        def swapped(words: list[Val]) -> list[Val]:
            """Transposes the 4 × 4 words of four lanes."""
            for bit in 1, 2:
                is_upper = code.compare("ne", self.gpu.lane & bit, 0)
                for i in (i for i in range(4) if not i & bit):
                    given = self.gpu.shuffle_word(
                        code.select(is_upper, words[i], words[i | bit]), self.gpu.lane ^ bit
                    )
                    words[i], words[i | bit] = (
                        code.select(is_upper, given, words[i]),
                        code.select(is_upper, words[i | bit], given),
                    )
            return words

        def move() -> None:
            origin = self.gpu.origin(layout)
            origin[axis] *= 4
            cursor, order = Cursor(array, corner, origin), 1 if axis == COL else -1
            lines = layout.offsets(1 - axis, matrix.shape[1 - axis])
            for line, start in product(lines, range(0, matrix.shape[axis], width)):
                places = [
                    (line, start + 4 * run * word + i)[::order] for word in range(4) for i in range(run)
                ]
                address = cursor.address(*places[0])
                if store:
                    words = self.gpu.words([matrix.get(*at) for at in places])
                    chunk = code.pack(swapped([code.cast("bitcast", x, "i32") for x in words]))
                    code.store(chunk, address, CHUNK_BYTES)
                    continue
                words = swapped(self.gpu.split(code.load("<4 x i32>", address, CHUNK_BYTES), "i32"))
                for at, element in zip(places, self.gpu.elements(words, matrix.type)):
                    matrix.set(at[ROW], at[COL], self.scalars.stored(element, array.dtype))

        is_aligned = self.runs_align(array, corner, axis, CHUNK_BYTES)
        return code.all(array.covers(corner, matrix.shape), is_aligned), move

    def _paths(
        self, op: ir.Op, array: Strided, corner: Corner, matrix: Fragment, rows: Fragment | None
    ) -> list[Path]:
        """The fastest first."""
        where = array, corner, matrix, op.writes is not None
        if rows or (op.results or op.operands[1:])[0] in self.gpu.layouts.coalesced:
            path = self._masked_path(op, array, corner, matrix, rows)
            if path or not isinstance(array, SharedArray) or rows:
                return [path] if path else []
        if path := self.collective_path(*where):
            return [path]
        is_factor = op.results and op.results[0].type.use != "accumulator"  # the shuffles would delay it
        wide = None if is_factor else self._wide_path(*where)
        return [*filter(None, [wide, None if wide and array.aligned else self._vector_path(*where)])]

    def _move(
        self, op: ir.Op, array: Strided, corner: Corner, matrix: Fragment, rows: Fragment | None = None
    ) -> Fragment:
        code, store = self.code, op.writes is not None
        array = replace(array, unchecked=False) if op.attrs.get("checked") else array
        rows = rows and self.gpu.matrices.relayout(rows, matrix.layout).indexable(matrix.rolled)

        def checked() -> None:
            # A gather's rows are worth finding ahead of a loop, but not for a path that is seldom taken.
            place = self._hidden(array, corner) if rows and branches else (array, corner)
            cursor = self._place(op, *place, matrix, rows)
            first = not store or self.gpu.matrices.is_first_holder(matrix.layout)
            for row, col in matrix.offsets():
                inside = code.all(first, self._is_inside(cursor, matrix, row, col))
                if store:
                    self.gpu.write_element(
                        matrix.get(row, col), array.dtype, cursor.address(row, col), inside
                    )
                else:
                    matrix.set(row, col, self.gpu.read_element(array.dtype, cursor.address(row, col), inside))

        def take(paths: Sequence[Path]) -> list[Val]:
            (condition, path), *rest = paths
            if condition is not True:
                return code.choose(condition, lambda: take([(True, path)]), lambda: take(rest))
            path()
            return [] if store or matrix.rolled or not branches else self.gpu.matrices.flatten(matrix)

        paths = [
            x for x in (*self._paths(op, array, corner, matrix, rows), (True, checked)) if x[0] is not False
        ]
        branches = paths[0][0] is not True
        words = take(paths)
        return self.gpu.matrices.unflatten(matrix, words) if words else matrix

    def op_load(self, op: ir.Op, array: Strided, *corner: Val) -> Fragment:
        return self._move(op, array, corner, self.gpu.layouts.fragment(op.results[0]))

    def op_store(self, op: ir.Op, array: Strided, matrix: Fragment, *corner: Val) -> None:
        with self.gpu.writing():
            self._move(op, array, corner, matrix)

    def op_load_rows(self, op: ir.Op, array: Strided, rows: Fragment, col: Val) -> Fragment:
        return self._move(op, array, (0, col), self.gpu.layouts.fragment(op.results[0]), rows)

    def op_store_rows(self, op: ir.Op, array: Strided, matrix: Fragment, rows: Fragment, col: Val) -> None:
        with self.gpu.writing():
            self._move(op, array, (0, col), matrix, rows)
