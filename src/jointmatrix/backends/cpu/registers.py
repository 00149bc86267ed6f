"""The innermost loops of `mad` on vector units: a block of sums stays in registers while K passes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.cpu import counting, prefetch
from jointmatrix.backends.cpu.first_last_k import Ends, either
from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.backends.cpu.matrices import HEIGHT_STEP, Rows
from jointmatrix.backends.cpu.microkernels import SquareDot
from jointmatrix.backends.cpu.packing import Plan
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.lowering import ScalarVariable
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType

B_AHEAD = 512  # bytes; the processor's own prefetcher brings a panel into the first-level cache too late

_Block = list[list[ScalarVariable]]  # of sums: rows of vectors


def multiply_block(
    code: VectorBuilder,
    plan: Plan,
    a: Val,
    b: Val,
    c: Val,
    rows: Index,
    cols: Index,
    steps: Val,
    short: Val,
    *fields: Any,
) -> None:
    """`fields` are those of a `NextStrip`, and then of `Ends`."""
    strip, ends = prefetch.NextStrip(*fields[:3]), Ends(*fields[3:])
    size, narrowest = plan.c_type.itemsize, code.isa.block[1]
    lanes = plan.b_layout.panel // plan.vectors
    heights = [*range(plan.height_step, plan.height, plan.height_step), plan.height]
    heights = [x for x in heights if not plan.thin_rows or x < plan.thin_rows + plan.height_step]

    def add(shape: tuple[int, int], row: Val, col: Val) -> None:
        x, y = code.offset(a, row * plan.a_layout.pitch), code.offset(b, plan.b_layout.offset(0, col))
        sums = code.offset(c, row * plan.c_pitch + col * size)
        if isinstance(plan.kernel, counting.ByteCount):
            _count_registers(code, plan, plan.kernel, shape[0], x, y, sums, steps)
            return
        source = ends.source(code, (sums, plan.c_pitch))
        target = ends.target(code, (sums, plan.c_pitch), row, col, size)
        fetches = []
        if shape[0] == plan.height and prefetch.pays(code, plan):
            # The lines that this block writes, and those that the next one reads, unless it starts from zero.
            following = either(code, ends.is_first, target, prefetch.next_sums(code, plan, sums, col, cols))
            fetches = [prefetch.Fetch(x, shape[1] * lanes * size) for x in (target, following)]
            fetches += prefetch.of_a(code, plan, a, strip, row, col)
        _multiply_registers(code, plan, shape, x, y, source, target, steps, short, fetches)

    with code.range(0, rows, plan.height) as row, code.range(0, cols, plan.b_layout.panel) as col:
        height = code.least(round_up(rows - row, plan.height_step), plan.height)
        vectors = code.least(round_up(cols - col, narrowest * lanes) // lanes, plan.vectors)
        for shape in product(heights, range(narrowest, plan.vectors + 1, narrowest)):
            with code.when(code.all(*(code.compare("eq", x, y) for x, y in zip((height, vectors), shape)))):
                add(shape, row, col)


def _load_row(code: VectorBuilder, dtype: DType, lanes: int, vectors: int, address: Val) -> list[Val]:
    """One row of a register block."""
    type, size = vector(lanes, llvm_type(dtype)), lanes * dtype.itemsize
    return [code.load(type, code.offset(address, j * size)) for j in range(vectors)]


def _fetch_b(code: VectorBuilder, b: Val, size: int) -> None:
    for line in range(B_AHEAD, B_AHEAD + size, CACHE_LINE):
        code.prefetch(code.offset(b, line))


def _add_rows(code: VectorBuilder, plan: Plan, sums: _Block, a: Val, b: Val) -> None:
    """One step: a word of each row of A, by a row of B's words."""
    kernel, vectors, lanes = plan.kernel, len(sums[0]), plan.b_layout.panel // plan.vectors
    ys = _load_row(code, kernel.sum_type, lanes, vectors, b)
    _fetch_b(code, b, vectors * code.isa.vector_bytes)
    for i, row in enumerate(sums):
        x = code.splat(code.load(llvm_type(kernel.sum_type), code.offset(a, i * plan.a_layout.pitch)), lanes)
        for total, y in zip(row, ys):
            total.write(kernel.step(code, x, y, total.read()))


