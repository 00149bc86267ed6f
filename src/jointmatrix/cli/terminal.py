"""What every subcommand shows. All of it goes to standard error, which leaves standard output to results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from jointmatrix.arrays.view import HOST
from jointmatrix.errors import DeviceError
from jointmatrix.operands.array import to_device


def _console() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str) -> None:
    _console().print(text)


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
    except (OSError, TypeError, ValueError, MemoryError, DeviceError) as error:
        named = isinstance(error, OSError) and error.filename
        say(f"error: {error.filename}: {error.strerror}" if named else f"error: {error}")  # type: ignore[union-attr]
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
