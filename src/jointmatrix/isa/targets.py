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

CDNA2, CDNA3 = 2, 3
_AMD = [Target("gfx90a", "amd", CDNA2, 64, 64 * KIB), Target("gfx942", "amd", CDNA3, 64, 64 * KIB)]

TARGETS = {target.name: target for target in (CPU, *_NVIDIA, *_AMD)}


def as_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]


def nvidia_target(major: int, minor: int) -> Target:
    """The target whose code a chip of this compute capability runs: its own, or the nearest older one."""
    older = [target for target in _NVIDIA if target.generation <= 10 * major + minor]
    if not older:
        raise _unsupported(f"sm_{major}{minor}")
    return older[-1]


def amd_target(chip: str) -> Target:
    """AMD's machine code runs only on the chip that it was made for."""
    if chip not in [target.name for target in _AMD]:
        raise _unsupported(chip)
    return TARGETS[chip]


def _unsupported(chip: str) -> DeviceError:
    return DeviceError(f"this GPU ({chip}) is not supported; the targets are {', '.join(TARGETS)}")
