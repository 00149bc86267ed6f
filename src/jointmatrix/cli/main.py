"""The list of subcommands, and the options that come before them."""

from __future__ import annotations

from importlib.metadata import version
from typing import Annotated

import typer

from jointmatrix.cli.bench import bench
from jointmatrix.cli.cluster import cluster
from jointmatrix.cli.info import info
from jointmatrix.cli.instructions import instructions
from jointmatrix.cli.layout import layout
from jointmatrix.cli.matmul import matmul
from jointmatrix.cli.nearest import nearest
from jointmatrix.cli.options import Json

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in info, instructions, layout, matmul, nearest, cluster, bench:
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print("jointmatrix", version("jointmatrix"), flush=True)
        raise typer.Exit


@app.callback(epilog="The exit status is 0 on success, 1 on an error, and 2 for a wrong command line.")
def jointmatrix(
    context: typer.Context,
    as_json: Json = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Put matrix hardware to work from the shell."""
    context.default_map = {str(context.invoked_subcommand): {"as_json": as_json}}
