"""The CPU's additions to the kernel language."""

from __future__ import annotations

from typing import Any

from jointmatrix.dtypes import DType
from jointmatrix.frontend import matrices, scalars
from jointmatrix.frontend.tracing import collective, emit, intrinsic


@intrinsic
def fill_part(value: Any, shape: Any, dtype: DType, extent: Any) -> Any:
    """An accumulator with room for `shape`, of which only `extent` = (rows, columns) exists at run time.

    What `mad` and `apply` make from it has the same extent, and `store` writes no more. So one compiled
    kernel serves tiles of every size, each at the cost of its own size.
    """
    collective("fill_part")
    kind = matrices.checked_type(dtype, shape, "accumulator")
    return emit("fill_part", kind, scalars.convert(value, dtype), *map(scalars.index, extent))
