"""`jointmatrix instructions`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from jointmatrix.cli import terminal
from jointmatrix.cli.options import Json
from jointmatrix.dtypes import as_dtype
from jointmatrix.isa import table
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.targets import TARGETS, as_target

# Each name's row on each target that has it.
Rows = dict[str, dict[str, Instruction]]


def rows_of(targets: Iterable[str]) -> Rows:
    rows: Rows = {}
    for target in targets:
        for row in table.instructions(target):
            rows.setdefault(row.name, {})[target] = row
    return rows


def instructions(
    text: Annotated[str, typer.Argument(help="Only names that contain this, such as wmma.")] = "",
    target: Annotated[
        str | None,
        typer.Option(help=f"Only those of a card, such as H100, or of one of {', '.join(TARGETS)}."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option("--type", help="Only those whose A or B has this type, such as bfloat16.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the matrix instructions, with their shapes and types."""
    with terminal.reporting_errors():
        target = None if target is None else as_target(target).name
        wanted = None if dtype is None else as_dtype(dtype).name
        found = [
            record
            for by_target in rows_of(TARGETS if target is None else [target]).values()
            for record in map(_record, _by_types(by_target))
            if text in record["name"] and wanted in (None, record["a"], record["b"])
        ]
        if as_json:
            terminal.show_json(found)
        elif found:
            heads = "Name", "M", "N", "K", "A", "B", "C", "D", "Targets"
            terminal.show_table(heads, [*map(_cells, found)], numbers=heads[1:4])
            if any(record["emulated_on"] for record in found):
                terminal.say("* The chip makes it of other instructions.")
        else:
            terminal.say(
                "The CPU's products are vector code: it has no matrix instructions."
                if target == "cpu"
                else "No instruction matches."
            )


def _by_types(by_target: dict[str, Instruction]) -> Iterable[dict[str, Instruction]]:
    """gfx942 and gfx950 give one name to instructions of different 8-bit floats."""
    groups: dict[str, dict[str, Instruction]] = {}
    for target, row in by_target.items():
        groups.setdefault(row.a.name, {})[target] = row
    return groups.values()


def _record(by_target: dict[str, Instruction]) -> dict[str, Any]:
    row = next(iter(by_target.values()))
    return {
        **{field: getattr(row, field) for field in ("name", "m", "n", "k")},
        **{field: getattr(row, field).name for field in "abcd"},
        **{field: getattr(row, field) for field in ("op", "sparse", "saturate")},
        "targets": [*by_target],
        "emulated_on": [target for target, row in by_target.items() if not row.native],
    }


def _cells(record: dict[str, Any]) -> list[str]:
    targets = " ".join(target + "*" * (target in record["emulated_on"]) for target in record["targets"])
    return [*(str(record[field]) for field in ("name", *"mnkabcd")), targets]
