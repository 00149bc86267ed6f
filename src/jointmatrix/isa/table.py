"""Queries on the instruction table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache

from jointmatrix.dtypes import DType
from jointmatrix.isa import amd, nvidia
from jointmatrix.isa.instruction import Instruction, runs_on
from jointmatrix.isa.targets import Target, as_target

_Tables = dict[str, Callable[[], tuple[Instruction, ...]]]
_ROWS: _Tables = {"nvidia": cache(nvidia.rows), "amd": cache(amd.rows)}
_STAND_INS: _Tables = {"amd": cache(amd.stand_ins)}  # the compiler's own, for types that have no row


def _select(tables: _Tables, target: str | Target) -> tuple[Instruction, ...]:
    chip = target if isinstance(target, Target) else as_target(target)
    rows = tables[chip.vendor]() if chip.vendor in tables else ()
    return tuple(
        replace(row, native=False) if chip.generation > (row._native_until or chip.generation) else row
        for row in rows
        if runs_on(row, chip)
    )


def instructions(target: str | Target) -> tuple[Instruction, ...]:
    """The matrix instructions of a target. "cpu" has none: its products are vector FMAs.

    A name gives all that the chip has. A device's `Target` gives those that its driver takes.
    """
    return _select(_ROWS, target)


@lru_cache(maxsize=4096)
def fastest(
    target: str | Target,
    shape: tuple[int, int, int],
    types: tuple[DType, DType, DType],
    saturate: bool = False,
    max_k: int | None = None,
    op: str = "mul",
    sparse: bool = False,
    emulated: bool = False,
    subgroups: int = 1,
) -> Instruction | None:
    """The machine instruction that covers an M × N × K product of (a, b, c) types soonest.

    One that the chip only emulates is taken only with `emulated`. `subgroups` issue it together.
    """
    m, n, k = shape
    fitting = [
        row
        for row in (*instructions(target), *_select(_STAND_INS, target))
        if (row.a, row.b, row.c, row.saturate, row.op, row.sparse) == (*types, saturate, op, sparse)
        and (row.native or emulated)
        and row._part_k is None
        and row._subgroups == subgroups
        and row.k <= (max_k or row.k)
    ]

    def cost(row: Instruction) -> tuple[int, int]:
        return -(m // -row.m) * -(n // -row.n) * -(k // -row.k) * row._time, row.m * row.n * row.k

    return min(fitting, key=cost, default=None)
