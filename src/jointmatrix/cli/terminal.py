"""What every subcommand shows: results on standard output, and messages and progress on standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from jointmatrix.arrays.view import HOST
from jointmatrix.cli import files
from jointmatrix.errors import DeviceError
from jointmatrix.runtime.array import to_device


def _console(stderr: bool = True) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    _console().print(text, soft_wrap=True)


def width() -> int:
    return _console(stderr=False).width


@contextmanager
def standard_output() -> Iterator[BinaryIO]:
    try:
        with files.naming("standard output"):
            yield sys.stdout.buffer
            sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try to write the rest at exit, and report that too
        raise


def show(result: RenderableType, soft_wrap: bool = False) -> None:
    with standard_output():
        _console(stderr=False).print(result, soft_wrap=soft_wrap)


def show_text(text: str) -> None:
    with standard_output():
        print(text)


def show_json(result: object) -> None:
    show_text(json.dumps(result, allow_nan=False))


def show_facts(facts: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for fact in facts.items():
        table.add_row(*fact)
    show(table)


def show_table(heads: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[str]) -> None:
    """A row stays one line, however narrow the terminal: names can be copied, and `grep` finds whole rows."""
    widths = [max(map(len, column)) for column in zip(heads, *rows)]
    forms = [f"{'>' if head in numbers else '<'}{width}" for head, width in zip(heads, widths)]
    head, *lines = ("  ".join(map(format, row, forms)).rstrip() for row in (heads, *rows))
    show(Text.assemble((head, "bold"), "\n", "\n".join(lines)), soft_wrap=True)


def progress_bars() -> Progress:
    """They show only on a terminal."""
    console, label = _console(), TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    return Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Ends the command with a message and status 1 on an error that the user can mend."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects
    except (OSError, TypeError, ValueError, ArithmeticError, MemoryError, ImportError, DeviceError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
        say("error: " + " ".join(message.splitlines()))
        raise typer.Exit(1) from None


def choose_device(asked: str) -> str:
    """For "auto", the first GPU that works, and else the CPU. Says which."""
    reasons = []
    for device in ("cuda", "hip", HOST) if asked == "auto" else (asked,):
        try:
            to_device(np.zeros(1, np.uint8), device)
            break
        except DeviceError as error:
            if asked != "auto":
                raise
            reasons.append(error)
    if device != HOST:
        say(f"Using the GPU ({device}).")
    else:
        say("Using the CPU" + ": no GPU is usable (--device cuda or --device hip says why)." * bool(reasons))
    return device
