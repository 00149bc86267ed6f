"""`nearest` equals a stable sort."""

import itertools

import numpy as np
import pytest
from search_reference import assert_nearest, ever_closer, random_rows
from support import LAYOUTS, arranged

import jointmatrix as jm


def check(nearest, queries, rows, k, metric, where=None):
    assert_nearest(nearest(queries, rows, k, metric, where=where), queries, rows, k, metric, where)


@pytest.mark.parametrize(
    ("queries", "rows", "width", "k"),
    [
        (1, 1, 1, 1),
        (2, 5000, 21, 10),
        (70, 3001, 48, 20),
        (300, 777, 128, 5),
        (9, 900, 272, 7),
        (3, 40, 0, 40),
    ],
)
def test_shapes(nearest, metric, rng, queries, rows, width, k):
    check(nearest, random_rows(rng, queries, width), random_rows(rng, rows, width), k, metric)


@pytest.mark.parametrize("rows", [1024, 40_000])
def test_a_large_k(nearest, metric, rng, rows):
    check(nearest, random_rows(rng, 6, 64), random_rows(rng, rows, 64), 1024, metric)


@pytest.mark.usefixtures("small_workspace")
def test_any_k(nearest, rng):
    queries, rows = random_rows(rng, 20, 4), random_rows(rng, 60_001, 4)
    for length, k in (7001, 1025), (7001, 7001), (60_001, 60_000):
        check(nearest, queries[: 20 if length < 9999 else 2], rows[:length], k, "tanimoto")


@pytest.mark.thorough(but="hamming-2|tanimoto-70")
@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.usefixtures("small_workspace")
def test_a_filter(nearest, metric, rng, queries):
    """The rows that it leaves out come first and are the nearest, and many of the others share no bit."""
    wanted, rows = random_rows(rng, queries, 21), random_rows(rng, 7001, 21)
    rows[:2000], rows[-30:] = wanted[np.arange(2000) % queries], 0
    for first, share, k in (2000, 0.5, 10), (2000, 0.002, 5), (6990, 1, 11):
        check(nearest, wanted, rows, k, metric, (np.arange(7001) >= first) & (rng.random(7001) < share))
    with pytest.raises(ValueError, match="k is 12, but where keeps only 11 rows"):
        nearest(wanted, rows, 12, metric, where=np.arange(7001) >= 6990)


def test_rows_among_themselves(nearest, metric, rng):
    """Many are equal or empty, so a row need not be its own nearest."""
    rows = random_rows(rng, 300, 1)
    for k, where in (1, None), (299, None), (5, rng.random(300) < 0.3):
        check(nearest, rows, None, k, metric, where)


@pytest.mark.thorough(but="cpu-many-Tversky.alpha=0.33")
@pytest.mark.parametrize(
    "metric", ["dice", "cosine", *map(jm.Tversky, (1 / 3, 1, 0), (1 - 0.7, 0, 0))], ids=str
)
@pytest.mark.parametrize("queries", [2, 70], ids=["few", "many"])
def test_other_metrics(nearest, metric, rng, queries):
    for width in 2, 300:
        wanted, rows = random_rows(rng, queries, width), random_rows(rng, 1500, width)
        check(nearest, wanted, rows, 3, metric)


@pytest.mark.parametrize(("queries", "k"), list(itertools.product((1, 9), (10, 200))))
def test_hard_orders(nearest, metric, rng, queries, k):
    wanted = random_rows(rng, queries, 512)
    wanted[0] = 255
    closer = ever_closer(4096, 4096)
    for rows in closer, closer[::-1].copy(), np.repeat(closer[99:100], 4096, 0), 0 * closer:
        check(nearest, wanted, rows, k, metric)


@pytest.mark.thorough(but="hamming-2|tanimoto-300")
@pytest.mark.parametrize("queries", [2, 300])
@pytest.mark.usefixtures("small_workspace")
def test_pieces_and_batches(nearest, metric, rng, queries):
    for width, k in (16, 30), (2, 1024):  # few bits make many ties, and the second is copied
        check(nearest, random_rows(rng, queries, width), random_rows(rng, 7001, width), k, metric)


