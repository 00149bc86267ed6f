"""Sparse operands inside kernels."""

import itertools

import numpy as np
import pytest
from support import assert_same, narrow_values, packed, poisoned, random_pattern, whole_numbers

import jointmatrix as jm

TARGETS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx1201")


@jm.kernel
def relu_gemm(a, b, d, shape: jm.Const, dtype: jm.Const):
    m, n, depth = shape
    row, col = m * jm.group_id(0), n * jm.group_id(1)
    acc = jm.fill(0, (m, n), d.dtype)
    for k in range(0, a.shape[1], depth):
        x, y = jm.load(a, (row, k), (m, depth), "a"), jm.load(b, (k, col), (depth, n), "b", dtype)
        acc = jm.mad(x, y, acc)
    jm.store(d, (row, col), max(acc, 0))


def every_pattern(rng, dtype):
    """Each group has each of the six patterns, one value or none in some row."""
    masks = [mask for mask in itertools.product((0, 1), repeat=4) if sum(mask) <= 2]
    keep = np.array([np.concatenate([masks[(row + i) % len(masks)] for i in range(11)]) for row in range(19)])
    return (keep * rng.choice([-3, -2, -1, 1, 2, 3], keep.shape)).astype(dtype)[:, :41]


def check_patterns(run, rng):
    w, b, d = (
        every_pattern(rng, np.float16),
        whole_numbers(rng, (41, 11), np.float16),
        poisoned((19, 11), np.float32),
    )
    run(jm.compress(w), b, d, (16, 8, 32), None)
    assert_same(d, np.maximum(w.astype(float) @ b, 0))


def test_every_pattern_gives_the_dense_result(backend, rng):
    check_patterns(
        lambda *args: backend.run(relu_gemm, (2, 2), *args, also=("sm_75", "sm_80", "sm_120")), rng
    )


@pytest.mark.parametrize("target", TARGETS)
def test_every_pattern_on_each_target(rng, target):
    with jm.emulate(target, check=target in ("gfx942", "gfx1201")):  # their sparse floats have no model
        check_patterns(relu_gemm[2, 2], rng)


@pytest.mark.thorough(but="cpu|checker|dtype[0268]")
@pytest.mark.parametrize(
    ("dtype", "total", "shape"),
    [
        (jm.float16, jm.float16, (8, 8, 8)),
        (jm.bfloat16, jm.float32, (24, 16, 72)),
        (jm.tf32, jm.float32, (16, 8, 24)),
        (jm.float32, jm.float32, (16, 8, 16)),
        (jm.float64, jm.float64, (8, 8, 4)),
        (jm.int8, jm.int32, (16, 8, 128)),
        (jm.uint8, jm.int64, (8, 8, 24)),
        (jm.int4, jm.int32, (16, 8, 128)),
        (jm.uint4, jm.int32, (8, 8, 8)),
    ],
)
def test_each_type_gives_the_dense_result(backend, rng, dtype, total, shape):
    draw = narrow_values if dtype.bits == 4 else whole_numbers
    w, b = draw(rng, (19, 133), dtype), draw(rng, (133, 11), dtype)
    w, d = w * random_pattern(rng, w.shape, dtype), poisoned((19, 11), total)
    grid = jm.cdiv(19, shape[0]), jm.cdiv(11, shape[1])
    y = packed(b, dtype, 0) if dtype.bits == 4 else b
    backend.run(relu_gemm, grid, jm.compress(w, dtype), y, d, shape, dtype, also=("sm_75", "sm_80"))
    assert_same(d, np.maximum(w.astype(float) @ b.astype(float), 0))


@pytest.mark.parametrize("dtype", [jm.float16, jm.tf32, jm.float32])
def test_a_nan_at_a_skipped_place_has_no_effect(backend, rng, dtype):
    keep = np.broadcast_to(random_pattern(rng, (1, 32), dtype), (16, 32))
    w, b = whole_numbers(rng, (16, 32), dtype) * keep, whole_numbers(rng, (32, 8), dtype)
    expected, d = np.maximum(w.astype(float) @ b, 0), poisoned((16, 8), np.float32)
    b[~keep[0]] = [np.nan, np.inf] * 4
    backend.run(relu_gemm, 1, jm.compress(w, dtype, keep), b, d, (16, 8, 32), dtype)
    assert_same(d, expected)


def test_a_transposed_sparse_array_is_b(backend, rng):
    w, x, d = (
        every_pattern(rng, np.float16),
        whole_numbers(rng, (5, 41), np.float16),
        poisoned((5, 19), np.float32),
    )
    backend.run(relu_gemm, (1, 2), x, jm.compress(w).T, d, (8, 16, 32), None)
    assert_same(d, np.maximum(x.astype(float) @ w.T, 0))


