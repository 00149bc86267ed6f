"""What Hopper's passes do to a loop over tiles: clusters that share K, last tiles, and deferred epilogues."""

import numpy as np
import pytest
from support import (
    BACKENDS,
    arranged,
    assert_margin_intact,
    assert_same,
    card_target,
    poisoned,
    whole_numbers,
)

import jointmatrix as jm

kernel = jm.kernel(scope="work_group")
on_hopper = pytest.mark.parametrize("backend", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])


def product(x, w, row, col, tile, start, stop):
    acc = jm.fill(0, tile, jm.int32 if x.dtype.is_integer else jm.float32)
    for k in range(start, stop, 32):
        a = jm.load(x, (row, k), (tile[0], 32), use="a")
        acc = jm.mad(a, jm.load(w.T, (k, col), (32, tile[1]), use="b"), acc)
    return acc


def operands(rng, m, n, k):
    return [arranged(rng.standard_normal((rows, k)).astype(np.float16), "row-major") for rows in (m, n)]


def run(backend, function, x, w, out, *args):
    """Gives the IR for sm_90. The result must have the bits of the source, read in order."""
    expected = out.copy()
    with jm.emulate(card_target() if backend == "gpu" else "sm_90"):
        function[jm.persistent](x, w, expected, *args)
    BACKENDS[backend].run(function, jm.persistent, x, w, out, *args)
    assert_same(out, expected)
    assert_margin_intact(out)
    return function.compile(x, w, out, *args, target="sm_90").ir


@kernel
def in_parts(x, w, out, tile: jm.Const, parts: jm.Const, form: jm.Const):
    for row, col in jm.tiles(out.shape, tile):
        total = jm.fill(0.25, tile, jm.float32)
        for part in range(parts):
            acc = product(x, w, row, col, tile, 64 * part, 64 * part + 64)
            if form == "weighed":
                total = jm.apply(lambda old, new: old * part + new, total, acc)
            else:
                total = jm.apply(lambda old, new: old / 3 + new, total, acc)
        if form == "centred":
            total -= jm.reduce(total, "max", axis=0)
        if form == "added":
            total += jm.load(out, (row, col), tile)
        jm.store(out, (row, col), total)


@on_hopper
@pytest.mark.parametrize(
    ("tile", "parts", "form", "is_shared"),
    [
        ((64, 32), 5, "plain", True),
        ((128, 16), 3, "plain", True),
        ((16, 64), 8, "plain", True),
        ((64, 32), 9, "plain", False),
        ((64, 32), 2, "weighed", False),
        ((64, 32), 2, "centred", False),
        ((64, 32), 2, "added", False),
    ],
)
def test_a_cluster_folds_the_parts_in_their_order(backend, rng, tile, parts, form, is_shared):
    out = poisoned((tile[0] + 3, 40), np.float32)
    out[...] = 1
    text = run(backend, in_parts, *operands(rng, *out.shape, 64 * parts - 8), out, tile, parts, form)
    assert ("send(" in text) == is_shared


@kernel
def with_edges(x, w, out, form: jm.Const):
    for row, col in jm.tiles((out.shape[0] - (40 if form == "short" else 0), out.shape[1]), (64, 64)):
        acc = product(x, w, row, col, (64, 64), 0, x.shape[1])
        if form == "placed":
            acc = jm.apply(lambda value, i, j: value + (row + i) - (col + j), acc, coords=True)
        if form == "local":
            acc = jm.apply(lambda value, i, j: value + i - j, acc, coords=True)
        if form == "added":
            acc += jm.load(out, (row, col), (64, 64))
        if form == "again":
            for turn in range(x.shape[1] // 16):
                jm.store(out, (row, col), acc + turn)
        else:
            jm.store(out, (row, col), acc)


@on_hopper
@pytest.mark.parametrize("form", ["plain", "placed", "short", "local", "added", "again"])
def test_a_last_tile_moves_back_only_where_nothing_shows(backend, rng, form):
    out = poisoned((139, 88), np.float32)
    out[...] = 1
    text = run(backend, with_edges, *operands(rng, *out.shape, 40), out, form)
    assert ("repeats=True" in text) == (form not in ("local", "added", "again"))


@on_hopper
def test_a_last_tile_moves_back_by_whole_bytes_of_a_packed_axis(backend, rng):
    x, w = (whole_numbers(rng, (rows, 64), np.int8) for rows in (104, 64))
    data = arranged(jm.pack(x, jm.int4, axis=0).data, "row-major")
    packed, out = jm.Packed(data, jm.int4, x.shape, axis=0), poisoned((101, 64), np.int32)
    assert "repeats=True" in run(backend, with_edges, packed, arranged(w, "row-major"), out, "plain")
    assert_same(out, x[:101].astype(int) @ w.T)


def test_tiles_that_store_other_values_in_one_place_still_race(rng):
    @kernel
    def clash(x, w, out):
        for batch, row, col in jm.tiles((2, *out.shape), (64, 64)):
            jm.store(out, (row, col), product(x, w, row, col, (64, 64), 0, 32) + batch)

    with jm.emulate("sm_90", check=True), pytest.raises(jm.KernelFault, match="race"):
        clash[jm.persistent](*operands(rng, 70, 64, 32), np.empty((70, 64), np.float32))


@kernel
def narrowed(x, w, out, down, across):
    for row, col in jm.tiles(out.shape, (64, 128)):
        acc = product(x, w, row, col, (64, 128), 0, x.shape[1]) * jm.load(down, (row, 0), (64, 1))
        held = jm.convert(acc + jm.load(across, (0, col), (1, 128)), jm.int16)
        jm.store(out, (row, col), 3 * jm.convert(held, jm.int32) + 1)


@on_hopper
@pytest.mark.parametrize("depth", [32, 96, 288])
def test_an_epilogue_waits_in_its_narrowest_form(backend, rng, depth):
    """With fewer turns than pieces to store, and with more."""
    m, n = (9000, 400) if backend == "gpu" else (300, 200)
    x, w = (arranged(whole_numbers(rng, (rows, depth), np.int8), "row-major") for rows in (m, n))
    vectors = whole_numbers(rng, (m, 1), np.int32), whole_numbers(rng, (1, n), np.int32)
    run(backend, narrowed, x, w, poisoned((m, n), np.int32), *vectors)
    text = narrowed.compile(x, w, np.empty((9000, 400), np.int32), *vectors, target="sm_90").ir
    assert "matrix<16x32, int16> = not_before" in text


@pytest.mark.parametrize(
    ("rows", "columns", "streamed"), [(128, 8192, "w"), (8192, 128, "x"), (512, 8192, None)]
)
def test_a_large_array_that_is_used_once_leaves_the_cache_first(rows, columns, streamed):
    x, w = (np.empty((size, 4096), np.float16) for size in (rows, columns))
    shape, tile = (rows, columns), (128, 128)
    text = in_parts.compile(x, w, np.empty(shape, np.float16), tile, 1, "plain", target="sm_90").ir
    marked = [
        name
        for name in "xw"
        for line in text.splitlines()
        if f"%{name}," in line and "evict_first=True" in line
    ]
    assert marked == [streamed] * bool(streamed)
