"""`conv2d` of 8-bit floats."""

import numpy as np
import pytest
from support import assert_same, whole_numbers

import jointmatrix as jm

E4, E5Z = jm.float8_e4m3fn, jm.float8_e5m2fnuz


@pytest.mark.thorough(but="^cpu-.float8_e4m3fn, float8_e4m3fn.-1")
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("types", [(E4, E4), (jm.float16, E5Z), (E4, jm.float32)], ids=str)
def test_the_sums_and_the_result_are_float32(conv, exact, rng, types, groups):
    x, w = whole_numbers(rng, (2, 8, 7, 9), types[0]), whole_numbers(rng, (8, 8 // groups, 3, 3), types[1])
    y = conv(x, w, padding=1, groups=groups)
    assert y.dtype == np.float32
    assert_same(y, exact(x, w, padding=1, groups=groups))


@pytest.mark.thorough
def test_hooks_see_the_8_bit_values(exact, rng):
    x, w = whole_numbers(rng, (8, 5, 5), E4), whole_numbers(rng, (4, 8, 3, 3), E4)
    y = jm.conv2d(
        x, w, on_input=jm.BitMask(clear=0x80), on_weight=lambda v, k, c, r, s: v * 1000.0 * (k == 1)
    )
    assert_same(
        y, exact(abs(x), 448 * np.sign(w.astype(float)) * (np.arange(4) == 1)[:, None, None, None]) + 0
    )
    with pytest.raises(ValueError, match="8"):
        jm.conv2d(x, w, on_input=jm.BitMask(flip=0x100))
