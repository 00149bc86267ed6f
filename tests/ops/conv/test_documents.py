"""The tables of each type's bits and instructions against the code, and the example of stuck bits."""

import os
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness.instructions import FAMILIES

import jointmatrix as jm
from jointmatrix.dtypes import as_dtype, unsigned
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import TARGETS
from jointmatrix.language.product import TF32_BITS
from jointmatrix.ops.common.hooks import step_length
from jointmatrix.ops.common.types import Wanted, choose_types

ROOT = Path(__file__).parents[3]


def table(second_heading):
    """{type: {heading: cell}}."""
    page = "\n".join(
        (ROOT / "docs" / name).read_text() for name in ("guide/bits.md", "internals/instructions.md")
    )
    lines = page[page.index(f"| Type | {second_heading} |") :].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert len(rows) == 7
    return {as_dtype(row[0]): dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def sum_type(dtype):
    return choose_types(dtype, dtype, 1, None, False, False, Wanted()).acc


def test_the_table_of_bits():
    for dtype, row in table("Width").items():
        top, fields = dtype.bits - 1, ["none", "none"]
        if dtype.is_float:
            fraction = ml_dtypes.finfo(dtype.numpy).nmant
            lowest = (TF32_BITS & -TF32_BITS).bit_length() - 1 if dtype is jm.tf32 else 0
            fields = [f"{top - 1} to {fraction}", f"{fraction - 1} to {lowest}"]
        sign = "none" if dtype.kind == "uint" else top
        assert [*row.values()] == [
            *map(str, (dtype.bits, unsigned(dtype.bits), sign, *fields, sum_type(dtype)))
        ]


def test_the_table_of_instructions():
    for dtype, row in table("sm_75").items():
        types = dtype, dtype, sum_type(dtype)
        wide = [x for x in jm.instructions("sm_90") if x.name.startswith("wgmma") and not x.sparse]
        assert row.pop("`wgmma` on sm_90") == next(
            (f"k{x.k}" for x in wide if (x.a, x.b, x.c) == types), "none"
        )
        cells = {target: cell for heading, cell in row.items() for target in heading.split(", ")}
        for family in "RDNA3", "RDNA4":
            cells |= dict.fromkeys((x for x in FAMILIES if FAMILIES[x] == family), cells.pop(family))
        assert {*cells, "cpu"} == {*TARGETS}
        for target, cell in cells.items():
            chosen = fastest(target, (32, 32, 32), types, max_k=step_length(dtype, dtype))
            assert cell in chosen.name if chosen else cell == "lanes", (dtype, target)


def test_the_stuck_bits_example(tmp_path):
    pytest.importorskip("skimage")
    example = runpy.run_path(str(ROOT / "examples/stuck_bits.py"))
    picture = tmp_path / "errors.png"
    label, errors = example["main"](picture, os.environ.get("JOINTMATRIX_RESNET"), chosen=slice(7, 8))
    assert 281 <= label <= 285 and picture.read_bytes().startswith(b"\x89PNG")
    for dtype, bits in (jm.float16, 7), (jm.bfloat16, 4), (jm.int8, 3):
        growth = errors[dtype][..., 1 : bits + 1] / errors[dtype][..., :bits]
        np.testing.assert_allclose(growth, 2, rtol=0.3)
