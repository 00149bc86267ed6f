"""The chips that code is compiled for."""

from __future__ import annotations

from dataclasses import dataclass

from jointmatrix.errors import DeviceError

KIB = 1024


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    vendor: str
    generation: int  # orders one vendor's chips
    lanes: int  # of a sub-group
    shared_bytes: int  # the most that one work-group may use


CPU = Target("cpu", "cpu", 0, lanes=1, shared_bytes=4096 * KIB)

_NVIDIA_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_NVIDIA = [Target(f"sm_{sm}", "nvidia", sm, 32, kib * KIB) for sm, kib in _NVIDIA_SHARED_KIB.items()]

TARGETS = {target.name: target for target in (CPU, *_NVIDIA)}


def as_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]


def nvidia_target(major: int, minor: int) -> Target:
    """The target whose code a chip of this compute capability runs: its own, or the nearest older one."""
    older = [target for target in _NVIDIA if target.generation <= 10 * major + minor]
    if not older:
        raise DeviceError(
            f"this GPU (sm_{major}{minor}) is not supported; the targets are {', '.join(TARGETS)}"
        )
    return older[-1]
