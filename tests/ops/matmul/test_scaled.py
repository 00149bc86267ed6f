"""Products of 8-bit floats and of `Quantized` matrices."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from support import (
    BACKENDS,
    arranged,
    assert_margin_intact,
    assert_same,
    card_target,
    poisoned,
    ptxas,
    whole_numbers,
)

import jointmatrix as jm
from jointmatrix.runtime.plan import PLANS, Recorder

E4, E5, E4Z = jm.float8_e4m3fn, jm.float8_e5m2, jm.float8_e4m3fnuz
F16, BF16, F32 = jm.float16, jm.bfloat16, jm.float32


def exact(x):
    """As float64, by NumPy alone."""
    if isinstance(x, jm.Quantized):
        rows, cols = (np.arange(size) // (side or size) for side, size in zip(x.block, x.shape))
        zeros = 0 if x.zeros is None else exact(x.zeros)[rows[:, None], cols]
        return (exact(x.data) - zeros) * exact(x.scales)[rows[:, None], cols]
    return (
        x.unpack() if isinstance(x, jm.Packed) else x.to_dense() if isinstance(x, jm.Sparse) else x
    ).astype(float)


def quantized(rng, shape, dtype, block, scale_type=F32, zero_type=None, sparse=False):
    """Small whole numbers, and scales that are powers of two: every order of summation is exact."""
    data = whole_numbers(rng, shape, dtype, 3)
    data = jm.pack(data, dtype) if dtype.bits == 4 else jm.compress(jm.prune(data)) if sparse else data
    counts = [jm.cdiv(size, side or size) for size, side in zip(shape, block)]
    scales = (2.0 ** rng.integers(-2, 2, counts)).astype(scale_type.numpy)
    return jm.Quantized(data, scales, zero_type and whole_numbers(rng, counts, zero_type, 3), block)


# x's type, the tokens, and `quantized`'s arguments from the type on.
WEIGHT_ONLY = {
    "uint4": (F16, 5, jm.uint4, (1, 128), F16, jm.uint8),
    "int4-one": (BF16, 1, jm.int4, (1, 128), BF16),
    "int4-32": (BF16, 16, jm.int4, (1, 32), BF16),
    "uint4-blocks": (BF16, 8, jm.uint4, (3, 256), F32, BF16),
    "uint4-many": (F16, 150, jm.uint4, (1, 64), F16, F16),
    "uint4-f32-scales": (F16, 9, jm.uint4, (1, 64), F32, jm.int32),
    "int4-f32": (F32, 3, jm.int4, (1, 256), F16),
    "int4-f64": (jm.float64, 3, jm.int4, (1, None), F32),
    "int4-odd": (F16, 3, jm.int4, (3, 7), F32, F32),
    "int4-columns": (F16, 3, jm.int4, (None, 1), F16),
    "int8-weights": (BF16, 70, jm.int8, (1, None)),
    "uint8-48": (BF16, 4, jm.uint8, (1, 48), F32, jm.uint8),
    "e4m3-blocks": (BF16, 20, E4, (128, 128)),
    "e4m3fnuz-tensor": (F16, 2, E4Z, (None, None)),
    "sparse-int8": (F16, 12, jm.int8, (1, 128), F16, None, True),
    "sparse-e5m2": (BF16, 12, E5, (16, None), F32, None, True),
}


def weight_only(rng, case, n=140, k=1312):
    dtype, tokens, *weights = WEIGHT_ONLY[case]
    return whole_numbers(rng, (tokens, k), dtype, 2), quantized(rng, (n, k), *weights)


@pytest.mark.thorough(but="cpu-(uint4|int4-odd)$")
@pytest.mark.parametrize("case", WEIGHT_ONLY)
def test_weights_are_widened_and_scaled(matmul, rng, case):
    x, q = weight_only(rng, case)
    y = matmul(x, q.T)
    assert y.dtype == x.dtype
    assert_same(y, exact(x) @ exact(q).T)


# For each operand, `quantized`'s arguments from the type on, or a plain type.
EIGHT_BITS = {
    "plain": (150, E4, E4),
    "plain-few": (3, E5, E4),
    "plain-fnuz": (20, E4Z, E4Z),
    "plain-and-half": (20, F16, E4),
    "rows": (150, (E4, (1, None)), (E4, (1, None))),
    "blocks": (150, (E4, (1, 128)), (E4, (128, 128))),
    "blocks-few": (7, (E5, (1, 256)), (E4, (48, 256), BF16)),
    "one-scaled": (70, E4, (E4, (1, 32))),
    "int8-rows": (150, (jm.int8, (1, None)), (jm.int8, (None, None))),
    "int8-blocks": (9, (jm.int8, (1, 128)), (jm.int8, (1, 128))),
    "int8-zeros": (9, (jm.uint8, (1, None), F32, jm.uint8), (jm.int8, (1, None), F32, jm.int8)),
    "sparse": (150, (E4, (1, None)), (E4, (1, None), F32, None, True)),
    "sparse-blocks": (70, (E4, (1, 128), F32, None, True), (E4, (128, 128))),
}


def eight_bits(rng, case, n=140, k=1312):
    m, *forms = EIGHT_BITS[case]
    return [
        quantized(rng, (rows, k), *form)
        if isinstance(form, tuple)
        else whole_numbers(rng, (rows, k), form, 3)
        for rows, form in zip((m, n), forms)
    ]


@pytest.mark.thorough(but="cpu-(blocks|sparse)$")
@pytest.mark.parametrize("case", EIGHT_BITS)
def test_8_bit_products_give_float32(matmul, rng, case):
    p, q = eight_bits(rng, case)
    y = matmul(p, q.T)
    assert y.dtype == np.float32
    assert_same(y, exact(p) @ exact(q).T)


@pytest.mark.thorough(but="cpu")
@pytest.mark.parametrize("layout", ["column-major", "misaligned"])
def test_any_layout_batches_and_the_tail(matmul, rng, layout):
    a, b = (arranged(whole_numbers(rng, shape, E4), layout) for shape in ((2, 1, 20, 77), (3, 77, 30)))
    c, out = whole_numbers(rng, (20, 30), F16), poisoned((2, 3, 20, 30), F32, layout)
    matmul(
        a, b, c, alpha=0.5, beta=2, out=out, epilogue=lambda x, i, j, row, col: x + (i + 2 * j + row * col)
    )
    i, j, row, col = np.indices(out.shape)
    assert_same(out, 0.5 * exact(a) @ exact(b) + 2 * c + (i + 2 * j + row * col))
    assert_margin_intact(out)


@pytest.mark.thorough
def test_quantized_on_either_side_with_batches_and_vectors(matmul, rng):
    q, x = quantized(rng, (41, 301), jm.uint4, (1, 128), F16, jm.uint8), whole_numbers(rng, (2, 3, 301), F16)
    bias = whole_numbers(rng, 41, F16)
    assert_same(matmul(x, q.T, bias), exact(x) @ exact(q).T + bias)
    assert_same(matmul(q, x.mT), exact(q) @ exact(x.mT))
    assert_same(matmul(q, x[0, 0], out_dtype=F32), exact(q) @ exact(x[0, 0]))
    assert_same(matmul(x[0, :, :41], q), exact(x[0, :, :41]) @ exact(q))  # its groups lie along N
    signs = matmul(x, q.T, epilogue=lambda y: y > 0, out_dtype=jm.bit)
    assert_same(signs.unpack(), exact(x) @ exact(q).T > 0)


@pytest.mark.thorough
def test_nothing_is_read_for_an_alpha_of_zero_or_an_empty_k():
    q = jm.Quantized(np.ones((3, 4), np.int8), np.full((3, 1), np.nan, np.float32))
    x, c = np.ones((2, 4), np.float16), np.float16([1, 2, 3])
    empty = jm.quantize(np.ones((3, 0), np.float32), jm.int4)
    for y in jm.matmul(x, q.T, c, alpha=0), jm.matmul(x[:, :0], empty.T, c):
        assert y.dtype == np.float16 and y.tolist() == [[1, 2, 3]] * 2


@pytest.mark.thorough(but="numpy")
@pytest.mark.parametrize("library", [np.array, torch.tensor], ids=["numpy", "torch"])
def test_a_repeated_call_reads_each_array_again(rng, library):
    x = library(whole_numbers(rng, (3, 256), F32))
    for _ in range(3):
        q = quantized(rng, (5, 256), jm.uint8, (1, 128), F32, jm.uint8)
        placed = jm.Quantized(*map(library, (q.data, q.scales, q.zeros)))
        assert_same(jm.matmul(x, placed.T), np.asarray(x) @ exact(q).T)
    placed.scales[...] = 0
    assert not jm.matmul(x, placed.T).any()


def test_out_may_overlap_the_scales():
    scales = np.float32([[2, 3], [4, 5]])
    q = jm.Quantized(np.ones((2, 2), np.int8), scales, block=(1, 1))
    assert jm.matmul(q, np.float32([[1, 1], [1, 0]]), out=scales).tolist() == [[5, 2], [9, 4]]


@pytest.mark.thorough(but="^1048576")
@pytest.mark.parametrize(("scale", "value"), [(2.0**-30, 2.0**14), (2.0**20, 2.0**-14)])
def test_scales_beyond_the_range_of_float16(scale, value):
    q = jm.Quantized(np.full((8, 256), 3, np.int8), np.full((8, 2), scale, np.float32))
    with jm.emulate("sm_90"):
        assert_same(jm.matmul(np.full((1, 256), value, np.float16), q.T), 768 * scale * value)


def test_a_long_int8_sum_does_not_wrap():
    q = jm.Quantized(np.full((1, 140_000), -128, np.int8), np.ones((1, 1), np.float32), block=(1, None))
    assert jm.matmul(q, q.T) == 140_000 * 128.0**2


@pytest.mark.thorough(but="sm_90")
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "gfx942"])
def test_a_long_sum_of_positive_products_keeps_its_digits(rng, target):
    a, b = rng.random((2, 16, 16384)).astype(E4.numpy)
    with jm.emulate(target):
        np.testing.assert_allclose(jm.matmul(a, b.T), exact(a) @ exact(b).T, rtol=1e-3)


@pytest.mark.thorough
def test_hooks_see_the_stored_values(rng):
    x, q = whole_numbers(rng, (3, 40), F32), quantized(rng, (5, 40), jm.uint4, (1, 16), F32, jm.uint8)
    flipped = jm.Quantized(jm.pack(q.data.unpack() ^ 8, jm.uint4), q.scales, q.zeros, q.block)
    assert_same(jm.matmul(x, q.T, on_b=jm.BitMask(flip=8)), x @ exact(flipped).T)
    a = whole_numbers(rng, (3, 40), E5)
    assert_same(jm.matmul(a, a.T, on_a=jm.BitMask(clear=0x80)), abs(exact(a)) @ exact(a).T)


def random_like(rng, x):
    """With the same types and shapes, but sums that round."""
    if not isinstance(x, jm.Quantized):
        return rng.standard_normal(x.shape).astype(x.dtype)
    data = x.data if isinstance(x.data, jm.Packed) or x.data.dtype in (np.int8, np.uint8, jm.int8) else None
    if data is None:
        dtype = getattr(x.data.dtype, "numpy", x.data.dtype)
        data = (8 * rng.standard_normal(x.shape)).astype(dtype)
        data = jm.compress(jm.prune(data)) if isinstance(x.data, jm.Sparse) else data
    return jm.Quantized(data, rng.uniform(0.1, 1, x.scales.shape).astype(x.scales.dtype), x.zeros, x.block)


def random_case(rng, case, **sizes):
    return [
        random_like(rng, x) for x in (weight_only if case in WEIGHT_ONLY else eight_bits)(rng, case, **sizes)
    ]


@pytest.mark.thorough(but="^rows")
@pytest.mark.parametrize("case", ["uint4", "int4-32", "rows", "blocks", "sparse", "int8-rows"])
def test_on_accumulator_sees_scaled_sums_and_changes_no_other_bit(rng, case):
    (a, b), step = random_case(rng, case, n=20), 256 if case == "sparse" else 128
    with jm.emulate("sm_90"):
        expected = jm.matmul(a, b.T, out_dtype=F32)
        y = jm.matmul(a, b.T, out_dtype=F32, on_accumulator=lambda x, *at: 5 if at == (3, 7, 2) else x)
    rest = exact(a)[3, 3 * step :] * exact(b)[7, 3 * step :]
    assert abs(y[3, 7] - 5 - rest.sum()) < 1e-3 * abs(rest).sum()
    y[3, 7] = expected[3, 7]
    assert_same(y, expected)


@contextmanager
def launches():
    """The kernels of scaled products that are recorded inside, each with its arguments."""
    found, launch = [], Recorder.launch

    def record(plan, kernel, grid, *arguments):
        if kernel.__module__.endswith(("scaled", "gemv", "skinny")):
            found.append((kernel, arguments))
        launch(plan, kernel, grid, *arguments)

    with mock.patch.object(Recorder, "launch", record), mock.patch.dict(PLANS, clear=True):
        yield found


@pytest.mark.thorough(but="^uint4-sm_90")
@pytest.mark.parametrize("target", ["sm_90", "sm_75", "sm_89", "sm_120"])
@pytest.mark.parametrize("case", [*WEIGHT_ONLY, *EIGHT_BITS])
def test_the_chips_kernel_assembles_and_has_the_emulators_bits(rng, case, target):
    a, b = random_case(rng, case, n=72, k=1056)
    with jm.emulate(target):
        expected = jm.matmul(a, b.T)
    with launches() as found, jm.emulate(target, check=True):
        assert_same(jm.matmul(a, b.T), expected)
    kernel, arguments = found[0]
    assert "C75" not in ptxas(kernel.compile(*arguments, target=target).asm)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*WEIGHT_ONLY, *EIGHT_BITS])
def test_the_card_has_the_emulators_bits(rng, case):
    a, b = random_case(rng, case, n=300, k=2080)
    with jm.emulate(card_target()):
        expected = jm.matmul(a, b.T)
    with BACKENDS["gpu"].holding(a, b) as (x, y):
        assert_same(jm.to_device(jm.matmul(x, y.T), "cpu"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "outputs"), [(2, 4000), (7, 4000), (16, 6000), (3, 9000), (12, 14000)])
def test_each_tile_for_few_tokens_has_the_emulators_bits(rng, tokens, outputs):
    x = random_like(rng, np.zeros((tokens, 2080), BF16.numpy))
    q = random_like(rng, quantized(rng, (outputs, 2080), jm.uint4, (1, 128), BF16, jm.uint8))
    with jm.emulate(card_target()):
        expected = jm.matmul(x, q.T)
    with BACKENDS["gpu"].holding(x, q) as (a, b):
        assert_same(jm.to_device(jm.matmul(a, b.T), "cpu"), expected)


@pytest.mark.gpu
def test_the_card_keeps_a_long_sums_digits(rng):
    a, b = rng.random((2, 2048, 16384), np.float32).astype(E4.numpy)
    y = jm.to_device(jm.matmul(jm.to_device(a, "cuda"), jm.to_device(b, "cuda").T), "cpu")
    np.testing.assert_allclose(y[:64, :64], exact(a[:64]) @ exact(b[:64]).T, rtol=1e-3)


def test_bad_operands(rng):
    def make(dtype, block):
        return quantized(rng, (4, 512), dtype, block)

    q, ones = make(E4, (1, 128)), np.ones((4, 512), np.int8)
    for other in make(E4, (1, 256)), make(E4, (1, None)):
        with pytest.raises(
            ValueError, match=r"a of shape \(4, 512\) has blocks of \(1, 128\), and b of shape \(512"
        ):
            jm.matmul(q, other.T)
    with pytest.raises(ValueError, match="same multiple of 128"):
        jm.matmul(make(E4, (1, 64)), make(E4, (1, 64)).T)
    for other in make(jm.int8, (1, 128)), make(jm.int4, (1, 128)):
        with pytest.raises(TypeError, match="both must hold 8-bit floats, or both 8-bit integers"):
            jm.matmul(q, other.T)
    for other in q, q.data:
        with pytest.raises(TypeError, match=r"int8 of shape \(4, 512\).*must be floats"):
            jm.matmul(ones, other.T)
    with pytest.raises(ValueError, match="a has 512 columns, but b has 4 rows"):
        jm.matmul(ones.astype(np.float16), q)
    with pytest.raises(ValueError, match="saturate"):
        jm.matmul(q, q.T, saturate=True)
    with pytest.raises(TypeError, match="out must be a plain array"):
        jm.matmul(np.ones((4, 4), np.float32), q, out=q)


@pytest.mark.thorough(but="uint4")
@pytest.mark.parametrize(
    "weights",
    [(jm.int4, (1, 128), BF16), (jm.uint4, (3, 64), F16, jm.uint8), (jm.int8, (1, None), F32, jm.int8)],
    ids=str,
)
def test_the_cpus_kernel_for_a_few_vectors(rng, weights):
    q, x = quantized(rng, (70, 384), *weights), arranged(whole_numbers(rng, (1, 3, 384), F32), "strided")
    bias, out = whole_numbers(rng, 70, F32), poisoned((1, 3, 70), F32)
    with launches() as found:
        jm.matmul(x, q.T, bias, out=out, epilogue=lambda y, batch, row, col: y + row - col)
    assert [kernel.__name__ for kernel, _ in found] == ["gemv"]
    assert_same(out, x @ exact(q).T + bias + np.arange(3)[:, None] - np.arange(70))
    assert_margin_intact(out)


def random_call(rng):
    """Two operands as (..., rows, K), of which the second is quantised."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def placed(x):
        if isinstance(x, jm.Quantized):
            return jm.Quantized(*map(placed, (x.data, x.scales, x.zeros)), x.block)
        is_array = isinstance(x, np.ndarray)
        return arranged(x, pick("row-major", "row-major", "column-major", "misaligned")) if is_array else x

    m, n, k = pick(1, 2, 7, 16, 33, 70, 300), pick(1, 5, 64, 129, 264), pick(1, 30, 128, 200, 640, 1024, 1100)
    height, scale_type = pick(1, 1, 1, 3, 64, 128, None), pick(F32, F16, BF16)
    if rng.random() < 0.3:
        dtype, width = pick(E4, E5, E4Z, jm.int8), pick(None, 128, 256)
        x = quantized(rng, (m, k), dtype, (pick(1, 128, None), width), pick(F32, scale_type))
        w = quantized(
            rng, (n, k), dtype, (height, width), scale_type, sparse=k % 4 == 0 and rng.random() < 0.3
        )
        return placed(x), placed(w)
    dtype, width = pick(jm.int4, jm.uint4, jm.int8, jm.uint8, E4), pick(None, 8, 32, 48, 64, 128, 128, 512)
    w = quantized(rng, (n, k), dtype, (height, width), scale_type, pick(None, None, jm.uint8, scale_type))
    x = whole_numbers(rng, (*pick((), (), (1,), (2,)), m, k), pick(F16, BF16, F32, scale_type), 2)
    return placed(x), placed(w)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(40))
def test_random_calls(matmul, seed):
    x, w = random_call(rng := np.random.default_rng(seed))
    bias = whole_numbers(rng, w.shape[0], F32) if seed % 2 else None
    expected = exact(x) @ exact(w).T + (0 if bias is None else bias)
    out = poisoned(expected.shape, F32, "column-major" if seed % 3 == 0 else "row-major")
    if seed % 5 == 0:
        matmul(w, x.T if x.shape[2:] == () else x.mT, None if bias is None else bias[:, None], out=out.mT)
    else:
        matmul(x, w.T, bias, out=out)
    assert_same(out, expected)
    assert_margin_intact(out)
