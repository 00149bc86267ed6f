"""`mad`: the loops round a microkernel, after Goto and van de Geijn.

A is packed row by row, and B, a block at a time, in panels as wide as the register block. A few rows of A
then stay in the first-level cache while the block streams past from the second. Each element of C is
loaded, taken through every k in ascending order, and stored.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.cpu import amx, counting, thin, transfer
from jointmatrix.backends.cpu.ends import Ends
from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.backends.cpu.matrices import HEIGHT_STEP, Extent, Rows, Tile, Window
from jointmatrix.backends.cpu.microkernels import TileDot
from jointmatrix.backends.cpu.packing import Plan
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Condition, Index, Val, vector
from jointmatrix.backends.llvm.lowering import ScalarVariable
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.compiler import ir
from jointmatrix.dtypes import DType

B_AHEAD = 512  # bytes; the processor's own prefetcher brings a panel into the first-level cache too late
FEW_ROWS = 64  # packing B then takes much of the time, and goes faster in smaller blocks


def multiply(code: VectorBuilder, plan: Plan, a: Window, b: Window, c: Tile, packed: Val, ends: Ends) -> None:
    """Adds `a @ b` to `c`, with `plan.packed_bytes` at `packed` to work in."""
    kernel, (rows, cols) = plan.kernel, c.extent
    a = a.part(0, 0, (code.least(rows, a.extent[0]), a.extent[1])).then(*kernel.a_types, *kernel.last_steps)
    b = b.then(*kernel.b_types, *kernel.last_steps)

    # Past the end of both arrays every product is +0, which at most turns a sum of -0 into +0.
    depth = code.clamp(a.inside()[3], b.inside()[1], plan.depth)
    if plan.c_type is not kernel.sum_type:
        depth = code.least(round_up(depth, ir.HALF_STEP), plan.depth)
    short = code.value(plan.padded or code.compare("slt", depth, plan.depth), "i1")
    padded = round_up(depth, kernel.group * kernel.stride)

    packed_b = code.offset(packed, plan.a_bytes)
    a = a.part(0, 0, (a.extent[0], code.least(depth, a.extent[1])))
    b = b.part(0, 0, (code.least(depth, b.extent[0]), b.extent[1]))
    packed = _packed_a(code, plan, a, packed, (_covered_rows(code, plan.thin_rows or rows), padded))

    fewer_cols = round_up(plan.block_cols // 4 or 1, plan.b_layout.panel)
    block_cols = code.select(code.compare("sle", rows, FEW_ROWS), code.value(fewer_cols), plan.block_cols)

    def add_blocks(top: Index, left: Index, right: Index) -> None:
        """The rows of B from `top` on, in these columns."""
        x, steps = code.offset(packed, top * plan.a_layout.step), code.value((padded - top) // kernel.group)
        with code.range(0, (right - left + block_cols - 1) // block_cols) as number:
            col = number * block_cols + left
            width = code.least(right - col, block_cols)
            block = b.part(top, col, (b.extent[0] - top, code.clamp(b.extent[1] - col, 0, width)))
            size = padded - top, round_up(width, plan.b_layout.panel)
            transfer.read(code, block, packed_b, plan.b_layout, size)
            arguments = plan, x, packed_b, c.address(0, col), rows, width, steps
            my_ends = ends.from_column(col, plan.c_type.itemsize)
            if isinstance(kernel, TileDot):
                code.routine(amx.multiply_block, *arguments, *my_ends)
            else:
                code.routine(_multiply_block, *arguments, short, *my_ends)

    if plan.thin_rows:
        done, width = thin.multiply(code, plan, packed, b, c)
        add_blocks(done, 0, width)
        add_blocks(0, width, cols)
    else:
        add_blocks(0, 0, cols)


def _packed_a(code: VectorBuilder, plan: Plan, a: Window, room: Val, size: Extent) -> Val:
    """A tile that needs no conversion and no zeros is in the packed layout already."""
    layout, array = plan.a_layout, a.array
    is_alike = a.buffer and array.strides == (layout.pitch, layout.step) and a.corner == (0, 0)
    is_ready = bool(is_alike and not layout.toggle and all(x is array.dtype for x in a.steps)) and code.all(
        *(code.compare("sle", needed, held) for needed, held in zip(size, a.extent))
    )
    with code.when(code.compare("eq", is_ready, 0)):
        transfer.read(code, a, room, layout, size)
    return code.select(is_ready, array.base, room)


def block_heights(code: VectorBuilder, plan: Plan) -> tuple[int, int]:
    """The rows of a register block, and the step in which those of a last one shrink."""
    return (2 * amx.ROWS, 2) if isinstance(plan.kernel, TileDot) else (code.isa.block[0], HEIGHT_STEP)


def _covered_rows(code: VectorBuilder, rows: Index) -> Index:
    """How far the register blocks reach."""
    height = code.isa.block[0]
    rest = rows % height
    return rows - rest + code.least(round_up(rest, HEIGHT_STEP), height)


def _multiply_block(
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
    tallest, panel, ends = code.isa.block[0], plan.b_layout.panel, Ends(*fields)
    if plan.kernel.a_toggle:
        with code.range(0, cols, panel) as col:
            _sum_excess(code, plan, code.offset(b, plan.b_layout.offset(0, col)), steps)

    with code.range(0, rows, tallest) as row:
        a_rows = code.offset(a, row * plan.a_layout.pitch)
        height = code.least(round_up(rows - row, HEIGHT_STEP), tallest)
        for candidate in (*range(HEIGHT_STEP, tallest, HEIGHT_STEP), tallest):
            if plan.thin_rows and candidate >= plan.thin_rows + HEIGHT_STEP:
                break
            with code.when(code.compare("eq", height, candidate)), code.range(0, cols, panel) as col:
                b_panel = code.offset(b, plan.b_layout.offset(0, col))
                c_block = code.offset(c, row * plan.c_pitch + col * plan.c_type.itemsize)
                if candidate == tallest:
                    _prefetch_next(code, plan, a_rows, c_block, col, cols, ends.is_first)
                if isinstance(plan.kernel, counting.ByteCount):
                    _count_registers(code, plan, plan.kernel, candidate, a_rows, b_panel, c_block, steps)
                else:
                    block = c_block, plan.c_pitch
                    places = (
                        ends.source(code, block),
                        ends.target(code, block, row, col, plan.c_type.itemsize),
                    )
                    _multiply_registers(code, plan, candidate, a_rows, b_panel, *places, steps, short)


def _prefetch_next(
    code: VectorBuilder, plan: Plan, a: Val, c: Val, col: Val, cols: Index, is_first: Condition
) -> None:
    """Fetches the next register block of C, and a share of the next rows of A."""
    height, panel, size = code.isa.block[0], plan.b_layout.panel, plan.c_type.itemsize
    if plan.a_bytes < code.isa.b_block_bytes // 4:
        return
    is_last = code.compare("sge", col + panel, cols)
    c = code.offset(c, code.select(is_last, height * plan.c_pitch - col * size, panel * size))
    a = code.offset(a, height * plan.a_layout.pitch + col // panel * CACHE_LINE)
    for i in range(height):
        code.prefetch(code.offset(a, i * plan.a_layout.pitch), level=2)
    with code.when(code.compare("eq", is_first, 0)):
        for i in range(height):
            for line in range(0, panel * size, CACHE_LINE):
                code.prefetch(code.offset(c, i * plan.c_pitch + line), level=2)


def _load_row(code: VectorBuilder, dtype: DType, lanes: int, address: Val) -> list[Val]:
    """One row of a register block."""
    type, size = vector(lanes, llvm_type(dtype)), lanes * dtype.itemsize
    return [code.load(type, code.offset(address, j * size)) for j in range(code.isa.block[1])]


def _multiply_registers(
    code: VectorBuilder,
    plan: Plan,
    height: int,
    a: Val,
    b: Val,
    source: Rows,
    target: Rows,
    steps: Val,
    short: Val,
) -> None:
    kernel, convert = plan.kernel, code.scalars.convert
    sum_type, c_type = kernel.sum_type, plan.c_type
    word, lanes = llvm_type(sum_type), code.isa.vector_bytes // sum_type.itemsize
    c_rows, d_rows = ([code.offset(at, i * pitch) for i in range(height)] for at, pitch in (source, target))
    sums = [[ScalarVariable(code, vector(lanes, word)) for _ in range(code.isa.block[1])] for _ in c_rows]

    def add_products(start: Index, stop: Index) -> None:
        with code.loop(start, stop, hint=f'!"llvm.loop.unroll.count", i32 {kernel.unroll}') as k:
            ys = _load_row(code, sum_type, lanes, code.offset(b, k * plan.b_layout.pitch))
            for line in range(B_AHEAD, B_AHEAD + plan.b_layout.pitch, CACHE_LINE):
                code.prefetch(code.offset(b, k * plan.b_layout.pitch + line))
            column = code.offset(a, k * sum_type.itemsize)
            for i, row in enumerate(sums):
                x = code.splat(code.load(word, code.offset(column, i * plan.a_layout.pitch)), lanes)
                for total, y in zip(row, ys):
                    total.write(kernel.step(code, x, y, total.read()))

    for row, address in zip(sums, c_rows):
        for total, x in zip(row, _load_row(code, c_type, lanes, address)):
            total.write(convert(x, (c_type, sum_type)))
    if c_type is sum_type:
        add_products(0, steps)
    else:
        with code.range(0, steps, ir.HALF_STEP) as start:
            add_products(start, code.least(start + ir.HALF_STEP, steps))
            for total in (total for row in sums for total in row):
                total.write(convert(total.read(), (sum_type, c_type, sum_type)))

    excess = _load_row(code, sum_type, lanes, code.offset(b, plan.excess_offset)) if kernel.a_toggle else []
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
            for _ in range(code.isa.block[1])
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
                        _load_row(code, sum_type, lanes, code.offset(b, x * plan.b_layout.pitch))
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
            for j, (planes, x) in enumerate(zip(row, _load_row(code, sum_type, lanes, c_row))):
                total = x + kernel.total(code, [plane.read() for plane in planes])
                code.store(total, code.offset(c_row, j * code.isa.vector_bytes))


def _sum_excess(code: VectorBuilder, plan: Plan, b: Val, steps: Val) -> None:
    """Multiplies a panel by a row of zeros as they are packed."""
    kernel, isa = plan.kernel, code.isa
    type = vector(isa.lanes, llvm_type(kernel.sum_type))
    zeros = code.const(type, int.from_bytes(bytes([kernel.a_toggle] * kernel.group)))
    sums = [ScalarVariable(code, type) for _ in range(isa.block[1])]
    for total in sums:
        total.write(0)
    with code.range(0, steps) as k:
        for total, y in zip(
            sums, _load_row(code, kernel.sum_type, isa.lanes, code.offset(b, k * isa.panel_bytes))
        ):
            total.write(kernel.step(code, zeros, y, total.read()))
    for j, total in enumerate(sums):
        code.store(total.read(), code.offset(b, plan.excess_offset + j * isa.vector_bytes))
