"""A stand-in for libamdhip64, which the library calls through ctypes as it would call the real one.

It takes a kernel's arguments, its shared memory and its chip from the code object, as HIP does.
"""

import ctypes
import struct
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import msgpack
import numpy as np

from harness.instructions import FAMILIES
from harness.lanes import Kernel
from jointmatrix.backends.amd import code_object, hip
from jointmatrix.backends.llvm.codegen import binding

CHIPS = (*FAMILIES, "gfx1030")  # of hip:0, hip:1 and so on; the library does not know the last
COMPUTE_UNITS = 4
MEMORY_BYTES = 1 << 32
OUT_OF_MEMORY, FAILED = 2, 719
RELAXED = 2
_NAMES = {OUT_OF_MEMORY: b"hipErrorOutOfMemory", FAILED: b"hipErrorLaunchFailure"}
_OUT, _INT = POINTER(c_void_p), POINTER(c_int)


def sections(binary):
    """By LLVM's reader of object files."""
    file = binding().ObjectFileRef.from_data(binary)
    return {section.name().decode(): section.data() for section in file.sections() if section.name()}


def metadata(binary):
    note = sections(binary)[".note"]
    name_bytes, size, kind = struct.unpack_from("<3I", note)
    assert (note[12 : 12 + name_bytes], kind) == (b"AMDGPU\0", 32)
    return msgpack.unpackb(note[20 : 20 + size])


def _takes(*types):
    def mark(method):
        method.types = types
        return method

    return mark


