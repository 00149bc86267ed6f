"""What a register block of `mad` fetches for those that follow it.

It asks for one row of each thing at a time, between its own steps. Asked for all at once, the lines would
fill the processor's queue of misses, and the block would wait for them.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.backends.cpu.first_last_k import either
from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.backends.cpu.matrices import Rows
from jointmatrix.backends.cpu.packing import Plan
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Index, Val


class Fetch(NamedTuple):
    """The first `size` bytes of as many rows as the register block has."""

    rows: Rows
    size: int


class NextStrip(NamedTuple):
    """The rows of A that are packed next, in their array."""

    base: Val
    pitch: Index
    row_bytes: Index  # 0 if there are none


def pays(code: VectorBuilder, plan: Plan) -> bool:
    """A small product is in the second-level cache already."""
    return plan.a_bytes >= code.isa.b_block_bytes // 4


def steps_between_rows(plan: Plan) -> int:
    """A block of 256 steps then has time for all its rows."""
    return 256 >> (plan.height - 1).bit_length()


def next_sums(code: VectorBuilder, plan: Plan, c: Val, col: Val, cols: Index) -> Rows:
    """The register block after the one at `c`."""
    panel, size = plan.b_layout.panel, plan.c_type.itemsize
    is_last = code.compare("sge", col + panel, cols)
    step = code.select(is_last, plan.height * plan.c_pitch - col * size, panel * size)
    return code.offset(c, step), plan.c_pitch


def of_a(code: VectorBuilder, plan: Plan, packed: Val, strip: NextStrip, row: Val, col: Val) -> list[Fetch]:
    """The rows that lie one strip further down. Each panel of B takes a share of their length."""
    panel, pitch = plan.b_layout.panel, plan.a_layout.pitch
    share = round_up(max(1, (pitch - CACHE_LINE) * panel // plan.block_cols), CACHE_LINE)
    start = col // panel * share
    target = code.offset(packed, (row + plan.strip_rows) * pitch + start), pitch
    source = code.offset(strip.base, row * strip.pitch + start), strip.pitch
    wanted = code.compare("slt", start, strip.row_bytes)
    return [Fetch(target, share), Fetch(either(code, wanted, source, target), share)]


def fetch_row(code: VectorBuilder, fetches: list[Fetch], row: Val) -> None:
    for (base, pitch), size in fetches:
        for line in range(0, size, CACHE_LINE):
            code.prefetch(code.offset(base, row * pitch + line), level=2)
