"""Slices of arrays, and `other=`."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import (
    BACKENDS,
    arranged,
    assert_margin_intact,
    assert_same,
    narrow_values,
    packed,
    poisoned,
    whole_numbers,
)

import jointmatrix as jm

EXPERTS = runpy.run_path(str(Path(__file__).parents[2] / "examples/experts.py"))
BOUNDS = np.array([(0, 40), (3, 17), (9, 9), (20, 5), (-7, 6), (31, 2**62), (-(2**63), 2**63 - 1), (50, 60)])


def clipped(a, b):
    return slice(max(a, 0), max(b, 0))


def tile_of(view, row, col, shape, other=0):
    padded = np.pad(view, 64, constant_values=other)
    return padded[64 + row : 64 + row + shape[0], 64 + col : 64 + col + shape[1]]


def windows(x, bounds, out, sizes):
    for n in range(bounds.shape[0]):
        a, b = bounds[n, 0], bounds[n, 1]
        view = x[a:b, 1, 2:][1:, :b]
        jm.store(out[n, :, a:b], (0, -1), jm.load(view, (-2, 0), (16, 24), other=-7))
        sizes[n, 0], sizes[n, 1] = view.shape


@pytest.mark.parametrize("scope", ["sub_group", "work_group"])
def test_a_slice_masks_loads_and_stores(scope, backend, rng):
    x = whole_numbers(rng, (37, 3, 29), np.float32)
    out, sizes = arranged(np.ones((len(BOUNDS), 16, 40), np.float32), "row-major"), np.zeros_like(BOUNDS)
    backend.run(jm.kernel(scope=scope)(windows), 1, x, BOUNDS, out, sizes)
    for n, (a, b) in enumerate(BOUNDS.tolist()):
        view, expected = x[clipped(a, b), 1, 2:][1:, clipped(0, b)], np.ones((16, 40))
        part = expected[:, clipped(a, b)][:, :23]
        part[...] = tile_of(view, -2, 0, (16, 24), -7)[:, 1 : 1 + part.shape[1]]
        assert_same(out[n], expected, f"[{a}:{b}]")
        assert tuple(sizes[n]) == view.shape
    assert_margin_intact(out)


@jm.kernel
def by_element(x, out):
    def last(_, i, j):
        part = x[i : i + j]
        return part[part.shape[0] - 1] + x[2:][i] if part.shape[0] else -1

    jm.store(out, (0, 0), jm.apply(last, jm.fill(0, (8, 8), jm.int32), coords=True))


def test_each_element_may_have_a_slice_of_its_own(backend):
    x, out = np.arange(10) ** 2, np.zeros((8, 8), np.int64)
    backend.run(by_element, 1, x, out)
    assert_same(out, [[x[i : i + j][-1] + x[2 + i] if j else -1 for j in range(8)] for i in range(8)])


def test_the_checker_reports_an_element_outside_a_slice():
    @jm.kernel
    def beyond(x):
        x[2:4][2] = 1

    with (
        jm.emulate("sm_90", check=True),
        pytest.raises(jm.KernelFault, match=r"x\[4\].*slice of shape \(2,\)"),
    ):
        beyond[1](np.zeros(9))


@jm.kernel
def of_batch(x, out, t):
    jm.store(out, (0, 0), jm.load(x[t, 1:4], (0, 0), (8, 8), other=5))


def test_other_fills_a_packed_tile_and_a_view_that_is_out_of_range(rng):
    values, out = narrow_values(rng, (2, 6, 5), jm.int4), np.zeros((8, 8), np.int8)
    for t, expected in (1, tile_of(values[1, 1:4], 0, 0, (8, 8), 5)), (2, 5):
        of_batch[1](packed(values, jm.int4), out, t)
        assert_same(out, expected)
    with pytest.raises(jm.CompileError, match="along which it is packed"):
        of_batch[1](packed(values, jm.int4, axis=1), out, 0)


@pytest.mark.thorough(but="checker|cpu")
@pytest.mark.parametrize("counts", [(130, 0, 5, 128), (1,)], ids=str)
def test_ragged_experts(counts, backend, rng):
    ends = np.cumsum((0, *counts))
    x, w = (
        whole_numbers(rng, (ends[-1], 72), np.float16),
        whole_numbers(rng, (len(counts), 264, 72), np.float16),
    )
    out = poisoned((ends[-1], 264), np.float16)
    backend.run(EXPERTS["grouped"], jm.persistent, x, w, ends, out)
    parts = [x[a:b].astype(np.float64) @ weight.T for a, b, weight in zip(ends, ends[1:], w)]
    assert_same(out, np.concatenate(parts).astype(np.float16))
    assert_margin_intact(out)


@jm.kernel(scope="work_group")
def gram(x, ends, out):
    """Here the slice cuts K, so a row that leaked in would change the sums."""
    for n, _ in jm.tiles((out.shape[0], 1), (1,)):
        rows, acc = x[ends[n] : ends[n + 1]], jm.fill(0, (64, 64), jm.float32)
        for k in range(0, rows.shape[0], 32):
            acc = jm.mad(jm.load(rows.T, (0, k), (64, 32), "a"), jm.load(rows, (k, 0), (32, 64), "b"), acc)
        jm.store(out[n, : 3 + n], (0, 0), acc)


@pytest.mark.parametrize("where", ["cpu", "sm_90", "sm_80", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_sliced_operand_is_pipelined(where, rng):
    x, ends = whole_numbers(rng, (150, 56), np.float16), np.array([-3, 5, 5, 101, 133, 200])
    out = np.full((5, 56, 56), -1, np.float32)
    assert {load.path for load in gram.compile(x, ends, out, target="sm_90").report.loads} == {"TMA"}
    if where in BACKENDS:
        BACKENDS[where].run(gram, jm.persistent, x, ends, out)
    else:
        with jm.emulate(where, check=True):
            gram[jm.persistent](x, ends, out)
    for n, (a, b) in enumerate(itertools.pairwise(ends)):
        part = x[clipped(a, b)].astype(np.float64)
        assert_same(out[n], np.where(np.arange(56)[:, None] < 3 + n, part.T @ part + 0.0, -1))
