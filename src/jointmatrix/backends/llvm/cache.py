"""Keeps compiled code on disk. A cache that is damaged or cannot be used only costs time."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from jointmatrix.errors import PerformanceWarning

MAX_BYTES = 256 << 20
_BLOCK_BYTES = 4096  # a file takes whole blocks of the disk
_TRIMS = 16  # how often the folder is measured while `MAX_BYTES` are written
_DIGEST_BYTES = 32
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?")  # an entry or its draft; no other file is ever deleted
_room: dict[Path, int] = {}  # how much this process may write to a folder before it measures that again


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JOINTMATRIX_CACHE") or Path(base, "jointmatrix"))


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _warn_once(path: Path) -> None:
    warnings.warn(
        f"other users can write to {path}, so compiled code is not cached there; "
        "make it yours alone (chmod go-w), or set JOINTMATRIX_CACHE to another folder",
        PerformanceWarning,
        stacklevel=1,
    )


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Files are reached through the folder's descriptor, so that it cannot be exchanged after the check."""
    if sys.platform == "win32":
        raise PermissionError("Windows has no such descriptors")
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(descriptor)):
            _warn_once(path)
            raise PermissionError(path)
        yield descriptor
    finally:
        os.close(descriptor)


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _on_disk(size: int) -> int:
    return -(size // -_BLOCK_BYTES) * _BLOCK_BYTES


def read(key: str) -> bytes | None:
    """A file is a checksum of its name and contents, then the contents. Its time is that of its last use."""
    name = _name(key)
    with (
        suppress(OSError),
        _opened(folder()) as inside,
        open(name, "rb", opener=partial(os.open, dir_fd=inside)) as file,
    ):
        stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
        if stored[:_DIGEST_BYTES] == _checksum(name, stored[_DIGEST_BYTES:]):
            with suppress(OSError):
                os.utime(file.fileno())
            return stored[_DIGEST_BYTES:]
    return None


def _write(name: str, data: bytes, inside: int) -> None:
    draft = f"{name}.{uuid.uuid4().hex}"
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o644, dir_fd=inside)) as file:
            file.write(_checksum(name, data) + data)
        os.replace(draft, name, src_dir_fd=inside, dst_dir_fd=inside)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=inside)


def _trim(inside: int, most: int) -> None:
    """Deletes the entries that have gone unused for longest, until the rest take `most` bytes or fewer."""
    entries = []
    for name in filter(_OURS.fullmatch, os.listdir(inside)):
        with suppress(FileNotFoundError):  # another process may be trimming too
            status = os.stat(name, dir_fd=inside)
            entries.append((status.st_mtime_ns, name, _on_disk(status.st_size)))
    for _, name, size in sorted(entries, reverse=True):
        most -= size
        if most < 0:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=inside)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for `key`."""
    if (data := read(key)) is not None:
        return data
    data, path = build(), folder()
    with suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _opened(path) as inside:
            _write(_name(key), data, inside)
            _room[path] = _room.get(path, 0) - _on_disk(_DIGEST_BYTES + len(data))
            if _room[path] < 0:
                _room[path] = MAX_BYTES // _TRIMS
                _trim(inside, MAX_BYTES - _room[path])
    return data
