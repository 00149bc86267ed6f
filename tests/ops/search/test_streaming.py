"""Databases that do not lie beside the queries, and the bound on memory."""

import itertools
import tracemalloc

import numpy as np
import pytest
from search_reference import assert_nearest, assert_within, random_rows

import jointmatrix as jm
from jointmatrix.dtypes import int32
from jointmatrix.isa.targets import as_target
from jointmatrix.ops.search import config, within
from jointmatrix.ops.search.kernels.scores import Scoring
from jointmatrix.ops.search.metrics import read_metric, read_threshold
from jointmatrix.runtime.device import Device

LIMIT = 64 << 20


def on_host(found):
    return [jm.to_device(x, "cpu") for x in found]


@pytest.mark.thorough(but="hamming-2|tanimoto-140")
@pytest.mark.parametrize(("queries", "width"), [(2, 21), (140, 32)])
@pytest.mark.usefixtures("small_workspace")
def test_a_memory_map(device, metric, rng, tmp_path, queries, width):
    wanted, rows = random_rows(rng, queries, width), random_rows(rng, 9001, width)
    np.save(tmp_path / "rows.npy", rows)
    mapped, where = np.load(tmp_path / "rows.npy", mmap_mode="r"), rng.random(9001) < 0.5
    threshold = 3 * width if metric == "hamming" else 0.4
    with device.holding(wanted) as (placed,):
        found = jm.nearest(placed, mapped, 30, metric, where=where)
        hits = jm.within(placed, mapped, threshold, metric, where=where)
        assert type(found[0]) is type(placed)
    assert_nearest(on_host(found), wanted, rows, 30, metric, where)
    assert_within(on_host(hits), wanted, rows, threshold, metric, where)


def test_nothing_of_the_database_is_kept(device, rng):
    wanted, rows = random_rows(rng, 9, 21), random_rows(rng, 500, 21)
    with device.holding(wanted) as (placed,):
        for _ in range(2):
            assert_nearest(on_host(jm.nearest(placed, rows, 20)), wanted, rows, 20, "hamming")
            rows[...] = random_rows(rng, 500, 21)


def test_the_workspace_is_bounded():
    """But for the slots of a k that is too large for it."""
    devices = [Device("cpu", as_target(name), check=True) for name in ("cpu", "sm_80", "sm_90")]
    counts, lengths, widths = (1, 5, 129, 10**6), (1024, 10**6, 10**12), (16, 1024, 2**21)
    cases = itertools.product(counts, lengths, widths, (0, 1, 1024, 10**4, 10**7), (0, 1, 2, 3), devices)
    for (count, length, width, k, way, device), name in itertools.product(cases, ("hamming", "cosine")):
        metric, skewed = (
            read_metric(name, 8 * width),
            config.Skewed(16, width + 16, width - 1) if way == 3 else None,
        )
        if k <= length and not (skewed and width > 1024):
            scoring = Scoring(metric, not k, int32 if k else read_threshold(1, metric, 8 * width).dtype)
            reserved = config.COPIED_BYTES * (way == 2)
            rows = config.planned_shape(count, length, width, "cuda", way == 2)[1]
            problem = config.Problem(count, rows, width, k, scoring, way == 1, skewed, reserved=reserved)
            size = reserved + sum(
                config.workspace(problem, config.choose_sizes(problem, device), device).values()
            )
            assert size <= LIMIT + 48 * k * (k > 10**4)


def test_memory_does_not_grow_with_the_database(rng):
    """The rows are all one row, so the database takes no memory, but a copy of it or its scores would."""
    wanted, row = (rng.random((count, 168)) < 0.5 for count in (3, 1))

    def peak(count):
        tracemalloc.start()
        try:
            assert (
                jm.nearest(wanted, np.broadcast_to(row, (count, 168)), 10)[1].tolist() == [[*range(10)]] * 3
            )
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


@pytest.mark.parametrize("listed", [10, 10**6])
def test_hits_and_a_filter_in_dask_chunks(monkeypatch, dask_array, device, rng, listed):
    monkeypatch.setattr(within, "LISTED_HITS", listed)
    wanted, rows, where = random_rows(rng, 2, 21), random_rows(rng, 300, 21), rng.random(300) < 0.5
    where[70:140] = False
    database = dask_array.from_array(rows, chunks=(70, 10))
    unknown = database[dask_array.ones(300, dtype=bool, chunks=70)]
    with device.holding(wanted) as (placed,):
        for given, chosen in (database, where), (unknown, dask_array.from_array(where, chunks=99)):
            found = jm.within(placed, given, 0.2, "tanimoto", where=chosen)
            assert_within(on_host(found), wanted, rows, 0.2, "tanimoto", where)
            assert_nearest(
                on_host(jm.nearest(placed, given, 50, where=chosen)), wanted, rows, 50, "hamming", where
            )
        with pytest.raises(ValueError, match=f"where keeps only {where.sum()} rows"):
            jm.nearest(placed, database, 299, where=where)
        with pytest.raises(ValueError, match="300 rows, but it has 299"):
            jm.within(placed, unknown, 3, where=where[1:])
        monkeypatch.setattr(within, "host_memory", lambda: 0)
        if listed < 600:
            with pytest.raises(MemoryError, match="600 hits"):
                jm.within(placed, unknown, 168)


def test_a_bad_dask_array_is_refused_before_it_is_computed(dask_array):
    wanted = np.zeros((1, 4), np.uint8)
    with pytest.raises(TypeError, match=r"queries\.compute\(\)"):
        jm.nearest(dask_array.from_array(wanted), wanted, 1)
    with pytest.raises(TypeError, match="holds float64"):
        jm.nearest(wanted, dask_array.zeros((10**9, 4)), 1)
    with pytest.raises(ValueError, match=r"32 bits.* 40"):
        jm.nearest(wanted, dask_array.zeros((10**9, 5), dtype=np.uint8), 1)


def test_each_plan_takes_a_part_of_the_queries_and_of_the_rows(monkeypatch, run, rng):
    for name, value in ("_PLANNED_PAIRS", 1), ("_PLANNED_CPU_PAIRS", 1), ("_SCANNED_ROWS", 200):
        monkeypatch.setattr(config, name, value)
    rows, where = random_rows(rng, 300, 16), rng.random(300) < 0.5
    assert_nearest(run(jm.nearest, rows, None, 3, where=where), rows, None, 3, "hamming", where)
    assert_within(run(jm.within, rows, None, 52, where=where), rows, None, 52, "hamming", where)
