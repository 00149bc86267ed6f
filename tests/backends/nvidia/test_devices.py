"""Old drivers, small slices of a card, and tensor maps, each with a stand-in for the driver."""

import ctypes
import dataclasses
import gc
import os
import re
import subprocess
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as bindings
from ml_dtypes import bfloat16
from support import assert_same, ptxas, random_bits

import jointmatrix as jm
from jointmatrix.arrays.view import HOST, Geometry
from jointmatrix.backends import checker, devices, pipelines
from jointmatrix.backends.interface import ClusterRefused
from jointmatrix.backends.nvidia import driver, ptx
from jointmatrix.backends.nvidia.hopper.tensor_maps import encode
from jointmatrix.isa.targets import TARGETS
from jointmatrix.runtime import kernel
from jointmatrix.runtime.device import Device, Loaded, standing_in

SUCCESS = bindings.CUresult.CUDA_SUCCESS


class StandIn:
    """The bindings' types, and a card that answers what `CudaGpu` asks at its start."""

    def __init__(self, version, cluster, chip):
        attributes = bindings.CUdevice_attribute
        answers = {
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: chip // 10,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: chip % 10,
        }
        self.cuDeviceGetAttribute = lambda attribute, device: (SUCCESS, answers.get(attribute, 1))
        self.cuDeviceGetName = lambda *_: (SUCCESS, b"Stand-in")
        self.cuDriverGetVersion = lambda: (SUCCESS, version)
        self.cuOccupancyMaxPotentialClusterSize = lambda *_: (SUCCESS, cluster)

    def __getattr__(self, name):
        is_function = re.match("cu[A-Z]", name)
        return (lambda *_: (SUCCESS, 1)) if is_function else getattr(bindings, name)


def card(version=13000, cluster=8, chip=90):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "api", lambda: StandIn(version, cluster, chip))
        return driver.CudaGpu(0)


def running_as(gpu):
    """The ops then choose as on that card, and the checker runs their kernels."""
    return standing_in(Device(HOST, gpu.target, check=True))


@cache
def old_ptxas(release):
    paths = filter(None, os.environ.get("JOINTMATRIX_OLD_PTXAS", "").split(os.pathsep))
    found = {
        re.search(r"release ([\d.]+),", subprocess.check_output([x, "-V"], text=True))[1]: x for x in paths
    }
    return found[release] if found else None


def rows(count, depth, dtype):
    return np.zeros((count, depth), dtype)


def product(a, b=None, side=512, depth=1024, **options):
    return lambda: jm.matmul(rows(side, depth, a), rows(512, depth, b or a).T, **options)


def sparse_product(a, b=None, dtype=None):
    with jm.emulate("cpu"):
        w = jm.compress(rows(512, 1024, a), dtype)
    x = (
        jm.Packed(rows(512, 512, np.uint8), dtype, (512, 1024))
        if dtype is jm.int4
        else rows(512, 1024, b or a)
    )
    return jm.matmul(w, x.T)


def packed_product(a, b, **options):
    x, y = (jm.Packed(rows(512, 512, np.uint8), z, (512, 512 * z.per_byte)) for z in (a, b))
    return lambda: jm.matmul(x, y.T, **options)


