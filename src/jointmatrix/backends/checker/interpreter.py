"""Steps through a region for one sub-group, and holds the scalar and control-flow operations.

A scalar is a NumPy scalar, or inside `apply` and `parallel` also an array with one value for each lane.
A matrix is a 2-D array that is never changed, and an array is a `View`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import isgeneratorfunction
from typing import Any, TypeVar

import numpy as np

from jointmatrix import ir
from jointmatrix.backends.checker import scalars
from jointmatrix.backends.checker.groups import Lanes, SubGroup, Suspending, Wait
from jointmatrix.backends.checker.memory import EitherView, View
from jointmatrix.backends.checker.races import check_lanes
from jointmatrix.dtypes import float16
from jointmatrix.isa.arithmetic import NAN_MAKERS, has_one_nan

Handler = TypeVar("Handler", bound=Callable[..., Any])

_OPERATIONS: dict[str, tuple[Callable[..., Any], bool]] = {}


def operation(name: str) -> Callable[[Handler], Handler]:
    """Registers `handler(sub, op, *operands)`, which returns None, the one result, or a list of results.

    A handler that may have to wait is a generator.
    """

    def register(handler: Handler) -> Handler:
        _OPERATIONS[name] = handler, isgeneratorfunction(handler)
        return handler

    return register


def run(sub: SubGroup, region: ir.Region, *arguments: Any) -> Suspending[list[Any]]:
    values = sub.values
    values.update(zip(region.params, arguments, strict=True))
    for op in region.ops:
        operands = [values[operand] for operand in op.operands]
        if function := scalars.FUNCTIONS.get(op.name):
            result = function(*operands)
            values[op.results[0]] = computed(sub, result) if op.name in NAN_MAKERS else result
            continue
        handler, suspends = _OPERATIONS[op.name]
        results = handler(sub, op, *operands)
        if suspends:
            results = yield from results
        if isinstance(results, list):
            values.update(zip(op.results, results, strict=True))
        elif op.results:
            values[op.results[0]] = results
    return [values[value] for value in region.yields]


def run_lanes(sub: SubGroup, lanes: Lanes, region: ir.Region, *arguments: Any) -> Suspending[list[Any]]:
    sub.lanes = lanes
    results = yield from run(sub, region, *arguments)
    sub.lanes = None
    for shadow, log in lanes.logs.items():
        check_lanes(shadow, log, lanes.describe)
    return results


# Scalars


def computed(sub: SubGroup, x: Any) -> Any:
    """A result of arithmetic, with the chip's NaN."""
    return scalars.canonical(x) if x.dtype.kind == "f" and has_one_nan(sub.cluster.program.target) else x


@operation("const")
def _const(sub: SubGroup, op: ir.Op) -> Any:
    return op.results[0].type.dtype.numpy.type(op.attrs["value"])


@operation("cast")
def _cast(sub: SubGroup, op: ir.Op, x: Any) -> Any:
    result = scalars.cast(x, op.results[0].type.dtype)
    return computed(sub, result) if float16.numpy in (x.dtype, result.dtype) else result


@operation("bitcast")
def _bitcast(sub: SubGroup, op: ir.Op, x: Any) -> Any:
    return x.view(op.results[0].type.dtype.numpy)


@operation("group_id")
def _group_id(sub: SubGroup, op: ir.Op) -> Any:
    return np.int64(sub.group.position[op.attrs["axis"]])


@operation("group_count")
def _group_count(sub: SubGroup, op: ir.Op) -> Any:
    return np.int64(sub.cluster.grid[op.attrs["axis"]])


@operation("subgroup_id")
def _subgroup_id(sub: SubGroup, op: ir.Op) -> Any:
    return np.int64(sub.index)


# Control flow


def anywhere(sub: SubGroup, condition: Any) -> bool:
    """Whether the condition holds, in some lane that is running."""
    if sub.lanes and isinstance(condition, np.ndarray):
        return bool((sub.lanes.mask & condition).any())
    return bool(condition)


@contextmanager
def only(sub: SubGroup, condition: Any) -> Iterator[None]:
    """Stops the lanes in which the condition does not hold."""
    if not (lanes := sub.lanes):
        yield
        return
    outer = lanes.mask
    lanes.mask = outer & condition
    yield
    lanes.mask = outer


def merge(condition: Any, chosen: Any, other: Any) -> Any:
    if chosen is other:
        return chosen
    if isinstance(condition, np.ndarray) and isinstance(chosen, View | EitherView):
        return EitherView(condition, chosen, other)
    return scalars.select(condition, chosen, other)


class Stopped(Exception):
    """An assertion has failed, and is in the log."""


@operation("stop")
def _stop(sub: SubGroup, op: ir.Op) -> None:
    raise Stopped


@operation("if")
def _if(sub: SubGroup, op: ir.Op, condition: Any) -> Suspending[list[Any]]:
    then, otherwise = op.regions
    if not anywhere(sub, condition):
        return (yield from run(sub, otherwise))
    if not anywhere(sub, ~condition):
        return (yield from run(sub, then))
    with only(sub, condition):
        chosen = yield from run(sub, then)
    with only(sub, ~condition):
        others = yield from run(sub, otherwise)
    return [merge(condition, x, y) for x, y in zip(chosen, others)]


@operation("for")
def _for(sub: SubGroup, op: ir.Op, i: Any, stop: Any, step: Any, *initial: Any) -> Suspending[list[Any]]:
    carried = list(initial)
    if not any(isinstance(bound, np.ndarray) for bound in (i, stop, step)):
        for turn in range(i, stop, step) if step else ():
            carried = yield from run(sub, op.regions[0], np.int64(turn), *carried)
        return carried
    going = step != 0
    while anywhere(sub, going := going & scalars.select(step > 0, i < stop, i > stop)):
        with only(sub, going):
            results = yield from run(sub, op.regions[0], i, *carried)
        carried = [merge(going, new, old) for new, old in zip(results, carried)]
        going = going & ((i + step > i) == (step > 0))  # a step out of int64 has passed `stop`
        i = i + step
    return carried


@operation("while")
def _while(sub: SubGroup, op: ir.Op, going: Any, *initial: Any) -> Suspending[list[Any]]:
    cluster, carried = sub.cluster, list(initial)
    while anywhere(sub, going):
        changes, before = cluster.changes, [going, *carried]
        with only(sub, going):
            again, *results = yield from run(sub, op.regions[0], *carried)
        carried = [merge(going, new, old) for new, old in zip(results, carried)]
        going = going & again
        # The loop may be polling memory, so others get a turn. If nothing changed, only they can end it.
        stuck = cluster.changes == changes and _same(before, [going, *carried])
        yield Wait(lambda: not stuck or cluster.changes != changes, "in a loop that cannot end", op.location)
    return carried


def _same(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return all(
        x is y or (isinstance(x, np.generic | np.ndarray) and x.tobytes() == np.asarray(y).tobytes())
        for x, y in zip(before, after)
    )
