"""Layouts, empty arrays, memory, and what `conv2d` and `BitMask` refuse."""

import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_same, whole_numbers

import jointmatrix as jm
from jointmatrix.ir.patches import MAX_COUNT
from jointmatrix.operands.patches import _divisor

X, W = np.ones((2, 4, 5, 5), np.float16), np.ones((6, 4, 3, 3), np.float16)


def test_layouts_give_the_same_bits(conv, channels_last, rng):
    x, w = (rng.standard_normal(shape).astype(np.float16) for shape in [(2, 64, 9, 8), (64, 64, 3, 3)])
    planar, last = conv(x, w, padding=1), conv(channels_last(x), channels_last(w), padding=1)
    assert planar.flags.c_contiguous and np.moveaxis(last, 1, 3).flags.c_contiguous
    assert_same(planar, last)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_come_back_in_pytorchs_layout(device):
    x, w = torch.ones(2, 3, 6, 6, device=device), torch.ones(4, 3, 3, 3, device=device)
    last = {"memory_format": torch.channels_last}
    for arguments in (x, w), (x.to(**last), w), (x, w.to(**last)), (x[0], w), (x, w, None, [2], [1, 0]):
        result, expected = jm.conv2d(*arguments), torch.conv2d(*arguments)
        assert result.stride() == expected.stride() and torch.equal(result, expected)


@pytest.mark.parametrize("where", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((20, 30), {"stride": 8, "padding": (128, 1)}),
        ((100, 100), {"stride": 9}),
        ((9, 9), {"stride": (8, 4), "padding": (129, 0)}),
        ((300, 7), {"dilation": (128, 1), "padding": (100, 0), "stride": (4, 1)}),
        ((3, 120), {"stride": (2**40, 1)}),
    ],
)
def test_windows_at_and_past_what_tma_can_walk(convolve, exact, channels_last, rng, where, size, options):
    x, w = whole_numbers(rng, (1, 64, *size), np.float16), whole_numbers(rng, (64, 64, 3, 3), np.float16)
    result = convolve(where, channels_last(x), channels_last(w), **options)
    stride = np.minimum(options["stride"], 1000).tolist()
    assert_same(result, exact(x, w, **options | {"stride": stride}) + 0.0)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (19, 1), (96, 1), (16, 2)])
