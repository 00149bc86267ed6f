"""`exp2`: NVIDIA's instruction bit for bit, and the polynomials that serve elsewhere."""

import math
from decimal import Decimal, localcontext
from pathlib import Path

import numpy as np
import pytest
from support import BACKENDS, assert_same, poisoned, random_bits

import jointmatrix as jm


@jm.kernel
def powers(x, out):
    for lane in jm.parallel(256):
        if lane < x.shape[1]:
            out[0, jm.group_id(0), lane] = math.exp2(x[jm.group_id(0), lane])
    for col in range(0, x.shape[1], 64):
        jm.store(out[1], (jm.group_id(0), col), jm.exp2(jm.load(x, (jm.group_id(0), col), (1, 64))))


def exp2(x, run=lambda kernel, grid, *args: kernel[grid](*args)):
    """Of scalars, which must agree with that of matrices."""
    rows = np.resize(x, (jm.cdiv(len(x), 256), 256))
    out = poisoned((2, *rows.shape), x.dtype)
    run(powers, len(rows), rows, out)
    assert_same(out[0], out[1], "matrices", (rows,))
    return out[0].ravel()[: len(x)]


def samples(rng, dtype, count):
    info = np.finfo(dtype)
    low, high = info.minexp, info.maxexp
    ranges = (-1.5, 1.5), (-25, 25), (low - 60, low + 2), (high - 2, high + 1)
    parts = [rng.uniform(*limits, count) for limits in ranges]
    x = np.concatenate([*parts, np.arange(low - 60, high + 2, 0.5)]).astype(dtype)
    x = np.concatenate([x, random_bits(rng, count, dtype)])
    return x[np.isfinite(x)]


@pytest.mark.parametrize("check", [False, True], ids=["emulator", "checker"])
def test_the_bits_of_an_h200(check):
    recording = np.load(Path(__file__).parent.parent / "data/h200_ex2.npz")
    with jm.emulate("sm_90", check=check):
        found = exp2(recording["x"].view(np.float32))
    np.testing.assert_array_equal(found.view(np.uint32), recording["y"])


@pytest.mark.gpu
def test_the_card_equals_its_emulation(rng):
    x = np.concatenate([samples(rng, np.float32, 200_000), random_bits(rng, 10_000, np.float32)])
    with jm.emulate("sm_90"):
        expected = exp2(x)
    np.testing.assert_array_equal(exp2(x, BACKENDS["gpu"].run).view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_float32_accuracy(rng, target):
    x = samples(rng, np.float32, 100_000)
    with jm.emulate(target):
        result = exp2(x)
    assert_same(result[x < -126], 0.0, "results that would be subnormal")
    assert_same(result[x >= 128], np.inf, "results that overflow")
    normal = (x >= -126) & (x < 128)
    true = np.exp2(x[normal].astype(np.float64))
    rounded = true.astype(np.float32)
    # NVIDIA's bound is on the distance from the rounded result.
    ulps = np.abs(result[normal] - (true if target == "cpu" else rounded)) / np.spacing(rounded)
    assert ulps.max() <= (1 if target == "cpu" else 2), f"at {x[normal][ulps.argmax()]!r}"


def test_float64_accuracy(rng):
    x = samples(rng, np.float64, 500)
    with localcontext(prec=45):
        for argument, result in zip(x.tolist(), exp2(x).tolist()):
            if argument >= 1024:
                assert result == math.inf, argument
            else:
                true = 2 ** Decimal(max(argument, -2000))
                assert abs(Decimal(result) - true) / Decimal(math.ulp(true)) <= 1.25, argument


@pytest.mark.thorough(but="cpu|float32")
@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16, jm.float32, jm.float64], ids=str)
def test_special_values_and_whole_numbers(backend, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 3, -14, 15, 2000, -2000], dtype.numpy)
    expected = [1, 1, np.inf, 0, np.nan, np.nan, 8, 2**-14, 2**15, np.inf, 0]
    assert_same(exp2(x, backend.run), np.array(expected, dtype.numpy), "exp2", (x,))
