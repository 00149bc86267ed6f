"""The instruction sets that the CPU back end writes code for, and the choice among them."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from dataclasses import dataclass, replace
from functools import cache

from jointmatrix.backends.llvm.codegen import Machine, binding
from jointmatrix.errors import DeviceError

KIB = 1024
CACHE_LINE = 64
_BFLOAT16_DOTS = frozenset(["avx512bf16", "bf16"])


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str  # as a target triple starts
    cpu: str
    needs: tuple[str, ...]  # LLVM's names of the features
    vector_bytes: int
    block: tuple[int, int]  # the accumulators that `mad` keeps in registers: rows, and vectors in a row
    long_block: tuple[
        int, int
    ]  # those of a work-group, whose wide tiles gain by loading less for each product
    b_block_bytes: int  # how much of B stays in the second-level cache while A passes by
    ticks_per_us: int  # of the cycle counter, roughly; it only paces the threads
    pair_dot: str = ""  # the intrinsic that sums two products of int16 into each int32
    quad_dot: str = ""  # the one that adds four products of uint8 and int8 to each int32
    # For 1-bit products: the one that reads a table of 16 bytes, where vectors have no population count;
    # and where they have, the one that computes any function of three bits.
    byte_lookup: str = ""
    three_way_logic: str = ""
    has_tiles: bool = False  # AMX

    @property
    def has_bfloat16_dot(self) -> bool:
        """Whether its vector units multiply bfloat16 that has not been widened."""
        return not _BFLOAT16_DOTS.isdisjoint(self.needs)

    def with_fma_bits(self) -> InstructionSet:
        """Without the instructions whose bfloat16 sums are not those of a chain of FMAs."""
        needs = tuple(feature for feature in self.needs if feature not in _BFLOAT16_DOTS)
        return replace(self, needs=needs, has_tiles=False)

    @property
    def lanes(self) -> int:
        """How many elements an elementwise loop takes at once."""
        return self.vector_bytes // 4

    @property
    def panel_bytes(self) -> int:
        """One row of `block`. A row of `long_block` is a multiple, and shrinks to this at a matrix's edge."""
        return self.block[1] * self.vector_bytes

    def machine(self) -> Machine:
        system = binding().get_process_triple().partition("-")[2]
        features = ",".join("+" + feature for feature in self.needs)
        return Machine(f"{self.architecture}-{system}", self.cpu, features, "pic", "small")


