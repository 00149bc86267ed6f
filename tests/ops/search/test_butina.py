import numpy as np
import pytest
from search_reference import assert_clusters, random_rows

import jointmatrix as jm
from jointmatrix.ops.search import butina, within


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize(
    ("metric", "threshold"),
    [("tanimoto", 0.6), pytest.param("hamming", 4, marks=pytest.mark.thorough),
     pytest.param(jm.Tversky(1, 0), 0.9, marks=pytest.mark.thorough)],
    ids=str,
)  # fmt: skip
def test_clusters(monkeypatch, run, rng, in_batches, metric, threshold):
    if in_batches:
        monkeypatch.setattr(within, "LISTED_HITS", 10)
        monkeypatch.setattr(butina, "_BATCH_HITS", 200)
    rows = random_rows(rng, 900, 3)
    found = run(jm.butina, rows, threshold, metric)
    assert_clusters(found, rows, threshold, metric)
    assert 10 < len(found[1]) < 800


def test_no_row_one_row_and_one_cluster(run, rng):
    rows = random_rows(rng, 300, 3)
    for some, threshold in (rows[:0], 0.5), (rows[:1], 0.5), (rows, 0), (0 * rows, 0.5):
        assert_clusters(run(jm.butina, some, threshold), some, threshold, "tanimoto")


def test_pairs_that_would_not_fit_in_memory_are_never_listed(monkeypatch):
    monkeypatch.setattr(within, "host_memory", lambda: 1 << 20)
    labels, centroids = jm.butina(np.ones((3000, 3), np.uint8), 1)
    assert not labels.any() and centroids.tolist() == [2999]
