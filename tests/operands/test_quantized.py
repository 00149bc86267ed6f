"""`jm.Quantized` and `jm.quantize`."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same

import jointmatrix as jm

STEPS = {
    jm.int4: 7,
    jm.uint4: 15,
    jm.int8: 127,
    jm.uint8: 255,
    jm.float8_e4m3fn: 448,
    jm.float8_e5m2fnuz: 57344,
}


def spread(x, block, shape):
    """One value for each block, as one for each element."""
    rows, cols = (np.arange(size) // (side or size) for side, size in zip(block, shape))
    return np.asarray(x, np.float64)[rows[:, None], cols]


def by_block(function, w, block):
    starts = [np.arange(0, size, side or size) for side, size in zip(block, w.shape)]
    return function.reduceat(function.reduceat(w.astype(np.float64), starts[0], 0), starts[1], 1)


@pytest.mark.parametrize("dtype", STEPS, ids=str)
@pytest.mark.parametrize("block", [(1, 128), (None, None), (1, None), (4, 48), (32, 1)], ids=str)
@pytest.mark.thorough(but=r"\(1, 128\)-(u?int4|float8_e4)|-uint4")
def test_quantize_gives_the_nearest_step(backend, rng, dtype, block):
    w = (rng.standard_normal((37, 301)) * 10.0 ** rng.integers(-3, 3, (37, 1)) + 0.1).astype(np.float32)
    with backend.holding(w) as (placed,):
        q = jm.quantize(placed, dtype, block)
        restored, q = jm.to_device(q.dequantize(), "cpu"), jm.to_device(q, "cpu")
    low, high = np.minimum(by_block(np.minimum, w, block), 0), np.maximum(by_block(np.maximum, w, block), 0)
    assert (q.shape, q.block, q.zeros is None) == (w.shape, block, dtype.kind != "uint")
    assert_same(q.scales, (np.maximum(high, -low) if q.zeros is None else high - low) / STEPS[dtype])
    scales, data = spread(q.scales, block, w.shape), q.data.unpack() if dtype.bits == 4 else q.data
    zeros = 0 if q.zeros is None else spread(q.zeros, block, w.shape)
    assert_same(restored, (data.astype(np.float64) - zeros) * scales)
    if dtype.is_float:
        assert_same(data, (w / scales.astype(np.float32)).clip(-dtype.largest, dtype.largest))
    else:
        assert (abs(restored - w) <= 0.5001 * scales).all()


@pytest.mark.parametrize("source", [jm.float16, jm.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [jm.int4, jm.uint4], ids=str)
def test_4_bit_scales_keep_a_16_bit_type_and_clip_nothing(rng, source, dtype):
    w = (rng.standard_normal((40, 64)) * 2.0 ** np.arange(-26, 14)[:, None]).astype(source.numpy)
    q = jm.quantize(w, dtype, (1, 32))
    assert q.scales.dtype == w.dtype
    assert (abs(q.dequantize() - w.astype(np.float32)) <= 0.5001 * spread(q.scales, q.block, w.shape)).all()


@pytest.mark.parametrize("source", [jm.float16, jm.float32], ids=str)
def test_the_largest_values_stay_finite(source):
    w = np.array([[source.largest, -source.largest, 1]], source.numpy)
    np.testing.assert_allclose(jm.quantize(w, jm.int4).dequantize(source)[0, :2], w[0, :2], rtol=2e-3)


@pytest.mark.parametrize("dtype", [jm.uint4, jm.float8_e4m3fn], ids=str)
def test_a_block_of_zeros_stays_zeros(dtype):
    w = np.ones((2, 256), np.float32)
    w[1, :128] = 0
    q = jm.quantize(w, dtype)
    assert np.isfinite(q.scales).all()
    np.testing.assert_allclose(q.dequantize(), w, rtol=1e-6)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_an_empty_matrix(shape):
    assert jm.quantize(np.zeros(shape, np.float32), jm.uint4, (1, None)).dequantize().shape == shape


def test_a_sparse_matrix_stays_sparse(rng):
    w = jm.prune(rng.standard_normal((5, 70), np.float32))
    q = jm.quantize(jm.compress(w).T, jm.int8, (32, 1))
    assert isinstance(q.data, jm.Sparse)
    assert_same(q.dequantize().T, jm.quantize(w, jm.int8, (1, 32)).dequantize())


def test_tensors_give_tensors_and_the_arrays_are_live():
    q = jm.quantize(torch.arange(6.0).reshape(2, 3), jm.int8, (1, None))
    before = q.T.dequantize(torch.float64)
    q.scales.mul_(2)
    assert q.T.block == (None, 1) and q.T.shape == (3, 2)
    assert torch.equal(q.dequantize(torch.float64), 2 * before.T)


def sample():
    data = jm.pack(np.array([[0, 15, 3], [7, 8, 9]]), jm.uint4)
    return jm.Quantized(data, np.float16([[0.5, 2], [1, 4]]), np.uint8([[8, 1], [0, 10]]), (1, 2))


def test_pickles_and_copies():
    stored = pickle.loads((Path(__file__).parents[1] / "data" / "quantized_v1.pickle").read_bytes())
    for q in stored.T, pickle.loads(pickle.dumps(sample())), copy.deepcopy(sample()):
        assert q.block == (1, 2) and q.dequantize().tolist() == [[-4, 3.5, 4], [7, 8, -4]]
    with pytest.raises(ValueError, match="Quantized was pickled in format 2"):
        object.__new__(jm.Quantized).__setstate__(sample().__getstate__() | {"version": 2})


BYTES, ONES = np.zeros((4, 256), np.int8), np.ones((4, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jm.Quantized(BYTES, ONES.T),
            ValueError,
            r"\(4, 256\).*scales of shape \(4, 2\), not \(2, 4\)",
        ),
        (lambda: jm.Quantized(BYTES, ONES, ONES[0]), ValueError, r"zeros of shape \(4, 2\), not \(2,\)"),
        (lambda: jm.Quantized(BYTES, BYTES[:, :2]), TypeError, "scales must be floats, not int8"),
        (lambda: jm.Quantized(ONES, ONES), TypeError, "not float32"),
        (lambda: jm.Quantized(jm.pack(BYTES, jm.bit), ONES), TypeError, "not bit"),
        (lambda: jm.Quantized(BYTES[None], ONES), ValueError, "is a matrix"),
        (lambda: jm.Quantized(BYTES, ONES, block=128), TypeError, "two sides"),
        (lambda: jm.Quantized(BYTES, ONES, block=(1, -1)), ValueError, "positive"),
        (lambda: jm.Quantized(jm.compress(BYTES), ONES, ONES), ValueError, "no zeros"),
        (lambda: jm.Quantized(jm.compress(BYTES), ONES, block=(1, 130)), ValueError, "multiple of 16"),
        (lambda: jm.Quantized(BYTES, ONES).dequantize(jm.int8), TypeError, "gives floats"),
        (lambda: np.asarray(jm.Quantized(BYTES, ONES)), TypeError, "dequantize"),
        (lambda: jm.quantize(ONES, jm.float16), TypeError, "not float16"),
        (lambda: jm.quantize(BYTES, jm.int4), TypeError, "must hold floats"),
        (lambda: jm.quantize(ONES[0], jm.int4), ValueError, "must be a matrix"),
        (lambda: jm.quantize(np.float32([[1, 2], [np.nan, 3]]), jm.int4), ValueError, r"w\[1, 0\] is NaN"),
        (
            lambda: jm.quantize(np.float32([[1, -np.inf]]), jm.float8_e5m2),
            ValueError,
            r"w\[0, 1\] is NaN or inf",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [jm.uint4, jm.uint8], ids=str)
def test_the_largest_weights_stay_finite(dtype):
    w = np.float16([[65504, -65504, 1], [65504, -300, 1]])
    np.testing.assert_allclose(jm.quantize(w, dtype).dequantize(jm.float16).astype(float), w, atol=65504 / 7)
