"""`jointmatrix layout`."""

from __future__ import annotations

import difflib
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from jointmatrix.cli import pictures, terminal
from jointmatrix.cli.instructions import rows_of
from jointmatrix.cli.layout_grid import Holders, lane_colour
from jointmatrix.cli.options import Json
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.targets import TARGETS

_LISTED = 3  # names in a message


class OperandName(StrEnum):
    a = "a"
    b = "b"
    d = "d"


def layout(
    name: Annotated[str, typer.Argument(help="An instruction's name, or a part that only one name has.")],
    operand: Annotated[
        OperandName | None, typer.Option(case_sensitive=False, help="Only this one. C lies as D does.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The target or card, where chips lay one instruction out differently.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="Draw it in an .svg or .png file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show which lane holds which element of an instruction's operands."""
    with terminal.reporting_errors():
        row = _find(name, target)
        names = [operand.value] if operand else [x for x in "abd" if x in row._operands]
        grids = [Holders.of(row, x) for x in names]
        if output:
            with pictures.drawing(output) as figure:
                pictures.draw_layouts(figure, row.name, grids)
            terminal.say(f"Wrote {output}.")
        if as_json:
            terminal.show_json({"name": row.name, **{x: row.layout(x).tolist() for x in names}})
        elif not output:
            terminal.show(f"{row.name}\n{Holders.LEGEND}")
            for grid in grids:
                _show(grid)


def _find(name: str, target: str | None) -> Instruction:
    rows = rows_of(TARGETS if target is None else [target])
    matches = [name] if name in rows else [other for other in rows if name in other]
    if len(matches) == 1:
        [(chip, row), *others] = rows[matches[0]].items()
        if differing := [x for x, other in others if other._operands != row._operands]:
            raise ValueError(f"{row.name} lies differently on {chip} and on {differing[0]}; give --target")
        return row
    if matches:
        raise ValueError(
            f"{len(matches)} names contain {name!r}, such as {', '.join(matches[:_LISTED])}; give more of one"
        )
    close = difflib.get_close_matches(name, rows, _LISTED)
    hint = f"the closest are {', '.join(close)}" if close else "`jointmatrix instructions` lists them"
    raise ValueError(f"no instruction is named {name!r}; {hint}")


def _show(grid: Holders) -> None:
    """In as many panels as the terminal's width needs."""
    (rows, cols), labels = grid.lanes.shape, grid.labels()
    width = 1 + max(len(label) for line in labels for label in line)
    fitting = max(1, (terminal.width() - 4) // width)
    across = cols if cols <= fitting else 1 << fitting.bit_length() - 1
    lines = [Text(), Text(grid.title, "bold")]
    for left in range(0, cols, across):
        panel = range(left, min(cols, left + across))
        lines.append(Text("    " + "".join(f"{j * grid.cell[1]:^{width}}" for j in panel), "dim"))
        for i in range(rows):
            cells = (
                (f"{labels[i][j]:^{width}}", f"#000000 on {lane_colour(grid.lanes[i, j])}") for j in panel
            )
            lines.append(Text.assemble((f"{i * grid.cell[0]:3} ", "dim"), *cells))
    terminal.show(Text("\n").join(lines))