def layer(a, b=None, channels=64, groups=1, **options):
    x, w = np.zeros((2, 32, 32, channels), a), np.zeros((64, 3, 3, channels // groups), b or a)
    return lambda: jm.conv2d(x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2), groups=groups, **options)


def search(queries, metric):
    return lambda: jm.nearest(rows(queries, 128, np.uint8), rows(4096, 128, np.uint8), 10, metric)


CALLS = {
    "mixed": product(np.uint8, np.int8),
    "sparse": lambda: sparse_product(np.float16),
    "conv-mixed": layer(np.uint8, np.int8),
    "sparse-mixed": lambda: sparse_product(np.int8, np.uint8),
    "sparse-int8": lambda: sparse_product(np.int8),
    "sparse-tf32": lambda: sparse_product(np.float32, dtype=jm.tf32),
    "sparse-int4": lambda: sparse_product(np.int8, dtype=jm.int4),
    "nibbles-mixed": packed_product(jm.uint4, jm.int4),
    "bits": packed_product(jm.bit, jm.bit, op="xor"),
    "float16": product(np.float16, side=16384, epilogue=lambda v: v * jm.erf(v)),
    "bfloat16-hooked": product(bfloat16, on_a=jm.BitMask(flip=1)),
    "int8": product(np.int8),
    "tf32x3": product(np.float32, precision="tf32x3"),
    "float64": product(np.float64),
    "cluster": product(np.float16, side=4, depth=8192),
    "conv": layer(bfloat16, on_weight=jm.BitMask(flip=1)),
    "conv-thin": layer(np.float16, channels=3),
    "conv-depthwise": layer(np.float16, groups=64),
    "search-few": search(1, "hamming"),
    "search-some": search(100, "tanimoto"),
    "search-many": search(512, "hamming"),
}


@pytest.mark.thorough(but=r"^(mixed-12\.2|sparse-12\.0)-90")
@pytest.mark.parametrize("chip", [90, 80])
@pytest.mark.parametrize("release", ["12.0", "12.2"])
@pytest.mark.parametrize("call", CALLS)
def test_an_old_driver_takes_what_each_op_emits(monkeypatch, call, release, chip):
    minor, load, emitted = int(release[-1]), Device.load, []

    def executable(program, device, facts):
        if device.target.vendor != "nvidia":
            return load(device, program, facts)
        emitted.append(ptx.translate(pipelines.schedule(program, facts)).ptx)
        return Loaded(SimpleNamespace(bind=lambda *_: lambda *_: None, resident=lambda: 132))

    monkeypatch.setattr(kernel, "_executable", executable)
    monkeypatch.setattr(kernel, "_bound", kernel._bound.__wrapped__)
    monkeypatch.setattr(Device, "processors", lambda device: 132)
    gpu = card(12000 + 10 * minor, chip=chip)
    gpu.target = dataclasses.replace(gpu.target)  # a new one, so that no other test meets these launches
    with running_as(gpu):
        CALLS[call]()
    assert emitted
    for asm in emitted:
        assert float(re.search(r"^\.version (\S+)", asm, re.MULTILINE)[1]) <= 8 + minor / 10
        if old_ptxas(release):
            ptxas(asm, old_ptxas(release))


def test_the_table_says_what_a_driver_takes():
    def forms(version):
        taken = (row for row in jm.instructions(card(version).target) if row.name.startswith("wgmma"))
        return {(row.sparse, row.a is not row.b) for row in taken if not row.a.is_float8}

    assert forms(12010) == {(False, False)}
    assert forms(12030) == {(False, False), (True, False)}
    assert len(forms(12040)) == 4 and card(12080).target is TARGETS["sm_90"]
    with pytest.raises(jm.DeviceError, match=r"CUDA 11\.8.*525"):
        card(11080)


def test_an_old_driver_gets_the_same_bits(rng):
    w = jm.compress(jm.prune(rng.standard_normal((128, 512)).astype(np.float16)))
    x = rng.standard_normal((128, 512)).astype(np.float16).T
    a, b = random_bits(rng, (128, 256), np.uint8), random_bits(rng, (128, 256), np.int8).T
    with jm.emulate("sm_90", check=True):
        expected = jm.matmul(w, x, out_dtype=jm.float32)
    with running_as(card(12000)):
        assert_same(jm.matmul(w, x, out_dtype=jm.float32), expected)
        assert_same(jm.matmul(a, b), a.astype(int) @ b)


@pytest.mark.usefixtures("fresh_plans")
def test_smaller_clusters_keep_the_bits(rng):
    a, w = (rng.standard_normal((side, 2056)).astype(np.float16) for side in (3, 64))
    results = []
    for most in 8, 2:
        with running_as(card(cluster=most)):
            results.append(jm.matmul(a, w.T, out_dtype=jm.float32))
    assert_same(*results)


def by_op(a, b):
    return jm.matmul(a, b, out_dtype=jm.float32)


def by_kernel(a, b):
    @jm.kernel(scope="work_group")
    def in_parts(a, b, out):
        for row, col in jm.tiles(out.shape, (64, 64)):
            acc = zeros = jm.fill(0, (64, 64), jm.float32)
            for k in range(0, 256, 64):
                x, y = jm.load(a, (row, k), (64, 64), "a"), jm.load(b, (k, col), (64, 64), "b")
                acc += jm.mad(x, y, zeros)
            jm.store(out, (row, col), acc)

    in_parts[jm.persistent](a, b, out := np.zeros((len(a), b.shape[1]), np.float32))
    return out


@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("multiply", [by_op, by_kernel])
def test_a_stream_that_refuses_clusters_gets_the_same_bits(monkeypatch, rng, multiply):
    def bind(self, grid, geometries, bind=checker.launch._Interpreted.bind):
        launch, cluster = bind(self, grid, geometries), self.program.options.cluster

        def on_stream(values, stream):
            if cluster > room:
                refused.append(cluster)
                raise ClusterRefused
            launch(values, stream)

        return on_stream

    monkeypatch.setattr(checker.launch._Interpreted, "bind", bind)
    monkeypatch.setattr(kernel, "_bound", kernel._bound.__wrapped__)
    a, w = (rng.standard_normal((side, 2056)).astype(np.float16) for side in (3, 64))
    results, refused, counts = [], [], []
    with running_as(card()):
        for room in 8, 2, 2:  # noqa: B007
            results.append(multiply(a, w.T))
            counts.append(len(refused))
    assert 0 == counts[0] < counts[1]
    assert multiply is by_kernel or counts[1] == counts[2]  # an op keeps the plan without them
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_plans")
def test_a_small_green_context_gets_the_same_bits():
    torch, gpu, call = pytest.importorskip("torch"), devices.gpu("cuda:0"), driver.call
    if gpu.version < 12050:
        pytest.skip("this driver has no streams of green contexts")
    a, w = (torch.randn(side, 8192, dtype=torch.float16, device="cuda") for side in (4, 512))
    expected = jm.matmul(a, w.T)
    torch.cuda.synchronize()
    with gpu.current() as cuda:
        device = call(cuda.cuDeviceGet, 0)
        whole = call(cuda.cuDeviceGetDevResource, device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        ignore_coscheduling = 1
        (part,) = call(cuda.cuDevSmResourceSplitByCount, 1, whole, ignore_coscheduling, 2)
        flags = int(cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
        context = call(cuda.cuGreenCtxCreate, call(cuda.cuDevResourceGenerateDesc, [part], 1), device, flags)
        stream = call(
            cuda.cuGreenCtxStreamCreate, context, int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING), 0
        )
    # PyTorch's allocator remembers the stream, so that is never destroyed.
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        results = [jm.matmul(a, w.T), jm.matmul(a, w.T), jm.matmul(a, w.T, out=torch.empty_like(expected))]
    gpu.finish(int(stream))
    assert all(torch.equal(x, expected) for x in results)


@pytest.mark.parametrize(
    ("size", "limits", "cluster"),
    [
        ((4096, 4096, 256), {"cluster": 2}, 2),
        ((4096, 4096, 256), {"cluster": 1}, 1),
        ((16, 1024, 4096), {}, 4),
        ((16, 1024, 4096), {"cluster": 2}, 1),
        ((16, 1024, 4096), {"version": 12000}, 1),
    ],
)
def test_clusters_are_used_only_where_the_device_has_them(monkeypatch, size, limits, cluster):
    (m, n, k), loaded = size, []

    def load(program):
        loaded.append(program.options.cluster)
        return SimpleNamespace(bind=lambda *_: lambda *_: None, resident=lambda: 132)

    monkeypatch.setattr(checker, "load", load)
    monkeypatch.setattr(Device, "processors", lambda device: 132)
    gpu = card(**limits)
    gpu.target = dataclasses.replace(gpu.target)
    with running_as(gpu):
        jm.matmul(np.empty((m, k), np.float16), np.empty((n, k), np.float16).T)
    assert max(loaded) == cluster


def test_the_question_about_clusters_is_valid_ptx():
    ptxas(driver._EMPTY_KERNEL, old_ptxas("12.0"))


def test_a_tensor_map_is_encoded_and_kept_on_64_bytes():
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, *[ctypes.c_void_p] * 2)
    def encode_tiled(address, dtype, ndim, data, sizes):
        seen.append(address)
        ctypes.memmove(address + 64, sizes, 8 * ndim)
        return 0

    gpu, seen = card(), []
    gpu.cuda.cuGetProcAddress = lambda *_: (SUCCESS, ctypes.cast(encode_tiled, ctypes.c_void_p).value)
    wanted = SimpleNamespace(rows=64, width=128)
    maps = [encode(gpu, Geometry.dense(jm.float16, (i + 1, 64)), wanted, []) for i in range(20)]
    gc.collect()
    assert [x.getPtr() for x in maps] == seen and {address % 64 for address in seen} == {0}
    assert [[*(ctypes.c_uint64 * 2).from_address(x + 64)] for x in seen] == [[64, i + 1] for i in range(20)]


@pytest.mark.gpu
def test_a_whole_card_has_its_chips_clusters():
    gpu = devices.gpu("cuda:0")
    if "MIG" in gpu.name:
        pytest.skip("this is a slice of a card")
    assert gpu.target.cluster == TARGETS[gpu.target.name].cluster
