"""The instruction table agrees with the PTX ISA."""

import dataclasses
from itertools import product

import numpy as np
import pytest

import jointmatrix as jm
from jointmatrix.isa.arithmetic import Truncated, rule_of
from jointmatrix.isa.targets import TARGETS

CHIPS = [name for name in TARGETS if name.startswith("sm_")]
ROWS = {row.name: row for chip in CHIPS for row in jm.instructions(chip)}
MMA = "mma.sync.aligned."


def family(prefix):
    return [row for name, row in ROWS.items() if name.startswith(prefix)]


def names(chip, prefix=""):
    return [row.name for row in jm.instructions(chip) if row.name.startswith(prefix)]


@pytest.mark.parametrize("chip", CHIPS)
def test_the_wmma_rows_are_those_of_joint_matrix(chip):
    types = [f"{d}.f16.f16.{c}" for c, d in product(("f16", "f32"), repeat=2)]
    types += ["f32.bf16.bf16.f32", "s32.s8.s8.s32", "s32.u8.u8.s32"]
    expected = [f"wmma.{shape}.{x}" for shape in ("m16n16k16", "m8n32k16", "m32n8k16") for x in types]
    expected += ["wmma.m16n16k8.f32.tf32.tf32.f32", "wmma.m8n8k4.f64.f64.f64.f64"]
    assert len(expected) == 23
    expected += [f"wmma.m8n8k128.s32.b1.b1.s32.{op}" for op in ("xor", "and")]
    if chip == "sm_75":
        expected = [name for name in expected if not {"bf16", "tf32", "f64", "and"} & set(name.split("."))]
    assert sorted(names(chip, "wmma.")) == sorted(expected)


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        (MMA + "m16n8k8.row.col.f32.f16.f16.f32", 75, 120),
        (MMA + "m16n8k16.row.col.f16.f16.f16.f16", 80, 120),
        (MMA + "m16n8k8.row.col.f32.bf16.bf16.f32", 80, 120),
        (MMA + "m16n8k4.row.col.f32.tf32.tf32.f32", 80, 120),
        (MMA + "m8n8k4.row.col.f64.f64.f64.f64", 80, 120),
        (MMA + "m16n8k4.row.col.f64.f64.f64.f64", 90, 120),
        (MMA + "m16n8k16.row.col.f64.f64.f64.f64", 90, 120),
        (MMA + "m8n8k16.row.col.satfinite.s32.u8.s8.s32", 75, 120),
        (MMA + "m16n8k32.row.col.s32.s8.s8.s32", 80, 120),
        ("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16", 90, 90),
        (MMA + "m8n8k128.row.col.s32.b1.b1.s32.xor.popc", 75, 120),
        (MMA + "m8n8k128.row.col.s32.b1.b1.s32.and.popc", 80, 120),
        (MMA + "m8n8k32.row.col.s32.s4.u4.s32", 75, 120),
        ("mma.sp.sync.aligned.m16n8k128.row.col.satfinite.s32.u4.s4.s32", 80, 120),
        ("wgmma.mma_async.sync.aligned.m64n256k256.s32.b1.b1.and.popc", 90, 90),
        ("wgmma.mma_async.sp.sync.aligned.m64n8k64.s32.s8.s8", 90, 90),
        (MMA + "m16n8k32.row.col.f32.e4m3.e5m2.f32", 89, 120),
        ("wgmma.mma_async.sp.sync.aligned.m64n40k64.f32.e5m2.e4m3", 90, 90),
    ],
)
def test_first_and_last_chips(name, first, last):
    assert [chip for chip in CHIPS if name in names(chip)] == [
        c for c in CHIPS if first <= int(c[3:]) <= last
    ]


@pytest.mark.parametrize(
    ("chip", "emulated"),
    [
        ("sm_75", set()),
        ("sm_89", set()),
        ("sm_90", {"int4", "uint4", "xor"}),
        ("sm_120", {"int4", "uint4", "xor", "and"}),
    ],
)
def test_rows_say_whether_the_chip_emulates_them(chip, emulated):
    for row in jm.instructions(chip):
        is_rewritten = chip == "sm_90" and row.a.is_float8 and row.name.startswith(MMA)
        assert row.native == (not {row.a.name, row.op} & emulated and not is_rewritten), row.name


def test_names_are_unique_and_give_the_shape():
    for chip in CHIPS:
        assert len(set(names(chip))) == len(names(chip))
    for name, row in ROWS.items():
        assert f".m{row.m}n{row.n}k{row.k}." in name
        assert row.saturate == ("satfinite" in name)


def test_integer_wgmma_has_fewer_widths():
    widths = {
        dtype: [r.n for r in family("wgmma.mma_async.sync") if r.a is r.b is dtype]
        for dtype in (jm.float16, jm.int8)
    }
    assert widths == {jm.float16: list(range(8, 257, 8)), jm.int8: [8, 16, 24, *range(32, 257, 16)]}


def test_the_cpu_has_no_rows_and_an_unknown_target_is_refused():
    assert jm.instructions("cpu") == ()
    with pytest.raises(ValueError, match=r"sm_70.*sm_75"):
        jm.instructions("sm_70")