def load(w, col=0, use="a", dtype=None):
    return jm.load(w, (0, col), (16, 16), use, dtype)


def product(x, y, **options):
    return jm.mad(x, y, jm.fill(0, (16, 16), jm.float32), **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda w, x, k: load(w, 6), "inside a group: its column must be a multiple of 4, but is 6"),
        (lambda w, x, k: load(w, int(x[0, 0])), r"cannot see; if it is one, write it as x // 4 \* 4"),
        (lambda w, x, k: load(w, k + 2), "multiple of 4"),
        (lambda w, x, k: load(w, 8 * jm.group_id(0) // 4), "multiple of 4"),
        (lambda w, x, k: load(w, 8 * jm.group_id(0) >> 2), "multiple of 4"),
        (lambda w, x, k: load(w, 64 * jm.group_id(0) // 3), "multiple of 4"),
        (lambda w, x, k: load(w, 2 * jm.group_id(0)), "multiple of 4"),
        (lambda w, x, k: load(w, 8 * k if k > 0 else 2), "multiple of 4"),
        (lambda w, x, k: load(w, use="b"), "loaded with use='a', and its transpose with use='b'"),
        (lambda w, x, k: load(w, dtype=jm.tf32), "has groups of 4"),
        (lambda w, x, k: product(load(w), load(w.T, use="b")), "only one operand of mad can be sparse"),
        (lambda w, x, k: load(w) * 2, "which only mad takes"),
        (lambda w, x, k: jm.store(w, (0, 0), load(x)), "store cannot take a sparse 2-D array"),
        (
            lambda w, x, k: product(load(w), load(x, use="b"), instruction="wmma.m16n16k16.f32.f16.f16.f32"),
            "needs a dense A",
        ),
    ],
)
def test_mistakes_are_compile_errors(body, message):
    @jm.kernel
    def run(w, x, k):
        body(w, x, k)

    x = np.zeros((16, 16), np.float16)
    with pytest.raises(jm.CompileError, match=message):
        run.compile(jm.compress(x), x, 4, target="sm_90")


@pytest.mark.parametrize(
    ("start", "step", "is_fine"), [(0, 4, True), (8, -16, True), (2, 4, False), (0, 6, False)]
)
def test_a_column_is_followed_round_loops(start, step, is_fine):
    @jm.kernel
    def walk(w, n):
        col = start + (n // 4 << 2)
        while col < n:
            for k in range(col, n, 32):
                load(w, min(k, n & -4))
            col += step

    def compile_it():
        return walk.compile(jm.compress(np.zeros((16, 16), np.float16)), 5, target="sm_80")

    if is_fine:
        assert ".entry" in compile_it().asm
    else:
        with pytest.raises(jm.CompileError, match="multiple of 4"):
            compile_it()


@pytest.mark.parametrize(
    ("column", "good", "bad", "message"),
    [
        (lambda w, i, n: n + 16 * i, 8, 6, "n must be a multiple of 4, but is 6"),
        (lambda w, i, n: i * n, np.int32(16), np.int32(-1), "n must be a multiple of 4, but is -1"),
        (lambda w, i, n: 2 * n + (32 * i >> 1), 6, 3, "n must be a multiple of 2, but is 3"),
        (lambda w, i, n: w.shape[1] - n - 64 * i // 4, 16, 18, "n must be a multiple of 4, but is 18"),
    ],
)
def test_a_column_that_depends_on_an_argument_is_checked_at_each_launch(rng, column, good, bad, message):
    @jm.kernel
    def run(w, x, d, n):
        col = column(w, jm.group_id(0), n)
        jm.store(d[jm.group_id(0)], (0, 0), product(load(w, col), jm.load(x, (col, 0), (16, 16), "b")))

    w, x = jm.prune(whole_numbers(rng, (16, 48), np.float16)), whole_numbers(rng, (48, 16), np.float16)
    d = np.zeros((2, 16, 16), np.float32)
    run[2](jm.compress(w), x, d, good)
    with pytest.raises(ValueError, match=f"(?s)cannot start inside a group.*{message}.*jm.load"):
        run[2](jm.compress(w), x, d, bad)
    starts = [column(w, i, good) for i in range(2)]
    assert_same(d, [w[:, at : at + 16].astype(float) @ x[at : at + 16] for at in starts])


def test_a_nan_in_the_padding_has_no_effect(backend, rng):
    w, x = jm.prune(whole_numbers(rng, (19, 41), np.float16)), whole_numbers(rng, (41, 5), np.float16)
    sparse, d = jm.compress(w), poisoned((19, 5), np.float32)
    sparse.values[:, -1] = np.nan
    backend.run(relu_gemm, (2, 1), sparse, x, d, (16, 8, 32), None)
    assert_same(d, np.maximum(w.astype(float) @ x, 0))
