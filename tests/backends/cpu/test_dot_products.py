"""Arm's dot products and x86's for bfloat16: on a processor that has them, and else in a model."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import arranged, assert_margin_intact, assert_same, poisoned, random_bits

import jointmatrix as jm
from jointmatrix.backends.cpu import isa

# They end in each kind of register block, inside a word, and past one step of the kernel.
SIZES = [(9, 9, 1), (33, 17, 65), (64, 32, 128), (47, 70, 1103), (11, 33, 30), (100, 40, 71)]
LAYOUTS = [("row-major", "column-major"), ("column-major", "misaligned"), ("strided", "strided")]
with_bfloat16 = pytest.mark.parametrize("instruction_set", ["avx512bf16", "neonbf16"], indirect=True)


@jm.kernel(scope="work_group")
def product(a, b, d):
    for row, col in jm.tiles(d.shape, (32, 32)):
        sums = jm.load(d, (row, col), (32, 32))
        for k in range(0, a.shape[1], 32):
            x, y = jm.load(a, (row, k), (32, 32), use="a"), jm.load(b, (k, col), (32, 32), use="b")
            sums = jm.mad(x, y, sums)
        jm.store(d, (row, col), sums)


@pytest.mark.thorough(but="neondot-Bb|neoni8mm-bB")
@pytest.mark.parametrize("types", ["bb", "bB", "Bb", "BB"])
@pytest.mark.parametrize("instruction_set", ["neondot", "neoni8mm"], indirect=True)
def test_bytes_are_exact(instruction_set, rng, types):
    for (m, n, k), (first, second) in zip(SIZES, LAYOUTS * 2):
        a, b = random_bits(rng, (m, k), types[0]), random_bits(rng, (k, n), types[1])
        out = arranged(c := random_bits(rng, (m, n), np.int16).astype(np.int32), "strided")
        product[jm.persistent](arranged(a, first), arranged(b, second), out)
        assert_same(out, a.astype(float) @ b.astype(float) + c)
        assert_margin_intact(out)


def rounded_to_odd(exact):
    near = exact.astype(np.float32)
    other = np.nextafter(near, np.where(exact > near, np.inf, -np.inf).astype(np.float32))
    return np.where((near == exact) | (near.view(np.uint32) % 2 == 1), near, other).astype(float)


def documented_sums(name, a, b):
    """Of values so near in size that float64 holds each sum of two exactly."""
    products = a.astype(float).T[:, :, None] * b.astype(float)[:, None]
    total = np.zeros(products.shape[1:])
    if name == "neonbf16":
        for k in range(0, len(products), 2):
            total = rounded_to_odd(total + rounded_to_odd(products[k : k + 2].sum(0)))
        return total
    for term in products:
        total = (total + term).astype(np.float32)
    return total


def draw(rng, shape):
    return (rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape) / 2.0 ** rng.integers(0, 8, shape)).astype(
        bfloat16
    )


@with_bfloat16
def test_bfloat16_has_the_documented_bits_whatever_the_strides(instruction_set, rng):
    for m, n, k in SIZES:
        a, b = draw(rng, (m, k)), draw(rng, (k, n))
        expected = documented_sums(instruction_set.name, a, b)
        for first, second in LAYOUTS:
            out = poisoned((m, n), np.float32, first)
            assert_same(jm.matmul(arranged(a, first), arranged(b, second), out=out), expected)
            assert_margin_intact(out)


@with_bfloat16
def test_a_nan_stays_in_its_row_and_column(instruction_set):
    a, b = np.ones((41, 51), bfloat16), np.ones((51, 45), bfloat16)
    a[40, 50] = b[0, 44] = np.nan
    a[3, 50] = np.inf
    with np.errstate(invalid="ignore"):
        assert_same(jm.matmul(a, b, out_dtype=np.float32), a.astype(float) @ b.astype(float))


@pytest.mark.thorough
@with_bfloat16
def test_subnormals_are_zeros_only_in_large_products_that_are_not_emulated(instruction_set):
    for x, y in (2.0**-130, 2.0**100), (2.0**-70, 2.0**-70):
        a, b = np.full((9, 32), x, bfloat16), np.full((32, 9), y, bfloat16)
        assert_same(jm.matmul(a, b, out_dtype=np.float32), 0.0)
        assert_same(jm.matmul(a[:8], b, out_dtype=np.float32), 32 * x * y)
        with jm.emulate("sm_75"):  # it has no instruction for bfloat16
            assert_same(jm.matmul(a, b, out_dtype=np.float32), 32 * x * y)


@pytest.mark.thorough
@with_bfloat16
def test_a_computed_operand_in_a_work_group_kernel(instruction_set, rng):
    @jm.kernel(scope="work_group")
    def doubled(a, b, d):
        x = jm.convert(jm.load(a, (0, 0), (32, 64), use="a") * 2, jm.bfloat16)
        jm.store(
            d, (0, 0), jm.mad(x, jm.load(b, (0, 0), (64, 32), use="b"), jm.fill(0, (32, 32), jm.float32))
        )

    a, b = draw(rng, (32, 64)), draw(rng, (64, 32))
    doubled[1](a, b, d := poisoned((32, 32), np.float32))
    assert_same(d, documented_sums(instruction_set.name, a + a, b))


@pytest.mark.thorough(but="smmla-b|dpbf")
@pytest.mark.parametrize(
    ("name", "mnemonic", "types"),
    [
        ("avx512bf16", "vdpbf16ps", "EEf"),
        ("neondot", "sdot", "bbi"),
        ("neondot", "udot", "bBi"),
        ("neoni8mm", "smmla", "bbi"),
        ("neoni8mm", "ummla", "BBi"),
        ("neoni8mm", "usmmla", "Bbi"),
        ("neonbf16", "bfmmla", "EEf"),
    ],
)
def test_the_real_code_has_the_instruction_and_keeps_its_sums_in_registers(
    monkeypatch, name, mnemonic, types
):
    monkeypatch.setenv("JOINTMATRIX_CPU", name)
    arrays = (np.zeros((8, 8), bfloat16 if x == "E" else x) for x in types)
    blocks = re.split(
        r"^\.LBB\w+:|^\s+(?:j|b\.|cbn?z)\w*\s.*", product.compile(*arrays, target="cpu").asm, flags=re.M
    )
    loops = [block for block in blocks if block.count(f"\t{mnemonic}\t") >= 24]
    assert loops and not any(re.search(r"\[sp|%rsp", block) for block in loops)


@pytest.mark.parametrize(
    ("architecture", "features", "name"),
    [
        ("x86_64", isa.AVX512_BF16.needs, "avx512bf16"),
        ("x86_64", (*isa.AVX512_VNNI.needs, "avx512bf16"), "avx512vnni"),
        ("x86_64", (*isa.AMX.needs, "avx512bf16"), "avx512popcnt"),
        ("aarch64", ("neon",), "neon"),
        ("aarch64", ("neon", "dotprod"), "neondot"),
        ("aarch64", ("neon", "dotprod", "bf16"), "neondot"),
        ("aarch64", ("neon", "dotprod", "i8mm"), "neoni8mm"),
        ("aarch64", ("neon", "dotprod", "i8mm", "bf16"), "neonbf16"),
    ],
)
def test_the_set_follows_the_processors_features(monkeypatch, architecture, features, name):
    monkeypatch.delenv("JOINTMATRIX_CPU", raising=False)
    monkeypatch.setattr(isa, "host", lambda: (architecture, frozenset(features)))
    monkeypatch.setattr(isa, "_may_use_tiles", lambda: False)
    assert isa.selected().name == name
