"""How a GPU reads a layer's operands, its code, and each Hopper tile."""

import re

import numpy as np
import pytest
import torch
from support import assert_same, ptxas, whole_numbers

import jointmatrix as jm
from jointmatrix.ops.conv import config
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import Recorder

pytestmark = pytest.mark.usefixtures("fresh_plans")
TMA, COPIED = "TMA", "copied ahead"


@pytest.mark.thorough(but="-3-64-7|-96-96-3|sm_75")
@pytest.mark.parametrize(
    ("target", "channels", "filters", "side", "kernels", "paths", "instructions"),
    [
        ("sm_90", 64, 64, 3, ["conv"], [TMA, TMA], ["global.im2col", "m64n64k16", "bulk_group"]),
        ("sm_90", 256, 256, 1, ["conv"], [TMA, TMA], ["wgmma.mma_async"]),
        ("sm_90", 128, 32, 3, ["conv"], [TMA, TMA], ["global.im2col", "m64n32k16"]),
        ("sm_90", 96, 96, 3, ["pad", "conv"], [COPIED, TMA], ["cp.async.cg", "m64n96k16"]),
        ("sm_90", 24, 96, 1, ["conv"], [COPIED, COPIED], ["cp.async.ca", "wgmma.mma_async"]),
        ("sm_90", 3, 64, 7, ["pad", "conv"], [COPIED, TMA], ["m64n64k16", ".minnctapersm 2"]),
        ("sm_75", 24, 64, 3, ["conv"], [COPIED, COPIED], ["m16n8k8", "ldmatrix"]),
        ("sm_120", 256, 256, 3, ["conv"], [COPIED, COPIED], ["m16n8k16", "ldmatrix", "cp.async"]),
    ],
)
def test_the_kernels_assemble_cleanly(
    monkeypatch, target, channels, filters, side, kernels, paths, instructions
):
    compiled = {}
    monkeypatch.setattr(
        Recorder,
        "launch",
        lambda _, f, grid, *args: compiled.update({f.__name__: f.compile(*args, target=target)}),
    )
    monkeypatch.setattr(Device, "processors", lambda device: 132)
    shapes = (128, 56, 56, channels), (filters, side, side, channels)
    with jm.emulate(target, check=True):
        jm.conv2d(*(np.empty(shape, np.float16).transpose(0, 3, 1, 2) for shape in shapes))
    assert [*compiled] == kernels and [load.path for load in compiled["conv"].report.loads] == paths
    assert all(text in compiled["conv"].asm for text in instructions)
    report = ptxas(compiled["conv"].asm)
    assert "C75" not in report and re.search(r"\b0 bytes spill stores", report), report


@pytest.mark.parametrize(
    "where", [pytest.param("checker", marks=pytest.mark.thorough), pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("channels", [64, 72])
@pytest.mark.parametrize("tile", config._TILES + config._COPIED_TILES, ids=str)
def test_each_hopper_tile(monkeypatch, convolve, exact, channels_last, rng, tile, channels, where):
    monkeypatch.setattr(config, "_TILES", [tile])
    monkeypatch.setattr(config, "_COPIED_TILES", [])
    size = (50, channels, 27, 29) if where == "gpu" else (2, channels, 11, 9)
    x, w = whole_numbers(rng, size, np.float16), whole_numbers(rng, (264, channels, 2, 3), np.float16)
    assert_same(convolve(where, channels_last(x), channels_last(w), padding=1), exact(x, w, padding=1))


@pytest.mark.thorough(but="checker-24")
@pytest.mark.parametrize(("channels", "side"), [(24, 1), (26, 1), (3, 3), (6, 2), (64, 3)])
@pytest.mark.parametrize("where", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_work_group_takes_many_tiles(
    monkeypatch, convolve, exact, channels_last, rng, where, channels, side
):
    monkeypatch.setattr(Device, "processors", lambda device: 1)
    size = (64, channels, 57, 55) if where == "gpu" else (3, channels, 17, 15)
    x, w = whole_numbers(rng, size, np.float16), whole_numbers(rng, (40, channels, side, side), np.float16)
    assert_same(convolve(where, channels_last(x), channels_last(w)), exact(x, w) + 0.0)


@pytest.mark.gpu
def test_layers_that_differ_only_in_their_windows_keep_their_own_tensor_maps(
    convolve, exact, channels_last, rng
):
    x, w = whole_numbers(rng, (4, 64, 15, 15), np.float16), whole_numbers(rng, (64, 64, 3, 3), np.float16)
    for options in 2 * [{"padding": 1}, {"padding": 2, "dilation": 2}]:
        assert_same(convolve("gpu", channels_last(x), channels_last(w), **options), exact(x, w, **options))


@pytest.mark.gpu
def test_masked_layers_run_in_order_eagerly_and_in_a_graph():
    """Each layer moves the image down a line, and reuses the memory of the masked weights before it."""
    last = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
    x, w = torch.randn(16, 128, 64, 64).to(**last), torch.zeros(128, 128, 3, 3).to(**last)
    w[:, :, 0, 1] = torch.eye(128)

    def network():
        y = x
        for sign in 20 * [0x8000, 0]:
            y = jm.conv2d(y, w, padding=1, on_weight=jm.BitMask(flip=sign))
        return y

    eager, graph = network(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = network()
    graph.replay()
    assert torch.equal(eager[:, :, 40:], x[:, :, :24]) and torch.equal(replayed, eager)


def test_the_padding_of_copied_filters_is_never_multiplied(monkeypatch, convolve):
    def full_of_nans(shape, dtype):
        return np.full(shape, 0xFF if dtype == np.uint8 else np.nan, dtype)

    monkeypatch.setattr(np, "empty", full_of_nans)
    x, w = np.ones((1, 3, 4, 4), np.float16), np.ones((2, 3, 3, 3), np.float16)
    assert_same(convolve("checker", x, w), np.full((1, 2, 2, 2), 27))
