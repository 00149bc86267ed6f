"""The list of subcommands."""

from __future__ import annotations

import typer

from jointmatrix.cli.nearest import nearest

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(nearest)


@app.callback()
def jointmatrix() -> None:
    """Put matrix hardware to work from the shell."""
