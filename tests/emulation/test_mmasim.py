"""AMD's rules against MMA-Sim, an independent model of the same chips."""

import ml_dtypes
import numpy as np
import pytest
import torch
from floats import hard_operands
from support import assert_same

import jointmatrix as jm

DOT_PRODUCTS = 100_000


@jm.kernel
def multiply_tiles(a, b, c, d, row: jm.Const):
    tile = jm.group_id(0)
    x, y = jm.load(a[tile], (0, 0), (row.m, row.k), "a"), jm.load(b[tile], (0, 0), (row.k, row.n), "b")
    jm.store(d[tile], (0, 0), jm.mad(x, y, jm.load(c[tile], (0, 0), (row.m, row.n)), instruction=row))


def model_of(target):
    """mmasim.amd would name these by instruction, but importing it runs a C++ compiler."""
    if target == "gfx90a":
        return pytest.importorskip("mmasim.arithmetic.ftz_mul_add").MMA_FTZ_MUL_ADD(P=4)
    return pytest.importorskip("mmasim.arithmetic.fdpa").MMA_TR_FDPA(F=24, F2=31, rho="RNE-FP32", L_max=8)


def as_tensor(x):
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    if x.itemsize == 1:
        return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
    return torch.from_numpy(x)


@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16], ids=str)
@pytest.mark.parametrize("target", ["gfx90a", "gfx942"])
def test_random_dot_products_of_wide_range(rng, target, dtype):
    row = next(row for row in jm.instructions(target) if row.a is dtype and row.m == 16)
    batches = [hard_operands(rng, [(16, 16)] * 3, (dtype, dtype, jm.float32)) for _ in range(33)]
    a, b, c = map(np.concatenate, zip(*batches))
    assert c.size >= DOT_PRODUCTS
    if dtype is jm.bfloat16:  # the first four products underflow to -0, which the rest must not undo
        a[0], b[0], c[0] = -(2.0**-70), 2.0**-70, 2.0**-126
        a[0, :, 0] = -1.5 * 2.0**-56
    d = np.zeros_like(c)
    with jm.emulate(target):
        multiply_tiles[len(d)](a, b, c, d, row)
    rows, columns = torch.broadcast_tensors(as_tensor(a)[:, :, None], as_tensor(b).mT[:, None])
    assert_same(d, model_of(target).dpa(rows, columns, as_tensor(c)).numpy())


@pytest.mark.thorough
@pytest.mark.parametrize("types", ["fp8_fp8", "fp8_bf8", "bf8_fp8", "bf8_bf8"])
def test_gfx942s_8_bit_floats(rng, types):
    model = pytest.importorskip("mmasim.arithmetic.fdpa").MMA_GTR_FDPA(F=24, F2=31, rho="RNE-FP32", L_max=16)
    [row] = (row for row in jm.instructions("gfx942") if row.name == f"v_mfma_f32_16x16x32_{types}")
    batches = [hard_operands(rng, [(16, 32), (32, 16), (16, 16)], (row.a, row.b, row.c)) for _ in range(33)]
    a, b, c = map(np.concatenate, zip(*batches))
    d = np.zeros_like(c)
    with jm.emulate("gfx942"):
        multiply_tiles[len(d)](a, b, c, d, row)
    rows, columns = torch.broadcast_tensors(as_tensor(a)[:, :, None], as_tensor(b).mT[:, None])
    # MMA-Sim takes a c that is infinite or NaN for a small one, and so drops it beside large products.
    with np.errstate(invalid="ignore"):
        plain = np.einsum("tik,tkj->tij", a.astype(float), b.astype(float)) + c
    assert np.isfinite(plain).sum() > DOT_PRODUCTS * 0.9
    assert_same(d, np.where(np.isfinite(plain), model.dpa(rows, columns, as_tensor(c)).numpy(), plain))
