"""Hooks and `jm.BitMask`, in `conv2d` and in `matmul`."""

import numpy as np
import pytest
from support import BACKENDS, assert_same, random_bits, whole_numbers

import jointmatrix as jm
from jointmatrix.frontend import entry

TYPES = [jm.float16, jm.bfloat16, jm.float32, jm.tf32, jm.float64, jm.int8, jm.uint8]
NO_CPU = pytest.mark.parametrize("where", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])


def masked(x, clear=0, set=0, flip=0):
    word = f"u{x.itemsize}"
    clear, set, flip = (np.asarray(mask).astype(word) for mask in (clear, set, flip))
    return (((x.view(word) & ~clear) | set) ^ flip).view(x.dtype)


@NO_CPU
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_masked_convolution_equals_masking_first(convolve, channels_last, rng, where, dtype):
    x, w = (
        channels_last((4 * rng.random(shape)).astype(dtype.numpy)) for shape in [(2, 16, 5, 6), (8, 16, 3, 2)]
    )
    before = x.copy(), w.copy()
    # The exponent's top bits stay, or most results would be NaN.
    flips = random_bits(rng, (8, 1, 3, 2), f"u{dtype.itemsize}") >> 5
    sign, stuck = -(1 << dtype.bits - 1), 5 << dtype.bits // 2
    options = {"padding": 1, "precision": "tf32" if dtype is jm.tf32 else None}

    def hooks(flips):
        return {"on_input": jm.BitMask(clear=3, set=stuck), "on_weight": jm.BitMask(set=sign, flip=flips)}

    result = convolve(where, x, w, arrays=[flips], hooks=hooks, **options)
    assert_same(result, convolve(where, masked(x, 3, stuck), masked(w, 0, sign, flips), **options))
    assert np.isfinite(result).all() and (result != convolve(where, x, w, **options)).any()
    assert_same(x, before[0])
    assert_same(w, before[1])


def test_padding_stays_zero_under_a_mask_that_sets_bits(conv, exact):
    x, w = np.zeros((1, 3, 4, 5), np.float16), np.ones((2, 3, 3, 3), np.float16)
    result = conv(x, w, padding=2, on_input=jm.BitMask(set=0x3C00))
    assert_same(result, exact(x + 1, w, padding=2))
    assert result[0, 0, 0, 0] == 3


@NO_CPU
def test_known_flips(convolve, where):
    def flipped(dtype, bit):
        one = np.ones((1, 1, 1, 1), dtype)
        return convolve(where, one, one, on_weight=jm.BitMask(flip=1 << bit)).item()

    assert (flipped(np.int8, 7), flipped(np.float16, 14)) == (-127, np.inf)


@NO_CPU
def test_a_tf32_hook_sees_the_low_bits_that_the_product_drops(convolve, where):
    one = np.ones((1, 1, 1, 1), np.float32)

    def result(hook, precision="tf32"):
        return convolve(where, one, one + 2**-23, on_weight=hook, precision=precision).item()

    assert result(jm.BitMask(set=0x1FFF)) == 1 < result(jm.BitMask(set=0x1FFF), None)
    assert result(jm.BitMask(set=0x2000)) == 1 + 2**-10
    assert result(lambda w: jm.bitcast(w, jm.int32) & 0xFF | 2) == 3


@pytest.mark.parametrize("last", [False, True])
def test_hooks_get_their_tensors_coordinates(conv, exact, channels_last, rng, last):
    x, w = whole_numbers(rng, (2, 32, 5, 6), np.float32), whole_numbers(rng, (6, 16, 2, 3), np.float32)
    bias = whole_numbers(rng, 6, np.float32)

    def hook(value, a, b, c, d):
        return value + (a + 2 * b + 3 * c + 5 * d) % 7

    def applied(array):
        return hook(array, *np.indices(array.shape))

    arrays = map(channels_last, (x, w)) if last else (x, w)
    result = conv(*arrays, bias, groups=2, padding=1, on_input=hook, on_weight=hook, epilogue=hook)
    assert_same(result, applied(exact(applied(x), applied(w), bias, groups=2, padding=1)))


