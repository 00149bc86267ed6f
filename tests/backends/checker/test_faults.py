"""Each kind of mistake in a portable kernel is reported, and its corrected form is not."""

import linecache

import numpy as np
import pytest
from harness.hopper import aligned

import jointmatrix as jm
from jointmatrix import ir
from jointmatrix.runtime.kernel import Kernel


def check(kernel, grid, *args, target="sm_80"):
    with jm.emulate(target, check=True):
        kernel[grid](*args)


def fault(kernel, grid, *args, target="sm_80"):
    with pytest.raises(jm.KernelFault) as caught:
        check(kernel, grid, *args, target=target)
    return caught.value


def line_of(error):
    return linecache.getline(error.location.file, error.location.line).strip()


def assert_says(error, *parts):
    assert [part for part in parts if part not in str(error)] == [], str(error)


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


# Out of range


@jm.kernel
def touch(x, out, i, j, how: jm.Const):
    if how == "get":
        out[0] = x[i, j]
    elif how == "set":
        x[i, j] = -1
    elif how == "atomic":
        out[0] = jm.atomic_add(x, (i, j), 1)
    else:
        out[0] = x.T[j][i]


@pytest.mark.parametrize("how", ["get", "set", "atomic", "view"])
@pytest.mark.parametrize(("i", "j"), [(3, 1), (-1, 1)])
def test_an_element_out_of_range(how, i, j):
    whole, out = floats(5, 4), np.ones(1, np.float32)
    assert_says(fault(touch, 1, whole[1:4], out, i, j, how), f"x[{i}, {j}] is out of range for shape (3, 4)")
    with jm.emulate("sm_80"):
        touch[1](whole[1:4], out, i, j, how)
    assert out[0] == (how == "set")
    np.testing.assert_array_equal(whole, floats(5, 4))


def test_a_view_out_of_range():
    @jm.kernel
    def copy_tile(x, out):
        jm.store(out, (0, 0), jm.load(x[2], (0, 0), (8, 8)))

    out = floats(8, 8)
    assert_says(fault(copy_tile, 1, floats(2, 8, 8), out), "x[2, :, :] is out of range")
    with jm.emulate("sm_80"):
        copy_tile[1](floats(2, 8, 8), out)
    assert not out.any()


def test_only_the_lanes_that_make_an_access_count():
    @jm.kernel(subgroups=2)
    def shift(x, out, limit):
        for i in jm.parallel(100):
            if i < limit:
                out[i] = x[i + 1]

    check(shift, 1, floats(50), floats(100), 49)
    error = fault(shift, 1, floats(50), floats(100), 50)
    assert_says(error, "x[50]", "iteration 49 in sub-group 1")
    assert line_of(error) == "out[i] = x[i + 1]"


# Shared memory


