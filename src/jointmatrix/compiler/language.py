"""The functions of the kernel language. Those after `unrolled` are for the library's own kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, TypeAlias

from jointmatrix import dtypes, ir
from jointmatrix.compiler import arrays, flow, interpreter, matrices, narrow, operators, product, scalars
from jointmatrix.compiler.compound import Compound, Packing
from jointmatrix.compiler.tracing import (
    collective,
    constant,
    constant_int,
    current,
    describe,
    emit,
    emit_effect,
    intrinsic,
    one_of,
)
from jointmatrix.dtypes import DType, boolean, float32, int32, int64, tf32, uint32
from jointmatrix.errors import CompileError

Const: TypeAlias = Annotated[Any, "Const"]
"""Annotates a kernel's parameter as a compile-time constant."""

_INDEX = ir.Scalar(int64, weak=True)


def _dtype(x: Any) -> DType:
    if not isinstance(x, DType | str):
        raise CompileError(f"an element type such as jm.float32 is needed here, not {describe(x)}")
    return dtypes.as_dtype(x)


# Matrices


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
        return array.load(offset, shape, use, dtype and _dtype(dtype))
    corner = arrays.corner(array, offset, "load", matrices.tile_shape(shape)[0])
    kind = matrices.checked_type(array.type.dtype if dtype is None else _dtype(dtype), shape, use)
    return matrices.convert(arrays.load(array, corner, replace(kind, dtype=array.type.dtype)), kind.dtype)


def _with_outside(m: Any, array: Any, offset: Any, other: Any) -> Any:
    """The loaded `m`, with `other` in the places that are outside `array`."""
    if not matrices.is_matrix(m):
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
def fill(value: Any, shape: Any, dtype: Any, use: str = "accumulator") -> Any:
    """A matrix with `value` in each place."""
    return matrices.fill(value, matrices.checked_type(_dtype(dtype), shape, use))


@intrinsic
def mad(
    a: Any,
    b: Any,
    c: Any,
    *,
    out_dtype: Any = None,
    op: str = "mul",
    saturate: bool = False,
    instruction: Any = None,
) -> Any:
    """`a @ b + c`, in `c`'s type or `out_dtype`. `instruction` pins a row of `jm.instructions`.

    On bits, `op` is "and" or "xor", and the results are summed by population count.
    """
    collective("mad")
    one_of(op, "op", "mul", "and", "xor")
    result = None if out_dtype is None else _dtype(out_dtype)
    return product.multiply(a, b, c, result, op, bool(constant(saturate, "saturate")), instruction)


@intrinsic
def convert(x: Any, dtype: Any = None, use: str | None = None) -> Any:
    """The same scalar or matrix in another type or use."""
    result = x if dtype is None else matrices.convert(x, _dtype(dtype))
    if use is None or matrices.type_of(result, "what is given a use").use == use:
        return result
    collective("convert")
    return emit("relabel", matrices.checked_type(result.type.dtype, result.type.shape, use), result)


@intrinsic
def apply(fn: Callable[..., Any], m: Any, *more: Any, coords: bool = False) -> Any:
    """The matrix of `fn(x, ...)`, or with `coords` of `fn(x, ..., row, col)`. It sees each element once."""
    return matrices.apply(partial(interpreter.call, fn), [m, *more], bool(constant(coords, "coords")))


@intrinsic
def reduce(m: Any, op: str, axis: int) -> Any:
    """The "sum", "max", "min", "argmax" or "argmin" along an axis, which stays with length 1."""
    collective("reduce")
    kind = matrices.type_of(m, "what is reduced")
    one_of(op, "the reduction", "sum", "max", "min", "argmax", "argmin")
    axis = one_of(axis, "axis", 0, 1, -1, -2) % 2
    if op.startswith("arg"):

        def place(x: ir.Value, best: ir.Value, *position: ir.Value) -> ir.Value:
            """If there is a NaN, it is the best, and equals nothing."""
            is_best = scalars.binary("or", scalars.compare("eq", x, best), scalars.compare("ne", x, x))
            return scalars.select(is_best, scalars.convert(position[axis], int32), kind.shape[axis])

        return reduce(matrices.apply(place, [m, reduce(m, op[3:], axis)], coords=True), "min", axis)
    return _fold("reduce", m, op, axis, (1, kind.shape[1]) if axis == 0 else (kind.shape[0], 1))


