"""Each chip's rows, and the products that stand in for other types."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from harness.backend import CHIPS
from harness.instructions import INSTRUCTIONS
from harness.tools import disassembly
from support import (
    BACKENDS,
    LAYOUTS,
    arranged,
    assert_margin_intact,
    assert_same,
    narrow_values,
    packed,
    poisoned,
    random_bits,
    random_pattern,
    whole_numbers,
)

import jointmatrix as jm
from jointmatrix.backends.amd.products import AmdProducts
from jointmatrix.isa.targets import TARGETS

ROWS = [pytest.param(chip, row, id=f"{chip}-{row.name}") for chip in CHIPS for row in jm.instructions(chip)]


def formulas(chip):
    return {product.mnemonic: product for product in INSTRUCTIONS[chip].values()}


def named(chip, name):
    return next(row for row in jm.instructions(chip) if row.name == name)


def dense_layout(row, operand):
    """In the calculator's form, where a sparse A and its indices "K" list the places of the dense matrix."""
    if operand == "K":
        places, count = row._operands["e"].positions(), 8
    else:
        places, count = row.layout(operand.lower()), 2 if row.sparse and operand == "A" else 1
    spread = places[:, :, None] * [1, count] + np.arange(count)[:, None] * [0, 1]
    return spread.reshape(len(places), -1, 2).tolist()


def like_in_the_calculator(name):
    """It gives one layout for all types of a width, and the data has only some of them."""
    as_int8 = re.sub(r"f32(.*)_[bf][fp]8_[bf][fp]8", r"i32\1_" + ("iu8" if "wmma" in name else "i8"), name)
    return [name, name.replace("bf16", "f16"), re.sub("[bf][fp]8", "fp8", name), as_int8]


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_rows_have_the_layouts_of_amds_calculator(chip):
    if "JOINTMATRIX_TEST_DATA" not in os.environ:
        pytest.skip("needs amd_layouts.json and amd_more_layouts.json in the folder JOINTMATRIX_TEST_DATA")
    tables = {}
    for file in "amd_layouts.json", "amd_more_layouts.json":
        tables |= json.loads(Path(os.environ["JOINTMATRIX_TEST_DATA"], file).read_text()).get(chip, {})
    for row in jm.instructions(chip):
        table = next(tables[name] for name in like_in_the_calculator(row.name) if name in tables)
        for operand, places in table.items():
            assert dense_layout(row, operand) == places, (row.name, operand)


@pytest.mark.parametrize("chip", [name for name, target in TARGETS.items() if target.vendor == "amd"])
def test_rows_and_harness_have_the_same_layouts(chip):
    products = formulas(chip)
    for row in jm.instructions(chip):
        product = products.pop(row.name)
        for operand in "ABD" + "K" * row.sparse:
            assert dense_layout(row, operand) == product.layout(operand.replace("K", "A")).tolist(), row.name
    assert all("16x16x4" in name for name in products), "only float32's instruction has no public row"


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
    """A function that lays the operands out, and the result."""
    draw = whole_numbers if row.c.is_float else narrow_values if row.a.bits == 4 else random_bits
    m, n, k = 2 * row.m, 2 * row.n, 3 * row.k
    a, b = draw(rng, (m, k), row.a), draw(rng, (k, n), row.b)
    c = (whole_numbers if row.c.is_float else random_bits)(rng, (m, n), row.c)
    if row.sparse:
        keep = random_pattern(rng, a.shape, row.a)
        a = np.where(keep, a, np.zeros_like(a))
        assert len(np.unique(keep.reshape(-1, 4), axis=0)) == 6

    def operands(layouts=("row-major",) * 3):
        if row.a.bits == 4:
            return packed(a, row.a, 1, layouts[0]), packed(b, row.b, 0, layouts[1]), arranged(c, layouts[2])
        x, *others = map(arranged, (a, b, c), layouts)
        return jm.compress(x, row.a, keep) if row.sparse else x, *others

    return operands, (a.astype(np.float64) @ b.astype(np.float64) + c).astype(np.int64)


@pytest.mark.thorough(
    but="gfx90a.*(16x16x16|f64)|gfx942.*(32x32x16_i8|32x32x8_f16|smfmac_(i32_16|f32_32x32x16_bf)|x32_fp8_bf8)"
    "|gfx950-v_mfma_f32_16x16x32_bf16|gfx1100.*(_f16|iu4)|gfx1201.*(16_iu8|swmmac.*_f16)"
)
@pytest.mark.parametrize(("chip", "row"), ROWS)
def test_each_row_in_each_layout_with_four_subgroups(rng, tmp_path, chip, row):
    operands, expected = problem(rng, row)
    for first, second in np.ndindex(len(LAYOUTS), len(LAYOUTS)):
        layouts = [LAYOUTS[index % len(LAYOUTS)] for index in (first, second, first + second, first - second)]
        d = poisoned(expected.shape, row.d, layouts[3])
        BACKENDS[chip].run(quarters, 1, *operands(layouts), d, row, None)
        assert_same(d, expected, f"the product with A, B, C, D {layouts}")
        assert_margin_intact(d)
    code = quarters.compile(*operands(), d, row, None, target=chip)
    assert f"\t{row.name} " in code.asm
    assert "bpermute" not in code.llvm, "no operand needs to change lanes"
    if listing := disassembly(code.binary, chip, tmp_path):
        assert f"\t{row.name} " in listing


