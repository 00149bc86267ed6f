"""Each instruction set gives the checker's bits, and uses its own instructions to do so."""

import itertools
import re

import numpy as np
import pytest
from support import arranged, assert_margin_intact, assert_same, poisoned, random_bits

import jointmatrix as jm
from jointmatrix.backends.cpu import isa

LAYOUT_PAIRS = [("row-major", "column-major"), ("column-major", "misaligned"), ("strided", "strided")]
SIZES_AND_CORNERS = [((56, 72, 88), (0, 0)), ((53, 67, 75), (-3, -5)), ((41, 70, 71), (2, 33))]


@jm.kernel
def products(operands, top, start):
    for a, b, c, d in operands:
        x = jm.load(a, (top, start), (56, 88), use="a")
        y = jm.load(b, (start, top), (88, 72), use="b")
        jm.store(d, (top, top), jm.mad(x, y, jm.load(c, (top, top), (56, 72))))


def random(rng, shape, dtype):
    if np.dtype(dtype).kind in "iu":
        return random_bits(rng, shape, dtype)
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.thorough(but="avx2|avx512popcnt|neon-|^avx512-integers|avxvnni-integers")
@pytest.mark.parametrize(
    "types",
    [["fff", "ddd", "eee"], ["bbi", "BBi", "bBi", "Bbi", "hiq"]],
    ids=["floats", "integers"],
)
def test_mad_gives_the_ascending_chain(instruction_set, types, rng):
    for (first, second), ((m, n, k), corner) in itertools.product(LAYOUT_PAIRS, SIZES_AND_CORNERS):
        inputs = [
            (
                arranged(random(rng, (m, k), a), first),
                arranged(random(rng, (k, n), b), second),
                random(rng, (m, n), c),
            )
            for a, b, c in types
        ]
        actual, expected = ([(*x, poisoned((m, n), x[2].dtype, second)) for x in inputs] for _ in range(2))
        products[1](actual, *corner)
        with jm.emulate("cpu", check=True):
            products[1](expected, *corner)
        for name, (*_, ours), (*_, theirs) in zip(types, actual, expected):
            assert_same(ours, theirs, f"{name}, {first} by {second} at {corner}")
            assert_margin_intact(ours)


@pytest.mark.thorough(but="^(?!avx512bf16|neonbf16)")
def test_matmul_spans_blocks_of_b_and_steps_of_k(instruction_set, rng):
    a, b = random_bits(rng, (29, 1030), np.int8), random_bits(rng, (1030, 601), np.int8)
    bias = random_bits(rng, 601, np.int16)
    expected = a.astype(float) @ b.astype(float) + bias
    for layout in "row-major", "column-major":
        actual = jm.matmul(a, arranged(b, layout), epilogue=lambda x, row, col: x + bias[col])
        assert_same(actual, expected)


@jm.kernel(scope="work_group")
def counts(a, b, both, differing):
    for d, op in (both, "and"), (differing, "xor"):
        acc = jm.fill(7, (24, 40), jm.int32)
        for k in range(0, a.shape[1], 1024):
            x, y = jm.load(a, (0, k), (24, 1024), use="a"), jm.load(b, (k, 0), (1024, 40), use="b")
            acc = jm.mad(x, y, acc, op=op)
        jm.store(d, (0, 0), acc)


@pytest.mark.thorough(but="^(?!avx512bf16|neon.)")
def test_population_counts(instruction_set, rng):
    for (first, second), k in zip(LAYOUT_PAIRS, (304, 299, 1)):
        a, b = random_bits(rng, (23, k), np.uint8), random_bits(rng, (k, 37), np.uint8)
        a[0], b[:, 0], b[:, 1] = 255, 255, 0  # the largest counts, which would overflow a byte
        both, differing = poisoned((23, 37), np.int32), poisoned((23, 37), np.int32)
        x = jm.Packed(arranged(a, first), jm.bit, (23, 8 * k))
        counts[1](x, jm.Packed(arranged(b, second), jm.bit, (8 * k, 37), axis=0), both, differing)
        assert_same(both, np.bitwise_count(a[:, :, None] & b).sum(1) + 7)
        assert_same(differing, np.bitwise_count(a[:, :, None] ^ b).sum(1) + 7)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("avx2", r"vpshufb.*ymm"),
        ("avx512", r"vpshufb.*zmm"),
        ("avx512popcnt", r"vpopcntd.*zmm"),
        ("neon", r"cnt.*16b"),
    ],
)
def test_population_counts_use_the_vector_instruction(monkeypatch, name, pattern):
    monkeypatch.setenv("JOINTMATRIX_CPU", name)
    bits, out = jm.Packed(np.zeros((8, 8), np.uint8), jm.bit, (8, 64)), np.zeros((8, 8), np.int32)
    asm = counts.compile(bits, bits.T, out, out, target="cpu").asm
    assert len(re.findall(pattern, asm)) >= 24