@pytest.mark.parametrize("target", ["cpu", "sm_75"])
def test_unwritten_shared_memory(target):
    @jm.kernel(subgroups=2)
    def read_all(out, written):
        tile = jm.shared((8, 8), jm.float32)
        for i in jm.parallel(written):
            tile[i // 8, i % 8] = 1
        jm.barrier()
        jm.store(out[jm.subgroup_id()], (0, 0), jm.load(tile.T, (0, 0), (8, 8)))

    check(read_all, 1, floats(2, 8, 8), 64, target=target)
    assert_says(fault(read_all, 1, floats(2, 8, 8), 61, target=target), "tile[7, 5]", "unwritten")


def test_a_work_group_does_not_inherit_shared_memory():
    @jm.kernel
    def inherit(out):
        cell = jm.shared(1, jm.float32)
        if jm.group_id(0) == 0:
            cell[0] = 1
        out[jm.group_id(0)] = cell[0]

    assert_says(fault(inherit, 2, floats(2)), "unwritten", "work-group 1")


@jm.kernel(subgroups=2)
def pass_on(out, writer, skip: jm.Const):
    cell = jm.shared(4, jm.float32)
    for turn in range(2):
        if jm.subgroup_id() == writer:
            cell[3] = turn + 5
        if skip != "before":
            jm.barrier()
        if jm.subgroup_id() != writer:
            out[turn] = cell[3]
        if skip != "after":
            jm.barrier()


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize("skip", ["before", "after"])
def test_a_missing_barrier_is_found_whoever_runs_first(writer, skip):
    out = floats(2)
    check(pass_on, 1, out, writer, None)
    assert out.tolist() == [5, 6]
    assert_says(
        fault(pass_on, 1, out, writer, skip),
        "race on cell[3]",
        f"write by sub-group {writer}",
        f"read by sub-group {1 - writer}",
        "cell[3] = turn + 5",
        "out[turn] = cell[3]",
    )


def test_parallel_implies_no_barrier():
    def reverse(out, wait: jm.Const):
        row = jm.shared(64, jm.float32)
        for i in jm.parallel(64):
            row[i] = i
        if wait:
            jm.barrier()
        for i in jm.parallel(64):
            out[i] = row[63 - i]

    out = floats(64)
    assert_says(fault(jm.kernel(subgroups=2)(reverse), 1, out, False), "race on row[")
    check(jm.kernel(subgroups=2)(reverse), 1, out, True)
    check(jm.kernel(reverse), 1, out, False)  # one sub-group's operations are in program order
    assert out.tolist() == list(range(63, -1, -1))


def test_which_sub_group_runs_an_iteration_cannot_be_relied_on():
    @jm.kernel(subgroups=2)
    def read_own(out):
        cell = jm.shared(1, jm.float32)
        for i in jm.parallel(1):
            cell[i] = 1
        if jm.subgroup_id() == 0:
            out[0] = cell[0]

    assert_says(fault(read_own, 1, floats(1)), "race on cell[0]")


# Lanes


@pytest.mark.parametrize("count", [64, 70_000])
def test_iterations_race_with_each_other(count):
    @jm.kernel
    def double(x, places):
        for i in jm.parallel(places.shape[0]):
            x[places[i]] = 2 * x[places[i]]

    places = np.arange(count)
    check(double, 1, floats(count), places)
    places[-1] = 9
    assert_says(fault(double, 1, floats(count), places), "race on x[9]")


def test_elements_race_with_each_other():
    @jm.kernel
    def last_of_row(x, out):
        def keep(value, row, col):
            if row == 2 and col >= 6:
                out[row] = value
            return value

        jm.apply(keep, jm.load(x, (0, 0), (8, 8)), coords=True)

    assert_says(fault(last_of_row, 1, floats(8, 8), floats(8)), "race on out[2]", "(2, 6)", "(2, 7)")


def test_atomics_race_only_with_plain_accesses():
    @jm.kernel(subgroups=2)
    def count(total, tickets, peek: jm.Const):
        for i in jm.parallel(100):
            tickets[jm.group_id(0), i] = jm.atomic_add(total, i % 2, 1)
            if peek and i == 7:
                tickets[jm.group_id(0), i] = total[1]

    total, tickets = np.zeros(2, np.int32), np.zeros((3, 100), np.int32)
    check(count, 3, total, tickets, False)
    assert total.tolist() == [150, 150]
    assert sorted(tickets[:, ::2].flat) == list(range(150))
    assert_says(fault(count, 1, total, tickets, True), "race on total[1]", "atomic", "read")


def test_lanes_may_choose_different_arrays():
    @jm.kernel
    def deal(x, evens, odds):
        for i in jm.parallel(x.shape[0]):
            pile = evens if i % 2 == 0 else odds
            pile[i // 2] = x[i] + pile.shape[0]

    evens, odds = floats(5), floats(4)
    check(deal, 1, floats(9), evens, odds)
    assert (evens.tolist(), odds.tolist()) == ([5, 7, 9, 11, 13], [5, 7, 9, 11])
    assert_says(fault(deal, 1, floats(10), evens, odds), "odds[4]", "iteration 9")


# Global memory


@jm.kernel
def move_tiles(x, out, step):
    top = step * jm.group_id(0)
    jm.store(out, (top, 0), jm.load(x, (top, 0), (8, 8)))


def test_work_groups_race_with_each_other():
    check(move_tiles, 2, floats(16, 8), floats(16, 8), 8)
    error = fault(move_tiles, 2, floats(16, 8), floats(16, 8), 7)
    assert_says(error, "race on out[7, 0]", "work-group 0", "work-group 1")


def test_arguments_that_alias():
    x = floats(17, 16)
    check(move_tiles, 2, x, x, 8)
    check(move_tiles, 2, x[:, ::2], x[::-1, 1::2], 8)  # interleaved, but apart
    assert_says(fault(move_tiles, 2, x[1:], x[:-1], 8), "race on out[8, 0]")
    assert_says(fault(move_tiles, 2, x[:-1], x[1:], 8), "race on x[8, 0]")
    halves = x.view(np.float16)[1:, 1::2]
    assert_says(fault(move_tiles, 2, halves, x, 8), "race on out[8, 0]")


def test_rows_with_a_zero_stride_are_one_row():
    out = np.lib.stride_tricks.as_strided(floats(8), (16, 8), (0, 4))

    @jm.kernel
    def mark_row(out):
        out[8 * jm.group_id(0), 0] = 1

    assert_says(fault(mark_row, 2, out), "race on out[8, 0]")


def test_the_elements_of_one_store_race_if_they_share_memory():
    @jm.kernel
    def ones(out):
        jm.store(out, (0, 0), jm.fill(1, (8, 8), jm.float32))

    def strided(*strides):
        return np.lib.stride_tricks.as_strided(floats(200), (4, 3), strides)

    assert_says(fault(ones, 1, strided(0, 4)), "race on out[0, 0]", "of out[1, 0]", "strides (0, 4)")
    assert_says(fault(ones, 1, strided(8, 4)), "race on out[0, 2]", "of out[1, 0]")
    check(ones, 1, strided(12, 16))  # interleaved, but distinct


def test_a_read_by_any_earlier_work_group_is_remembered():
    @jm.kernel
    def last_resets(x, out):
        out[jm.group_id(0)] = x[0]
        if jm.group_id(0) == 4:
            x[0] = 0

    check(last_resets, 4, floats(1), floats(5))
    assert_says(fault(last_resets, 5, floats(1), floats(5)), "race on x[0]")


def test_sub_groups_race_on_global_memory():
    @jm.kernel(subgroups=2)
    def both_write(out):
        out[0] = 1

    assert_says(fault(both_write, 1, floats(1)), "race on out[0]", "sub-group 0", "sub-group 1")


# Copies


def staged_sum(x, out, ahead: jm.Const, pending: jm.Const, stages: jm.Const):
    tiles = jm.shared((stages, 8, 8), jm.float32)
    total = jm.fill(0, (8, 8), jm.float32)
    for i in range(ahead):
        if i > 0:
            jm.barrier(pending)
        jm.copy(tiles[i], x, (8 * i, 0))
    for i in range(6):
        jm.barrier(pending)
        jm.copy(tiles[(i + ahead) % stages], x, (8 * (i + ahead), 0))
        total += jm.load(tiles[i % stages], (0, 0), (8, 8))
    jm.store(out[jm.subgroup_id()], (0, 0), total)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_pipeline_of_copies_runs_on_arrays_of_any_alignment(backend, rng, offset):
    kernel, out = jm.kernel(subgroups=2)(staged_sum), floats(2, 8, 8)
    x = rng.integers(-9, 9, (45, 12)).astype(np.float32)[:, offset : offset + 8]
    backend.run(kernel, 1, x, out, 2, 1, 3)
    np.testing.assert_array_equal(out[1], sum(np.pad(x, ((0, 3), (0, 0))).reshape(6, 8, 8)))
    assert ("unit=16" in kernel.compile(x, out, 2, 1, 3, target="sm_80").ir) == (offset == 0)


@pytest.mark.parametrize("pending", [-1, 17])
def test_a_barrier_leaves_few_copies_pending(pending):
    with pytest.raises(jm.CompileError, match=f"pending must be from 0 to 16, not {pending}"):
        jm.kernel(staged_sum)[1](floats(48, 8), floats(2, 8, 8), 2, pending, 3)


@pytest.mark.parametrize("subgroups", [1, 2])
def test_a_copy_is_in_flight_until_its_barrier(subgroups):
    kernel, x, out = jm.kernel(subgroups=subgroups)(staged_sum), floats(48, 8), floats(2, 8, 8)
    for ahead in 1, 2, 3:
        check(kernel, 1, x, out, ahead, ahead - 1, ahead + 1)
        np.testing.assert_array_equal(out[0], x.reshape(6, 8, 8).sum(0))
        error = fault(kernel, 1, x, out, ahead, ahead, ahead + 1)
        assert_says(error, "race on tiles[0, 0, 0]", "write by a copy", "total += jm.load")


def test_a_copy_may_not_overwrite_what_is_being_read():
    @jm.kernel(subgroups=2)
    def refill(x, out):
        tile = jm.shared((8, 8), jm.float32)
        for i in range(2):
            jm.copy(tile, x, (8 * i, 0))
            jm.barrier()
            jm.store(out[jm.subgroup_id()], (0, 0), jm.load(tile, (0, 0), (8, 8)))

    error = fault(refill, 1, floats(16, 8), floats(2, 8, 8))
    assert_says(error, "race on tile[0, 0]", "read by sub-group")
    assert line_of(error) == "jm.copy(tile, x, (8 * i, 0))"


def test_the_source_of_a_copy_is_read_until_its_barrier():
    @jm.kernel
    def spoil(x):
        jm.copy(jm.shared((8, 8), jm.float32), x, (0, 0))
        x[1, 2] = 0
        jm.barrier()

    assert_says(fault(spoil, 1, floats(8, 8)), "race on x[1, 2]", "read by a copy")


def test_a_copy_has_the_same_arguments_in_all_sub_groups():
    def one_each(x):
        tiles = jm.shared((2, 8, 8), jm.float32)
        jm.copy(tiles[jm.subgroup_id()], x, (0, 0))

    unchecked = Kernel(one_each, ir.Options(subgroups=2, unchecked=True))
    assert_says(fault(unchecked, 1, floats(8, 8)), "same arguments")


# Deadlocks


def test_polling_ends_when_the_flag_is_set_and_is_a_deadlock_otherwise():
    @jm.kernel(subgroups=2)
    def poll(flag, setter):
        if jm.subgroup_id() == setter:
            jm.atomic_add(flag, 0, 1)
        while jm.atomic_add(flag, 0, 0) == 0:
            pass

    with jm.emulate("sm_80", check=True):
        poll[1](np.zeros(1, np.int32), 1)
        with pytest.raises(jm.KernelFault, match=r"(?s)deadlock.*while jm.atomic_add"):
            poll[1](np.zeros(1, np.int32), 2)


# The promises of the library's own kernels


@pytest.mark.parametrize(
    ("corner", "complaint"), [((8, 4), None), ((9, 4), "out of range"), ((0, 2), "multiple of 16 bytes")]
)
def test_a_trusted_tile_is_inside_and_aligned(corner, complaint):
    def fill_tile(row, col):
        tile = jm.shared((16, 16), jm.float32)
        jm.store(tile.T, (col, row), jm.fill(0, (8, 8), jm.float32))

    check(jm.kernel(fill_tile), 1, *corner)
    unchecked = Kernel(fill_tile, ir.Options(unchecked=True))
    if complaint:
        assert_says(fault(unchecked, 1, *corner), f"tile[{corner[0]}, {corner[1]}]", complaint)
    else:
        check(unchecked, 1, *corner)


def test_a_promise_of_alignment_is_kept():
    @jm.kernel
    def promise(x, out):
        out[0] = aligned(x, 1)[0, 0]

    x, out = floats(4, 24), floats(1)
    x = x[:, -x.ctypes.data % 16 // 4 :]
    for kept in x, x[::-1, 4:], np.broadcast_to(x[0], (3, x.shape[1])):
        check(promise, 1, kept, out)
    for broken in x[:, 1:], x[:, ::2], x.T, np.lib.stride_tricks.as_strided(x, (2, 4), (20, 4)):
        assert_says(fault(promise, 1, broken, out), "x is not aligned along axis 1")
