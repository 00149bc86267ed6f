"""`break` and `continue`. Python itself runs the scalar kernels, to give what is expected."""

import itertools

import numpy as np
import pytest
from support import assert_same, poisoned, whole_numbers

import jointmatrix as jm


def search(x, n):
    i = total = -1
    for i in range(n):
        if x[i] == 2:
            continue
        y = x[i] * 3
        if y > 14:
            break
        total += y
    return 100 * total + i


def nested(x, n):
    total = 0
    for i in range(n, 0, -2):
        for j in range(4):
            if x[i] > 1:
                if x[j] == i:
                    break
                elif x[j] > 4:
                    continue
                total += 1000
            total += j
        if total % 5 == 4:
            break
        else:
            y = total + i
        total = y
    return total


def endless(x, n):
    i = total = 0
    while True:
        i += 1
        if i >= n:
            break
        if x[i] & 1:
            continue
        total += x[i]
    while x[i] != 3:  # after the break, this would read past the array
        i += 1
        if i == 8:
            break
    return 100 * total + i


def unrolled(x, n):
    total, weights, last = 0, [1, 10, 100, 1000], 0
    for last in range(4):
        if x[last] == n:
            break
        if last == 1:
            continue
        total += weights[last] * x[last]
    for weight in weights:
        if weight == 100:
            break
        total += weight
    return 10 * total + last


def returning(x, n):
    for i in (0, 1, 2, 3, 4, 5, 6, 7) * 3:
        if x[i] == n:
            return i
        if x[i] == 5:
            break
    return -1


LOOPS = search, nested, endless, unrolled, returning


def test_each_lane_takes_its_own_path(backend, rng):
    @jm.kernel
    def kernel(x, out):
        for case in jm.parallel(x.shape[0]):
            if case == 3:
                continue
            for f, function in enumerate(LOOPS):
                out[case, f] = function(x[case], case % 8)

    x, out = rng.integers(0, 7, (96, 8)), np.zeros((96, len(LOOPS)), np.int64)
    backend.run(kernel, 1, x, out)
    assert_same(out, [[f(row, i % 8) * (i != 3) for f in LOOPS] for i, row in enumerate(x)])


def test_a_range_that_may_break_has_pythons_turns():
    @jm.kernel
    def kernel(start, stop, step, out):
        count = 0
        for i in range(start, stop, step):
            out[count] = i
            count = count + 1
            if count == 4:
                break

    ends = -(2**63), -(2**63) + 1, -3, 0, 2, 2**63 - 2, 2**63 - 1
    for bounds in itertools.product(ends, ends, (*ends, 1, -1)):
        kernel[1](*bounds, out := np.full(4, 77))
        turns = [*range(*bounds)[:4]] if bounds[2] else []
        assert out.tolist() == turns + [77] * (4 - len(turns)), bounds


@jm.kernel(scope="work_group")
def product(x, w, skip, out, may_break: jm.Const):
    for row, col in jm.tiles(out.shape, (64, 64)):
        if row == 64 and col == 0:
            continue
        acc = jm.fill(0, (64, 64), jm.float32)
        for k in range(0, x.shape[1], 64):
            if skip[k // 64]:
                continue
            a = jm.load(x, (row, k), (64, 64), use="a")
            acc = jm.mad(a, jm.load(w, (k, col), (64, 64), use="b"), acc)
            if may_break and k >= 2 * row + col:
                break
        jm.store(out, (row, col), acc)


@pytest.mark.parametrize("may_break", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_a_pipelined_product(backend, rng, may_break):
    x, w = whole_numbers(rng, (192, 448), np.float16), whole_numbers(rng, (448, 128), np.float16)
    skip, out = np.array([0, 1, 0, 0, 1, 0, 0], np.int32), poisoned((192, 128), np.float32)
    expected = out.copy()
    for row, col in {*itertools.product((0, 64, 128), (0, 64))} - {(64, 0)}:
        steps = [k for k in range(0, 448, 64) if not skip[k // 64]]
        steps = [k for k, before in zip(steps, [-1, *steps]) if not may_break or before < 2 * row + col]
        parts = (
            x[row : row + 64, k : k + 64].astype(np.float32) @ w[k : k + 64, col : col + 64] for k in steps
        )
        expected[row : row + 64, col : col + 64] = sum(parts)
    backend.run(product, 2, x, w, skip, out, may_break)
    assert_same(out, expected)


@pytest.mark.parametrize("may_break", [True, False])
def test_only_a_break_that_is_compiled_makes_a_while_and_both_keep_tma(may_break):
    x, out = np.ones((256, 256), np.float16), np.ones((256, 256), np.float32)
    compiled = product.compile(x, x, np.zeros(4, np.int32), out, may_break, target="sm_90")
    assert ("while" in compiled.ir) == may_break
    assert [load.path[:3] for load in compiled.report.loads] == ["TMA", "TMA"]


def test_a_barrier_cannot_follow_a_break_that_only_some_sub_groups_take():
    @jm.kernel(subgroups=2)
    def kernel(n):
        for i in range(n):
            jm.barrier()
            if i == jm.subgroup_id():
                break

    with pytest.raises(jm.CompileError, match="barrier needs the whole work-group"):
        kernel[1](3)
