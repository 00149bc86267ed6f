"""`jm.Array` and `jm.to_device`: a GPU without any other array library."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from jointmatrix.arrays import dlpack
from jointmatrix.arrays.libraries import (
    DEFAULT_STREAM,
    LIBRARIES,
    NUMPY,
    Allocator,
    Axes,
    Library,
    NumPy,
    as_view,
    capturing_stream,
)
from jointmatrix.arrays.view import HOST, Geometry, View
from jointmatrix.backends import devices
from jointmatrix.dtypes import DType


class _Allocation:
    """Memory that is allocated or dropped while a graph is captured lasts as long as that graph."""

    def __init__(self, device: str, size: int) -> None:
        self.address, self.device, self.used_elsewhere = 0, device, False
        self.gpu = gpu = devices.gpu(device)
        stream = capturing_stream(device)
        self.pooled = not stream
        if stream:
            with gpu.relaxed():
                self.address = gpu.allocate(size or 1, pooled=False)
            gpu.keep_for_graph(self, stream)
        else:
            if gpu.graphs:
                gpu.release_graphs()
            self.address = gpu.allocate(size or 1, pooled=True)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.address or is_exiting():  # the driver's bindings may be gone by then
            return
        if stream := capturing_stream(self.device):
            heir = object.__new__(_Allocation)  # an object is finalised only once
            vars(heir).update(vars(self))
            self.gpu.keep_for_graph(heir, stream)
        else:
            self.gpu.free(self.address, self.pooled, self.used_elsewhere)


class Array:
    """An array on a GPU, made by `jm.to_device` or by an op. Work on it goes on the default stream, or into
    the graph that is being captured.
    """

    __slots__ = ("_address", "_device", "_geometry", "_memory")
    _address: int
    _device: str
    _geometry: Geometry
    _memory: _Allocation

    def __init__(self) -> None:
        raise TypeError("make a jm.Array with jm.to_device(x, 'cuda') or jm.to_device(x, 'hip')")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._geometry.shape

    @property
    def dtype(self) -> DType:
        return self._geometry.dtype

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        dtype, shape, strides = self._geometry
        return _array(self._memory, self._address, Geometry(dtype, shape[::-1], strides[::-1]), self._device)

    def __repr__(self) -> str:
        return f"jm.Array(shape={self.shape}, dtype={self.dtype}, device={self._device!r})"

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"this array is on {self._device}; fetch it with jm.to_device(x, 'cpu')")

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a jm.Array cannot be pickled or copied; fetch it with jm.to_device(x, 'cpu')")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.gpu_code(self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or tuple(dl_device or self.__dlpack_device__()) != self.__dlpack_device__():
            raise BufferError("a jm.Array is shared only in place; copy or move it with jm.to_device")
        self._memory.used_elsewhere = True
        if stream not in (None, -1, DEFAULT_STREAM, dlpack.LEGACY_STREAM):
            self._memory.gpu.order(first=DEFAULT_STREAM, then=stream)
        return dlpack.export(self._address, self._geometry, self._device, self, max_version)


def _array(memory: _Allocation, address: int, geometry: Geometry, device: str) -> Array:
    array = object.__new__(Array)
    array._memory, array._address, array._geometry, array._device = memory, address, geometry, device
    return array


def _allocate(geometry: Geometry, device: str) -> Array:
    low, high = geometry.span()
    memory = _Allocation(device, high - low)
    return _array(memory, memory.address - low, geometry, device)


class _Own(Library):
    allocates_for_graphs = True

    def identify(self, array: Array) -> tuple[int, Hashable]:
        return array._address, (array._geometry, array._device, array._address & 15)

    def view(self, array: Array) -> View:
        return View(array._address, array._geometry, array._device, True, self, array)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: str, axes: Axes = None) -> Allocator:
        geometry = Geometry.dense(dtype, shape).transposed(axes)
        return lambda: (array := _allocate(geometry, device), array._address)


_OWN = LIBRARIES[Array] = _Own()


def allocator(shape: tuple[int, ...], dtype: DType, like: View, axes: Axes = None) -> Allocator:
    """For arrays beside `like`: of its library if that can make them, else NumPy's or ours."""
    stand_in: NumPy | _Own = NUMPY if like.device == HOST else _OWN
    wanted = shape, dtype, like.device, axes
    allocate = like.library.allocator(*wanted)
    if allocate and like.device != HOST and not like.library.allocates_for_graphs:
        return partial(_outlasting_graphs, allocate, like.device)
    return allocate or stand_in.allocator(*wanted)


def _outlasting_graphs(allocate: Allocator, device: str) -> tuple[Any, int]:
    """The library's pool would hand out again the memory that each replay writes to."""
    gpu = devices.gpu(device)
    if stream := capturing_stream(device):
        with gpu.relaxed():
            made = allocate()
        gpu.keep_for_graph(made, stream)
        return made
    if gpu.graphs:
        gpu.release_graphs()
    return allocate()


def scratch(shape: tuple[int, ...], dtype: DType, like: View) -> View:
    return as_view(allocator(shape, dtype, like)()[0], "scratch")


def _on_host(view: View) -> np.ndarray[Any, Any]:
    dtype = view.geometry.dtype.numpy
    if view.device == HOST:
        array = dlpack.as_bits(view.address, view.geometry, view.owner).view(dtype)
        array.flags.writeable = view.writable
        return array
    low, high = view.geometry.span()
    memory = np.empty(high - low, np.uint8)
    if high > low:
        gpu = devices.gpu(view.device)
        gpu.copy(memory.ctypes.data, view.address + low, high - low, view.library.stream(view.device))
    return _compact(dlpack.as_bits(memory.ctypes.data - low, view.geometry, memory).view(dtype))


def _compact(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Without gaps or repeats, but with its axes in the same order in memory."""
    return array if array.flags.c_contiguous or array.flags.f_contiguous else array.copy(order="K")


def to_device(x: Any, device: str) -> Any:
    """`x` as a NumPy array on "cpu", or as a `jm.Array` on "cuda", "cuda:N", "hip" or "hip:N".

    A NumPy array or `jm.Array` that is there already is returned as it is. A transposed array stays so.
    A `Packed`, `Sparse` or `Quantized` gives one of its own kind.
    """
    if not isinstance(device, str) or not (name := re.fullmatch(r"cpu|(cuda|hip)(?::([0-9]{1,9}))?", device)):
        raise ValueError(f"a device is 'cpu', 'cuda', 'cuda:N', 'hip' or 'hip:N', not {device!r}")
    if hasattr(type(x), "_moved"):
        return x._moved(device)
    view, device = as_view(x, "x"), f"{name[1]}:{int(name[2] or 0)}" if name[1] else HOST
    if view.device == device and isinstance(x, np.ndarray | Array):
        return x
    if device == HOST:
        return _on_host(view)
    gpu = devices.gpu(device)
    if not view.device.startswith(name[1]):  # one vendor's driver cannot reach the other's memory
        view = NUMPY.view(_compact(_on_host(view)))
    else:
        devices.gpu(view.device).finish(view.library.stream(view.device))
    result, (low, high) = _allocate(view.geometry, device), view.geometry.span()
    if high > low:
        gpu.copy(result._address + low, view.address + low, high - low, DEFAULT_STREAM)
    return result
