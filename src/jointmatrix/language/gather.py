"""`gather`, for the library's own kernels: a tile whose rows and columns lie anywhere in an array."""

from __future__ import annotations

from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import int32
from jointmatrix.frontend import flow, interpreter, scalars
from jointmatrix.frontend.tracing import collective, emit_many, intrinsic


def index_regions(*functions: Any) -> list[ir.Region]:
    """Each function takes a row or a column, and gives an index for each axis of the array."""
    regions = [ir.Region([ir.Value(ir.Scalar(int32))]) for _ in functions]
    for region, function in zip(regions, functions):
        with flow.for_each_element(region):
            region.yields = [scalars.convert(x, int32) for x in interpreter.call(function, *region.params)]
    return regions


@intrinsic
def gather(tile: Any, array: Any, of_row: Any, of_column: Any, run: int) -> None:
    """As `copy`, but `tile[i, j]` is the element whose indices are the sums `of_row(i) + of_column(j)`.

    The indices, their sums and the array's sizes must fit in int32. The tile is not transposed. `run` is 1,
    or the elements in 16 bytes. In that case it promises that so many columns at a time are neighbours
    along the array's last axis, start on 16 bytes, and are all inside the array or all outside it.
    """
    collective("gather")
    emit_many("gather", [], tile, array, regions=index_regions(of_row, of_column), writes=tile, run=run)
