"""`print`, `assert` and f-strings. They become ordinary writes to the log of `ir/messages.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import float64, int64, uint64
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, flow, matrices, scalars
from jointmatrix.frontend.compound import Compound
from jointmatrix.frontend.tracing import current, describe, emit, emit_effect
from jointmatrix.ir.messages import FAILED, HEADER_WORDS, USED, Field, FString, Message, Replacement, filled


def _template(x: Any, values: list[ir.Value]) -> object:
    """`x` with a `Field` for each run-time value, which is added to `values`."""
    if arrays.is_array(x) or isinstance(x, Compound):
        raise CompileError(f"{describe(x)} cannot be printed; print an element, or a tile from jm.load")
    match x:
        case ir.Value():
            values.append(x)
            return Field(x.type.dtype, x.type.shape if matrices.is_matrix(x) else ())
        case Replacement():
            return replace(x, value=_template(x.value, values))
        case FString():
            return FString(tuple(_template(part, values) for part in x.parts))
        case tuple() | list():
            items = [_template(flow.usable(item, "an item"), values) for item in x]
            return items if isinstance(x, list) else tuple(items)
    return x


def text(parts: Sequence[object]) -> object:
    """An f-string, which is a plain one if it has no run-time value."""
    values: list[ir.Value] = []
    sample = filled(_template(FString((*parts,)), values), repeat(0))  # a bad format fails now
    return FString((*parts,)) if values else sample


def _word(x: ir.Value) -> ir.Value:
    if x.type.dtype.is_float:
        return scalars.bitcast(scalars.convert(x, float64), uint64)
    return scalars.convert(x, uint64)


def _update(kind: str, place: int, number: int) -> ir.Value:
    log = current().log
    operands = log, scalars.convert(number, uint64), scalars.index(place)
    return emit("atomic", ir.Scalar(uint64), *operands, writes=log, kind=kind)


def _record(parts: Sequence[object], is_assertion: bool) -> None:
    tracer, values, add = current(), list[ir.Value](), partial(scalars.binary, "add")
    template = FString(tuple(_template(part, values) for part in parts))
    sizes = [prod(x.type.shape) if matrices.is_matrix(x) else 1 for x in values]
    tracer.messages.append(Message(template, 1 + sum(sizes), tracer.location, is_assertion))
    number, log = len(tracer.messages), tracer.log
    start = add(scalars.convert(_update("add", USED, 1 + sum(sizes)), int64), HEADER_WORDS)

    def put(first: int, cols: int, x: ir.Value, row: Any = 0, col: Any = 0) -> None:
        at = add(add(start, first), add(scalars.binary("mul", scalars.index(row), cols), col))
        arrays.put(log, at, _word(x))

    def write() -> None:
        arrays.put(log, start, number)
        for i, x in enumerate(values):
            if matrices.is_matrix(x):
                matrices.apply(partial(put, 1 + sum(sizes[:i]), x.type.shape[1]), [x], coords=True)
            else:
                put(1 + sum(sizes[:i]), 1, x)

    flow.branch(scalars.compare("le", add(start, 1 + sum(sizes)), arrays.shape(log)[0]), write, lambda: None)
    if is_assertion:
        _update("max", FAILED, number)


def print_(*items: Any, sep: Any = " ", end: Any = "\n", flush: Any = False) -> None:
    if not all(x is None or isinstance(x, str) for x in (sep, end)):
        raise CompileError("the sep and end of print must be constant strings")
    parts = [part for item in items for part in (" " if sep is None else sep, item)]
    _record([*parts[1:], "\n" if end is None else end], is_assertion=False)


def fail(*message: Any) -> None:
    """What a failed `assert` does."""
    _record(message, is_assertion=True)
    emit_effect("stop", by_lane=bool(current().by_lane))
