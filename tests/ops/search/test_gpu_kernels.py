"""The GPU's kernels: under the checker, as PTX, and at full size on a card."""

import re

import numpy as np
import pytest
from search_reference import assert_clusters, assert_nearest, assert_within, exact_scores, random_rows
from support import BACKENDS, assert_same, ptxas

import jointmatrix as jm
from jointmatrix.ops.search import config, scanner, within
from jointmatrix.ops.search.arguments import read_rows
from jointmatrix.ops.search.kernels import selection
from jointmatrix.ops.search.kernels.order import Blocks, position_of
from jointmatrix.ops.search.kernels.scores import ABSENT, WORST, Items
from jointmatrix.ops.search.metrics import read_metric
from jointmatrix.ops.search.request import Request
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import PlannedCall, Recorder


@pytest.mark.parametrize(
    ("target", "metric", "queries", "width"),
    [
        ("sm_90", "tanimoto", 3, 16),
        pytest.param("sm_90", "tanimoto", 5, 144, marks=pytest.mark.thorough),
        ("sm_90", "hamming", 1, 21),
        ("cpu", "hamming", 7, 16),
        pytest.param("sm_80", "cosine", 5, 24, marks=pytest.mark.thorough),
        pytest.param("gfx942", "tanimoto", 5, 24, marks=pytest.mark.thorough),
    ],
)
def test_the_checker_finds_no_fault(rng, target, metric, queries, width):
    wanted, database, where = (
        random_rows(rng, queries, width),
        random_rows(rng, 271, width),
        rng.random(271) < 0.5,
    )
    threshold = 3 * width if metric == "hamming" else 0.36
    with jm.emulate(target, check=True):
        assert_nearest(
            jm.nearest(wanted, database, 2, metric, where=where), wanted, database, 2, metric, where
        )
        assert_within(jm.within(wanted, database, threshold, metric), wanted, database, threshold, metric)


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_checker_on_clusters_a_second_pass_and_a_large_k(monkeypatch, rng, target):
    monkeypatch.setattr(within, "LISTED_HITS", 5)
    monkeypatch.setattr(config, "_SHARED_SLOTS", 16)
    some = random_rows(rng, 40, 2)
    with jm.emulate(target, check=True):
        assert_clusters(jm.butina(some, 0.5), some, 0.5, "tanimoto")
        assert_nearest(jm.nearest(some[:24], None, 20), some[:24], None, 20, "hamming")


def _copy(target, source):
    for row, col in jm.tiles(source.shape, (32, 32)):
        jm.store(target, (row, col), jm.load(source, (row, col), (32, 32)))


@pytest.mark.thorough(but="^99")
@pytest.mark.parametrize(
    ("most", "queries", "width"),
    [(99, 70, 32), (99, 5, 24), (0, 130, 48), (0, 5, 144), (0, 5, 384), (0, 5, 640), (0, 130, 120)],
)
def test_hoppers_scans_gather_ranks_over_several_tiles(monkeypatch, rng, most, queries, width):
    """The rows are dense, so those past the end would be the nearest to the first query."""
    monkeypatch.setattr(config, "_SCAN_COUNTS", most)
    monkeypatch.setattr(config, "_MIN_BLOCK", 64)
    monkeypatch.setattr(config, "_HOPPER_BLOCK", 64)
    monkeypatch.setattr(Device, "processors", lambda device: 1)
    wanted, database = random_rows(rng, queries, width), random_rows(rng, 1100, width) | 1
    wanted[0] = 0

    def record(plan, request):
        own = scanner.Scanner(plan, request, 1)
        [step] = own.steps()
        plan.launch(jm.kernel(_copy), 1, plan.result(step.table.geometry.shape, jm.int32), step.table)
        return step.config.blocks

    with jm.emulate("sm_90", check=True):
        given = read_rows(wanted, "x").rows, read_rows(database, "y").rows
        call = PlannedCall(record, Request(*given, read_metric("hamming", 8 * width)))
        found = call.run()
    distances = exact_scores(wanted, database, "hamming") - np.bitwise_count(wanted).sum(1, np.int32)[:, None]
    blocks = position_of(np.arange(1100), call.plan.notes) // 64
    for block, column in enumerate(found.T):
        if (blocks == block).any():
            assert_same(column, distances[:, blocks == block].min(1))
        else:
            assert (column >= ABSENT).all()


