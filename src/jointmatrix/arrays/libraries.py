"""Reads arrays from NumPy, PyTorch, CuPy and DLPack, and makes results of the same kind.

No library is imported here: if one of its arrays has arrived, it is loaded already.
"""

from __future__ import annotations

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from jointmatrix.arrays import dlpack
from jointmatrix.arrays.interception import NeedsGradient, without_gradient
from jointmatrix.arrays.view import HOST, Geometry, View
from jointmatrix.dtypes import BY_NUMPY, DType, as_dtype, uint8
from jointmatrix.errors import DeviceError

DEFAULT_STREAM = 0
Allocator = Callable[[], tuple[Any, int]]  # gives a new dense array and its address
Axes = tuple[int, ...] | None  # as NumPy's `transpose` takes them; None leaves the array as it is
_new = tuple.__new__  # three times as fast as calling a NamedTuple


class Library(ABC):
    # Whether memory that is freed after a launch is reused only by later work on `stream`.
    frees_in_stream_order = True
    # Whether memory that is allocated during a graph's capture lasts as long as the graph.
    allocates_for_graphs = False

    @abstractmethod
    def view(self, array: Any) -> View: ...

    def identify(self, array: Any) -> tuple[int, Hashable]:
        """The address, and a key for all else that an op reads from an input. None if it has no such key."""
        view = self.view(array)
        return view.address, (view.geometry, view.device, view.address & 15)

    def identify_both(self, a: Any, b: Any, options: Hashable, place: Hashable) -> tuple[Hashable, list[int]]:
        """One key for all four, or None; and the operands' addresses."""
        (a_address, a_key), (b_address, b_key) = self.identify(a), self.identify(b)
        return a_key and b_key and (a_key, b_key, self, options, place), [a_address, b_address]

    def allocator(
        self, shape: tuple[int, ...], dtype: DType, device: str, axes: Axes = None
    ) -> Allocator | None:
        """Makes dense arrays of `shape`, transposed by `axes`. None if the library cannot make arrays."""
        return None

    def stream(self, device: str) -> int:
        """The stream on which the library's arrays are now worked on."""
        return capturing_stream(device)

    def stream_finder(self, device: str) -> Callable[[], int]:
        """`stream`, for a caller that asks often."""
        return partial(self.stream, device)

    def refuse_gradients(self, array: Any) -> None:  # noqa: B027
        """Raises if the library expects the result of an op on `array` to have a gradient."""

    def note_write(self, array: Any) -> None:  # noqa: B027
        """Tells the library that an op changes `array` in place."""

    def adopt(self, array: Any, like: View) -> Any:
        """A result that was computed from `like`, as the library wants to get it back."""
        return array

    def adopt_indices(self, array: Any, like: View) -> Any:
        return self.adopt(array, like)


def _element_type(dtype: np.dtype[Any]) -> DType:
    if not dtype.isnative:
        raise TypeError(
            f"an array of {dtype} has foreign byte order; convert it with .astype({dtype.name!r})"
        )
    return BY_NUMPY.get(dtype) or _plain_type(dtype)


def _plain_type(dtype: Any) -> DType:
    if (element := as_dtype(dtype)).per_byte > 1:
        raise TypeError(f"an array of {dtype} is not packed; convert it to int8, and pass that to jm.pack")
    return element


# NumPy's C interface fixes an array's address as its first field. `.ctypes.data` takes six times as long.
_word_at, _FIRST_FIELD = ctypes.c_size_t.from_address, object.__basicsize__


def _address(array: Any) -> int:
    return _word_at(id(array) + _FIRST_FIELD).value


class NumPy(Library):
    def view(self, array: Any) -> View:
        geometry = _new(Geometry, (_element_type(array.dtype), array.shape, array.strides))
        return _new(View, (_address(array), geometry, HOST, array.flags.writeable, self, array))

    def identify(self, array: Any) -> tuple[int, Hashable]:
        address = _address(array)
        return address, (array.dtype, array.shape, array.strides, address & 15)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: str, axes: Axes = None) -> Allocator:
        if axes:
            return lambda: (array := np.empty(shape, dtype.numpy).transpose(axes), _address(array))
        return lambda: (array := np.empty(shape, dtype.numpy), _address(array))


class CuPy(Library):
    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]
        self.gpus = "hip" if self.cupy.cuda.runtime.is_hip else "cuda"

    def view(self, array: Any) -> View:
        geometry = Geometry(_element_type(array.dtype), array.shape, array.strides)
        return _on_gpu(View(array.data.ptr, geometry, f"{self.gpus}:{array.device.id}", True, self, array))

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: str, axes: Axes = None) -> Allocator:
        index, current_device = device_index(device), self.cupy.cuda.runtime.getDevice

        def allocate() -> tuple[Any, int]:
            if current_device() == index:
                array = self.cupy.empty(shape, dtype.numpy)
            else:
                with self.cupy.cuda.Device(index):
                    array = self.cupy.empty(shape, dtype.numpy)
            return array.transpose(axes) if axes else array, array.data.ptr

        return allocate

    def stream(self, device: str) -> int:
        return _torch_capture(device) or int(self.cupy.cuda.get_current_stream(device_index(device)).ptr)


