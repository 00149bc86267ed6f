"""The rules of arrays inside a kernel: views and element access."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import int64
from jointmatrix.errors import CompileError
from jointmatrix.frontend import matrices, scalars
from jointmatrix.frontend.compound import Compound
from jointmatrix.frontend.tracing import describe, emit, emit_effect

_ADD_AXIS = "pass x[None] for a row, or x[:, None] for a column, at the launch"


def is_array(x: object) -> bool:
    return isinstance(x, ir.Value) and isinstance(x.type, ir.Global | ir.Shared)


def is_indexable(x: object) -> bool:
    return is_array(x) or isinstance(x, Compound)


def type_of(x: Any, what: str) -> ir.Global | ir.Shared:
    if not is_array(x):
        raise CompileError(f"{what} needs an array, not {describe(x)}")
    kind: ir.Global | ir.Shared = x.type
    return kind


def shape(array: ir.Value) -> tuple[Any, ...]:
    if isinstance(array.type, ir.Shared):
        return array.type.shape
    return tuple(emit("size", ir.Scalar(int64, weak=True), array, axis=i) for i in range(array.type.ndim))


def transpose(array: ir.Value) -> ir.Value:
    kind = array.type
    return emit(
        "transpose", replace(kind, axes=kind.axes[::-1]) if isinstance(kind, ir.Shared) else kind, array
    )


def _items(array: ir.Value, key: Any) -> tuple[Any, ...]:
    items = key if isinstance(key, tuple) else (key,)
    if any(item is None for item in items):
        raise CompileError(f"a kernel cannot add an axis to an array; {_ADD_AXIS}")
    if any(map(matrices.is_matrix, items)):
        raise CompileError(
            "a matrix cannot index an array; jm.load(x, (rows, col), shape) gathers rows, jm.store and the "
            "atomics scatter a matrix to them, and jm.apply(lambda i: x[i], m) picks elements"
        )
    if len(items) > array.type.ndim:
        raise CompileError(f"{len(items)} indices are too many for {array.type}")
    return items


def indices(array: ir.Value, key: Any) -> list[ir.Value]:
    if has_slice(key):
        raise CompileError("one element is needed here, not a slice; jm.store writes a tile into a slice")
    return [scalars.index(item) for item in _items(array, key)]


def element_indices(array: Any, key: Any, what: str) -> list[ir.Value]:
    kind, at = type_of(array, what), indices(array, key)
    if len(at) != kind.ndim:
        raise CompileError(
            f"{what} needs {kind.ndim} indices for {kind}, not {len(at)}; jm.store writes a whole tile"
        )
    return at


def has_slice(key: Any) -> bool:
    return any(isinstance(item, slice) for item in (key if isinstance(key, tuple) else [key]))


def sliced(array: ir.Value, key: Any) -> ir.Value:
    """For a key that has a slice."""
    items, axis = _items(array, key), 0
    if isinstance(array.type, ir.Shared):
        raise CompileError("a shared array cannot be sliced; give jm.load the tile's corner and shape")
    for item in items:
        if not isinstance(item, slice):
            rest = replace(array.type, ndim=array.type.ndim - 1)
            array = emit("index", rest, array, scalars.index(item), axis=axis)
            continue
        if item.step is not None and not (type(item.step) is int and item.step == 1):
            raise CompileError("a slice in a kernel can have no step; pass x[::step] at the launch")
        if item.start is not None or item.stop is not None:
            bounds = (0 if item.start is None else item.start, 2**62 if item.stop is None else item.stop)
            array = emit(
                "slice", array.type, array, *(scalars.index(x, "a slice's bound") for x in bounds), axis=axis
            )
        axis += 1
    return array


def get(array: ir.Value, key: Any) -> ir.Value:
    """An element, or a view."""
    if has_slice(key):
        return sliced(array, key)
    at = indices(array, key)
    if len(at) == array.type.ndim:
        return emit("get", ir.Scalar(array.type.dtype), array, *at)
    for index in at:
        kind = array.type
        rest = (
            replace(kind, axes=kind.axes[1:])
            if isinstance(kind, ir.Shared)
            else replace(kind, ndim=kind.ndim - 1)
        )
        array = emit("index", rest, array, index)
    return array


def put(array: ir.Value, key: Any, value: Any) -> None:
    indices = element_indices(array, key, "an assignment")
    if matrices.is_matrix(value):
        raise CompileError(
            f"an element takes a number, not {value.type}; assign m[0, 0], or write the tile with jm.store"
        )
    emit_effect("set", array, scalars.convert(value, array.type.dtype), *indices, writes=array)


def corner(array: Any, offset: Any, what: str, height: int | None = None) -> list[ir.Value]:
    """The row and column at which a tile of a 2-D array starts. Given the tile's `height`, the first may
    also be a matrix with the number of each row."""
    kind = type_of(array, what)
    if kind.ndim != 2:
        remedy = "drop leading axes with x[i]" if kind.ndim > 2 else _ADD_AXIS
        raise CompileError(f"{what} needs a 2-D array, not {kind}; {remedy}")
    if not isinstance(offset, tuple | list) or len(offset) != 2:
        raise CompileError(f"{what} needs a position (row, col), not {describe(offset)}")
    row, col = offset
    if matrices.is_matrix(col):
        raise CompileError(f"only rows can be gathered; for columns, give {what} the array's .T")
    if not matrices.is_matrix(row) and not is_array(row):
        return [scalars.index(row, "a position"), scalars.index(col, "a position")]
    if height is None:
        raise CompileError(f"this {what} takes no matrix of row numbers; give it the corner of a tile")
    if is_array(row) or not row.type.dtype.is_integer or row.type.shape != (height, 1):
        raise CompileError(
            f"the row numbers of {what} must be a ({height}, 1) matrix of integers, not {row.type}; "
            f"load them from an integer array of one column, with the shape ({height}, 1)"
        )
    return [matrices.elementwise(_row_number, row), scalars.index(col, "a position")]


def _row_number(x: ir.Value) -> ir.Value:
    return scalars.convert(x, int64)


def load(array: ir.Value, corner: Sequence[ir.Value], kind: ir.Matrix) -> ir.Value:
    return emit("load_rows" if matrices.is_matrix(corner[0]) else "load", kind, array, *corner)


def store(array: ir.Value, corner: Sequence[ir.Value], matrix: ir.Value) -> None:
    name = "store_rows" if matrices.is_matrix(corner[0]) else "store"
    emit_effect(name, array, matrix, *corner, writes=array)


def for_each_place(
    function: Callable[..., Any], matrix: ir.Value, corner: Sequence[ir.Value], shape: Sequence[Any]
) -> Any:
    """The matrix of `function(element, (row, col), inside)`, for a tile at `corner` in `shape`."""
    rows = [corner[0]] if matrices.is_matrix(corner[0]) else []

    def on_element(x: ir.Value, *rest: ir.Value) -> Any:
        at = [scalars.binary("add", corner[1], rest[-1])]
        at.insert(0, rest[0] if rows else scalars.binary("add", corner[0], rest[-2]))
        tests = [scalars.compare("le", 0, i) for i in at] + [*map(partial(scalars.compare, "lt"), at, shape)]
        return function(x, (*at,), reduce(partial(scalars.binary, "and"), tests))

    return matrices.apply(on_element, [matrix, *rows], coords=True)
