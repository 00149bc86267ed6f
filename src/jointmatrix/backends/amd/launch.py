"""Launches a kernel. All that does not depend on the call's addresses and numbers is prepared by `bind`."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from jointmatrix import ir
from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.amd import code_object, driver, hip
from jointmatrix.backends.amd.lowering import ENTRY
from jointmatrix.backends.interface import Grid, Launch, pack_sizes, pack_values, split_grid

_MAX_LANES, _MAX_GROUPS = 2**32 - 1, 65535  # along the first axis, and along each other
_WAVES = 16  # that a compute unit holds, if each takes 128 registers


class Function:
    def __init__(self, program: ir.Program, index: int) -> None:
        self.gpu, self.pack = driver.gpu(index), pack_values(program).pack
        self.handle = self.gpu.load(code_object.translate(program)[1], ENTRY)
        self.threads = program.options.subgroups * program.target.lanes
        by_waves = max(1, _WAVES // program.options.subgroups)
        self.in_a_unit = min(by_waves, program.target.shared_bytes // max(1, program.shared_bytes))

    def resident(self) -> int:
        return self.in_a_unit * self.gpu.processors

    def bind(self, grid: Grid, geometries: Sequence[Geometry]) -> Launch:
        gpu, pack, handle, threads = self.gpu, self.pack, self.handle, self.threads
        sizes, launch_kernel = pack_sizes(grid, geometries), hip.api().hipModuleLaunchKernel
        limits = _MAX_LANES // threads, _MAX_GROUPS, _MAX_GROUPS

        def launch(values: Sequence[Any], stream: int) -> None:
            if hip.number("hipGetDevice") != gpu.index:
                with gpu.current():
                    return launch(values, stream)
            for first, part in split_grid(grid, limits):
                block = ctypes.c_char_p(pack(*values) + sizes + struct.pack("=3q", *first))
                status = launch_kernel(handle, *part, threads, 1, 1, 0, stream, ctypes.byref(block), None)
                hip.check("hipModuleLaunchKernel", status)

        return launch
