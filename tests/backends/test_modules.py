"""A GPU's modules are unloaded when no launch and no graph can need them."""

import gc

import numpy as np
import pytest
from harness.backend import stand_in

import jointmatrix as jm
from jointmatrix.backends import devices, modules


@jm.kernel
def add(out, value: jm.Const):
    out[0] += value


@pytest.fixture(autouse=True)
def none_stay(monkeypatch, small_caches):
    monkeypatch.setattr(modules, "RESIDENT", 0)


def test_only_modules_that_nothing_holds_are_unloaded_after_their_work():
    runtime, stream = stand_in(), 77
    out = jm.to_device(np.zeros(1, np.int32), "hip:0")
    before, values = {*runtime.functions}, [out._address]
    held = add._record(1, (out, 100), None)[0]
    runtime.capturing[stream] = []
    try:
        add._record(1, (out, 1000), None)[0](values, stream)
    finally:
        graph = runtime.capturing.pop(stream)
    kept = {*runtime.functions} - before
    for turn in range(9):
        runtime.log.clear()
        add[1](out, turn % 3)
    assert [name for name, _ in runtime.log] == ["launch", "synchronise", "unload", "record", "wait"]
    assert runtime.log[1][1] == runtime.log[-1][1] != 0  # the stream that waited for the earlier launches
    assert kept <= {*runtime.functions}
    assert (len(kept), len({*runtime.functions} - before)) == (2, 4)
    held(values, 0)
    graph[0]()
    assert jm.to_device(out, "cpu") == 1109


@pytest.mark.gpu
def test_a_graph_outlives_the_variants_that_came_after_it(monkeypatch):
    import torch

    gpu, unloaded = devices.gpu("cuda:0"), []
    unload = gpu.unload
    monkeypatch.setattr(gpu, "unload", lambda function: unloaded.append(unload(function)))
    out, graph = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    add[1](out, 1000)
    with torch.cuda.graph(graph):
        add[1](out, 1000)
    for turn in range(30):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            add[1](out, turn % 3)
        torch.cuda.default_stream().wait_stream(side)
    assert len(unloaded) >= 28  # all but the two that are cached, and the graph's
    gc.collect()
    graph.replay()
    assert out.item() == 2030
