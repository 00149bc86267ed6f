"""Products with few rows or columns, or with a small result and a long K."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import (
    BACKENDS,
    arranged,
    assert_margin_intact,
    assert_same,
    card_target,
    poisoned,
    whole_numbers,
)

import jointmatrix as jm
from jointmatrix.dtypes import as_dtype
from jointmatrix.isa.targets import TARGETS
from jointmatrix.ops.common.problem import PLAIN, Problem, ProductKind
from jointmatrix.ops.matmul.split import choose_split


@pytest.mark.parametrize(("m", "n"), [(1, 200), (19, 136), (136, 3)])
def test_few_rows_or_columns_with_a_whole_tail(matmul, rng, m, n):
    a, w = whole_numbers(rng, (m, 520), np.float16), whole_numbers(rng, (n, 520), np.float16)
    bias = whole_numbers(rng, (n,), np.float16)
    result = matmul(a, w.T, bias, out_dtype=jm.float32, epilogue=lambda x, i, j: x + 3 * i - j)
    assert_same(result, a.astype(float) @ w.T + bias + 3 * np.arange(m)[:, None] - np.arange(n))


@pytest.mark.parametrize(("dtype", "k"), [(np.float16, 2816), (np.int8, 2304), (np.float64, 2304)])
def test_k_in_parts(matmul, rng, dtype, k):
    a, b = whole_numbers(rng, (2, 11, k), dtype, 2), whole_numbers(rng, (k, 13), dtype, 2)
    kind = as_dtype(dtype)
    assert choose_split(Problem(1, 22, 13, k, kind, kind, jm.float32), PLAIN, TARGETS["gfx942"]).parts > 8
    c, out = whole_numbers(rng, (11, 1), dtype), poisoned((2, 11, 13), np.float32)
    matmul(a, arranged(b, "column-major"), c, alpha=2, out=out, epilogue=lambda x, t, i, j: x + t * j)
    assert_same(out, 2 * (a.astype(float) @ b) + c + np.arange(2)[:, None, None] * np.arange(13))
    assert_margin_intact(out)


def test_k_in_parts_when_both_operands_repeat(rng):
    a, b = whole_numbers(rng, (3, 2304), np.float16), whole_numbers(rng, (2304, 5), np.float16)
    with jm.emulate("sm_90"):
        result = jm.matmul(*(np.broadcast_to(x, (2, *x.shape)) for x in (a, b)))
    assert_same(result, [a.astype(float) @ b] * 2)


def test_the_parts_do_not_depend_on_strides(matmul, rng):
    a, b = rng.normal(size=(3, 2, 2304)).astype(np.float16), rng.normal(size=(2304, 5)).astype(np.float16)
    expected = matmul(a, b, out_dtype=jm.float32)
    assert_same(matmul(arranged(a, "strided"), arranged(b, "column-major"), out_dtype=jm.float32), expected)
    if matmul.name in ("checker", "gpu"):
        with jm.emulate("sm_90"):
            assert_same(jm.matmul(a, b, out_dtype=jm.float32), expected)


@pytest.mark.parametrize(
    ("target", "size", "parts"),
    [
        ("sm_80", (64, 64, 65536), (32, 2048, False)),
        ("sm_80", (2, 320, 8256), (12, 688, False)),
        ("sm_80", (64, 64, 65537), (1, 65537, False)),
        ("sm_80", (1, 1, 1024), (1, 1024, False)),
        ("sm_90", (64, 64, 65536), (32, 2048, False)),
        ("sm_90", (2, 320, 8256), (8, 1088, True)),
        ("sm_90", (64, 64, 65537), (8, 8256, True)),
        ("sm_90", (73, 320, 5568), (8, 704, True)),
        ("sm_90", (640, 760, 10176), (4, 2560, True)),
        ("sm_90", (672, 576, 10176), (2, 5120, True)),
        ("sm_90", (173, 320, 15040), (5, 3008, True)),
        ("sm_90", (150, 1088, 9728), (3, 3264, True)),
        ("sm_90", (714, 1152, 6144), (2, 3072, True)),
        ("sm_90", (714, 1152, 6080), (1, 6080, False)),
        ("sm_90", (8, 10, 784), (1, 784, False)),
        ("sm_90", (100, 100, 1001), (1, 1001, False)),
        ("sm_90", (4096, 4096, 4096), (1, 4096, False)),
        ("cpu", (64, 64, 65536), (1, 65536, False)),
    ],
)
def test_how_k_is_cut(target, size, parts):
    assert (
        choose_split(Problem(1, *size, jm.float16, jm.float16, jm.float32), PLAIN, TARGETS[target]) == parts
    )


@pytest.mark.parametrize("backend", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("size", "dtype"),
    [((3, 136, 2056), np.float16), ((72, 40, 1096), bfloat16), ((40, 24, 1100), np.float32)],
)
def test_parts_in_a_cluster_give_the_bits_of_two_kernels(rng, backend, size, dtype):
    assert_parts_agree(rng, backend, size, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        ((73, 320, 5576), np.float16),
        ((66, 2496, 2056), np.float16),
        ((640, 760, 9224), bfloat16),
        ((173, 320, 8200), np.float16),
        ((150, 1088, 3076), np.float32),
        ((714, 1152, 3076), np.float32),
        ((76, 4800, 6152), np.float16),
    ],
)
def test_larger_tiles_in_a_cluster_give_those_bits_too(rng, size, dtype):
    assert_parts_agree(rng, "gpu", size, dtype)


def assert_parts_agree(rng, backend, size, dtype):
    (m, n, k), kind = size, jm.tf32 if dtype is np.float32 else as_dtype(dtype)
    split_k = choose_split(Problem(1, m, n, k, kind, kind, jm.float32), PLAIN, TARGETS["sm_90"])
    assert split_k.fits_cluster and k % split_k.length
    a, w, c = (rng.normal(size=shape).astype(dtype) for shape in ((m, k), (n, k), (m, n)))
    options = {"precision": "tf32", "out_dtype": jm.float32}
    with jm.emulate(card_target() if backend == "gpu" else "sm_90"):
        expected = jm.matmul(a, w.T, c, **options)
    for b in w.T, w.T.copy(), arranged(w.T, "misaligned"):
        with BACKENDS[backend].holding(a, b, c) as arrays:
            assert_same(jm.to_device(jm.matmul(*arrays, **options), "cpu"), expected)


@pytest.mark.thorough(but="checker-float16")
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        pytest.param((3, 136, 2104), jm.float16, id="float16"),
        pytest.param((40, 72, 1608), jm.bfloat16, id="bfloat16"),
        pytest.param((19, 64, 2100), jm.tf32, id="tf32"),
        pytest.param((8, 200, 2320), jm.int8, id="int8"),
    ],
)
@pytest.mark.parametrize("backend", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_sparse_weights_parts_give_the_same_bits_on_every_path(rng, backend, size, dtype):
    (m, n, k), stored = size, np.float32 if dtype is jm.tf32 else dtype.numpy
    total = jm.float32 if dtype.is_float else jm.int32
    split_k = choose_split(
        Problem(1, n, m, k, dtype, dtype, total), ProductKind(sparse=True), TARGETS["sm_90"]
    )
    assert split_k.parts > 1 and k % split_k.length
    x, w, c = ((8 * rng.normal(size=shape)).astype(stored) for shape in ((m, k), (n, k), (m, n)))
    w, options = jm.compress(jm.prune(w, dtype), dtype), {"precision": "tf32", "out_dtype": total}
    with jm.emulate(card_target() if backend == "gpu" else "sm_90"):
        expected = jm.matmul(x, w.T, c, **options)
        assert_same(jm.matmul(x, w.T, c, on_accumulator=lambda v: v, **options), expected)
    exact = x.astype(float) @ w.to_dense().T.astype(float) + c.astype(float)
    assert abs(expected - exact).max() < 3e-3 * abs(exact).max()
    for a in x, x.T.copy().T, arranged(x, "misaligned"):
        with BACKENDS[backend].holding(a, w, c) as (a, b, bias):
            assert_same(jm.to_device(jm.matmul(a, b.T, bias, **options), "cpu"), expected)
            assert_same(jm.to_device(jm.matmul(b, a.T, bias.T, **options), "cpu"), expected.T)


def test_a_last_tile_that_moves_back_adds_c_once(matmul, rng):
    a, w = whole_numbers(rng, (152, 200), np.float16, 2), whole_numbers(rng, (168, 200), np.float16, 2)
    c = arranged(whole_numbers(rng, (152, 168), np.float32), "row-major")
    expected = a.astype(float) @ w.T + c + np.arange(152)[:, None] * np.arange(168)
    assert_same(matmul(a, w.T, c, out=c, epilogue=lambda x, i, j: x + i * j), expected)
    assert_margin_intact(c)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
@pytest.mark.parametrize(("m", "n"), [(1896, 2560), (1036, 2432), (1024, 3584), (1024, 2304), (8192, 768)])
def test_tiles_of_each_width(rng, dtype, m, n):
    a, w = whole_numbers(rng, (m, 336), dtype, 2), whole_numbers(rng, (n, 336), dtype, 2)
    for b in w.T, w.T.copy():
        result = jm.matmul(jm.to_device(a, "cuda"), jm.to_device(b, "cuda"))
        assert_same(jm.to_device(result, "cpu"), a.astype(np.float32) @ b.astype(np.float32))
