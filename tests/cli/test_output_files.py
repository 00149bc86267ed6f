"""A failed or interrupted write loses nothing and leaves nothing; a file's size follows its content."""

import os
import resource
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

LINES = [
    "matmul a.npy a.npy -o out.npy",
    "nearest rows.fps rows.fps -o out.csv",
    "nearest rows.fps rows.fps -o out.npz",
    "cluster rows.fps --threshold 0.5 -o out.csv",
    "layout mma.sync.aligned.m8n8k4 -o out.svg",
]
LAYOUT = "layout mma.sync.aligned.m8n8k4"


@pytest.fixture(autouse=True)
def _inputs(command):
    np.save("a.npy", np.ones((64, 64), np.float32))
    Path("rows.fps").write_text("".join(f"{i:04x}\trow{i}\n" for i in range(300)))


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def run(*args, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, *args], env=environment, stderr=subprocess.PIPE, **options)


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("line", LINES)
def test_no_room_names_the_file_and_the_cause(command, line):
    command(line)
    before = contents()
    with room_for(5000):
        result = command(line, status=1)
    assert result.stderr.splitlines()[-1] == f"error: {line.split()[-1]}: File too large"
    assert contents() == before


@pytest.mark.parametrize("line", ["nearest rows.fps rows.fps", LAYOUT + " --json"])
def test_no_room_on_standard_output(line):
    with open("/dev/full", "w") as full:
        done = run("-m", "jointmatrix", *line.split(), stdout=full)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == b"error: standard output: No space left on device"


SIGNALLED = """
import signal, sys
from jointmatrix.cli import main, searching

def write(file, result):
    file.write(b"half")
    signal.raise_signal({number})
    file.write(b" and the rest")

signal.signal({number}, signal.{handler})
searching._write_csv = write
main.app("nearest rows.fps rows.fps -o out.csv".split())
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["term", "hup"])
def test_a_signal_while_writing_leaves_the_old_file_alone(number):
    Path("out.csv").write_text("old")
    before = contents()
    assert run("-c", SIGNALLED.format(number=int(number), handler="SIG_DFL")).returncode == -number
    assert contents() == before


def test_an_ignored_signal_stays_ignored():
    assert run("-c", SIGNALLED.format(number=int(signal.SIGHUP), handler="SIG_IGN")).returncode == 0
    assert Path("out.csv").read_text() == "half and the rest"


def test_one_long_id_does_not_pad_the_others(command):
    ids = ["é" * 2000, *(f"row{i}" for i in range(1, 100))]
    Path("rows.fps").write_text("".join(f"{i:04x}\t{name}\n" for i, name in enumerate(ids)))
    line = "nearest rows.fps rows.fps -k 100 -o out.npz"
    command("nearest rows.fps rows.fps -k 100")
    tracemalloc.start()
    try:
        command(line)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    with np.load("out.npz") as saved:
        assert saved["query_ids"].tolist() == ids
        assert saved["ids"].tolist() == np.array(ids, object)[saved["indices"]].tolist()
    assert Path("out.npz").stat().st_size < 500_000 and peak < 20_000_000  # padded, the ids take 80 MB
