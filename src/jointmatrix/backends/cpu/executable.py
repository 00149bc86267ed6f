"""A compiled kernel in this process."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.cpu import entry
from jointmatrix.backends.cpu.linker import link
from jointmatrix.backends.cpu.threads import Job, thread_count
from jointmatrix.backends.interface import Grid, Launch, pack_sizes, pack_values
from jointmatrix.ir.analysis import nested

WORKSPACE_BYTES = 64 << 20  # what the library's own kernels may use, over all threads
MAX_GROUPS = 1 << 62  # the count of claimed work-groups runs a little past the grid, and must not wrap
GROUPS_PER_THREAD = 4  # a thread that ends early then takes tiles that would have been a slow one's

_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int64
)


def _ignores_grid(program: ir.Program) -> bool:
    """Whether its work-groups only share out tiles, so that it cannot tell how many of them run at once."""
    if any(op.name in ("group_id", "group_count", "while") for op in program.body.walk()):
        return False
    outside = (op for op in program.body.ops if op.name != "tiles" or op.results)
    return not any(x.writes or x.name == "tiles" for op in outside for x in nested(op))


class CpuExecutable:
    def __init__(self, program: ir.Program, binary: bytes, scratch_bytes: int) -> None:
        self.entry = link(binary, entry.ENTRY).function(entry.ENTRY, _SIGNATURE)
        self.pack = pack_values(program).pack
        self.scratch_bytes = scratch_bytes
        within_workspace = max(1, WORKSPACE_BYTES // max(1, scratch_bytes))
        self.max_threads = within_workspace if program.options.for_host else sys.maxsize
        self.ignores_grid = _ignores_grid(program)

    def resident(self) -> int:
        threads = thread_count()
        return threads * GROUPS_PER_THREAD if threads > 1 and self.ignores_grid else threads

    def bind(self, grid: Grid, geometries: Sequence[Geometry]) -> Launch:
        if prod(grid) > MAX_GROUPS:
            raise ValueError(f"a grid may have at most 2**62 work-groups, but {grid} has more; use fewer")
        run = Job(self.entry, self.scratch_bytes, prod(grid), self.max_threads).run
        pack, sizes = self.pack, pack_sizes(grid, geometries)

        def launch(values: Sequence[Any], stream: int) -> None:
            run(pack(*values) + sizes)

        return launch
