"""Launches a kernel. All that does not depend on the call's addresses and numbers is prepared by `bind`."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jointmatrix import ir
from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.interface import ClusterRefused, Grid, pack_sizes, pack_values, split_grid
from jointmatrix.backends.nvidia import driver, ptx
from jointmatrix.backends.nvidia.hopper.tensor_maps import as_mapped, encode
from jointmatrix.backends.nvidia.lowering import ENTRY

_MAX_GRID = (2**31 - 2, 65535, 65535)  # even on axis 0, so that a larger grid splits between clusters
_CAPTURES_EARLY_LAUNCHES = 12030  # the first driver that can record one in a graph


class Function:
    def __init__(self, program: ir.Program, index: int) -> None:
        self.program, self.gpu = program, driver.gpu(index)
        module = ptx.translate(program)
        self.tensor_maps = module.tensor_maps
        self.handle = self.gpu.load(module.ptx, ENTRY, program.shared_bytes)

    def bind(self, grid: Grid, geometries: Sequence[Geometry]) -> BoundLaunch:
        return BoundLaunch(self, grid, geometries)

    def resident(self) -> int:
        program, call = self.program, driver.call
        threads, size = program.options.subgroups * program.target.lanes, program.options.cluster
        with self.gpu.current() as cuda:
            if size == 1:
                query = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor
                return (
                    max(1, int(call(query, self.handle, threads, program.shared_bytes))) * self.gpu.processors
                )
            config = cuda.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
            config.sharedMemBytes = program.shared_bytes
            return max(1, int(call(cuda.cuOccupancyMaxActiveClusters, self.handle, config))) * size


@dataclass(slots=True)
class _Map:
    param: int
    shift: int  # from the array's address to the map's
    encoded: Any
    address: int | None = None  # the array's, at the last launch


class BoundLaunch:
    def __init__(self, function: Function, grid: Grid, geometries: Sequence[Geometry]) -> None:
        program = function.program
        self.gpu, self.cuda, self.grid = function.gpu, function.gpu.cuda, grid
        self.context, self.handle = int(self.gpu.context), function.handle
        values = pack_values(program)
        self.pack = values.pack_into
        self.block = ctypes.create_string_buffer(bytes(values.size) + pack_sizes(grid, geometries))
        self.first = (ctypes.c_int64 * 3)()
        arrays = [
            index for index, param in enumerate(program.body.params) if isinstance(param.type, ir.Global)
        ]
        self.wanted = [(x, *as_mapped(geometries[arrays.index(x.param)], x)) for x in function.tensor_maps]
        self.box_params = [param for x in function.tensor_maps for param in x.box]
        self.boxes: list[int] | None = None  # their values when `maps` were made
        self.maps: list[_Map] = []
        addresses = [ctypes.addressof(self.block), *(ctypes.addressof(self.first) + 8 * i for i in range(3))]
        self.params = (ctypes.c_void_p * (len(addresses) + len(self.wanted)))(*addresses)
        self.params_address = ctypes.addressof(self.params)
        self.shape = (program.options.subgroups * program.target.lanes, 1, 1, program.shared_bytes)
        self.has_clusters = program.options.cluster > 1
        self.fits = all(size <= most for size, most in zip(grid, _MAX_GRID))
        may_follow = program.target.generation >= 90 and self.gpu.version >= _CAPTURES_EARLY_LAUNCHES
        self.early = self._early_launch() if program.options.pdl_wait and self.fits and may_follow else None
        self.stream: int | None = None  # the one that `early` names
        self.start = partial(self.cuda.cuLaunchKernel, self.handle, *grid, *self.shape)
        self.lock = threading.Lock()  # the driver reads the buffers above with the GIL released

    def __call__(self, values: Sequence[Any], stream: int) -> None:
        cuda = self.cuda
        if int(cuda.cuCtxGetCurrent()[1] or 0) != self.context:
            with self.gpu.current():
                return self(values, stream)
        with self.lock:
            self.pack(self.block, 0, *values)
            if self.wanted:
                self._update_maps(values)
            if self.early is not None:
                if stream != self.stream:
                    self.early.hStream = self.stream = stream
                (status,) = cuda.cuLaunchKernelEx(self.early, self.handle, self.params_address, 0)
            elif self.fits:  # the bindings make an object of a number, but not of None
                (status,) = self.start(stream or None, self.params_address, 0)
            else:
                status = self._launch_in_parts(stream)
        if status:
            error = driver.failure("cuLaunchKernel", status)
            raise ClusterRefused(*error.args) if self.has_clusters else error

    def _update_maps(self, values: Sequence[Any]) -> None:
        if (boxes := self.box_params and [values[param] for param in self.box_params]) != self.boxes:
            self.maps = [
                _Map(x.param, shift, encode(self.gpu, array, x, [values[i] for i in x.box]))
                for x, array, shift in self.wanted
            ]
            self.params[-len(self.maps) :] = [x.encoded.getPtr() for x in self.maps]
            self.boxes = boxes
        for x in self.maps:
            if (address := values[x.param]) != x.address:
                (status,) = self.cuda.cuTensorMapReplaceAddress(x.encoded, address + x.shift)
                if status:
                    raise driver.failure("cuTensorMapReplaceAddress", status)
                x.address = address

    def _early_launch(self) -> Any:
        """Lets the kernel start before the one ahead of it ends. Its first instruction waits for that."""
        cuda = self.cuda
        config, early = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.gridDimX, config.gridDimY, config.gridDimZ = self.grid
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = self.shape
        config.attrs, config.numAttrs = [early], 1
        return config

    def _launch_in_parts(self, stream: int) -> Any:
        for first, part in split_grid(self.grid, _MAX_GRID):
            self.first[:] = [*first]
            (status,) = self.cuda.cuLaunchKernel(
                self.handle, *part, *self.shape, stream, self.params_address, 0
            )
            if status:
                break
        return status


def load(program: ir.Program, index: int) -> Function:
    return Function(program, index)
