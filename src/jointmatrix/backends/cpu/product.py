"""`mad`: the loops round a microkernel, after Goto and van de Geijn.

A is packed row by row, and B, a block at a time, in panels as wide as the register block. A few rows of A
then stay in the first-level cache while the block streams past from the second. Each element of C is
loaded, taken through every k in ascending order, and stored.
"""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.backends.cpu import amx, gemv, registers, transfer
from jointmatrix.backends.cpu.first_last_k import Ends
from jointmatrix.backends.cpu.matrices import Extent, Tile, Window
from jointmatrix.backends.cpu.microkernels import TileDot
from jointmatrix.backends.cpu.packing import Plan
from jointmatrix.backends.cpu.prefetch import NextStrip
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Condition, Index, Val

FEW_ROWS = 64  # packing B then takes much of the time, and goes faster in smaller blocks


def multiply(code: VectorBuilder, plan: Plan, a: Window, b: Window, c: Tile, room: Val, ends: Ends) -> None:
    """Adds `a @ b` to `c`, with `plan.packed_bytes` at `room` to work in."""
    kernel, (rows, cols) = plan.kernel, c.extent
    a = a.part(0, 0, (code.least(rows, a.extent[0]), a.extent[1])).then(*kernel.a_types, *kernel.last_steps)
    b = b.then(*kernel.b_types, *kernel.last_steps)

    # Past the end of both arrays every product is +0, which at most turns a sum of -0 into +0.
    whole = code.clamp(a.extent[1], b.extent[0], plan.depth)
    depth = code.clamp(a.inside()[3], b.inside()[1], whole)
    if plan.c_type is not kernel.sum_type:
        depth = code.least(round_up(depth, ir.HALF_STEP), whole)
    short = code.value(plan.padded or code.compare("slt", depth, whole), "i1")
    padded = round_up(depth, kernel.group * kernel.stride)

    a = a.part(0, 0, (a.extent[0], code.least(depth, a.extent[1])))
    b = b.part(0, 0, (code.least(depth, b.extent[0]), b.extent[1]))
    is_packed = _is_packed(code, plan, a, (_covered_rows(code, plan, plan.thin_rows or rows), padded))
    is_raw = code.compare("eq", is_packed, 0)
    packed_a, packed_b = code.select(is_packed, a.array.base, room), code.offset(room, plan.a_bytes)

    fewer_cols = round_up(plan.block_cols // 4 or 1, plan.b_layout.panel)
    block_cols = code.select(code.compare("sle", rows, FEW_ROWS), code.value(fewer_cols), plan.block_cols)

    def pack_a(row: Index, count: Index) -> None:
        part = a.part(row, 0, (code.clamp(a.extent[0] - row, 0, count), a.extent[1]))
        target = code.offset(room, row * plan.a_layout.pitch)
        transfer.read(code, part, target, plan.a_layout, (_covered_rows(code, plan, count), padded))

    def add_strips(top: Index, col: Val, width: Index, steps: Val, packs: Condition) -> None:
        """Multiplies A by the packed block of B.

        A row-major A is packed a strip at a time, as the first block needs it. Each strip is fetched while
        the one before is multiplied, so packing does not wait for memory.
        """
        (pitch, step), size, most = a.array.strides, a.array.dtype.itemsize, plan.strip_rows
        in_strips = code.all(packs, code.compare("eq", step, size), code.compare("sgt", rows, most))
        strip = code.select(in_strips, code.value(most), rows)
        with code.range(0, code.select(in_strips, code.value((rows + most - 1) // most), 1)) as number:
            row = number * strip
            count = code.least(rows - row, strip)
            with code.when(packs):
                pack_a(row, count)
            x = code.offset(packed_a, plan.a_layout.offset(row, top))
            arguments = plan, x, packed_b, c.address(row, col), count, width, steps
            my_ends = ends.part(row, col, plan.c_type.itemsize)
            if isinstance(kernel, TileDot):
                code.routine(amx.multiply_block, *arguments, *my_ends)
            else:
                following = NextStrip(
                    a.array.address(a.corner[0] + row + strip, a.corner[1]),
                    code.value(pitch),
                    code.select(in_strips, code.value(depth * size), 0),
                )
                code.routine(registers.multiply_block, *arguments, short, *following, *my_ends)

    def add_blocks(top: Index, left: Index, right: Index) -> None:
        """The rows of B from `top` on, in these columns."""
        steps = code.value((padded - top) // kernel.group)
        with code.range(0, (right - left + block_cols - 1) // block_cols) as number:
            col = number * block_cols + left
            width = code.least(right - col, block_cols)
            block = b.part(top, col, (b.extent[0] - top, code.clamp(b.extent[1] - col, 0, width)))
            size = padded - top, round_up(width, code.isa.panel_bytes // kernel.sum_type.itemsize)
            transfer.read(code, block, packed_b, plan.b_layout, size)
            if kernel.a_toggle:
                code.routine(registers.sum_excess, plan, packed_b, width, steps)
            packs = not plan.thin_rows and code.all(is_raw, code.compare("eq", number, 0))
            add_strips(top, col, width, steps, packs)

    if plan.thin_rows:
        with code.when(is_raw):
            pack_a(0, plan.thin_rows)
        done, width = gemv.multiply(code, plan, packed_a, b, c)
        add_blocks(done, 0, width)
        add_blocks(0, width, cols)
    else:
        add_blocks(0, 0, cols)


def _is_packed(code: VectorBuilder, plan: Plan, a: Window, size: Extent) -> Condition:
    """A tile that needs no conversion and no zeros is in the packed layout already."""
    layout, array = plan.a_layout, a.array
    is_alike = a.buffer and array.strides == (layout.pitch, layout.step) and a.corner == (0, 0)
    is_plain = not (layout.toggle or layout.swapped) and all(x is array.dtype for x in a.steps)
    return bool(is_alike and is_plain) and code.all(
        *(code.compare("sle", needed, held) for needed, held in zip(2 * size, a.extent + array.shape))
    )


def _covered_rows(code: VectorBuilder, plan: Plan, rows: Index) -> Index:
    """How far the register blocks reach."""
    rest = rows % plan.height
    return rows - rest + code.least(round_up(rest, plan.height_step), plan.height)
