"""The chips that code is compiled for."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache

from jointmatrix.errors import DeviceError

KIB = 1024
NEWEST_PTX = 87  # that any code of ours needs
PORTABLE_CLUSTER = 8
# The newest PTX that a driver reads, by its CUDA version.
_PTX_OF_CUDA = {
    12000: 80,
    12010: 81,
    12020: 82,
    12030: 83,
    12040: 84,
    12050: 85,
    12070: 86,
    12080: NEWEST_PTX,
}


@dataclass(frozen=True, eq=False)
class Target:
    """A chip. The target of a device also has the limits of its driver, and of its share of the card."""

    name: str
    vendor: str
    generation: int  # orders one vendor's chips
    lanes: int  # of a sub-group
    shared_bytes: int  # the most that one work-group may use
    cluster: int = 1  # the most work-groups in a cluster
    ptx: int = NEWEST_PTX  # the newest version that NVIDIA's driver reads, as 82 for 8.2


CPU = Target("cpu", "cpu", 0, lanes=1, shared_bytes=4096 * KIB)

_NVIDIA_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_NVIDIA = [
    Target(f"sm_{sm}", "nvidia", sm, 32, kib * KIB, PORTABLE_CLUSTER if sm == 90 else 1)
    for sm, kib in _NVIDIA_SHARED_KIB.items()
]

CDNA2, CDNA3, CDNA4, RDNA3, RDNA4 = 2, 3, 4, 11, 12
_RADEONS = {RDNA3: (1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153), RDNA4: (1200, 1201)}
_AMD = [
    Target("gfx90a", "amd", CDNA2, 64, 64 * KIB),
    Target("gfx942", "amd", CDNA3, 64, 64 * KIB),
    Target("gfx950", "amd", CDNA4, 64, 160 * KIB),
    *(Target(f"gfx{x}", "amd", family, 32, 64 * KIB) for family, chips in _RADEONS.items() for x in chips),
]

TARGETS = {target.name: target for target in (CPU, *_NVIDIA, *_AMD)}

CARDS = {
    "sm_75": ("T4", "RTX 2060", "RTX 2070", "RTX 2080"),
    "sm_80": ("A100", "A800", "A30"),
    "sm_86": ("A2", "A10", "A10G", "A16", "A40", "RTX A6000", "RTX 3060", "RTX 3070", "RTX 3080", "RTX 3090"),
    "sm_89": ("L4", "L20", "L40", "L40S", "RTX 6000 Ada", "RTX 4060", "RTX 4070", "RTX 4080", "RTX 4090"),
    "sm_90": ("H100", "H200", "H800", "H20", "GH200"),
    "sm_100": ("B100", "B200", "GB200"),
    "sm_120": ("RTX PRO 6000", "RTX 5060", "RTX 5070", "RTX 5080", "RTX 5090"),
    "gfx90a": ("MI210", "MI250", "MI250X"),
    "gfx942": ("MI300A", "MI300X", "MI325X"),
    "gfx950": ("MI350X", "MI355X"),
    "gfx1100": ("RX 7900 XTX", "RX 7900 XT", "RX 7900 GRE", "W7800", "W7900"),
    "gfx1101": ("RX 7700 XT", "RX 7800 XT", "W7700"),
    "gfx1102": ("RX 7600", "RX 7600 XT"),
    "gfx1103": ("Radeon 780M",),
    "gfx1150": ("Radeon 890M",),
    "gfx1151": ("Radeon 8060S",),
    "gfx1152": ("Radeon 860M",),
    "gfx1200": ("RX 9060", "RX 9060 XT"),
    "gfx1201": ("RX 9070", "RX 9070 XT", "R9700"),
}
_BRANDS = "nvidia|geforce|tesla|amd|instinct|radeon(ai)?(pro)?"


def _normalized(name: str) -> str:
    return re.sub(f"^({_BRANDS})*", "", name.lower().replace(" ", "").replace("-", ""))


_ALIASES = {_normalized(alias): name for name in TARGETS for alias in (name, *CARDS.get(name, ()))}


def as_target(name: str) -> Target:
    """The target of this name, or of this card, in any letter case."""
    if not isinstance(name, str) or _normalized(name) not in _ALIASES:
        raise ValueError(
            f"unknown target {name!r}; the targets are {', '.join(TARGETS)}, "
            f"or a card: {', '.join(card for cards in CARDS.values() for card in cards)}"
        )
    return TARGETS[_ALIASES[_normalized(name)]]


def nvidia_target(major: int, minor: int) -> Target:
    """The target whose code a chip of this compute capability runs: its own, or the nearest older one."""
    older = [target for target in _NVIDIA if target.generation <= 10 * major + minor]
    if not older:
        raise _unsupported(f"sm_{major}{minor}")
    return older[-1]


def ptx_of_driver(cuda_version: int) -> int:
    """`cuda_version` is 12020 for CUDA 12.2."""
    if cuda_version < min(_PTX_OF_CUDA):
        raise DeviceError(
            f"NVIDIA's driver is that of CUDA {cuda_version // 1000}.{cuda_version % 1000 // 10}, but the "
            "oldest that works is 525, of CUDA 12.0; update it, or use CPU arrays"
        )
    return max(ptx for version, ptx in _PTX_OF_CUDA.items() if version <= cuda_version)


@cache
def limited(target: Target, ptx: int = NEWEST_PTX, cluster: int = PORTABLE_CLUSTER) -> Target:
    """The target on a device that allows no more. Equal devices get the same object, and so share code."""
    ptx, cluster = min(ptx, target.ptx), min(cluster, target.cluster)
    return (
        target
        if (ptx, cluster) == (target.ptx, target.cluster)
        else replace(target, ptx=ptx, cluster=cluster)
    )


def amd_target(chip: str) -> Target:
    """AMD's machine code runs only on the chip that it was made for."""
    if chip not in [target.name for target in _AMD]:
        raise _unsupported(chip)
    return TARGETS[chip]


def _unsupported(chip: str) -> DeviceError:
    return DeviceError(f"this GPU ({chip}) is not supported; the targets are {', '.join(TARGETS)}")