@pytest.mark.thorough(but="tanimoto")
@pytest.mark.parametrize("metric", ["tanimoto", jm.Tversky(0.25, 2)], ids=str)
def test_a_screen_loses_no_nearer_row(monkeypatch, rng, metric):
    """The first query is empty, the second shares no bit with the leading rows, and short rows often tie."""
    monkeypatch.setattr(config, "_SCAN_COUNTS", 0)
    monkeypatch.setattr(config, "_SCREENED_TOGETHER", 1)
    wanted, database = np.zeros((6, 16), np.uint8), np.zeros((1030, 16), np.uint8)
    wanted[2:, :2], database[:, :2] = random_rows(rng, 4, 2), random_rows(rng, 1030, 2)
    wanted[1, 5] = database[1029, 5] = 1
    screened, exact_blocks = [], config.exact_blocks
    monkeypatch.setattr(config, "exact_blocks", lambda *x: screened.append(exact_blocks(*x)) or screened[-1])
    with jm.emulate("sm_90", check=True):
        assert_nearest(jm.nearest(wanted, database, 4, metric), wanted, database, 4, metric)
    assert all(screened) and screened


def test_interleaved_blocks_that_tie_give_the_lowest_row():
    """Rows of 24 bytes have a period of 2. The first block has the even ones."""
    database = np.full((600, 24), 255, np.uint8)
    database[[1, 4]] = 0
    with jm.emulate("sm_90", check=True):
        assert jm.nearest(np.zeros((3, 24), np.uint8), database, 1)[1].tolist() == [[1]] * 3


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
    kernel = jm.kernel(selection.select, subgroups=2)
    backend.run(kernel, 2, listed, None, Items(best, indices), None, k, selection.Config(slots, Blocks(1)))
    assert indices.tolist() == order.tolist()
    assert best.tolist() == np.take_along_axis(expected, order, 1).tolist()


@pytest.mark.thorough(but="sm_90")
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

    def compile_instead(plan, kernel, grid, *args):
        key = kernel.__name__, args[-1], *(x is None for x in args)
        sources[key] = sources.get(key) or kernel.compile(*args, target=target).asm

    monkeypatch.setattr(Recorder, "launch", compile_instead)
    monkeypatch.setattr(Device, "processors", lambda device: 132)
    with jm.emulate(target, check=True):
        jm.nearest(np.empty((queries, 128), np.uint8), np.empty((2**20, 128), np.uint8), 10, metric)
    scans = [asm for (name, *_), asm in sources.items() if name.startswith("scan")]
    assert scans and all(instruction in asm for asm in scans)
    for asm in sources.values() if target == "sm_90" else scans:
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
@pytest.mark.parametrize("metric", ["tanimoto", "dice", jm.Tversky(0.9, 0.1), jm.Tversky(0, 1)], ids=str)
@pytest.mark.parametrize("width", [3, 128])
def test_a_screen_with_ties_and_filters(rng, metric, width):
    wanted, database = random_rows(rng, 512, width), random_rows(rng, 200_000, width)
    wanted[0], sample = 0, slice(None, None, 32)
    placed = [jm.to_device(x, "cuda") for x in (wanted, database)]
    for where in rng.random(200_000) < 0.5, np.arange(200_000) > 150_000:
        found = [jm.to_device(x, "cpu")[sample] for x in jm.nearest(*placed, 10, metric, where=where)]
        assert_nearest(found, wanted[sample], database, 10, metric, where)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 21, 64, 96, 111, 125, 256, 528])
def test_each_width_in_each_of_hoppers_scans(rng, metric, width):
    database = random_rows(rng, 2**25 // max(width, 64) + 77, width) | 1
    placed = jm.to_device(database, "cuda")
    for queries, k in (3, 1), (65, 300), (385, 2), (640, 20):
        wanted, sample = random_rows(rng, queries, width), [0, queries // 2, queries - 1]
        wanted[-1] = 0  # nearest to the rows past the end
        found = jm.nearest(jm.to_device(wanted, "cuda"), placed, k, metric)
        assert_nearest([jm.to_device(x, "cpu")[sample] for x in found], wanted[sample], database, k, metric)


@pytest.mark.gpu
def test_a_busy_scan_gives_the_same_each_time(rng, database):
    """Its slots are refilled as soon as they are released, while products keep shared memory busy."""
    placed = [jm.to_device(x, "cuda") for x in (random_rows(rng, 768, 128), database)]
    first, *others = (jm.to_device(jm.nearest(*placed, 10)[1], "cpu") for _ in range(100))
    assert all(np.array_equal(first, x) for x in others)
