"""`precision="tf32x3"`. The parts themselves are tested with `matmul`."""

import numpy as np
import pytest
import torch
from support import assert_same

import jointmatrix as jm

X3 = {"precision": "tf32x3"}
LAYERS = [
    ((2, 3, 5, 6), (4, 3, 3, 3), {"padding": 1}),
    ((8, 5, 4), (6, 4, 2, 1), {"groups": 2, "stride": 2}),
]


def normal(rng, *shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_near(result, exact):
    assert result.shape == exact.shape
    assert np.linalg.norm(result - exact) <= 3e-6 * np.linalg.norm(exact)


@pytest.mark.thorough(but="checker|x1")
@pytest.mark.parametrize(("x", "w", "options"), LAYERS)
def test_layers(conv, exact, rng, x, w, options):
    arrays = normal(rng, x, w, w[:1])
    assert_near(conv(*arrays, **options, **X3), exact(*arrays, **options))


@pytest.mark.thorough
def test_strides_choose_the_layout_and_change_no_bit(rng, channels_last):
    x, w = normal(rng, (2, 4, 5, 12), (3, 4, 2, 2))
    x = x[..., :6]
    plain, other = jm.conv2d(x, w, **X3), jm.conv2d(channels_last(x), channels_last(w), **X3)
    assert_same(plain, other)
    assert plain.flags.c_contiguous and other.transpose(0, 2, 3, 1).flags.c_contiguous
    assert (plain != jm.conv2d(x, w)).any()


@pytest.mark.thorough(but="x0")
@pytest.mark.parametrize("x", [(0, 2, 3, 3), (1, 0, 3, 3), (1, 2, 0, 3)])
def test_empty_inputs(rng, x):
    x, w, bias = normal(rng, x, (4, x[1], 1, 1), 4)
    result = jm.conv2d(x, w, bias, padding=1, **X3)
    assert result.shape == (len(x), 4, x.shape[2] + 2, 5)
    assert_same(result, bias[:, None, None])


@pytest.mark.thorough(but="checker")
def test_hooks_see_the_operands_before_they_are_cut(conv, exact, rng):
    x, w = normal(rng, (1, 4, 3, 4), (2, 4, 3, 3))
    for shift in 1.0, 2.0:
        hooks = {
            "on_input": lambda v, n, c, h, col, by=shift: v + c * by,
            "on_weight": lambda v, k, c, r, s: v * s,
            "epilogue": lambda v, n, k, p, q: v + q,
        }
        expected = exact(x + np.arange(4)[:, None, None] * shift, w * np.arange(3)) + np.arange(2)
        assert_near(conv(x, w, **hooks, **X3), expected)


@pytest.mark.thorough
def test_a_repeated_call_with_masks(exact, rng):
    x, w = normal(rng, (1, 3, 3, 4), (2, 3, 3, 3))
    for flip, sign in (0, 1), (1 << 31, -1), (0, 1):
        assert_near(jm.conv2d(x, w, on_weight=jm.BitMask(flip=flip), **X3), sign * exact(x, w))


def test_on_accumulator_has_three_times_the_steps():
    x = np.ones((1, 32, 1, 1), np.float32)
    assert jm.conv2d(x, x, on_accumulator=lambda v: v + 100, **X3).item() == 32 + 6 * 100


@pytest.mark.parametrize(
    ("x", "w", "groups"), [((1, 4, 5, 5), (4, 1, 3, 3), 4), ((1, 513, 3, 3),) * 2 + (1,)]
)
def test_depthwise_and_deep_layers_are_float32(rng, x, w, groups):
    x, w = normal(rng, x, w)
    with jm.emulate("sm_90"):
        assert_same(jm.conv2d(x, w, groups=groups, **X3), jm.conv2d(x, w, groups=groups))


@pytest.mark.thorough
def test_gradients(rng):
    def gradients(function, dtype, **options):
        x, w = (torch.from_numpy(z).to(dtype).requires_grad_() for z in arrays)
        return torch.autograd.grad(function(x, w, padding=1, **options).square().sum(), (x, w))

    arrays = normal(rng, *LAYERS[0][:2])
    expected = gradients(torch.nn.functional.conv2d, torch.float64)
    for result, exact in zip(gradients(jm.conv2d, torch.float32, **X3), expected):
        assert_near(result.numpy(), exact.numpy())


@pytest.mark.gpu
@pytest.mark.parametrize(("x", "w", "options"), [*LAYERS, ((4, 64, 28, 28), (128, 64, 3, 3), {"padding": 1})])
def test_a_gpu_equals_its_emulation(convolve, target_of, rng, x, w, options):
    arrays = normal(rng, x, w)
    with jm.emulate(target_of("gpu")):
        expected = jm.conv2d(*arrays, **options, **X3)
    assert_same(convolve("gpu", *arrays, **options, **X3), expected)
