"""What only the library's own sub-group kernels call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType
from jointmatrix.frontend import matrices, operators
from jointmatrix.frontend.tracing import collective, emit, emit_effect, intrinsic
from jointmatrix.language import product, subbyte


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
    return subbyte.bits(a, b, c, op)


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