@intrinsic
def scan(m: Any, op: str, axis: int) -> Any:
    """The running "sum", "max" or "min" along an axis, up to and including each element."""
    collective("scan")
    shape = matrices.type_of(m, "what is scanned").shape
    one_of(op, "the scan", "sum", "max", "min")
    return _fold("scan", m, op, one_of(axis, "axis", 0, 1, -1, -2) % 2, shape)


def _fold(name: str, m: ir.Value, op: str, axis: int, shape: tuple[int, int]) -> ir.Value:
    """`reduce` or `scan`, in a type that is wide enough."""
    kind, how = m.type, "add" if op == "sum" else op
    is_widened = op == "sum" or kind.dtype is boolean or kind.dtype.bits < 8
    dtype = int32 if is_widened and not kind.dtype.is_float and kind.dtype.bits < 32 else kind.dtype
    dtype = float32 if dtype.is_float8 else dtype
    wide = float32 if dtype.is_small_float else dtype
    total = emit(name, ir.Matrix(wide, shape, kind.use), matrices.convert(m, wide), kind=how, axis=axis)
    if op != "sum" and kind.dtype is dtypes.bit:
        total = matrices.convert(total, boolean)
    return matrices.convert(total, dtype if op == "sum" else kind.dtype)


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


# Scalars, and each element of a matrix


