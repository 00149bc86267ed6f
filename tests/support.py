"""What the tests share: ways to launch a kernel, test data, and exact comparison."""

import copy
import ctypes
import linecache
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jointmatrix as jm
from jointmatrix.backends import checker, devices
from jointmatrix.runtime import kernel as launching
from jointmatrix.runtime.plan import PLANS

# The oldest and the newest chip, whose instructions differ most from sm_90's.
OTHER_CHIPS = ("sm_75", "sm_120")

LAYOUTS = ("row-major", "column-major", "strided", "misaligned")

POISON = 0x7B  # as every byte of an element, a large finite number in every type


@cache
def c_library(source):
    """Compiles and loads a C file, whose functions kernels can then call."""
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler, as cc")
    with tempfile.TemporaryDirectory() as folder:
        options, library = (
            ("-O2", "-march=native", "-ffp-contract=off", "-shared", "-fPIC"),
            f"{folder}/{source.stem}.so",
        )
        subprocess.run(["cc", *options, source, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


@cache
def find_ptxas():
    in_wheels = (Path(folder, "nvidia/cu13/bin/ptxas") for folder in sys.path)
    return next((str(path) for path in in_wheels if path.is_file()), None) or shutil.which("ptxas")


def ptxas(asm, program=None):
    """Assembles PTX for the chip on its `.target` line, and returns the report of `ptxas -v`."""
    if (program := program or find_ptxas()) is None:
        pytest.skip("needs ptxas: install nvidia-cuda-nvcc")
    chip = re.search(r"^\.target\s+(\w+)", asm, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(asm)
        command = [program, "-v", f"-arch={chip}", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    report = done.stdout + done.stderr
    if done.returncode:
        lines, report = asm.splitlines(), "\n".join(x for x in report.splitlines() if "Advisory" not in x)
        blamed = [lines[int(number) - 1] for number in re.findall(r"line (\d+);", report)[:5]]
        raise AssertionError("\n".join([f"ptxas refused the code for {chip}:", report[:2000], *blamed]))
    return report


def underlying_bytes(array):
    """All of the allocation that `array` is a view of."""
    owner = base = array
    while (base := getattr(base, "base", None)) is not None:
        owner = base if isinstance(base, np.ndarray) else owner
    flat = owner.ravel(order="K")
    assert flat.ctypes.data == owner.ctypes.data or flat.size == 0
    return flat.view(np.uint8)


def map_arrays(function, value):
    if isinstance(value, np.ndarray):
        return function(value)
    if isinstance(value, jm.Packed):
        return jm.Packed(function(value.data), value.dtype, value.shape, value.axis)
    if isinstance(value, jm.Patches):
        moved = copy.copy(value)
        moved._image = function(value._image)
        return moved
    if isinstance(value, jm.Quantized):
        return jm.Quantized(*map_arrays(function, (value.data, value.scales, value.zeros)), value.block)
    if isinstance(value, jm.Sparse):
        if value._transposed:
            return map_arrays(function, value.T).T
        return jm.Sparse(*map_arrays(function, (value.values, value.metadata)), value.shape, value.dtype)
    if type(value) in (tuple, list):
        return type(value)(map_arrays(function, item) for item in value)
    if isinstance(value, tuple):  # a named one
        return type(value)(*map_arrays(function, tuple(value)))
    return value


class Cpu:
    name = "cpu"

    def run(self, kernel, grid, *args, also=()):
        """Launches a kernel on NumPy arrays, and leaves its results in them.

        `also` names the chips beside sm_90 that the "ptxas" back end compiles it for.
        """
        with self.holding(*args) as placed:
            kernel[grid](*placed)

    @contextmanager
    def holding(self, *args):
        """Gives the arrays as they are on this back end. Writes to them show when the block ends."""
        yield args


class Checker(Cpu):
    name = "checker"

    @contextmanager
    def holding(self, *args):
        with jm.emulate("sm_90", check=True):
            yield args


class Assembler(Cpu):
    """Proves that ptxas accepts a kernel's PTX. The results come from the CPU."""

    name = "ptxas"

    def run(self, kernel, grid, *args, also=()):
        for target in ("sm_90", *also):
            self.assemble(kernel.compile(*args, target=target).asm)
        kernel[grid](*args)

    @contextmanager
    def holding(self, *args):
        """An op picks its GPU kernels only under the checker, whose results these then are."""

        def load(program, real=checker.load):
            self.assemble(devices.inspect(program).asm)
            return real(program)

        for forget in PLANS.clear, launching._bound.cache_clear, launching._executable.cache_clear:
            forget()
        with mock.patch.object(checker, "load", load), jm.emulate("sm_90", check=True):
            yield args

    assemble = staticmethod(cache(ptxas))


class Gpu(Cpu):
    """Moves whole allocations, so that views keep their strides, offsets and overlaps."""

    name = "gpu"
    device = "cuda"

    @contextmanager
    def holding(self, *args):
        import torch

        mirrors = {}

        def place(array):
            host = underlying_bytes(array)
            if host.ctypes.data not in mirrors:
                padded = np.concatenate([host, np.zeros(8 - host.size % 8, np.uint8)])
                mirrors[host.ctypes.data] = host, torch.from_numpy(padded).to(self.device)
            _, buffer = mirrors[host.ctypes.data]
            offset = array.ctypes.data - host.ctypes.data if array.size else 0
            if min(array.strides, default=0) < 0:
                cupy = pytest.importorskip("cupy", reason="PyTorch has no negative strides")
                memory = cupy.from_dlpack(buffer).data + offset
                return cupy.ndarray(array.shape, array.dtype, memory, array.strides)
            strides = [stride // array.itemsize for stride in array.strides]
            typed = buffer.view(getattr(torch, array.dtype.name))
            return typed.as_strided(array.shape, strides, offset // array.itemsize)

        yield map_arrays(place, args)
        for host, buffer in mirrors.values():
            if host.flags.writeable:
                host[:] = buffer.cpu().numpy()[: host.size]


BACKENDS = {backend.name: backend for backend in (Cpu(), Checker(), Assembler(), Gpu())}


def card_target():
    return devices.gpu("cuda:0").target.name


def run_cell(source, namespace=None):
    """Runs source as a notebook does, with its text in `linecache` alone, and returns the namespace."""
    source = textwrap.dedent(source)
    name = f"<cell-{zlib.crc32(source.encode()):x}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {"jm": jm, "np": np} if namespace is None else namespace
    exec(compile(source, name, "exec"), namespace)
    return namespace


def numpy_type(dtype):
    return np.dtype(getattr(dtype, "numpy", dtype))


def poisoned(shape, dtype, layout="row-major"):
    """An array full of `POISON`, with a margin of it all round. `layout` is one of `LAYOUTS`."""
    dtype = numpy_type(dtype)
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if layout == "column-major":
        return poisoned(shape[::-1], dtype).T
    *outer, last = shape
    step = 3 if layout == "strided" else 1
    # Rows start on multiples of 16 bytes, which wide loads need, unless the layout is to prevent that.
    start = {"row-major": 16, "strided": 16, "misaligned": 17}[layout]
    pitch = jm.cdiv(last * step, 16) * 16 + 16 + start
    whole = np.empty((*(size + 2 for size in outer), pitch), dtype)
    whole.view(np.uint8)[...] = POISON
    array = whole[(*(slice(1, -1) for _ in outer), slice(start, start + last * step, step))]
    return array[..., :last]


def arranged(values, layout):
    """A copy of `values` in one of `LAYOUTS`, with a poisoned margin."""
    array = poisoned(values.shape, values.dtype, layout)
    array[...] = values
    return array


def whole_numbers(rng, shape, dtype, reach=4):
    """Random values so small that their products and sums are exact in any order."""
    dtype = numpy_type(dtype)
    return rng.integers(0 if dtype.kind == "u" else -reach, reach + 1, shape).astype(dtype)


def narrow_values(rng, shape, dtype):
    """Any values of a bit or 4-bit type, a byte each."""
    low = -8 if dtype is jm.int4 else 0
    return rng.integers(low, low + 2**dtype.bits, shape).astype(dtype.numpy)


def packed(values, dtype, axis=-1, layout="row-major"):
    """A `Packed` that NumPy packed, with a poisoned margin and every spare bit set."""
    x = np.moveaxis(values, axis, -1).astype(np.uint8)
    bits = np.unpackbits(x[..., None], -1, dtype.bits, "little").reshape(
        *x.shape[:-1], x.shape[-1] * dtype.bits
    )
    data = ~np.packbits(1 - bits, -1, "little")
    return jm.Packed(np.moveaxis(arranged(data, layout), -1, axis), dtype, values.shape, axis)


def random_pattern(rng, shape, dtype):
    """A mask that keeps any half of each group, as `dtype` has them."""
    slots, width = (2, 1) if dtype is jm.tf32 else (4, 2 if getattr(dtype, "bits", 8) == 4 else 1)
    order = rng.random((*shape[:-1], jm.cdiv(shape[-1], slots * width), slots)).argsort(-1)
    return (
        (order < slots // 2)
        .repeat(width, -1)
        .reshape(*shape[:-1], order.shape[-2] * slots * width)[..., : shape[-1]]
    )


def random_bits(rng, shape, dtype):
    """Every bit pattern is as likely as any other."""
    dtype = numpy_type(dtype)
    bits = np.dtype(f"u{dtype.itemsize}")
    return rng.integers(0, np.iinfo(bits).max, shape, bits, endpoint=True).view(dtype)


def assert_same(actual, expected, what="the result", inputs=()):
    """The same bits, but that all NaNs are alike. `expected` is converted to the type of `actual`.

    A failure lists the first elements that differ, each with its elements of `inputs`.
    """
    __tracebackhide__ = True
    actual = np.asarray(actual)
    with np.errstate(all="ignore"):
        expected = np.broadcast_to(np.asarray(expected).astype(actual.dtype), actual.shape)
        bits = f"u{actual.itemsize}"
        wrong = (actual.view(bits) != expected.view(bits)) & ~((actual != actual) & (expected != expected))
    if not wrong.any():
        return
    places = np.argwhere(wrong)
    unwritten = actual.view(bits)[wrong] == int.from_bytes(bytes([POISON] * actual.itemsize))
    lines = [
        f"{what}: {len(places)} of {actual.shape} {actual.dtype} differ, between {places.min(0)} and "
        f"{places.max(0)}; {unwritten.sum()} of them hold the poison"
    ]
    for at in map(tuple, places[:8].tolist()):
        given = "".join(f", from {np.broadcast_to(x, actual.shape)[at]!r}" for x in inputs)
        got, wanted = (f"{x[at]} ({x.view(bits)[at]:#x})" for x in (actual, expected))
        lines.append(f"  at {at}: got {got}, expected {wanted}{given}")
    raise AssertionError("\n".join(lines))


def assert_margin_intact(array, what="the result"):
    """Nothing was written round an array from `poisoned` or `arranged`."""
    __tracebackhide__ = True
    saved, memory = array.copy(), underlying_bytes(array)
    array[...] = np.full(array.itemsize, POISON, np.uint8).view(array.dtype)[0]
    damaged = np.flatnonzero(memory != POISON) - (array.ctypes.data - memory.ctypes.data)
    array[...] = saved
    if damaged.size:
        raise AssertionError(
            f"{what}: {damaged.size} bytes were written outside the {array.shape} array with strides "
            f"{array.strides}, at {damaged[:16].tolist()} bytes from its start"
        )
