"""Spreads a launch's work-groups over the calling thread and a pool of workers."""

from __future__ import annotations

import ctypes
import os
import threading
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from time import perf_counter, sleep
from typing import Any

import numpy as np

from jointmatrix.backends.cpu.interrupts import ASK, STOPPED, Listener
from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.backends.cpu.job_slot import FOREVER_US, JobSlot, routines
from jointmatrix.backends.cpu.quota import usable_cpus

BRIEF_US = 150  # less work than this does not pay for waking a thread
SIGNAL_US = 20_000  # how often the calling thread returns to Python, which then sees Ctrl-C
NAP_US = 100  # between looks at workers that are still busy after the caller has spun for them


def thread_count() -> int:
    """How many threads a launch may use, the caller's included."""
    if text := os.environ.get("JOINTMATRIX_THREADS"):
        if not (text.strip().isdecimal() and int(text) > 0):
            raise ValueError(f"JOINTMATRIX_THREADS is {text!r}; unset it, or give a positive whole number")
        return int(text)
    # OpenMP's is a list, outermost level first. It is another library's to refuse a bad one.
    shared, cpus = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip(), usable_cpus()
    return min(int(shared) or cpus, cpus) if shared.isdecimal() else cpus


class _Scratch(threading.local):
    """A thread's memory for matrices and shared arrays. It holds nothing from one work-group to the next."""

    def __init__(self) -> None:
        self.size, self.listener = -1, Listener()

    def reserve(self, size: int) -> int:
        if size > self.size:
            memory = np.empty(size + 2 * CACHE_LINE, np.uint8)
            address = (memory.ctypes.data // CACHE_LINE + 2) * CACHE_LINE
            is_main = threading.current_thread() is threading.main_thread()
            ctypes.c_void_p.from_address(address + ASK).value = self.listener.address if is_main else None
            self.memory, self.size, self.address = memory, size, address
        return self.address


_scratch = _Scratch()


class Job:
    """A kernel with its grid, to be run any number of times."""

    def __init__(self, entry: Any, scratch_bytes: int, groups: int, max_threads: int) -> None:
        self.entry, self.scratch_bytes, self.groups = entry, scratch_bytes, groups
        self.address = ctypes.c_void_p.from_buffer(entry).value  # `cast` would tie `entry` into a cycle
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
        # A signal handler may launch a kernel while the one that it interrupted still needs its memory.
        scratch = _Scratch() if _scratch.listener.turns.gi_running else _scratch
        self.entry(block, scratch.reserve(self.scratch_bytes), claimed, microseconds)
        if claimed.value >= STOPPED:
            raise scratch.listener.errors.pop() if scratch.listener.errors else KeyboardInterrupt

    def share(self, block: bytes, claimed: ctypes.c_uint64) -> None:
        """The workers serve one launch at a time. Another goes on alone until they are free.

        At the end the caller waits for those that are at work, but not for one that is late.
        """
        pool, started, end = _pool, perf_counter(), STOPPED
        try:
            while claimed.value < self.groups:
                if not pool.holder and pool.holder.setdefault(0, claimed) is claimed:
                    pool.post(self, block, claimed)
                    started = perf_counter()
                self.work(block, claimed, SIGNAL_US)
            self.brief = (perf_counter() - started) * (1 + pool.slot.helped) < BRIEF_US * 1e-6
            end = self.groups
        finally:
            interruption = None
            while pool.holder.get(0) is claimed:
                try:
                    claimed.value = end
                    pool.close()
                except BaseException as error:  # the arrays must outlive the workers' last writes
                    interruption, end = error, STOPPED
            if interruption:
                raise interruption


class _Worker:
    def __init__(self, slot: JobSlot, index: int) -> None:
        self.slot, self.index, self.serve = slot, index, routines().serve
        self.asleep = False
        self.alarm: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self.run, name="jointmatrix", daemon=True).start()

    def run(self) -> None:
        slot, seen = self.slot, ctypes.c_int64()
        while True:
            self.asleep = True
            if slot.posted in (0, seen.value):
                self.alarm.get()
            self.asleep = False
            try:
                address = _scratch.reserve(slot.scratch_bytes if self.index < slot.helpers else 0)
            except MemoryError:  # it claims nothing, and the others do its share
                seen.value = slot.posted
            else:
                self.serve(slot, self.index, seen, address, _scratch.size)


class _Pool:
    """Launches on few threads use the same few workers, and their memory."""

    def __init__(self) -> None:
        self.slot, self.numbers = JobSlot(), count(1)
        self.workers: list[_Worker] = []
        # A lock that shows who has it. Taking it is one step, so an interrupt cannot leave it in doubt.
        self.holder: dict[int, object] = {}

    def post(self, job: Job, block: bytes, claimed: ctypes.c_uint64) -> None:
        slot, helpers = self.slot, min(thread_count(), job.max_threads) - 1
        if not helpers:
            slot.helped = 0
            return
        with suppress(RuntimeError):  # the system allows no more threads
            while len(self.workers) < helpers:
                self.workers.append(_Worker(slot, len(self.workers)))
        slot.helped, slot.helpers, slot.scratch_bytes = 0, helpers, job.scratch_bytes
        slot.entry, slot.block, slot.claimed = job.address, block, ctypes.addressof(claimed)
        routines().post(slot, next(self.numbers))
        for worker in self.workers[:helpers]:
            if worker.asleep and worker.alarm.empty():
                worker.alarm.put(None)

    def close(self) -> None:
        if self.slot.posted:
            routines().post(self.slot, 0)
        while self.slot.inside:
            sleep(NAP_US * 1e-6)
        self.holder.clear()


def _forget_workers() -> None:
    """A child of fork has none of its parent's threads."""
    global _pool
    _pool = _Pool()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
