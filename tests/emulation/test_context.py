"""What `jm.emulate` applies to, and for how long."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jointmatrix as jm
from jointmatrix.isa.targets import TARGETS

# Each product is 2 ** -25 of the first: Hopper keeps them, and the others lose them.
A, B = np.full((1, 16), 2.0**-12, np.float16), np.full((16, 1), 2.0**-13, np.float16)
A[0, 0] = B[0, 0] = 1


def on_hopper():
    return jm.matmul(A, B, out_dtype=jm.float32).item() > 1


def test_it_nests_and_ends_with_an_exception():
    with pytest.raises(KeyError), jm.emulate("sm_90"):
        assert on_hopper()
        with jm.emulate("cpu"):
            assert not on_hopper()
        with pytest.raises(KeyError), jm.emulate("sm_80", check=True):
            assert not on_hopper()
            raise KeyError
        assert on_hopper()
        raise KeyError
    assert not on_hopper()


def test_it_does_not_reach_other_threads():
    with jm.emulate("sm_90"), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(on_hopper).result()
        assert on_hopper()


@pytest.mark.parametrize("target", ["sm_70", "V100", "", None, 90])
def test_an_unknown_target_is_refused_with_the_known_ones(target):
    with pytest.raises(ValueError, match=f"{target!r}.*{', '.join(TARGETS)}"):
        jm.emulate(target)


@pytest.mark.parametrize("check", [False, True])
def test_a_sub_group_may_wait_for_a_later_one(check):
    @jm.kernel(subgroups=3)
    def in_reverse(turn, order, seen):
        me = jm.subgroup_id()
        while jm.atomic_add(turn, 0, 0) != 2 - me:
            pass
        order[me] = jm.atomic_add(turn, 0, 1) + 1
        jm.barrier()
        seen[me] = order[0]

    turn, order, seen = np.zeros((3, 3), np.int32)
    with jm.emulate("gfx942", check):
        in_reverse[1](turn, order, seen)
    assert (order.tolist(), seen.tolist()) == ([3, 2, 1], [3, 3, 3])


def test_memory_does_not_grow_with_k():
    def peak(k):
        a = np.ones((32, k), np.float16)
        tracemalloc.start()
        with jm.emulate("sm_90"):
            assert (jm.matmul(a, a.T, out_dtype=jm.float32) == k).all()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(80_000)  # it compiles, and gives each thread its scratch memory
    assert peak(160_000) < 250_000  # the sums of at most 32 parts of K, where `a` alone has 10 MB
