"""`on_accumulator`."""

import numpy as np
import pytest
import support
from support import assert_same, narrow_values, packed, whole_numbers

import jointmatrix as jm
from jointmatrix.runtime import kernel


def restart(at):
    """One sum loses what it had after one step."""
    return lambda x, *where: 0 if where == at else x


def upset(at, bit):
    return lambda x, *where: jm.bitcast(jm.bitcast(x, jm.uint32) ^ ((where == at) << bit), x.dtype)


def restarted(a, b, at, step):
    exact, (*batch, row, col, number) = a.astype(float) @ b.astype(float), at
    start = (number + 1) * step
    exact[at[:-1]] = a[(*batch, row)][start:].astype(float) @ b[start:, col].astype(float)
    return exact


@pytest.mark.thorough(but="^cpu|checker-float16")
@pytest.mark.parametrize(
    ("dtype", "step"), [("float16", 16), ("float32", 16), ("float64", 16), ("int8", 32), ("int32", 16)]
)
def test_the_sum_goes_on_from_the_hooks_result(matmul, rng, dtype, step):
    a, b, c = (whole_numbers(rng, shape, dtype) for shape in ((2, 9, 104), (104, 70), (70,)))
    for at in (1, 8, 69, 1), (0, 3, 2, 103 // step):
        result = matmul(a, b, c, alpha=2, on_accumulator=restart(at))
        assert_same(result, 2 * restarted(a, b, at, step) + c)


def test_each_step_is_seen_once_and_no_padding(rng):
    a, b = whole_numbers(rng, (3, 40), "float32"), whole_numbers(rng, (40, 5), "float32")
    added = np.arange(45, dtype=np.float32).reshape(3, 5, 3)
    result = jm.matmul(
        a, b, on_accumulator=lambda x, i, j, step: x + added[i, j, step], epilogue=lambda x: -x
    )
    assert (result == -(a @ b + added.sum(2))).all()
    assert jm.matmul(a[0], b[:, 0], on_accumulator=lambda x, step: x + step) == a[0] @ b[:, 0] + 3
    assert (jm.matmul(a[:, :0], b[:0], on_accumulator=lambda x: x + 1) == 0).all()
    assert (jm.matmul(a, b, alpha=0, on_accumulator=lambda x: x + 1) == 0).all()


@pytest.mark.thorough(but="^cpu-float16")
@pytest.mark.parametrize(("dtype", "step"), [("float16", 32), ("int8", 64)])
@pytest.mark.parametrize("sparse_side", "ab")
def test_a_sparse_step_has_as_many_products(matmul, rng, dtype, step, sparse_side):
    x, w = whole_numbers(rng, (10, 200), dtype), jm.prune(whole_numbers(rng, (70, 200), dtype))
    operands, dense = ((jm.compress(w), x.T), (w, x.T))
    if sparse_side == "b":
        operands, dense = (x, jm.compress(w).T), (x, w.T)
    assert_same(matmul(*operands, on_accumulator=restart((7, 9, 1))), restarted(*dense, (7, 9, 1), step))


@pytest.mark.thorough(but="^cpu")
@pytest.mark.parametrize(("dtype", "step"), [(jm.int4, 64), (jm.bit, 256)], ids=["int4", "bit"])
def test_a_packed_step_has_32_bytes(matmul, rng, dtype, step):
    a, b = narrow_values(rng, (5, 601), dtype), narrow_values(rng, (601, 9), dtype)
    result = matmul(packed(a, dtype), packed(b, dtype, 0), on_accumulator=restart((4, 8, 1)))
    assert_same(result, restarted(a, b, (4, 8, 1), step))


CASES = [("float16", None), ("bfloat16", None), ("float32", None), ("float32", "tf32"), ("float32", "tf32x3")]


@pytest.mark.thorough(but="(sm_90|cpu)-float16")
@pytest.mark.parametrize("k", [100, 4096])  # a GPU splits the second
@pytest.mark.parametrize(("dtype", "precision"), CASES)
@pytest.mark.parametrize("target", ["cpu", "sm_75", "sm_80", "sm_90", "gfx942"])
def test_a_fault_changes_only_its_own_output(rng, target, dtype, precision, k):
    a, b = (rng.standard_normal(shape).astype(getattr(jm, dtype).numpy) for shape in ((20, k), (k, 70)))
    options = {"precision": precision, "out_dtype": jm.float32}
    with jm.emulate(target):
        faulty = jm.matmul(a, b, on_accumulator=upset((19, 65, 5), 31), **options)
        assert np.argwhere(faulty != jm.matmul(a, b, **options)).tolist() == [[19, 65]]


def test_the_hook_sees_the_whole_sum_where_k_is_split(rng):
    a, b = whole_numbers(rng, (4, 4096), "float16"), whole_numbers(rng, (4096, 8), "float16")
    with jm.emulate("sm_90"):
        for at in (1, 2, 0), (1, 2, 100), (3, 7, 255):
            result = jm.matmul(a, b, out_dtype=jm.float32, on_accumulator=restart(at))
            assert_same(result, restarted(a, b, at, 16))


@pytest.mark.parametrize("backend", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(20, 70, 100), (4, 72, 4096), (130, 200, 256)], ids=str)
@pytest.mark.parametrize(("dtype", "precision"), CASES)
def test_the_chips_kernel_gives_the_emulated_bits(rng, backend, dtype, precision, shape):
    m, n, k = shape
    a, w = (rng.standard_normal(shape).astype(getattr(jm, dtype).numpy) for shape in ((m, k), (n, k)))
    options = {"precision": precision, "out_dtype": jm.float32, "on_accumulator": upset((3, 65, 5), 24)}
    with support.BACKENDS[backend].holding(a, w) as (x, y):
        result = jm.to_device(jm.matmul(x, y.T, **options), "cpu")
    with jm.emulate("sm_90" if backend == "checker" else support.card_target()):
        assert_same(result, jm.matmul(a, w.T, **options))


