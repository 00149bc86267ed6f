"""`jm.prune`, `jm.compress` and `jm.Sparse`."""

import numpy as np
import pytest
import torch
from support import arranged, assert_same, narrow_values, random_bits, random_pattern

import jointmatrix as jm

TYPES = (
    jm.float16,
    jm.bfloat16,
    jm.tf32,
    jm.float32,
    jm.float64,
    jm.int8,
    jm.uint8,
    jm.int64,
    jm.int4,
    jm.uint4,
)


def draw(rng, shape, dtype):
    return narrow_values(rng, shape, dtype) if dtype.bits == 4 else random_bits(rng, shape, dtype)


def pruned_by_numpy(w, dtype):
    slots, width = (2, 1) if dtype is jm.tf32 else (4, 2 if dtype.bits == 4 else 1)
    with np.errstate(invalid="ignore"):
        sizes = (
            abs(w.astype(object))
            if dtype.is_integer
            else np.nan_to_num(abs(w.astype(float)), nan=np.inf, posinf=np.inf)
        )
    sizes = (
        np.pad(sizes, ((0, 0), (0, -w.shape[1] % (slots * width)))).reshape(len(w), -1, slots, width).sum(-1)
    )
    ranks = np.argsort(-sizes, kind="stable").argsort()
    return np.where(
        (ranks < slots // 2).repeat(width, -1).reshape(len(w), -1)[:, : w.shape[1]], w, w.dtype.type(0)
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_pruned_arrays_survive_compression(rng, dtype):
    for shape in [(3, 64), (2, 1), *rng.integers(1, 40, (12, 2))]:
        w = draw(rng, shape, dtype)
        w[rng.random(shape) < rng.random()] = 0
        w[:, 1::3] = w[:, : w.shape[1] - 1 : 3]  # ties
        pruned = jm.prune(w, dtype)
        assert_same(pruned, pruned_by_numpy(w, dtype), "prune", [w])
        sparse = jm.compress(pruned, dtype)
        rebuilt = jm.Sparse(sparse.values, sparse.metadata, w.shape, dtype)
        for dense in sparse.to_dense(), rebuilt.to_dense():
            assert dense.dtype == w.dtype
            with np.errstate(invalid="ignore"):
                assert_same(np.where(dense == 0, 0, dense), np.where(pruned == 0, 0, pruned))


@pytest.mark.parametrize("dtype", [jm.float16, jm.int4])
def test_it_all_runs_on_the_arrays_device(backend, rng, dtype):
    w = narrow_values(rng, (2, 9, 301), jm.int4).astype(dtype.numpy)
    with backend.holding(arranged(w, "column-major")) as (x,):
        sparse = jm.compress(jm.prune(x, dtype), dtype)
        assert type(sparse.metadata) is type(sparse.to_dense()) is type(x)
        results = jm.to_device(sparse.T.to_dense(), "cpu").T, jm.to_device(sparse.T, "cpu")
    for result in results[0], results[1].T.to_dense():
        assert_same(result, pruned_by_numpy(w.reshape(18, -1), dtype).reshape(w.shape))


@pytest.mark.parametrize(
    ("w", "dtype", "values", "metadata"),
    [
        ([0, 5, 0, 7, 0, 0, 3, 0, 9], jm.float16, [5, 7, 0, 3, 9, 0], [0x8D, 0x44]),
        ([0, 5, 7, 0, 0, 0], jm.tf32, [5, 7, 0], [0x4E, 0x44]),
        ([0, 0, 1, 0, 0, 0, -2, 3], jm.int4, [1, 0, -2, 3], [0x4D]),
    ],
)
def test_the_stored_format(w, dtype, values, metadata):
    sparse = jm.compress(np.array([w], dtype.numpy), dtype)
    assert (sparse.values.unpack() if dtype is jm.int4 else sparse.values).tolist() == [values]
    assert sparse.metadata.tolist() == [metadata]


def test_keep_stores_zeros(rng):
    keep = random_pattern(rng, (4, 16), jm.float32)
    sparse = jm.compress(np.zeros((4, 16), np.float32), keep=keep)
    sparse.values[:] = 1  # which is live
    assert_same(sparse.to_dense(), keep)


def test_packed_weights_are_pruned_and_compressed(rng):
    w = narrow_values(rng, (3, 24), jm.int4)
    assert_same(jm.compress(jm.prune(jm.pack(w, jm.int4))).to_dense(), pruned_by_numpy(w, jm.int4))


@pytest.mark.parametrize("library", [np, torch])
def test_the_metadata_cannot_be_changed(library):
    metadata = library.full((1, 1), 0xEE, dtype=library.uint8)
    sparse = jm.Sparse(library.ones((1, 4), dtype=library.float32), metadata, (1, 8), jm.float32)
    metadata[:] = 0
    if library is torch:
        sparse.metadata[:] = 0
    else:
        assert not sparse.metadata.flags.writeable
    assert sparse.to_dense().tolist() == [[0, 0, 1, 1] * 2]


def test_a_float16_array_takes_nine_sixteenths_also_in_memory():
    w = np.zeros((64, 512), np.float16)
    sparse = jm.compress(w)
    assert 16 * (sparse.values.nbytes + sparse.metadata.nbytes) == 9 * w.nbytes
    assert 16 * (sparse.values.nbytes + sparse._metadata.owner.nbytes) == 9 * w.nbytes


@pytest.mark.parametrize(("dtype", "valid"), [(jm.int8, {4, 8, 9, 12, 13, 14}), (jm.tf32, {4, 14})])
def test_each_invalid_nibble_is_named(dtype, valid):
    group = 2 if dtype is jm.tf32 else 4
    values = np.zeros((2, 3 * group // 2), dtype.numpy)
    for nibble in range(16):
        metadata = np.array([[0x44, 0xF4], [4 | nibble << 4, 0x04]], np.uint8)  # with spare nibbles
        if nibble in valid:
            assert jm.Sparse(values, metadata, (2, 3 * group), dtype).metadata[:, 1].tolist() == [0x44] * 2
            continue
        message = (
            rf"metadata\[1, 0\] has the high nibble {nibble:#x} for row 1, columns {group} to {2 * group - 1}"
        )
        with pytest.raises(ValueError, match=message):
            jm.Sparse(values, metadata, (2, 3 * group), dtype)


W = np.array([[1, 0, 0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 0]], np.float32)
VALUES, METADATA = np.zeros((2, 4), np.float32), np.full((2, 1), 0x44, np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jm.compress(W),
            ValueError,
            "2 of each 4 values, but more are non-zero in row 1, columns 4 to 7",
        ),
        (lambda: jm.compress(W, jm.tf32), ValueError, "1 of each 2 values, .* row 1, columns 4 to 5"),
        (lambda: jm.compress(W[1, :7]), ValueError, "in columns 4 to 6; use jm.prune"),
        (lambda: jm.compress(W * 0, keep=W > 0), ValueError, "more are kept in row 1, columns 4 to 7"),
        (lambda: jm.compress(W, keep=W > 1), ValueError, r"w\[0, 0\] is not zero, but keep leaves it out"),
        (lambda: jm.compress(W, keep=W), TypeError, "boolean"),
        (lambda: jm.compress(W, keep=W[0] > 0), ValueError, r"\(2, 8\), not \(8,\)"),
        (lambda: jm.compress(W * 9, jm.int4), ValueError, r"from -8 to 7, but w\[0, 0\] is 9"),
        (lambda: jm.prune(W, jm.bit), TypeError, "not bit"),
        (lambda: jm.Sparse(VALUES, METADATA, (2, 12), jm.float32), ValueError, r"\(2, 6\), not \(2, 4\)"),
        (lambda: jm.Sparse(VALUES, METADATA[:1], (2, 8), jm.float32), ValueError, r"\(2, 1\), not \(1, 1\)"),
        (lambda: jm.Sparse(VALUES, METADATA, (2, 8), jm.float16), TypeError, "not float32"),
        (lambda: jm.Sparse(VALUES, VALUES, (2, 8), jm.float32), TypeError, "metadata must be uint8"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
