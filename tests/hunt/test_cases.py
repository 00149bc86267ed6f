"""Faults that users of other libraries have reported, where no test of a feature covers the whole kind."""

import tracemalloc

import numpy as np
import pytest
from support import BACKENDS, assert_same, random_bits, random_pattern, whole_numbers

import jointmatrix as jm
from jointmatrix.ops.matmul import api

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize("where", ["cpu", "checker", GPU])
def test_an_int8_product_takes_any_number_of_rows(rng, where):
    """pytorch 178469"""
    b = random_bits(rng, (64, 64), np.int8)
    for rows in range(34):
        a = random_bits(rng, (rows, 64), np.int8)
        with BACKENDS[where].holding(a, b) as placed:
            result = jm.to_device(jm.matmul(*placed), "cpu")
        np.testing.assert_array_equal(result, a.astype(np.int32) @ b, strict=True)


@pytest.mark.parametrize("target", ["cpu", "sm_75", "sm_90", "gfx90a"])
def test_the_interpreter_multiplies_the_values_of_bfloat16(rng, target):
    """triton 11584"""
    a, b = whole_numbers(rng, (2, 16, 16), jm.bfloat16, reach=2)
    with jm.emulate(target, check=True):
        assert_same(jm.matmul(a, b), a.astype(float) @ b.astype(float) + 0)


@pytest.mark.parametrize("where", ["cpu", GPU])
def test_sparse_weights_by_one_token_are_planned_once_and_never_padded(monkeypatch, rng, where):
    """pytorch 153825 and 111339"""
    side = 4096 if where == "gpu" else 256
    w = whole_numbers(rng, (side, side), np.float16, reach=1) * random_pattern(rng, (side, side), jm.float16)
    x = whole_numbers(rng, (side, 1), np.float16, reach=1)
    with BACKENDS[where].holding(w, x) as (dense, token):
        weights = jm.compress(dense)
        assert_same(jm.to_device(jm.matmul(weights, token), "cpu"), w.astype(np.float32) @ x + 0)
        monkeypatch.setattr(
            api, "PlannedCall", lambda *_, **__: pytest.fail("a repeated call took the slow path")
        )
        if where == "gpu":
            from torch import cuda

            cuda.reset_peak_memory_stats()
            before, peak = cuda.memory_allocated(), cuda.max_memory_allocated
        else:
            before, peak = 0, lambda: tracemalloc.get_traced_memory()[1]
        tracemalloc.start()
        for _ in range(1000):
            jm.matmul(weights, token)
        most = peak() - before
        tracemalloc.stop()
    assert most < 8 * x.nbytes  # the least that padding the token to an instruction's width would take
