"""The four 8-bit floats in kernels: conversions, arithmetic and products."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from floats import hard_operands
from support import (
    BACKENDS,
    arranged,
    assert_same,
    card_target,
    poisoned,
    ptxas,
    random_pattern,
    whole_numbers,
)

import jointmatrix as jm
from jointmatrix.arrays import dlpack
from jointmatrix.arrays.libraries import as_view

E4, E5, E4Z, E5Z = TYPES = jm.float8_e4m3fn, jm.float8_e5m2, jm.float8_e4m3fnuz, jm.float8_e5m2fnuz
each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.numpy)


def nearest(x, dtype):
    """By a search among all the type's values, with none of the conversions under test."""
    codes = np.flatnonzero(np.isfinite(every_value(dtype)[:128]))
    values, size = every_value(dtype)[codes].astype(np.float64), np.minimum(abs(x.astype(np.float64)), 1e5)
    distances = abs(size[..., None] - values)
    best = np.where(distances == distances.min(-1, keepdims=True), codes % 2, 2).argmin(-1)
    return np.where(np.isnan(x), np.nan, np.copysign(values[best], x))


@pytest.mark.parametrize("dtype", [*TYPES, jm.float16, jm.bfloat16, jm.float32, jm.float64], ids=str)
def test_the_widths_give_the_range(dtype):
    info = ml_dtypes.finfo(dtype.numpy)
    assert (dtype.largest, 2.0**dtype.min_exponent, dtype.fraction_bits) == (info.max, info.tiny, info.nmant)


@jm.kernel
def convert_all(x, outs, use: jm.Const):
    row = 16 * jm.group_id(0)
    for out in outs:
        jm.store(out, (row, 0), jm.load(x, (row, 0), (16, 32), use))


@pytest.mark.thorough(but="^(cpu|checker)|ptxas-float8_e4m3fn$")
@each_type
def test_every_value_widens_exactly(backend, dtype):
    x = every_value(dtype).reshape(8, 32)
    outs = [poisoned(x.shape, wide) for wide in (jm.float16, jm.bfloat16, jm.float32, jm.float64)]
    backend.run(convert_all, 1, x, outs, "a", also=("sm_75", "sm_89"))
    for out in outs:
        assert_same(out, x.astype(np.float32))


@pytest.mark.thorough(but="^(cpu|checker)")
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_conversion_rounds_once_to_nearest_and_saturates(backend, source):
    values = np.concatenate([every_value(dtype).astype(source) for dtype in TYPES])
    values = np.unique(values[np.isfinite(values)])
    ties = np.concatenate([values, (values[1:] + values[:-1]) / 2, (values[2:] + values[:-2]) / 2])
    x = np.concatenate([ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), [-0.0, 464, 61440, 1e-40]])
    x = np.append(x, [np.inf, -np.inf, np.nan, -np.nan, 3e38, -3e38]).astype(source)
    x = np.resize(x, (jm.cdiv(len(x), 32), 32))
    outs = [poisoned(x.shape, dtype) for dtype in TYPES]
    backend.run(convert_all, jm.cdiv(len(x), 16), x, outs, "accumulator", also=("sm_80", "sm_89"))
    for out, dtype in zip(outs, TYPES):
        assert_same(out, nearest(x, dtype), dtype, [x])
        assert set(out.view(np.uint8)[np.isnan(x)]) == {0x80 if "fnuz" in dtype.name else 0x7F}


@each_type
def test_constants_arithmetic_and_reductions(backend, dtype):
    @jm.kernel
    def compute(x, out, sums, number):
        m = jm.load(x, (0, 0), (8, 8))
        for i, y in enumerate((m * m, m * 3 + number, jm.fill(1e9, (8, 8), dtype), jm.where(m > 1, m, -m))):
            jm.store(out[i], (0, 0), y)
        jm.store(sums[0], (0, 0), jm.reduce(m, "sum", 1))
        jm.store(sums[1], (0, 0), jm.reduce(m, "max", 1))

    x = every_value(dtype)[56:120].reshape(8, 8)
    out, sums, wide = poisoned((4, 8, 8), np.float32), poisoned((2, 8, 1), np.float32), x.astype(np.float64)
    backend.run(compute, 1, x, out, sums, dtype.numpy.type(1.5))
    assert_same(out[0], nearest(wide * wide, dtype))
    assert_same(out[1], nearest(nearest(wide * 3, dtype) + 1.5, dtype))
    assert_same(out[2], dtype.largest)
    assert_same(out[3], np.where(wide > 1, wide, -wide))
    assert_same(sums[..., 0], [wide.sum(1), wide.max(1)])


