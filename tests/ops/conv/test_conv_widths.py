"""No step is narrower than the result."""

import numpy as np
import pytest

import jointmatrix as jm

# The operands' value and type, the bias, the options, and the result of eight products.
CASES = {
    "int16-int64": (30_000, np.int16, None, {"out_dtype": jm.int64}, 7_200_000_000),
    "int16-epilogue": (30_000, np.int16, None, {"epilogue": lambda v: v * 0.5}, 3_600_000_000),
    "uint32": (2**29, np.uint32, None, {}, 2**61),
    "int64-float64": (2**40, np.int64, None, {"out_dtype": jm.float64}, 2**83),
    "int64-bias": (1, np.int8, np.int64(2**40), {"out_dtype": jm.int64}, 2**40 + 8),
    "float64-bias": (1, np.float32, np.float64(10**9 + 1), {"out_dtype": jm.float64}, 10**9 + 9),
    "float-bias-int32": (1, np.int8, np.float32(2**30), {"out_dtype": jm.int32}, 2**30 + 8),
    "accumulator": (1, np.int8, None, {"out_dtype": jm.int64, "on_accumulator": lambda v: v << 40}, 2**43),
}


@pytest.mark.thorough(but="cpu-(int16-int64|int64-float64|int64-bias|accumulator)-dense|checker-int16-int64")
@pytest.mark.parametrize("groups", [1, 2], ids=["dense", "depthwise"])
@pytest.mark.parametrize("case", CASES)
def test_no_step_is_narrower_than_the_result(conv, case, groups):
    value, dtype, bias, options, expected = CASES[case]
    x, w = np.full((1, groups, 2, 4), value, dtype), np.full((2, 1, 2, 4), value, dtype)
    result = conv(x, w, None if bias is None else np.full(2, bias), groups=groups, **options)
    assert result.ravel().tolist() == [expected] * 2
