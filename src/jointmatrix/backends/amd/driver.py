"""An AMD GPU through HIP: modules, memory and events."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from jointmatrix.backends.amd import hip
from jointmatrix.backends.gpu import Gpu
from jointmatrix.errors import DeviceError
from jointmatrix.isa.targets import amd_target


def count() -> int:
    return hip.number("hipGetDeviceCount")


class HipGpu(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__()
        if index >= count():
            raise DeviceError(f"there is no hip:{index}; the GPUs are hip:0 to hip:{count() - 1}")
        chip, self.processors = hip.properties(index)
        self.index, self.name, self.target = index, f"AMD {chip}", amd_target(chip)
        self._modules: dict[int, tuple[int, bytes]] = {}  # by function; HIP may refer to the image

    @contextmanager
    def current(self) -> Iterator[None]:
        before = hip.number("hipGetDevice")
        hip.call("hipSetDevice", self.index)
        try:
            yield
        finally:
            hip.call("hipSetDevice", before)

    def load(self, image: bytes, entry: str) -> int:
        with self.current():
            module = hip.new_handle("hipModuleLoadData", image)
            function = hip.new_handle("hipModuleGetFunction", module, entry.encode())
        self._modules[function] = module, image
        return function

    def unload(self, function: int) -> None:
        module, _image = self._modules.pop(function)
        hip.call("hipModuleUnload", module)

    def allocate(self, size: int, pooled: bool) -> int:
        with self.current():
            return hip.new_handle("hipMalloc", size)

    def free(self, address: int, pooled: bool, used_elsewhere: bool) -> None:
        with self.current():
            hip.api().hipFree(address)  # it waits for every stream

    def start_copy(self, target: int, source: int, size: int, stream: int) -> None:
        with self.current():
            hip.call("hipMemcpyAsync", target, source, size, hip.MEMCPY_DEFAULT, stream)

    def finish(self, stream: int) -> None:
        with self.current():
            hip.call("hipStreamSynchronize", stream)

    def _lock_pages(self, size: int) -> int:
        return hip.new_handle("hipHostMalloc", size, 0)

    def _free_pages(self, address: int) -> None:
        hip.call("hipHostFree", address)

    def _new_stream(self) -> int:
        return hip.new_handle("hipStreamCreateWithFlags", hip.STREAM_NON_BLOCKING)

    def _end_stream(self, stream: int) -> None:
        hip.call("hipStreamDestroy", stream)

    def _mark(self, stream: int) -> int:
        event = hip.new_handle("hipEventCreateWithFlags", hip.EVENT_DISABLE_TIMING)
        hip.call("hipEventRecord", event, stream)
        return event

    def _wait(self, stream: int, event: int) -> None:
        hip.call("hipStreamWaitEvent", stream, event, 0)

    def _destroy(self, event: int) -> None:
        hip.call("hipEventDestroy", event)

    def _capturing(self, stream: int) -> bool:
        return bool(stream and hip.number("hipStreamIsCapturing", stream))

    @contextmanager
    def relaxed(self) -> Iterator[None]:
        mode = ctypes.byref(ctypes.c_int(hip.CAPTURE_MODE_RELAXED))
        hip.call("hipThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            hip.call("hipThreadExchangeStreamCaptureMode", mode)

    def _capture_of(self, stream: int) -> tuple[int, None]:
        return 0, None

    def _watch(self, graph: None) -> Callable[[], bool]:
        """What any graph uses is held until the process ends."""
        return lambda: False


@cache
def gpu(index: int) -> HipGpu:
    return HipGpu(index)