def product(x, w, out, tile: jm.Const):
    m, n, depth = tile
    for row, col in jm.tiles(out.shape, (m, n)):
        acc = jm.fill(0, (m, n), jm.float32)
        for k in range(0, x.shape[1], depth):
            acc = jm.mad(jm.load(x, (row, k), (m, depth), "a"), jm.load(w.T, (k, col), (depth, n), "b"), acc)
        jm.store(out, (row, col), acc)


BY_SUB_GROUP, BY_WORK_GROUP = jm.kernel(product), jm.kernel(product, scope="work_group")


@pytest.mark.thorough(but="^(cpu|checker)-.float8_e5m2, float8")
@pytest.mark.parametrize(
    "types", [(E4, E4), (E5, E4), (E4Z, E5Z), (E5, jm.bfloat16), (jm.float32, E4)], ids=str
)
def test_products_of_whole_numbers_are_exact(backend, rng, types):
    x, w = (whole_numbers(rng, (rows, 300), dtype) for rows, dtype in zip((20, 11), types))
    out = poisoned((20, 11), np.float32)
    backend.run(BY_SUB_GROUP, 2, x, w, out, (16, 8, 160), also=("sm_75", "sm_89", "sm_100", "sm_120"))
    assert_same(out, x.astype(np.float64) @ w.astype(np.float64).T)


@pytest.mark.thorough(but="sm_90")
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "gfx90a", "gfx942"])
def test_a_plain_loop_keeps_a_long_sum_of_positive_products(rng, target):
    x, w = (rng.random((rows, 16384)).astype(E4.numpy) for rows in (64, 16))
    out = poisoned((64, 16), np.float32)
    with jm.emulate(target):
        BY_WORK_GROUP[1](x, w, out, (64, 16, 256))
    np.testing.assert_allclose(out, x.astype(np.float64) @ w.astype(np.float64).T, rtol=1e-3)


@pytest.mark.parametrize("dtype", [E5, E5Z], ids=str)
def test_gfx90a_keeps_subnormals(dtype):
    x, out = np.tile(every_value(dtype)[1:2], (16, 16)), poisoned((16, 16), np.float32)
    with jm.emulate("gfx90a"):
        BY_SUB_GROUP[1](x, x, out, (16, 16, 16))
    assert_same(out, 16 * float(x[0, 0]) ** 2)


HOPPER_CASES = {
    "plain": ((128, 128, 128), "row-major", "row-major", False),
    "deep": ((64, 64, 384), "row-major", "row-major", False),
    "thin": ((16, 64, 64), "row-major", "row-major", False),
    "unaligned": ((64, 32, 128), "misaligned", "misaligned", False),
    "small-strided": ((64, 8, 32), "row-major", "strided", False),
    "column-major": ((64, 64, 128), "column-major", "column-major", False),
    "wide": ((128, 256, 128), "row-major", "row-major", False),
    "tall": ((256, 128, 128), "row-major", "row-major", False),
    "too-large": ((256, 160, 64), "row-major", "row-major", False),
    "sparse-wide": ((128, 256, 256), "row-major", "row-major", True),
    "sparse": ((128, 64, 256), "row-major", "row-major", True),
    "sparse-deep": ((64, 32, 512), "row-major", "misaligned", True),
}


def hopper_case(rng, case):
    tile, *layouts, sparse = HOPPER_CASES[case]
    m, n, k = tile[0] - 3, tile[1] + 8, 2 * tile[2] + 32
    x, w, _ = (z[1] for z in hard_operands(rng, [(m, k), (n, k), (1, 1)], (E4, E5, jm.float32)))
    x, w = map(arranged, (x, w), layouts)
    if sparse:
        x = jm.compress(np.where(random_pattern(rng, x.shape, E4), x, x.dtype.type(0)))
    expected = poisoned((m, n), np.float32)
    with jm.emulate("sm_90"):
        BY_WORK_GROUP[2](x, w, expected, tile)
    return (x, w, poisoned((m, n), np.float32), tile), expected


@pytest.mark.thorough(but="^unaligned$")
@pytest.mark.parametrize("case", HOPPER_CASES)
def test_every_path_on_hopper_has_the_emulators_bits(rng, case):
    arguments, expected = hopper_case(rng, case)
    with jm.emulate("sm_90", check=True):
        BY_WORK_GROUP[2](*arguments)
    assert_same(arguments[2], expected)
    asm = BY_WORK_GROUP.compile(*arguments, target="sm_90").asm
    assert "C75" not in ptxas(asm)
    assert ("wgmma" in asm) == (case != "too-large")


