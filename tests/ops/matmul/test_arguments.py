"""Types, scaling, saturation and hooks."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_same, random_bits, whole_numbers

import jointmatrix as jm
from jointmatrix.frontend import entry

SIZES = [(24, 40, 56), (136, 264, 128)]  # on sm_90, one for each kernel


def operands(rng, size, dtype, other=None):
    m, n, k = size
    a, b = whole_numbers(rng, (m, k), dtype), whole_numbers(rng, (n, k), other or dtype).T
    return a, b, a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_random_floats_are_summed_in_a_wide_type(matmul, rng, size, dtype):
    m, n, k = size
    a, b = rng.standard_normal((m, k)).astype(dtype), rng.standard_normal((k, n)).astype(dtype)
    wide = np.float64 if dtype is np.float64 else np.float32
    x, y = a.astype(np.float64), b.astype(np.float64)
    error = np.abs(matmul(a, b, out_dtype=wide) - x @ y) / (np.abs(x) @ np.abs(y))
    assert error.max() < 8 * np.finfo(wide).eps


@pytest.mark.parametrize("side", [16, 168])
def test_float32_is_tf32_only_when_asked(matmul, side):
    identity, b = np.eye(side, dtype=np.float32), np.full((side, side), 2051, np.float32).T
    assert_same(matmul(identity, b), 2051)
    assert_same(matmul(identity, b, precision="tf32"), 2050)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(
    ("a_type", "b_type", "result_type"),
    [
        (np.int8, np.int8, np.int32),
        (np.int8, np.uint8, np.int32),
        (np.uint8, np.int8, np.int32),
        (np.int16, np.uint8, np.int32),
        (np.int32, np.int32, np.int32),
        (np.int64, np.int8, np.int64),
    ],
)
def test_integers_of_the_whole_range_wrap(matmul, rng, size, a_type, b_type, result_type):
    m, n, k = size
    a, b = random_bits(rng, (m, k), a_type), random_bits(rng, (n, k), b_type).T
    result = matmul(a, b)
    assert result.dtype == result_type
    assert_same(result, a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize(
    ("a_type", "b_type", "result_type"),
    [
        (np.float16, bfloat16, np.float32),
        (np.float16, np.float32, np.float32),
        (np.float64, bfloat16, np.float64),
    ],
)
def test_mixed_floats_promote(matmul, rng, a_type, b_type, result_type):
    a, b, product = operands(rng, SIZES[0], a_type, b_type)
    result = matmul(a, b)
    assert result.dtype == result_type
    assert_same(result, product)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_alpha_beta_and_out_dtype(matmul, rng, size):
    a, b, product = operands(rng, size, np.float16)
    c = whole_numbers(rng, product.shape, np.float32)
    for alpha, beta in (0.5, -2.0), (0.25, 0.0):
        assert_same(matmul(a, b, c, alpha=alpha, beta=beta) + 0, alpha * product + beta * c + 0)
    for out_dtype in np.float32, np.float64, np.int8:
        result = matmul(a, b, out_dtype=out_dtype)
        assert result.dtype == out_dtype
        assert_same(result, np.clip(product, -128, 127) if out_dtype is np.int8 else product)


def test_a_float_makes_an_integer_product_float32(matmul, rng):
    a, b, product = operands(rng, SIZES[0], np.int8)
    c = whole_numbers(rng, product.shape[1], np.int32)
    cases = [
        (matmul(a, b, c, alpha=3, beta=-2), np.int32, 3 * product - 2 * c),
        (matmul(a, b, epilogue=lambda x: x >> 1), np.int32, product // 2),
        (matmul(a, b, alpha=1.0), np.float32, product),
        (matmul(a, b, c.astype(np.float16)), np.float32, product + c),
        (matmul(a, b, epilogue=lambda x: x / 4), np.float32, product / 4),
    ]
    for result, dtype, expected in cases:
        assert result.dtype == dtype
        assert_same(result, expected)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_saturate_clamps_the_total(matmul, rng, size):
    m, n, k = size
    a, b = random_bits(rng, (m, k), np.int8), random_bits(rng, (n, k), np.uint8).T
    c = rng.choice([2**31 - 1000, 1000 - 2**31, 5], (m, n)).astype(np.int32)
    total = 3 * (a.astype(np.int64) @ b.astype(np.int64)) + c
    assert_same(matmul(a, b, c, alpha=3, saturate=True), np.clip(total, -(2**31), 2**31 - 1))


def test_saturate_ignores_partial_sums_that_overflow(matmul):
    if matmul.name == "checker":
        pytest.skip("too long a sum for the checker")
    half = 70_000
    a = np.array([[127] * half + [-127] * half, [127] * 2 * half, [-128] * 2 * half], np.int8)
    assert_same(
        matmul(a, np.full((2 * half, 2), 255, np.uint8), saturate=True), [[0], [2**31 - 1], [-(2**31)]]
    )


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_bias_and_gelu(matmul, rng, size):
    a, b, product = operands(rng, size, np.float16)
    bias = rng.standard_normal(size[1]).astype(np.float16)
    result = matmul(a, b, bias, alpha=1 / 32, epilogue=lambda x: x / 2 * (1 + jm.erf(x / math.sqrt(2))))
    x = product / 32 + bias
    np.testing.assert_allclose(result, x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("size", [(21, 35, 13), (131, 133, 136)], ids=str)
def test_hooks_get_their_tensors_coordinates_and_no_padding(matmul, rng, size):
    """The checker reports an index out of range, so the captured arrays prove that no padding is passed."""
    m, n, k = size
    shapes = (2, m, k), (k, n), (2, m, k), (k, n), (2, m, n)
    a, b, a_more, b_more, more = (whole_numbers(rng, shape, np.float16, reach=2) for shape in shapes)
    before = a.copy(), b.copy()
    with matmul.holding(a, b, a_more, b_more, more) as (x, y, p, q, r):
        result = jm.matmul(
            x,
            y,
            on_a=lambda v, batch, row, k: v + p[batch, row, k],
            on_b=lambda v, k, col: v - q[k, col],
            epilogue=lambda v, batch, row, col: v * r[batch, row, col] + batch,
            out_dtype=jm.float32,
        )
        result = jm.to_device(result, "cpu")
    product = (a + a_more).astype(np.float64) @ (b - b_more).astype(np.float64)
    assert_same(result, product * more + np.arange(2)[:, None, None])
    assert_same(a, before[0])
    assert_same(b, before[1])


def test_hooks_of_vectors(matmul, rng):
    a, b, product = operands(rng, (1, 20, 12), np.float32)
    k, n = np.arange(12), np.arange(20)
    assert_same(matmul(a[0], b, on_a=lambda x, k: x + k, epilogue=lambda x, col: x + col), (a[0] + k) @ b + n)
    assert_same(
        matmul(b.T, a[0], on_b=lambda x, k: x + k, epilogue=lambda x, row: x + row), (a[0] + k) @ b + n
    )
    assert_same(matmul(a[0], b, epilogue=abs), np.abs(product[0]))


def test_a_hook_flips_bits(matmul):
    one = np.ones((1, 1), np.int8)
    assert matmul(one, one, on_b=lambda x: x ^ 0x80).item() == -127
    one = np.ones((1, 1), np.float16)
    flip = lambda x: jm.bitcast(jm.bitcast(x, jm.uint16) ^ 1 << 14, jm.float16)  # noqa: E731
    assert matmul(one, one, on_a=flip).item() == np.inf


def test_a_sweep_of_captured_numbers_compiles_once(matmul, rng, monkeypatch):
    a, b, product = operands(rng, SIZES[0], np.float32)
    for turn, shift in enumerate([1.5, -4.0, 7.25]):
        result = matmul(a, b, alpha=turn + 2, on_a=lambda x: x * shift, epilogue=lambda x: x + shift)
        assert_same(result, (turn + 2) * shift * product + shift)
        monkeypatch.setattr(entry, "build", None)


def test_the_bits_do_not_depend_on_strides(matmul, rng):
    a, b = (rng.standard_normal((168, 168)).astype(np.float16) for _ in range(2))
    thinned = np.repeat(a, 2, axis=1)[:, ::2]
    assert_same(
        matmul(thinned, b, out_dtype=jm.float32), matmul(a, np.asfortranarray(b), out_dtype=jm.float32)
    )
