"""The GPU's kernels: under the checker, as PTX, and at full size on a card."""

import re

import numpy as np
import pytest
from search_reference import assert_nearest, exact_scores, random_rows
from support import BACKENDS, assert_same, ptxas

import jointmatrix as jm
from jointmatrix.ir import Options
from jointmatrix.ops.search import config, rows, scan, search, selection
from jointmatrix.ops.search.ranks import WORST, Metric
from jointmatrix.runtime.kernel import Kernel
from jointmatrix.runtime.places import Place, host_place


@pytest.mark.parametrize(
    ("target", "metric", "queries", "width"),
    [
        ("sm_90", "tanimoto", 5, 144),
        ("sm_90", "hamming", 1, 21),
        ("cpu", "hamming", 3, 16),
    ],
)
def test_the_checker_finds_no_fault(rng, target, metric, queries, width):
    wanted, database = random_rows(rng, queries, width), random_rows(rng, 270, width)
    with jm.emulate(target, check=True):
        assert_nearest(jm.nearest(wanted, database, 2, metric), wanted, database, 2, metric)


@pytest.mark.parametrize(("most", "queries", "width"), [(99, 70, 32), (0, 130, 48), (0, 5, 144)])
def test_hoppers_scans_gather_ranks_over_several_tiles(monkeypatch, rng, most, queries, width):
    """The rows are dense, so those past the end would be the nearest to the first query."""
    monkeypatch.setattr(config, "_SCAN_COUNTS", most)
    monkeypatch.setattr(config, "MIN_BLOCK", 64)
    monkeypatch.setattr(config, "_HOPPER_BLOCK", 64)
    monkeypatch.setattr(Place, "processors", lambda place: 1)
    with jm.emulate("sm_90", check=True):
        wanted, database = random_rows(rng, queries, width), random_rows(rng, 1100, width) | 1
        wanted[0] = 0
        minima = np.full((queries, 24), -1, np.int32)[:, :18]
        problem = config.Problem(queries, 1100, width, 1, Metric.of("hamming", 8 * width), 0)
        sizes = config.choose_sizes(problem, place := host_place())
        counts = np.full((1280, 1), scan.PAST_THE_END, np.int32)
        counts[:1100, 0] = np.bitwise_count(database).sum(1)
        function, grid, shape = config.scanning(problem, sizes, place)
        assert shape.pipeline.run > 1 and sizes.counts == (most == 0)
        arrays = wanted, database, None, counts if sizes.counts else None, minima
        Kernel(function, shape.options)[grid](*arrays, shape)
    distances = exact_scores(wanted, database, "hamming") - np.bitwise_count(wanted).sum(1, np.int32)[:, None]
    assert_same(minima, np.minimum.reduceat(distances, range(0, 1100, 64), axis=1))


def test_amd_code_searches_a_database_that_streams_from_the_host(rng):
    wanted, database = random_rows(rng, 5, 21), random_rows(rng, 270, 21)
    with BACKENDS["gfx90a"].holding(wanted) as (placed,):
        found = [jm.to_device(x, "cpu") for x in jm.nearest(placed, database, 2, "tanimoto")]
    assert_nearest(found, wanted, database, 2, "tanimoto")


def test_selection_survives_a_list_that_overflows_its_slots(backend, rng):
    """All the good items are dealt to a few slots, so the first bound lets nearly all of them through."""
    if backend.name == "ptxas":
        pytest.skip("the kernels' PTX has its own test")
    slots, k = 16, 8
    listed = rng.integers(50, 60, (2, 40 * slots - 3), np.int32)
    listed[:, np.arange(listed.shape[1]) % slots < k - 1] -= 50
    listed[1, 5:] = WORST
    best, indices = np.full((2, k), 3, np.int32), np.tile(np.arange(k), (2, 1))
    best[:, :2] = 0
    expected = np.hstack([best, listed])
    order = np.argsort(expected, axis=1, kind="stable")[:, :k]
    kernel = Kernel(selection.select, Options(2, trusted=True))
    padded = np.pad(listed, ((0, 0), (0, 3)))[:, :-3]  # each row starts on 16 bytes
    backend.run(kernel, 2, padded, None, best, indices, k, k, config.Selection(slots, 1, 1, 2))
    assert indices.tolist() == order.tolist()
    assert best.tolist() == np.take_along_axis(expected, order, 1).tolist()


@pytest.mark.parametrize(
    ("target", "metric", "queries", "instruction"),
    [
        ("sm_90", "tanimoto", 4096, "wgmma.mma_async.sync.aligned.m64n128k256.s32.b1.b1.and.popc"),
        ("sm_90", "hamming", 64, "wgmma.mma_async.sync.aligned.m64n128k256.s32.b1.b1.and.popc"),
        ("sm_80", "hamming", 4096, "mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"),
        ("sm_75", "hamming", 1, "popc.b64"),
    ],
)
def test_the_kernels_assemble_cleanly(monkeypatch, target, metric, queries, instruction):
    sources = {}

    def compile_instead(function, grid, *args, config):
        if (function, config) not in sources:
            sources[function, config] = (
                Kernel(function, config.options).compile(*args, config, target=target).asm
            )

    for module in search, rows:
        monkeypatch.setattr(module, "launch", compile_instead)
    monkeypatch.setattr(Place, "processors", lambda place: 132)
    with jm.emulate(target, check=True):
        jm.nearest(np.empty((queries, 128), np.uint8), np.empty((2**20, 128), np.uint8), 10, metric)
    [scanning] = [asm for (function, _), asm in sources.items() if "scan" in function.__name__.split("_")]
    assert instruction in scanning
    for asm in sources.values() if target == "sm_90" else [scanning]:
        report = ptxas(asm)
        assert "C75" not in report and re.search(r"\b0 bytes spill stores", report), report


@pytest.fixture(scope="module")
def database():
    some = random_rows(np.random.default_rng(1), 2**16, 128)
    return np.vstack([np.roll(some, shift, axis=1) for shift in range(17)])[: 2**20 + 12_345]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "k", "portable"),
    [
        (1, 10, False),
        (64, 1, False),
        (4096, 10, False),
        (300, 1024, False),
        (130, 100, True),
        (500, 10, True),
    ],
)
def test_a_large_database(monkeypatch, rng, database, metric, queries, k, portable):
    if portable:
        monkeypatch.setattr(config, "_HOPPER", None)
    wanted = random_rows(rng, queries, 128)
    sample = [0, queries // 2, queries - 1]
    placed = jm.to_device(wanted, "cuda")
    resident = [jm.to_device(x, "cpu") for x in jm.nearest(placed, jm.to_device(database, "cuda"), k, metric)]
    assert_nearest([x[sample] for x in resident], wanted[sample], database, k, metric)
    for x, y in zip(resident, jm.nearest(placed, database, k, metric)):
        np.testing.assert_array_equal(x, jm.to_device(y, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 21, 64, 96, 256, 528])
def test_each_width_in_each_of_hoppers_scans(rng, metric, width):
    database = random_rows(rng, 2**25 // max(width, 64) + 77, width) | 1
    placed = jm.to_device(database, "cuda")
    for queries, k in (3, 1), (65, 300), (385, 2), (640, 20):
        wanted, sample = random_rows(rng, queries, width), [0, queries // 2, queries - 1]
        wanted[-1] = 0  # nearest to the rows past the end
        found = jm.nearest(jm.to_device(wanted, "cuda"), placed, k, metric)
        assert_nearest([jm.to_device(x, "cpu")[sample] for x in found], wanted[sample], database, k, metric)
