"""A hook's IR on its own, and what can be worked out from it before a launch."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from jointmatrix import ir
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, wrap
from jointmatrix.errors import Location
from jointmatrix.frontend import entry, operators
from jointmatrix.frontend.capture import Capture, Key
from jointmatrix.frontend.tracing import emit_effect, intrinsic
from jointmatrix.isa.targets import CPU
from jointmatrix.ops.common import hooks

Known = dict[ir.Value, Any]  # the values that have been worked out, as Python numbers

_CHOICES = ("if", "select")
_BINARY = ("add", "sub", "mul", "min", "max", "floordiv", "mod", "shl", "shr", "and", "or", "xor")
_AS_IN_PYTHON = ("lt", "le", "eq", "ne", "neg", "abs")


@intrinsic
def _call(hook: Any, dtype: DType, count: int) -> None:
    arguments = hooks.arguments(dtype, count)
    result = hooks.call_pure(hook, *arguments)
    emit_effect("hook", result if isinstance(result, ir.Value) else arguments[0], *arguments)


def _kernel(hook: Any, dtype: DType, count: int) -> None:
    _call(hook, dtype, count)


def _inner_first(region: ir.Region) -> Iterator[ir.Op]:
    for op in region.ops:
        for inner in op.regions:
            yield from _inner_first(inner)
        yield op


def _inputs(op: ir.Op) -> list[ir.Value]:
    return [*op.operands, *(value for region in op.regions for value in region.yields)]


def in_hook(location: Location | None) -> Location | None:
    """Without the call from this file."""
    return location._replace(caller=in_hook(location.caller)) if location and location.caller else None


class Trace:
    """The parameters are what the hook captures, in the order of a `Capture` of it."""

    def __init__(self, hook: Key, names: Sequence[str], dtype: DType, count: int) -> None:
        kernel, *constants = (Capture().freeze(x, "", vary=False) for x in (_kernel, dtype, count))
        arguments = dict(zip(("hook", "dtype", "count"), (hook, *constants)))
        program = entry.build(kernel, arguments, names, CPU, ir.Options())
        *self.ops, end = _inner_first(program.body)
        self.result, self.element, *self.coordinates = end.operands
        self.params, self.names = program.body.params, dict(zip(program.body.params, program.names))
        self.makers = {value: op for op in self.ops for value in op.results}
        # Of each view of a captured array: that parameter, and which of its axes the view has.
        self.arrays = {x: (x, (*range(x.type.ndim),)) for x in self.params if isinstance(x.type, ir.Global)}
        self.captured = [*self.arrays]
        for op in self.ops:
            if op.name in ("index", "transpose") and op.operands[0] in self.arrays:
                param, axes = self.arrays[op.operands[0]]
                rest = tuple(x for i, x in enumerate(axes) if i != op.attrs.get("axis", 0))
                self.arrays[op.results[0]] = param, rest if op.name == "index" else axes[::-1]

    def arms(self, value: ir.Value) -> list[ir.Value]:
        """The two values between which a branch chooses this one; or none."""
        op = self.makers.get(value)
        if op is None or op.name not in _CHOICES:
            return []
        return [region.yields[op.results.index(value)] for region in op.regions] or op.operands[1:]

    def sources(self, *values: ir.Value) -> set[ir.Value]:
        """The values, and all that they are computed from."""
        found = set(values)
        for op in reversed(self.ops):
            if not found.isdisjoint(op.results):
                found.update(_inputs(op))
        return found

    def ops_for(self, *values: ir.Value) -> list[ir.Op]:
        needed = self.sources(*values)
        return [op for op in self.ops if not needed.isdisjoint(op.results)]

    def evaluate(self, ops: Iterable[ir.Op], given: Known, views: Sequence[View]) -> Known:
        """What follows from `given` and the arrays' sizes. No array is read."""
        known = dict(given)
        for op in ops:
            if op.name in _CHOICES and op.operands[0] in known:
                chosen = {value: self.arms(value)[not known[op.operands[0]]] for value in op.results}
                known.update((value, known[arm]) for value, arm in chosen.items() if arm in known)
            elif op.name == "size" and op.operands[0] in self.arrays:
                param, axes = self.arrays[op.operands[0]]
                known[op.results[0]] = self.view(param, views).geometry.shape[axes[op.attrs["axis"]]]
            elif all(x in known for x in op.operands):
                number = _fold(op, [known[x] for x in op.operands])
                if number is not None:
                    known[op.results[0]] = number
        return known

    def view(self, param: ir.Value, views: Sequence[View]) -> View:
        return views[self.captured.index(param)]

    def used(self, given: Known, views: Sequence[View]) -> set[ir.Value]:
        """The values that the result may depend on.

        A branch that is left undecided may go either way, unless it tests a coordinate that is given: then
        it is taken to guard both arms.
        """
        known, found = self.evaluate(self.ops, given, views), {self.result}
        tested = given.keys() & self.coordinates
        for op in reversed(self.ops):
            if found.isdisjoint(op.results):
                continue
            tests = op.operands[: 3 if op.name == "for" else int(op.name in (*_CHOICES, "while"))]
            found.update(tests)
            if op.name in _CHOICES and tests[0] in known:
                found.update([self.arms(x)[not known[tests[0]]] for x in op.results if x in found])
            elif not (tests and tested and tested & self.sources(*tests)):
                found.update(_inputs(op))
        return found


traced = lru_cache(maxsize=hooks.KEPT)(Trace)


def _fold(op: ir.Op, operands: list[Any]) -> Any:
    """None for what is left to the device: all that rounds or reads memory."""
    if op.name == "const":
        return op.attrs["value"]
    if op.name in _AS_IN_PYTHON:
        number = getattr(operator, op.name)(*operands)
    elif any(isinstance(x, float) for x in operands):
        return None
    elif op.name in _BINARY:
        number = operators.binary(op.name, *operands)
    elif op.name == "cast" and not op.results[0].type.dtype.is_float:
        (number,) = operands
    else:
        return None
    dtype = op.results[0].type.dtype
    return wrap(number, dtype) if dtype.is_integer else number
