"""The DLPack protocol, in both directions."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from jointmatrix.arrays.view import HOST, Geometry
from jointmatrix.dtypes import BY_NUMPY, DType
from jointmatrix.errors import DeviceError

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
LEGACY_STREAM = 1
_DEVICES = {CPU: HOST, CUDA_HOST: HOST, ROCM_HOST: HOST, CUDA: "cuda", CUDA_MANAGED: "cuda", ROCM: "hip"}
_DEFAULT_STREAMS = {HOST: None, "cuda": LEGACY_STREAM, "hip": 0}  # as the protocol numbers them
_READ_ONLY, _IS_COPIED = 1, 2
_VERSIONED = b"dltensor_versioned"
_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_OWN_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _code(dtype: DType) -> int:
    return _OWN_CODES.get(dtype.name, _KIND_CODES[dtype.kind])


_DTYPES = {(_code(dtype), dtype.bits, 1): dtype for dtype in BY_NUMPY.values()}


def _open(capsule: Any) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name != _VERSIONED:
        return _Tensor.from_address(address), 0
    managed = _VersionedTensor.from_address(address)
    return managed.tensor, managed.flags


def read(array: Any) -> tuple[int, Geometry, str, bool, Any]:
    """Address, geometry, device, whether it is writable, and the capsule that keeps them valid."""
    kind, index = array.__dlpack_device__()
    if kind not in _DEVICES:
        raise DeviceError(
            f"an array is on DLPack device type {int(kind)}; only the CPU, CUDA and ROCm are supported"
        )
    stream = _DEFAULT_STREAMS[_DEVICES[kind]]
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # the protocol's way to meet a producer from before version 1.0
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(
            f"DLPack's type code {tensor.code} of {tensor.bits} bits is not a supported element type"
        )
    geometry = Geometry.dense(dtype, tuple(tensor.shape[: tensor.ndim]))
    if tensor.strides:
        geometry = geometry._replace(strides=tuple(s * dtype.itemsize for s in tensor.strides[: tensor.ndim]))
    device = HOST if _DEVICES[kind] == HOST else f"{_DEVICES[kind]}:{index}"
    writable = not flags & (_READ_ONLY | _IS_COPIED)  # a write to a copy would be lost
    return tensor.data + tensor.byte_offset, geometry, device, writable, capsule


class _Memory:
    """Bytes at an address, as NumPy takes them in."""

    def __init__(self, address: int, geometry: Geometry, owner: Any) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": geometry.shape,
            "strides": geometry.strides,
            "typestr": f"u{geometry.dtype.itemsize}",
            "version": 3,
        }


def as_bits(address: int, geometry: Geometry, owner: Any) -> np.ndarray[Any, Any]:
    """A NumPy array of unsigned integers over the memory, which keeps `owner` alive."""
    if 0 in geometry.shape:
        return np.empty(geometry.shape, f"u{geometry.dtype.itemsize}")
    return np.asarray(_Memory(address, geometry, owner))


def gpu_code(device: str) -> tuple[int, int]:
    kind, _, index = device.partition(":")
    return ROCM if kind == "hip" else CUDA, int(index)


def export(address: int, geometry: Geometry, device: str, owner: Any, max_version: Any) -> Any:
    """A capsule for GPU memory. NumPy makes it, without reading the memory, so its deleter is C code."""
    capsule = as_bits(address, geometry, owner).__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.data, tensor.code = address, _code(geometry.dtype)
    tensor.device_type, tensor.device_id = gpu_code(device)
    return capsule