AVX2 = InstructionSet(
    "avx2", "x86_64", "x86-64-v3", ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    vector_bytes=32, block=(6, 2), long_block=(6, 2), b_block_bytes=256 * KIB, ticks_per_us=2500,
    pair_dot="llvm.x86.avx2.pmadd.wd", byte_lookup="llvm.x86.avx2.pshuf.b",
)  # fmt: skip
AVX_VNNI = replace(
    AVX2, name="avxvnni", needs=(*AVX2.needs, "avxvnni"), quad_dot="llvm.x86.avx512.vpdpbusd.256"
)
AVX512 = InstructionSet(
    "avx512", "x86_64", "x86-64-v4", (*AVX2.needs, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    vector_bytes=64, block=(12, 2), long_block=(6, 4), b_block_bytes=512 * KIB, ticks_per_us=2500,
    pair_dot="llvm.x86.avx512.pmaddw.d.512", byte_lookup="llvm.x86.avx512.pshuf.b.512",
)  # fmt: skip
AVX512_VNNI = replace(
    AVX512, name="avx512vnni", needs=(*AVX512.needs, "avx512vnni"), quad_dot="llvm.x86.avx512.vpdpbusd.512"
)
AVX512_POPCNT = replace(
    AVX512_VNNI, name="avx512popcnt", needs=(*AVX512_VNNI.needs, "avx512vpopcntdq"), byte_lookup="",
    three_way_logic="llvm.x86.avx512.pternlog.d.512",
)  # fmt: skip
AVX512_BF16 = replace(AVX512_POPCNT, name="avx512bf16", needs=(*AVX512_POPCNT.needs, "avx512bf16"))
AMX = replace(
    AVX512_POPCNT,
    name="amx",
    needs=(*AVX512_POPCNT.needs, "amx-tile", "amx-int8", "amx-bf16"),
    has_tiles=True,
)
# Arm's counter runs at anything from 24 MHz to 1 GHz.
NEON = InstructionSet(
    "neon", "aarch64", "generic", ("neon",),
    vector_bytes=16, block=(6, 4), long_block=(6, 4), b_block_bytes=512 * KIB, ticks_per_us=150,
)  # fmt: skip
NEON_DOT = replace(NEON, name="neondot", needs=(*NEON.needs, "dotprod"))
NEON_I8MM = replace(NEON, name="neoni8mm", needs=(*NEON_DOT.needs, "i8mm"))
NEON_BF16 = replace(NEON, name="neonbf16", needs=(*NEON_I8MM.needs, "bf16"))

# The best first.
_X86 = AMX, AVX512_BF16, AVX512_POPCNT, AVX512_VNNI, AVX512, AVX_VNNI, AVX2
BY_NAME = {isa.name: isa for isa in (*_X86, NEON_BF16, NEON_I8MM, NEON_DOT, NEON)}

_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18  # from Linux's headers for x86-64
# For each of Arm's features: its entry and bit in Linux's auxiliary vector, and its name on macOS.
_ARM_FEATURES = {"dotprod": (16, 20, "DotProd"), "i8mm": (26, 13, "I8MM"), "bf16": (26, 14, "BF16")}


def _arm_has(entry: int, bit: int, name: str) -> bool:
    """LLVM's list of the host's features is empty under qemu, so the system is asked."""
    libc = ctypes.CDLL(None)
    if platform.system() == "Darwin":
        answer, size = ctypes.c_int32(0), ctypes.c_size_t(4)
        key = f"hw.optional.arm.FEAT_{name}".encode()
        libc.sysctlbyname(key, ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(answer.value)
    return platform.system() == "Linux" and bool(libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1)


@cache
def host() -> tuple[str, frozenset[str]]:
    """This processor's architecture and features."""
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return "aarch64", frozenset(NEON.needs) | {
            x for x, where in _ARM_FEATURES.items() if _arm_has(*where)
        }
    if machine in ("x86_64", "amd64"):
        return "x86_64", frozenset(name for name, on in binding().get_host_cpu_features().items() if on)
    return machine, frozenset()


@cache
def _may_use_tiles() -> bool:
    """Linux gives a process AMX's registers on request, from 5.16 on."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def missing(isa: InstructionSet) -> list[str]:
    """What this processor lacks to run `isa`."""
    architecture, features = host()
    if architecture != isa.architecture:
        return [f"the {isa.architecture} architecture"]
    lacks = [feature for feature in isa.needs if feature not in features]
    if isa.has_tiles and not lacks and not _may_use_tiles():
        return ["Linux's permission to use AMX"]
    return lacks


def selected() -> InstructionSet:
    """The set that JOINTMATRIX_CPU names, or else the best that this processor runs."""
    if name := os.environ.get("JOINTMATRIX_CPU"):
        if name not in BY_NAME:
            raise ValueError(f"JOINTMATRIX_CPU is {name!r}; unset it, or use one of {', '.join(BY_NAME)}")
        return BY_NAME[name]
    best = next((isa for isa in BY_NAME.values() if not missing(isa)), AVX2)
    # On Intel's processors with AMX, vdpbf16ps is slower than the FMAs that it would replace.
    return AVX512_POPCNT if best is AVX512_BF16 and "amx-bf16" in host()[1] else best


def require(isa: InstructionSet) -> None:
    if lacks := missing(isa):
        raise DeviceError(
            f"this processor ({host()[0]}) cannot run {isa.name} code: it lacks {', '.join(lacks)}. The CPU "
            "back end needs AArch64, or x86-64 with AVX2, FMA and F16C; if JOINTMATRIX_CPU is set, unset it"
        )