@pytest.mark.gpu
@pytest.mark.parametrize("case", HOPPER_CASES)
def test_the_card_has_the_emulators_bits(rng, case):
    arguments, expected = hopper_case(rng, case)
    with jm.emulate(card_target()):
        BY_WORK_GROUP[2](*arguments[:2], expected, arguments[3])
    BACKENDS["gpu"].run(BY_WORK_GROUP, 2, *arguments)
    assert_same(arguments[2], expected)


@pytest.mark.parametrize(
    ("scope", "k", "message"), [("sub_group", 32, "4 sub-groups"), ("work_group", 16, "of 32")]
)
def test_pinning_wgmma_needs_a_work_group_and_whole_steps(scope, k, message):
    @jm.kernel(scope=scope)
    def bare(x, out):
        a, b, c = (
            jm.load(x, (0, 0), (64, k), "a"),
            jm.load(x.T, (0, 0), (k, 8), "b"),
            jm.load(out, (0, 0), (64, 8)),
        )
        jm.store(
            out, (0, 0), jm.mad(a, b, c, instruction="wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3")
        )

    with pytest.raises(jm.CompileError, match=message), jm.emulate("sm_90"):
        bare[1](np.zeros((64, 32), E4.numpy), np.zeros((64, 8), np.float32))


class Foreign:
    """An array that is known only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    __dlpack__ = None


@each_type
def test_tensors_and_dlpack(dtype):
    tensor = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype.name))
    for x in tensor, Foreign(tensor):
        assert jm.to_device(x, "cpu").dtype == dtype.numpy
        assert jm.to_device(x, "cpu").tobytes() == bytes(range(256))
    capsule = dlpack.export(tensor.data_ptr(), as_view(tensor, "x").geometry, "cuda:0", tensor, (1, 1))
    theirs = tensor.__dlpack__(max_version=(1, 1))
    assert dlpack._open(capsule)[0].code == dlpack._open(theirs)[0].code


@each_type
def test_pruning_and_compression(dtype):
    w = np.array([[1, -3, 0.5, 2, 0, 0, -4]]).astype(dtype.numpy)
    sparse = pickle.loads(pickle.dumps(jm.compress(jm.prune(w))))
    assert sparse.dtype is dtype and sparse.to_dense().tolist() == [[0, -3, 0, 2, 0, 0, -4]]


@pytest.mark.thorough
def test_torch_compile_knows_that_the_product_is_float32():
    x = torch.ones(4, 32).to(torch.float8_e4m3fn)
    traced = torch.compile(lambda a: jm.matmul(a, a.T) + 1, fullgraph=True, backend="aot_eager")
    assert traced(x).tolist() == [[33] * 4] * 4


@jm.kernel(scope="work_group")
def scaled_steps(x, w, x_scales, w_scales, out):
    for row, col in jm.tiles(out.shape, (128, 256)):
        acc = jm.fill(0, (128, 256), jm.float32)
        for k in range(0, x.shape[1], 128):
            scale = jm.load(x_scales, (row, k // 128), (128, 1)) * jm.load(
                w_scales, (col // 256, k // 128), (1, 1)
            )
            a, b = jm.load(x, (row, k), (128, 128), "a"), jm.load(w.T, (k, col), (128, 256), "b")
            acc = jm.fma(jm.mad(a, b, jm.fill(0, acc.shape, jm.float32)), scale, acc)
        jm.store(out, (row, col), acc)


def test_a_steps_scales_come_with_its_tiles_and_nothing_spills(rng):
    x, w, out = (
        whole_numbers(rng, (132, 512), E4),
        whole_numbers(rng, (8, 512), E4),
        poisoned((132, 8), jm.float32),
    )
    arguments = x, w, whole_numbers(rng, (4, 132), jm.float32).T, np.float32([[1, 2, 4, 8]]), out
    with jm.emulate("sm_90", check=True):
        scaled_steps[1](*arguments)
    assert_same(out, (x * (arguments[2] * arguments[3]).repeat(128, 1)) @ w.astype(np.float32).T)
    compiled = scaled_steps.compile(*arguments, target="sm_90")
    assert {load.path for load in compiled.report.loads} == {"TMA"}
    assert compiled.ir.count("mbarrier_wait") == 2  # the producer's and the consumers'
    assert " 0 bytes spill stores" in ptxas(compiled.asm)
