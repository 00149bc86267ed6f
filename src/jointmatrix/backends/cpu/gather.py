"""`gather_part`: the columns are located once, into a table, and then each row goes through it."""

from __future__ import annotations

from jointmatrix.backends.cpu.matrices import Tile
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Condition, Val, mangle, vector, with_element
from jointmatrix.backends.llvm.lowering import Lowering, ScalarVariable
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.compiler import ir

_UNROLL = '!"llvm.loop.unroll.count", i32 4'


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
        code.choose(whole, lambda: move(checked=False), lambda: move(checked=True))
