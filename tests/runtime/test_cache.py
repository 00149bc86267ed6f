"""The disk cache, through whole processes."""

import os
import subprocess
import sys

import pytest

from jointmatrix import PerformanceWarning
from jointmatrix.backends.llvm import cache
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


def test_the_entries_that_went_unused_for_longest_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("JOINTMATRIX_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 32 * 4096)
    (notes := tmp_path / "notes").write_bytes(bytes(1 << 20))
    for number in range(100):
        cached(str(number), lambda: b"code")
        for path in tmp_path.iterdir():  # a second passes
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
        assert cached("0", lambda: b"built again") == b"code"
        assert len([*tmp_path.iterdir()]) <= 32 + 1
    kept = [number for number in range(1, 100) if cache.read(str(number))]
    assert kept == [*range(kept[0], 100)]
    assert len(kept) >= 28
    assert notes.exists()


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770, "another's"])
def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("JOINTMATRIX_CACHE", str(tmp_path))
    cached("key", lambda: b"planted")
    if mode != "another's":
        tmp_path.chmod(mode)
    elif os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    else:
        os.chown(tmp_path, 1, -1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.warns(PerformanceWarning, match="other users can write to") as caught:
        assert [cached(key, lambda: b"built") for key in ("key", "other")] == [b"built"] * 2
    assert len(caught) == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_file_that_others_can_write_to_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("JOINTMATRIX_CACHE", str(tmp_path))
    cached("key", lambda: b"planted")
    next(tmp_path.iterdir()).chmod(0o666)
    assert [cached("key", lambda x=x: x) for x in (b"built", b"again")] == [b"built"] * 2
