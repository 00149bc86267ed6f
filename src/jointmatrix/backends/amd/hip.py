"""HIP's C interface: where the library is, and the functions and constants that we use."""

from __future__ import annotations

import ctypes
import ctypes.util
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from jointmatrix.errors import DeviceError

_LIBRARY = "libamdhip64.so"
_PYTORCH_PACKAGES = "torch", "_rocm_sdk_core"  # a ROCm wheel has HIP in the lib/ of one

# All of this is as in hip_runtime_api.h of ROCm 6 and 7.
CAPTURE_MODE_RELAXED = 2
EVENT_DISABLE_TIMING = 2
MEMCPY_DEFAULT = 4
STREAM_NON_BLOCKING = 1
PROPERTIES_BYTES, PROCESSORS_OFFSET, CHIP_OFFSET = 1472, 388, 1160  # in hipDeviceProp_t
_PROPERTIES = "hipGetDevicePropertiesR0600"
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "hipGetDeviceCount": (POINTER(c_int),),
    "hipGetDevice": (POINTER(c_int),),
    "hipSetDevice": (c_int,),
    "hipDeviceSynchronize": (),
    _PROPERTIES: (c_void_p, c_int),
    "hipGetErrorName": (c_int,),
    "hipGetLastError": (),
    "hipModuleLoadData": (POINTER(c_void_p), c_void_p),
    "hipModuleUnload": (c_void_p,),
    "hipModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_void_p, *7 * [c_uint], c_void_p, c_void_p, c_void_p),
    "hipMalloc": (POINTER(c_void_p), c_size_t),
    "hipFree": (c_void_p,),
    "hipHostMalloc": (POINTER(c_void_p), c_size_t, c_uint),
    "hipHostFree": (c_void_p,),
    "hipMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "hipStreamCreateWithFlags": (POINTER(c_void_p), c_uint),
    "hipStreamDestroy": (c_void_p,),
    "hipStreamSynchronize": (c_void_p,),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "hipStreamIsCapturing": (c_void_p, POINTER(c_int)),
    "hipThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "hipEventCreateWithFlags": (POINTER(c_void_p), c_uint),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventDestroy": (c_void_p,),
}


def loaded() -> list[str]:
    maps = Path("/proc/self/maps")
    return re.findall(rf"/.*/{re.escape(_LIBRARY)}[^/\s]*$", maps.read_text() if maps.exists() else "", re.M)


def _candidates() -> Iterator[str]:
    """One that is loaded already comes first, since no other knows its streams. Next comes the one that
    PyTorch would load, which finds no GPU once another has started."""
    yield from loaded()
    packages = filter(None, map(importlib.util.find_spec, _PYTORCH_PACKAGES))
    bundled = [folder for package in packages for folder in package.submodule_search_locations or ()]
    for root in *bundled, os.environ.get("ROCM_PATH"), sys.prefix, "/opt/rocm":
        yield from sorted(map(str, Path(root, "lib").glob(_LIBRARY + "*"))) if root else ()
    if found := ctypes.util.find_library("amdhip64"):
        yield found


@cache
def api() -> Any:
    path = next(_candidates(), None)
    if path is None:
        raise DeviceError(
            f"AMD's HIP library ({_LIBRARY}) is not found; install ROCm, set ROCM_PATH, or use CPU arrays"
        )
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise DeviceError(f"AMD's HIP library cannot be loaded ({error}); reinstall ROCm") from None
    library.hipGetErrorName.restype = c_char_p
    if status := library.hipGetDeviceCount(ctypes.byref(c_int())):
        raise DeviceError(
            f"HIP ({path}) finds no usable AMD GPU ({library.hipGetErrorName(status).decode()}); "
            "check rocminfo, or use CPU arrays"
        )
    if not hasattr(library, _PROPERTIES):
        raise DeviceError(f"{path} is older than ROCm 6; install a newer ROCm, and set ROCM_PATH to it")
    for name, types in SIGNATURES.items():
        getattr(library, name).argtypes = types
    return library


def check(name: str, status: int) -> None:
    if status:
        api().hipGetLastError()  # clears it, or PyTorch would report it as its own
        raise DeviceError(f"{name} failed with {api().hipGetErrorName(status).decode()}")


def call(name: str, *args: Any) -> None:
    check(name, getattr(api(), name)(*args))


def new_handle(name: str, *args: Any) -> int:
    """Calls a function that returns a pointer through its first parameter."""
    handle = c_void_p()
    call(name, ctypes.byref(handle), *args)
    return handle.value or 0


def number(name: str, *args: Any) -> int:
    """Calls a function that returns an int through its last parameter."""
    result = c_int()
    call(name, *args, ctypes.byref(result))
    return result.value


def properties(index: int) -> tuple[str, int]:
    """A device's chip, and how many compute units it has."""
    record = ctypes.create_string_buffer(PROPERTIES_BYTES)
    call(_PROPERTIES, record, index)
    name = ctypes.string_at(ctypes.addressof(record) + CHIP_OFFSET).decode()  # "gfx90a:sramecc+:xnack-"
    return name.partition(":")[0], c_int.from_buffer(record, PROCESSORS_OFFSET).value
