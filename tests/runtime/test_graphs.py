"""While PyTorch or CuPy captures a graph, work on a `jm.Array` goes into it, and its memory outlasts it."""

import gc
import threading
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from harness.backend import stand_in
from support import assert_same, whole_numbers

import jointmatrix as jm
from jointmatrix.arrays.libraries import Torch, _library, as_view
from jointmatrix.backends import devices


class PyTorch:
    device = "cuda:0"

    def put(self, values):
        return torch.from_numpy(values).cuda()

    @contextmanager
    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            yield

    def replay(self):
        self.graph.replay()
        torch.cuda.synchronize()


class CuPy:
    device = "cuda:0"

    def __init__(self, non_blocking):
        self.cupy = pytest.importorskip("cupy")
        self.put, self.stream = self.cupy.asarray, self.cupy.cuda.Stream(non_blocking=non_blocking)

    @contextmanager
    def capture(self):
        self.cupy.cuda.Device().synchronize()
        with self.stream:
            self.stream.begin_capture()
            try:
                yield
            finally:
                self.graph = self.stream.end_capture()

    def replay(self):
        with self.stream:
            litter = [self.put(np.full(size, 7, np.uint8)) for size in (512, 8192, 2**16, 2**19)]
            self.graph.launch(self.stream)
            self.stream.synchronize()
            assert all((x.get() == 7).all() for x in litter), "a replay wrote to memory that was freed"


class Harness:
    """PyTorch is made to say that it captures on a stream of the stand-in for HIP."""

    device, STREAM = "hip:0", 1234

    def __init__(self):
        self.runtime = stand_in()

    def put(self, values):
        return jm.to_device(values, self.device)

    @contextmanager
    def capture(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.version, "hip", "7.0")
            patch.setattr(_library(Torch), "raw_stream", lambda index: self.STREAM)
            for name, value in ("is_initialized", True), ("is_current_stream_capturing", True):
                patch.setattr(torch.cuda, name, lambda value=value: value)
            patch.setattr(torch.cuda, "current_device", lambda: 0)
            patch.setattr(self.runtime, "capturing", {self.STREAM: (graph := [])})
            yield
        self.graph = graph

    def replay(self):
        for launch in self.graph:
            launch()


WORLDS = {"harness": Harness, "torch": PyTorch, "cupy": lambda: CuPy(True), "blocking": lambda: CuPy(False)}
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("torch", "cupy", "blocking")]


@pytest.fixture(params=["harness", *ON_GPU])
def world(request):
    return WORLDS[request.param]()


def overwrite(array, values):
    view = as_view(array, "array")
    devices.gpu(view.device).copy(view.address, values.ctypes.data, values.nbytes, 0)


def host(array):
    return jm.to_device(array, "cpu")


@jm.kernel
def add_rows(w, x, y):
    for i in jm.parallel(y.shape[1]):
        y[jm.group_id(0), i] = w[jm.group_id(0), i] + x[jm.group_id(0), i]


def kernel(w, x, y):
    add_rows[y.shape[0]](w, x, y)
    return y


def chain(w, x, y):
    """The second product has only arrays of ours, and its operand is dropped during the capture."""
    return jm.matmul(w, jm.matmul(w, x))


SQUARE, IMAGE, ROWS = ((32, 32), np.float32), ((4, 4, 4, 4), np.float32), ((40, 32), np.uint8)
CALLS = {
    "out": (SQUARE, lambda w, x, y: jm.matmul(w, x, out=y)),
    "second": (SQUARE, lambda w, x, y: jm.matmul(x, w, out=y)),
    "chain": (SQUARE, chain),
    "hooks": (SQUARE, lambda w, x, y: jm.matmul(w, x, out=y, on_a=lambda v: 2 * v, on_b=lambda v: v + 1)),
    "kernel": (SQUARE, kernel),
    "conv2d": (IMAGE, lambda w, x, y: jm.conv2d(w, x, padding=1)),
    "filters": (IMAGE, lambda w, x, y: jm.conv2d(x, w, padding=1)),
    "nearest": (ROWS, lambda w, x, y: jm.nearest(w, x, 3)[1]),
    "database": (ROWS, lambda w, x, y: jm.nearest(x, w, 3)[1]),
    "pairwise": (ROWS, lambda w, x, y: jm.pairwise(w, x, "tanimoto")),
}


