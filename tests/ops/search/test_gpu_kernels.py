"""The GPU's kernels: under the checker, as PTX, and at full size on a card."""

import re

import numpy as np
import pytest
from search_reference import assert_nearest, random_rows
from support import BACKENDS, ptxas

import jointmatrix as jm
from jointmatrix.compiler.ir import Options
from jointmatrix.ops.search import config, rows, search, selection
from jointmatrix.ops.search.ranks import WORST
from jointmatrix.runtime.kernel import Kernel
from jointmatrix.runtime.places import Place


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
    [scan] = [asm for (function, _), asm in sources.items() if "scan" in function.__name__.split("_")]
    assert instruction in scan
    for asm in sources.values() if target == "sm_90" else [scan]:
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