def _add_squares(code: VectorBuilder, plan: Plan, sums: _Block, a: Val, b: Val) -> None:
    """The same for a `SquareDot`. An even row of `sums` has the left squares, and the next the right ones."""
    words = [code.load("i64", code.offset(a, i * plan.a_layout.pitch)) for i in range(len(sums))]
    xs, count = [code.pack(words[i : i + 2]) for i in range(0, len(sums), 2)], 2 * len(sums[0])
    _fetch_b(code, b, count * code.isa.vector_bytes)
    for j in range(count):
        y = code.load("<2 x i64>", code.offset(b, j * code.isa.vector_bytes))
        for x, row in zip(xs, sums[j % 2 :: 2]):
            row[j // 2].write(plan.kernel.step(code, x, y, row[j // 2].read()))


def _regroup(
    code: VectorBuilder, sums: _Block, shuffle: Callable[[VectorBuilder, Val, Val], list[Val]]
) -> None:
    for upper, lower in zip(sums[::2], sums[1::2]):
        for pair in zip(upper, lower):
            for total, x in zip(pair, shuffle(code, pair[0].read(), pair[1].read())):
                total.write(x)


def _multiply_registers(
    code: VectorBuilder,
    plan: Plan,
    shape: tuple[int, int],
    a: Val,
    b: Val,
    source: Rows,
    target: Rows,
    steps: Val,
    short: Val,
    fetches: list[prefetch.Fetch],
) -> None:
    kernel, convert, (height, vectors) = plan.kernel, code.scalars.convert, shape
    sum_type, c_type = kernel.sum_type, plan.c_type
    word, lanes = llvm_type(sum_type), code.isa.vector_bytes // sum_type.itemsize
    c_rows, d_rows = ([code.offset(at, i * pitch) for i in range(height)] for at, pitch in (source, target))
    sums = [[ScalarVariable(code, vector(lanes, word)) for _ in range(vectors)] for _ in c_rows]
    # A block that can shrink in width has many shapes to compile, and gains nothing by unrolling.
    unroll = kernel.unroll if plan.vectors == code.isa.block[1] else 1
    squares = kernel if isinstance(kernel, SquareDot) else None

    def add_products(start: Index, count: Index, unroll: int = unroll) -> None:
        with code.loop(0, count, hint=f'!"llvm.loop.unroll.count", i32 {unroll}') as step:
            k = step + start
            column, b_row = code.offset(a, k * kernel.word_bytes), code.offset(b, k * plan.b_layout.pitch)
            (_add_squares if squares else _add_rows)(code, plan, sums, column, b_row)

    for row, address in zip(sums, c_rows):
        for total, x in zip(row, _load_row(code, c_type, lanes, vectors, address)):
            total.write(convert(x, (c_type, sum_type)))
    if squares:
        _regroup(code, sums, squares.to_squares)
    if c_type is not sum_type:
        with code.range(0, steps, ir.HALF_STEP) as start:
            add_products(start, code.least(steps - start, ir.HALF_STEP))
            for total in (total for row in sums for total in row):
                total.write(convert(total.read(), (sum_type, c_type, sum_type)))
    elif fetches:
        length = prefetch.steps_between_rows(plan)
        with code.range(0, steps // length) as turn:
            with code.when(code.compare("slt", turn, height)):
                prefetch.fetch_row(code, fetches, turn)
            add_products(turn * length, length)
        add_products(steps - steps % length, steps % length, unroll=1)
    else:
        add_products(0, steps)
    if squares:
        _regroup(code, sums, squares.to_rows)

    excess = []
    if kernel.a_toggle:
        excess = _load_row(code, sum_type, lanes, vectors, code.offset(b, plan.excess_offset))
    for row, address in zip(sums, d_rows):
        for j, total in enumerate(row):
            x = total.read()
            if sum_type.is_float:
                zero = code.select(short, code.const(x.type, 0.0), -0.0)
                x = code.scalars.compute("add", sum_type, x, zero)
            if excess:
                x -= excess[j]
            code.store(convert(x, (sum_type, c_type)), code.offset(address, j * lanes * c_type.itemsize))


def _count_registers(
    code: VectorBuilder,
    plan: Plan,
    kernel: counting.ByteCount,
    height: int,
    a: Val,
    b: Val,
    c: Val,
    steps: Val,
) -> None:
    """A kernel that holds a sum in several registers takes fewer rows at once."""
    lanes, rows, sum_type = code.isa.lanes, height if kernel.planes == 1 else HEIGHT_STEP, kernel.sum_type
    sums = [
        [
            [ScalarVariable(code, vector(lanes, "i32")) for _ in range(kernel.planes)]
            for _ in range(plan.vectors)
        ]
        for _ in range(rows)
    ]
    with code.range(0, height, rows) as top, code.range(0, steps, kernel.span) as start:
        for plane in (plane for row in sums for planes in row for plane in planes):
            plane.write(0)
        with code.range(start, code.least(start + kernel.span, steps), kernel.stride) as k:
            words = [k + i for i in range(kernel.stride)]
            columns = [
                *zip(
                    *(
                        _load_row(
                            code, sum_type, lanes, plan.vectors, code.offset(b, x * plan.b_layout.pitch)
                        )
                        for x in words
                    )
                )
            ]
            for i, row in enumerate(sums):
                a_row = code.offset(a, (top + i) * plan.a_layout.pitch)
                xs = [
                    code.splat(code.load("i32", code.offset(a_row, x * sum_type.itemsize)), lanes)
                    for x in words
                ]
                for planes, ys in zip(row, columns):
                    for plane, x in zip(planes, kernel.add(code, xs, ys, [x.read() for x in planes])):
                        plane.write(x)
        for i, row in enumerate(sums):
            c_row = code.offset(c, (top + i) * plan.c_pitch)
            for j, (planes, x) in enumerate(zip(row, _load_row(code, sum_type, lanes, plan.vectors, c_row))):
                total = x + kernel.total(code, [plane.read() for plane in planes])
                code.store(total, code.offset(c_row, j * code.isa.vector_bytes))


def sum_excess(code: VectorBuilder, plan: Plan, b: Val, cols: Index, steps: Val) -> None:
    """Multiplies a block of B by a row of zeros as they are packed."""
    kernel, isa = plan.kernel, code.isa
    type = vector(isa.lanes, llvm_type(kernel.sum_type))
    zeros = code.const(type, int.from_bytes(bytes([kernel.a_toggle] * kernel.group)))
    sums = [ScalarVariable(code, type) for _ in range(isa.block[1])]
    with code.range(0, cols, len(sums) * isa.lanes) as col:
        top = code.offset(b, plan.b_layout.offset(0, col))
        for total in sums:
            total.write(0)
        with code.range(0, steps) as k:
            ys = _load_row(
                code, kernel.sum_type, isa.lanes, len(sums), code.offset(top, k * plan.b_layout.pitch)
            )
            for total, y in zip(sums, ys):
                total.write(kernel.step(code, zeros, y, total.read()))
        for j, total in enumerate(sums):
            code.store(total.read(), code.offset(top, plan.excess_offset + j * isa.vector_bytes))
