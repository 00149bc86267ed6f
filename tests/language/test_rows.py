"""Gathered and scattered rows, and atomics on whole matrices."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from support import (
    BACKENDS,
    LAYOUTS,
    arranged,
    assert_margin_intact,
    assert_same,
    narrow_values,
    packed,
    poisoned,
    whole_numbers,
)

import jointmatrix as jm

SCOPES = pytest.mark.parametrize("scope", ["sub_group", "work_group"])


def picked(x, rows, col, width, other=0):
    """The reference for a gathered load."""
    inside = (rows >= 0) & (rows < len(x))
    padded = np.pad(x, [(0, 1), (512, 8192)], constant_values=other)
    return padded[np.where(inside, rows, len(x)), 512 + col : 512 + col + width]


def permute(x, sources, targets, out, col, shape: jm.Const):
    rows = jm.load(sources, (0, 0), (shape[0], 1), other=-1)
    m = jm.load(x, (rows, col), shape, other=7)
    jm.store(out, (jm.load(targets, (0, 0), (shape[0], 1), other=-1), col), m)


@pytest.mark.thorough(but=r"(checker|cpu|ptxas)-.*\(20, 64\)-row")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("scope", "shape"),
    [(scope, x) for scope in ("sub_group", "work_group") for x in [(20, 64), (1, 5), (100, 24)]]
    + [("work_group", (4, 1000)), ("work_group", (600, 8))],
    ids=str,
)
def test_rows_are_gathered_and_scattered(backend, rng, scope, shape, layout):
    x, count = arranged(whole_numbers(rng, (50, 72), np.float16, 999), layout), max(shape[0] - 3, 1)
    sources = rng.choice([*range(50), -1, 50, 2**32 + 3, -(2**63)], (count, 1))
    targets = rng.permutation(count + 4)[:count, None].astype(np.int16) - 2
    for col in 0, 16, -3:
        out = poisoned((count, 72), np.float16, layout)
        expected = np.pad(out, [(2, 2), (512, 8192)])
        expected[targets[:, 0] + 2, 512 + col : 512 + col + shape[1]] = picked(
            x, sources[:, 0], col, shape[1], 7
        )
        backend.run(jm.kernel(scope=scope)(permute), 1, x, sources, targets, out, col, shape)
        assert_same(out, expected[2:-2, 512:-8192])
        assert_margin_intact(out)


def gathered_product(x, order, w, out, sizes: jm.Const, total: jm.Const):
    m, n, depth = sizes
    for row, col in jm.tiles(out.shape, (m, n)):
        rows = jm.load(order, (row, 0), (m, 1), other=-2) // 2
        acc = jm.fill(0, (m, n), total)
        for k in range(0, x.shape[1], depth):
            acc = jm.mad(jm.load(x, (rows, k), (m, depth), "a"), jm.load(w.T, (k, col), (depth, n), "b"), acc)
        jm.store(out, (row, col), acc)


@pytest.mark.thorough(but=r"(checker|cpu|ptxas)-.*float16-128")
@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "layout"),
    [
        ("float16", 128, 200, "row-major"),
        ("float16", 40, 200, "row-major"),
        ("float16", 64, 131, "row-major"),
        ("float16", 64, 200, "misaligned"),
        ("float16", 64, 200, "column-major"),
        ("int8", 192, 272, "row-major"),
        ("float32", 64, 72, "row-major"),
    ],
)
def test_a_product_of_gathered_rows(backend, rng, dtype, rows, depth, layout):
    total = np.int32 if dtype == "int8" else np.float32
    x, w = (whole_numbers(rng, (n, depth), dtype) for n in (90, 136))
    order, out = rng.integers(-4, 190, (300, 1), np.int32), poisoned((300, 136), total)
    kernel, arrays = jm.kernel(scope="work_group")(gathered_product), (arranged(x, layout), order, w, out)
    backend.run(kernel, jm.persistent, *arrays, (rows, 128, 64), total, also=["sm_80"])
    assert_same(out, picked(x, order[:, 0] // 2, 0, depth).astype(np.float64) @ w.T)
    assert_margin_intact(out)


@jm.kernel(scope="work_group")
def paged(q, keys, values, table, out):
    """Both operands' rows come through a table, which each turn reads."""
    queries, acc = jm.load(q, (0, 0), (64, 64), "a"), jm.fill(0, (64, 64), jm.float32)
    for start in range(0, table.shape[0], 32):
        rows = jm.load(table, (start, 0), (32, 1), other=-1)
        scores = jm.mad(queries, jm.load(keys, (rows, 0), (32, 64), "a").T, jm.fill(0, (64, 32), jm.float32))
        acc = jm.mad(jm.convert(scores, jm.float16, "a"), jm.load(values, (rows, 0), (32, 64), "b"), acc)
    best = jm.reduce(acc, "argmax", 1)  # only this work-group knows these rows
    again = jm.mad(jm.load(keys, (best, 0), (64, 64), "a"), jm.load(values, (0, 0), (64, 64), "b"), acc)
    jm.store(out, (jm.apply(lambda _, i, j: 63 - i, best, coords=True), 0), again)


def test_rows_from_a_table_and_from_a_product(backend, rng):
    q, keys, values = (whole_numbers(rng, (n, 64), np.float16, 2) for n in (64, 200, 200))
    table, out = rng.integers(0, 200, (150, 1)), poisoned((64, 64), np.float32)
    backend.run(paged, 1, q, keys, values, table, out)
    k, v = keys.astype(np.float64), values.astype(np.float64)
    acc = q @ k[table[:, 0]].T @ v[table[:, 0]]
    assert_same(out[::-1], k[acc.argmax(1)] @ v[:64] + acc)


