"""Reads rows of bits from NumPy's .npy files, and from chemfp's FPS text.

An FPS file has header lines such as `#num_bits=166`, then a line for each row: its bytes in hex, lowest bit
first, a tab, its id, and perhaps more columns.
"""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.progress import Progress

from jointmatrix.cli.files import map_npy
from jointmatrix.ops.search.arguments import row_bits
from jointmatrix.ops.search.kernels.scores import MAX_BITS

_MAX_LINE = MAX_BITS // 2  # characters: twice the hex of the widest row


class Fingerprints(NamedTuple):
    data: np.ndarray[Any, Any]  # 2-D; FPS gives bytes, with 0 in any spare bits
    bits: int | None  # FPS's `#num_bits`
    ids: list[str] | None = None  # only FPS has these
    kind: str | None = None  # FPS's `#type`

    @property
    def width(self) -> int:
        return self.bits or row_bits("rows", self.data.dtype, self.data.shape)

    def narrowed(self, bits: int) -> Fingerprints:
        """Rows that were read from text, with the rest of their last byte cleared in place."""
        self.data[:, -1] &= 0xFF >> -bits % 8
        return self._replace(bits=bits)


def read(path: Path, progress: Progress, one_row: bool = False) -> Fingerprints:
    """A name that ends in .npy is mapped, and all else is read as FPS; through gzip if it ends in .gz.

    With `one_row`, the array may be 1-D.
    """
    if path.suffix.lower() == ".npy":
        return _map_npy(path, one_row)
    with path.open("rb") as raw:
        size = path.stat().st_size  # 0 for a pipe
        file: Any = progress.wrap_file(raw, size, description=f"Reading {path.name}") if size else raw
        try:
            return _read_fps(path, gzip.open(file) if path.suffix.lower() == ".gz" else file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is not a whole gzip file ({error}); copy or compress it again"
            ) from None


def _map_npy(path: Path, one_row: bool) -> Fingerprints:
    data = map_npy(path)
    row_bits(str(path), data.dtype, data.shape, one_row)
    return Fingerprints(np.atleast_2d(data), None)


def _read_fps(path: Path, file: Any) -> Fingerprints:
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    lines: Iterable[str] = iter(lambda: text.readline(_MAX_LINE), "")
    data, ids, bits, declared, kind = bytearray(), list[str](), 0, False, None
    for number, line in enumerate(lines, 1):
        try:
            _check_text(line)
            line = line.lstrip(" \ufeff")  # files that were joined have a BOM each
            if line.startswith("#"):
                name, _, value = (part.strip() for part in line[1:].partition("="))
                if name == "num_bits":
                    bits, declared = _declared_bits(value, bits), True
                kind = value if name == "type" else kind
            elif line.strip():
                row, name = _record(line, bits)
                data += row
                ids.append(name)
                bits = bits or 8 * len(row)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not ids:
        raise ValueError(f"{path} has no fingerprints; each is a line of hex digits, a tab and an id")
    found = Fingerprints(np.frombuffer(data, np.uint8).reshape(len(ids), -1), None, ids, kind)
    return found.narrowed(bits) if declared else found


def _check_text(line: str) -> None:
    if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
        raise ValueError("this is not UTF-8 text; save FPS as UTF-8, and name other files *.gz or *.npy")
    if len(line) == _MAX_LINE:
        raise ValueError(f"a line must have fewer than {_MAX_LINE:,} characters")


def _declared_bits(value: str, so_far: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", value) or not 0 < int(value) <= MAX_BITS:
        raise ValueError(f"num_bits must be a whole number from 1 to {MAX_BITS:,}, not {value[:20]!r}")
    if so_far not in (0, int(value)):
        raise ValueError(f"num_bits is {value}, but the lines above have {so_far} bits; split the file")
    return int(value)


def _record(line: str, bits: int) -> tuple[bytes, str]:
    digits, *columns = line.rstrip("\n").split("\t", 2)
    digits = digits.rstrip(" ")
    try:
        row = bytes.fromhex(digits)
    except ValueError:
        row = b""
    if not row or 2 * len(row) != len(digits):
        if stray := re.search("[^0-9a-fA-F]", digits):
            found = f"character {stray.start() + 1} is {stray[0]!r}"
        else:
            found = f"it has {len(digits)} digits"
        raise ValueError(f"a line is pairs of hex digits, a tab and an id, but {found}")
    if bits and len(digits) != (needed := (bits + 7) // 8 * 2):
        raise ValueError(
            f"the fingerprint has {len(digits)} hex digits, but this file's {bits} bits need {needed}"
        )
    if not columns:
        raise ValueError("the fingerprint has no id; put a tab and an id after it")
    return row, columns[0].strip(" ")
