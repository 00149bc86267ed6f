"""A signal from the driver that runs no Python: a semaphore of the C library."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

_SEMAPHORE_BYTES = 64  # more than any C library's sem_t


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [c_size_t], c_void_p
    libc.sem_init.argtypes = [c_void_p, c_int, c_uint]
    libc.sem_trywait.argtypes = libc.free.argtypes = [c_void_p]
    return libc


class Semaphore:
    """The driver calls `post(address)` from a thread of its own, perhaps while Python exits."""

    def __init__(self) -> None:
        self.post = ctypes.cast(_libc().sem_post, c_void_p).value
        self.address = _libc().malloc(_SEMAPHORE_BYTES)
        _libc().sem_init(self.address, 0, 0)

    def take(self) -> bool:
        """Whether it has been posted, after which it is freed."""
        if self.address and not _libc().sem_trywait(self.address):
            address, self.address = self.address, None
            _libc().free(address)
        return not self.address
