"""A short run of the random kernels. `python -m hunt` makes a long one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import support

import jointmatrix as jm
from hunt.generator import LARGE, Kernel
from hunt.trial import Trial, find_backend


@pytest.mark.parametrize(
    ("on", "seeds"),
    [
        ("cpu", range(1, 13)),
        ("check:sm_90", range(0, 5 * LARGE, LARGE)),
        ("check:gfx942", range(13, 25)),
        ("emulate:sm_80", range(26, 29)),
        ("gfx90a", range(29, 31)),
        *(
            pytest.param(x, range(100, 160), marks=pytest.mark.thorough)
            for x in ("cpu", "gfx942", "ptxas:sm_75")
        ),
        pytest.param("gpu", [*range(50), 358], marks=pytest.mark.gpu),
    ],
)
def test_random_kernels_agree_with_numpy(on, seeds):
    for seed in seeds:
        print("seed", seed)
        Trial(seed).check(on)


@pytest.mark.parametrize(("right", "wrong"), [(" - ", " + "), ("'max'", "'min'"), ("'xor'", "'and'")])
def test_a_kernel_that_is_compiled_wrongly_is_found(monkeypatch, right, wrong):
    run_cell = support.run_cell
    monkeypatch.setattr(support, "run_cell", lambda source: run_cell(source.replace(right, wrong)))
    with pytest.raises(AssertionError, match="differ"):
        for seed in (seed for seed in range(1000) if right in Kernel(seed).source):
            Trial(seed).check("check:cpu")


def test_the_command_outlives_an_abort_and_resumes(tmp_path):
    script = """
import os, runpy, sys
from hunt.trial import Trial, find_backend
Trial.check = lambda self, _: self.seed == int(os.environ["FATAL"]) and os._exit(6)
runpy.run_module("hunt", run_name="__main__")
"""
    log, paths = tmp_path / "log", os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])

    def hunt(fatal):
        command = [sys.executable, "-c", script, "2", "5", "--log", log]
        return subprocess.run(command, env=os.environ | {"FATAL": fatal, "PYTHONPATH": paths}).returncode

    assert (hunt("3"), hunt("2")) == (1, 0)
    assert log.read_text().replace("matched", "passed").splitlines() == [
        "2 cpu passed",
        "3 cpu aborted",
        "4 cpu passed",
        "3 cpu passed",
    ]


@pytest.mark.parametrize("on", ["gfx90a", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (np.float32, 32),
        (np.int16, 32),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [(np.int8, 32), (np.float32, 8), (np.float64, 16), (np.float32, 64)]
        ),
    ],
)
def test_a_tile_that_is_wider_than_a_shared_array_may_start_before_it(rng, on, dtype, width):
    """Such an array's rows are permuted, and a place left of a row is not one in the row above."""

    @jm.kernel
    def through_shared(x, loaded, stored):
        i, shape = jm.group_id(0), (8, 2 * width)
        room, corner = jm.shared((8, width), x.dtype), (0, -1 - 3 * i)
        jm.store(room, (0, 0), jm.load(x, (0, 0), (8, width)))
        jm.store(loaded[i], (0, 0), jm.load(room, corner, shape))
        jm.store(room, corner, jm.load(x, (0, 0), shape))
        jm.store(stored[i], (0, 0), jm.load(room, (0, 0), (8, width)))

    x = rng.integers(1, 128, (8, 2 * width)).astype(dtype)
    loaded, stored = np.zeros((3, 8, 2 * width), dtype), np.zeros((3, 8, width), dtype)
    find_backend(on, False)[0].run(through_shared, 3, x, loaded, stored)
    for i, shift in enumerate((1, 4, 7)):
        support.assert_same(loaded[i], np.pad(x[:, :width], [(0, 0), (shift, width - shift)]))
        support.assert_same(stored[i], x[:, shift : shift + width])