def test_new_numbers_compile_nothing(rng):
    a = whole_numbers(rng, (8, 64), "float32")
    jm.matmul(a, a.T, on_accumulator=upset((0, 0, 0), 0))
    compiled = kernel._executable.cache_info().misses
    for bit in range(32):
        jm.matmul(a, a.T, on_accumulator=upset((bit % 8, 1, bit % 4), bit))
    assert kernel._executable.cache_info().misses == compiled


def test_a_mask_has_an_axis_for_the_steps(rng):
    a, flips = np.ones((3, 48), np.float32), np.zeros((3, 3, 3), np.uint32)
    flips[2, 1, 0] = 1 << 31
    assert jm.matmul(a, a.T, on_accumulator=jm.BitMask(flip=flips))[2].tolist() == [48, 16, 48]
    with pytest.raises(ValueError, match=r"does not broadcast to \(3, 3, 3\)"):
        jm.matmul(a, a.T, on_accumulator=jm.BitMask(flip=flips[..., :2]))


def test_bad_hooks():
    a, short = np.ones((3, 48), np.int8), np.zeros(1, np.int32)
    with pytest.raises(TypeError, match="3 coordinates: one for each axis of the result, and the step"):
        jm.matmul(a, a.T, on_accumulator=lambda x, row, col: x)
    with pytest.raises(TypeError, match="on_accumulator returns a float"):
        jm.matmul(a, a.T, on_accumulator=lambda x: x * 0.5)
    with pytest.raises(ValueError, match="on_accumulator indexes axis 0 of `short`"):
        jm.matmul(a, a.T, on_accumulator=lambda x, row, col, step: x + short[step])
    with pytest.raises(ValueError, match="epilogue indexes axis 0 of `short`"):
        jm.matmul(a, a.T, on_accumulator=restart((0, 0, 0)), epilogue=lambda x, row, col: x + short[col])
