"""Mistakes with Hopper's asynchronous operations, each in the smallest kernel that shows it."""

import numpy as np
import pytest
from harness.hopper import (
    cluster_barrier,
    fence_shared,
    mbarrier_arrive,
    mbarrier_init,
    mbarrier_wait,
    tma_load,
    tma_store,
    tma_store_wait,
    wgmma,
    wgmma_wait,
)
from support import arranged, whole_numbers

import jointmatrix as jm
from jointmatrix import ir
from jointmatrix.runtime.kernel import Kernel

TILE_BYTES = 64 * 64 * 2


def launch(function, *args, subgroups=1, cluster=1):
    with jm.emulate("sm_90", check=True):
        Kernel(function, ir.Options(subgroups, cluster, unchecked=True))[cluster](*args)


def faults(pattern):
    return pytest.raises(jm.KernelFault, match="(?s)" + pattern)


def mbarrier(arrivals):
    barriers = jm.shared(1, jm.uint64)
    if jm.subgroup_id() == 0:
        mbarrier_init(barriers, 0, arrivals)
    cluster_barrier()
    return barriers


@pytest.fixture
def x(rng):
    return arranged(whole_numbers(rng, (64, 64), np.float16), "row-major")


def square(x, out, mistake: jm.Const):
    """`x @ x.T`, with one operand brought by TMA and the other by ordinary stores."""
    a, b = jm.shared((64, 64), jm.float16), jm.shared((64, 64), jm.float16)
    full, top = mbarrier(1), 16 * jm.subgroup_id()
    if top == 0:
        excess = -16 if mistake == "few" else 16 if mistake == "many" else 0
        mbarrier_arrive(full, 0, expect_bytes=TILE_BYTES + excess)
        tma_load(b, x, (0, 0), full, 0)
    if mistake == "early fence":
        fence_shared()
    jm.store(a, (top, 0), jm.load(x, (top, 0), (16, 64)))
    if mistake != "early fence" and (mistake != "one fence" or top == 0):
        fence_shared()
    if mistake != "no barrier":
        jm.barrier()
    mbarrier_wait(full, 0, 1 if mistake == "parity" else 0)
    if mistake != "three warps" or top > 0:
        acc = wgmma(a, b.T, jm.fill(7, (16, 64), jm.float32), accumulate=False)
        if mistake == "overwrite":
            a[top, 0] = 0
        finished = wgmma_wait(acc, 1 if mistake == "pending" else 0)
        jm.store(out, (top, 0), acc if mistake == "stale" else finished)


def test_a_right_product_is_clean(x):
    out = np.zeros((64, 64), np.float32)
    launch(square, x, out, None, subgroups=4)
    np.testing.assert_array_equal(out, x.astype(np.float32) @ x.T)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("few", "deadlock"),
        ("many", "deadlock"),
        ("early fence", r"race on a\[.*fence_shared"),
        ("one fence", r"race on a\[(16|32|48), 0\].*fence_shared"),
        ("no barrier", r"race on a\["),
        ("parity", "can be lapped"),
        ("three warps", "deadlock.*reach wgmma"),
        ("overwrite", r"race on a\[.*wgmma_wait"),
        ("pending", "unfinished accumulator"),
        ("stale", "unfinished accumulator"),
    ],
)
def test_a_wrong_product_is_reported(x, mistake, message):
    with faults(message):
        launch(square, x, np.zeros((64, 64), np.float32), mistake, subgroups=4)


def relay(x, out, col, mistake: jm.Const):
    tile, full = jm.shared((64, 64), jm.float16), mbarrier(1)
    mbarrier_arrive(full, 0, expect_bytes=TILE_BYTES)
    tma_load(tile, x, (-8, col), full, 0)
    if mistake != "leave":
        mbarrier_wait(full, 0, 0)
        tma_store(out, (0, 0), tile)
        tma_store_wait(0)
    if mistake == "read back":
        tile[0, 0] = out[0, 0]


def test_tma_pads_with_zeros_and_drops_what_is_outside(x):
    out = arranged(np.ones((60, 64), np.float16), "row-major")
    launch(relay, x, out, 8, None)
    np.testing.assert_array_equal(out, np.pad(x[:52, 8:], [(8, 0), (0, 8)]))


def test_the_rules_of_tma(x):
    out = arranged(x, "row-major")
    for array, col, mistake, message in [
        (x[:, 1:], 0, None, "x is not aligned"),
        (x.T, 0, None, "x is not aligned"),
        (x[::-1], 0, None, "negative strides"),
        (x, 4, None, "aligned to 16 bytes"),
        (x, 2**31, None, "32-bit corner"),
        (x, 0, "leave", "may end before this load"),
        (x, 0, "read back", r"race on out\[0, 0\].*until the kernel ends"),
    ]:
        with faults(message):
            launch(relay, array, out, col, mistake)


def test_too_many_arrivals():
    def all_arrive(arrivals: jm.Const):
        mbarrier_arrive(mbarrier(arrivals), 0)

    launch(all_arrive, 3, subgroups=3)
    with faults("too many arrivals"):
        launch(all_arrive, 2, subgroups=3)


@pytest.mark.parametrize("sender", [0, 1])
def test_a_wait_that_can_be_lapped(sender):
    def signal(sender, heed: jm.Const):
        ready, taken = mbarrier(1), mbarrier(1)
        for turn in range(3):
            if jm.subgroup_id() == sender:
                mbarrier_arrive(ready, 0)
                mbarrier_wait(taken if heed else ready, 0, turn % 2)
            else:
                mbarrier_wait(ready, 0, turn % 2)
                mbarrier_arrive(taken, 0)

    launch(signal, sender, True, subgroups=2)
    with faults("can be lapped"):
        launch(signal, sender, False, subgroups=2)


def test_an_mbarrier_needs_a_cluster_barrier_and_is_no_data():
    def use(mistake: jm.Const):
        barriers = jm.shared(2, jm.uint64)
        if jm.subgroup_id() == 0:
            mbarrier_init(barriers, 0, 2)
        if mistake == "barrier":
            jm.barrier()
        else:
            cluster_barrier()
        mbarrier_arrive(barriers, 1 if mistake == "other" else 0)
        if mistake == "write":
            barriers[0] = 0

    launch(use, None, subgroups=2)
    for mistake, message in ("barrier", "init is visible"), ("other", "init is visible"), ("write", "race"):
        with faults(message):
            launch(use, mistake, subgroups=2)


def test_a_work_group_outlives_the_arrivals_of_its_neighbour():
    def greet(ending: jm.Const):
        barriers = mbarrier(2)
        mbarrier_arrive(barriers, 0, cluster=True)
        if ending == "barrier":
            cluster_barrier()
        elif ending == "wait" or jm.group_id(0) == 0:
            mbarrier_wait(barriers, 0, 0)

    launch(greet, "wait", cluster=2)
    for ending in "barrier", "only the first waits":
        with faults("work-group . may end before this arrival"):
            launch(greet, ending, cluster=2)
