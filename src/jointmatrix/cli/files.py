"""Reads arrays; writes results so that a failed run loses nothing, and so that users' text stays text."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import IO, Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np

# A formula, which a negative number is not; or an apostrophe, so that ours can be told from it.
_NEEDS_APOSTROPHE = re.compile(r"'|\s*+(?!-[0-9]++(\.[0-9]++)?\Z)[-=+@]")
_TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_CHUNK_BYTES = 1 << 22
_MOST_PADDING = 8  # strings are compressed if padding makes them this many times as large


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
    """With an apostrophe in front if a spreadsheet would run it as a formula."""
    return "'" + cell if _NEEDS_APOSTROPHE.match(cell) else cell


def write_npy(file: IO[bytes], array: np.ndarray[Any, Any]) -> None:
    """Given a real file, NumPy would write through C, and lose the cause of an error."""
    np.lib.format.write_array(SimpleNamespace(write=file.write), array, allow_pickle=False)


def write_npz(file: IO[bytes], arrays: dict[str, np.ndarray[Any, Any]]) -> None:
    """An array of objects holds strings, and is saved as NumPy's strings of one width."""
    with ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if array.dtype == object:
                _write_strings(archive, ZipInfo(f"{name}.npy"), array)
            else:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    write_npy(member, array)


def _write_strings(archive: ZipFile, entry: ZipInfo, array: np.ndarray[Any, Any]) -> None:
    """The padding that one long string gives all others takes room neither in memory nor in the file."""
    lengths = np.fromiter(map(len, array.flat), np.int64, array.size)
    width = int(lengths.max(initial=1))
    if width * array.size > _MOST_PADDING * lengths.sum():
        entry.compress_type = ZIP_DEFLATED
    dtype = np.dtype(f"U{width}")
    step = max(1, _CHUNK_BYTES // dtype.itemsize)
    with archive.open(entry, "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
        np.lib.format.write_array_header_1_0(member, header)
        for start in range(0, array.size, step):
            member.write(array.flat[start : start + step].astype(dtype).tobytes())


def check_writable(path: Path) -> None:
    """Before long work, which would be lost otherwise."""
    with _draft(path):
        pass


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only when the block has ended well.

    The block should do nothing but write: any `OSError` in it is reported as one of `path`.
    """
    with _draft(path) as (draft, file):
        yield file
        file.flush()
        os.fsync(file.fileno())  # some file systems report a full disk only now
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path.resolve())


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A file beside `path`, which is removed when the block ends, or a signal ends the process."""
    draft = path.resolve().with_name(f".jointmatrix-{secrets.token_hex(4)}.part")

    def terminate(number: int, frame: object) -> None:
        draft.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with naming(str(path)), ExitStack() as cleanup:
        for number in _TERMINATING:
            if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` ignores one
                cleanup.callback(signal.signal, number, signal.signal(number, terminate))
        cleanup.callback(draft.unlink, missing_ok=True)
        yield draft, cleanup.enter_context(draft.open("xb"))


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Gives an `OSError` the file's name, which that of a failed write lacks."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), name) from None
