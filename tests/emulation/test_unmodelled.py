"""Emulation gives a chip's bits or raises. It never guesses."""

import numpy as np
import pytest
from support import assert_same, random_bits, random_pattern, whole_numbers

import jointmatrix as jm


def operands(rng, dtype, sparse, draw=whole_numbers):
    a, b = draw(rng, (20, 72), dtype), draw(rng, (72, 24), dtype)
    a = np.where(random_pattern(rng, a.shape, dtype), a, np.zeros_like(a))
    return jm.compress(a) if sparse else a, b, a.astype(float) @ b.astype(float)


@pytest.mark.thorough(but="gfx942|gfx950-bfloat16|float8")
@pytest.mark.parametrize(
    ("target", "dtype", "sparse"),
    [
        ("gfx942", jm.float16, True),
        ("gfx950", jm.bfloat16, False),
        ("gfx950", jm.float32, False),
        ("gfx950", jm.float64, False),
        ("gfx1100", jm.float16, False),
        ("gfx1151", jm.bfloat16, False),
        ("gfx1201", jm.float16, False),
        ("gfx1201", jm.float8_e4m3fn, False),
        ("gfx1200", jm.bfloat16, True),
    ],
    ids=str,
)
def test_floats_raise_and_name_the_chips_with_a_model_but_can_be_checked(rng, target, dtype, sparse):
    a, b, expected = operands(rng, dtype, sparse)
    with jm.emulate(target), pytest.raises(jm.CompileError, match=f"for {target}: no model") as caught:
        jm.matmul(a, b)
    named = str(caught.value).partition("have one are ")[2].partition(";")[0].split(", ")
    assert {"sm_90", "gfx90a"} <= {*named} and ("gfx942" in named) != sparse
    assert not {"gfx950", "gfx1100", "gfx1201"} & {*named}
    with jm.emulate(target, check=True):
        assert_same(jm.matmul(a, b), expected)


@pytest.mark.thorough(but="gfx942|gfx1100")
@pytest.mark.parametrize(
    ("target", "sparse"), [("gfx942", True), ("gfx950", False), ("gfx1100", False), ("gfx1201", True)]
)
def test_integers_are_exact(rng, target, sparse):
    a, b, expected = operands(rng, jm.uint8, sparse, random_bits)
    with jm.emulate(target):
        assert_same(jm.matmul(a, b), expected)


def test_a_product_of_fmas_needs_no_model(rng):
    a = rng.standard_normal((20, 72), np.float32)
    with jm.emulate("gfx1100"):
        emulated = jm.matmul(a, a.T)
    assert_same(emulated, jm.matmul(a, a.T))


@jm.kernel
def product(x, out, index):
    a, b = jm.load(x, (0, 0), (16, 16), use="a"), jm.load(x, (0, 0), (16, 16), use="b")
    jm.store(out, (0, 0), jm.mad(a, b, jm.fill(x[index, 0], (16, 16), jm.float32)))


def test_a_kernel_is_refused_at_its_line_before_it_writes_and_the_checker_finds_its_faults():
    x, out = np.ones((16, 16), np.float16), np.zeros((16, 16), np.float32)
    with (
        jm.emulate("RX 9070 XT"),
        pytest.raises(jm.CompileError, match=r"(?s)v_wmma_f32.*check=True.*jm\.mad"),
    ):
        product[1](x, out, 0)
    assert not out.any()
    with jm.emulate("gfx1201", check=True), pytest.raises(jm.KernelFault, match="out of range"):
        product[1](x, out, 16)