class Torch(Library):
    allocates_for_graphs = True

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        # torch.cuda.current_stream costs as much as the rest of a launch; Triton and Inductor call this too.
        self.raw_stream: Any = getattr(self.torch._C, "_cuda_getCurrentRawStream", None)
        self.describe = lru_cache(maxsize=1024)(self._describe)

    def _describe(self, dtype: Any, shape: Any, strides: Any, device: Any) -> tuple[Geometry, str, int]:
        """The geometry, the device, and the bytes that the elements span."""
        if device.type not in ("cpu", "cuda"):
            raise DeviceError(
                f"a tensor is on {device}, but only the CPU and NVIDIA and AMD GPUs are supported"
            )
        if any(isinstance(size, self.torch.SymInt) for size in shape):
            raise TypeError(f"a tensor of shape {tuple(shape)} is jagged; pass its .values(), or pad it")
        element = _plain_type(dtype)
        geometry = Geometry(element, tuple(shape), tuple(stride * element.itemsize for stride in strides))
        gpus = "hip" if self.torch.version.hip else "cuda"  # PyTorch calls both "cuda"
        return geometry, HOST if device.type == "cpu" else f"{gpus}:{device.index}", geometry.span()[1]

    def view(self, array: Any) -> View:
        try:
            geometry, device, span = self.describe(array.dtype, array.shape, array.stride(), array.device)
            address, size = array.data_ptr(), array.untyped_storage().nbytes()
        except DeviceError:
            raise
        except RuntimeError as error:
            raise TypeError(
                "only dense tensors with memory of their own are supported, so none that is sparse, nested "
                f"or under a transform of torch.func: {error}"
            ) from None
        if span and size < (needed := span + array.storage_offset() * geometry.dtype.itemsize):
            raise TypeError(
                f"a tensor of shape {geometry.shape} needs {needed:,} bytes of storage, but its storage was "
                f"resized to {size:,}; restore it before the call"
            )
        if array.is_neg() or (span and not address):
            raise TypeError("this tensor's values are not in its memory as they stand; pass a .clone() of it")
        return _new(View, (address, geometry, device, True, self, array))

    def identify(self, array: Any) -> tuple[int, Hashable]:
        try:
            address, shape, strides = array.data_ptr(), array.shape, array.stride()
            room = len(array.untyped_storage())
        except RuntimeError:
            return 0, None
        if offset := array.storage_offset():
            room = _room(room // array.itemsize - offset, shape, strides)
        if array.requires_grad:
            self.refuse_gradients(array)
        if not address or array.is_neg():
            return 0, None
        return address, (array.dtype, shape, strides, array.device, address & 15, room)

    def identify_both(self, a: Any, b: Any, options: Hashable, place: Hashable) -> tuple[Hashable, list[int]]:
        """A small product's time goes here, and one flat key is quicker to make and to find than two."""
        try:
            x, a_shape, a_strides, a_room = a.data_ptr(), a.shape, a.stride(), len(a.untyped_storage())
            y, b_shape, b_strides, b_room = b.data_ptr(), b.shape, b.stride(), len(b.untyped_storage())
        except RuntimeError:
            return None, []
        if offset := a.storage_offset():
            a_room = _room(a_room // a.itemsize - offset, a_shape, a_strides)
        if offset := b.storage_offset():
            b_room = _room(b_room // b.itemsize - offset, b_shape, b_strides)
        key = (a.dtype, a_shape, a_strides, a_room, a.device, x & 15, options,
               b.dtype, b_shape, b_strides, b_room, b.device, y & 15, place)  # fmt: skip
        is_recorded = (a.requires_grad or b.requires_grad) and self.torch.is_grad_enabled()
        if is_recorded or not (x and y) or a.is_neg() or b.is_neg():
            return super().identify_both(a, b, options, place)
        return key, [x, y]

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: str, axes: Axes = None) -> Allocator:
        _, shape, strides = Geometry.dense(uint8, shape).transposed(axes)
        element, place = getattr(self.torch, dtype.numpy.name), device.replace("hip", "cuda")
        # A tensor's method has no keywords to read. This tensor has no memory, which a CUDA graph could own.
        make = self.torch.empty(0, dtype=element, device=place).new_empty_strided
        return lambda: (array := make(shape, strides), array.data_ptr())

    def refuse_gradients(self, array: Any) -> None:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise NeedsGradient(
                "a tensor requires a gradient, which this op does not compute; "
                "call it under torch.no_grad(), or pass the tensor's .detach()"
            )

    def note_write(self, array: Any) -> None:
        """Autograd then refuses a backward pass that needs the former values."""
        self.refuse_gradients(array)
        self.torch.autograd.graph.increment_version(array)

    def adopt(self, array: Any, like: View) -> Any:
        is_recorded = like.owner.requires_grad and self.torch.is_grad_enabled()
        return without_gradient(array, like.owner) if is_recorded else array

    def stream(self, device: str) -> int:
        return self.raw_stream(device_index(device))  # type: ignore[no-any-return]

    def stream_finder(self, device: str) -> Callable[[], int]:
        return partial(self.raw_stream, device_index(device))


def _room(elements: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """A key holds the size of a tensor's storage, so that one which has shrunk misses and is checked again.

    This takes its place for a view with an offset, so that all slices that fit share a key: -1 if the view
    fits in so many elements, and else 0. No call that was kept has a size of either.
    """
    return -(_elements_spanned(shape, strides) <= elements)


@lru_cache(maxsize=1024)
def _elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return Geometry(uint8, shape, strides).span()[1]


class DLPack(Library):
    """Any other library. Its arrays are asked to be ready on the default stream."""

    frees_in_stream_order = False

    def view(self, array: Any) -> View:
        address, geometry, device, writable, capsule = dlpack.read(array)
        view = View(address, geometry, device, writable, self, (array, capsule))
        return view if device == HOST else _on_gpu(view)

    def identify(self, array: Any) -> tuple[int, Hashable]:
        return 0, None

    def adopt(self, array: Any, like: View) -> Any:
        if not hasattr(like.owner[0], "__array_namespace__"):
            return array
        namespace = like.owner[0].__array_namespace__()
        return namespace.asarray(array) if like.device == HOST else namespace.from_dlpack(array)


class Jax(DLPack):
    def view(self, array: Any) -> View:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise TypeError(
                "a JAX tracer has no values, so jointmatrix does not run under jax.jit, grad or vmap; "
                "call it outside them, or through jax.pure_callback"
            )
        return super().view(array)._replace(writable=False)  # its capsules do not say so

    def adopt(self, array: Any, like: View) -> Any:
        if (dtype := as_dtype(array.dtype)).bits == 64 and not sys.modules["jax"].config.jax_enable_x64:
            raise TypeError(
                f"the result is {dtype}, which JAX would narrow to 32 bits; set jax_enable_x64, "
                "or pass a narrower out_dtype"
            )
        return super().adopt(array, like)

    def adopt_indices(self, array: Any, like: View) -> Any:
        """They get the type of JAX's own indices."""
        return super().adopt(array, like)


def capturing_stream(device: str) -> int:
    """The stream on which this thread captures a graph with PyTorch or CuPy; else the default stream."""
    return _torch_capture(device) or _cupy_capture(device)


# A finaliser may call these two while their library is only half imported.


def _torch_capture(device: str) -> int:
    cuda: Any = sys.modules.get("torch.cuda")
    if cuda is None or not getattr(cuda, "is_initialized", bool)():
        return DEFAULT_STREAM
    library: Any = _library(Torch)
    stream = (library.torch.version.hip is None) == (device[0] == "c") and library.stream(device)
    is_capturing = (
        stream and cuda.is_current_stream_capturing() and cuda.current_device() == device_index(device)
    )
    return stream if is_capturing else DEFAULT_STREAM


def _cupy_capture(device: str) -> int:
    current = getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None)
    if current is None:
        return DEFAULT_STREAM
    try:
        stream = current(device_index(device))
        is_capturing = stream.ptr and stream.is_capturing() and device.startswith(_library(CuPy).gpus)  # type: ignore[attr-defined]
    except (RuntimeError, IndexError):  # CuPy cannot reach this GPU, or cannot capture on it
        return DEFAULT_STREAM
    return int(stream.ptr) if is_capturing else DEFAULT_STREAM


def _on_gpu(view: View) -> View:
    size = view.geometry.dtype.itemsize
    if any(number % size for number in (view.address, *view.geometry.strides)):
        raise ValueError(f"a GPU array's address and strides must be multiples of its {size}-byte elements")
    return view


@lru_cache(maxsize=64)
def device_index(device: str) -> int:
    return int(device.partition(":")[2])


NUMPY = NumPy()
LIBRARIES: dict[type, Library | None] = {np.ndarray: NUMPY}  # by the type of the array


@cache
def _library(kind: Callable[[], Library]) -> Library:
    return kind()


def _library_for(kind: type) -> Library | None:
    bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    if "numpy.ma.MaskedArray" in bases:
        raise TypeError("a masked array's mask would be ignored; pass its .filled() values")
    if issubclass(kind, np.ndarray):
        return NUMPY
    if "torch.Tensor" in bases or "cupy.ndarray" in bases:
        return _library(Torch if "torch.Tensor" in bases else CuPy)
    if any(
        base.startswith(("jax.", "jaxlib.")) and base.endswith(("Array", "ArrayImpl", ".Tracer"))
        for base in bases
    ):
        return _library(Jax)
    return _library(DLPack) if hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic) else None


def find_view(x: Any) -> View | None:
    """The view of an array; None for anything else."""
    try:
        library = LIBRARIES[type(x)]
    except KeyError:
        library = LIBRARIES[type(x)] = _library_for(type(x))
    return library.view(x) if library else None


def as_view(x: Any, name: str) -> View:
    view = find_view(x)
    if view is None:
        raise TypeError(f"{name} must be a NumPy, PyTorch, CuPy or DLPack array, not {type(x).__name__}")
    return view
