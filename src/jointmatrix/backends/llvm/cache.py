"""Keeps compiled code on disk. A cache that is damaged or cannot be written only costs time."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JOINTMATRIX_CACHE") or Path(base, "jointmatrix"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for `key`. A file is a checksum of its name and contents, then the contents."""
    path = folder() / hashlib.sha256(key.encode()).hexdigest()

    def checksum(data: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + data).digest()

    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == checksum(stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    data = build()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(checksum(data) + data)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
    return data
