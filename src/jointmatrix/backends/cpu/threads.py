"""Spreads a launch's work-groups over the calling thread and a pool of workers."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter

import numpy as np

from jointmatrix.backends.cpu.isa import CACHE_LINE

WAKE_US = 50  # what ends sooner than this had no help from other threads
BRIEF_US = 150  # less work than this does not pay for waking a thread
SIGNAL_US = 20_000  # how often the calling thread returns to Python, which then sees Ctrl-C
FOREVER_US = 1 << 48

Entry = Callable[[bytes, int, ctypes.c_uint64, int], None]


def thread_count() -> int:
    """How many threads a launch may use, the caller's included."""
    if text := os.environ.get("JOINTMATRIX_THREADS"):
        if not (text.strip().isdecimal() and int(text) > 0):
            raise ValueError(f"JOINTMATRIX_THREADS is {text!r}; unset it, or give a positive whole number")
        return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Scratch(threading.local):
    """A thread's memory for matrices and shared arrays. It holds nothing from one work-group to the next."""

    size = -1

    def reserve(self, size: int) -> int:
        if size > self.size:
            self.memory = np.empty(size + CACHE_LINE, np.uint8)
            self.size, self.address = size, -(-self.memory.ctypes.data // CACHE_LINE) * CACHE_LINE
        return self.address


_scratch = _Scratch()


class Job:
    """A kernel with its grid, to be run any number of times."""

    def __init__(self, entry: Entry, scratch_bytes: int, groups: int, max_threads: int) -> None:
        self.entry, self.scratch_bytes, self.groups = entry, scratch_bytes, groups
        self.max_threads = min(groups, max_threads)
        self.brief = False  # whether the last run was

    def run(self, block: bytes) -> None:
        claimed = ctypes.c_uint64()
        if self.groups == 1:
            self.work(block, claimed, FOREVER_US)
            return
        if self.brief:
            started = perf_counter()
            self.work(block, claimed, BRIEF_US)
            self.brief = claimed.value >= self.groups and perf_counter() - started < BRIEF_US * 1e-6
        if claimed.value < self.groups:
            self.share(block, claimed)

    def work(self, block: bytes, claimed: ctypes.c_uint64, microseconds: int) -> None:
        self.entry(block, _scratch.reserve(self.scratch_bytes), claimed, microseconds)

    def share(self, block: bytes, claimed: ctypes.c_uint64) -> None:
        """A worker runs only while it holds its pass, and at the end the caller takes each pass for good.

        So the caller waits for those that are at work, but not for one that is late or busy elsewhere.
        """
        workers = _pool.grow(min(thread_count(), self.max_threads) - 1)
        passes = [threading.RLock() for _ in range(workers)]
        try:
            for queue, lock in zip(_pool.queues, passes):
                queue.put((lock, self, block, claimed))
            started = perf_counter()
            while claimed.value < self.groups:
                self.work(block, claimed, SIGNAL_US)
            self.brief = perf_counter() - started < WAKE_US * 1e-6
        finally:
            interruption = None
            while True:
                try:
                    claimed.value = self.groups
                    for lock in passes:
                        lock.acquire()
                    break
                except BaseException as error:  # the arrays must outlive the workers' last writes
                    interruption = error
            if interruption:
                raise interruption


_Task = tuple["threading.RLock", Job, bytes, ctypes.c_uint64]


class _Pool:
    """Each worker has its own queue, so launches on few threads use the same few, and their memory."""

    def __init__(self) -> None:
        self.queues: list[SimpleQueue[_Task]] = []
        self.lock = threading.Lock()

    def grow(self, count: int) -> int:
        """Starts workers up to `count`, or as many as the system allows. Returns how many to use."""
        if len(self.queues) < count:
            with self.lock, suppress(RuntimeError):
                while len(self.queues) < count:
                    queue: SimpleQueue[_Task] = SimpleQueue()
                    threading.Thread(target=_serve, args=(queue,), name="jointmatrix", daemon=True).start()
                    self.queues.append(queue)
        return min(count, len(self.queues))


def _serve(queue: SimpleQueue[_Task]) -> None:
    while True:
        _help(*queue.get())


def _help(lock: threading.RLock, job: Job, block: bytes, claimed: ctypes.c_uint64) -> None:
    if lock.acquire(blocking=False):
        try:
            with suppress(
                MemoryError
            ):  # without scratch memory it claims nothing, and the others do its share
                job.work(block, claimed, FOREVER_US)
        finally:
            lock.release()


def _forget_workers() -> None:
    """A child of fork has none of its parent's threads."""
    global _pool
    _pool = _Pool()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
