"""Databases that do not lie beside the queries, and the bound on memory."""

import itertools
import tracemalloc

import numpy as np
import pytest
from search_reference import assert_nearest, random_rows

import jointmatrix as jm
from jointmatrix.isa.targets import as_target
from jointmatrix.ops.search import config
from jointmatrix.ops.search.ranks import Metric
from jointmatrix.runtime.places import Place

LIMIT = 64 << 20


def on_host(found):
    return [jm.to_device(x, "cpu") for x in found]


@pytest.mark.parametrize(("queries", "width"), [(2, 21), (140, 32)])
@pytest.mark.usefixtures("small_workspace")
def test_a_memory_map(device, metric, rng, tmp_path, queries, width):
    wanted, rows = random_rows(rng, queries, width), random_rows(rng, 9001, width)
    np.save(tmp_path / "rows.npy", rows)
    with device.holding(wanted) as (placed,):
        found = jm.nearest(placed, np.load(tmp_path / "rows.npy", mmap_mode="r"), 30, metric)
        assert type(found[0]) is type(placed)
    assert_nearest(on_host(found), wanted, rows, 30, metric)


def test_nothing_of_the_database_is_kept(device, rng):
    wanted, rows = random_rows(rng, 9, 21), random_rows(rng, 500, 21)
    with device.holding(wanted) as (placed,):
        for _ in range(2):
            assert_nearest(on_host(jm.nearest(placed, rows, 20)), wanted, rows, 20, "hamming")
            rows[...] = random_rows(rng, 500, 21)


def test_the_workspace_is_bounded():
    kinds = [Metric.of("hamming", 8), Metric.of("tanimoto", 2**24)]
    places = [Place("cpu", as_target(name), check=True) for name in ("cpu", "sm_80", "sm_90")]
    counts, lengths, widths = (1, 4, 5, 129, 10**6), (1024, 10**6, 10**12), (16, 128, 2**21)
    for *facts, place in itertools.product(counts, lengths, widths, (1, 10, 1024), kinds, (0, 1, 2), places):
        problem = config.Problem(*facts)
        assert sum(config.workspace(problem, config.choose_sizes(problem, place))) <= LIMIT


def test_memory_does_not_grow_with_the_database(rng):
    """The rows are all one row, so the database takes no memory, but a copy of it or its scores would."""
    wanted, row = random_rows(rng, 3, 21), random_rows(rng, 1, 21)

    def peak(count):
        tracemalloc.start()
        try:
            assert jm.nearest(wanted, np.broadcast_to(row, (count, 21)), 10)[1].tolist() == [[*range(10)]] * 3
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1_100_000)  # compiles
    small, large = peak(1_100_000), peak(3_300_000)
    assert 1 << 20 < large < min(small + (1 << 20), LIMIT)


@pytest.fixture
def dask_array():
    return pytest.importorskip("dask.array")


def test_a_dask_cluster(dask_array, rng):
    distributed = pytest.importorskip("distributed")
    wanted, rows = random_rows(rng, 2, 3), random_rows(rng, 2000, 3)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        database = dask_array.from_array(rows, chunks=(100, 2)).persist()
        with distributed.get_task_stream() as log:
            found = jm.nearest(wanted, database, 150, "tanimoto")
    assert_nearest(found, wanted, rows, 150, "tanimoto")
    assert sum("search_chunk" in str(task["key"]) for task in log.data) == 20


def test_dask_chunks_of_unknown_and_no_length(dask_array, device, metric, rng):
    wanted, rows = random_rows(rng, 2, 600), random_rows(rng, 300, 600)
    keep = (np.arange(300) // 50 != 1) & (rng.random(300) < 0.5)
    database = dask_array.from_array(rows, chunks=(50, -1))[dask_array.from_array(keep, chunks=50)]
    with device.holding(wanted) as (placed,):
        found = jm.nearest(placed, database, 40, metric)
        assert type(found[0]) is type(placed)
        with pytest.raises(ValueError, match=f"only {keep.sum()} rows"):
            jm.nearest(placed, database, 299, metric)
    assert_nearest(on_host(found), wanted, rows[keep], 40, metric)


def test_a_bad_dask_array_is_refused_before_it_is_computed(dask_array):
    wanted = np.zeros((1, 4), np.uint8)
    with pytest.raises(TypeError, match=r"queries\.compute\(\)"):
        jm.nearest(dask_array.from_array(wanted), wanted, 1)
    with pytest.raises(TypeError, match="holds float64"):
        jm.nearest(wanted, dask_array.zeros((10**9, 4)), 1)
    with pytest.raises(ValueError, match=r"32 bits.* 40"):
        jm.nearest(wanted, dask_array.zeros((10**9, 5), dtype=np.uint8), 1)
