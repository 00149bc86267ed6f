"""Grids, work-groups, shared memory and atomics."""

import numpy as np
import pytest
from support import LAYOUTS, OTHER_CHIPS, arranged, assert_margin_intact, assert_same, poisoned, random_bits

import jointmatrix as jm


def test_each_subgroup_of_each_group_runs_once(backend):
    @jm.kernel(subgroups=3)
    def sign_in(visits, counts):
        jm.atomic_add(visits, (jm.group_id(0), jm.group_id(1), jm.group_id(2), jm.subgroup_id()), 1)
        for axis in (0, 1, 2):
            jm.atomic_max(counts, axis, jm.group_count(axis))

    for grid, shape in (5, (5, 1, 1)), ((2, 3), (2, 3, 1)), ((2, 3, 4), (2, 3, 4)):
        visits, counts = np.zeros((*shape, 3), np.int32), np.zeros(3, np.int64)
        backend.run(sign_in, grid, visits, counts)
        assert_same(visits, 1, f"visits of the grid {grid}")
        assert_same(counts, shape, f"group_count of the grid {grid}")
    backend.run(sign_in, (2, 0), visits, counts)
    assert_same(visits, 1, "visits after an empty grid")


@pytest.mark.parametrize(
    "backend", ["cpu", "ptxas", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_any_axis_of_the_grid_may_pass_65535(backend):
    @jm.kernel
    def count(out):
        at = (jm.group_id(0), jm.group_id(1), jm.group_id(2))
        jm.atomic_add(out, at, jm.group_count(0) + 2 * jm.group_count(1) + 4 * jm.group_count(2))

    for grid in (70_001, 2, 3), (3, 70_001, 2), (2, 3, 70_001), (1, 65_536, 1):
        out = np.zeros(np.add(grid, 1), np.int64)
        backend.run(count, grid, out)
        assert_same(out, np.pad(np.full(grid, np.dot(grid, (1, 2, 4))), (0, 1)), f"the grid {grid}")


@pytest.mark.parametrize("subgroups", [1, 3])
def test_parallel_runs_each_iteration_once(backend, subgroups):
    @jm.kernel(subgroups=subgroups)
    def visit(sizes, visits):
        group = jm.group_id(0)
        for i in jm.parallel(sizes[group]):
            jm.atomic_add(visits, (group, i), 1)

    sizes = np.array([-3, 0, 1, 31, 32, 33, 96, 97, 250])
    visits = np.zeros((len(sizes), 256), np.int32)
    backend.run(visit, len(sizes), sizes, visits)
    assert_same(visits, np.arange(256) < sizes[:, None])


def test_barriers_in_a_loop_order_shared_memory(backend, rng):
    @jm.kernel(subgroups=4)
    def prefix_sums(x, out):
        group, sums = jm.group_id(0), jm.shared((2, 200), jm.int32)
        for i in jm.parallel(200):
            sums[0, i] = x[group, i]
        old, new, reach = sums[0], sums[1], 1
        while reach < x.shape[1]:
            jm.barrier()
            for i in jm.parallel(200):
                new[i] = old[i] + (old[i - reach] if i >= reach else 0)
            old, new, reach = new, old, 2 * reach
        jm.barrier()
        for i in range(jm.subgroup_id(), 200, 4):
            out[group, i] = old[i]

    x, out = random_bits(rng, (3, 200), np.int32), poisoned((3, 200), np.int32)
    backend.run(prefix_sums, 3, x, out, also=OTHER_CHIPS)
    assert_same(out, np.cumsum(x, axis=1))


def test_a_subgroup_sees_its_own_writes_with_no_barrier(backend, rng):
    @jm.kernel
    def turn(x, scratch, out):
        for memory, result in (jm.shared((16, 16), x.dtype), out[0]), (scratch, out[1]):
            jm.store(memory, (0, 0), jm.load(x, (0, 0), (16, 16)))
            memory[2, 3] = memory[15, 14] + memory[2, 3]
            jm.store(memory, (0, 0), jm.load(memory.T, (0, 0), (16, 16), use="a"))
            jm.store(result, (0, 0), jm.load(memory, (0, 0), (16, 16), use="b"))

    x, out = random_bits(rng, (16, 16), np.uint16), poisoned((2, 16, 16), np.uint16)
    backend.run(turn, 1, x, poisoned((16, 16), np.uint16), out)
    x[2, 3:4] += x[15, 14]
    assert_same(out, x.T)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(jm.uint8, (24, 32)), (jm.float16, (16, 64)), (jm.float32, (5, 7)), (jm.float64, (8, 12))],
    ids=str,
)
def test_copy_fills_with_zeros_outside_the_source(backend, rng, dtype, shape):
    @jm.kernel(subgroups=2)
    def fetch(x, corners, out):
        """The tile is used again for each corner, so zeros that were not written would show."""
        tile = jm.shared(shape, x.dtype)
        for t in range(corners.shape[0]):
            jm.copy(tile, x, (corners[t, 0], corners[t, 1]))
            jm.barrier()
            for i in jm.parallel(shape[0] * shape[1]):
                out[t, i // shape[1], i % shape[1]] = tile[i // shape[1], i % shape[1]]
            jm.barrier()

    x = random_bits(rng, (30, 83), dtype)
    corners = np.array(
        [(0, 0), (1, 3), (-2, -16), (2, 16), (0, -3), (27, 80), (4, 64), (30, 0), (0, 0), (0, -90)]
    )
    padded = np.pad(x, 100)
    expected = [padded[100 + row :, 100 + col :][: shape[0], : shape[1]] for row, col in corners]
    for layout in LAYOUTS:
        out = poisoned((len(corners), *shape), dtype)
        backend.run(
            fetch, 1, arranged(x, layout), corners, out, also=OTHER_CHIPS if dtype is jm.float16 else ()
        )
        assert_same(out, expected, f"the copies from a {layout} array")


@pytest.mark.parametrize("shape", [(64, 64), pytest.param((16, 256), marks=pytest.mark.thorough)], ids=str)
def test_copy_steps_down_an_aligned_source(backend, rng, shape):
    @jm.kernel(subgroups=2)
    def fetch(x, out):
        tile = jm.shared(shape, x.dtype)
        jm.copy(tile, x, (3, 8))
        jm.barrier()
        for i in jm.parallel(shape[0] * shape[1]):
            out[i // shape[1], i % shape[1]] = tile[i // shape[1], i % shape[1]]

    x = random_bits(rng, (140, 272), jm.float16)
    for view in x, x[::2], x[::-1]:
        out = poisoned(shape, jm.float16)
        backend.run(fetch, 1, view, out)
        assert_same(out, view[3:, 8:][: shape[0], : shape[1]], f"the copy with strides {view.strides}")


ATOMIC_TYPES = (jm.int32, jm.uint32, jm.int64, jm.uint64, jm.float32, jm.float64)


@pytest.mark.parametrize("dtype", ATOMIC_TYPES, ids=str)
def test_atomics_in_global_and_shared_memory(backend, rng, dtype):
    def gather(totals, value):
        jm.atomic_add(totals, 0, value)
        jm.atomic_min(totals, 1, value)
        jm.atomic_max(totals, (2,), value)

    @jm.kernel(subgroups=2)
    def tally(x, start, totals, by_group):
        group, local = jm.group_id(0), jm.shared((3,), x.dtype)
        for i in jm.parallel(3):
            local[i] = start[i]
        jm.barrier()
        for i in jm.parallel(x.shape[1]):
            gather(totals, x[group, i])
            gather(local, x[group, i])
        jm.barrier()
        for i in jm.parallel(3):
            by_group[group, i] = local[i]

    x = (
        rng.integers(-1000, 1000, (6, 70)).astype(dtype.numpy)
        if dtype.is_float
        else random_bits(rng, (6, 70), dtype)
    )
    if dtype.is_float:
        x[0], x[1] = -1 - abs(x[0]), 1 + abs(x[1])
    start = np.array([0, x.max(), x.min()], x.dtype)
    totals, by_group = arranged(start, "strided"), poisoned((6, 3), dtype)
    backend.run(tally, 6, x, start, totals, by_group)
    assert_same(totals, np.array([x.sum(dtype=x.dtype), x.min(), x.max()]), "global sum, min and max")
    assert_same(by_group.T, [x.sum(1, dtype=x.dtype), x.min(1), x.max(1)], "shared sums, minima and maxima")
    assert_margin_intact(totals)


def test_an_atomic_happens_once_for_a_subgroup_and_gives_all_its_lanes_the_old_value(backend):
    @jm.kernel(subgroups=2)
    def take_tickets(counter, bounds, out):
        ticket = jm.atomic_add(counter, 0, 1)
        jm.store(out[jm.group_id(0), jm.subgroup_id()], (0, 0), jm.fill(ticket, (8, 8), jm.int32))
        if ticket == 0:
            bounds[2] = jm.atomic_min(bounds, 0, -2.5)
            bounds[3] = jm.atomic_max(bounds, 1, -2.5)

    counter, bounds, out = np.zeros(1, np.int32), np.float32([1, -7, 0, 0]), poisoned((20, 2, 8, 8), np.int32)
    backend.run(take_tickets, 20, counter, bounds, out)
    assert_same(counter, 40, "the counter")
    assert_same(out, out[:, :, :1, :1], "each lane's ticket")
    assert_same(np.sort(out[:, :, 0, 0], axis=None), np.arange(40), "the tickets")
    assert_same(bounds, [-2.5, -2.5, 1, -7], "the new and old bounds")


@jm.kernel
def trespass(x, places, found):
    t = jm.group_id(0)
    row, col = places[t, 0], places[t, 1]
    local = jm.shared((4, 6), x.dtype)
    for i in range(24):
        local[i // 6, i % 6] = 1
    for n, array in enumerate((x, local)):
        found[t, n, 0] = array[row, col]
        found[t, n, 1] = array[row][col]
        found[t, n, 2] = jm.atomic_add(array, (row, col), 1)
        array[row, col] = 5
    for i in range(24):
        found[t, 1, 0] += local[i // 6, i % 6] - 1


OUTSIDE = np.array([(4, 0), (0, 6), (-1, 0), (1, -1), (2**32, 0), (0, 2**32 + 1), (2**62, -(2**62))])


def test_elements_out_of_range_read_as_zero_and_are_not_written(backend):
    x, found = poisoned((4, 6), np.int32), poisoned((len(OUTSIDE), 2, 3), np.int32)
    if backend.name == "checker":
        with pytest.raises(jm.KernelFault, match=r"found\[t, n, 0\] = array\[row, col\]"):
            backend.run(trespass, len(OUTSIDE), x, OUTSIDE, found)
        return
    backend.run(trespass, len(OUTSIDE), x, OUTSIDE, found)
    assert_same(found, 0, "what was read")
    assert_same(x, poisoned((4, 6), np.int32), "the array")
    assert_margin_intact(x)


def test_lanes_that_take_their_own_paths_may_ask_for_their_subgroup(backend):
    @jm.kernel(subgroups=3)
    def add_own_number(turns, out):
        def total(count):
            result = 0
            for _ in range(count):
                result += jm.subgroup_id()
            return result

        jm.store(out[jm.subgroup_id()], (0, 0), jm.apply(total, jm.load(turns, (0, 0), (16, 16))))

    turns, out = np.arange(256, dtype=np.int32).reshape(16, 16) % 7, poisoned((3, 16, 16), np.int32)
    backend.run(add_own_number, 1, turns, out)
    assert_same(out, np.arange(3)[:, None, None] * turns)
