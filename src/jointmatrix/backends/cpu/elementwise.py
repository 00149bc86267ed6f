"""The loops over a tile's elements: `fill`, `apply`, `reduce` and `scan`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.cpu.lanes import Lanes, can_vectorise
from jointmatrix.backends.cpu.matrices import ArrayRows, Formula, Matrix, Rows, Tile
from jointmatrix.backends.cpu.transfer import vector_width
from jointmatrix.backends.cpu.vectors import Step, VectorBuilder, length
from jointmatrix.backends.llvm.builder import Condition, Index, Val, mangle, vector
from jointmatrix.backends.llvm.lowering import Lowering, ScalarVariable
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType, float32, limits, tf32

MAX_FOLDED = 64  # vectors of a row that are reduced in straight code
_ROWS_AHEAD = 16


def fill(code: VectorBuilder, tile: Tile, value: Val) -> None:
    """Fills each row to the end of its last register block, where a stale subnormal would slow `mad`."""
    width = code.isa.panel_bytes // tile.dtype.itemsize
    values = code.splat(value, width)
    with code.range(0, tile.extent[0]) as row, code.range(0, tile.extent[1], width) as col:
        code.store(values, tile.address(row, col))


def window_steps(op: ir.Op) -> list[Step] | None:
    """What an `apply` does to its one operand, if a `Window` can do it: casts, or a mask of the bits."""
    body = op.regions[0]
    x = body.params[0]
    constants = {inner.results[0]: inner.attrs["value"] for inner in body.ops if inner.name == "const"}
    chain = [inner for inner in body.ops if inner.name != "const"]
    for inner in chain:
        if inner.operands[:1] != [x] or len(inner.results) != 1:
            return None
        x = inner.results[0]
    if len(op.operands) != 1 or body.yields != [x]:
        return None
    names = [inner.name for inner in chain]
    if set(names) <= {"cast"}:
        return [inner.results[0].type.dtype for inner in chain]
    masks = names == ["bitcast", "and", "bitcast"] and chain[1].operands[1] in constants
    if masks and x.type.dtype is float32 and body.params[0].type.dtype in (float32, tf32):
        return [int(constants[chain[1].operands[1]]), float32]
    return None


def _array_rows(x: Matrix) -> list[ArrayRows]:
    if isinstance(x, Formula):
        return [leaf for operand in x.operands for leaf in _array_rows(operand)]
    return [x] if isinstance(x, ArrayRows) else []


def apply(lowering: Lowering, code: VectorBuilder, formula: Formula, outs: Sequence[Rows]) -> None:
    """The formula's leaves are tiles. An output may overwrite one of its shape and element size."""
    op, (rows, cols) = formula.op, formula.extent
    width = vector_width(code, op.attrs["shape"][1]) if can_vectorise(op.regions[0]) else 1

    with code.range(0, rows) as row, code.range(0, cols, width) as col:
        lanes = Lanes(lowering, code, width)
        for leaf in _array_rows(formula):
            code.prefetch(leaf.address(row + _ROWS_AHEAD, col), level=2)
        run, position = (lanes.run, lanes.ramp(col)) if width > 1 else (lowering.run, col)

        def element(x: Matrix) -> Val:
            return elements(x)[0]

        def elements(x: Matrix) -> list[Val]:
            if isinstance(x, Formula):
                # A vector that is loaded before a branch, and used after it, may be spilled.
                operands: list[Any] = [partial(element, y) if width > 1 else element(y) for y in x.operands]
                return run(x.op.regions[0], *operands, row, position)
            assert isinstance(x, Tile)
            type = llvm_type(x.dtype)
            address = x.address(row if x.shape[0] > 1 else 0, col if x.shape[1] > 1 else 0)
            return [code.load(vector(width, type) if min(width, x.shape[1]) > 1 else type, address)]

        for (base, pitch), value, result in zip(outs, op.results, elements(formula), strict=True):
            address = code.offset(base, row * pitch + col * value.type.dtype.itemsize)
            code.store(code.splat(result, width) if width > 1 else result, address)


def reduce(code: VectorBuilder, tile: Tile, kind: str, axis: int) -> None:
    """Folds a tile in place, onto its first row or column."""
    width = vector_width(code, tile.shape[1])
    if axis and tile.dtype.is_integer and width > 1:
        code.routine(_reduce_integer_rows, kind, tile.dtype, width, tile.base, tile.pitch, *tile.extent)
    else:
        code.routine(_reduce, kind, axis, tile.dtype, width, tile.base, tile.pitch, *tile.extent)


def fits_registers(code: VectorBuilder, tile: Tile) -> Condition:
    """Whether `reduce_rows` takes it."""
    cols = tile.shape[1]
    vectors, rest = divmod(cols, vector_width(code, cols))
    is_plain = tile.dtype.is_float and tile.dtype.bits >= 32 and not rest and vectors <= MAX_FOLDED
    return is_plain and cols > 1 and code.compare("eq", tile.extent[1], cols)


def reduce_rows(code: VectorBuilder, tile: Tile, kind: str, out: Tile) -> None:
    """Folds each row in registers, in the IR's order."""
    places = tile.base, tile.pitch, out.base, out.pitch
    code.routine(_reduce_rows, kind, tile.dtype, tile.extent[0], tile.shape[1], *places)


