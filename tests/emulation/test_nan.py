"""NVIDIA's float32 arithmetic has one NaN, whatever went in."""

import numpy as np
import pytest
import support

import jointmatrix as jm

SINGLE, HALF = 0x7FFFFFFF, 0x7FFF


@jm.kernel
def make_nans(x, half, singles, halves):
    for i in jm.parallel(x.shape[1]):
        p, q = x[0, i], x[1, i]
        results = [p + q, p - q, p * q, p / q, jm.fma(p, q, q), jm.sqrt(p), jm.rint(p), min(p, q), max(q, p)]
        for j, result in enumerate([*results, jm.convert(half[i], jm.float32)]):
            singles[j, i] = result
        halves[i] = p
    a, b = jm.load(x.T, (0, 0), (8, 8), use="a"), jm.load(x, (0, 0), (8, 8), use="b")
    jm.store(singles, (10, 0), jm.reduce(b, "sum", 0))
    jm.store(singles, (11, 0), jm.mad(a, b, jm.fill(0, (8, 8), jm.float32)))


@pytest.mark.parametrize("where", ["compiled", "checked", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_operation_gives_the_same_nan(where):
    x = np.ones((2, 4), np.float32)
    x.view(np.uint32)[0] = 0x7FC00000, 0xFFC12345, 0x7F800001, 0xFFFFFFFF
    half = np.array([0x7E00, 0xFE12, 0x7C01, 0xFFFF], np.uint16).view(np.float16)
    singles, halves = np.zeros((15, 4), np.float32), np.zeros(4, np.float16)
    if where == "gpu":
        support.BACKENDS["gpu"].run(make_nans, 1, x, half, singles, halves)
    else:
        with jm.emulate("sm_90", check=where == "checked"):
            make_nans[1](x, half, singles, halves)
    np.testing.assert_array_equal(singles.view(np.uint32), SINGLE)
    np.testing.assert_array_equal(halves.view(np.uint16), HALF)
