"""Waits for whole GPUs, whichever library gave them work. It loads no HIP, and starts no CUDA context."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from jointmatrix.backends.amd import hip
from jointmatrix.backends.nvidia.driver import call, failure
from jointmatrix.errors import DeviceError


def _finish_cuda(cuda: Any, device: Any) -> None:
    context = call(cuda.cuDevicePrimaryCtxRetain, device)
    try:
        call(cuda.cuCtxPushCurrent, context)
        try:
            call(cuda.cuCtxSynchronize)
        finally:
            cuda.cuCtxPopCurrent()
    finally:
        cuda.cuDevicePrimaryCtxRelease(device)


def _cuda_waits() -> list[Callable[[], None]]:
    try:
        from cuda.bindings import driver as cuda

        status, count = cuda.cuDeviceGetCount()
    except (ImportError, OSError, RuntimeError):  # there is no driver
        return []
    waits: list[Callable[[], None]] = []
    for index in range(0 if status else count):  # it fails until some library has called cuInit
        device = call(cuda.cuDeviceGet, index)
        status, _, is_active = cuda.cuDevicePrimaryCtxGetState(device)
        if status:
            raise failure("cuDevicePrimaryCtxGetState", status)
        if is_active:
            waits.append(partial(_finish_cuda, cuda, device))
    return waits


def _finish_hip(index: int) -> None:
    before = hip.number("hipGetDevice")
    hip.call("hipSetDevice", index)
    try:
        hip.call("hipDeviceSynchronize")
    finally:
        hip.call("hipSetDevice", before)


def _hip_waits() -> list[Callable[[], None]]:
    try:
        count = hip.number("hipGetDeviceCount") if hip.loaded() else 0
    except DeviceError:  # a ROCm build of PyTorch loads HIP also where there is no GPU
        return []
    return [partial(_finish_hip, index) for index in range(count)]


def waits() -> list[Callable[[], None]]:
    """For each GPU that this process may have used, a function that waits for all its streams."""
    return _cuda_waits() + _hip_waits()
