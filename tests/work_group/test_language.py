"""The scope's rules, `tiles`, masks, the report and the warning."""

import re
import warnings

import numpy as np
import pytest
from support import assert_same, run_cell, whole_numbers

import jointmatrix as jm
from jointmatrix import ir
from jointmatrix.ir.verifier import Malformed, verify


@jm.kernel(scope="work_group")
def linear(x, w, out, m: jm.Const = 128, n: jm.Const = 128, depth: jm.Const = 64):
    for row, col in jm.tiles(out.shape, (m, n)):
        acc = jm.fill(0, (m, n), jm.float32)
        for k in range(0, x.shape[1], depth):
            a = jm.load(x, (row, k), (m, depth), use="a")
            acc = jm.mad(a, jm.load(w.T, (k, col), (depth, n), use="b"), acc)
        jm.store(out, (row, col), acc)


def halves(*shape):
    return np.zeros(shape, np.float16)


@pytest.mark.parametrize(
    "statement",
    ["jm.subgroup_id()", "jm.shared(8, jm.int32)", "jm.barrier()", "jm.parallel(4)", "jm.copy(x, x, (0, 0))"],
)
def test_what_the_compiler_chooses_cannot_be_written(statement):
    kernel = run_cell(f"@jm.kernel(scope='work_group')\ndef f(x):\n    {statement}")["f"]
    with pytest.raises(
        jm.CompileError, match=r"cannot stand in a kernel with scope='work_group'.*; "
    ) as error:
        kernel[1](halves(8, 8))
    assert error.value.location.line == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scope": "block"}, "scope must be"),
        ({"scope": "work_group", "subgroups": 4}, "leave out subgroups"),
        ({"scope": "work_group", "stages": 0}, "positive integer"),
        ({"stages": 2}, "is for scope='work_group'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jm.kernel(**options)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        ("for i, j in jm.tiles(x.shape, (8, 8, 8)): pass", "a tile of no more axes"),
        ("for i, j in jm.tiles(x.shape, (0, 8)): pass", "from 1 to"),
        ("for i, j in jm.tiles(x.shape, x.shape): pass", "known at compile time"),
        (
            "for i in jm.tiles((4,), (1,)):\n        for j in jm.tiles((4,), (1,)): pass",
            "only one runs each turn",
        ),
    ],
)
def test_bad_tiles(loop, message):
    with pytest.raises(jm.CompileError, match=message):
        run_cell(f"@jm.kernel(scope='work_group')\ndef f(x):\n    {loop}")["f"][1](halves(8, 8))