def _reduce_rows(code: VectorBuilder, kind: str, dtype: DType, rows: Index, cols: int, *places: Any) -> None:
    (base, pitch, out, out_pitch), width = places, vector_width(code, cols)
    type = vector(width, llvm_type(dtype))

    def fold(start: Val, col: int, distance: int) -> Val:
        """The vectors at `col` and each `distance` after it. The farthest apart meet first."""
        if col + distance >= cols:
            return code.load(type, code.offset(start, col * dtype.itemsize))
        halves = (fold(start, at, 2 * distance) for at in (col, col + distance))
        return code.scalars.compute(kind, dtype, *halves)

    with code.range(0, rows) as row:
        x = fold(code.offset(base, row * pitch), 0, width)
        while half := length(x) // 2:
            halves = (code.shuffle(x, x, range(at, at + half)) for at in (0, half))
            x = code.scalars.compute(kind, dtype, *halves)
        code.store(x, code.offset(out, row * out_pitch))


def _reduce_integer_rows(
    code: VectorBuilder, kind: str, dtype: DType, width: int, base: Val, pitch: int, rows: Index, cols: Index
) -> None:
    """Integers give the same in any order, so a row is folded in registers."""
    element, (low, high) = llvm_type(dtype), limits(dtype)
    type, whole = vector(width, element), cols // width * width
    neutral, total = code.const(type, {"add": 0, "min": high, "max": low}[kind]), ScalarVariable(code, type)
    in_tail = code.compare("slt", code.ramp(code.value(whole), width), code.splat(code.value(cols), width))
    name = "llvm.vector.reduce." + (kind if kind == "add" else ("s" if low else "u") + kind)
    with code.range(0, rows) as row:
        address = code.offset(base, row * pitch)
        total.write(neutral)
        with code.when(code.compare("ne", whole, cols)):
            total.write(
                code.select(in_tail, code.load(type, code.offset(address, whole * dtype.itemsize)), neutral)
            )
        with code.range(0, whole, width) as col:
            x = code.load(type, code.offset(address, col * dtype.itemsize))
            total.write(code.scalars.compute(kind, dtype, total.read(), x))
        code.store(code.call(f"{name}.{mangle(type)}", element, total.read()), address)


def _reduce(
    code: VectorBuilder, kind: str, axis: int, dtype: DType, width: int, base: Val, pitch: int, *extent: Index
) -> None:
    scalars, type = code.scalars, vector(width, llvm_type(dtype))
    wide = float32 if dtype.is_small_float else dtype
    remaining = ScalarVariable(code, "i64")
    remaining.write(extent[axis])
    with code.repeat(lambda: code.compare("sgt", remaining.read(), 1)):
        count = remaining.read()
        half = code.const("i64", 1) << 63 - code.intrinsic("ctlz", count - 1, code.const("i1", 0))
        rows, cols = (extent[0], count - half) if axis else (count - half, extent[1])
        with code.range(0, rows) as row, code.range(0, cols, width) as col:
            address = code.offset(base, row * pitch + col * dtype.itemsize)
            x = code.load(type, address)
            y = code.load(type, code.offset(address, half * (dtype.itemsize if axis else pitch)))
            both = scalars.compute(kind, wide, scalars.cast(x, dtype, wide), scalars.cast(y, dtype, wide))
            paired = code.compare("slt", code.ramp(col, width), code.splat(code.value(cols), width))
            code.store(code.select(paired, scalars.cast(both, wide, dtype), x), address)
        remaining.write(half)


def scan(code: VectorBuilder, tile: Tile, kind: str, axis: int) -> None:
    """In place, in the IR's order."""
    width = vector_width(code, tile.shape[1])
    code.routine(_scan, kind, axis, tile.dtype, width, tile.base, tile.pitch, *tile.extent)


def _scan(
    code: VectorBuilder, kind: str, axis: int, dtype: DType, width: int, base: Val, pitch: int, *extent: Index
) -> None:
    element, half = llvm_type(dtype), ScalarVariable(code, "i64")

    def place(row: Index, col: Index) -> Val:
        return code.offset(base, row * pitch + col * dtype.itemsize)

    def each_vector() -> Iterator[tuple[Val, Val]]:
        with code.range(0, extent[0]) as row, code.range(0, extent[1], width) as col:
            yield row, col

    for at in each_vector() if axis else ():  # the steps within a vector
        x = code.load(vector(width, element), place(*at))
        for h in (1 << bit for bit in range(width.bit_length() - 1)):
            before = code.shuffle(x, x, [max((i & -h) - 1, 0) for i in range(width)])
            both = code.scalars.compute(kind, dtype, before, x)
            x = code.shuffle(x, both, [i + width * bool(i & h) for i in range(width)])
        code.store(x, place(*at))
    half.write(width if axis else 1)
    with code.repeat(lambda: code.compare("slt", half.read(), extent[axis])):
        step = half.read()
        for at in each_vector():
            with code.when(code.compare("ne", at[axis] & step, 0)):
                last = (at[axis] & 0 - step) - 1
                if axis:
                    before = code.splat(code.load(element, place(at[0], last)), width)
                else:
                    before = code.load(vector(width, element), place(last, at[1]))
                x = code.load(before.type, place(*at))
                code.store(code.scalars.compute(kind, dtype, before, x), place(*at))
        half.write(step * 2)
