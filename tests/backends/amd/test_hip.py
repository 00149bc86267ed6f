"""The HIP runtime: against its header, the real library where that is installed, and the stand-in."""

import ctypes
import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness.backend import stand_in
from support import assert_same, whole_numbers

import jointmatrix as jm
from jointmatrix.arrays import dlpack
from jointmatrix.arrays.libraries import Torch, _library
from jointmatrix.backends.amd import hip, launch

ROCM = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))


@pytest.fixture
def runtime():
    runtime = stand_in()
    runtime.log.clear()
    return runtime


@jm.kernel
def count(out):
    jm.atomic_add(out, (jm.group_id(0), jm.group_id(1), jm.group_id(2)), jm.group_count(1))


def test_signatures_and_constants_are_those_of_the_header(tmp_path):
    header = ROCM / "include/hip/hip_runtime_api.h"
    if not header.exists():
        pytest.skip("needs HIP's header under ROCM_PATH")
    text = re.sub(r"/\*.*?\*/|//[^\n]*|__dparm\(\w+\)| = NULL", "", header.read_text(), flags=re.DOTALL)
    scalars = {"size_t": ctypes.c_size_t, "unsigned": ctypes.c_uint, "int": ctypes.c_int}
    scalars |= dict.fromkeys(("hipError_t", "hipMemcpyKind"), ctypes.c_int)
    for name, types in hip.SIGNATURES.items():
        params = re.search(rf"[t*] {name.removesuffix('R0600')}\(([^)]*)\);", text)[1]
        declared = [
            ctypes.c_void_p if "*" in x else scalars.get(x.split()[0], ctypes.c_void_p)
            for x in params.split(",")
        ]
        ours = [type if type in scalars.values() else ctypes.c_void_p for type in types]
        assert ours == (declared if params != "void" else []), name
    constants = {
        "hipEventDisableTiming": hip.EVENT_DISABLE_TIMING,
        "hipStreamNonBlocking": hip.STREAM_NON_BLOCKING,
        "hipMemcpyDefault": hip.MEMCPY_DEFAULT,
        "hipStreamCaptureModeRelaxed": hip.CAPTURE_MODE_RELAXED,
        "sizeof(hipDeviceProp_tR0600)": hip.PROPERTIES_BYTES,
        "offsetof(hipDeviceProp_tR0600, multiProcessorCount)": hip.PROCESSORS_OFFSET,
        "offsetof(hipDeviceProp_tR0600, gcnArchName)": hip.CHIP_OFFSET,
    }
    checks = "".join(f'_Static_assert({name} == {value}, "");\n' for name, value in constants.items())
    (tmp_path / "check.c").write_text(f"#include <stddef.h>\n#include <{header}>\n{checks}")
    options = "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", f"-I{ROCM}/include"
    subprocess.run(["cc", *options, tmp_path / "check.c"], check=True)


def test_the_real_library_has_each_function_and_says_that_there_is_no_gpu():
    if not (ROCM / "lib/libamdhip64.so").exists() or Path("/dev/kfd").exists():
        pytest.skip("needs HIP's library under ROCM_PATH, and no AMD GPU")
    code = f"""if True:
        import ctypes, numpy, jointmatrix as jm
        [getattr(ctypes.CDLL("{ROCM}/lib/libamdhip64.so"), name) for name in {[*hip.SIGNATURES]}]
        jm.to_device(numpy.zeros(1), "hip")
    """
    environment = os.environ | {"LD_LIBRARY_PATH": f"{ROCM}/lib", "ROCM_PATH": "/elsewhere"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert re.search(r"DeviceError: .*finds no usable AMD GPU \(hipErrorNoDevice\)", done.stderr), done.stderr


NO_GPU = 'int hipGetDeviceCount() { return 100; } char *hipGetErrorName() { return "hipErrorNoDevice"; }'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (NO_GPU, r"finds no usable AMD GPU \(hipErrorNoDevice\)"),
        (NO_GPU.replace("100", "0"), "older than ROCm 6"),
        (None, "cannot be loaded"),
    ],
    ids=["no GPU", "old", "damaged"],
)
def test_a_library_that_cannot_serve_is_a_device_error(runtime, monkeypatch, tmp_path, source, message):
    (tmp_path / "lib").mkdir()
    library = tmp_path / "lib/libamdhip64.so.6"
    library.touch()
    if source:
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True
        )
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with monkeypatch.context() as nothing_loaded, pytest.raises(jm.DeviceError, match=message):
        nothing_loaded.setattr(hip, "loaded", list)
        hip.api.__wrapped__()
    assert (str(library) in hip.loaded()) == bool(source)


