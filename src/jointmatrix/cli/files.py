"""Reads arrays; writes results so that a failed run loses nothing, and so that users' text stays text."""

from __future__ import annotations

import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|(nov|dec)(ember)?)"
)
# The repeats are possessive, so the time is linear in a cell's length.
_CHANGED_BY_SPREADSHEETS = re.compile(
    rf"""\s*+(
        [-=+@'].*                                   # a formula; or an apostrophe, so that ours can be told
        | (?!(0|[1-9]\d{{0,10}})$) [$€£(.]*+\d[-+\d\s.,:/%)e€]*+([ap]m)?  # a number or time, but no plain one
        | (?=.*\d) (\d++[-\s/]?)? {_MONTH} [-\d\s/,:]*+
        | true | false | \#n/a
    )\s*+""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def map_npy(path: Path) -> np.ndarray[Any, Any]:
    """Nothing is ever unpickled."""
    if path.is_fifo():
        raise ValueError(f"{path} is a pipe, but an .npy file is mapped into memory; save it as a file first")
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        cause = "it is cut short" if "mmap length" in str(error) else error
        raise ValueError(
            f"{path} is not a whole .npy file of numbers ({cause}); write it with numpy.save"
        ) from None


def suffix(output: Path, *allowed: str) -> str:
    if output.suffix.lower() not in allowed:
        raise ValueError(f"the output's name must end in {' or '.join(allowed)}, but it is {output}")
    return output.suffix.lower()


def refuse_input(output: Path, inputs: Iterable[Path]) -> None:
    if output.exists() and any(output.samefile(path) for path in inputs):
        raise ValueError(f"{output} is an input; choose another name for the output")


def as_text(cell: str) -> str:
    """With an apostrophe in front if a spreadsheet would run it, or read it as another value."""
    return "'" + cell if _CHANGED_BY_SPREADSHEETS.fullmatch(cell) else cell


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only when the block has ended well."""
    target = path.resolve()
    draft = target.with_name(f".jointmatrix-{secrets.token_hex(4)}.part")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            yield file
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
