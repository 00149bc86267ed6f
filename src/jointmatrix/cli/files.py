"""Writes results so that a failed run loses nothing, and so that users' text stays text."""

from __future__ import annotations

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_CHANGED_BY_SPREADSHEETS = re.compile(
    rf"""\s*(
        [-=+@'].*                                   # a formula; or an apostrophe, so that ours can be told
        | (?!(0|[1-9]\d{{0,10}})$) [$(.]*\d[-+\d\s.,:/%)e]*([ap]m)?  # a number or time, but no plain one
        | (\d+[-\s/]?)?{_MONTH}([-\s/]?\d+)+ | \d+[-\s/]?{_MONTH}
        | true | false
    )\s*""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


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
