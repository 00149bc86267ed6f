"""The CPU's additions to the kernel language."""

from __future__ import annotations

from typing import Any

from jointmatrix.compiler import matrices, scalars
from jointmatrix.compiler.gather import index_regions
from jointmatrix.compiler.tracing import collective, emit, emit_many, intrinsic
from jointmatrix.dtypes import DType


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
def gather_part(array: Any, of_row: Any, of_column: Any, run: int, shape: Any, extent: Any) -> Any:
    """What `gather` would copy, as a matrix of which only `extent` exists. A run may have any length that
    divides the columns, and need not be aligned."""
    collective("gather_part")
    kind = matrices.checked_type(array.type.dtype, shape, "a")
    regions = index_regions(of_row, of_column)
    return emit_many("gather_part", [kind], array, *map(scalars.index, extent), regions=regions, run=run)[0]