def test_an_infinity_reaches_only_its_own_outputs(conv, channels_last, channels, groups):
    x, w = np.ones((1, channels, 14, 14), np.float16), np.ones((64, channels // groups, 3, 3), np.float16)
    x[0, -1, 6, 6], w[5, 0, 1, 1] = np.inf, np.inf
    expected = np.full((1, 64, 12, 12), w[0].size, np.float32)
    expected[0, -64 // groups :, 4:7, 4:7] = expected[0, 5] = np.inf
    assert_same(conv(channels_last(x), channels_last(w), groups=groups), expected)


def test_empty_arrays(conv):
    assert conv(X[:0], W).shape == (0, 6, 3, 3)
    assert conv(X, W[:0]).shape == (2, 0, 3, 3)
    bias = np.arange(6, dtype=np.float16)
    assert_same(conv(X[:, :0], W[:, :0], bias), np.broadcast_to(bias[:, None, None], (2, 6, 3, 3)))
    assert_same(conv(X[:, :, :0], W, bias, padding=2), np.broadcast_to(bias[:, None, None], (2, 6, 2, 7)))


def test_division_by_a_product_is_exact(rng):
    for value in [1, 2, 3, 7, 2**16 + 1, 2**30 + 1, MAX_COUNT, *rng.integers(1, 10**4, 50).tolist()]:
        _, factor, shift = map(int, _divisor(value))
        last = (2**31 - 1) // value * value
        for x in 0, value - 1, value, last - 1, last, 2**31 - 1:
            assert x * factor >> shift == x // value


def test_the_cpu_allocates_only_the_result(channels_last):
    x, w = (
        channels_last(np.ones((2, 64, 56, 56), np.float16)),
        channels_last(np.ones((64, 64, 3, 3), np.float16)),
    )
    jm.conv2d(x, w, padding=1)
    tracemalloc.start()
    result = jm.conv2d(x, w, padding=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.nbytes <= peak < result.nbytes + w.nbytes // 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "groups", "copied"), [(64, 1, 0), (24, 1, 0), (64, 64, 0), (3, 1, 4096)]
)
def test_a_gpu_allocates_only_the_result_and_a_ragged_filter(channels, groups, copied):
    shapes = (2, channels, 32, 32), (64, channels // groups, 3, 3)
    x, w = (
        torch.ones(shape).to("cuda", torch.float16, memory_format=torch.channels_last) for shape in shapes
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = jm.conv2d(x, w, padding=1, groups=groups)
    assert torch.cuda.max_memory_allocated() - before == result.nbytes + copied


def writes(x):
    X[0, 0, 0, 0] = x
    return x


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"on_weight": jm.BitMask(set=0xFFFFFFFF)},
            ValueError,
            "0xffffffff, which needs 32 bits, but float16 has 16",
        ),
        ({"on_input": jm.BitMask(clear=-32769)}, ValueError, "on_input.*`clear`.*needs 17 bits"),
        ({"on_input": jm.BitMask(clear=2**10**6)}, ValueError, "a value, which needs 1000001 bits"),
        ({"on_weight": jm.BitMask(flip=np.array([0, 1, 2**16]))}, ValueError, "0x10000, which needs 17 bits"),
        ({"epilogue": jm.BitMask(flip=2**32)}, ValueError, "33 bits, but float32 has 32"),
        (
            {"on_weight": jm.BitMask(np.ones((4, 3), "u2"))},
            ValueError,
            r"\(4, 3\).* broadcast to \(6, 4, 3, 3\)",
        ),
        ({"on_weight": jm.BitMask(np.ones((1,) * 5, "u2"))}, ValueError, "does not broadcast"),
        ({"on_weight": lambda w: w & 0xFF}, jm.CompileError, r"not on float16.*jm.bitcast\(x, jm.uint16\)"),
        ({"on_weight": lambda w: jm.bitcast(w, jm.uint32)}, jm.CompileError, "16 bits and uint32 has 32"),
        ({"on_weight": lambda w: jm.bitcast(w, jm.uint16) & 1}, TypeError, r"bitcast\(bits, jm.float16\)"),
        ({"on_weight": lambda w, k, c: w}, TypeError, r"takes \(w, k, c\).*4 coordinates: k, c, r, s"),
        ({"on_accumulator": lambda x, n, k, p, q: x}, TypeError, "5 coordinates: n, k, p, q, step"),
        ({"on_input": 3}, TypeError, "on_input must be a function"),
        ({"on_input": writes}, jm.CompileError, "must not write to an array"),
        ({"on_accumulator": writes}, jm.CompileError, "must not write to an array"),
        ({"groups": 2}, ValueError, r"x has 4 channels.*takes 8; give w the shape \(6, 2, 3, 3\)"),
        ({"groups": 4}, ValueError, "the 4 channels of x and the 6 filters of w, but is 4"),
        ({"groups": 0}, ValueError, "but is 0"),
        ({"groups": 1.0}, TypeError, "groups must be an integer"),
        ({"dilation": (1, 3)}, ValueError, r"spans \(3, 7\).*padded to \(5, 5\); add padding"),
        ({"stride": 0}, ValueError, "stride must be one or two integers of at least 1, not 0"),
        ({"stride": 1.5}, TypeError, "stride must be an integer or a pair"),
        ({"padding": (1, -1)}, ValueError, "at least 0"),
        ({"padding": "full"}, ValueError, "'same', 'valid'"),
        ({"padding": "same", "stride": 2}, ValueError, "needs stride 1"),
        ({"padding": 2**40}, ValueError, "at most 2,147,418,112 output pixels"),
        ({"bias": np.ones(5)}, ValueError, r"shape \(6,\), not \(5,\)"),
        ({"x": X.transpose(0, 2, 3, 1)}, ValueError, "has its channels last, transpose it"),
        ({"x": X[0, 0]}, ValueError, r"\(N, C, H, W\)"),
        ({"x": X.astype(np.int8)}, TypeError, "cannot multiply int8 by float16"),
        ({"out_dtype": jm.bit}, TypeError, "cannot be bit; use jm.pack"),
        ({"precision": "fast"}, ValueError, "precision must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with jm.emulate("sm_90", check=True), pytest.raises(error, match=message):
        jm.conv2d(**{"x": X, "w": W} | arguments)
    assert (X == 1).all()


@pytest.mark.parametrize("mask", [1.0, "0xff", None, np.ones(3, np.float16), np.ones(3, bool)])
def test_a_mask_is_made_of_integers(mask):
    with pytest.raises(TypeError, match="flip must be an integer or an array of integers"):
        jm.BitMask(flip=mask)


@pytest.mark.parametrize("name", ["on_a", "on_b", "epilogue"])
def test_matmul_refuses_masks_that_do_not_fit(name):
    for mask, message in (2**32, "needs 33 bits"), (np.ones(7, np.uint8), "does not broadcast"):
        with jm.emulate("sm_90", check=True), pytest.raises(ValueError, match=f"{name}.*{message}"):
            jm.matmul(X, X, **{name: jm.BitMask(set=mask)})