def test_rows_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        jm.instructions("sm_80")[0].m = 1


def test_each_layout_holds_each_element_once():
    for row in ROWS.values():
        in_warpgroup = row.name.startswith("wgmma.")
        shapes = {"a": (row.m, row.k >> row.sparse), "b": (row.k, row.n), "d": (row.m, row.n)}
        for operand in "ad" if in_warpgroup else "abd":
            layout, shape = row.layout(operand), shapes[operand]
            assert len(layout) == (128 if in_warpgroup else 32)
            places = np.ravel_multi_index(tuple(layout.reshape(-1, 2).T), shape)
            assert np.array_equal(np.sort(places), np.arange(shape[0] * shape[1])), (row.name, operand)


def test_wgmma_holds_no_b_in_registers():
    with pytest.raises(ValueError, match="'a', 'd' in registers, not 'b'"):
        family("wgmma.")[0].layout("b")


# The PTX ISA's "Matrix Fragments" sections, by the bits of an element. Each gives (row, col) for element i
# of the lane with groupID g and threadID_in_group t. A smaller shape has the first elements of a larger one.
PTX_A = {
    1: lambda g, t, i: (g + 8 * (32 <= i < 64 or i >= 96), 32 * t + (i & 31) + 128 * (i >= 64)),
    4: lambda g, t, i: (g + 8 * (8 <= i < 16 or i >= 24), 8 * t + (i & 7) + 32 * (i >= 16)),
    8: lambda g, t, i: (g + 8 * (4 <= i < 8 or i >= 12), 4 * t + (i & 3) + 16 * (i >= 8)),
    16: lambda g, t, i: (g + 8 * (i in (2, 3, 6, 7)), 2 * t + (i & 1) + 8 * (i >= 4)),
    32: lambda g, t, i: (g + 8 * (i in (1, 3)), t + 4 * (i in (2, 3))),
    64: lambda g, t, i: (g + 8, 2 * i - 2 + t) if i % 2 else (g, 2 * i + t),
}
PTX_B = {
    1: lambda g, t, i: (32 * t + (i & 31) + 128 * (i >= 32), g),
    4: lambda g, t, i: (8 * t + (i & 7) + 32 * (i >= 8), g),
    8: lambda g, t, i: (4 * t + (i & 3) + 16 * (i >= 4), g),
    16: lambda g, t, i: (2 * t + (i & 1) + 8 * (i >= 2), g),
    32: lambda g, t, i: (t + 4 * (i == 1), g),
    64: lambda g, t, i: (t + 4 * i, g),
}


def ptx_d(g, t, i):
    return g + 8 * (i >> 1 & 1), 8 * (i >> 2) + 2 * t + (i & 1)


def fragment(formula, elements, warps=1):
    """Each warp of a warpgroup has the next 16 rows."""
    warp = np.array(
        [[formula(lane >> 2, lane % 4, i) for i in range(elements // warps // 32)] for lane in range(32)]
    )
    return np.concatenate([warp + np.array([16 * w, 0]) for w in range(warps)])


@pytest.mark.parametrize("row", family(MMA), ids=lambda row: row.name.removeprefix(MMA))
def test_mma_layouts_are_the_ptx_formulas(row):
    np.testing.assert_array_equal(row.layout("a"), fragment(PTX_A[row.a.bits], row.m * row.k))
    np.testing.assert_array_equal(row.layout("b"), fragment(PTX_B[row.b.bits], row.k * row.n))
    np.testing.assert_array_equal(row.layout("d"), fragment(ptx_d, row.m * row.n))


def test_wgmma_layouts_are_the_ptx_formulas():
    for row in family("wgmma."):
        assert np.array_equal(
            row.layout("a"), fragment(PTX_A[row.a.bits], 64 * row.k >> row.sparse, warps=4)
        ), row.name
        assert np.array_equal(row.layout("d"), fragment(ptx_d, 64 * row.n, warps=4)), row.name


@pytest.mark.parametrize(
    ("chip", "name", "rule"),
    [
        ("sm_75", "wmma.m16n16k16.f16.f16.f16.f16", (8, 24, -20)),
        ("sm_80", MMA + "m16n8k16.row.col.f32.bf16.bf16.f32", (8, 24, -132)),
        ("sm_89", MMA + "m16n8k8.row.col.f32.tf32.tf32.f32", (4, 24, -132)),
        ("sm_90", MMA + "m16n8k16.row.col.f16.f16.f16.f16", (16, 25, -21)),
        ("sm_90", MMA + "m16n8k8.row.col.f32.f16.f16.f32", (8, 25, -133)),
        ("sm_90", MMA + "m16n8k8.row.col.f32.tf32.tf32.f32", (8, 25, -133)),
        ("sm_120", "wmma.m16n16k8.f32.tf32.tf32.f32", (4, 25, -133)),
    ],
)
def test_a_block_is_the_chips_or_the_machine_instructions_whichever_is_shorter(chip, name, rule):
    length, *bits = rule
    assert rule_of(ROWS[name], TARGETS[chip]) == Truncated(length, ROWS[name].c, *bits)
