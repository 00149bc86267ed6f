"""The CPU's additions to the kernel language."""

from __future__ import annotations

from typing import Any

from jointmatrix.dtypes import DType
from jointmatrix.frontend import arrays, matrices, scalars
from jointmatrix.frontend.tracing import collective, emit, emit_many, intrinsic
from jointmatrix.language.gather import index_regions


@intrinsic
def fill_part(value: Any, shape: Any, dtype: DType, extent: Any) -> Any:
    """An accumulator with room for `shape`, of which only `extent` = (rows, columns) exists at run time.

    What `mad` and `apply` make from it has the same extent, and `store` writes no more. So one compiled
    kernel serves tiles of every size, each at the cost of its own size.
    """
    collective("fill_part")
    kind = matrices.checked_type(dtype, shape, "accumulator")
    return emit("fill_part", kind, scalars.convert(value, dtype), *map(scalars.index, extent))


@intrinsic
def empty_part(shape: Any, dtype: DType, extent: Any) -> Any:
    """As `fill_part`, but its elements are unspecified."""
    collective("empty_part")
    return emit("empty_part", matrices.checked_type(dtype, shape, "accumulator"), *map(scalars.index, extent))


@intrinsic
def mad_step(a: Any, b: Any, sums: Any, is_first: Any, last: Any = None) -> Any:
    """One step of a long product, of dense types of 8 bits or more. The first takes `sums` as zeros.

    No sum comes out as -0. bfloat16 has the bits of the processor's instruction for it, if it has one.

    `last` is a condition, an array of the sums' type, and a corner. If the condition holds, the result is
    stored there, and the matrix that is returned is unspecified.
    """
    collective("mad_step")
    operands, array = [a, b, sums, is_first], None
    if last is not None:
        is_last, array, corner = last
        operands += [is_last, array, *arrays.corner(array, corner, "mad_step")]
    return emit_many("mad_step", [sums.type], *operands, writes=array, padded=True)[0]


@intrinsic
def gather_part(array: Any, of_row: Any, of_column: Any, run: int, shape: Any, extent: Any) -> Any:
    """What `gather` would copy, as a matrix of which only `extent` exists. A run may have any length that
    divides the columns, and need not be aligned."""
    collective("gather_part")
    kind = matrices.checked_type(array.type.dtype, shape, "a")
    regions = index_regions(of_row, of_column)
    return emit_many("gather_part", [kind], array, *map(scalars.index, extent), regions=regions, run=run)[0]
