"""`jm.matmul` with a sparse operand."""

import numpy as np
import pytest
from support import (
    BACKENDS,
    arranged,
    assert_same,
    narrow_values,
    packed,
    random_bits,
    random_pattern,
    whole_numbers,
)

import jointmatrix as jm

# On Hopper, all but the first are large enough for the main loop.
SMALL, LARGE, FEW = (19, 41, 35), (136, 272, 120), (520, 1040, 9)


def weights(rng, shape, dtype):
    draw = narrow_values if dtype.bits == 4 else whole_numbers
    return draw(rng, shape, dtype) * random_pattern(rng, shape, dtype)


def k_major(x):
    return arranged(x, "column-major")


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *((dtype, SMALL) for dtype in (jm.float16, jm.tf32, jm.float32, jm.int8, jm.int4)),
        *((dtype, LARGE) for dtype in (jm.bfloat16, jm.tf32, jm.uint8)),
        (jm.float16, FEW),
        (jm.float16, (3, 0, 5)),
    ],
)
def test_sparse_a_gives_the_dense_result(matmul, rng, dtype, size):
    m, k, n = size
    w, b = weights(rng, (m, k), dtype), whole_numbers(rng, (k, n), dtype)
    result = matmul(jm.compress(w, dtype), packed(b, dtype, 0) if dtype.bits == 4 else k_major(b))
    assert result.dtype == (np.int32 if dtype.is_integer else w.dtype)
    assert_same(result, w.astype(float) @ b.astype(float))


@pytest.mark.parametrize("size", [SMALL, LARGE, FEW])
def test_a_linear_layer_with_its_bias_and_an_epilogue(matmul, rng, size):
    n, k, m = size
    w, bias = weights(rng, (n, k), jm.float16), whole_numbers(rng, (n,), np.float16)
    x = whole_numbers(rng, (m, k), np.float16)
    result = matmul(x, jm.compress(w).T, bias, epilogue=lambda s, i, j: max(s, 0) if i > j else s)
    exact = x.astype(float) @ w.T + bias
    assert result.flags.c_contiguous
    assert_same(result, np.where(np.tri(m, n, -1), exact.clip(0), exact))


def test_b_along_n_and_unaligned_values(matmul, rng):
    for m, k, n in (264, 272, 64), (520, 2048, 5), (70, 301, 256):
        w, b = weights(rng, (m, k), jm.float16), whole_numbers(rng, (k, n), np.float16)
        assert_same(matmul(jm.compress(w), b), w.astype(float) @ b, str((m, k, n)))


@pytest.mark.parametrize(("m", "k", "n"), [(3, 1, 2), SMALL, (136, 269, 120)])
def test_a_nan_in_the_padding_has_no_effect(matmul, rng, m, k, n):
    w, b = weights(rng, (m, k), jm.float16), k_major(whole_numbers(rng, (k, n), np.float16))
    sparse, exact = jm.compress(w), w.astype(float) @ b
    sparse.values[:, -1] = np.nan
    assert_same(matmul(sparse, b), exact)
    assert_same(matmul(b.T, sparse.T), exact.T)


def test_batches_and_vectors(matmul, rng):
    w, x = weights(rng, (2, 9, 20), jm.float32), whole_numbers(rng, (3, 1, 5, 20), np.float32)
    b, c = x.swapaxes(2, 3), whole_numbers(rng, (5, 1), np.float32)
    assert_same(matmul(jm.compress(w), b), w @ b)
    assert_same(matmul(jm.compress(w), x[0, 0, 0]), w @ x[0, 0, 0])
    assert_same(matmul(x, jm.compress(w[0]).T, c), x @ w[0].T + c)
    assert_same(matmul(x[0, 0], jm.compress(w[0, 0])), x[0, 0] @ w[0, 0])


