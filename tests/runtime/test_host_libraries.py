"""Host arrays of each library, and what happens without a GPU."""

import gc
import subprocess
import sys
import weakref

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


def test_pairwise_asks_no_more_of_an_array_than_dlpack():
    rows = Foreign(np.uint8([[0b0011], [0b0110]]))
    assert jm.pairwise(rows, rows).tolist() == [[0, 2], [2, 0]]


def test_dlpack_arrays_are_used_in_place(rng):
    a, out = whole_numbers(rng, (10, 12), np.float32)[1:, ::2], np.zeros((9, 9), np.float32)
    jm.matmul(Foreign(a), Foreign(a.T), out=Foreign(out))
    assert_same(out, a @ a.T)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jm.matmul(a, a.T, out=Foreign(out))


class Copying(Foreign):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options, copy=True)


@jm.kernel
def copy_first(source, target):
    target[0, 0] = source[0, 0]


def test_an_array_that_is_exported_as_a_copy_is_an_input_only():
    a, out = np.ones((4, 4), np.float32), np.zeros((4, 4), np.float32)
    assert_same(jm.matmul(Copying(a), a), a @ a)
    with pytest.raises(ValueError, match="read-only"):
        jm.matmul(a, a, out=Copying(out))
    with pytest.raises(ValueError, match="read-only"):
        copy_first[1](a, Copying(out))


USES = {
    "a": lambda x, ones: jm.matmul(x, ones),
    "b": lambda x, ones: jm.matmul(ones, x),
    "c": lambda x, ones: jm.matmul(ones, ones, x),
    "out": lambda x, ones: jm.matmul(ones, ones, out=x),
    "conv2d": lambda x, ones: jm.conv2d(x, ones[None]),
    "kernel": lambda x, ones: copy_first[1](x[0], ones[0]),
    "to_device": lambda x, ones: jm.to_device(x, "cpu"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("start", "size"), [(1, 0), (1, 64), (1, 127), (0, 0), (0, 63)])
def test_a_tensor_whose_storage_has_shrunk_is_refused(use, start, size):
    whole, ones = torch.ones(2, 4, 4), torch.ones(1, 4, 4)
    x = whole[start : start + 1]
    for valid in ones.clone(), x, x:  # so that the call is one that was seen before
        USES[use](valid, ones)
    if use == "kernel":  # PyTorch itself makes no view of such a tensor
        x = [x[0]]
    whole.untyped_storage().resize_(size)
    with pytest.raises(TypeError, match=f"needs {64 + 64 * start} bytes .* resized to {size};"):
        USES[use](x, ones)


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        (np.float32, lambda x: jm.matmul(x, x)),
        (np.float32, lambda x: jm.matmul(x, x, on_a=lambda v: -v)),
        (np.float32, lambda x: jm.matmul(x, x, precision="tf32x3")),
        (np.uint8, lambda x: jm.nearest(x, x, 2)),
    ],
    ids=["matmul", "hook", "copies", "nearest"],
)
def test_an_input_is_not_kept(dtype, call):
    array = np.ones((7, 7), dtype)
    alive = weakref.ref(array)
    gc.disable()
    try:
        call(Foreign(array))
        del array
        assert alive() is None
    finally:
        gc.enable()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def jax(request, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices(request.param)[0]):
        yield jax


def test_jax_never_narrows_a_result(jax):
    ints, floats = jax.numpy.ones((4, 4), np.int32), jax.numpy.ones((1, 1, 4, 4))
    wide = jm.to_device(np.full((4, 4), 2**40), "cpu" if ints.device.platform == "cpu" else "cuda")
    for call in (
        lambda: jm.matmul(ints, wide),
        lambda: jm.matmul(jax.numpy.ones((4, 4), np.uint8), wide),
        lambda: jm.matmul(floats, floats, out_dtype=jm.float64),
        lambda: jm.conv2d(floats, floats, out_dtype=jm.float64),
    ):
        with pytest.raises(TypeError, match="jax_enable_x64"):
            call()
    jax.config.update("jax_enable_x64", True)
    try:
        assert jm.matmul(ints, wide).tolist() == 4 * [4 * [2**42]]
    finally:
        jax.config.update("jax_enable_x64", False)
    rows = jax.numpy.asarray(np.eye(4, dtype=np.uint8))
    assert jm.nearest(rows, rows, 1)[1].tolist() == [[0], [1], [2], [3]]


def test_a_jax_tracer_is_refused(jax):
    x = jax.numpy.ones((4, 4))
    for transform in jax.jit, jax.grad, jax.vmap:
        for call in (lambda z: jm.matmul(z, x), lambda z: jm.matmul(x, x, epilogue=lambda v: v + z[0, 0])):
            with pytest.raises(TypeError, match="JAX tracer"):
                transform(call)(x)


def test_a_jax_input_can_be_donated_or_deleted_at_once(jax):
    x, other = jax.numpy.ones((512, 512), np.float16), jax.numpy.ones((512, 512), np.float16)
    alive, result = weakref.ref(other), jm.matmul(x, other)
    doubled = jax.jit(lambda z: 2 * z, donate_argnums=0)(x)
    del other
    assert x.is_deleted() and alive() is None
    assert (np.asarray(result) == 512).all() and (np.asarray(doubled) == 2).all()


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
