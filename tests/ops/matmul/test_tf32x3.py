"""`precision="tf32x3"`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import support
import torch
from support import arranged, assert_margin_intact, assert_same, poisoned, ptxas, random_bits

import jointmatrix as jm
from jointmatrix.ops.common.kernels.copy import split_into_tf32
from jointmatrix.ops.matmul import api, tf32x3
from jointmatrix.ops.matmul.shapes import Shapes

ROOT = Path(__file__).parents[3]
X3 = {"precision": "tf32x3"}
LARGEST = np.finfo(np.float32).max


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_near(result, exact, error=3e-6):
    """tf32 is a hundred times further off, and so is a product that lacks one of its corrections."""
    assert result.shape == exact.shape
    assert np.linalg.norm(result - exact) <= error * np.linalg.norm(exact)


@pytest.mark.parametrize(("k", "layouts"), [(37, ("misaligned", "row-major")), (515, ("strided",) * 2)])
def test_ragged_operands(matmul, rng, k, layouts):
    a, b = map(arranged, (normal(rng, 5, k), normal(rng, k, 35)), layouts)
    out = poisoned((5, 35), np.float32)
    assert_near(matmul(a, b, out=out, **X3), a.astype(float) @ b)
    assert_margin_intact(out)


@pytest.mark.thorough(but="k-2k3-(0|1100)|0k")
@pytest.mark.parametrize("k", [0, 1, 1100])
@pytest.mark.parametrize(("a", "b"), [("k", "k"), ("k", "2k3"), ("23k", "k"), ("213k", "4k5"), ("0k", "k3")])
def test_batches_vectors_and_empty_shapes(rng, k, a, b):
    a, b = (rng.random([k if x == "k" else int(x) for x in axes], np.float32) for axes in (a, b))
    assert_near(jm.matmul(a, b, **X3), a.astype(float) @ b)


def test_strides_change_no_bit(rng):
    a, b = normal(rng, 1, 9, 600), normal(rng, 1, 600, 7)
    expected = jm.matmul(a.repeat(3, 0), b.repeat(3, 0), **X3)
    x, y = np.broadcast_to(np.asfortranarray(a), (3, 9, 600)), b[:, ::-1].copy()[:, ::-1]
    assert_same(jm.matmul(x, np.broadcast_to(y, (3, 600, 7)), **X3), expected)


@pytest.mark.thorough(but="600")
@pytest.mark.parametrize("k", [20, 600])
def test_hooks_and_the_tail(rng, k):
    a, b, c = normal(rng, 6, k), normal(rng, k, 9), normal(rng, 9)
    hooks = {
        "on_a": lambda x, row, at: x + at,
        "on_b": jm.BitMask(flip=1 << 31),
        "epilogue": lambda x, row, col: x * (row - col),
    }
    exact = 2 * ((a + np.arange(k)) @ -b) + 3 * c
    result = jm.matmul(a, b, c, alpha=2, beta=3, **hooks, **X3)
    assert_near(result, exact * np.subtract.outer(range(6), range(9)))


def test_an_out_that_is_an_operand_and_one_of_bits(rng):
    a, b = normal(rng, 6, 600), normal(rng, 600, 600)
    exact = a.astype(float) @ b
    signs = jm.matmul(a, b, epilogue=lambda x: x > 0, out_dtype=jm.bit, **X3)
    assert (signs.unpack() == (exact > 0)).all()
    assert_near(jm.matmul(a, b, out=a, **X3), exact)


def test_special_values_give_what_float32_gives(matmul):
    low_nan = np.uint32(0x7F800001).view(np.float32)
    sizes = np.float32([0, 1e-45, 1e-40, 0.9999, 1, 1.0001, 4095.9, 1e30, 1.1e30, LARGEST, np.inf])
    x = np.concatenate([sizes, -sizes, [low_nan]])
    result = matmul(x[:, None], x[None], **X3)
    with np.errstate(all="ignore"):
        expected = np.outer(x, x) + np.float32(0)
        room = 2.0**-19 * abs(expected) + 2.0**-136 * np.add.outer(*[abs(x).astype(float)] * 2) + 2.0**-147
        is_finite = np.isfinite(expected)
        assert (abs(result - expected) <= room)[is_finite].all()
    assert_same(result[~is_finite], expected[~is_finite])
    assert_same(result[:, len(sizes)][np.isfinite(x)], 0.0)


def test_a_product_keeps_20_bits_over_the_whole_range(rng):
    a, b = random_bits(rng, (2, 300), np.float32)
    a, b = (x[np.isfinite(x) & (abs(x) >= 2.0**-114)] for x in (a, b))
    exact = np.outer(a.astype(float), b)
    result = jm.matmul(a[:, None], b[None], **X3)
    fits = (abs(exact) > 2.0**-120) & (abs(exact) < LARGEST)
    assert abs(result[fits] / exact[fits] - 1).max() < 2.0**-19.5
    huge = abs(exact) > 1.001 * float(LARGEST)
    assert_same(result[huge], np.sign(exact[huge]) * np.inf)


@pytest.mark.parametrize(("side", "k", "parts"), [(16, 65536, 128), (4096, 4096, 1), (8192, 8200, 3)])
def test_no_part_of_k_is_long(side, k, parts):
    a, b = (side, k), (k, side)
    count, length = tf32x3.cut(Shapes.of(a, b), a, b)
    assert count == parts and length <= 4096 and 0 <= count * length - k < 8 * count


def test_a_long_sum_on_tensor_cores_is_as_good_as_float32s(rng):
    a, b = rng.random((2, 8, 65536), np.float32)
    with jm.emulate("sm_90"):
        assert_near(jm.matmul(a, b.T, **X3), a.astype(float) @ b.T, 4e-6)


@pytest.mark.thorough
def test_the_errors_in_the_manual():
    page = (ROOT / "docs/performance.md").read_text()
    for row in runpy.run_path(str(ROOT / "benchmarks/accuracy.py"))["rows"]():
        assert row in page
        exact, _, *tripled = map(float, row.split("|")[4:-1])
        assert max(tripled) < (15 if "small" in row else 100) * exact


@pytest.mark.thorough(but="dtypes0")
@pytest.mark.parametrize("dtypes", [(np.float16,) * 2, (np.float32, np.float64), (np.int8,) * 2])
def test_other_types_are_multiplied_as_ever(rng, dtypes):
    a, b = ((9 * normal(rng, 8, 8)).astype(dtype) for dtype in dtypes)
    assert_same(jm.matmul(a, b, **X3), jm.matmul(a, b))


@pytest.mark.parametrize("dtype", [jm.tf32, jm.float32])
def test_a_sparse_operand_is_refused(dtype):
    x = np.zeros((8, 8), np.float32)
    with pytest.raises(ValueError, match=f"dense operands, not a Sparse of {dtype}"):
        jm.matmul(x, jm.compress(x, dtype).T, **X3)


def test_a_repeated_call_plans_nothing(rng, monkeypatch):
    a, b = normal(rng, 2, 8, 600)
    first = jm.matmul(a, b.T, **X3)
    monkeypatch.setattr(api, "PlannedCall", None)
    assert_same(jm.matmul(2 * a, b.T, **X3), 2 * first)


@pytest.mark.thorough
def test_gradients_in_compiled_code(rng):
    def gradients(function, dtype):
        a, b = (torch.from_numpy(x).to(dtype).requires_grad_() for x in arrays)
        return torch.autograd.grad(function(a, b).square().sum(), (a, b))

    arrays = normal(rng, 6, 20), normal(rng, 20, 9)
    ours = torch.compile(
        lambda a, b: jm.matmul(a, b, precision="tf32x3"), fullgraph=True, backend="aot_eager"
    )
    for result, exact in zip(gradients(ours, torch.float32), gradients(torch.matmul, torch.float64)):
        assert_near(result.numpy(), exact.numpy())


@pytest.mark.thorough(but="sm_90")
@pytest.mark.parametrize(("target", "order"), [("sm_80", "C"), ("sm_90", "F")])
def test_the_copy_assembles(target, order):
    source, kernel = np.zeros((32, 64), np.float32, order), jm.kernel(scope="work_group")(split_into_tf32)
    compiled = kernel.compile(np.zeros((3, 1, 32, 64), np.float32), source, 0, (32, 64), target=target)
    assert " 0 bytes spill stores" in ptxas(compiled.asm)


@pytest.mark.gpu
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("size", [(3, 5, 7), (300, 520, 260), (16, 1000, 4099), (64, 64, 65536)])
def test_a_gpu_equals_its_emulation(rng, size, order):
    m, n, k = size
    a, b = normal(rng, m, k), np.asarray(normal(rng, k, n), order=order)
    with jm.emulate(support.card_target()):
        expected = jm.matmul(a, b, **X3)
    result = jm.matmul(jm.to_device(a, "cuda"), jm.to_device(b, "cuda"), **X3)
    assert_same(jm.to_device(result, "cpu"), expected)
