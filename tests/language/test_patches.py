"""`jm.Patches`, against a matrix of patches that NumPy builds."""

import re

import numpy as np
import pytest
from support import BACKENDS, arranged, assert_same, poisoned, ptxas, whole_numbers

import jointmatrix as jm

WHERE = pytest.mark.parametrize("where", ["cpu", "checker", pytest.param("gpu", marks=pytest.mark.gpu)])


def im2col(x, window, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    (top, bottom), (left, right) = padding
    wide = np.pad(x, [(0, 0), (9, 9), (9, 9), (0, 0)])
    padded = wide[:, 9 - top : x.shape[1] + 9 + bottom, 9 - left : x.shape[2] + 9 + right]
    span = [(count - 1) * gap + 1 for count, gap in zip(window, dilation)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, axis=(1, 2))
    taps = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    return taps.transpose(0, 1, 2, 4, 5, 3).reshape(np.prod(taps.shape[:3]), -1)


@jm.kernel(scope="work_group")
def forward(patches, w, out, depth: jm.Const):
    for group, row, col in jm.tiles(out.shape, (64, 32)):
        acc = jm.fill(0, (64, 32), jm.float32)
        for k in range(0, patches.shape[2], depth):
            a = jm.load(patches[group], (row, k), (64, depth), use="a")
            acc = jm.mad(a, jm.load(w.T, (k, col), (depth, 32), use="b"), acc)
        jm.store(out[group], (row, col), acc)


@jm.kernel(scope="work_group")
def weight_gradient(patches, grad, out, transposed: jm.Const):
    for row, col in jm.tiles(out.shape, (64, 96)):
        acc = jm.fill(0, (96, 64) if transposed else (64, 96), jm.float32)
        for k in range(0, patches.shape[0], 64):
            if transposed:
                a = jm.load(patches.T, (col, k), (96, 64), use="a")
                acc = jm.mad(a, jm.load(grad, (k, row), (64, 64), use="b"), acc)
            else:
                a = jm.load(grad.T, (row, k), (64, 64), use="a")
                acc = jm.mad(a, jm.load(patches, (k, col), (64, 96), use="b"), acc)
        jm.store(out, (row, col), acc.T if transposed else acc)


@jm.kernel
def one_tile(patches, out, group, row, col):
    jm.store(out, (0, 0), jm.load(patches[group], (row, col), (16, 24)))


SAME = {"window": (3, 3), "padding": ((1, 1), (1, 1))}
UNEVEN = {"window": (2, 3), "stride": (2, 1), "padding": ((2, -1), (0, 3)), "dilation": (3, 2)}
WIDE = {"window": (2, 2), "padding": ((4, 4), (4, 4)), "dilation": (1, 15)}
# The channels in a group, the groups, the tile's K, the window, and why Hopper does without TMA.
LAYERS = {
    "one panel": (64, 2, 64, UNEVEN, None),
    "three panels": (32, 1, 96, {"window": (2, 2)}, None),
    "chunks": (24, 2, 64, SAME, "runs of 128 bytes"),
    "words": (6, 1, 32, WIDE, "runs of 64 bytes"),
    "elements": (3, 1, 32, UNEVEN, "runs of 64 bytes"),
    "wider pixels": (8, 1, 16, {"window": (2, 2), "stride": (2, 2)}, None),
    "long strides": (16, 1, 16, {"window": (1, 2), "stride": (9, 1)}, "cannot hold its window"),
}


def layer(rng, name):
    channels, groups, depth, sliding, _ = LAYERS[name]
    x = whole_numbers(rng, (2, 10, 9, groups * channels), np.float16)
    matrices = np.stack([im2col(part, **sliding) for part in np.split(x, groups, axis=3)])
    w = arranged(whole_numbers(rng, (24, matrices.shape[2]), np.float16), "row-major")
    expected = matrices.astype(np.float32) @ w.astype(np.float32).T
    return (jm.Patches(x, **sliding, groups=groups), w, poisoned(expected.shape, np.float32), depth), expected


@pytest.mark.thorough(but="checker-(one panel|chunks|elements)|cpu-(three panels|elements)")
@pytest.mark.parametrize("name", LAYERS)
@WHERE
def test_a_product_of_patches(name, where, rng):
    args, expected = layer(rng, name)
    BACKENDS[where].run(forward, jm.persistent, *args)
    assert_same(args[2], expected + 0.0)


@pytest.mark.thorough(but="words")
@pytest.mark.parametrize("name", LAYERS)
def test_the_copies_of_other_chips(name, rng):
    args, expected = layer(rng, name)
    with jm.emulate("sm_80", check=True):
        forward[jm.persistent](*args)
    assert_same(args[2], expected + 0.0)


@pytest.mark.thorough
@pytest.mark.parametrize("name", LAYERS)
def test_the_copies_of_an_amd_chip(name, rng):
    args, expected = layer(rng, name)
    BACKENDS["gfx942"].run(forward, jm.persistent, *args)
    assert_same(args[2], expected + 0.0)


@pytest.mark.thorough(but="three panels|chunks")
@pytest.mark.parametrize("name", LAYERS)
def test_the_path_on_hopper(name, rng):
    compiled, reason = forward.compile(*layer(rng, name)[0], target="sm_90"), LAYERS[name][-1]
    load, _ = compiled.report.loads
    assert (load.path, reason or load.reason) == ("copied ahead" if reason else "TMA", reason)
    assert (reason or "") in (load.reason or "") and "wgmma" in compiled.asm
    report = ptxas(compiled.asm)
    assert "C75" not in report and re.search(r"\b0 bytes spill stores", report), report


@pytest.mark.thorough(but="checker-False-32|cpu-True-32")
@pytest.mark.parametrize("channels", [32, 64, 3])
@pytest.mark.parametrize("transposed", [False, True])
@WHERE
def test_pixels_along_k(transposed, channels, where, rng):
    x = whole_numbers(rng, (2, 7, 6, channels), np.float16)
    matrix, grad = im2col(x, **SAME), whole_numbers(rng, (84, 40), np.float16)
    out = poisoned((40, matrix.shape[1]), np.float32)
    BACKENDS[where].run(weight_gradient, jm.persistent, jm.Patches(x, **SAME), grad, out, transposed)
    assert_same(out, grad.T.astype(np.float32) @ matrix.astype(np.float32) + 0.0)


@WHERE
def test_all_outside_is_zero(where, rng):
    x = rng.integers(1, 99, (2, 10, 9, 12), np.int32)[:, ::-1, :, ::2]
    margin = [(1, 1), (20, 20), (30, 30)]
    whole = np.pad(np.stack([im2col(part, **UNEVEN) for part in np.split(x, 2, axis=3)]), margin)
    patches, out = jm.Patches(x, **UNEVEN, groups=2), np.empty((16, 24), np.int32)
    assert (patches.shape, patches.out) == ((2, 64, 18), (4, 8))
    for group, row, col in (0, 0, 0), (1, -5, -7), (1, 55, 3), (2, 0, 0), (-1, 0, 0):
        BACKENDS[where].run(one_tile, 1, patches, out, group, row, col)
        assert_same(out, whole[group + 1, row + 20 : row + 36, col + 30 : col + 54])
    for place in (2**32, 0, 0), (0, 2**32, 0), (0, 0, -(2**32)):
        BACKENDS[where].run(one_tile, 1, patches, out, *place)
        assert not out.any()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4, 2), {}, "must have shape"),
        ((1, 2, 4, 2), {}, "does not fit"),
        ((1, 4, 4, 2), {"groups": 3}, "must divide"),
        ((1, 4, 4, 2), {"stride": 0}, "at least 1"),
        ((1, 4, 4, 2), {"padding": 2**20}, "at most"),
    ],
)
def test_bad_windows(shape, options, message):
    with pytest.raises(ValueError, match=message):
        jm.Patches(np.zeros(shape), 3, **options)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda p: jm.load(p, (0, 0), (8, 8)), "pick a group"),
        (lambda p: jm.load(p[0], (0, 0), (8, 8), other=1), "only zeros"),
        (lambda p: jm.store(p[0], (0, 0), jm.fill(0, (8, 8), jm.float64)), "store cannot take"),
        (lambda p: p[0, 1, 2], "only index"),
    ],
)
def test_what_a_kernel_cannot_do(use, message):
    @jm.kernel
    def kernel(patches):
        use(patches)

    with pytest.raises(jm.CompileError, match=message):
        kernel[1](jm.Patches(np.zeros((1, 4, 4, 2)), 3, groups=2))