def test_products_that_are_skipped_still_clear_a_negative_zero():
    @jm.kernel
    def product(a, b, d):
        x, y = jm.load(a, (0, 0), (8, 16), use="a"), jm.load(b, (0, 0), (16, 8), use="b")
        jm.store(d, (0, 0), jm.mad(x, y, jm.fill(-0.0, (8, 8), jm.float32)))

    for k, expected in (16, -0.0), (15, 0.0), (0, 0.0):
        d = poisoned((8, 8), np.float32)
        product[1](np.full((8, k), -0.0, np.float32), np.ones((k, 8), np.float32), d)
        assert_same(d, expected)


@pytest.mark.parametrize(
    ("name", "floats", "integers"),
    [
        ("avx2", r"vfmadd231ps.*ymm", r"vpmaddwd.*ymm"),
        ("avxvnni", r"vfmadd231ps.*ymm", r"vpdpbusd.*ymm"),
        ("avx512", r"vfmadd231ps.*zmm", r"vpmaddwd.*zmm"),
        ("avx512vnni", r"vfmadd231ps.*zmm", r"vpdpbusd.*zmm"),
        ("neon", r"fmla.*4s", r"\bmla.*4s"),
    ],
)
def test_assembly_has_the_vector_instructions(monkeypatch, name, floats, integers):
    @jm.kernel(subgroups=2)
    def mixed(x, y, out):
        totals = []
        for array, dtype in (x, jm.float32), (y, jm.int32):
            a, b = jm.load(array, (0, 0), (24, 32), use="a"), jm.load(array, (0, 0), (32, 32), use="b")
            totals.append(jm.mad(a, b, jm.fill(0, (24, 32), dtype)))
        jm.barrier()
        jm.store(out, (0, 0), jm.convert(jm.erf(totals[0]) + totals[1], jm.bfloat16))

    monkeypatch.setenv("JOINTMATRIX_CPU", name)
    asm = mixed.compile(*(np.zeros((8, 8), dtype) for dtype in "ebe"), target="cpu").asm
    assert re.search(floats, asm) and re.search(integers, asm)
    called = set(re.findall(r"^\s+(?:callq|bl)\s+_?([a-z_]\w*)", asm, re.MULTILINE))
    assert called <= {
        "read",
        "write",
        "multiply_block",
        "sum_excess",
        "subgroup",
        "memset",
        "memcpy",
        "memmove",
    }


def test_code_does_not_grow_with_the_matrices():
    @jm.kernel
    def product(x, side: jm.Const):
        a, b = jm.load(x, (0, 0), (side, side), use="a"), jm.load(x, (0, 0), (side, side), use="b")
        c = jm.mad(a, b, jm.fill(0, (side, side), jm.float32))
        jm.store(x, (0, 0), c - jm.reduce(c, "max", 1))

    small, large = (
        len(product.compile(np.zeros((8, 8), "f"), side, target="cpu").llvm) for side in (32, 256)
    )
    assert large < 1.3 * small


@pytest.mark.parametrize(("permitted", "name"), [(True, "amx"), (False, "avx512popcnt")])
def test_amx_is_chosen_only_if_linux_permits(monkeypatch, permitted, name):
    monkeypatch.delenv("JOINTMATRIX_CPU", raising=False)
    monkeypatch.setattr(isa, "host", lambda: ("x86_64", frozenset(isa.AMX.needs)))
    monkeypatch.setattr(isa, "_may_use_tiles", lambda: permitted)
    assert isa.selected().name == name


def test_a_processor_without_the_features_is_refused(monkeypatch):
    @jm.kernel
    def unheard_of(x):
        x[0] = 24601

    monkeypatch.delenv("JOINTMATRIX_CPU", raising=False)
    monkeypatch.setattr(isa, "host", lambda: ("x86_64", frozenset(isa.AVX2.needs) - {"fma", "f16c"}))
    with pytest.raises(jm.DeviceError, match="lacks fma, f16c"):
        unheard_of[1](np.zeros(1))
    monkeypatch.setenv("JOINTMATRIX_CPU", "neon")
    with pytest.raises(jm.DeviceError, match="lacks the aarch64 architecture"):
        unheard_of[1](np.zeros(1))
    monkeypatch.setenv("JOINTMATRIX_CPU", "sse2")
    with pytest.raises(ValueError, match=r"'sse2'.*avx2"):
        unheard_of[1](np.zeros(1))
