"""The pool: every work-group runs once, whatever else the process is doing."""

import os
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same

import jointmatrix as jm
from jointmatrix.backends import cpu
from jointmatrix.backends.cpu import isa, job_slot, threads


@jm.kernel
def visit(counts, turns):
    for _ in range(turns):
        jm.atomic_add(counts, (jm.group_id(0), jm.group_id(1), jm.group_id(2)), 1)


@jm.kernel
def meet(arrived, seen):
    """Each work-group waits, for a bounded time, until all have started."""
    jm.atomic_add(arrived, 0, 1)
    patience = 2_000_000_000
    while jm.atomic_add(arrived, 0, 0) < jm.group_count(0) and patience > 0:
        patience -= 1
    seen[jm.group_id(0)] = patience > 0


def visits_each_group(shape, turns):
    counts = np.zeros(shape, np.int32)
    visit[shape](counts, turns)
    return (counts == turns).all()


def groups_run_together(count):
    seen = np.zeros(count, bool)
    meet[count](np.zeros(1, np.int32), seen)
    return seen.all()


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv("JOINTMATRIX_THREADS", "3")


@pytest.mark.parametrize("threads", ["1", "2", "5"])
def test_each_group_runs_once(monkeypatch, threads):
    monkeypatch.setenv("JOINTMATRIX_THREADS", threads)
    assert cpu.thread_count() == int(threads)
    for shape in (1, 1, 1), (2, 1, 1), (7, 5, 3), (101, 103, 11):
        for turns in 1, 1, 50, 1:  # a launch that was brief becomes long, and brief again
            assert visits_each_group(shape, turns)


def test_groups_run_on_several_threads():
    assert groups_run_together(3)


@pytest.mark.parametrize("text", ["0", "-1", "many", "1.5"])
def test_a_bad_thread_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("JOINTMATRIX_THREADS", text)
    with pytest.raises(ValueError, match=f"JOINTMATRIX_THREADS is '{text}'"):
        cpu.thread_count()


def test_several_threads_may_launch_at_once(rng):
    a = rng.standard_normal((8, 300, 300), np.float32)
    expected = [jm.matmul(x, x) for x in a]
    with ThreadPoolExecutor(4) as callers:
        for actual, wanted in zip(callers.map(lambda x: jm.matmul(x, x), [*a] * 4), expected * 4):
            assert_same(actual, wanted)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_of_fork_starts_its_own_threads():
    assert groups_run_together(3)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            status = int(not (groups_run_together(2) and visits_each_group((50, 50, 2), 3)))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_an_interrupt_ends_a_launch_and_its_writes():
    @jm.kernel
    def endless(count):
        jm.atomic_add(count, 0, 1)

    count = np.zeros(1, np.int64)

    def interrupt():
        while not count[0]:
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            endless[2**34](count)
    finally:
        signal.signal(signal.SIGINT, previous)
    at_the_end = int(count[0])
    assert visits_each_group((101, 103, 11), 20)
    assert count[0] == at_the_end < 2**34


def test_launches_keep_no_memory():
    def launch(times):
        for turns in (1, 100) * times:
            visit[8, 8, 8](counts, turns)

    counts = np.zeros((8, 8, 8), np.int32)
    launch(10)
    tracemalloc.start()
    try:
        launch(1000)
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


def test_workers_stop_spinning_and_wake_again():
    assert groups_run_together(3)
    time.sleep(0.2)
    assert all(worker.asleep for worker in threads._pool.workers)
    assert groups_run_together(3)


def test_the_workers_loop_compiles_for_arm():
    assert "yield" in isa.NEON.machine().assembly(job_slot.module(isa.NEON))
