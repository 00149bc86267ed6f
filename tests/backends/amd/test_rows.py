"""The 14 rows, and the products that stand in for other types."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from harness.backend import CHIPS
from harness.mfma import INSTRUCTIONS
from support import (
    BACKENDS,
    LAYOUTS,
    arranged,
    assert_margin_intact,
    assert_same,
    poisoned,
    random_bits,
    whole_numbers,
)

import jointmatrix as jm
from jointmatrix.backends.amd.lowering import AmdLowering

ROWS = [pytest.param(chip, row, id=f"{chip}-{row.name}") for chip in CHIPS for row in jm.instructions(chip)]


def formulas(chip):
    return {mfma.mnemonic(chip): mfma for mfma in INSTRUCTIONS[chip].values()}


def named(chip, name):
    return next(row for row in jm.instructions(chip) if row.name == name)


@pytest.mark.parametrize("chip", CHIPS)
def test_rows_and_harness_have_the_layouts_of_amds_calculator(chip):
    if "JOINTMATRIX_TEST_DATA" not in os.environ:
        pytest.skip("needs amd_layouts.json in the folder JOINTMATRIX_TEST_DATA")
    tables = json.loads(Path(os.environ["JOINTMATRIX_TEST_DATA"], "amd_layouts.json").read_text())[chip]
    assert [row.name for row in jm.instructions(chip)] == [*tables]
    for name, table in tables.items():
        for operand in "ABD":
            assert named(chip, name).layout(operand.lower()).tolist() == table[operand], (name, operand)
            assert formulas(chip)[name].layout(operand).tolist() == table[operand], (name, operand)


@jm.kernel(subgroups=4)
def quarters(a, b, c, d, row: jm.Const, variant: jm.Const):
    """Each sub-group makes a quarter of `d`. A new `variant` is compiled anew."""
    top, left = jm.subgroup_id() // 2 * row.m, jm.subgroup_id() % 2 * row.n
    sums = jm.load(c, (top, left), (row.m, row.n))
    for k in range(0, a.shape[1], row.k):
        x, y = jm.load(a, (top, k), (row.m, row.k), use="a"), jm.load(b, (k, left), (row.k, row.n), use="b")
        sums = jm.mad(x, y, sums, instruction=row)
    jm.store(d, (top, left), sums)


def problem(rng, row):
    draw = whole_numbers if row.c.is_float else random_bits
    m, n, k = 2 * row.m, 2 * row.n, 3 * row.k
    a, b, c = draw(rng, (m, k), row.a), draw(rng, (k, n), row.b), draw(rng, (m, n), row.c)
    return a, b, c, (a.astype(np.float64) @ b.astype(np.float64) + c).astype(np.int64)


@pytest.mark.parametrize(("chip", "row"), ROWS)
def test_each_row_in_each_layout_with_four_subgroups(rng, chip, row):
    a, b, c, expected = problem(rng, row)
    for first, second in np.ndindex(len(LAYOUTS), len(LAYOUTS)):
        layouts = [LAYOUTS[index % len(LAYOUTS)] for index in (first, second, first + second, first - second)]
        d = poisoned(c.shape, row.d, layouts[3])
        BACKENDS[chip].run(quarters, 1, *map(arranged, (a, b, c), layouts), d, row, None)
        assert_same(d, expected, f"the product with A, B, C, D {layouts}")
        assert_margin_intact(d)
    code = quarters.compile(a, b, c, d, row, None, target=chip)
    assert f"\t{row.name} " in code.asm
    assert "bpermute" not in code.llvm, "no operand needs to change lanes"


@pytest.mark.parametrize("operand", "abd")
def test_the_harness_sees_two_lanes_swapped_in_a_layout(monkeypatch, rng, operand):
    row, origin = named("gfx90a", "v_mfma_f32_16x16x16f16"), AmdLowering.origin

    def swapped(self, layout):
        lane = self.lane
        if layout is row._operands[operand].layout:
            either = self.code.compare("eq", lane, 5) | self.code.compare("eq", lane, 38)
            self.lane = self.code.select(either, lane ^ 5 ^ 38, lane)
        position, self.lane = origin(self, layout), lane
        return position

    monkeypatch.setattr(AmdLowering, "origin", swapped)
    a, b, c, expected = problem(rng, row)
    d = poisoned(c.shape, row.d)
    BACKENDS["gfx90a"].run(quarters, 1, a, b, c, d, row, operand)
    assert 0 < np.mean(d != expected) < 0.2


@jm.kernel
def product(a, b, c, d, k: jm.Const, dtype: jm.Const, saturate: jm.Const, row: jm.Const):
    x, y = jm.load(a, (0, 0), (16, k), use="a", dtype=dtype), jm.load(b, (0, 0), (k, 16), "b", dtype)
    jm.store(d, (0, 0), jm.mad(x, y, jm.load(c, (0, 0), (16, 16)), saturate=saturate, instruction=row))


@pytest.mark.thorough(but="float16-float32|tf32-float32-gfx942|float32-float32-gfx90a|uint8-int32-gfx90a")
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("factor", "total"),
    [
        (jm.float16, jm.float32),
        (jm.float16, jm.float16),
        (jm.bfloat16, jm.float32),
        (jm.tf32, jm.float32),
        (jm.float32, jm.float32),
        (jm.uint8, jm.int32),
    ],
    ids=str,
)
def test_each_type_uses_mfma_and_gives_the_emulators_bits(rng, chip, factor, total):
    def draw(shape, dtype):
        if not dtype.is_float:
            return random_bits(rng, shape, dtype)
        return np.ldexp(rng.standard_normal(shape), rng.integers(-16, 4, shape)).astype(dtype.numpy)

    args = draw((16, 40), factor), draw((40, 16), factor), draw((16, 16), total)
    d, expected, options = poisoned((16, 16), total), poisoned((16, 16), total), (40, factor, False, None)
    BACKENDS[chip].run(product, 1, *args, d, *options)
    with jm.emulate(chip):
        product[1](*args, expected, *options)
    assert_same(d, expected)
    assert "llvm.amdgcn.mfma" in product.compile(*args, d, *options, target=chip).llvm


@pytest.mark.parametrize("chip", CHIPS)
def test_a_pinned_row_saturates_after_each_step(rng, chip):
    row = jm.instructions(chip)[1]
    a, b = random_bits(rng, (16, 64), np.int8), random_bits(rng, (64, 16), np.int8)
    expected = c = (2**31 - 1 - rng.integers(0, 20000, (16, 16))).astype(np.int32)
    for k in range(0, 64, row.k):
        expected = np.minimum(expected + a[:, k : k + row.k] @ b[k : k + row.k].astype(np.int64), 2**31 - 1)
    d = poisoned(c.shape, np.int32)
    BACKENDS[chip].run(product, 1, a, b, c, d, 64, None, True, row)
    assert_same(d, expected)
    assert (d != np.minimum(c + a @ b.astype(np.int64), 2**31 - 1)).any()
