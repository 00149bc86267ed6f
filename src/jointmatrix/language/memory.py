"""The functions that read and write arrays."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jointmatrix import dtypes, ir
from jointmatrix.dtypes import boolean
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, flow, matrices, operators, scalars
from jointmatrix.frontend.compound import Compound
from jointmatrix.frontend.tracing import collective, emit, emit_effect, intrinsic
from jointmatrix.language.arguments import element_type
from jointmatrix.language.patches import PatchesArray


@intrinsic
def load(
    array: Any, offset: Any, shape: Any, use: str = "accumulator", dtype: Any = None, other: Any = 0
) -> Any:
    """The matrix at `offset` = (row, col) of a 2-D array. Elements outside the array read as `other`.

    `row` may be an integer matrix of one column, which names the array's row for each row of the result.
    """
    collective("load")
    if repr(other) not in ("0", "0.0", "False"):
        return _with_outside(load(array, offset, shape, use, dtype), array, offset, other)
    if isinstance(array, Compound):
        return array.load(offset, shape, use, dtype and element_type(dtype))
    corner = arrays.corner(array, offset, "load", matrices.tile_shape(shape)[0])
    kind = matrices.checked_type(array.type.dtype if dtype is None else element_type(dtype), shape, use)
    return matrices.convert(arrays.load(array, corner, replace(kind, dtype=array.type.dtype)), kind.dtype)


def _with_outside(m: Any, array: Any, offset: Any, other: Any) -> Any:
    """The loaded `m`, with `other` in the places that are outside `array`."""
    if not matrices.is_matrix(m) or isinstance(array, PatchesArray):
        raise CompileError(f"outside {array} there can be only zeros; leave out other=")
    dtype, data = m.type.dtype, getattr(array, "data", array)
    if dtype.is_integer and type(other) is int and dtypes.wrap(other, dtype) != other:
        raise CompileError(f"other={other} does not fit {dtype}; give the load a wider dtype=")
    exists, filler = emit("exists", ir.Scalar(boolean), data), scalars.convert(other, dtype)
    corner = arrays.corner(data, offset, "load", m.type.shape[0])

    def choose(x: ir.Value, at: Any, inside: ir.Value) -> ir.Value:
        return scalars.select(scalars.binary("and", exists, inside), x, filler)

    return arrays.for_each_place(choose, m, corner, operators.attribute(array, "shape"))


@intrinsic
def store(array: Any, offset: Any, m: Any) -> None:
    """Writes a matrix at (row, col), in the array's type. Elements outside the array are dropped.

    As in `load`, `row` may be a column of row numbers. Those inside the array must differ.
    """
    collective("store")
    matrices.type_of(m, "what is stored")
    if isinstance(array, Compound):
        return array.store(offset, m)
    corner = arrays.corner(array, offset, "store", m.type.shape[0])
    arrays.store(array, corner, matrices.convert(m, array.type.dtype))


@intrinsic
def prefetch(array: Any, offset: Any, shape: Any) -> None:
    """Hints that a tile will soon be read."""
    collective("prefetch")
    size = matrices.tile_shape(shape)
    if not all(0 < side <= matrices.MAX_K for side in size):
        raise CompileError(f"each side of a prefetched tile must be from 1 to {matrices.MAX_K}, not {size}")
    if isinstance(array, Compound):
        return array.prefetch(offset, size)
    emit_effect("prefetch", array, *arrays.corner(array, offset, "prefetch"), shape=size)


def _atomic(kind: str, array: Any, index: Any, value: Any) -> ir.Value | None:
    name = f"atomic_{kind}"
    dtype = arrays.type_of(array, name).dtype
    if dtype.bits < (16 if dtype.is_float else 32):
        raise CompileError(
            f"atomics need elements of 32 or 64 bits, or 16-bit floats, not {dtype}; use a wider array"
        )
    if not matrices.is_matrix(value):
        operands = array, scalars.convert(value, dtype), *arrays.element_indices(array, index, name)
        return emit("atomic", ir.Scalar(dtype), *operands, writes=array, kind=kind)
    corner = arrays.corner(array, index, f"{name} of a matrix", value.type.shape[0])
    exists = emit("exists", ir.Scalar(boolean), array)

    def update(x: ir.Value, at: Any, inside: ir.Value) -> None:
        def in_array() -> None:
            _atomic(kind, array, at, x)

        flow.branch(scalars.binary("and", exists, inside), in_array, lambda: None)

    arrays.for_each_place(update, value, corner, arrays.shape(array))
    return None


@intrinsic
def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Adds to `array[index]` in one step, and returns the old value. A matrix goes where `store` would put
    it, each element in one step, and nothing is returned."""
    return _atomic("add", array, index, value)


@intrinsic
def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Lowers `array[index]` to `value` in one step, and returns the old value."""
    return _atomic("min", array, index, value)


@intrinsic
def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Raises `array[index]` to `value` in one step, and returns the old value."""
    return _atomic("max", array, index, value)
