"""The ops from several threads, after a fork, on two streams, and under Ctrl-C."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from search_reference import exact_scores
from support import assert_same, whole_numbers

import jointmatrix as jm
from jointmatrix.backends.llvm.codegen import Machine


def jobs(seed, place=lambda x: x, scale=1):
    """Calls of each op with what they must give. All seeds have the same shapes, and so share their plans."""
    rng = np.random.default_rng(seed)
    a, b = (whole_numbers(rng, shape, np.float32) for shape in [(96, 200 * scale), (200 * scale, 80)])
    w, exact = a * (np.arange(a.shape[1]) % 4 < 2), a @ b
    queries, rows = (rng.integers(0, 256, (count, 33), np.uint8) for count in (20, 2000 * scale))
    scores, image = (
        exact_scores(queries, rows, "hamming"),
        np.ascontiguousarray(b[:200]).reshape(1, 200, 8, 10),
    )
    filters = np.ascontiguousarray(a[:, :200, None, None])
    wanted = [exact, exact + seed, w @ b, (a[:, :200] @ b[:200]).reshape(1, 96, 8, 10), scores]
    a, b, w, image, filters, queries, rows = map(place, (a, b, w, image, filters, queries, rows))
    w = jm.compress(w)
    calls = [
        lambda: jm.matmul(a, b),
        lambda: jm.matmul(a, b, epilogue=lambda x: x + seed),
        lambda: jm.matmul(w, b),
        lambda: jm.conv2d(image, filters),
        lambda: jm.pairwise(queries, rows),
        lambda: jm.nearest(queries, rows, 5)[1],
    ]
    return [*zip(calls, [*wanted, scores.argsort(1, kind="stable")[:, :5]])]


def run(work):
    for call, expected in work:
        assert_same(jm.to_device(call(), "cpu"), expected)


def run_all(seed, turns=1, place=lambda x: x):
    run(jobs(seed, place) * turns)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_threads_compile_and_call_each_op_at_once(monkeypatch, device):
    interval, optimise, built = sys.getswitchinterval(), Machine._optimise, []
    monkeypatch.setattr(Machine, "_optimise", lambda *args: built.append(str(args[1])) or optimise(*args))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            [*pool.map(lambda seed: run_all(seed, 10, lambda x: jm.to_device(x, device)), range(3))]
    finally:
        sys.setswitchinterval(interval)
    assert len(built) == len({*built})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_calls_runs_each_op():
    run_all(0)
    with ThreadPoolExecutor(1) as pool:
        # The references are computed first: OpenBLAS hangs if the process forks during a threaded product.
        busy = pool.submit(run, jobs(1) * 30)
        for seed in range(2, 5):
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.alarm(120)
                    run_all(seed)
                    status = 0
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
        busy.result()


@pytest.mark.gpu
def test_two_streams_share_no_workspace():
    import torch

    work = [jobs(seed, lambda x: torch.from_numpy(x).cuda(), scale=40) for seed in range(2)]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for call, _ in work[0]:
        call()
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # so that both queues are full when they start
    for pair in [*zip(*work)] * 8:
        for stream, (call, expected) in zip(streams, pair):
            with torch.cuda.stream(stream):
                results.append((call(), expected))
    torch.cuda.synchronize()
    for result, expected in results:
        assert_same(result.cpu().numpy(), expected)


def repeated(dtype, *shape):
    return np.broadcast_to(np.ones(shape[-1], dtype), shape)


def long_sum(k, side=96):
    return jm.matmul(repeated(np.float32, k, side).T, repeated(np.float32, k, side))


@jm.kernel(subgroups=2)
def spin(out, turns):
    total = jm.fill(0, (8, 8), jm.int64)
    jm.barrier()
    while turns:
        total, turns = total + 1, turns - 1
    jm.barrier()
    jm.store(out[jm.group_id(0)], (8 * jm.subgroup_id(), 0), total)


def spun(turns, groups):
    spin[groups](out := np.zeros((groups, 16, 8), np.int64), turns)
    return out


@contextmanager
def signalled(handler, after):
    """Sends SIGINT after some of the process's CPU time, which a busy machine does not stretch."""
    due, over = time.process_time() + after, threading.Event()

    def send():
        while not over.wait(0.01):
            if time.process_time() > due:
                return os.kill(os.getpid(), signal.SIGINT)

    previous, sender = signal.signal(signal.SIGINT, handler), threading.Thread(target=send)
    sender.start()
    try:
        yield due
    finally:
        over.set()
        sender.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("call", "length"),
    [
        (long_sum, 2**28),
        (lambda k: long_sum(k, 8), 2**32),
        (lambda n: spun(n, 1), 2**33),
        (lambda n: spun(n, 5), 2**33),
    ],
    ids=["tiles", "one tile", "one work-group", "work-groups"],
)
def test_ctrl_c_stops_work_groups_that_would_take_a_minute(monkeypatch, call, length):
    monkeypatch.setenv("JOINTMATRIX_THREADS", "2")
    before = call(1000)
    with signalled(signal.default_int_handler, 0.1) as sent, pytest.raises(KeyboardInterrupt):
        call(length)
    assert time.process_time() - sent < 3
    assert_same(call(1000), before)


def test_a_handler_that_returns_may_launch_and_changes_no_result():
    seen, turns = [], 2**20
    spun(1, 1)
    while not seen or seen[-1][0] != "_listen":  # until the signal comes inside the work-group
        turns *= 2
        with signalled(lambda _, frame: seen.append((frame.f_code.co_name, spun(3, 1))), 0.01):
            assert_same(spun(turns, 1), turns)
        assert turns < 2**30
    assert_same(seen[-1][1], 3)
