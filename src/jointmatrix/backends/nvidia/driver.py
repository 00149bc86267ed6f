"""The CUDA driver: devices, contexts, modules, memory and events."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from jointmatrix.backends.gpu import Gpu
from jointmatrix.backends.nvidia.semaphore import Semaphore
from jointmatrix.errors import DeviceError
from jointmatrix.isa.targets import Target, limited, nvidia_target, ptx_of_driver

_LOG_BYTES, _NAME_BYTES = 4096, 256
_EMPTY_KERNEL = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(
            f"NVIDIA's driver cannot be loaded ({cause}); install it, or use CPU arrays"
        ) from None
    if status:
        raise DeviceError(
            f"NVIDIA's driver finds no usable GPU ({status.name}); check nvidia-smi, or use CPU arrays"
        )
    return driver


def call(function: Callable[..., Any], *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        raise failure(function.__name__, status)
    return results[0] if results else None


def failure(name: str, status: Any, detail: str = "") -> DeviceError:
    meaning = api().cuGetErrorString(status)[1] or b""
    return DeviceError(f"{name} failed with {status.name}: {meaning.decode()} {detail}".strip())


def count() -> int:
    return int(call(api().cuDeviceGetCount))


class CudaGpu(Gpu):
    """A device and its primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.cuda = cuda = api()
        self._relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        if index >= count():
            raise DeviceError(f"there is no cuda:{index}; the GPUs are cuda:0 to cuda:{count() - 1}")
        device = call(cuda.cuDeviceGet, index)
        self.name = call(cuda.cuDeviceGetName, _NAME_BYTES, device).partition(b"\0")[0].decode()

        def attribute(name: str) -> int:
            return int(
                call(
                    cuda.cuDeviceGetAttribute,
                    getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"),
                    device,
                )
            )

        chip = nvidia_target(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR"))
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.has_pool = bool(attribute("MEMORY_POOLS_SUPPORTED"))
        self.context = call(cuda.cuDevicePrimaryCtxRetain, device)
        self.version = int(call(cuda.cuDriverGetVersion))
        self.target = limited(chip, ptx_of_driver(self.version), self._largest_cluster(chip))

    def _largest_cluster(self, chip: Target) -> int:
        """Of work-groups that each fill a processor. A MIG slice may have room for fewer than the chip."""
        if chip.cluster == 1:
            return 1
        function, config = self.load(_EMPTY_KERNEL, "empty", chip.shared_bytes), self.cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = chip.cluster, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = chip.lanes, 1, 1
        config.sharedMemBytes = chip.shared_bytes
        with self.current() as cuda:
            return max(1, int(call(cuda.cuOccupancyMaxPotentialClusterSize, function, config)))

    @contextmanager
    def current(self) -> Iterator[Any]:
        call(self.cuda.cuCtxPushCurrent, self.context)
        try:
            yield self.cuda
        finally:
            self.cuda.cuCtxPopCurrent()

    def load(self, ptx: str, entry: str, shared_bytes: int) -> Any:
        with self.current() as cuda:
            log, jit = bytearray(_LOG_BYTES), cuda.CUjit_option
            options = [jit.CU_JIT_ERROR_LOG_BUFFER, jit.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
            image = ctypes.create_string_buffer(ptx.encode())
            status, module = cuda.cuModuleLoadDataEx(ctypes.addressof(image), 2, options, [log, _LOG_BYTES])
            if status:
                raise failure("cuModuleLoadDataEx", status, log.partition(b"\0")[0].decode())
            function = call(cuda.cuModuleGetFunction, module, entry.encode())
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
            return function

    def unload(self, function: Any) -> None:
        call(self.cuda.cuModuleUnload, call(self.cuda.cuFuncGetModule, function))

    # Each result of an op takes these two, so they do without the cost of `current` and `relaxed`.

    def allocate(self, size: int, pooled: bool) -> int:
        cuda = self.cuda
        call(cuda.cuCtxPushCurrent, self.context)
        try:
            pooled = pooled and self.has_pool
            return int(call(cuda.cuMemAllocAsync, size, 0) if pooled else call(cuda.cuMemAlloc, size))
        finally:
            cuda.cuCtxPopCurrent()

    def free(self, address: int, pooled: bool, used_elsewhere: bool) -> None:
        cuda = self.cuda
        call(cuda.cuCtxPushCurrent, self.context)
        _, mode = cuda.cuThreadExchangeStreamCaptureMode(self._relaxed)  # another thread may be capturing
        try:
            if used_elsewhere:
                cuda.cuCtxSynchronize()
            cuda.cuMemFreeAsync(address, 0) if pooled and self.has_pool else cuda.cuMemFree(address)
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
            cuda.cuCtxPopCurrent()

    def start_copy(self, target: int, source: int, size: int, stream: int) -> None:
        with self.current() as cuda:
            call(cuda.cuMemcpyAsync, target, source, size, stream)

    def finish(self, stream: int) -> None:
        with self.current() as cuda:
            call(cuda.cuStreamSynchronize, stream)

    def _lock_pages(self, size: int) -> int:
        return int(call(self.cuda.cuMemAllocHost, size))

    def _free_pages(self, address: int) -> None:
        call(self.cuda.cuMemFreeHost, address)

    def _new_stream(self) -> int:
        return int(call(self.cuda.cuStreamCreate, self.cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def _end_stream(self, stream: int) -> None:
        call(self.cuda.cuStreamDestroy, stream)

    def _mark(self, stream: int) -> Any:
        event = call(self.cuda.cuEventCreate, self.cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        call(self.cuda.cuEventRecord, event, stream)
        return event

    def _capturing(self, stream: int) -> bool:
        return bool(stream) and bool(call(self.cuda.cuStreamIsCapturing, stream))

    def _wait(self, stream: int, event: Any) -> None:
        call(self.cuda.cuStreamWaitEvent, stream, event, 0)

    def _destroy(self, event: Any) -> None:
        call(self.cuda.cuEventDestroy, event)

    @contextmanager
    def relaxed(self) -> Iterator[None]:
        with self.current() as cuda:
            mode = call(cuda.cuThreadExchangeStreamCaptureMode, self._relaxed)
            try:
                yield
            finally:
                cuda.cuThreadExchangeStreamCaptureMode(mode)

    def _capture_of(self, stream: int) -> tuple[int, Any]:
        """One that has failed has 0 and None."""
        status, state, number, graph, *_ = self.cuda.cuStreamGetCaptureInfo(stream)
        if status:
            raise failure("cuStreamGetCaptureInfo", status)
        is_active = state == self.cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
        return (int(number), graph) if is_active else (0, None)

    def _watch(self, graph: Any) -> Callable[[], bool]:
        """A user object is destroyed after the graph and its executables, once their work is done."""
        if graph is None:
            return lambda: True
        cuda, gone = self.cuda, Semaphore()
        no_sync = int(cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        move = int(cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        handle = call(cuda.cuUserObjectCreate, gone.address, cuda.CUhostFn(gone.post), 1, no_sync)
        call(cuda.cuGraphRetainUserObject, graph, handle, 1, move)
        return gone.take


@cache
def gpu(index: int) -> CudaGpu:
    return CudaGpu(index)
