"""The functions of work-groups and sub-groups."""

from __future__ import annotations

from typing import Any

from jointmatrix import dtypes, ir
from jointmatrix.dtypes import int64
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, operators, scalars
from jointmatrix.frontend.compound import Compound, Packing
from jointmatrix.frontend.tracing import (
    collective,
    constant_int,
    current,
    emit,
    emit_effect,
    intrinsic,
    one_of,
)
from jointmatrix.language.arguments import element_type
from jointmatrix.language.scalars import cdiv

MAX_PENDING = 16
_INDEX = ir.Scalar(int64, weak=True)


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
    element, last = element_type(dtype), len(sizes) - 1
    if element.per_byte > 1:
        from jointmatrix.language.packed import PackedArray  # it is written in this language

        data = shared((*sizes[:last], cdiv(sizes[last], element.per_byte)), dtypes.uint8)
        return PackedArray(data, sizes[last], Packing(element, last), False)
    return emit("shared", ir.Shared(element, sizes, tuple(range(len(sizes)))))


@intrinsic
def barrier(pending: Any = 0) -> None:
    """Waits for the whole work-group, its writes, and the copies from before the last `pending` barriers."""
    _of_sub_groups("barrier", "remove it")
    collective("barrier")
    if not 0 <= (count := constant_int(pending, "pending")) <= MAX_PENDING:
        raise CompileError(f"pending must be from 0 to {MAX_PENDING}, not {count}")
    emit_effect("barrier", pending=count)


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
