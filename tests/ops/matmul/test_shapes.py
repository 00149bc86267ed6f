"""Sizes, strides and batches. Whole numbers make every order of summation exact."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import LAYOUTS, arranged, assert_margin_intact, assert_same, poisoned, whole_numbers

import jointmatrix as jm

TYPES = [np.float16, bfloat16, np.float32, np.float64, np.int8, np.uint8]


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def result_type(dtype):
    return np.int32 if np.dtype(dtype).kind in "iu" else dtype


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [(1, 1, 1), (8, 64, 64), (67, 45, 133), (130, 264, 136)], ids=str)
def test_ragged_sizes(matmul, rng, dtype, size):
    m, n, k = size
    a, b = whole_numbers(rng, (m, k), dtype), whole_numbers(rng, (k, n), dtype)
    result = matmul(a, b)
    assert result.dtype == result_type(dtype)
    assert_same(result, exact(a, b))


@pytest.mark.thorough(but="cpu|37|float16|[23]-.*int8")
@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.float64])
@pytest.mark.parametrize("size", [(37, 50, 70), (260, 264, 72)], ids=str)
@pytest.mark.parametrize("turn", range(4))
def test_layouts(matmul, rng, dtype, size, turn):
    m, n, k = size
    a, b, c = (
        arranged(whole_numbers(rng, shape, dtype), LAYOUTS[index % 4])
        for shape, index in (((m, k), turn), ((k, n), turn + turn // 2), ((m, n), turn + 2))
    )
    out = poisoned((m, n), result_type(dtype), LAYOUTS[-turn])
    assert_same(matmul(a, b, c, out=out), exact(a, b) + c)
    assert_margin_intact(out)


@pytest.mark.thorough(but="cpu|bfloat16|uint8.*column-major-row|tf32-column-major-row")
@pytest.mark.parametrize("a_layout", LAYOUTS[:2])
@pytest.mark.parametrize("b_layout", LAYOUTS[:2])
@pytest.mark.parametrize("dtype", [bfloat16, np.uint8, jm.tf32], ids=str)
def test_each_transposition_of_aligned_operands(matmul, rng, a_layout, b_layout, dtype):
    for m, n, k in (40, 56, 72), (257, 272, 77):
        a = arranged(whole_numbers(rng, (m, k), dtype), a_layout)
        b = arranged(whole_numbers(rng, (k, n), dtype), b_layout)
        assert_same(matmul(a, b, precision="tf32"), exact(a, b))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((0, 5), (5, 7)),
        ((3, 0), (0, 7)),
        ((3, 5), (5, 0)),
        ((0, 3, 5), (5, 7)),
        ((0,), (0,)),
        ((40,), (40,)),
        ((40,), (40, 24)),
        ((24, 40), (40,)),
        ((40,), (3, 40, 24)),
        ((3, 24, 40), (40,)),
        ((3, 24, 40), (3, 40, 16)),
        ((3, 1, 40), (40, 16)),
        ((3, 1, 40), (3, 40, 16)),
        ((24, 40), (3, 40, 16)),
        ((2, 3, 24, 40), (40, 16)),
        ((2, 1, 24, 40), (3, 40, 16)),
        ((2, 1, 2, 1, 9, 8), (2, 1, 2, 8, 7)),
        ((2, 1, 72, 128), (3, 128, 80)),
    ],
    ids=str,
)
def test_batches_vectors_and_empty_operands(matmul, rng, a_shape, b_shape):
    a, b = whole_numbers(rng, a_shape, np.float16), whole_numbers(rng, b_shape, np.float16)
    expected, result = exact(a, b), matmul(a, b)
    assert result.shape == expected.shape
    assert_same(result, expected)


@pytest.mark.parametrize("c_shape", [(), (16,), (24, 1), (3, 1, 16), (2, 1, 24, 16), (2, 3, 24, 16)], ids=str)
def test_c_broadcasts(matmul, rng, c_shape):
    a, b, c = (whole_numbers(rng, shape, np.float32) for shape in ((2, 3, 24, 8), (8, 16), c_shape))
    assert_same(matmul(a, b, np.asarray(c)), exact(a, b) + c)


def test_c_follows_a_vectors_result(matmul, rng):
    a, b, c = (whole_numbers(rng, shape, np.float32) for shape in ((3, 24, 8), (8,), (24,)))
    assert_same(matmul(a, b, c), exact(a, b) + c)


def test_an_empty_sum_still_adds_c(matmul, rng):
    c = whole_numbers(rng, (5, 7), np.float32)
    assert_same(matmul(np.zeros((5, 0), np.float32), np.zeros((0, 7), np.float32), c, beta=2), 2 * c)


@pytest.mark.parametrize("side", [24, 264])
def test_repeated_and_reversed_views(matmul, rng, side):
    row, b = whole_numbers(rng, (72,), np.float16), whole_numbers(rng, (72, side), np.float16)
    a, b = np.broadcast_to(row, (2, side, 72)), b[::-1, ::-1]
    assert_same(matmul(a, b), exact(a, b))


def test_random_batched_views(matmul, rng):
    """Axes are permuted, thinned and repeated, so that some batch axes merge and others do not."""

    def view(shape):
        order, steps = (
            rng.permutation(len(shape)) if rng.random() < 0.4 else range(len(shape)),
            rng.choice([1, 1, 2], len(shape)),
        )
        whole = whole_numbers(rng, [shape[axis] * steps[axis] for axis in order], np.float32)
        return whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]

    for _ in range(25):
        *batch, m, n, k = rng.integers(1, 4, 5).tolist()
        a, b = (view([size if rng.random() < 0.6 else 1 for size in batch] + own) for own in ([m, k], [k, n]))
        shape = exact(a, b).shape
        c, out = view([size if rng.random() < 0.6 else 1 for size in shape]), view(shape)
        assert_same(matmul(a, b, c, out=out), exact(a, b) + c, f"{a.shape} @ {b.shape} + {c.shape}")


@pytest.mark.parametrize("side", [40, 168])
def test_out_may_be_an_input(matmul, rng, side):
    a, b, c = (whole_numbers(rng, (side, side), np.float16, reach=2) for _ in range(3))
    expected = exact(a, b) + c
    assert_same(matmul(a, b, c, out=c), expected)
    expected = exact(a, b) + c.T
    assert_same(matmul(a, b, c.T, out=c), expected)
    expected = exact(a, b)
    assert_same(matmul(a, b, out=a), expected)


def test_past_two_to_the_31_elements_on_the_cpu(rng, tmp_path):
    """A sparse file holds the array, so only the rows that are used take memory."""
    pitch = 2**28 + 16
    whole = np.memmap(tmp_path / "far", np.int8, "w+", shape=(20, pitch))
    a, out = whole[:, :40], whole[:, 64:160].view(np.int32)
    a[:], b = whole_numbers(rng, a.shape, np.int8), whole_numbers(rng, (40, 24), np.int8)
    assert_same(jm.matmul(a, b, out=out), exact(a, b))
    assert_same(jm.matmul(a.T, a), exact(a.T, a))