@NO_CPU
def test_an_epilogue_requantises_integers(convolve, exact, channels_last, rng, where):
    x, w = whole_numbers(rng, (3, 64, 12, 12), np.uint8), whole_numbers(rng, (32, 64, 3, 3), np.int8)
    scales = 2.0 ** -rng.integers(0, 4, 32).astype(np.float32)

    def hooks(scales):
        return {"epilogue": lambda total, n, k, p, q: jm.rint(total * scales[k])}

    result = convolve(where, channels_last(x), w, arrays=[scales], hooks=hooks, out_dtype=jm.int8)
    assert result.dtype == np.int8
    assert_same(result, np.rint(exact(x, w) * scales[:, None, None]).clip(-128, 127))


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (24, 1), (8, 8)])
def test_on_accumulator_sees_each_step_in_the_order_r_s_c(conv, exact, rng, channels, groups):
    x = whole_numbers(rng, (2, channels, 6, 7), np.float32)
    w = whole_numbers(rng, (8, channels // groups, 3 if channels > 8 else 6, 3), np.float32)
    position = np.arange(w[0].size).reshape(*w.shape[2:], -1).transpose(2, 0, 1)
    expected = 0
    for step in range(jm.cdiv(w[0].size, 16)):
        expected = expected + exact(x, w * (position // 16 == step), groups=groups)
        n, k, p, q = np.indices(expected.shape)
        expected = step + n + 2 * k + 3 * p + 5 * q - expected
    result = conv(
        x, w, groups=groups, on_accumulator=lambda x, n, k, p, q, step: step + n + 2 * k + 3 * p + 5 * q - x
    )
    assert_same(result, expected + 0.0)


@NO_CPU
def test_one_flipped_bit_in_one_partial_sum_changes_one_output(
    convolve, target_of, channels_last, rng, where
):
    shapes = (2, 64, 9, 9), (48, 64, 3, 3)
    x, w = (channels_last(rng.standard_normal(shape).astype(np.float16)) for shape in shapes)
    options = {"padding": 1, "out_dtype": jm.float32}

    def upset(total, n, k, p, q, step):
        hit = (n, k, p, q, step) == (1, 37, 4, 8, 2)
        return jm.bitcast(jm.bitcast(total, jm.uint32) ^ (1 << 22 if hit else 0), jm.float32)

    faulty = convolve(where, x, w, on_accumulator=upset, **options)
    assert np.argwhere(faulty != convolve(where, x, w, **options)).tolist() == [[1, 37, 4, 8]]
    flips = np.zeros((*faulty.shape, 36), np.uint32)
    flips[1, 37, 4, 8, 2] = 1 << 22
    with jm.emulate(target_of(where)):
        assert_same(jm.conv2d(x, w, on_accumulator=jm.BitMask(flip=flips), **options), faulty)


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_thousand_masks_compile_once(convolve, exact, monkeypatch, rng, where):
    x, w = np.ones((1, 3, 3, 3), np.float16), np.ones((2, 3, 3, 3), np.float16)
    convolve(where, x, w, on_weight=jm.BitMask())
    monkeypatch.setattr(entry, "build", lambda *_: pytest.fail("a new mask compiled a kernel"))
    for clear, set, flip in rng.integers(-(2**15), 2**16, (1000, 3)).tolist():
        result = convolve(where, x, w, on_weight=jm.BitMask(clear, set, flip))
        assert_same(result, exact(x, masked(w, clear, set, flip)) + 0.0)


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_matmul_takes_masks(rng, where):
    a, b = random_bits(rng, (2, 40, 70), np.int8), random_bits(rng, (70, 33), np.int8)
    by_column, by_row = random_bits(rng, 33, np.uint8), rng.integers(-(2**31), 2**32, (40, 1))
    with BACKENDS[where].holding(a, b, by_column, by_row) as (x, y, columns, rows):
        hooks = {
            "on_a": jm.BitMask(clear=0x81),
            "on_b": jm.BitMask(set=columns),
            "epilogue": jm.BitMask(flip=rows),
        }
        result = jm.to_device(jm.matmul(x, y, **hooks), "cpu")
    product = masked(a, clear=0x81).astype(np.int32) @ masked(b, set=by_column)
    assert_same(result, masked(product, flip=by_row))


def test_a_repeated_call_reads_and_checks_its_masks_again():
    one, narrow, wide = np.ones((1, 1, 1, 1), np.int8), np.zeros(1, np.uint8), np.zeros(1, np.int64)

    def result(mask):
        return jm.conv2d(one, one, on_weight=jm.BitMask(flip=mask)).item()

    with jm.emulate("sm_90", check=True):
        for narrow[0], wide[0] in (2, 4), (4, 2):
            assert (result(narrow), result(wide), result(0xFF)) == (narrow[0] + 1, wide[0] + 1, -2)
        wide[0] = 0x100
        for mask in wide, 0x100, -0x81:
            with pytest.raises(ValueError, match="needs 9 bits"):
                result(mask)