@pytest.mark.usefixtures("small_workspace")
def test_pieces_of_fewer_than_k_rows(nearest, metric, rng):
    check(nearest, random_rows(rng, 5, 500), random_rows(rng, 400, 500), 300, metric)


def test_any_layout(nearest, rng):
    queries, rows = random_rows(rng, 9, 32), random_rows(rng, 500, 32)
    for layout in LAYOUTS:
        check(nearest, arranged(queries, layout), arranged(rows, layout), 20, "hamming")
    check(nearest, np.broadcast_to(queries[:1], (9, 32)), np.broadcast_to(rows[:1], (500, 32)), 20, "hamming")


def test_rows_past_the_end_are_never_found(nearest, metric):
    """They read as empty rows, which would be nearer than any real one."""
    for queries in 1, 9:
        check(nearest, np.zeros((queries, 16), np.uint8), ever_closer(700, 128)[::-1] | 1, 20, metric)


def test_tanimoto_is_ranked_by_the_exact_fraction(nearest):
    def row(both, outside):
        return np.arange(12_000) < both if not outside else np.isin(np.arange(12_000), [*range(both), 11_999])

    # 7999/8000 and 8000/8001 are the same float32.
    query, rows = (
        np.packbits([row(8000, 0)] * 9, axis=1),
        np.packbits([row(7999, 0), row(8000, 1)] * 200, axis=1),
    )
    for count in 1, 9:
        scores, indices = nearest(query[:count], rows, 3, "tanimoto")
        assert indices.tolist() == [[1, 3, 5]] * count
        assert scores.dtype == np.float32 and (scores == np.float32(7999 / 8000)).all()


def test_a_repeated_call_reads_its_own_arrays(device, metric, rng):
    calls = [(random_rows(rng, 400, 21), random_rows(rng, 400, 21)) for _ in range(4)]
    with device.holding(*calls) as placed:
        # The first call passes one array twice, which the later ones must not take for a rule.
        found = [jm.nearest(x, y if i else x, 20, metric) for i, (x, y) in enumerate(placed)]
    for i, ((x, y), arrays) in enumerate(zip(calls, found)):
        assert_nearest([jm.to_device(z, "cpu") for z in arrays], x, y if i else x, 20, metric)


def test_no_queries(nearest, metric):
    queries, rows = np.zeros((0, 4), np.uint8), np.zeros((5, 4), np.uint8)
    check(nearest, queries, rows, 3, metric)


@pytest.mark.parametrize("bits", [1, 127, 129])
def test_spare_bits_never_count(device, metric, rng, bits):
    queries, rows = (random_rows(rng, count, jm.cdiv(bits, 8)) for count in (9, 400))
    with device.holding(queries, rows) as arrays:
        found = jm.nearest(*(jm.Packed(x, jm.bit, (len(x), bits)) for x in arrays), 20, metric)
    for x in queries, rows:
        x[:, -1] &= (1 << bits % 8) - 1
    assert_nearest([jm.to_device(x, "cpu") for x in found], queries, rows, 20, metric)


def test_results_are_of_the_queries_library(rng):
    torch = pytest.importorskip("torch")
    queries, rows = random_rows(rng, 2, 16), random_rows(rng, 30, 16)
    found = jm.nearest(torch.from_numpy(queries), rows, 3)
    assert all(isinstance(x, torch.Tensor) for x in found)
    assert_nearest([x.numpy() for x in found], queries, rows, 3, "hamming")


@pytest.mark.thorough(but="sm_75")
@pytest.mark.parametrize("target", ["sm_75", "gfx942"])
def test_emulated(rng, target):
    queries, rows = random_rows(rng, 9, 21), random_rows(rng, 500, 21)
    with jm.emulate(target):
        check(jm.nearest, queries, rows, 20, "hamming")
