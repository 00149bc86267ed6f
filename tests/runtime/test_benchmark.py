"""`jm.benchmark`, on a clock that the tests move."""

import itertools
import sys
from types import SimpleNamespace

import pytest
from harness.backend import stand_in
from harness.hip import CHIPS
from support import BACKENDS

import jointmatrix as jm
from jointmatrix.backends import waiting
from jointmatrix.backends.amd import hip
from jointmatrix.runtime import benchmark


class Machine:
    """A host, and a GPU that works through its queue meanwhile."""

    now = gpu_free = 0.0

    def call(self, host, gpu=0.0):
        self.now += host
        self.gpu_free = max(self.gpu_free, self.now) + gpu

    def wait(self):
        self.now = max(self.now, self.gpu_free) + 10e-6


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(benchmark, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(waiting, "waits", lambda: [machine.wait])
    return machine


@pytest.mark.parametrize(("host", "gpu"), [(1e-6, 0), (3.0, 0), (10e-6, 30e-6), (10e-6, 0.2), (10e-6, 2e-6)])
def test_it_gives_the_time_of_the_slower_of_host_and_gpu(machine, host, gpu):
    assert jm.benchmark(lambda: machine.call(host, gpu)) == pytest.approx(max(host, gpu), rel=0.01)


def test_compiling_and_outliers_do_not_count(machine):
    times = itertools.chain([5.0], itertools.cycle([0.01, 0.01, 0.01, 0.01, 0.5]))
    assert jm.benchmark(lambda: machine.call(next(times))) == pytest.approx(0.01, rel=0.01)


def test_a_result_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match=r"takes a function.*not NoneType"):
        jm.benchmark(None)


def test_the_real_clock_and_drivers():
    calls = itertools.count()
    assert jm.benchmark(calls.__next__) > 0
    assert next(calls) > benchmark.LEAST_BATCHES


@pytest.mark.parametrize(("status", "waited"), [(0, [1]), (3, [])])
def test_only_cuda_contexts_that_are_active_are_waited_for(monkeypatch, status, waited):
    stack, finished = [], []
    driver = SimpleNamespace(
        cuDeviceGetCount=lambda: (status, None if status else 3),
        cuDeviceGet=lambda index: (0, index),
        cuDevicePrimaryCtxGetState=lambda device: (0, 0, device == 1),
        cuDevicePrimaryCtxRetain=lambda device: (0, device),
        cuDevicePrimaryCtxRelease=lambda device: (0,),
        cuCtxPushCurrent=lambda context: (stack.append(context),),
        cuCtxPopCurrent=stack.pop,
        cuCtxSynchronize=lambda: (finished.append(stack[-1]),),
    )
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
    monkeypatch.setattr(hip, "loaded", list)
    for wait in waiting.waits():
        wait()
    assert (finished, stack) == (waited, [])


def test_amd_gpus_are_waited_for(monkeypatch):
    runtime = stand_in()
    monkeypatch.setattr(hip, "loaded", lambda: ["the harness"])
    runtime.log.clear()
    for wait in waiting.waits():
        wait()
    assert runtime.log == [("synchronise device", index) for index in range(len(CHIPS))]


@pytest.mark.gpu
def test_no_work_is_left_on_any_stream():
    import torch

    stream, x = (
        torch.cuda.Stream(),
        torch.ones(4096, 4096, dtype=torch.float16, device=BACKENDS["gpu"].device),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert jm.benchmark(lambda: jm.matmul(x, x)) > 0
        assert stream.query()
    assert len(waiting.waits()) >= 1
