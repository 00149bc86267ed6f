"""The ops on AMX: on the processor if it has it, and else in a model of its instructions."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import arranged, assert_margin_intact, assert_same, poisoned, random_bits

import jointmatrix as jm
from jointmatrix.backends import cpu
from jointmatrix.backends.cpu import isa
from jointmatrix.runtime.device import Device

pytestmark = pytest.mark.parametrize("instruction_set", ["amx"], indirect=True)

# The rows end in each kind of block, and the others inside a tile register and past one step of the kernel.
SIZES = [(9, 9, 1), (33, 17, 65), (64, 32, 128), (47, 70, 1100), (95, 33, 31), (300, 40, 70)]
LAYOUTS = [("row-major", "column-major"), ("column-major", "misaligned"), ("strided", "row-major")]


@pytest.mark.thorough(but="bb|bB")
@pytest.mark.parametrize("types", ["bb", "bB", "Bb", "BB"])
def test_bytes_are_exact(instruction_set, tile_products, rng, types):
    for (m, n, k), (first, second) in zip(SIZES, LAYOUTS * 2):
        a, b = random_bits(rng, (m, k), types[0]), random_bits(rng, (k, n), types[1])
        out = poisoned((m, n), np.int32, "strided")
        jm.matmul(arranged(a, first), arranged(b, second), out=out)
        assert_same(out, a.astype(float) @ b.astype(float))
        assert_margin_intact(out)
    assert tile_products() != 0


def test_bfloat16_is_as_exact_as_float32_whatever_the_strides(instruction_set, tile_products, rng):
    for m, n, k in SIZES:
        a, b = (rng.standard_normal(shape).astype(bfloat16) for shape in [(m, k), (k, n)])
        results = [jm.matmul(arranged(a, x), arranged(b, y), out_dtype=np.float32) for x, y in LAYOUTS]
        np.testing.assert_allclose(results[0], a.astype(float) @ b.astype(float), atol=2e-6 * k**0.5)
        for result in results[1:]:
            assert_same(result, results[0])
    assert tile_products() != 0


def test_a_nan_stays_in_its_row_and_column(instruction_set):
    a, b = np.ones((41, 50), bfloat16), np.ones((50, 45), bfloat16)
    a[40, 49] = b[0, 44] = np.nan
    assert_same(np.isnan(jm.matmul(a, b, out_dtype=np.float32)), np.isnan(a.astype(float) @ b.astype(float)))


def test_subnormal_operands_and_sums_are_zeros_unless_the_product_is_thin(instruction_set):
    for x, y in (2.0**-130, 2.0**100), (2.0**-70, 2.0**-70):
        a, b = np.full((9, 32), x, bfloat16), np.full((32, 9), y, bfloat16)
        assert_same(jm.matmul(a, b, out_dtype=np.float32), 0.0)
        assert_same(jm.matmul(a[:8], b, out_dtype=np.float32), 32 * x * y)


def test_convolution(instruction_set, tile_products, rng):
    x, w = random_bits(rng, (2, 5, 9, 11), np.uint8), random_bits(rng, (35, 5, 3, 3), np.int8)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    assert_same(jm.conv2d(x, w), np.einsum("ncpqrs,kcrs->nkpq", windows, w.astype(float)))
    assert tile_products() != 0


def test_emulation_and_users_kernels_keep_their_bits(instruction_set, rng):
    @jm.kernel
    def product(a, b, d):
        x, y = jm.load(a, (0, 0), (32, 64), use="a"), jm.load(b, (0, 0), (64, 32), use="b")
        jm.store(d, (0, 0), jm.mad(x, y, jm.fill(0, (32, 32), jm.float32)))

    a = (rng.standard_normal((32, 64)) * 2.0 ** rng.integers(-8, 8, (32, 64))).astype(bfloat16)
    with jm.emulate("cpu", check=True):
        chain = jm.matmul(a, a.T, out_dtype=np.float32)
    assert (jm.matmul(a, a.T, out_dtype=np.float32) != chain).any()
    product[1](a, a.T, d := poisoned((32, 32), np.float32))
    assert_same(d, chain)
    with jm.emulate("sm_75"):  # it has no instruction for bfloat16
        assert_same(jm.matmul(a, a.T, out_dtype=np.float32), chain)


@pytest.mark.parametrize(("dtype", "name"), [(bfloat16, "tdpbf16ps"), (np.int8, "tdpbssd")])
def test_the_real_code_has_the_instructions(instruction_set, monkeypatch, dtype, name):
    class Compiled(Exception):
        pass

    def inspect(device, program, facts):
        raise Compiled(cpu.inspect(program).asm)

    monkeypatch.setattr(isa, "selected", lambda: isa.AMX)
    monkeypatch.setattr(Device, "load", inspect)
    with pytest.raises(Compiled) as compiled:
        jm.matmul(*np.zeros((2, 64, 64), dtype))
    for pattern in rf"{name}\s+%tmm7, %tmm5, %tmm3", "ldtilecfg", "tilestored", "tilerelease":
        assert re.search(pattern, compiled.value.args[0])
