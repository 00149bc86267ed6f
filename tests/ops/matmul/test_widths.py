"""No step is narrower than the result, and a term whose factor is 0 is not read."""

import numpy as np
import pytest
import torch
from support import assert_same, packed, whole_numbers
from torch.fx.experimental.proxy_tensor import make_fx

import jointmatrix as jm


def filled(k, value, dtype):
    return np.full((1, k), value, dtype), np.full((k, 1), value, dtype)


def one(value, dtype):
    return np.full((1, 1), value, dtype)


SHORTS, BYTES = filled(8, 30_000, np.int16), filled(4099, 127, np.int8)
CASES = {
    "int16-int64": (SHORTS, {"out_dtype": jm.int64}, 7_200_000_000),
    "int16-float64": (SHORTS, {"out_dtype": jm.float64}, 7_200_000_000),
    "int16-alpha": (SHORTS, {"alpha": 0.5}, 3_600_000_000),
    "int16-epilogue": (SHORTS, {"epilogue": lambda v: v * 0.5}, 3_600_000_000),
    "uint16-uint32": (
        filled(1, 65535, np.uint16),
        {"out_dtype": jm.uint32, "epilogue": lambda v: max(v, 0)},
        65535**2,
    ),
    "uint32": ((one(3_000_000_000, np.uint32), one(1, np.uint32)), {}, 3_000_000_000),
    "uint64": ((one(2**63 + 5, np.uint64), one(1, np.uint8)), {}, 2**63 + 5),
    "int64-float64": (filled(2, 2**40, np.int64), {"out_dtype": jm.float64}, 2**81),
    "int64-c": ((*filled(1, 1, np.int8), one(2**40, np.int64)), {"out_dtype": jm.int64}, 2**40 + 1),
    "int64-c-default": ((*filled(1, 1, np.int8), one(2**40, np.int64)), {}, 2**40 + 1),
    "uint32-c-default": ((*filled(1, 1, np.int8), one(3 * 10**9, np.uint32)), {}, 3 * 10**9 + 1),
    "int32-c-float": ((*filled(1, 1, np.int8), one(2**31 - 1, np.int32)), {"out_dtype": jm.float32}, 2**31),
    "large-alpha": (filled(1, 2, np.int8), {"alpha": 2**62, "out_dtype": jm.float32}, 2**64),
    "shift": (filled(1, 1, np.int8), {"out_dtype": jm.int64, "epilogue": lambda v: v << 40}, 2**40),
    "float-alpha-int32": (BYTES, {"alpha": 1.0, "out_dtype": jm.int32}, 66_112_771),
    "float-alpha-int64": (
        (one(2**60 + 1, np.int64), one(1, np.int8)),
        {"alpha": 2.0, "out_dtype": jm.int64},
        2**61 + 2,
    ),
    "float32-float64": (filled(1, 4097, np.float32), {"out_dtype": jm.float64}, 4097**2),
    "tf32x3-float64": (
        filled(1, 4097, np.float32),
        {"out_dtype": jm.float64, "precision": "tf32x3"},
        4097**2,
    ),
    "float16-int32": (filled(4099, 127, np.float16), {"out_dtype": jm.int32}, 66_112_771),
    "sparse": (
        (jm.compress(SHORTS[0] * np.int16([1, 0] * 4)), SHORTS[1]),
        {"out_dtype": jm.int64},
        36 * 10**8,
    ),
    "packed": (
        (packed(np.ones((1, 2), np.uint8), jm.bit), np.full((2, 1), 2**31, np.uint32)),
        {},
        2**32,
    ),
}


@pytest.mark.thorough(but="cpu-|checker-(int16-int64|int64-float64)")
@pytest.mark.parametrize("case", CASES)
def test_no_step_is_narrower_than_the_result(matmul, case):
    arrays, options, expected = CASES[case]
    assert matmul(*arrays, **options).item() == expected


@pytest.mark.thorough(but="cpu")
def test_c_is_added_in_the_type_of_out(matmul):
    c = one(10**9 + 1, np.float64)
    assert matmul(*filled(1, 1, np.float32), c, out=c).item() == 10**9 + 2


