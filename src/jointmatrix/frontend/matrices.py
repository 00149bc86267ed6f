"""The rules of matrices: shapes, uses, and work on each element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType, float32, int64
from jointmatrix.errors import CompileError
from jointmatrix.frontend import flow, scalars
from jointmatrix.frontend.tracing import (
    NeedsUnrolling,
    collective,
    constant_int,
    current,
    describe,
    emit,
    emit_many,
    one_of,
)

MAX_SIDE, MAX_K = 256, 1024
MAX_ELEMENTS = 65536  # of a work-group's matrix that has longer sides
_K_AXIS = {"a": 1, "b": 0, "accumulator": None}


def is_matrix(x: object) -> bool:
    return isinstance(x, ir.Value) and isinstance(x.type, ir.Matrix)


def type_of(x: Any, what: str) -> ir.Matrix:
    if not is_matrix(x):
        raise CompileError(f"{what} must be a matrix, from jm.load or jm.fill, not {describe(x)}")
    kind: ir.Matrix = x.type
    return kind


def tile_shape(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise CompileError(f"a matrix's shape is (rows, columns), not {describe(shape)}")
    rows, cols = (constant_int(size, "a matrix's shape") for size in shape)
    return rows, cols


def has_short_sides(kind: ir.Matrix) -> bool:
    """Whether `mad` and a sub-group kernel take it."""
    return all(n <= (MAX_K if axis == _K_AXIS[kind.use] else MAX_SIDE) for axis, n in enumerate(kind.shape))


def checked(kind: ir.Matrix) -> ir.Matrix:
    options, fits = current().options, prod(kind.shape) <= MAX_ELEMENTS
    if min(kind.shape) < 1:
        raise CompileError(f"the sides of a matrix are at least 1, so {kind} cannot be made")
    if options.unchecked or has_short_sides(kind) or (options.work_group and fits):
        return kind
    if options.work_group:
        limit = f"{MAX_ELEMENTS:,} elements; loop over smaller tiles"
    else:
        limit = f"{MAX_SIDE} for a sub-group's rows and columns ({MAX_K} for the K of an operand); "
        limit += "use @jm.kernel(scope='work_group'), or " * fits + "loop over smaller tiles"
    raise CompileError(f"{kind} passes the limit of {limit}")


def checked_type(dtype: DType, shape: Any, use: Any) -> ir.Matrix:
    return checked(ir.Matrix(dtype, tile_shape(shape), one_of(use, "use", *_K_AXIS)))


def apply(function: Callable[..., Any], matrices: Sequence[Any], coords: bool = False) -> Any:
    collective("an operation on a matrix")
    kinds = [type_of(matrix, "each operand of apply") for matrix in matrices]
    shape = max(kind.shape[0] for kind in kinds), max(kind.shape[1] for kind in kinds)
    if any(size not in (1, full) for kind in kinds for size, full in zip(kind.shape, shape)):
        shapes = " and ".join(str(kind.shape) for kind in kinds)
        raise CompileError(f"the shapes {shapes} do not fit: on each axis the sizes must be equal, or 1")
    model = next((kind for kind in kinds if kind.shape == shape), kinds[0])
    if model.shape != shape and (prod(shape) > MAX_SIDE * MAX_K or not all(map(has_short_sides, kinds))):
        checked(replace(model, shape=shape))

    def element(x: Any) -> ir.Value:
        if not scalars.is_scalar(x):
            raise CompileError(f"a function inside apply must return numbers, not {describe(x)}")
        kind = scalars.type_of(x)
        if kind.weak and kind.dtype.is_float:
            return scalars.convert(x, model.dtype if model.dtype.is_float else float32)
        return scalars.convert(x, kind.dtype)

    elements = [ir.Value(ir.Scalar(kind.dtype)) for kind in kinds]
    position = [ir.Value(ir.Scalar(int64, weak=True)) for _ in range(2)]
    body = ir.Region(elements + position)
    with flow.for_each_element(body):
        result = function(*(body.params if coords else elements))
        several = isinstance(result, tuple | list)
        body.yields = [element(x) for x in (result if several else [] if result is None else [result])]
    types = [ir.Matrix(value.type.dtype, shape, model.use) for value in body.yields]
    results = emit_many("apply", types, *matrices, regions=[body], shape=shape)
    return tuple(results) if several else results[0] if results else None


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of scalars, on each element if any operand is a matrix."""
    matrices = [x for x in operands if is_matrix(x)]
    if not matrices:
        return function(*operands)

    def on_elements(*elements: ir.Value) -> Any:
        rest = iter(elements)
        return function(*(next(rest) if is_matrix(x) else x for x in operands))

    return apply(on_elements, matrices)


def convert(x: Any, dtype: DType) -> ir.Value:
    same = is_matrix(x) and x.type.dtype is dtype
    result: ir.Value = x if same else elementwise(lambda element: scalars.convert(element, dtype), x)
    return result


def fill(value: Any, kind: ir.Matrix) -> ir.Value:
    collective("fill")
    return emit("fill", kind, scalars.convert(value, kind.dtype))


def flipped(kind: ir.Matrix) -> ir.Matrix:
    return replace(kind, shape=kind.shape[::-1], use={"a": "b", "b": "a"}.get(kind.use, kind.use))


def flip(matrix: ir.Value) -> ir.Value:
    collective("a transpose")
    return emit("flip", flipped(matrix.type), matrix)


def _span(item: Any, size: int) -> range:
    """The rows or columns that an index or a slice picks, as in Python."""
    if any(isinstance(x, ir.Value) for x in ((item.start, item.stop) if isinstance(item, slice) else [item])):
        raise NeedsUnrolling(
            "the bounds of a matrix's part must be known at compile time; load that part from its array, "
            "or mask the rest with jm.where or jm.apply(..., coords=True) and then reduce"
        )
    if not isinstance(item, slice):
        if not -size <= constant_int(item, "an index into a matrix") < size:
            raise CompileError(f"index {item} is out of range for a matrix's side of {size}")
        return range(item % size, item % size + 1)
    if item.step is not None and not (type(item.step) is int and item.step == 1):
        raise CompileError(
            "a part of a matrix can have no step; load it from x[:, ::step], passed at the launch"
        )
    ends = (x if x is None else constant_int(x, "a bound in a matrix") for x in (item.start, item.stop))
    if not (span := range(size)[slice(*ends)]):
        raise CompileError(f"{span.start}:{span.stop} picks nothing from a matrix's side of {size}")
    return span


def part(matrix: ir.Value, key: Any) -> ir.Value:
    """`m[i, j]` is a scalar. Any other key gives a matrix, in which an index leaves a side of 1."""
    collective("a part of a matrix")
    items = key if isinstance(key, tuple) else (key,)
    if len(items) > 2:
        raise CompileError(f"{len(items)} indices are too many for {matrix.type}")
    rows, cols = map(_span, (*items, slice(None), slice(None)), matrix.type.shape)

    def columns(m: ir.Value, span: range) -> ir.Value:
        return emit("columns", replace(m.type, shape=(m.type.shape[0], len(span))), m, start=span.start)

    if len(cols) < matrix.type.shape[1]:
        matrix = columns(matrix, cols)
    if len(rows) < matrix.type.shape[0]:
        matrix = flip(columns(flip(matrix), rows))
    is_element = len(items) == 2 and not any(isinstance(item, slice) for item in items)
    return emit("element", ir.Scalar(matrix.type.dtype), matrix) if is_element else matrix
