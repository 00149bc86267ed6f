"""How many CPUs the process may keep busy, by its affinity mask and its control groups."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MEMBERSHIPS, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _quotas() -> Iterator[int]:
    """Those of the process's group and of each above it. A container may see its own group as the root."""
    for line in MEMBERSHIPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            root, files = MOUNT, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = MOUNT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            with suppress(OSError):
                quota, period = " ".join((root / folder / name).read_text() for name in files).split()
                if quota.isdecimal():  # no limit is "max" or -1
                    yield -(int(quota) // -int(period))


@cache
def _least_quota() -> int | None:
    with suppress(OSError):
        return min(_quotas(), default=None)
    return None


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, _least_quota() or cpus)
