"""`mad` in blocks of products, for `rules.add_block`: by a chip's rule, or with a sparse A, or both.

Such a product gains little from keeping B in registers. A chip's rule costs several operations for each
element of B, and each row of a sparse A meets rows of B of its own. So K goes by in chunks, each small enough
for its panel of B to stay in the first-level cache.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.cpu import rules, transfer
from jointmatrix.backends.cpu.isa import CACHE_LINE, InstructionSet
from jointmatrix.backends.cpu.matrices import HEIGHT_STEP, Extent, Tile, Window
from jointmatrix.backends.cpu.transfer import Layout
from jointmatrix.backends.cpu.vectors import Step, VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.lowering import ScalarVariable
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType, float16, float32
from jointmatrix.isa.arithmetic import Chain, Rule, products_in, rule_of
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.targets import Target

PANEL_DEPTH = 64  # rows of B in a chunk; no row of the table takes more, but for 4-bit ones
CHAINS = 8  # independent sums that hide the latency of a fused multiply-add
WIDE = 4  # vectors in a wide panel of a sparse chain, which shares each index among that many loads


class Steps(NamedTuple):
    """How a `mad` goes through the columns of A."""

    rule: Rule
    length: int  # the products after which a sum is rounded to C's type
    padded: bool  # K is padded to a multiple of that
    group: int  # of a sparse A, as in the IR; 0 for a dense one


def steps_of(row: Instruction | None, target: Target, c_type: DType, group: int) -> Steps:
    if row is None:
        sum_type = float32 if c_type is float16 else c_type
        return Steps(Chain(4, sum_type), ir.HALF_STEP, False, group)
    rule = rule_of(row, target)
    if row.sparse and not group:  # A was expanded
        return Steps(replace(rule, length=row.k), row.k, True, 0)
    return Steps(rule, products_in(row), True, group)


@dataclass(frozen=True)
class Plan:
    """All that is constant about one `mad`. A plane holds a chunk of all rows of A, then one panel of B."""

    steps: Steps
    operand: DType
    b_type: DType  # a chip's rule may multiply two kinds of 8-bit floats
    rows: int
    depth: int
    chunk: int  # columns of A
    c_type: DType
    c_pitch: int
    lanes: int
    vectors: int  # in a panel
    height: int  # rows of C at once

    @property
    def word(self) -> DType:
        return rules.word_type(self.steps.rule, self.operand)

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    @property
    def spread(self) -> int:
        """Rows of B for each column of A."""
        return 2 if self.steps.group else 1

    @property
    def a_layout(self) -> Layout:
        return Layout(self.chunk * self.word.itemsize, self.word.itemsize, self.lanes)

    @property
    def b_layout(self) -> Layout:
        return Layout(self.panel * self.word.itemsize, self.word.itemsize, self.lanes)

    @property
    def metadata_layout(self) -> Layout:
        size = self.chunk // self.steps.group if self.steps.group else 0
        return Layout(size, 1, min(size, 8), toggle=ir.FIRST_SLOTS)

    @property
    def b_offset(self) -> int:
        return self.rows * self.a_layout.pitch

    @property
    def plane_bytes(self) -> int:
        return self.b_offset + self.chunk * self.spread * WIDE * self.lanes * self.word.itemsize

    @property
    def metadata_offset(self) -> int:
        return self.plane_bytes * len(rules.planes(self.steps.rule, self.operand))

    @property
    def packed_bytes(self) -> int:
        return int(round_up(self.metadata_offset + self.rows * self.metadata_layout.pitch, CACHE_LINE))


def plan(isa: InstructionSet, steps: Steps, a: ir.Matrix, b_type: DType, c: Tile) -> Plan:
    rows, depth = round_up(a.shape[0], HEIGHT_STEP), round_up(a.shape[1], steps.length if steps.padded else 1)
    chunk = max(PANEL_DEPTH // (2 if steps.group else 1), steps.length)
    lanes = isa.vector_bytes // rules.word_type(steps.rule, a.dtype).itemsize
    vectors, height = (2, CHAINS // 2) if isinstance(steps.rule, Chain) else (2, 1)
    return Plan(steps, a.dtype, b_type, rows, depth, chunk, c.dtype, c.pitch, lanes, vectors, height)


def multiply(
    code: VectorBuilder, plan: Plan, c: Tile, packed: Val, a: Window, b: Window, *metadata: Window
) -> None:
    """Adds `a @ b` to `c`, with `plan.packed_bytes` at `packed` to work in."""
    rule, length, _, group = plan.steps
    rows, cols = round_up(c.extent[0], plan.height), c.extent[1]

    def pack(
        x: Window, corner: Extent, size: Extent, layout: Layout, offset: int, steps: tuple[Step, ...]
    ) -> None:
        height, width = (code.clamp(n - at, 0, most) for n, at, most in zip(x.extent, corner, size))
        transfer.read(
            code, x.part(*corner, (height, width)).then(*steps), code.offset(packed, offset), layout, size
        )

    def pack_planes(
        x: Window, dtype: DType, corner: Extent, size: Extent, layout: Layout, offset: int
    ) -> None:
        for i, steps in enumerate(rules.planes(rule, dtype)):
            pack(x, corner, size, layout, offset + i * plan.plane_bytes, steps)

    def panels(plan: Plan, k: Val, count: Val, start: Index, stop: Index) -> None:
        with code.range(start, stop, plan.panel) as col:
            size = count * plan.spread, plan.panel
            pack_planes(b, plan.b_type, (k * plan.spread, col), size, plan.b_layout, plan.b_offset)
            code.routine(_multiply_panel, plan, packed, c.address(0, col), rows, count)

    # Past the end of both arrays, one step on zeros does all that any number of them would.
    present = code.clamp(a.inside()[3], (b.inside()[1] + plan.spread - 1) // plan.spread, plan.depth)
    depth = code.least(round_up(present, length) + length, round_up(plan.depth, rule.length))
    with code.range(0, depth, plan.chunk) as k:
        count = code.value(code.least(depth - k, plan.chunk))
        pack_planes(a, plan.operand, (0, k), (rows, count), plan.a_layout, 0)
        for x in metadata:
            pack(x, (0, k // group), (rows, count // group), plan.metadata_layout, plan.metadata_offset, ())
        wide, done = replace(plan, vectors=WIDE, height=CHAINS // WIDE), code.const("i64", 0)
        if isinstance(rule, Chain) and c.shape[1] > plan.panel:
            done += round_up(cols, plan.panel) // wide.panel * wide.panel
            panels(wide, k, count, 0, done)
        panels(plan, k, count, done, cols)


def _multiply_panel(code: VectorBuilder, plan: Plan, packed: Val, c: Val, rows: Index, depth: Val) -> None:
    (rule, length, *_), convert, size = plan.steps, code.scalars.convert, plan.c_type.itemsize
    c_type, sum_type = (vector(plan.lanes, llvm_type(dtype)) for dtype in (plan.c_type, rule.sum_type))
    sums = {
        (i, j): ScalarVariable(code, sum_type)
        for i in range(plan.height)
        for j in range(0, plan.panel, plan.lanes)
    }

    def add_blocks(top: Val, start: Index, stop: Index) -> None:
        with code.range(start, stop, rule.length) as k:
            for (i, j), total in sums.items():
                factors = _factors(code, plan, packed, top + i, j, k)
                total.write(rules.add_block(code, rule, plan.operand, factors, total.read()))

    with code.range(0, rows, plan.height) as top:
        places = [code.offset(c, (top + i) * plan.c_pitch + j * size) for i, j in sums]
        for total, place in zip(sums.values(), places):
            total.write(convert(code.load(c_type, place), (plan.c_type, rule.sum_type)))
            code.prefetch(code.offset(place, 2 * plan.height * plan.c_pitch))
        if plan.c_type is rule.sum_type:
            add_blocks(top, 0, depth)
        else:
            with code.range(0, depth, length) as k:
                add_blocks(top, k, code.least(k + length, depth))
                for total in sums.values():
                    total.write(convert(total.read(), (rule.sum_type, plan.c_type, rule.sum_type)))
        for total, place in zip(sums.values(), places):
            code.store(convert(total.read(), (rule.sum_type, plan.c_type)), place)


def _factors(code: VectorBuilder, plan: Plan, packed: Val, row: Val, col: int, k: Val) -> rules.Factors:
    """The block that starts at column `k` of A, for a vector of C."""
    group, count, word = plan.steps.group, plan.steps.rule.length, llvm_type(plan.word)
    b_rows: list[Index] = [*range(count)]
    if group:
        place = plan.metadata_offset + plan.metadata_layout.offset(row, k // group)
        fields = code.cast("zext", code.load(f"i{8 * count // group}", code.offset(packed, place)), "i64")
        b_rows = [
            i // 2 * 4 + (fields >> 2 * i & 3) if group == 4 else 2 * i + (fields >> 4 * i + 1 & 1)
            for i in range(count)
        ]

    def load(plane: int) -> list[tuple[Val, Val]]:
        base = code.offset(packed, plane * plan.plane_bytes)
        a = code.offset(base, plan.a_layout.offset(row, k))
        b = code.offset(base, plan.b_offset + plan.b_layout.offset(k * plan.spread, 0))
        return [
            (
                code.splat(code.load(word, code.offset(a, plan.a_layout.offset(0, i))), plan.lanes),
                code.load(vector(plan.lanes, word), code.offset(b, plan.b_layout.offset(b_row, col))),
            )
            for i, b_row in enumerate(b_rows)
        ]

    return load
