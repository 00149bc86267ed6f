"""The kernels for depthwise layers and for groups of a few channels."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_same, ptxas, whole_numbers

import jointmatrix as jm
from jointmatrix.ops.conv import grouped
from jointmatrix.runtime.plan import Recorder

pytestmark = pytest.mark.usefixtures("fresh_plans")
NO_CPU = pytest.mark.parametrize("where", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])


def patches(x, taps, stride, padding, dilation):
    """(n, p, q, r, s, c)."""
    padded = np.pad(x, [(0, 0), (0, 0), *((side, side) for side in padding)])
    windows = sliding_window_view(padded, (np.subtract(taps, 1) * dilation + 1).tolist(), (2, 3))
    return np.moveaxis(windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]], 1, -1)


@pytest.mark.thorough(but="cpu-dilated|checker-apart")
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"),
    [
        pytest.param((3, 3), (1, 1), (1, 1), id="plain"),
        pytest.param((3, 5), (2, 2), (1, 1), id="strided"),
        pytest.param((2, 3), (4, 2), (2, 3), id="dilated"),
        pytest.param((2, 3), (5, 3), (1, 1), id="apart"),
        pytest.param((7, 7), (1, 1), (1, 1), id="large"),
        pytest.param((13, 12), (2, 1), (1, 2), id="by rows"),
        pytest.param((3, 35), (1, 2), (1, 1), id="by taps"),
    ],
)
def test_a_depthwise_layer_adds_its_taps_in_order(
    monkeypatch, conv, channels_last, rng, taps, stride, dilation
):
    """Products of float16 are exact in float32, so NumPy's sums round as FMAs do."""
    monkeypatch.setattr(grouped, "_WORTH_COMPILING", 0)
    x, w = (rng.standard_normal(shape).astype(np.float16) for shape in [(2, 40, 14, 31), (40, 1, *taps)])
    result = conv(
        channels_last(x),
        w,
        None,
        stride=stride,
        padding=(1, 2),
        dilation=dilation,
        groups=40,
        out_dtype=jm.float32,
    )
    windows, expected = patches(x, taps, stride, (1, 2), dilation).astype(np.float32), np.float32(0)
    for r, s in np.ndindex(taps):
        expected = expected + windows[:, :, :, r, s] * w[:, 0, r, s]
    assert_same(result, np.moveaxis(expected, -1, 1))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[::-1, :, ::-1, ::-1],
        lambda x: np.broadcast_to(x[:1, :, :, :1], x.shape),
        lambda x: x[:, :, :0],
        lambda x: x[..., :0],
    ],
    ids=["reversed", "broadcast", "no lines", "no columns"],
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("checker", marks=pytest.mark.thorough)])
def test_a_depthwise_layer_reads_any_view(convolve, exact, channels_last, rng, where, arrange):
    x, w = (
        arrange(channels_last(whole_numbers(rng, (3, 8, 5, 6), np.float32))),
        whole_numbers(rng, (8, 1, 3, 3), np.float32),
    )
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)])
    assert_same(convolve(where, x, w, padding=2, groups=8), exact(padded, w, groups=8) + 0.0)


@NO_CPU
@pytest.mark.thorough(but="^4-4")
@pytest.mark.parametrize(
    ("channels", "filters", "taps", "stride", "dilation"),
    [
        (4, 4, (3, 3), (1, 1), (1, 1)),
        (8, 8, (3, 3), (2, 2), (1, 1)),
        (16, 8, (2, 3), (1, 3), (2, 1)),
        (24, 24, (3, 3), (1, 1), (1, 1)),
        (32, 32, (3, 3), (2, 1), (1, 2)),
        (1, 2, (5, 5), (1, 1), (1, 1)),
        (3, 1, (1, 1), (3, 2), (1, 1)),
    ],
)
def test_each_small_group_has_the_bits_of_matmul_and_keeps_its_infinities(
    convolve, target_of, channels_last, rng, where, channels, filters, taps, stride, dilation
):
    groups = 9 if channels < 16 else 3
    shapes = (2, groups * channels, 7, 10), (groups * filters, channels, *taps), groups * filters
    x, w, bias = (rng.standard_normal(shape).astype(np.float16) for shape in shapes)
    x[0, channels, 2, 1], w[-1, -1, -1, -1] = np.inf, -np.inf
    sliding = {"stride": stride, "padding": (1, 1), "dilation": dilation}
    result = convolve(where, channels_last(x), w, bias, groups=groups, out_dtype=jm.float32, **sliding)
    a = patches(x, taps, **sliding)
    a = np.moveaxis(a.reshape(-1, *taps, groups, channels), 3, 0).reshape(groups, -1, w[0].size)
    b = np.moveaxis(w, 1, -1).reshape(groups, filters, -1).swapaxes(1, 2)
    with jm.emulate(target_of(where)):
        expected = jm.matmul(a, b, bias.reshape(groups, 1, filters), out_dtype=jm.float32)
    assert_same(np.moveaxis(result, 1, -1).reshape(-1, groups, filters), expected.swapaxes(0, 1))
    assert np.isfinite(result[:, :filters]).all() and not np.isfinite(result[:, filters : 2 * filters]).all()


@NO_CPU
@pytest.mark.thorough
@pytest.mark.parametrize("channels", [1, 8])
def test_an_epilogue_sees_each_output_with_64_bit_coordinates(
    monkeypatch, convolve, exact, channels_last, rng, where, channels
):
    monkeypatch.setattr(grouped, "_index_type", lambda *_: jm.int64)
    x, w = whole_numbers(rng, (3, 40, 6, 9), np.float16), whole_numbers(rng, (40, channels, 3, 3), np.float16)
    options = {"padding": 1, "groups": 40 // channels}
    expected = exact(x, w, **options)
    offsets = whole_numbers(rng, expected.shape, np.float16)

    def hooks(offsets):
        return {"epilogue": lambda total, n, k, p, q: total + offsets[n, k, p, q]}

    assert_same(
        convolve(where, channels_last(x), w, arrays=[offsets], hooks=hooks, **options), expected + offsets
    )


@pytest.mark.thorough(but="sm_90-1-3-1")
@pytest.mark.parametrize(
    ("target", "channels", "side", "stride", "instruction"),
    [
        ("sm_90", 1, 3, 1, "ld.global.v2"),
        ("sm_90", 1, 5, 2, "fma.rn.f32"),
        ("sm_90", 1, 7, 1, "fma.rn.f32"),
        ("sm_90", 4, 3, 1, "m16n8k16"),
        ("sm_90", 16, 3, 2, "m16n8k16"),
        ("sm_75", 8, 3, 1, "m16n8k8"),
    ],
)
def test_the_kernels_keep_to_their_registers(monkeypatch, target, channels, side, stride, instruction):
    compiled = []
    monkeypatch.setattr(
        Recorder, "launch", lambda _, f, grid, *args: compiled.append(f.compile(*args, target=target))
    )
    x, w = (
        np.empty(shape, np.float16).transpose(0, 3, 1, 2)
        for shape in [(8, 28, 28, 96), (96, side, side, channels)]
    )
    with jm.emulate(target, check=True):
        jm.conv2d(x, w, stride=stride, groups=96 // channels)
    assert instruction in compiled[-1].asm and re.search(r"\b0 bytes spill stores", ptxas(compiled[-1].asm))