@pytest.mark.parametrize("target", ["cpu", pytest.param("sm_90", marks=pytest.mark.thorough)])
def test_bytes_pass_int32_in_a_long_sum(target):
    a, b = filled(40_960, 255, np.uint8)
    with jm.emulate(target):
        assert jm.matmul(a, b, out_dtype=jm.int64).item() == 40_960 * 255**2
        assert jm.conv2d(a[..., None, None], a[..., None, None], out_dtype=jm.int64).item() == 40_960 * 255**2


def test_default_results_hold_both_operands():
    for types, expected in ((np.uint32, np.int8), np.int64), ((np.uint16, np.int32), np.int32):
        assert jm.matmul(np.ones((0, 1), types[0]), np.ones((1, 1), types[1])).dtype == expected
    with pytest.raises(TypeError, match=r"holds uint64 and int8.*out_dtype"):
        jm.matmul(one(2**63, np.uint64), one(1, np.int8))


@pytest.mark.thorough(but="cpu|checker")
def test_a_beta_of_0_does_not_read_c(matmul, rng):
    a, b = whole_numbers(rng, (136, 128), np.float16), whole_numbers(rng, (128, 264), np.float16)
    c = np.full((136, 264), np.nan, np.float16)
    assert np.isnan(matmul(a, b, c, beta=2.0)).all()
    assert_same(matmul(a, b, c, beta=0.0) + 0, a.astype(float) @ b + 0)
    with pytest.raises(ValueError, match="c has shape"):
        matmul(a, b, c.T, beta=0)


@pytest.mark.thorough(but="cpu|checker")
def test_an_alpha_of_0_reads_neither_operand(matmul, rng):
    a, c = np.full((5, 8), np.inf, np.float16), whole_numbers(rng, (5, 5), np.float16)
    assert np.isinf(matmul(a, a.T, c, alpha=3, beta=2)).all()
    for x in a, jm.compress(jm.prune(a)):
        assert_same(matmul(x, a.T, c, alpha=0, beta=2), 2 * c)


@pytest.mark.thorough(but="cpu")
@pytest.mark.parametrize(("dtype", "expected"), [(jm.int8, [127, -128]), (jm.uint4, [15, 0])], ids=str)
def test_a_saturated_total_does_not_wrap_into_a_narrower_result(matmul, dtype, expected):
    a, b = np.full((1, 8), 100, np.int8), np.int8([[100, -100]] * 8)
    result = matmul(a, b, saturate=True, out_dtype=dtype)
    assert (result.unpack() if dtype is jm.uint4 else result).tolist() == [expected]


def test_a_traced_call_has_the_type_of_the_eager_one():
    def calls(a, c, wide):
        image = a[None, None]
        return (
            jm.matmul(a, a, c),
            jm.matmul(a, a, c, epilogue=lambda v: v + 1),
            jm.matmul(a, a, wide, saturate=True),
            jm.conv2d(image, image, c),
        )

    arrays = torch.ones(1, 1, dtype=torch.int8), torch.tensor([2**40]), torch.ones(1, dtype=torch.uint32)
    traced = make_fx(calls, tracing_mode="fake")(*arrays)
    (declared,) = traced.graph.output_node().args
    assert [x.meta["val"].dtype for x in declared] == [x.dtype for x in calls(*arrays)]
    assert [x.item() for x in traced(*arrays)] == [2**40 + 1, 2**40 + 2, 2, 2**40 + 1]


def test_an_integer_epilogue_with_max_can_be_exported():
    class Layer(torch.nn.Module):
        def forward(self, a):
            return jm.matmul(a, a, alpha=-1, epilogue=lambda v: max(v, 0) + 1)

    a = torch.ones(1, 1, dtype=torch.int8)
    assert torch.export.export(Layer(), (a,)).module()(a).item() == 1


def test_zero_factors_agree_with_pytorch_where_there_is_a_gradient():
    a, c = torch.ones(3, 3, requires_grad=True), torch.full((3, 3), torch.nan, requires_grad=True)
    ours, theirs = jm.matmul(a, a, c, beta=0), torch.addmm(c, a, a, beta=0)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (a, c)) for x in (ours, theirs)))
