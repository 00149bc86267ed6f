"""`within` equals a comparison of exact fractions."""

import tracemalloc
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from search_reference import assert_within, random_rows

import jointmatrix as jm
from jointmatrix.ops.search import config, metrics
from jointmatrix.ops.search import within as hits


def check(run, queries, rows, threshold, metric, where=None):
    found = run(jm.within, queries, rows, threshold, metric, where=where)
    assert_within(found, queries, rows, threshold, metric, where)
    return found


@pytest.mark.parametrize(("queries", "width"), [(2, 3), (70, 21)])
def test_thresholds_from_none_to_all(run, metric, rng, queries, width):
    wanted, rows = random_rows(rng, queries, width), random_rows(rng, 1001, width)
    for threshold in (0, 3 * width, 8 * width) if metric == "hamming" else (1, 0.5, 0.1 * 3, 1e-300, 0):
        offsets, _, _ = check(run, wanted, rows, threshold, metric)
    assert offsets[-1] == queries * 1001


@pytest.mark.thorough(but="cpu-few-cosine")
@pytest.mark.parametrize("metric", ["cosine", "dice", *map(jm.Tversky, (0.3, 0, 0), (0.6, 2, 0))], ids=str)
@pytest.mark.parametrize(("queries", "width"), [(2, 3), (70, 600)], ids=["few", "many"])
def test_other_metrics(run, metric, rng, queries, width):
    wanted, rows = random_rows(rng, queries, width), random_rows(rng, 300, width)
    for threshold in 0, 0.5, 0.1 * 3, 1:
        check(run, wanted, rows, threshold, metric)


def test_the_threshold_is_the_decimal_as_typed(run):
    """The float32 and float64 nearest to 0.7 lie below 7/10, and those nearest to 0.1 above 1/10."""
    rows = np.packbits(np.arange(16) < np.arange(11)[:, None], axis=1)
    for threshold, count in [
        (0.7, 4),
        (np.float32(0.7), 4),
        (Fraction(7, 10), 4),
        (Decimal("0.70000000000000000000001"), 3),
        (0.1 * 7, 3),
        (0.1, 10),
        (np.float32(0.1), 10),
    ]:
        assert run(jm.within, rows[10], rows, threshold, "tanimoto")[2].tolist() == [
            *range(10, 10 - count, -1)
        ]


def test_a_threshold_goes_up_to_the_next_possible_score(rng):
    for order in 1, 2, 7, 40:
        possible = {Fraction(top, bottom) for bottom in range(1, order + 1) for top in range(bottom + 1)}
        for x in *possible, *map(Fraction, rng.random(50)):
            assert metrics._at_least(x, order) == min(y for y in possible if y >= x)


@pytest.mark.parametrize("queries", [3, 150])
@pytest.mark.usefixtures("small_workspace")
def test_pieces_a_filter_and_a_second_pass(monkeypatch, run, rng, queries):
    wanted, rows, where = random_rows(rng, queries, 21), random_rows(rng, 7001, 21), rng.random(7001) < 0.5
    monkeypatch.setattr(hits, "LISTED_HITS", 300)
    totals = [check(run, wanted, rows, threshold, "tanimoto", where)[0][-1] for threshold in (0.53, 0.35)]
    assert totals[0] <= 300 < totals[1]


@pytest.mark.usefixtures("small_workspace")
def test_rows_among_themselves(monkeypatch, run, rng):
    """An empty row is not as similar as that to itself, and equal rows are each other's hits."""
    monkeypatch.setattr(config, "_PLANNED_ROWS", 700)
    rows = random_rows(rng, 1100, 2)
    check(run, rows, None, 0.8, "tanimoto", rng.random(1100) < 0.9)


def test_nothing_to_search(run, metric):
    rows = np.zeros((5, 4), np.uint8)
    check(run, rows[:0], rows, 1, metric)
    check(run, rows, rows[:0], 1, metric)
    check(run, rows[:, :0], rows[:, :0], 0, metric)


def test_it_equals_faiss_whose_radius_is_exclusive(run, rng):
    faiss = pytest.importorskip("faiss")
    wanted, rows = random_rows(rng, 70, 21), random_rows(rng, 2000, 21)
    index = faiss.IndexBinaryFlat(168)
    index.add(rows)
    limits, distances, indices = index.range_search(wanted, 61)
    order = np.lexsort((indices, distances, np.repeat(range(70), np.diff(limits.astype(int)))))
    found = run(jm.within, wanted, rows, 60)
    assert [x.tolist() for x in found] == [x.tolist() for x in (limits, distances[order], indices[order])]
    assert found[1].max() == 60


def test_too_many_hits_are_refused_before_their_memory_is_taken(monkeypatch):
    rows = np.broadcast_to(np.uint8(1), (5000, 21))
    jm.within(rows[:70], rows, 0)  # compiles
    monkeypatch.setattr(hits, "host_memory", lambda: 200 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=r"25,000,000 hits, which need 0.3 GiB, but only 0.2 GiB"):
            jm.within(rows, rows, 0)
        assert tracemalloc.get_traced_memory()[1] < 112 << 20
    finally:
        tracemalloc.stop()


def test_the_free_memory_is_within_a_control_groups_limit(monkeypatch, tmp_path):
    for name, text in ("none", "max\n"), ("some", "123456\n"):
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hits, "_CGROUP_LIMITS", [tmp_path / "none", tmp_path / "missing"])
    assert hits.host_memory() > 123456
    monkeypatch.setattr(hits, "_CGROUP_LIMITS", [tmp_path / "some"])
    assert hits.host_memory() == 123456


@pytest.mark.gpu
def test_too_many_hits_for_a_gpu():
    rows = jm.to_device(np.ones((300_000, 16), np.uint8), "cuda")
    with pytest.raises(MemoryError, match=r"90,000,000,000 hits.* cuda:0 has no room"):
        jm.within(rows, rows, 0)