@pytest.mark.thorough(but="out|chain|kernel")
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_sees_new_values(world, name, rng):
    (shape, dtype), call = CALLS[name]

    def draw():
        return rng.integers(0, 256 if dtype is np.uint8 else 4, shape).astype(dtype)

    w, x, y = jm.to_device(draw(), world.device), world.put(draw()), world.put(draw())
    call(w, x, y)
    with world.capture():
        result = call(w, x, y)
    for _ in range(2):
        new = draw(), draw(), draw()
        litter = [jm.to_device(np.full(shape, 9, dtype), world.device) for _ in range(4)]
        for array, values in zip((w, x, y), new):
            overwrite(array, values)
        world.replay()
        assert_same(host(result), call(*new))
        assert all((host(z) == 9).all() for z in litter)


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_an_array_may_be_dropped_during_a_capture(world, shared, rng):
    a, b = (whole_numbers(rng, *SQUARE, reach=2) for _ in range(2))
    w, x, y = jm.to_device(a, world.device), world.put(b), world.put(b)
    unused = jm.to_device(a, world.device)
    if shared:
        unused.__dlpack__()
    jm.matmul(w, x, out=y)
    with world.capture():
        jm.matmul(w, x, out=y)
        del w, unused
    litter = [jm.to_device(0 * a, world.device) for _ in range(4)]
    overwrite(y, b)
    world.replay()
    assert_same(host(y), a @ b)
    del litter


def test_a_host_database_cannot_be_captured():
    world, rows = Harness(), np.zeros(*ROWS)
    queries = world.put(rows)
    with world.capture(), pytest.raises(jm.DeviceError, match="cannot capture a copy from the host"):
        jm.nearest(queries, rows, 3)


@pytest.mark.gpu
def test_another_thread_may_drop_an_array_during_a_capture():
    world, ones = PyTorch(), np.ones(*SQUARE)
    arrays, x = [jm.to_device(ones, "cuda")], world.put(ones)
    with world.capture():
        thread = threading.Thread(target=arrays.clear)
        thread.start()
        thread.join()
        y = x + x
    world.replay()
    assert_same(host(y), 2 * ones)


@pytest.mark.parametrize("world", ON_GPU, indirect=True)
def test_memory_is_released_after_its_graph(world):
    w, x = jm.to_device(np.ones(*SQUARE), "cuda"), world.put(np.ones(*SQUARE))
    jm.matmul(w, x)
    with world.capture():
        memory = weakref.ref(jm.matmul(w, x)._memory)
    world.replay()
    jm.matmul(w, x)
    assert memory() is not None
    del world.graph
    gc.collect()
    for _ in range(1000):  # the driver tells of it from a thread of its own
        torch.cuda.synchronize()
        host(jm.matmul(w, x))
        if memory() is None:
            break
        time.sleep(0.01)
    assert memory() is None


@pytest.mark.gpu
def test_cupys_arrays_follow_pytorchs_capture(rng):
    cupy, world = pytest.importorskip("cupy"), PyTorch()
    a, b = (whole_numbers(rng, *SQUARE, reach=2) for _ in range(2))
    w, x = cupy.asarray(0 * a), world.put(0 * b)
    jm.matmul(w, x, on_a=lambda v: 2 * v)
    with world.capture():
        result = jm.matmul(w, x, on_a=lambda v: 2 * v)
    overwrite(w, a)
    overwrite(x, b)
    world.replay()
    assert_same(host(result), 2 * a @ b)


@pytest.mark.gpu
def test_a_tensor_is_refused_in_cupys_capture():
    world, ones = CuPy(non_blocking=True), np.ones(*SQUARE)
    w, x, y = torch.from_numpy(ones).cuda(), world.put(ones), world.put(ones)
    jm.matmul(w, x, out=y)
    with world.capture():
        jm.matmul(x, x, out=y)
        with pytest.raises(ValueError, match="CuPy is capturing"):
            jm.matmul(w, x, out=y)
