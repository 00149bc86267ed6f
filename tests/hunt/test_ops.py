"""A short run of the ops' random calls, and arguments at the edge of what Python and NumPy allow."""

import dataclasses

import numpy as np
import pytest
from support import assert_same, packed

import jointmatrix as jm
from hunt.ops import Conv2d, Matmul, Search


@pytest.mark.parametrize(
    ("subject", "on", "seeds"),
    [
        (Matmul, "cpu", [9]),
        (Matmul, "check:sm_90", [6, 18, 22, 24]),
        (Conv2d, "cpu", range(1)),
        *(pytest.param(x, "cpu", range(2, 8), marks=pytest.mark.thorough) for x in (Matmul, Conv2d, Search)),
        *(pytest.param(x, "gpu", range(12), marks=pytest.mark.gpu) for x in (Matmul, Conv2d, Search)),
    ],
)
def test_random_calls_agree_with_exact_arithmetic(subject, on, seeds):
    for seed in seeds:
        print("seed", seed)
        subject(seed).check(on)


def test_a_product_has_as_many_axes_as_an_array_may():
    a, b = np.ones((1,) * 62 + (2, 3), np.float32), np.ones((2,) + (1,) * 60 + (3, 2), np.float32)
    result = jm.matmul(a, b)
    assert result.shape == (1, 2) + (1,) * 60 + (2, 2)
    assert_same(result.ravel(), 3)


def test_a_capture_that_contains_itself_is_an_error_only_where_it_is_followed():
    @dataclasses.dataclass
    class Node:
        size: int
        children: list

    root = Node(5, [])
    root.children += [Node(7, [root]), root]

    @jm.kernel
    def sizes(out, go_round: jm.Const):
        out[0] = root.children[1].size if go_round else root.size + root.children[0].size

    sizes[1](out := np.zeros(1), False)
    assert out[0] == 12
    with pytest.raises(jm.CompileError, match="contains itself"):
        sizes[1](out, True)


def test_an_argument_that_nests_too_deeply_is_refused():
    @jm.kernel
    def innermost(out, nest):
        for _ in range(100):
            nest = nest[0]
        out[0] = nest

    nest = 1
    for _ in range(2000):
        nest = [nest]
    with pytest.raises(jm.CompileError, match="over 64 levels deep"):
        innermost[1](np.zeros(1), nest)


@pytest.mark.parametrize("turned", [False, True])
def test_what_is_written_to_a_ragged_groups_padding_meets_no_spare_bits(turned):
    with jm.emulate("sm_90", check=True):
        w, x = jm.compress(np.ones((2, 3), np.int8), jm.int4), packed(np.ones((3, 9), np.int8), jm.int4, 0)
        w.values.data[...] = 0x22
        assert_same(jm.matmul(x.T, w.T) if turned else jm.matmul(w, x), 6)
