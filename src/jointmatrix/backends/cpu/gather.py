"""`gather_part`: the columns are located once, into a table, and then each row goes through it."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from jointmatrix import ir
from jointmatrix.backends.cpu.matrices import Tile
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Condition, Val, mangle, vector, with_element
from jointmatrix.backends.llvm.lowering import Lowering, ScalarVariable
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.llvm.scalars import llvm_type

_UNROLL = '!"llvm.loop.unroll.count", i32 4'
_JOINED, _PAIR = 4, vector(2, "i64")


def fill(lowering: Lowering, code: VectorBuilder, op: ir.Op, array: Strided, tile: Tile) -> None:
    (rows, cols), run = tile.extent, op.attrs["run"]
    index_type, run_type = vector(len(array.shape), "i32"), vector(run, llvm_type(tile.dtype))
    entry_type = f"{{i64, {index_type}}}"
    table = code.alloca(f"[{tile.shape[1] // run} x {entry_type}]")
    sizes = code.pack([code.value(code.resize(size, "i32"), "i32") for size in array.shape])

    def entry(number: Val, field: int) -> Val:
        return code.emit("ptr", f"getelementptr {entry_type}, {table}, {number}, i32 {field}")

    def inside(indices: Val) -> Val:
        tests = code.value(code.compare("ult", indices, sizes))
        return code.call(f"llvm.vector.reduce.and.{mangle(with_element(index_type, 'i1'))}", "i1", tests)

    lowest, highest = ScalarVariable(code, index_type), ScalarVariable(code, index_type)
    lowest.write(2**31 - 1)
    highest.write(-(2**31))
    with code.range(0, cols // run) as number:
        parts, offset = lowering.locate(op.regions[1], array, number * run)
        indices = code.pack(parts)
        code.store(offset, entry(number, 0))
        code.store(indices, entry(number, 1))
        lowest.write(code.intrinsic("smin", lowest.read(), indices))
        highest.write(code.intrinsic("smax", highest.read(), indices))

    joined = _join(code, lambda i: code.load("i64", entry(i, 0)), tile) if run == 1 else None
    with code.range(0, rows) as row:
        parts, offset = lowering.locate(op.regions[0], array, row)
        first, start = code.pack(parts), code.offset(array.base, offset)

        def move(checked: bool) -> None:
            with code.loop(0, cols // run, hint=_UNROLL) as number:
                source = code.offset(start, code.load("i64", entry(number, 0)))
                exists: Condition = not checked or inside(first + code.load(index_type, entry(number, 1)))
                [x] = code.choose(
                    exists, lambda: [code.load(run_type, source)], lambda: [code.const(run_type, 0)]
                )
                code.store(x, tile.address(row, number * run))

        whole = inside(first + lowest.read()) & inside(first + highest.read())
        code.choose(
            whole, lambda: joined(start, row) if joined else move(checked=False), lambda: move(checked=True)
        )


def _join(code: VectorBuilder, offset_of: Callable[[Val], Val], tile: Tile) -> Callable[[Val, Val], None]:
    """Finds the columns that touch in the array, as the taps of an image with three channels do.

    Gives a function that copies a whole row from its address, moving those together.
    """
    cols, size = code.value(tile.extent[1]), tile.dtype.itemsize
    # For each width, a list of pairs: the offset in the array, and the column.
    lists = {
        x: (code.alloca(f"[{tile.shape[1] // x} x {_PAIR}]"), ScalarVariable(code, "i64"))
        for x in (_JOINED, 1)
    }
    col = ScalarVariable(code, "i64")
    for variable in col, *(count for _, count in lists.values()):
        variable.write(0)

    def append(width: int) -> None:
        pairs, count = lists[width]
        code.store(code.pack([offset_of(col.read()), col.read()]), code.offset(pairs, count.read() * 16))
        count.write(count.read() + 1)
        col.write(col.read() + width)

    with code.repeat(lambda: code.compare("slt", col.read(), cols)):
        offsets = [offset_of(code.value(code.least(col.read() + i, cols - 1))) for i in range(_JOINED)]
        touch = code.all(*(code.compare("eq", y - x, size) for x, y in pairwise(offsets)))
        code.choose(touch, lambda: append(_JOINED), lambda: append(1))

    def copy(start: Val, row: Val) -> None:
        for width, (pairs, count) in lists.items():
            with code.loop(0, count.read(), hint=_UNROLL) as number:
                offset, col = (code.load("i64", code.offset(pairs, number * 16 + i)) for i in (0, 8))
                x = code.load(vector(width, llvm_type(tile.dtype)), code.offset(start, offset))
                code.store(x, tile.address(row, col))

    return copy
