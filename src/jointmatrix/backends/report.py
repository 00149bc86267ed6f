"""What a compiled kernel takes of the chip, and how each of its loads gets its tile."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.errors import DeviceError


class Load(NamedTuple):
    file: str
    line: int
    path: str
    reason: str | None  # why it takes no faster one


@dataclass(frozen=True, repr=False)
class Report:
    """`local_bytes`, `registers` and `spilled_bytes` are of one lane."""

    subgroups: int
    stages: int
    shared_bytes: int
    local_bytes: int
    registers: int | None  # None where no assembler is at hand
    spilled_bytes: int | None
    loads: tuple[Load, ...]

    def __repr__(self) -> str:
        figures = {name: x for name, x in vars(self).items() if name != "loads"}
        lines = [f"{name:<15}{'unknown' if x is None else f'{x:,}'}" for name, x in figures.items()]
        for _, line, path, reason in self.loads:
            lines.append(f"{f'line {line}':<15}{path}" + f": {reason}" * bool(reason))
        return "\n".join(lines)


def find_ptxas() -> str | None:
    """That of the wheel nvidia-cuda-nvcc, or of a toolkit."""
    wheels = [str(Path(folder, "nvidia/cu13/bin")) for folder in sys.path]
    return shutil.which("ptxas", path=":".join(wheels)) or shutil.which("ptxas")


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)), default=0)


def _nvidia(asm: str) -> tuple[int, int | None, int | None]:
    local, ptxas = _number(r"__local_depot\d+\[(\d+)\]", asm), find_ptxas()
    if ptxas is None:
        return local, None, None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(asm)
        command = [ptxas, "-v", "-arch", re.findall(r"^\.target\s+(\w+)", asm, re.MULTILINE)[0], "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise DeviceError(f"{ptxas} refuses the kernel: {done.stderr.strip()}")
    return (
        local,
        _number(r"Used (\d+) registers", done.stderr),
        _number(r"(\d+) bytes spill stores", done.stderr),
    )


def _amd(asm: str) -> tuple[int, int, int]:
    spilled = 4 * _number(r"\.vgpr_spill_count:\s*(\d+)", asm)
    local = max(0, _number(r"\.private_segment_fixed_size:\s*(\d+)", asm) - spilled)
    return local, _number(r"\.vgpr_count:\s*(\d+)", asm), spilled


def _path(op: ir.Op) -> str | None:
    if op.name == "tma_load":
        return "TMA, multicast" if op.attrs["multicast"] else "TMA"
    if op.name == "tma_load_pixels":
        return "TMA"
    if op.name in ("copy", "copy_rows", "gather"):
        return "copied ahead" if op.attrs.get("ahead") else "copied"
    return (
        "direct" if op.name in ("load", "load_rows") and isinstance(op.operands[0].type, ir.Global) else None
    )


def report(program: ir.Program, asm: str) -> Report:
    loads = (
        Load(*op.location.of_user()[:2], path, op.attrs.get("why"))
        for op in program.body.walk()
        if (path := _path(op))
    )
    vendor = program.target.vendor
    usage = _nvidia(asm) if vendor == "nvidia" else _amd(asm) if vendor == "amd" else (0, None, None)
    in_order = sorted(dict.fromkeys(loads), key=lambda load: load[:2])
    return Report(program.options.subgroups, program.stages, program.shared_bytes, *usage, (*in_order,))
