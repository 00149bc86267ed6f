"""The built-in functions of Python that a kernel may call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType, float64, int64, uint64
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, flow, log, matrices, operators, scalars
from jointmatrix.frontend.operators import Range, items
from jointmatrix.frontend.tracing import constant_int


def _range(first: Any, stop: Any = None, step: Any = 1, /) -> Range:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    if step == 0:
        raise CompileError("the step of a range must not be 0")
    return Range(*(x if type(x) is int else scalars.index(x, "a range's bound") for x in bounds))


def _extreme(name: str, first: Any, /, *more: Any) -> Any:
    return reduce(partial(operators.binary, name), [first, *more] if more else items(first))


def _number(kind: type, dtype: DType, x: Any, /) -> Any:
    if isinstance(x, int | float | str):
        return kind(x)
    if kind is int and isinstance(x, ir.Value) and x.type == ir.Scalar(uint64, weak=True):
        return x
    return matrices.elementwise(lambda element: scalars.convert(element, dtype, weak=True), x)


def _enumerate(x: Any, start: Any = 0) -> tuple[Any, ...]:
    return tuple(enumerate(items(x), constant_int(start, "start")))


BUILTINS: dict[Any, Callable[..., Any]] = {
    abs: partial(operators.unary, "abs"),
    bool: scalars.truth,
    divmod: lambda x, y: (operators.binary("floordiv", x, y), operators.binary("mod", x, y)),
    enumerate: _enumerate,
    float: partial(_number, float, float64),
    int: partial(_number, int, int64),
    len: lambda x: operators.attribute(x, "shape")[0] if arrays.is_indexable(x) else len(items(x)),
    list: lambda x=(): flow.List(items(x)),
    max: partial(_extreme, "max"),
    min: partial(_extreme, "min"),
    print: log.print_,
    range: _range,
    reversed: lambda x: tuple(items(x)[::-1]),
    sum: lambda x, start=0: reduce(partial(operators.binary, "add"), items(x), start),
    tuple: lambda x=(): tuple(items(x)),
    zip: lambda *sequences: tuple(zip(*map(items, sequences))),
}
