"""A call of `matmul`, its checks, and the types and shapes that follow from it."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, as_dtype, bit, boolean, uint8, uint64
from jointmatrix.frontend.capture import Captured
from jointmatrix.frontend.scalars import container
from jointmatrix.language import cdiv
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.problem import ProductKind
from jointmatrix.ops.common.types import (
    Types,
    Wanted,
    choose_types,
    largest_value,
    operand_types,
    types_with_epilogue,
)
from jointmatrix.ops.matmul import accumulator
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.scaled import launch as scaled
from jointmatrix.ops.matmul.shapes import Shapes

Factor = Captured | float | None  # alpha or beta: a 0 is kept as it is, and one that changes nothing is None


class Call(NamedTuple):
    """`matmul`'s arguments. The arrays come in the order of `identify`'s addresses."""

    a: Operand
    b: Operand
    c: View | None = None
    out: Operand | None = None
    alpha: Factor = None
    beta: Factor = None
    on_a: Captured | None = None
    on_b: Captured | None = None
    on_accumulator: Captured | None = None
    epilogue: Captured | None = None
    out_dtype: object = None
    precision: object = None
    saturate: bool = False
    op: str = "mul"


class Checked(NamedTuple):
    """What follows from a call's shapes and types."""

    shapes: Shapes
    kind: ProductKind
    types: Types
    dtype: DType  # of the result
    coordinates: int  # that the epilogue takes
    acc_coordinates: int  # that `on_accumulator` takes


def check(call: Call) -> Checked:
    shapes, kind, epilogue = Shapes.of(call.a.shape, call.b.shape), _kind(call), call.epilogue
    coordinates = 0 if epilogue is None else hooks.coordinate_count(epilogue, "epilogue", len(shapes.axes))
    types = _types(call, shapes, coordinates)
    acc_coordinates = accumulator.coordinate_count(call.on_accumulator, types.acc, len(shapes.axes))
    dtype = types.result if types.result.per_byte > 1 else container(types.result)
    given = types.epilogue
    if epilogue is not None:
        given = hooks.result_type(epilogue, given, coordinates).dtype
    stored_result(dtype, shapes.result)
    if dtype is bit and given not in (bit, boolean):
        raise TypeError(
            f"only a boolean becomes a bit, but the result is {given}; compare it, as in "
            "epilogue=lambda x: x > 0"
        )
    return Checked(shapes, kind, types, dtype, coordinates, acc_coordinates)


def _kind(call: Call) -> ProductKind:
    a, b, op = call.a, call.b, call.op
    if op not in ("mul", "and", "xor"):
        raise ValueError(f"op must be 'mul', 'and' or 'xor', not {op!r}")
    if op != "mul" and (a.dtype, b.dtype) != (bit, bit):
        raise ValueError(
            f"op must be 'mul' for {a.dtype} by {b.dtype}, not {op!r}, which is for bits; see jm.pack"
        )
    if a.metadata and b.metadata:
        raise TypeError("only one operand can be sparse, but both a and b are; use .to_dense() on one")
    for x, name, remedy in (a, "a", "compress a itself"), (b, "b", "pass jm.compress(b.T).T"):
        if x.metadata and x.axis != x.k_axis(name == "b"):
            raise ValueError(
                f"a sparse {name} must have its groups along K, but this one of shape {x.shape} has them "
                f"along axis {x.axis}; {remedy}"
            )
    return ProductKind("xor" if op == "xor" else "mul", bool(a.metadata or b.metadata))


def multiplied_types(call: Call) -> tuple[DType, DType]:
    sparse = call.a if call.a.metadata else call.b if call.b.metadata else None
    if not scaled.is_scaled(call.a, call.b):
        return operand_types(call.a.dtype, call.b.dtype, sparse and sparse.dtype, call.precision)
    if sparse and not sparse.scaling:  # its pattern may not suit the other's type, or the precision
        operand_types(call.a.dtype, call.b.dtype, sparse.dtype, call.precision)
    return scaled.float_types(call.a, call.b)


def _types(call: Call, shapes: Shapes, coordinates: int) -> Types:
    a, b = multiplied_types(call)
    c = call.c and call.c.geometry.dtype
    factors = [x.value if isinstance(x, Captured) else x for x in (call.alpha, call.beta)]
    has_float = float in map(type, factors) or bool(c and c.is_float)
    alpha, beta = (1 if factor is None else largest_value(uint64) for factor in factors)
    wanted = Wanted(
        _asked_type(call, shapes.result), c, alpha, beta, on_accumulator=call.on_accumulator is not None
    )
    choose = partial(choose_types, a, b, shapes.k, call.precision, call.saturate, has_float)
    return types_with_epilogue(choose, wanted, call.epilogue.value if call.epilogue else None, coordinates)


def _asked_type(call: Call, shape: tuple[int, ...]) -> DType | None:
    asked = None if call.out_dtype is None else as_dtype(call.out_dtype)
    asked = container(asked) if asked and asked.per_byte == 1 else asked
    if (out := call.out) is None:
        return asked
    if out.metadata or out.scaling or out.axis not in (None, -1):
        raise TypeError("out must be a plain array, or a Packed that is packed along its last axis")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if asked not in (None, out.dtype):
        raise TypeError(f"out holds {out.dtype}, but out_dtype is {asked}; leave out_dtype out")
    stored, sizes, strides = out.view.geometry
    reach = stored.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, sizes) if size > 1):
        if stride < reach and 0 not in shape:
            raise ValueError(
                f"elements of out may share memory (its strides are {strides} bytes); pass a copy"
            )
        reach += stride * (size - 1)
    return out.dtype


def stored_result(dtype: DType, shape: tuple[int, ...]) -> Geometry:
    if dtype.per_byte == 1:
        return Geometry.dense(dtype, shape)
    if not shape:
        raise ValueError(
            f"a result of {dtype} is packed along its last axis, but that of two vectors has none"
        )
    return Geometry.dense(uint8, (*shape[:-1], cdiv(shape[-1], dtype.per_byte)))
