"""The disk cache, through whole processes."""

import os
import subprocess
import sys

import pytest

from jointmatrix.backends.llvm.cache import cached

SCRIPT = """
import sys, numpy as np, jointmatrix as jm
from jointmatrix.backends.llvm.codegen import Machine
if "no-llvm" in sys.argv:
    Machine._optimise = None
a = np.arange(12, dtype=np.float32).reshape(3, 4)
assert (jm.matmul(a, a.T) == a @ a.T).all()
"""


def start(folder, *args):
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT, *args], env=os.environ | {"JOINTMATRIX_CACHE": str(folder)}
    )


def test_two_processes_fill_the_cache_and_a_third_compiles_nothing(tmp_path):
    assert [process.wait() for process in [start(tmp_path), start(tmp_path)]] == [0, 0]
    assert [path.suffix for path in tmp_path.iterdir()] == [""]
    assert start(tmp_path, "no-llvm").wait() == 0


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: x * 2]
)
def test_a_damaged_file_is_built_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("JOINTMATRIX_CACHE", str(tmp_path))
    cached("key", lambda: b"first")
    [path] = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached("key", lambda: b"second") == b"second"
    assert cached("key", lambda: b"third") == b"second"


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file" / "cache").wait() == 0
