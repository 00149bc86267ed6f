"""Loops, branches and helper functions. Where it can, a test runs the same source in Python as well."""

import numpy as np
from support import assert_same, poisoned, whole_numbers

import jointmatrix as jm


def check_against_python(backend, function, cases):
    """`function` takes three integers and gives a tuple of them."""

    @jm.kernel
    def run(cases, out):
        t = jm.group_id(0)
        for i, result in enumerate(function(cases[t, 0], cases[t, 1], cases[t, 2])):
            out[t, i] = result

    expected = np.array([function(*case) for case in cases], np.int64)
    out = poisoned(expected.shape, np.int64)
    backend.run(run, len(cases), np.array(cases), out)
    assert_same(out, expected, "[case, result]")


def test_ranges(backend):
    def walk(start, stop, step):
        count, total, last = 0, 0, -1
        for i in range(start, stop, step):
            count += 1
            total ^= i
            last = i
        down = 0
        for i in range(count, 0, -2):
            for j in range(i):
                down += j
        return count, total, last, down

    top = 2**63 - 1
    cases = [(0, 10, 1), (3, 10, 4), (10, 0, -3), (5, 5, 1), (7, 2, 1), (2, 7, -1), (-9, -2, 2)]
    check_against_python(backend, walk, [*cases, (top - 5, top, 4), (-top, top, 2**62), (5 - top, -top, -4)])


def test_while_loops_and_swaps(backend):
    def numbers(x, y, n):
        a, b = x, y
        while b != 0:
            a, b = b, a % b
        low, high, turns = 0, 1, 0
        while turns < n and high < 1000:
            low, high = high, low + high
            turns += 1
        return a, low, high, turns

    check_against_python(backend, numbers, [(12, 18, 0), (7, 0, 5), (-35, 21, 40), (2**40, 6**12, 1)])


def test_branches_and_boolean_operators(backend):
    def choose(x, y, z):
        if x < y < z:
            kind = 1
        elif x > y and not y > z:
            kind = 2
            if z == 0 or x == 1:
                kind += 10
        else:
            kind = 3
        low, high = (x, y) if x < y else (y, x)
        return kind, low, high, x and y, x or y, min(x, y, z), max(x, 0, z), x == y != z

    check_against_python(backend, choose, [(x, y, z) for x in (-1, 0, 1) for y in (-1, 0, 2) for z in (0, 3)])


def test_helpers_with_early_returns_defaults_and_closures(backend):
    def sign(x):
        if x < 0:
            return -1
        if x > 0:
            if x > 100:
                return 2
            x = 1
        return x

    def scaled(x, by=2, *, plus=0):
        return x * by + plus

    def total(*values):
        result = 0
        for value in values:
            result += value
        return result

    def power(x, n):
        return 1 if n == 0 else x * power(x, n - 1)

    def calls(x, y, z):
        def shifted(value):
            return value + z

        twice = lambda f, value: f(f(value))  # noqa: E731
        return sign(x), scaled(x), scaled(x, plus=y, by=z), total(x, *(y, z)), power(x, 3), twice(shifted, y)

    check_against_python(backend, calls, [(-5, 1, 2), (0, 3, 4), (7, -2, 0), (101, 0, -1)])


def test_lists_are_carried_through_loops_and_branches(backend):
    def rotate(x, y, n):
        ring = [x, y, x + y]
        for i in range(n):
            ring = [ring[-1], *ring[:-1]]
            if i % 3 == 0:
                ring[1] += i
        return (*[2 * value for value in ring], len(ring))

    check_against_python(backend, rotate, [(1, 2, 0), (1, 2, 1), (5, -7, 8)])


def test_only_the_side_that_is_taken_has_effects(backend):
    @jm.kernel
    def effects(flags, calls):
        t = jm.group_id(0)

        def called(which):
            return jm.atomic_add(calls, (t, which), 1) >= 0

        calls[t, 4] = (flags[t] and called(0)) + 0
        calls[t, 5] = (flags[t] or called(1)) + 0
        calls[t, 6] = called(2) if flags[t] else called(3)
        if flags[t]:
            return
        calls[t, 7] = 1

    calls = np.zeros((2, 8), np.int32)
    backend.run(effects, 2, np.array([False, True]), calls)
    assert_same(calls, [[0, 1, 0, 1, 0, 1, 1, 1], [1, 0, 1, 0, 1, 1, 1, 0]])


def test_matrices_are_carried_through_loops_and_branches(backend, rng):
    @jm.kernel
    def accumulate(a, b, steps, out):
        t = jm.group_id(0)
        sums = [jm.fill(0, (16, 8), jm.float32) for _ in range(2)]
        x = jm.load(a, (0, 0), (16, 16), use="a")
        for step in range(steps[t]):
            y = jm.load(b[step], (0, 0), (16, 8), use="b")
            if step % 3 == 2:
                x = -x
            else:
                sums[0] = jm.mad(x, y, sums[0])
            sums[0], sums[1] = sums[1], sums[0]
        for i, total in enumerate(sums):
            jm.store(out[t, i], (0, 0), total if t != 1 else total + 1)

    a, b = whole_numbers(rng, (16, 16), np.float16), whole_numbers(rng, (7, 16, 8), np.float16)
    steps, out = np.array([0, 1, 4, 7]), poisoned((4, 2, 16, 8), np.float32)
    backend.run(accumulate, 4, a, b, steps, out)
    for t, count in enumerate(steps):
        x, sums = a.astype(int), [0, 0]
        for step in range(count):
            if step % 3 == 2:
                x = -x
            else:
                sums[0] = sums[0] + x @ b[step].astype(int)
            sums.reverse()
        for i, total in enumerate(sums):
            assert_same(out[t, i], total + (t == 1), f"sum {i} after {count} steps")


def test_arrays_may_be_chosen_and_swapped(backend, rng):
    @jm.kernel
    def ping_pong(x, y, steps):
        source, target = x, y
        for _ in range(steps):
            jm.store(target, (0, 0), jm.load(source, (0, 0), (8, 16)) + 1)
            source, target = target, source
        last = x if steps % 2 == 0 else y
        last[0, 0] = last.shape[1]

    start = whole_numbers(rng, (8, 12), np.int32)
    x, y = start.copy(), poisoned((8, 13), np.int32, "column-major")
    backend.run(ping_pong, 1, x, y, 3)
    assert_same(x, start + 2, "the first array")
    expected = np.pad(start + 3, ((0, 0), (0, 1)), constant_values=1)
    expected[0, 0] = 13
    assert_same(y, expected, "the second array")


def test_views_and_attributes(backend, rng):
    @jm.kernel
    def look(x, single, out):
        planes, rows, cols = x.shape
        matrix = jm.load(x[1], (0, 0), (8, 16))
        found = (
            planes,
            rows,
            cols,
            x[2].T.shape[0],
            x.shape[-2],
            x[1][2, 3],
            x[1, 2][3],
            x[1].T[3, 2],
            x.T[3, 2, 1],
        )
        for i, value in enumerate((*found, matrix.shape[1], matrix.dtype == jm.int16, single[()])):
            out[i] = value
        jm.store(x[0], (0, 0), matrix.T)

    x, out = whole_numbers(rng, (3, 4, 5), np.int16, 1000), poisoned(12, np.int64)
    backend.run(look, 1, x, np.array(77), out)
    assert_same(out, [3, 4, 5, 5, 4, *[x[1, 2, 3]] * 4, 16, 1, 77])
    assert_same(x[0], np.pad(x[1].T, (0, 1))[:4, :5], "the transposed matrix")