@intrinsic
def bitcast(x: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width."""
    return matrices.elementwise(partial(scalars.bitcast, dtype=_dtype(dtype)), x)


@intrinsic
def round_to_tf32(x: Any) -> Any:
    """A float32 or tf32 rounded to 10 fraction bits: nearest, ties to even. The type stays."""

    def rounded(element: Any) -> ir.Value:
        kind = scalars.type_of(element)
        if not kind.weak and kind.dtype not in (float32, tf32):
            raise CompileError(f"round_to_tf32 takes float32, not {kind.dtype}; use jm.convert first")
        dtype = float32 if kind.weak else kind.dtype
        value, binary = scalars.convert(element, dtype), scalars.binary
        bits = scalars.bitcast(value, uint32)
        nudged = binary("add", binary("add", bits, 0xFFF), binary("and", binary("shr", bits, 13), 1))
        bits = scalars.select(scalars.compare("eq", value, value), nudged, 0x7FFFFFFF)
        return scalars.bitcast(binary("and", bits, product.TF32_BITS), dtype)

    return matrices.elementwise(rounded, x)


@intrinsic
def cdiv(x: Any, y: Any) -> Any:
    """`x / y` rounded up, for integers. It also works outside kernels."""
    if not isinstance(x, ir.Value) and not isinstance(y, ir.Value):
        return -(-operator.index(x) // operator.index(y)) if y else 0  # NumPy's own integers would wrap
    binary = operators.binary
    return binary("add", binary("floordiv", x, y), operators.compare("ne", binary("mod", x, y), 0))


@intrinsic
def fma(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, rounded once."""
    return matrices.elementwise(scalars.fma, x, y, z)


@intrinsic
def rint(x: Any) -> Any:
    """The nearest whole number, ties to even."""
    return matrices.elementwise(partial(scalars.unary, "rint"), x)


@intrinsic
def sqrt(x: Any) -> Any:
    """The square root, correctly rounded."""
    return matrices.elementwise(partial(scalars.unary, "sqrt"), x)


@intrinsic
def popcount(x: Any) -> Any:
    """How many bits of an integer are set."""
    return matrices.elementwise(partial(scalars.unary, "popcount"), x)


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


# Work-groups


def _of_sub_groups(name: str, remedy: str) -> None:
    if current().options.work_group:
        raise CompileError(
            f"jm.{name} cannot stand in a kernel with scope='work_group', where the compiler chooses the "
            f"sub-groups, the shared memory and the waits; {remedy}, or use scope='sub_group'"
        )


@intrinsic
def group_id(axis: int) -> Any:
    """This work-group's place on an axis of the grid."""
    return emit("group_id", _INDEX, axis=one_of(axis, "axis", 0, 1, 2))


@intrinsic
def group_count(axis: int) -> Any:
    """The grid's size on an axis."""
    return emit("group_count", _INDEX, axis=one_of(axis, "axis", 0, 1, 2))


@intrinsic
def subgroup_id() -> Any:
    """This sub-group's number within its work-group."""
    _of_sub_groups("subgroup_id", "use jm.apply with coords=True to tell elements apart")
    return emit("subgroup_id", _INDEX)


@intrinsic
def shared(shape: Any, dtype: Any) -> Any:
    """An array that the work-group shares. It holds nothing until it is written."""
    _of_sub_groups("shared", "keep the values in a matrix")
    collective("shared")
    given = shape if isinstance(shape, tuple | list) else (shape,)
    sizes = tuple(constant_int(size, "a shared array's shape") for size in given)
    if not sizes or min(sizes) < 1:
        raise CompileError(f"a shared array needs one or more axes of positive size, not {sizes}")
    element, last = _dtype(dtype), len(sizes) - 1
    if element.per_byte > 1:
        from jointmatrix.compiler.packed import PackedArray  # it is written in this language

        data = shared((*sizes[:last], cdiv(sizes[last], element.per_byte)), dtypes.uint8)
        return PackedArray(data, sizes[last], Packing(element, last))
    return emit("shared", ir.Shared(element, sizes, tuple(range(len(sizes)))))


@intrinsic
def barrier() -> None:
    """Waits for the whole work-group, and for its writes and copies."""
    _of_sub_groups("barrier", "remove it")
    pipelined_barrier(0)


@intrinsic
def parallel(n: Any) -> Any:
    """`for i in parallel(n)` spreads the turns over the work-group's lanes. It implies no barrier."""
    _of_sub_groups("parallel", "use jm.apply on a matrix, or a range")
    return operators.Parallel(scalars.index(n, "the count of parallel"))


@intrinsic
def copy(dst: Any, src: Any, offset: Any) -> None:
    """The work-group fills shared `dst` from (row, col) of `src`. Read `dst` after the next barrier."""
    _of_sub_groups("copy", "use jm.load")
    collective("copy")
    if isinstance(dst, Compound):
        return dst.fill_from(src, offset)
    corner, kind = arrays.corner(src, offset, "copy"), arrays.type_of(dst, "copy")
    if not isinstance(kind, ir.Shared) or kind.ndim != 2:
        raise CompileError(f"copy fills a 2-D array from jm.shared, not {kind}")
    if kind.dtype.numpy != src.type.dtype.numpy:
        raise CompileError(
            f"copy does not convert, but it is from {src.type.dtype} to {kind.dtype}; "
            "give the shared array the source's type, and pass dtype= to jm.load"
        )
    emit_effect("copy", dst, src, *corner, writes=dst)


@intrinsic
def copy_chunks(dst: Any, src: Any, offset: Any) -> None:
    """`copy` without branches. It promises that the rows of `src`, and the tile, start and end on 16 bytes,
    and that the sizes are below 2²⁹."""
    collective("copy")
    emit_effect("copy", dst, src, *arrays.corner(src, offset, "copy"), writes=dst, unit=16)


@intrinsic
def unrolled(count: int) -> Any:
    """`range(count)` for a loop that is always unrolled."""
    return tuple(operators.items(operators.Range(0, count, 1)))


@intrinsic
def pipelined_barrier(pending: int) -> None:
    """A barrier that does not wait for the copies made since the last `pending` barriers."""
    collective("barrier")
    emit_effect("barrier", pending=pending)


@intrinsic
def aligned(array: Any, axis: int) -> Any:
    """Promises that the array is contiguous along `axis`, and that each such run starts on 16 bytes."""
    return emit("aligned", array.type, array, axis=axis % array.type.ndim)


@intrinsic
def mad_bits(a: Any, b: Any, c: Any, op: str) -> Any:
    """`mad` with `op` "and" or "xor", on uint8 matrices whose bytes each hold eight values of K."""
    collective("mad")
    return narrow.bits(a, b, c, op)


@intrinsic
def as_operand(m: Any, dtype: DType, metadata: Any = None) -> Any:
    """The operand of `mad` that `m` is the stored form of: its bytes along K, or half of a sparse A."""
    if dtype.per_byte > 1:
        axis, (rows, cols) = "ba".index(m.type.use), m.type.shape
        shape = (rows, cols * dtype.per_byte) if axis else (rows * dtype.per_byte, cols)
        m = emit("unpack", ir.Matrix(dtype, shape, m.type.use), m, axis=axis)
    m = matrices.convert(m, dtype)
    return m if metadata is None else product.SparseMatrix(m, metadata)


@intrinsic
def columns(m: Any, start: int, count: int) -> Any:
    """`m[:, start : start + count]`."""
    return emit("columns", replace(m.type, shape=(m.type.shape[0], count)), m, start=start)