def test_a_packed_result(matmul, rng):
    w, x = weights(rng, (21, 40), jm.int8), whole_numbers(rng, (11, 40), np.int8)
    result = matmul(x, jm.compress(w).T, epilogue=lambda s: s > 0, out_dtype=jm.bit)
    assert_same(result.data, np.packbits(x.astype(int) @ w.T > 0, -1, "little"))


@pytest.mark.parametrize("dtype", [jm.tf32, jm.int4])
def test_a_hook_sees_the_stored_values(matmul, rng, dtype):
    stored = random_pattern(rng, (9, 24), dtype)
    w, b = stored.astype(dtype.numpy), whole_numbers(rng, (24, 5), dtype)
    sparse, y = jm.compress(w, dtype), packed(b, dtype, 0) if dtype.bits == 4 else b
    i, k = np.indices(w.shape)
    assert_same(matmul(sparse, y, on_a=lambda x, i, k: (i + k) % 5), stored * ((i + k) % 5) @ b)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_nan_at_a_skipped_place_has_no_effect(matmul, rng, size):
    m, k, n = size
    keep = np.broadcast_to(random_pattern(rng, (1, k - k % 4), jm.float16), (m, k - k % 4))
    w, b = whole_numbers(rng, keep.shape, np.float16) * keep, whole_numbers(rng, (k - k % 4, n), np.float16)
    expected = w.astype(float) @ b
    b[~keep[0]] = np.nan
    assert_same(matmul(jm.compress(w, keep=keep), k_major(b)), expected)


def test_a_repeated_call_sees_new_values_and_other_metadata(rng):
    b = whole_numbers(rng, (16, 8), np.float32)
    for _ in range(3):
        sparse = jm.compress(weights(rng, (8, 16), jm.float32))
        for _ in range(2):
            sparse.values[:] += 1
            assert_same(jm.matmul(sparse, b), sparse.to_dense() @ b)
            assert_same(jm.matmul(b.T, sparse.T), b.T @ sparse.to_dense().T)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16, jm.tf32])
@pytest.mark.parametrize("size", [SMALL, FEW, (1100, 2064, 2100), (4200, 304, 1030)])
@pytest.mark.parametrize("kind", ["normal", "wide", "any bits"])
def test_the_card_gives_the_emulated_bits(rng, dtype, size, kind):
    def draw(*shape):
        if kind == "any bits":
            return np.where(rng.random(shape) < 0.01, random_bits(rng, shape, dtype), dtype.numpy.type(1))
        return (rng.normal(size=shape) * 2.0 ** rng.integers(-14, 7, shape) ** (kind == "wide")).astype(
            dtype.numpy
        )

    m, k, n = size
    sparse, b = jm.compress(jm.prune(draw(m, k), dtype), dtype), draw(n, k).T
    with BACKENDS["gpu"].holding(sparse, b) as operands:
        result = jm.to_device(jm.matmul(*operands, out_dtype=jm.float32), "cpu")
    with jm.emulate("sm_90"):
        assert_same(result, jm.matmul(sparse, b, out_dtype=jm.float32))


X = np.zeros((8, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: jm.matmul(w, w.T), TypeError, "both a and b are"),
        (lambda w: jm.matmul(X, w), ValueError, r"along K, .* pass jm.compress\(b.T\).T"),
        (lambda w: jm.matmul(w.T, X), ValueError, "a sparse a must have its groups along K"),
        (lambda w: jm.matmul(w, X[:7]), ValueError, "8 columns, but b has 7 rows"),
        (lambda w: jm.matmul(w, X, precision="tf32"), ValueError, "1:2 pattern"),
        (lambda w: jm.matmul(X, X, out=w), TypeError, "out must be a plain array"),
        (lambda w: jm.matmul(jm.compress(X, jm.tf32), X.astype(np.float16)), TypeError, "only float32"),
        (lambda w: jm.matmul(jm.compress(X, jm.int4), X.astype(np.int8)), TypeError, "a Packed of int4"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(jm.compress(X))