class Hip:
    """Work is done at once. `log` has the name and stream of each call that takes a stream."""

    def __init__(self):
        self.sources = {}  # the IR of each code object
        self.binaries, self.launched = {}, set()  # the code object of each module, and those that ran
        self.memory = {}  # address -> (device, size, buffer); the host's pinned memory has no device
        self.functions, self.events, self.log = {}, set(), []
        self.capturing = {}  # stream -> the launches of its graph
        self.failure = None  # the exception behind the last error
        self._handles, self._thread, self._lock = count(1 << 40), threading.local(), threading.RLock()

    def library(self):
        def export(method):
            def guarded(*args):
                try:
                    with self._lock:
                        return method(*args) or 0
                except Exception as error:
                    self.failure = error
                    return FAILED

            return ctypes.CFUNCTYPE(c_int, *method.types)(guarded)

        functions = {name: export(getattr(self, name)) for name in dir(self) if name.startswith("hip")}
        name = ctypes.CFUNCTYPE(c_void_p, c_int)(lambda status: ctypes.cast(_NAMES[status], c_void_p).value)
        return SimpleNamespace(hipGetErrorName=name, **functions)

    @property
    def device(self):
        return getattr(self._thread, "device", 0)

    @_takes(_INT)
    def hipGetDeviceCount(self, result):
        result[0] = len(CHIPS)

    @_takes(_INT)
    def hipGetDevice(self, result):
        result[0] = self.device

    @_takes(c_int)
    def hipSetDevice(self, device):
        assert 0 <= device < len(CHIPS)
        self._thread.device = device

    @_takes(c_void_p, c_int)
    def hipGetDevicePropertiesR0600(self, record, device):
        name = f"{CHIPS[device]}:sramecc+:xnack-".encode()
        ctypes.memmove(record, struct.pack("=388xi768x256s56x", COMPUTE_UNITS, name), 1472)

    @_takes()
    def hipGetLastError(self):
        pass

    # Kernels

    @_takes(_OUT, c_void_p)
    def hipModuleLoadData(self, module, image):
        table, count = struct.unpack("<40xQ12xH2x", ctypes.string_at(image, 64))
        binary = ctypes.string_at(image, table + 64 * count)
        notes, chip = metadata(binary), CHIPS[self.device]
        assert binary[16] == 3, "not a shared object"
        assert notes["amdhsa.target"] == f"amdgcn-amd-amdhsa--{chip}"
        module[0] = next(self._handles)
        self.binaries[module[0]] = binary
        self.functions[module[0]] = (
            self.device,
            notes["amdhsa.kernels"][0],
            Kernel(self.sources[binary], chip),
        )

    @_takes(c_void_p)
    def hipModuleUnload(self, module):
        assert self.functions.pop(module)[0] == self.device
        self.log.append(("unload", 0))

    @_takes(_OUT, c_void_p, c_char_p)
    def hipModuleGetFunction(self, function, module, name):
        assert self.functions[module][1][".name"] == name.decode()
        function[0] = module

    @_takes(c_void_p, *7 * [c_uint], c_void_p, _OUT, _OUT)
    def hipModuleLaunchKernel(self, function, x, y, z, threads, high, deep, shared, stream, params, extra):
        self.launched.add(self.binaries[function])
        device, notes, kernel = self.functions[function]
        assert device == self.device and not extra
        assert min(x, y, z) > 0 and x * threads < 2**32 and max(y, z) <= 65536
        assert notes[".wavefront_size"] == kernel.wave
        assert (threads, high, deep) == (notes[".max_flat_workgroup_size"], 1, 1)
        arguments = bytearray(notes[".kernarg_segment_size"])
        for index, argument in enumerate(notes[".args"]):
            start, size = argument[".offset"], argument[".size"]
            assert argument[".value_kind"] == "by_value"
            arguments[start : start + size] = ctypes.string_at(params[index], size)
        self.log.append(("launch", stream or 0))

        def run():
            memory = [*self.memory.items()]
            reach = [(at, at + size) for at, (owner, size, _) in memory if owner in (device, None)]
            kernel.run(arguments, (x, y, z), threads, notes[".group_segment_fixed_size"] + shared, reach)

        self.capturing[stream].append(run) if stream in self.capturing else run()

    # Memory

    def _allocate(self, result, size, device):
        if size > MEMORY_BYTES:
            return OUT_OF_MEMORY
        buffer = np.full(size + 256, 0xFF, np.uint8)
        result[0] = buffer.ctypes.data + -buffer.ctypes.data % 256
        self.memory[result[0]] = device, size, buffer

    @_takes(_OUT, c_size_t)
    def hipMalloc(self, result, size):
        assert not self.capturing or getattr(self._thread, "mode", 0) == RELAXED
        return self._allocate(result, size, self.device)

    @_takes(c_void_p)
    def hipFree(self, address):
        assert not self.capturing
        del self.memory[address]

    @_takes(_OUT, c_size_t, c_uint)
    def hipHostMalloc(self, result, size, flags):
        return self._allocate(result, size, None)

    @_takes(c_void_p)
    def hipHostFree(self, address):
        assert self.memory.pop(address)[0] is None

    @_takes(c_void_p, c_void_p, c_size_t, c_int, c_void_p)
    def hipMemcpyAsync(self, target, source, size, kind, stream):
        spans = [(at, at + length - size) for at, (_, length, _) in [*self.memory.items()]]
        assert kind == 4 and any(low <= x <= high for low, high in spans for x in (target, source))
        self.log.append(("copy", stream or 0))
        ctypes.memmove(target, source, size)

    # Streams and events

    @_takes(_OUT, c_uint)
    def hipStreamCreateWithFlags(self, stream, flags):
        stream[0] = next(self._handles)

    @_takes(c_void_p)
    def hipStreamDestroy(self, stream):
        assert stream

    @_takes(c_void_p)
    def hipStreamSynchronize(self, stream):
        self.log.append(("synchronise", stream or 0))

    @_takes()
    def hipDeviceSynchronize(self):
        self.log.append(("synchronise device", self.device))

    @_takes(c_void_p, _INT)
    def hipStreamIsCapturing(self, stream, status):
        status[0] = stream in self.capturing

    @_takes(_INT)
    def hipThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._thread.mode = getattr(self._thread, "mode", 0), mode[0]

    @_takes(c_void_p, c_void_p, c_uint)
    def hipStreamWaitEvent(self, stream, event, flags):
        assert event in self.events and not flags
        self.log.append(("wait", stream or 0))

    @_takes(_OUT, c_uint)
    def hipEventCreateWithFlags(self, event, flags):
        event[0] = next(self._handles)
        self.events.add(event[0])

    @_takes(c_void_p, c_void_p)
    def hipEventRecord(self, event, stream):
        assert event in self.events
        self.log.append(("record", stream or 0))

    @_takes(c_void_p)
    def hipEventDestroy(self, event):
        self.events.remove(event)


@cache
def install():
    """From now on, this process's "hip" devices are those of `CHIPS`."""
    runtime, translate, check = Hip(), code_object.translate, hip.check

    def remember(program):
        llvm, binary = translate(program)
        runtime.sources[binary] = llvm
        return llvm, binary

    def explain(name, status):
        failure, runtime.failure = runtime.failure, None
        if failure:
            raise failure
        check(name, status)

    code_object.translate, hip.check = remember, explain
    with patch.object(hip, "_candidates", lambda: iter(["the harness"])), patch("ctypes.CDLL") as loader:
        loader.return_value = runtime.library()
        hip.api.cache_clear()
        hip.api()
    return runtime
