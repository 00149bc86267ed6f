"""The rules of matrices: shapes, uses, and work on each element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jointmatrix import ir
from jointmatrix.compiler import flow, scalars
from jointmatrix.compiler.tracing import collective, constant_int, current, describe, emit, emit_many, one_of
from jointmatrix.dtypes import DType, float32, float64, int64
from jointmatrix.errors import CompileError

MAX_SIDE, MAX_K = 256, 1024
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


def checked_type(dtype: DType, shape: Any, use: Any) -> ir.Matrix:
    kind = ir.Matrix(dtype, tile_shape(shape), one_of(use, "use", *_K_AXIS))
    for axis, size in enumerate(kind.shape):
        is_k = axis == _K_AXIS[use]
        unit, most = 4 if is_k and dtype is float64 else 8, MAX_K if is_k else MAX_SIDE
        if size < 1 or not (current().options.trusted or size == 1 or (size % unit == 0 and size <= most)):
            raise CompileError(
                f"the {('rows', 'columns')[axis]} of {kind} must be 1 or a multiple of {unit} up to {most}, "
                f"not {size}; round it up, since elements outside an array read as 0"
            )
    return kind


def apply(function: Callable[..., Any], matrices: Sequence[Any], coords: bool = False) -> Any:
    collective("an operation on a matrix")
    kinds = [type_of(matrix, "each operand of apply") for matrix in matrices]
    shape = max(kind.shape[0] for kind in kinds), max(kind.shape[1] for kind in kinds)
    if any(size not in (1, full) for kind in kinds for size, full in zip(kind.shape, shape)):
        shapes = " and ".join(str(kind.shape) for kind in kinds)
        raise CompileError(f"the shapes {shapes} do not fit: on each axis the sizes must be equal, or 1")
    model = next((kind for kind in kinds if kind.shape == shape), kinds[0])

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
