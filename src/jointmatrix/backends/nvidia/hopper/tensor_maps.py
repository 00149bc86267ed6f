"""Describes an array to the copy engine."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.nvidia import driver
from jointmatrix.backends.nvidia.hopper.lowering import TensorMap
from jointmatrix.backends.simt.shared import CHUNK_BYTES
from jointmatrix.dtypes import uint64

_PLACEHOLDER = 1 << 20  # each launch puts in the real address


def encode(gpu: driver.CudaGpu, array: Geometry, wanted: TensorMap, box: Sequence[int]) -> Any:
    """The array's last axis is contiguous. `box` has the values of the parameters in `wanted.box`."""
    rows, width = wanted.rows, wanted.width
    swizzle = f"{width}B" if width > CHUNK_BYTES else "NONE"
    if wanted.whole_rows:  # as one row of 64-bit words
        words = array.shape[-2] * width // uint64.itemsize
        array = Geometry(uint64, (*array.shape[:-2], words), (*array.strides[:-2], uint64.itemsize))
        rows, width = 1, rows * width
    size, ndim = array.dtype.itemsize, len(array.shape)
    # The stride of an axis of length 1 is never used, but must still be a multiple of 16.
    strides = [stride if length > 1 else 16 for length, stride in zip(array.shape, array.strides)]
    with gpu.current() as cuda:
        if box:
            first, last, steps = ([box[i + 1], box[i]] for i in (0, 2, 4))  # innermost first
            function, extent = cuda.cuTensorMapEncodeIm2col, [first, last, width // size, rows]
        else:
            sides, steps = [width // size, rows, *[1] * (ndim - 2)], [1] * (ndim - 2)
            function, extent = cuda.cuTensorMapEncodeTiled, [[*map(cuda.cuuint32_t, sides)]]
        tensor_map = driver.call(
            function,
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            ndim,
            _PLACEHOLDER,
            [cuda.cuuint64_t(length) for length in array.shape[::-1]],
            [cuda.cuuint64_t(stride) for stride in strides[-2::-1]],
            *extent,
            [cuda.cuuint32_t(step) for step in (1, *steps, 1)],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    if gpu.version <= 13010 and array.span()[1] < 128 * 1024:
        # CUTLASS clears this bit for small tensors on these drivers.
        ctypes.c_uint64.from_address(tensor_map.getPtr() + 8).value &= ~(1 << 21)
    return tensor_map
