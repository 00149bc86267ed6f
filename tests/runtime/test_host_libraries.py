"""Host arrays of each library, and what happens without a GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import assert_same, whole_numbers

import jointmatrix as jm
from jointmatrix.arrays import dlpack
from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.nvidia import driver
from jointmatrix.isa.targets import nvidia_target


class Foreign:
    """An array that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_a_tensor_gives_a_tensor(rng):
    a, b = (torch.from_numpy(whole_numbers(rng, (9, 9), np.float32)).bfloat16() for _ in range(2))
    with torch.no_grad():
        result = jm.matmul(torch.nn.Parameter(a), b.T[:, 1:], out_dtype=torch.float32)
    assert type(result) is torch.Tensor and torch.equal(result, a.float() @ b.T[:, 1:].float())


def test_dlpack_arrays_are_used_in_place(rng):
    a, out = whole_numbers(rng, (10, 12), np.float32)[1:, ::2], np.zeros((9, 9), np.float32)
    jm.matmul(Foreign(a), Foreign(a.T), out=Foreign(out))
    assert_same(out, a @ a.T)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jm.matmul(a, a.T, out=Foreign(out))


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_an_exported_capsule_describes_gpu_memory(max_version):
    geometry = Geometry(jm.bfloat16, (3, 5), (2, 6))

    class Exporter:
        def __dlpack__(self, **options):
            return dlpack.export(4096, geometry, "cuda:1", self, max_version)

        def __dlpack_device__(self):
            return 2, 1

    assert dlpack.read(Exporter())[:4] == (4096, geometry, "cuda:1", True)


def test_to_device_on_the_host():
    tensor = torch.arange(6).bfloat16().reshape(2, 3).T
    array = jm.to_device(tensor, "cpu")
    assert array.dtype == jm.bfloat16.numpy and array.astype(float).tolist() == tensor.tolist()
    assert jm.to_device(array, "cpu") is array
    with pytest.raises(ValueError, match="'gpu'"):
        jm.to_device(array, "gpu")


def test_a_missing_driver_is_a_device_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(jm.DeviceError, match="driver cannot be loaded"):
        driver.api.__wrapped__()


def test_a_chip_runs_the_nearest_older_target():
    chips = (7, 5), (8, 7), (10, 3), (13, 0)
    assert [nvidia_target(*chip).name for chip in chips] == ["sm_75", "sm_86", "sm_100", "sm_120"]
    with pytest.raises(jm.DeviceError, match=r"sm_70.*sm_75"):
        nvidia_target(7, 0)


def test_importing_loads_no_array_library_and_no_driver():
    code = "import sys, jointmatrix; print([*{'torch', 'cuda', 'llvmlite.binding'} & {*sys.modules}])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(("size", "tiles"), [(np.uint32(7), 4), (np.int8(-128), -64), (torch.tensor(9), 5)])
def test_cdiv_takes_any_librarys_integer(size, tiles):
    assert jm.cdiv(size, 2) == tiles
