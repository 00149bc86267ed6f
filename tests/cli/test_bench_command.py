"""`jointmatrix bench`. No test looks at a real time."""

import sys
from pathlib import Path

import numpy as np
import pytest
from harness.backend import stand_in

from jointmatrix.cli import bench, timing, workloads

SMALL = "--size 64 --rounds 1"


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(timing, "rested_seconds", timing.wall_seconds)


@pytest.mark.parametrize(("device", "count"), [("cpu", 4), pytest.param("cuda", 8, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("peers", [True, False])
def test_every_op_with_and_without_its_peer(command, monkeypatch, device, count, peers):
    for module in () if peers else ("torch", "faiss"):
        monkeypatch.setitem(sys.modules, module, None)
    results = command.json(f"bench {SMALL} --device {device}")["results"]
    assert len(results) == count
    for x in results:
        if peers or x["peer"] == "NumPy":
            assert x["ratio"] == pytest.approx(x["peer_seconds"] / x["seconds"]) and not x["needs"]
        else:
            assert x["seconds"] > 0 and x["ratio"] is None and x["needs"]


def test_a_gpu_without_pytorch_is_timed_alone(command, monkeypatch):
    stand_in()
    monkeypatch.setattr(bench, "workloads", lambda *args: [next(workloads.workloads(*args))])
    monkeypatch.setattr(bench, "_QUEUED", 1)
    result = command(f"bench matmul {SMALL} --device hip")
    assert "on AMD gfx90a" in result.stdout and "GOP/s" in result.stdout
    assert "Install PyTorch for this GPU" in result.stderr


def test_a_missing_peer_names_its_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    result = command(f"bench nearest {SMALL} --device cpu -o chart.svg", status=1)
    assert "pip install faiss-cpu" in result.stderr and "a chart needs a peer" in result.stderr
    assert "GOP/s" in result.stdout and not [*Path().iterdir()]


def test_the_table_and_the_chart_show_the_ratio(command, monkeypatch):
    monkeypatch.setattr(timing, "compare", lambda *_: (1e-5, 4e-5, 4.0))
    lines = command(f"bench matmul {SMALL} --device cpu -o chart.svg").stdout.splitlines()
    ours, peer = (line.split() for line in lines[3:5])
    assert ours[2:] == ["52.4", "GOP/s", "4.00×"] and peer[2:] == ["13.1", "GOP/s"]
    assert len(ours[1]) == 4 * len(peer[1])
    chart = Path("chart.svg").read_text()
    assert chart.count(">4.00<") == chart.count(">NumPy<") == 2


def test_a_wrong_result_is_not_timed(command, monkeypatch):
    monkeypatch.setattr(workloads, "matmul", lambda a, b: np.float32(1.001) * a @ b)
    assert "matmul, float32, 64³ is wrong" in command.error(f"bench matmul {SMALL} --device cpu")


def test_turns_alternate_and_the_ratio_is_the_median_of_the_rounds():
    times, order = {"ours": iter([0, 1, 2, 9]), "peer": iter([0, 3, 4, 9])}, []
    ours, peer = (lambda who=who: order.append(who) or next(times[who]) for who in times)
    assert timing.compare(ours, peer, lambda call: call(), rounds=3) == (2, 4, 2)
    assert order[2:] == ["peer", "ours", "ours", "peer", "peer", "ours"]
