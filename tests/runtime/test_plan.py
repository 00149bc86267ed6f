"""A plan is recorded once, and is right for every call that has its key."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jointmatrix as jm
from jointmatrix.arrays.libraries import as_view
from jointmatrix.frontend.capture import Captured
from jointmatrix.runtime import plan as plans
from jointmatrix.runtime.plan import PlannedCall

pytestmark = pytest.mark.usefixtures("fresh_plans")


@jm.kernel
def mapped(target, source, function, added):
    for i in jm.parallel(target.shape[0]):
        target[i] = function(source[i]) + added


def view(array):
    return as_view(array, "x")


def rest(x):
    """`x[1:]`"""
    geometry = x.geometry._replace(shape=(x.geometry.shape[0] - 1,))
    return x._replace(address=x.address + x.geometry.strides[0], geometry=geometry)


def chain(plan, x, first, second):
    between = plan.scratch(x.geometry.shape, jm.int64)
    plan.launch(mapped, 1, between, x, first, 1)
    plan.launch(mapped, 1, plan.result(rest(x).geometry.shape, jm.int64), rest(between), second, 2)


def run_chain(x, factor, table):
    def scaled(v):
        return v * factor

    hooks = Captured(scaled, "first"), Captured(lambda v: scaled(v) + table[0], "second")
    return PlannedCall(chain, view(x), *hooks).run()


def test_a_replay_has_the_calls_own_arrays_and_numbers():
    def is_right(i):
        x, table = np.arange(8) + i, np.array([7 * i])
        return (run_chain(x, i - 3, table) == (x[1:] * (i - 3) + 1) * (i - 3) + 7 * i + 2).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(40)))
    assert len(plans.PLANS) == 1


def test_a_plan_holds_no_array():
    x, table = np.arange(8), np.array([1])
    arrays = [weakref.ref(z) for z in (x, table, run_chain(x, 2, table))]
    del x, table
    assert len(plans.PLANS) == 1 and [array() for array in arrays] == [None] * 3


def test_alignment_and_overlap_are_part_of_the_key():
    def record(plan, x, out):
        return x.address % 16, out.overlaps(x) and out.address - x.address

    memory = np.zeros(64, np.int64)
    for x, out, gap in (0, 16, False), (1, 16, False), (0, 2, 16), (2, 0, -16), (10, 12, 16), (10, 30, False):
        source, target = view(memory[x:][:8]), view(memory[out:][:8])
        assert PlannedCall(record, source, target, written=[target]).plan.notes == (source.address % 16, gap)
    assert len(plans.PLANS) == 4


def test_constants_that_only_compare_equal_have_their_own_plans():
    for constant in 0, 0.0, -0.0, False:
        assert repr(PlannedCall(record_constant, view(np.zeros(1)), constant).plan.notes) == repr(constant)


def record_constant(plan, x, constant):
    return constant


def test_each_call_is_checked_before_its_launches():
    def record(plan, out, number):
        def check(given):
            if given.value < 0:
                raise ValueError("negative")

        plan.check(number, check)
        plan.launch(mapped, 1, out, out, lambda v: v, number)

    out = view(array := np.zeros(2, np.int64))
    PlannedCall(record, out, Captured(5, "number"), written=[out]).run()
    with pytest.raises(ValueError, match="negative"):
        PlannedCall(record, out, Captured(-1, "number"), written=[out]).run()
    assert array.tolist() == [5, 5]


def test_what_a_replay_would_get_wrong_is_refused():
    x, other = view(np.zeros(2, np.int64)), np.zeros(2, np.int64)
    with pytest.raises(ValueError, match="read-only"):
        PlannedCall(lambda plan, x: plan.launch(mapped, 1, x, x, lambda v: v, 0), x)
    with pytest.raises(TypeError, match="no argument or allocation"):
        PlannedCall(lambda plan, x: plan.launch(mapped, 1, other, x, lambda v: v, 0), x)