SWAPS = [
    ("gfx90a", "v_mfma_f32_16x16x16f16", "abd"),
    ("gfx942", "v_smfmac_f32_16x16x32_f16", "abde"),
    ("gfx950", "v_mfma_i32_16x16x64_i8", "abd"),
    ("gfx1100", "v_wmma_i32_16x16x16_iu8", "abd"),
    ("gfx1201", "v_wmma_f32_16x16x16_f16", "abd"),
    ("gfx1201", "v_swmmac_i32_16x16x32_iu8", "abde"),
]


@pytest.mark.thorough(but="gfx90a|gfx942.*-e|gfx1100.*-a")
@pytest.mark.parametrize(("chip", "name", "operand"), [(*x[:2], operand) for x in SWAPS for operand in x[2]])
def test_the_harness_sees_two_lanes_swapped_in_a_layout(monkeypatch, rng, chip, name, operand):
    row, issue = named(chip, name), AmdProducts.issue

    def swapped(self, row, *operands):
        def swap(elements):
            either = self.code.compare("eq", self.gpu.lane, 5) | self.code.compare("eq", self.gpu.lane, 22)
            return [
                self.gpu.shuffle(x, self.code.select(either, self.gpu.lane ^ 5 ^ 22, self.gpu.lane))
                for x in elements
            ]

        d = issue(self, row, *(swap(x) if which == operand else x for x, which in zip(operands, "abce")))
        return swap(d) if operand == "d" else d

    monkeypatch.setattr(AmdProducts, "issue", swapped)
    operands, expected = problem(rng, row)
    d = poisoned(expected.shape, row.d)
    BACKENDS[chip].run(quarters, 1, *operands(), d, row, operand)
    assert 0 < np.mean(d != expected) < 0.2


@jm.kernel
def product(a, b, c, d, k: jm.Const, dtype: jm.Const, saturate: jm.Const, row: jm.Const):
    x, y = jm.load(a, (0, 0), (16, k), use="a", dtype=dtype), jm.load(b, (0, 0), (k, 16), "b", dtype)
    jm.store(d, (0, 0), jm.mad(x, y, jm.load(c, (0, 0), (16, 16)), saturate=saturate, instruction=row))


@pytest.mark.thorough(
    but="^float16-float32-gfx9[04]|tf32-float32-gfx942|float32-float32-gfx90a|uint8-int32-gfx(90a|1100)"
)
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
def test_each_type_uses_the_matrix_cores_and_gives_the_checkers_bits(rng, chip, factor, total):
    def draw(shape, dtype):
        if not dtype.is_float:
            return random_bits(rng, shape, dtype)
        return np.ldexp(rng.standard_normal(shape), rng.integers(-16, 4, shape)).astype(dtype.numpy)

    args = draw((16, 40), factor), draw((40, 16), factor), draw((16, 16), total)
    d, expected, options = poisoned((16, 16), total), poisoned((16, 16), total), (40, factor, False, None)
    BACKENDS[chip].run(product, 1, *args, d, *options)
    with jm.emulate(chip, check=True):
        product[1](*args, expected, *options)
    assert_same(d, expected)
    llvm = product.compile(*args, d, *options, target=chip).llvm
    assert bool(re.search("amdgcn.(mfma|wmma)", llvm)) == (factor.bits < 19 or chip.startswith("gfx9"))


@pytest.mark.thorough(but="gfx942|gfx1201")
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


@pytest.mark.parametrize(
    ("chip", "owner", "name"),
    [
        ("gfx90a", "gfx942", "v_smfmac_f32_16x16x32_f16"),
        ("gfx942", "gfx950", "v_mfma_f32_16x16x32_f16"),
        ("gfx950", "gfx1100", "v_wmma_f32_16x16x16_f16"),
        ("gfx1151", "gfx1201", "v_swmmac_f32_16x16x32_f16"),
        ("gfx1200", "gfx942", "v_mfma_f32_16x16x16_f16"),
        ("sm_90", "gfx1201", "v_wmma_f32_16x16x16_f16"),
    ],
)
def test_another_chips_instruction_is_refused(rng, chip, owner, name):
    row = named(owner, name)
    operands = problem(rng, row)[0]()
    with pytest.raises(jm.CompileError, match=f"{chip} has no instruction '{name}'"):
        quarters.compile(*operands, operands[2], row, None, target=chip)


def test_a_row_that_two_families_name_alike_takes_the_targets_form(rng):
    row = named("gfx1100", "v_wmma_f32_16x16x16_f16")
    operands, expected = problem(rng, row)
    BACKENDS["gfx1200"].run(quarters, 1, *operands(), d := poisoned(expected.shape, row.d), row, None)
    assert_same(d, expected)