@pytest.mark.parametrize("path", ["torch/lib/libamdhip64.so", "_rocm_sdk_core/lib/libamdhip64.so.7"])
def test_pytorchs_library_is_used_without_importing_pytorch(monkeypatch, tmp_path, path):
    for name in path, "rocm/lib/libamdhip64.so":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    package = path.partition("/")[0]
    (tmp_path / package / "__init__.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr(hip, "loaded", list)
    with pytest.raises(jm.DeviceError, match=f"cannot be loaded.*{path}"):
        hip.api.__wrapped__()


def test_no_library_is_a_device_error(monkeypatch):
    monkeypatch.setattr(hip, "_candidates", lambda: iter(()))
    with pytest.raises(jm.DeviceError, match=r"libamdhip64\.so\) is not found"):
        hip.api.__wrapped__()


def test_devices_that_cannot_serve(runtime):
    x = np.zeros((1, 1, 1), np.int64)
    with pytest.raises(jm.DeviceError, match=r"\(gfx1030\) is not supported.*gfx90a, gfx942.*gfx1201"):
        jm.to_device(x, "hip:13")
    with pytest.raises(jm.DeviceError, match="no hip:14; the GPUs are hip:0 to hip:13"):
        jm.to_device(x, "hip:14")
    with pytest.raises(ValueError, match=r"hip:0.*hip:1"):
        jm.matmul(jm.to_device(x, "hip"), jm.to_device(x, "hip:1"))
    with jm.emulate("gfx90a"), pytest.raises(ValueError, match="these are on hip:0"):
        count[1](jm.to_device(x, "hip"))
    column = jm.to_device(np.zeros((2**16, 1)), "hip")
    with pytest.raises(jm.DeviceError, match="hipMalloc failed with hipErrorOutOfMemory"):
        jm.matmul(column, column.T)


def test_arrays_move_between_devices_and_are_freed(runtime, rng):
    gc.collect()
    x, before = rng.standard_normal((5, 7)).T, {*runtime.memory}
    moved = jm.to_device(jm.to_device(x, "hip"), "hip:1")
    assert "hip:1" in repr(moved) and runtime.memory[moved._address][0] == 1
    assert_same(jm.to_device(moved, "cpu"), x)
    del moved
    assert {*runtime.memory} == before and runtime.device == 0


def test_a_grid_past_the_drivers_limits_is_split(runtime, monkeypatch):
    monkeypatch.setattr(launch, "_MAX_LANES", 3 * 64)
    monkeypatch.setattr(launch, "_MAX_GROUPS", 2)
    out = jm.to_device(np.zeros((8, 4, 6), np.int64), "hip:1")
    count[7, 3, 5](out)
    assert_same(jm.to_device(out, "cpu"), np.pad(np.full((7, 3, 5), 3), (0, 1)))
    assert runtime.log.count(("launch", 0)) == 3 * 2 * 3 and runtime.device == 0


class Foreign:
    """An array of some other library, by way of DLPack."""

    def __init__(self, array):
        self.array, self.streams, self.__dlpack_device__ = array, [], array.__dlpack_device__

    def __dlpack__(self, *, stream, **options):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **options)


def test_dlpack_in_both_directions(runtime):
    array = jm.to_device(np.zeros((1, 1, 1), np.int64), "hip:1")
    foreign, address = Foreign(array), array._address
    assert array.__dlpack_device__() == (dlpack.ROCM, 1) == (10, 1)
    array.__dlpack__(stream=77)
    assert runtime.log[-2:] == [("record", 0), ("wait", 77)]
    count[1](foreign)
    assert runtime.log[-2:] == [("launch", 0), ("synchronise", 0)]
    assert foreign.streams == [0] and jm.to_device(array, "cpu").item() == 1
    del array, foreign
    assert address not in runtime.memory


def test_pytorchs_rocm_tensors_run_on_its_current_stream(runtime, monkeypatch, request, rng):
    """PyTorch's ROCm build calls its GPUs "cuda". Here the CPU build is made to say so of HIP's memory."""
    torch = pytest.importorskip("torch")

    class RocmTensor(torch.Tensor):
        device = torch.device("cuda:1")

        def new_empty_strided(self, shape, strides):
            return tensor(np.empty(shape, np.float32))

    def tensor(values):
        array = jm.to_device(values, "hip:1")
        memory = dlpack.as_bits(array._address, array._geometry, array).view(values.dtype)
        return torch.from_numpy(memory).as_subclass(RocmTensor)

    def allocate(size, dtype, device):
        assert (dtype, torch.device(device)) == (torch.float32, RocmTensor.device)
        return torch.zeros(size).as_subclass(RocmTensor)

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(_library(Torch), "raw_stream", {1: 1234}.get)
    request.addfinalizer(_library(Torch).describe.cache_clear)
    a, b = whole_numbers(rng, (19, 23), np.float32), whole_numbers(rng, (23, 29), np.float32)
    x, y, own = tensor(a), tensor(b), jm.to_device(b, "hip:1")
    for _ in range(2):
        result = jm.matmul(x, y)
        assert type(result) is RocmTensor and runtime.log[-1] == ("launch", 1234)
        assert_same(result.numpy(), a @ b)
    jm.matmul(x, own)
    assert runtime.log[-7:] == [
        ("record", 0),
        ("wait", 1234),
        ("copy", 0),  # `new_empty_strided` makes the result
        ("synchronise", 0),
        ("launch", 1234),
        ("record", 1234),
        ("wait", 0),
    ]
