"""A product's first step reads no sums, and its last one writes whole register blocks to the result."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import arranged, assert_margin_intact, assert_same, poisoned, whole_numbers

import jointmatrix as jm

# With and without a ragged edge on each side, in no step, one, and several.
SIZES = [(48, 64, 1100), (37, 64, 256), (28, 75, 257), (45, 9, 3), (34, 33, 512), (40, 70, 0)]
# Several strips of A, and a last panel of B that is half as wide: whole, and ragged.
SIZES += [(134, 96, 270), (137, 80, 40), (50, 555, 300)]


@pytest.mark.thorough(but="avx2-float32|neon-float64|avx512popcnt-float64|avx512vnni-int8|amx-bfloat16")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16, np.int8], ids=lambda x: x.__name__)
def test_each_element_is_written_and_no_other(instruction_set, rng, dtype):
    sum_type = {bfloat16: np.float32, np.int8: np.int32}.get(dtype, dtype)
    for m, n, k in SIZES:
        a, b = whole_numbers(rng, (2, m, k), dtype), whole_numbers(rng, (k, n), dtype)
        expected = a.astype(float) @ b.astype(float) + 0.0
        for layout in "row-major", "misaligned", "column-major", "strided":
            out = poisoned((2, m, n), sum_type, layout)
            jm.matmul(arranged(a, layout), arranged(b, layout), out=out)
            assert_same(out, expected, f"{m} x {n} x {k}, {layout}")
            assert_margin_intact(out)


@pytest.mark.parametrize("filters", [32, 75])
def test_a_convolution_writes_each_groups_own_columns(rng, filters):
    x = whole_numbers(rng, (3, 11, 13, 2 * 48), np.float32).transpose(0, 3, 1, 2)
    w = whole_numbers(rng, (2 * filters, 3, 3, 48), np.float32).transpose(0, 3, 1, 2)
    windows = np.lib.stride_tricks.sliding_window_view(x.reshape(3, 2, 48, 11, 13), (3, 3), (3, 4))
    expected = np.einsum("ngcpqrs,gkcrs->ngkpq", windows, w.reshape(2, filters, 48, 3, 3))
    assert_same(jm.conv2d(x, w, groups=2), expected.reshape(3, -1, 9, 11) + 0.0)


def test_rows_of_the_result_may_run_backwards(rng):
    a, b = whole_numbers(rng, (50, 300), np.float32), whole_numbers(rng, (300, 70), np.float32)
    out = poisoned((50, 70), np.float32)
    jm.matmul(a, b, out=out[::-1])
    assert_same(out[::-1], a @ b + 0.0)
    assert_margin_intact(out)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("depth", [255, 256, 4096])
def test_a_sum_that_underflows_from_below_is_positive_zero(rows, depth):
    a, b = np.full((rows, depth), -1e-30, np.float32), np.full((depth, 40), 1e-30, np.float32)
    assert not jm.matmul(a, b).view(np.uint32).any()
    assert not jm.conv2d(a[:, :, None, None], b.T[:, :, None, None]).view(np.uint32).any()
