"""Emulated, `matmul` runs its CPU kernel. That must give the bits of the chip's own kernels."""

import numpy as np
import pytest
from floats import hard_operands, spread
from support import assert_same, card_target, narrow_values, random_bits

import jointmatrix as jm


def operand(rng, shape, dtype):
    if dtype.bits < 8:
        return jm.pack(narrow_values(rng, shape, dtype), dtype)
    return spread(rng, shape, dtype, -6, 2) if dtype.is_float else random_bits(rng, shape, dtype)


def options_for(dtype):
    return {"precision": "tf32"} if dtype is jm.tf32 else {}


def assert_follows_the_chips_kernel(target, a, b, **options):
    with jm.emulate(target):
        result = jm.matmul(a, b, **options)
    with jm.emulate(target, check=True):
        assert_same(result, jm.matmul(a, b, **options))
    return result


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("sm_75", jm.bfloat16),
        ("sm_80", jm.float16),
        ("sm_90", jm.float16),
        ("sm_90", jm.tf32),
        ("gfx90a", jm.bfloat16),
        ("gfx942", jm.float16),
        ("gfx942", jm.tf32),
    ],
    ids=str,
)
def test_the_order_of_summation_is_the_portable_kernels(rng, target, dtype):
    a, b = operand(rng, (37, 261), dtype), operand(rng, (261, 45), dtype)
    assert_follows_the_chips_kernel(target, a, b, out_dtype=jm.float32, **options_for(dtype))


def test_the_order_of_summation_is_the_hopper_kernels(rng):
    a, b = operand(rng, (64, 1032), jm.float16), operand(rng, (1032, 64), jm.float16)
    assert_follows_the_chips_kernel("sm_90", a, b, out_dtype=jm.float32)


def test_a_narrow_product_is_transposed_with_the_same_bits(rng):
    a, b, _ = hard_operands(rng, [(40, 70), (70, 3), (40, 3)], (jm.bfloat16, jm.bfloat16, jm.float32))
    assert_follows_the_chips_kernel("sm_90", a, b, out_dtype=jm.float32)


@pytest.mark.parametrize("k", [15, 32, 256])
def test_a_sum_that_underflows_is_positive_zero_however_k_is_padded(k):
    a, b = np.full((8, k), -1e-30, np.float32), np.full((k, 16), 1e-30, np.float32)
    assert_same(assert_follows_the_chips_kernel("sm_80", a, b), 0.0)


def assert_the_card_agrees(*operands, **options):
    with jm.emulate(card_target()):
        expected = jm.matmul(*operands, **options)
    on_card = [x if x is None else jm.to_device(x, "cuda") for x in operands]
    result = jm.to_device(jm.matmul(*on_card, **options), "cpu")
    assert_same(result, expected, f"the product with K = {operands[0].shape[-1]}")
    assert result.tobytes() == expected.tobytes(), "a NaN differs"


def gelu(x):
    return 0.5 * x * (1 + jm.erf(x * 0.7071))


def striped(x, row, col):
    return max(x, 0) if (row + col) % 3 else x - row


PAIRS = [(x, x) for x in (jm.float16, jm.bfloat16, jm.tf32, jm.float32, jm.float64, jm.int8, jm.int32)]
PAIRS += [(jm.uint8, jm.int8), (jm.uint8, jm.uint8), (jm.float16, jm.bfloat16)]
PAIRS += [(jm.bit, jm.bit), (jm.int4, jm.uint4)]
# Five problems for each pair of types and each tail. These are the largest M, N and K.
SIZES = [(60, 60, 200), (300, 300, 1500), (700, 500, 600), (40, 48, 40_000), (600, 8, 3000)]


@pytest.mark.gpu
@pytest.mark.parametrize("tail", ["none", "linear", "gelu", "coordinates"])
@pytest.mark.parametrize("types", PAIRS, ids=str)
def test_the_card_gives_the_emulators_bits(types, tail):
    rng = np.random.default_rng([PAIRS.index(types), len(tail)])
    floats, transposed = types[0].is_float, rng.random() < 0.7
    for limits in SIZES:
        m, n, k = (int(rng.integers(size // 2, size)) for size in limits)
        if rng.random() < 0.5:
            n, k = jm.cdiv(n, 8) * 8, jm.cdiv(k, 16) * 16  # rows that TMA can read
        a = operand(rng, (m, k), types[0])
        b = operand(rng, (n, k), types[1]).T if transposed else operand(rng, (k, n), types[1])
        c, options = None, options_for(types[0])
        if tail == "none" and types[0].bits == 16:
            options["out_dtype"] = jm.float32  # rounding to 16 bits would hide most differences
        elif tail == "linear":
            c = operand(rng, (m, n), jm.float32 if floats else jm.int32)
            options |= (
                {"alpha": 0.3, "beta": -1.7} if floats else {"alpha": 3, "saturate": types[0].bits == 8}
            )
        elif tail != "none":
            options["epilogue"] = gelu if tail == "gelu" else striped
        assert_the_card_agrees(a, b, c, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16, jm.tf32], ids=str)
def test_the_card_agrees_on_subnormals_infinities_and_nan(rng, dtype):
    a, b, _ = hard_operands(rng, [(256, 48), (48, 256), (1, 1)], (dtype, dtype, jm.float32))
    assert_the_card_agrees(a, b, None, out_dtype=jm.float32, **options_for(dtype))
