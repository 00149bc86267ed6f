"""Describes an array to the copy engine."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.nvidia import driver
from jointmatrix.backends.nvidia.hopper.tma import TensorMap
from jointmatrix.isa.layouts import CHUNK_BYTES

_PLACEHOLDER = 1 << 20  # each launch puts in the real address
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_ABI_VERSION = 12000  # of the driver's functions, as they are called here


def as_mapped(array: Geometry, wanted: TensorMap) -> tuple[Geometry, int]:
    """The array as its map describes it, and by how many bytes that starts later.

    A ragged map starts the array's height before it, and has one more axis, with the rows' own stride. A
    coordinate on that axis moves the end of the rows to any row of the array.
    """
    dtype, shape, strides = array = array.transposed(wanted.axes)
    if not wanted.ragged:
        return array, 0
    stride = strides[-2] if shape[-2] > 1 else CHUNK_BYTES  # as `encode` has it
    return Geometry(dtype, (shape[-2] + 1, *shape), (stride, *strides)), -shape[-2] * stride


def encode(gpu: driver.CudaGpu, array: Geometry, wanted: TensorMap, box: Sequence[int]) -> Any:
    """The array's last axis is contiguous. `box` has the values of the parameters in `wanted.box`."""
    rows, width = wanted.rows, wanted.width
    swizzle = f"{width}B" if width > CHUNK_BYTES and rows > 1 else "NONE"
    size, ndim = array.dtype.itemsize, len(array.shape)
    # The stride of an axis of length 1 is never used, but must still be a multiple of 16.
    strides = [stride if length > 1 else 16 for length, stride in zip(array.shape, array.strides)]
    if box:
        first, last, steps = ([box[i + 1], box[i]] for i in (0, 2, 4))  # innermost first
        name, extent = (
            "cuTensorMapEncodeIm2col",
            [_array(c_int, first), _array(c_int, last), width // size, rows],
        )
    else:
        sides, steps = [width // size, rows, *[1] * (ndim - 2)], [1] * (ndim - 2)
        name, extent = "cuTensorMapEncodeTiled", [_array(c_uint32, sides)]
    with gpu.current() as cuda:
        tensor_map = _aligned_map(cuda.CUtensorMap)
        # The bindings' own wrappers encode into memory that is aligned to only 16 bytes.
        function = ctypes.CFUNCTYPE(c_int)(driver.call(cuda.cuGetProcAddress, name.encode(), _ABI_VERSION, 0))
        status = function(
            c_void_p(tensor_map.getPtr()),
            int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}")),
            ndim,
            c_void_p(_PLACEHOLDER),
            _array(c_uint64, array.shape[::-1]),
            _array(c_uint64, strides[-2::-1]),
            *extent,
            _array(c_uint32, (1, *steps, 1)),
            int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        if status:
            raise driver.failure(name, cuda.CUresult(status))
    if gpu.version <= 13010 and array.span()[1] < 128 * 1024:
        # CUTLASS clears this bit for small tensors on these drivers.
        c_uint64.from_address(tensor_map.getPtr() + 8).value &= ~(1 << 21)
    return tensor_map


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*values)


@cache
def _owning(kind: type) -> type:
    """A subclass of the bindings' type whose objects can keep their memory alive."""
    return type(kind.__name__, (kind,), {})


def _aligned_map(kind: type) -> Any:
    memory = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    start = ctypes.addressof(memory)
    tensor_map = _owning(kind)(start + -start % _MAP_ALIGNMENT)
    tensor_map.memory = memory
    return tensor_map
