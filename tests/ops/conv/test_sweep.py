"""Seeded random layers of each type, for each kernel."""

import numpy as np
import pytest
from support import arranged, assert_same, whole_numbers

import jointmatrix as jm

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

TYPES = [jm.float16, jm.bfloat16, jm.float32, jm.tf32, jm.float64, jm.int8, jm.uint8]
# The choices of (groups, channels in a group, filters in a group). Those of one kind share their kernels.
KINDS = {
    "few channels": ([1, 2], [1, 3], [2, 5, 16]),
    "odd channels": ([1, 2], [19, 37], [17, 30]),
    "vectors": ([1, 3], [16, 48], [3, 8]),
    "wide": ([1], [96, 160], [72, 80]),
    "wide groups": ([2], [128], [48, 64]),
    "depthwise": ([16, 80], [1], [1]),
    "odd depthwise": ([3, 35], [1], [1]),
}


def cases(backends, types=TYPES):
    """A GPU takes every type with every kind. Compiling is slower elsewhere, so the others share them out."""
    shares = {"cpu": (0, 3), "checker": (1, 5), "gfx90a": (), "gfx942": ()}
    few = {
        ("gfx90a", jm.float16, "few channels"),
        ("gfx942", jm.int8, "vectors"),
        ("gfx942", jm.float32, "depthwise"),
    }
    for backend in backends:
        for dtype in types:
            for index, kind in enumerate(KINDS):
                mine = backend == "gpu" or (index + TYPES.index(dtype)) % len(KINDS) in shares[backend]
                marks = [pytest.mark.gpu] * (backend == "gpu")
                marks += [pytest.mark.thorough] * (not mine and (backend, dtype, kind) not in few)
                yield pytest.param(backend, dtype, kind, marks=marks, id=f"{backend}-{dtype}-{kind}")


def layers(dtype, kind, count, values, channels_last):
    """Arguments for `conv2d`. The layout and the bias are drawn once, since they choose the kernels."""
    rng = np.random.default_rng([TYPES.index(dtype), [*KINDS].index(kind)])
    layouts = [channels_last, channels_last, np.ascontiguousarray, lambda x: arranged(x, "strided")]
    arrange, biased = layouts[rng.integers(4)], rng.integers(2)

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    for _ in range(count):
        groups, channels, filters = (int(rng.choice(choices)) for choices in KINDS[kind])
        taps, dilation = pair(1, 4), pair(1, 2)
        padding = [pair(0, 3), pair(0, 1), "same", "valid"][rng.integers(4)]
        stride = (1, 1) if padding == "same" else pair(1, 3)
        more = pair(9, 14) if kind.startswith("wide") else pair(0, 18)
        size = np.subtract(taps, 1) * dilation + 1 + more
        batch = [(), (1,), (2,), (3,)][rng.integers(4)]
        x = arrange(values(rng, (*batch, groups * channels, *size), dtype))
        w = arrange(values(rng, (groups * filters, channels, *taps), dtype))
        bias = values(rng, groups * filters, dtype) if biased else None
        yield (x, w, bias), {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def precision(dtype):
    return "tf32" if dtype is jm.tf32 else None


def normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(dtype.numpy)


@pytest.mark.parametrize(("where", "dtype", "kind"), [*cases(["cpu", "checker", "gfx90a", "gfx942", "gpu"])])
def test_whole_numbers_give_pytorchs_result(convolve, exact, channels_last, where, dtype, kind):
    count = {"cpu": 8, "gpu": 6}.get(where, 1)
    for arrays, options in layers(dtype, kind, count, whole_numbers, channels_last):
        result, expected = (
            convolve(where, *arrays, precision=precision(dtype), **options),
            exact(*arrays, **options),
        )
        assert (result.shape, result.dtype) == (expected.shape, dtype.numpy if dtype.is_float else np.int32)
        assert_same(result, expected + 0.0, f"{[x.shape for x in arrays[:2]]} with {options}")


def assert_emulated(convolve, where, target, dtype, arrays, options):
    result = convolve(where, *arrays, precision=precision(dtype), **options)
    with jm.emulate(target):
        emulated = jm.conv2d(*arrays, precision=precision(dtype), **options)
    assert_same(result, emulated, f"{[x.shape for x in arrays[:2]]} with {options}")


@pytest.mark.parametrize(("where", "dtype", "kind"), [*cases(["gpu"], TYPES[:5])])
def test_a_gpu_equals_its_emulation(convolve, target_of, channels_last, where, dtype, kind):
    for arrays, options in layers(dtype, kind, 3, normal, channels_last):
        assert_emulated(convolve, where, target_of(where), dtype, arrays, options)


@pytest.mark.parametrize("kind", ["few channels", "odd channels", "wide"])
def test_the_gpu_kernels_sum_in_the_emulators_order(convolve, channels_last, kind):
    for arrays, options in layers(jm.float16, kind, 1, normal, channels_last):
        assert_emulated(convolve, "checker", "sm_90", jm.float16, arrays, options | {"out_dtype": jm.float32})