@jm.kernel(scope="work_group")
def count_tiles(counts, rows, cols, uneven: jm.Const):
    for batch, row, col in jm.tiles((counts.shape[0], rows, cols), (3, 5)):
        for _ in range(1 + row * uneven):
            jm.atomic_add(counts, (batch, row // 3, col // 5), 1 + row % 3 + col % 5)


@pytest.mark.parametrize("uneven", [False, True])
def test_each_tile_is_taken_once_whatever_the_grid(uneven):
    for grid in 1, 2, 7, 64, 1000, (3, 2, 5), jm.persistent:
        for rows, cols in (1, 1), (52, 11), (100, 5), (0, 7), (-4, 7):
            counts = np.zeros((3, jm.cdiv(max(rows, 0), 3), jm.cdiv(cols, 5)), np.int32)
            count_tiles[grid](counts, rows, cols, uneven)
            assert_same(counts, 1 + 3 * uneven * np.arange(counts.shape[1])[:, None])


MASKS = [
    "v if at + j < n else -1",
    "-1 if at + j > n + i else v",
    "v if at + j <= n + i and n + i - at - j < 100 else -1",
    "v if 2 * i - j >= at or j < min(n, x.shape[1]) - 64 else -1",
    "v if not (-j > at - n) else -1",
]


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_skipped_only_where_it_changes_nothing(mask):
    source = f"""
    @jm.kernel(scope="work_group")
    def f(x, out, at, n):
        jm.store(out, (0, 0), jm.apply(lambda v, i, j: {mask}, jm.load(x, (0, 0), (64, 64)), coords=True))
    """
    kernel, x = run_cell(source)["f"], np.ones((64, 200), np.int32)
    assert re.search(r"= if\(", kernel.compile(x, x.copy(), 0, 0, target="sm_80").ir)
    for at, n in (
        (0, 64),
        (1, 64),
        (0, 63),
        (-200, 0),
        (70, 3),
        (2**63 - 9, 2**63 - 1),
        (-(2**63), 5),
        (0, 200),
    ):
        results = [np.zeros((64, 64), np.int32) for _ in range(2)]
        for out, target in zip(results, ("cpu", "sm_80")):
            with jm.emulate(target, check=True):
                kernel[1](x, out, at, n)
        assert_same(*results, what=f"at {at}, n {n}")


def test_the_report_names_each_loads_line_path_and_reason():
    x, first = halves(256, 272), linear._function.__code__.co_firstlineno
    report = linear.compile(x, x, halves(256, 256), target="sm_90").report
    assert [(x.line - first, x.path, x.reason) for x in report.loads] == [(5, "TMA", None), (6, "TMA", None)]
    assert report.subgroups == 12 and report.stages > 3 and report.shared_bytes > report.stages * 32768
    report = linear.compile(x[:, 1:], x, halves(256, 256), target="sm_90").report
    assert "16 bytes" in report.loads[0].reason and f"line {first + 5}" in report.loads[1].reason
    assert re.search(rf"subgroups +8\n.*line {first + 5} +copied ahead: its array", str(report), re.S)
    assert "overlaps" in linear.compile(x, x.copy(), x[:, :256], target="sm_90").report.loads[0].reason


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_stages_is_a_hint_that_changes_no_bit(target, stages, rng):
    kernel = jm.kernel(scope="work_group", stages=stages)(linear._function)
    x, w, out = (
        whole_numbers(rng, (64, 264), np.float16),
        whole_numbers(rng, (40, 264), np.float16),
        halves(64, 40),
    )
    assert kernel.compile(x, w, out, 64, 64, target=target).report.stages == stages
    with jm.emulate(target, check=True):
        kernel[1](x, w, out, 64, 64)
    assert_same(out, x.astype(float) @ w.T)


def test_a_deep_tile_is_cut_into_stages_that_fit(rng):
    x, w, out = (
        whole_numbers(rng, (64, 1100), np.float16),
        whole_numbers(rng, (40, 1100), np.float16),
        halves(64, 40),
    )
    with jm.emulate("sm_75", check=True):
        linear[1](x, w, out, 128, 256, 1024)
    assert_same(out, x.astype(float) @ w.T)


@jm.kernel(scope="work_group")
def many_shapes(arrays, out, side: jm.Const):
    """No two of these tiles can share their room, and none is deep enough to cut."""
    for x in arrays:
        for cols in side, side * 3 // 4:
            b = jm.load(x, (0, 0), (8, cols), use="b")
            jm.store(out, (0, 0), jm.mad(jm.fill(1, (8, 8), x.dtype, "a"), b, jm.fill(0, (8, cols), x.dtype)))


def test_tiles_that_are_too_large_name_the_bytes_the_limit_and_one_that_fits():
    arrays, out = [np.zeros((8, 256), dtype) for dtype in (np.float64, np.int64, np.uint64)], halves(8, 256)
    message = r"needs 86,016 bytes.*sm_75 has 65,536.*\(8, 256\) tile is \(8, 128\)\n.*\n +b = jm.load"
    with jm.emulate("sm_75"), pytest.raises(jm.CompileError, match=message):
        many_shapes[1](arrays, out, 256)
    with jm.emulate("sm_75", check=True):
        many_shapes[1](arrays, out, 128)


@jm.kernel
def band(x, w, out, rows: jm.Const):
    a, b = jm.load(x, (0, 0), (rows, 128), use="a"), jm.load(w, (0, 0), (128, 128), use="b")
    jm.store(out, (0, 0), jm.mad(a, b, jm.fill(0, (rows, 128), jm.float32)))


@pytest.mark.thorough(but="sm_90")
@pytest.mark.parametrize("target", ["sm_90", "sm_75", "gfx942"])
def test_a_sub_groups_wide_product_stays_in_registers(target):
    with warnings.catch_warnings(action="error"):
        report = band.compile(*(halves(128, 128) for _ in range(3)), 16, target=target).report
    assert report.local_bytes <= 4


def test_a_sub_groups_cut_product_is_right(backend, rng):
    x, w, out = (
        *(whole_numbers(rng, (n, 120), np.float16) for n in (13, 120)),
        np.zeros((13, 120), np.float32),
    )
    backend.run(band, 1, x, w, out, 16)
    assert_same(out, x.astype(float) @ w)


def test_a_matrix_in_local_memory_gives_one_warning_with_its_line():
    with pytest.warns(jm.PerformanceWarning, match="local memory") as caught:
        report = band.compile(*(halves(128, 128) for _ in range(3)), 128, target="sm_80").report
    assert len(caught) == 1 and report.local_bytes > 0
    assert (caught[0].filename, caught[0].lineno) == (__file__, band._function.__code__.co_firstlineno + 2)


def test_the_ir_prints_with_the_users_names_and_lines():
    text = linear.compile(halves(8, 8), halves(8, 8), halves(8, 8), target="sm_90").ir
    assert text.startswith("kernel linear(%x: array<?x?, float16>, %w:") and "%undefined" not in text
    assert re.search(rf"tma_load\(%\d+, %x, .*# line {linear._function.__code__.co_firstlineno + 5}\n", text)


@pytest.mark.parametrize("fault", ["out of scope", "defined twice", "mixes types", "changes the type"])
def test_the_verifier_finds_a_broken_program(fault):
    program = linear.compile(halves(8, 8), halves(8, 8), halves(8, 8), 16, 16, 16, target="sm_80")._program
    ops = [*verify(program).body.walk()]
    add, loop = (next(op for op in ops if op.name == name and op.results) for name in ("add", "for"))
    if fault == "out of scope":
        program.body.ops.reverse()
    elif fault == "defined twice":
        add.results = add.operands[:1]
    elif fault == "mixes types":
        add.operands[0].type = ir.Scalar(jm.int8)
    else:
        loop.results[0].type = ir.Scalar(jm.int8)
    with pytest.raises(Malformed, match=fault):
        verify(program)
