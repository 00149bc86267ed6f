"""GPU arrays of each library: no copies, their own streams, and CUDA graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_same, whole_numbers

import jointmatrix as jm

pytestmark = pytest.mark.gpu
SLOW = 200_000_000  # cycles: long enough that work on another stream would overtake


@jm.kernel
def add_one(x):
    x[0] += 1


@pytest.fixture(params=[32, 512], ids=["portable", "tuned"])
def problem(request, rng):
    a, b = (whole_numbers(rng, (request.param,) * 2, np.float16, reach=2) for _ in range(2))
    return a, b, a.astype(np.float32) @ b.astype(np.float32)


def test_torch_runs_on_the_current_stream(problem):
    a, b, expected = (torch.from_numpy(x).cuda() for x in problem)
    late = torch.zeros_like(a)
    jm.matmul(late, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()) as _:
        torch.cuda._sleep(SLOW)
        late.copy_(a)
        result = jm.matmul(late, b)
        assert not torch.cuda.current_stream().query()
        assert torch.equal(result.float(), expected)


def test_a_graph_replays_with_new_values(problem):
    a, b, expected = (torch.from_numpy(x).cuda() for x in problem)
    x, count, graph = torch.zeros_like(a), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = jm.matmul(x, b, on_a=lambda v: -v, epilogue=lambda v: 0 - v)
        add_one[1](count)
    jm.matmul(b, b, on_a=lambda v: -v, epilogue=lambda v: 0 - v)
    x.copy_(a)
    graph.replay()
    graph.replay()
    assert torch.equal(result.float(), expected) and count.item() == 2


def test_cupy(problem):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b = cupy.asarray(problem[0]), cupy.asarray(problem[1])
        late = cupy.zeros_like(a)
        jm.matmul(late, b)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(SLOW)
        late[...] = a
        result = jm.matmul(late, b)
        assert isinstance(result, cupy.ndarray)
        assert_same(result.get(), problem[2])


def test_jax_arrays_are_inputs_only(problem, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    a, b = jax.numpy.asarray(problem[0]), jax.numpy.asarray(problem[1])
    result = jm.matmul(a * 1, b)
    assert isinstance(result, jax.Array)
    assert_same(np.asarray(result), problem[2])
    with pytest.raises(ValueError, match="read-only"):
        add_one[1](jax.numpy.zeros(1))


def test_libraries_on_different_streams_are_ordered(problem):
    a, b = jm.to_device(problem[0], "cuda"), torch.from_numpy(problem[1]).cuda()
    late = torch.zeros_like(b)
    jm.matmul(a, late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        late.copy_(b)
        result = jm.matmul(a, late)
    assert isinstance(result, jm.Array)
    assert_same(jm.to_device(result, "cpu"), problem[2])


def test_threads_share_a_plan(problem):
    a, b, expected = (torch.from_numpy(x).cuda() for x in problem)
    scaled = [a * sign for sign in (1, -1, 2, -2)]

    def repeat(x):
        return [jm.matmul(x, b) for _ in range(100)]

    with ThreadPoolExecutor(4) as pool:
        for sign, results in zip((1, -1, 2, -2), pool.map(repeat, scaled)):
            assert all(torch.equal(result.float(), sign * expected) for result in results)


@pytest.mark.parametrize("dtype", [jm.bfloat16, jm.int8, jm.float64], ids=str)
def test_an_array_goes_there_and_back(rng, dtype):
    whole = whole_numbers(rng, (6, 5, 4), dtype)
    for x in whole, whole.T, whole[::2, ::-1, 1], whole[:0], whole[0, 0, 0, ...]:
        there = jm.to_device(x, "cuda")
        assert (there.shape, there.dtype) == (x.shape, dtype) and jm.to_device(there, "cuda:0") is there
        back = jm.to_device(there, "cpu")
        assert back.shape == x.shape and back.dtype == x.dtype
        assert_same(back, x)
    assert_same(jm.to_device(jm.to_device(whole, "cuda").T, "cpu"), whole.T)
    with pytest.raises(jm.DeviceError, match="no cuda:99"):
        jm.to_device(whole, "cuda:99")


def test_an_array_is_shared_through_dlpack(rng):
    x = whole_numbers(rng, (7,), jm.bfloat16)
    ours = jm.to_device(x, "cuda")
    theirs = torch.from_dlpack(ours)
    add_one[1](ours)
    del ours
    gc.collect()
    jm.to_device(np.full(7, 9, x.dtype), "cuda")
    x[0] += 1
    assert theirs.dtype == torch.bfloat16 and theirs.tolist() == x.astype(float).tolist()
    assert_same(jm.to_device(jm.to_device(theirs[::2], "cuda"), "cpu"), x[::2])
