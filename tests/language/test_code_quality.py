"""Plain source gets packed arithmetic, wide accesses and no needless shuffles, with the same bits."""

import re

import numpy as np
import pytest
from support import BACKENDS, card_target, narrow_values, ptxas, random_bits, whole_numbers

import jointmatrix as jm

HALVES = pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16], ids=str)


@jm.kernel(scope="work_group")
def arithmetic(x, y, out):
    for row, col in jm.tiles(x.shape, (8, 256)):
        a, b = jm.load(x, (row, col), (8, 256)), jm.load(y, (row, col), (8, 256))
        for i, m in enumerate([a + b, a - b, a * b, min(a, b), max(a, b), (a * 0.5 + b) * a - 3, a * 0.1]):
            jm.store(out[i], (row, col), m)


@HALVES
def test_halves_are_computed_in_pairs(dtype):
    x, out = np.zeros((8, 256), dtype.numpy), np.zeros((7, 8, 256), dtype.numpy)
    asm, pair = (
        arithmetic.compile(x, x, out, target="sm_90").asm,
        "f16x2" if dtype is jm.float16 else "bf16x2",
    )
    assert all(f"{name}.{pair}" in asm for name in ("add.rn", "sub.rn", "mul.rn", "min.NaN", "max.NaN"))
    assert set(re.findall(r"(\w+)\.rn\.f32\b", asm)) == {"mul"}  # 0.1 is no 16-bit float
    BACKENDS["ptxas"].run(arithmetic, 1, x, x, out, also=["sm_75", "sm_80"])


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("as_older_chips", [False, True])
def test_pairs_have_the_bits_of_float32(rng, dtype, as_older_chips, monkeypatch):
    x, y = random_bits(rng, (2, 8192, 256), dtype)
    y[::2].view(np.uint16)[...] ^= (x[::2].view(np.uint16) ^ y[::2].view(np.uint16)) & 0x7800  # near in size
    specials = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 2.0**-24, -(2.0**-133)], dtype.numpy)
    x[:9, :9], y[:9, :9] = np.meshgrid(specials, specials)
    results, expected = np.zeros((2, 7, *x.shape), dtype.numpy)
    if as_older_chips:
        monkeypatch.setattr("jointmatrix.backends.nvidia.half2._BFLOAT16_ARITHMETIC", 999)
    kernel = jm.kernel(scope="work_group", stages=1 + as_older_chips)(arithmetic.__wrapped__)
    BACKENDS["gpu"].run(kernel, jm.persistent, x, y, results)
    with jm.emulate(card_target()):
        kernel[jm.persistent](x, y, expected)
    np.testing.assert_array_equal(results.view(np.uint16), expected.view(np.uint16))


def widening(x, w, scales, out):
    acc = jm.fill(0, (16, 32), jm.float32)
    for k in range(0, x.shape[1], 32):
        b = jm.load(w.T, (k, 0), (32, 32), use="b", dtype=x.dtype)
        acc = jm.mad(jm.load(x, (0, k), (16, 32), "a"), (b - 8) * jm.load(scales, (0, 0), (1, 32)), acc)
    jm.store(out, (0, 0), acc)


@pytest.mark.parametrize("dtype", [jm.uint4, jm.int4, jm.int8, jm.bit], ids=str)
@pytest.mark.parametrize("scope", ["sub_group", "work_group"])
def test_widening_for_a_product_needs_no_shuffles(rng, scope, dtype):
    values = narrow_values(rng, (32, 72), jm.int4 if dtype is jm.int8 else dtype)
    x, scales = (whole_numbers(rng, shape, jm.bfloat16) for shape in [(16, 72), (1, 32)])
    args = x, values if dtype is jm.int8 else jm.pack(values, dtype), scales, np.zeros((16, 32), np.float32)
    asm = jm.kernel(scope=scope)(widening).compile(*args, target="sm_80").asm
    assert asm.count("shfl.sync") <= 1  # that of the sub-group's number
    assert not re.search(r"cvt\.rn\.f32\.[su]", asm)


@jm.kernel
def widen_all(w, words, out):
    m = jm.load(words, (0, 0), (16, 16), "a")
    jm.store(out[0], (0, 0), jm.load(w, (0, 0), (16, 16), "a", out.dtype))
    jm.store(out[1], (0, 0), jm.load(w.T, (0, 0), (16, 16), "a", out.dtype))
    jm.store(out[2], (0, 0), jm.bitcast((m ^ 0x1234) >> 3 & 0x0FFD | 0x2001, out.dtype))


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("source", [jm.uint4, jm.int4, jm.int8, jm.uint8, jm.bit], ids=str)
def test_integers_that_are_widened_in_pairs_are_exact(rng, source, dtype):
    every = rng.permutation(256).astype(np.uint8).reshape(16, 16)
    values = every.view(source.numpy) if source.bits == 8 else narrow_values(rng, (16, 16), source)
    words, out = random_bits(rng, (16, 16), jm.uint16), np.zeros((3, 16, 16), dtype.numpy)
    BACKENDS["gpu"].run(widen_all, 1, values if source.bits == 8 else jm.pack(values, source), words, out)
    np.testing.assert_array_equal(out[:2].astype(int), [values.astype(int), values.T.astype(int)])
    np.testing.assert_array_equal(out[2].view(np.uint16), (words ^ 0x1234) >> 3 & 0x0FFD | 0x2001)


def test_a_long_row_of_any_length_keeps_its_registers():
    @jm.kernel(scope="work_group")
    def normalise(x, out):
        row = jm.load(x, (0, 0), (1, 40000), dtype=jm.float32)
        row = jm.exp2(row - jm.reduce(row, "max", 1))
        jm.store(out, (0, 0), row * (1 / jm.reduce(row, "sum", 1)))

    x = np.zeros((1, 40000), jm.bfloat16.numpy)
    report = ptxas(normalise.compile(x, x.copy(), target="sm_90").asm)
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) < 256


def test_a_small_product_does_not_leave_a_long_row_to_one_subgroup():
    @jm.kernel(scope="work_group")
    def scaled(x, out):
        a, b = jm.load(x, (0, 0), (2, 16), "a"), jm.load(x, (0, 0), (16, 8), "b")
        scale = jm.mad(a, b, jm.fill(0, (2, 8), jm.float32))[1, 3]
        jm.store(out, (0, 0), jm.load(x, (0, 0), (1, 7000)) * scale)

    x, out = np.ones((16, 7000), np.float16), np.zeros((1, 7000), np.float16)
    assert scaled.compile(x, out, target="sm_80").report.subgroups >= 7
    BACKENDS["checker"].run(scaled, 1, x, out)
    assert (out == 16).all()


@pytest.mark.filterwarnings("error")
def test_a_side_that_is_no_power_of_two_is_hardly_padded():
    @jm.kernel
    def double(x):
        jm.store(x, (0, 0), 2 * jm.load(x, (0, 0), (64, 80)))

    assert double.compile(np.zeros((64, 80), np.float32), target="sm_80").report.local_bytes == 0
