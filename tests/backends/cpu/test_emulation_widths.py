"""The emulator's and the sparse product's panels, at each width of vector."""

import numpy as np
import pytest
from floats import spread
from support import assert_same

import jointmatrix as jm


@jm.kernel
def three_products(a, sparse, b, d):
    y, zero = jm.load(b, (0, 0), (72, 88), "b"), jm.fill(0, (8, 88), jm.float32)
    x, stored = jm.load(a, (0, 0), (8, 72), "a"), jm.load(sparse, (0, 0), (8, 72), "a")
    brain = jm.convert(y, jm.bfloat16)
    total = jm.mad(jm.convert(x, jm.bfloat16), brain, jm.mad(stored, y, zero))
    jm.store(d, (0, 0), jm.mad(stored, brain, total))  # two types, so by FMAs


@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "neon"], indirect=True)
def test_the_checker_agrees(instruction_set, rng):
    a, b = spread(rng, (7, 70), jm.float16, -9, 3), spread(rng, (70, 85), jm.float16, -9, 3)
    results = np.zeros((2, 7, 85), np.float32)
    for check, d in enumerate(results):
        with jm.emulate("sm_80", check):
            three_products[1](a, jm.compress(jm.prune(a)), b, d)
    assert_same(*results)
