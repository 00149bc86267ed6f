"""The default number of threads heeds what the process was given."""

import os

import pytest

from jointmatrix.backends import cpu
from jointmatrix.backends.cpu import quota


@pytest.fixture(autouse=True)
def sixteen_cpus(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(quota, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(quota, "MOUNT", tmp_path)
    for name in "JOINTMATRIX_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    quota._least_quota.cache_clear()
    yield
    quota._least_quota.cache_clear()


def version_1(folder, microseconds):
    return {f"cpu/{folder}/cpu.cfs_quota_us": microseconds, f"cpu/{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, 16),
        ({"cgroup": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"cgroup": "0::/", "cpu.max": "10000 100000"}, 1),
        ({"cgroup": "0::/", "cpu.max": "6400000 100000"}, 16),
        ({"cgroup": "0::/pod/job", "pod/cpu.max": "100000 50000", "pod/job/cpu.max": "400000 100000"}, 2),
        (
            {
                "cgroup": "3:cpuset:/\n2:cpu,cpuacct:/job\n0::/",
                **version_1(".", -1),
                **version_1("job", 400000),
            },
            4,
        ),
        ({"cgroup": "2:cpu,cpuacct:/docker/unseen", **version_1(".", 200000)}, 2),
    ],
)
def test_a_control_groups_quota(tmp_path, files, threads):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu.thread_count() == threads


@pytest.mark.parametrize(("text", "threads"), [("1", 1), (" 4,2", 4), ("64", 16), ("0", 16), ("many", 16)])
def test_openmps_variable_lowers_the_default(monkeypatch, text, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert cpu.thread_count() == threads
    monkeypatch.setenv("JOINTMATRIX_THREADS", "20")
    assert cpu.thread_count() == 20
