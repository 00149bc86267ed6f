"""Python's operators and attributes, on constants and on run-time values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from jointmatrix import ir
from jointmatrix.dtypes import BY_NAME, DType
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, flow, matrices, scalars
from jointmatrix.frontend.compound import Compound
from jointmatrix.frontend.scalars import Number
from jointmatrix.frontend.tracing import NeedsUnrolling, constant, constant_int, current, describe
from jointmatrix.ir.messages import FString
from jointmatrix.isa.instruction import Instruction

MAX_UNROLLED = 1024
_MAX_INTEGER_BITS = 4096
_RUN_TIME = ir.Value, Compound, FString
_FOLD: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_, "or": operator.or_,
    "xor": operator.xor, "min": min, "max": max,
    "floordiv": lambda x, y: x // y if y else 0,
    "mod": lambda x, y: x % y if y else 0,
    "shl": lambda x, y: x << y if 0 <= y < 64 else 0,
    "shr": lambda x, y: x >> (y if y >= 0 else _MAX_INTEGER_BITS),
}  # fmt: skip
_FOLD_FLOATS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
}  # fmt: skip


@dataclass(frozen=True)
class Range:
    start: Any
    stop: Any
    step: Any

    def known(self) -> range | None:
        bounds = self.start, self.stop, self.step
        return None if any(isinstance(bound, ir.Value) for bound in bounds) else range(*bounds)

    def __repr__(self) -> str:
        return "a range"

    def __bool__(self) -> bool:
        raise CompileError("a range is neither true nor false in a kernel; compare its bounds")


@dataclass(frozen=True)
class Parallel:
    count: Any

    def __repr__(self) -> str:
        return "jm.parallel(...)"


class Record:
    """A captured module or object: the attributes that the kernel names."""

    def __init__(self, name: str, attributes: dict[str, Any]) -> None:
        self.__name__, self.attributes = name, attributes


def items(x: Any) -> list[Any]:
    """What iterating over `x` gives, at compile time."""
    if isinstance(x, Range):
        x = range(*(constant(bound, "this range") for bound in (x.start, x.stop, x.step)))
    if not isinstance(x, tuple | list | range):
        raise CompileError(f"cannot iterate over {describe(x)}; only over a range, a tuple or a list")
    if x[MAX_UNROLLED:]:
        raise CompileError(f"more than {MAX_UNROLLED} items cannot be unrolled; use a run-time loop")
    return [flow.usable(item, "an item") for item in x]


def sequence(like: Any, values: Any) -> Any:
    return flow.List(items(values)) if isinstance(like, list) else tuple(items(values))


def binary(name: str, x: Any, y: Any) -> Any:
    if isinstance(x, Number) and isinstance(y, Number):
        whole = isinstance(x, int) and isinstance(y, int)
        if whole and (name in _FOLD or (name == "pow" and y >= 0)):
            bits = int(x).bit_length()
            if max(bits * (y if name == "pow" and bits > 1 else 1), int(y).bit_length()) > _MAX_INTEGER_BITS:
                raise CompileError(f"this integer passes the limit of {_MAX_INTEGER_BITS} bits")
            return x**y if name == "pow" else _FOLD[name](x, y)
        if name in _FOLD_FLOATS:
            with np.errstate(all="ignore"):
                return float(_FOLD_FLOATS[name](float(x), float(y)))
        if name in ("min", "max") and (x < y or y < x):
            return float(_FOLD[name](x, y))
    if name == "add" and isinstance(x, tuple | list) and isinstance(y, tuple | list):
        return sequence(x, [*x, *y])
    if name == "mul" and (isinstance(x, tuple | list) or isinstance(y, tuple | list)):
        x, y = (x, y) if isinstance(x, tuple | list) else (y, x)
        return sequence(x, x * min(constant_int(y, "the number of repeats"), MAX_UNROLLED + 1))
    if name == "pow":
        return _power(x, y)
    in_matrix = matrices.is_matrix(x) or matrices.is_matrix(y)
    return matrices.elementwise(partial(scalars.binary, name, in_matrix=in_matrix), x, y)


def _power(x: Any, exponent: Any) -> Any:
    if constant(exponent, "an exponent") not in range(1, 17):
        raise CompileError(f"** takes a whole exponent from 1 to 16, not {describe(exponent)}; use jm.exp")
    result = x = binary("mul", x, 1.0) if isinstance(exponent, float) else x
    for _ in range(int(exponent) - 1):
        result = binary("mul", result, x)
    return result


def _is_known(x: Any) -> bool:
    return all(map(_is_known, x)) if isinstance(x, tuple | list) else not isinstance(x, _RUN_TIME)


def compare(name: str, x: Any, y: Any) -> Any:
    if name in ("gt", "ge"):
        name, x, y = name.replace("g", "l"), y, x
    if x is not None and y is not None and any(isinstance(z, Record | partial) for z in (x, y)):
        raise CompileError("a kernel sees only an object's attributes, not the object itself; compare those")
    if isinstance(x, DType) or isinstance(y, DType):
        x, y = (BY_NAME.get(z, z) if isinstance(z, str) else z for z in (x, y))
    if name in ("is", "is not"):
        if not any(z is None or isinstance(z, DType) for z in (x, y)) and not _is_known((x, y)):
            raise CompileError("`is` compares with None or a type; use == on numbers")
        return (x is y) == (name == "is")
    if name in ("in", "not in"):
        found: Any = False
        for item in items(y):
            found = binary("or", found, compare("eq", x, item))
        return found if name == "in" else negate(found)
    if name in ("eq", "ne") and isinstance(x, tuple | list) and isinstance(y, tuple | list):
        equal: Any = len(x) == len(y) and isinstance(x, list) == isinstance(y, list)
        for pair in zip(x, y) if equal else ():
            equal = binary("and", equal, compare("eq", *pair))
        return equal if name == "eq" else negate(equal)
    if _is_known((x, y)) or (name in ("eq", "ne") and (x is None or y is None)):
        return getattr(operator, name)(x, y)
    return matrices.elementwise(partial(scalars.compare, name), x, y)


def negate(x: Any) -> Any:
    condition = scalars.truth(x)
    return not condition if isinstance(condition, bool) else scalars.binary("xor", condition, True)


def unary(name: str, x: Any) -> Any:
    if name == "invert" and isinstance(x, bool):
        return not x
    if isinstance(x, int if name == "invert" else Number):
        return getattr(operator, name)(+x)
    return matrices.elementwise(partial(scalars.unary, name), x)


def attribute(x: Any, name: str) -> Any:
    if isinstance(x, ir.Value):
        if name == "dtype":
            return x.type.dtype
        if matrices.is_matrix(x) and name in ("shape", "T"):
            return x.type.shape if name == "shape" else matrices.flip(x)
        if arrays.is_array(x) and name in ("shape", "T", "ndim"):
            return (
                x.type.ndim if name == "ndim" else arrays.shape(x) if name == "shape" else arrays.transpose(x)
            )
    if isinstance(x, Compound):
        return x.attribute(name)
    if isinstance(x, Record) and name in x.attributes:
        return flow.usable(x.attributes[name], f"{x.__name__}.{name}")
    if isinstance(x, flow.List) and name == "append":
        return partial(_append, x)
    if name in getattr(x, "_fields", ()):
        return flow.usable(getattr(x, name), name)
    if isinstance(x, DType | Instruction | Enum) and isinstance(getattr(x, name, None), Number | str | DType):
        return getattr(x, name)
    raise CompileError(f"{describe(x)} has no attribute {name!r} that a kernel can use")


def _append(target: flow.List, item: Any) -> None:
    if target.sealed or target.born < current().region_start:
        raise NeedsUnrolling("a list's length is fixed: it cannot grow in a run-time branch or loop")
    target.append(item)


def _position(container: Any, key: Any) -> int:
    index = constant_int(int(key) if isinstance(key, bool) else key, "an index into a tuple or list")
    if not -len(container) <= index < len(container):
        raise CompileError(f"index {index} is out of range for {len(container)} items")
    return index % len(container)


def get_item(x: Any, key: Any) -> Any:
    if arrays.is_array(x):
        return arrays.get(x, key)
    if isinstance(x, Compound):
        return x.get(key)
    if isinstance(x, tuple | list):
        if isinstance(key, slice):
            parts = key.start, key.stop, key.step
            return sequence(
                x, x[slice(*(i if i is None else constant_int(i, "a slice's bound") for i in parts))]
            )
        return flow.usable(x[_position(x, key)], "this item")
    if isinstance(x, dict):
        if constant(key, "a key") not in x:
            raise CompileError(f"the dictionary has no key {describe(key)}")
        return flow.usable(x[key], repr(key))
    if matrices.is_matrix(x):
        return matrices.part(x, key)
    raise CompileError(f"{describe(x)} cannot be indexed")


def set_item(x: Any, key: Any, value: Any) -> None:
    if arrays.is_array(x):
        arrays.put(x, key, value)
    elif isinstance(x, Compound):
        x.put(key, value)
    elif matrices.is_matrix(x):
        raise CompileError("a matrix cannot be changed; make another with jm.apply(..., coords=True)")
    elif not isinstance(x, flow.List):
        raise CompileError(f"only an array's or a list's items can be assigned, not those of {describe(x)}")
    elif x.sealed:
        raise NeedsUnrolling(
            "this list was captured, or rebound in a run-time branch or loop, so its items cannot be "
            "assigned; copy it with list(...) first"
        )
    else:
        flow.write(x, _position(x, key), value)
