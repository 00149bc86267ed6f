"""`mad` by a chip's rule: the loops round `rules.add_block`.

A rule costs several operations for each product, so one row of C at a time keeps the processor busy. K goes
by in chunks, each small enough for its panel of B to stay in the first-level cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from jointmatrix.backends.cpu import rules, transfer
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.matrices import Tile, Window
from jointmatrix.backends.cpu.transfer import Layout
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.lowering import ScalarVariable
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.compiler import ir
from jointmatrix.dtypes import DType
from jointmatrix.isa.arithmetic import Rule, products_in
from jointmatrix.isa.instruction import Instruction

CHUNK = 64  # values of k
VECTORS = 2  # in a panel


@dataclass(frozen=True)
class Plan:
    """All that is constant about one `mad`."""

    rule: Rule
    operand: DType
    step: int  # the products of one instruction
    depth: int  # padded to whole instructions
    c_type: DType
    c_pitch: int
    a_layout: Layout
    b_layout: Layout
    plane_bytes: int  # a plane holds a chunk of one panel of B, and then of all rows of A

    @property
    def packed_bytes(self) -> int:
        return self.plane_bytes * len(rules.planes(self.rule, self.operand))

    @property
    def a_offset(self) -> int:
        return CHUNK * self.b_layout.pitch

    @property
    def panel(self) -> int:
        return self.b_layout.pitch // self.b_layout.step


def plan(isa: InstructionSet, rule: Rule, row: Instruction, a: ir.Matrix, c: Tile) -> Plan:
    (rows, depth), step, word = a.shape, products_in(row), rules.word_type(rule).itemsize
    lanes = isa.vector_bytes // word
    layouts = Layout(CHUNK * word, word, lanes), Layout(VECTORS * isa.vector_bytes, word, lanes)
    plane_bytes = rows * layouts[0].pitch + CHUNK * layouts[1].pitch
    return Plan(rule, a.dtype, step, round_up(depth, step), c.dtype, c.pitch, *layouts, plane_bytes)


def multiply(code: VectorBuilder, plan: Plan, a: Window, b: Window, c: Tile, packed: Val) -> None:
    """Adds `a @ b` to `c`, with `plan.packed_bytes` at `packed` to work in."""
    rows, cols = c.extent

    def pack(window: Window, row: Index, col: Index, size: tuple[Index, Index], layout: Layout) -> None:
        height, width = (code.clamp(n - at, 0, most) for n, at, most in zip(window.extent, (row, col), size))
        for i, steps in enumerate(rules.planes(plan.rule, plan.operand)):
            target = code.offset(packed, i * plan.plane_bytes + (layout is plan.a_layout) * plan.a_offset)
            transfer.read(code, window.part(row, col, (height, width)).then(*steps), target, layout, size)

    # Past the end of both arrays, one instruction on zeros does all that any number of them would.
    present = code.clamp(a.inside()[3], b.inside()[1], plan.depth)
    depth = code.least(round_up(present, plan.step) + plan.step, plan.depth)
    with code.range(0, depth, CHUNK) as k:
        count = code.least(depth - k, CHUNK)
        pack(a, 0, k, (rows, count), plan.a_layout)
        with code.range(0, cols, plan.panel) as col:
            pack(b, k, col, (count, plan.panel), plan.b_layout)
            code.routine(_multiply_panel, plan, packed, c.address(0, col), rows, count)


def _multiply_panel(code: VectorBuilder, plan: Plan, packed: Val, c: Val, rows: Index, depth: Val) -> None:
    rule, lanes, sum_type = plan.rule, plan.b_layout.width, plan.rule.sum_type
    word, c_type = llvm_type(rules.word_type(rule)), vector(lanes, llvm_type(plan.c_type))

    def factors(row: Val, start: Val, col: int) -> rules.Factors:
        def load(plane: int) -> list[tuple[Val, Val]]:
            b = code.offset(packed, plane * plan.plane_bytes + plan.b_layout.offset(start, col))
            a = code.offset(
                packed, plane * plan.plane_bytes + plan.a_offset + plan.a_layout.offset(row, start)
            )
            return [
                (
                    code.splat(code.load(word, code.offset(a, k * plan.a_layout.step)), lanes),
                    code.load(vector(lanes, word), code.offset(b, k * plan.b_layout.pitch)),
                )
                for k in range(rule.length)
            ]

        return load

    with code.range(0, rows) as row:
        sums = {col: ScalarVariable(code, c_type) for col in range(0, plan.panel, lanes)}
        places = {col: code.offset(c, row * plan.c_pitch + col * plan.c_type.itemsize) for col in sums}
        for col, total in sums.items():
            total.write(code.load(c_type, places[col]))
        with code.range(0, depth, plan.step) as k:
            for col, total in sums.items():
                x = code.scalars.convert(total.read(), (plan.c_type, sum_type))
                for start in range(0, plan.step, rule.length):
                    x = rules.add_block(code, rule, plan.operand, factors(row, k + start, col), x)
                total.write(code.scalars.convert(x, (sum_type, plan.c_type)))
        for col, total in sums.items():
            code.store(total.read(), places[col])