@SCOPES
def test_packed_rows_are_gathered(backend, rng, scope):
    values, out = narrow_values(rng, (30, 45), jm.int4), poisoned((16, 40), np.int8)
    sources, targets = rng.integers(-1, 31, (16, 1)), np.arange(16)[:, None]
    backend.run(
        jm.kernel(scope=scope)(permute), 1, packed(values, jm.int4), sources, targets, out, 7, (16, 33)
    )
    assert_same(out[:, 7:], picked(values, sources[:, 0], 7, 33, 7))


@SCOPES
@pytest.mark.parametrize("twice", [1, 90])
def test_scattering_to_one_row_twice_is_a_race(scope, twice):
    x, out, rows = np.ones((96, 64), np.float32), np.zeros((96, 64), np.float32), np.arange(96)[:, None]
    targets = np.where(rows == twice, 0, rows)
    with pytest.raises(jm.KernelFault, match=r"race on out\[0, .*names this row twice"):
        BACKENDS["checker"].run(jm.kernel(scope=scope)(permute), 1, x, rows, targets, out, 0, (96, 64))


def test_distant_elements_that_race_are_not_told_to_use_a_barrier():
    @jm.kernel(scope="work_group")
    def spread(targets, out):
        def put(target):
            out[target] = 1

        jm.apply(put, jm.load(targets, (0, 0), (1, 4096)))

    with pytest.raises(jm.KernelFault, match=r"race on out\[0\]: elements and iterations"):
        BACKENDS["checker"].run(spread, 1, np.arange(4096)[None] % 4095, np.zeros(4096))


def add_up(x, labels, sums, peaks, by_label):
    row = 20 * jm.group_id(0)
    m = jm.load(x, (row, 0), (20, 48))
    jm.atomic_add(sums, (-1, -2), m)
    jm.atomic_max(peaks, (0, 0), m)
    jm.atomic_add(by_label, (jm.load(labels, (row, 0), (20, 1)), 0), m)


@pytest.mark.thorough(but="checker-work.*(bfloat16|float32)|(cpu|ptxas)-sub.*float32")
@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16, jm.float32, jm.float64, jm.int32], ids=str)
@SCOPES
def test_atomics_take_matrices(backend, rng, scope, dtype):
    x, labels = whole_numbers(rng, (100, 48), dtype, 2), rng.integers(-1, 6, (100, 1))
    outs = [arranged(np.zeros(shape, dtype.numpy), "row-major") for shape in [(15, 41), (20, 48), (5, 48)]]
    backend.run(jm.kernel(scope=scope)(add_up), 5, x, labels, *outs, also=["sm_75", "sm_80"])
    tiles = x.astype(np.float64).reshape(5, 20, 48)
    by_label = (np.arange(5)[:, None] == labels.T) @ tiles.reshape(100, 48)
    for out, wanted in zip(outs, [tiles.sum(0)[1:16, 2:43], np.maximum(tiles.max(0), 0), by_label]):
        assert_same(out, wanted)
        assert_margin_intact(out)


@jm.kernel
def add_tiny(x, sums, olds):
    own = jm.shared(4, x.dtype)
    for i in range(4):
        own[i] = sums[0, i]
        olds[i] = jm.atomic_add(sums, (0, i), x[i])
        jm.atomic_add(own, i, x[i])
        sums[1, i] = own[i]


@pytest.mark.parametrize(
    "on", ["cpu", "sm_90", "checker", "gfx942", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("dtype", [jm.float32, jm.bfloat16, jm.float16, jm.float64], ids=str)
def test_only_nvidias_global_float32_sums_flush_subnormals(on, dtype):
    tiny = float(ml_dtypes.finfo(dtype.numpy).tiny)
    x, start = (
        np.array(z).astype(dtype.numpy) for z in tiny * np.array([[0.5, 2, -1.5, -0.5], [2, 0.5, 1, -0.5]])
    )
    sums, olds = np.stack([start, start]), np.zeros(4, dtype.numpy)
    with jm.emulate(on) if on == "sm_90" else contextlib.nullcontext():
        BACKENDS.get(on, BACKENDS["cpu"]).run(add_tiny, 1, x, sums, olds)
    exact, flushes = (
        tiny * np.array([2.5, 2.5, -0.5, -1]),
        dtype is jm.float32 and on not in ("cpu", "gfx942"),
    )
    assert_same(sums, [tiny * np.array([2, 2, -0.0, -0.0]) if flushes else exact, exact])
    assert_same(olds, start)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda x: jm.load(x, (jm.fill(0, (8, 1), jm.float32), 0), (8, 8)), r"a \(8, 1\) matrix of integers"),
        (lambda x: jm.load(x, (jm.fill(0, (1, 8), jm.int32), 0), (8, 8)), r"with the shape \(8, 1\)"),
        (lambda x: jm.store(x, (jm.fill(0, (4, 1), jm.int32), 0), jm.load(x, (0, 0), (8, 8))), r"\(8, 1\)"),
        (lambda x: jm.load(x, (0, jm.fill(0, (1, 8), jm.int32)), (8, 8)), "the array's .T"),
        (lambda x: jm.prefetch(x, (jm.fill(0, (8, 1), jm.int32), 0), (8, 8)), "the corner of a tile"),
    ],
)
def test_errors_say_what_to_write(use, words):
    @jm.kernel
    def wrong(x):
        use(x)

    with pytest.raises(jm.CompileError, match=words):
        wrong[1](np.zeros((8, 8), np.float32))
