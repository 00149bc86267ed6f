"""Products with few rows or columns, or with a small result and a long K."""

import numpy as np
import pytest
from support import arranged, assert_margin_intact, assert_same, poisoned, whole_numbers

import jointmatrix as jm
from jointmatrix.ops.matmul.shapes import Shapes
from jointmatrix.ops.matmul.split import part_count


@pytest.mark.parametrize(("m", "n"), [(1, 200), (19, 136), (136, 3)])
def test_few_rows_or_columns_with_a_whole_tail(matmul, rng, m, n):
    a, w = whole_numbers(rng, (m, 520), np.float16), whole_numbers(rng, (n, 520), np.float16)
    bias = whole_numbers(rng, (n,), np.float16)
    result = matmul(a, w.T, bias, out_dtype=jm.float32, epilogue=lambda x, i, j: x + 3 * i - j)
    assert_same(result, a.astype(float) @ w.T + bias + 3 * np.arange(m)[:, None] - np.arange(n))


@pytest.mark.parametrize(("dtype", "k"), [(np.float16, 2816), (np.int8, 2304), (np.float64, 2304)])
def test_k_in_parts(matmul, rng, dtype, k):
    a, b = whole_numbers(rng, (2, 11, k), dtype, 2), whole_numbers(rng, (k, 13), dtype, 2)
    assert part_count(Shapes.of(a.shape, b.shape)) > 8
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
    ("m", "n", "k", "parts"),
    [
        (64, 64, 65536, 32),
        (256, 256, 32768, 8),
        (2, 320, 8256, 12),
        (64, 64, 65537, 1),
        (16, 4096, 4096, 1),
        (1, 1, 1024, 1),
    ],
)
def test_how_many_parts(m, n, k, parts):
    assert part_count(Shapes.of((m, k), (k, n))) == parts


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
@pytest.mark.parametrize(("m", "n"), [(1896, 2560), (1036, 2432), (1024, 3584), (1024, 2304), (8192, 768)])
def test_tiles_of_each_width(rng, dtype, m, n):
    a, w = whole_numbers(rng, (m, 336), dtype, 2), whole_numbers(rng, (n, 336), dtype, 2)
    for b in w.T, w.T.copy():
        result = jm.matmul(jm.to_device(a, "cuda"), jm.to_device(b, "cuda"))
        assert_same(jm.to_device(result, "cpu"), a.astype(np.float32) @ b.astype(np.float32))
