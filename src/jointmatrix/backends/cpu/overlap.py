"""Tests at run time whether arrays share memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jointmatrix import ir
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Condition, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.dtypes import boolean
from jointmatrix.ir.analysis import is_array
from jointmatrix.ir.rewriting import Int, Rewriter


def ask_disjoint(rewriter: Rewriter, alike: Collection[tuple[ir.Value, ir.Value]] = ()) -> Int:
    """Emits the IR's `disjoint` for a kernel's arguments."""
    params = rewriter.program.body.params
    arrays = [*filter(is_array, params)]
    written = tuple(arrays.index(params[i]) for i in sorted(rewriter.program.written))
    pairs = tuple(sorted((arrays.index(x), arrays.index(y)) for x, y in alike))
    return rewriter.int(rewriter.make("disjoint", ir.Scalar(boolean), *arrays, written=written, alike=pairs))


def disjoint(
    code: VectorBuilder, arrays: Sequence[Strided], written: Sequence[int], alike: Collection[tuple[int, int]]
) -> Condition:
    """True only if no byte of a written array belongs to any other element. It may be false regardless."""
    bounds = [_bounds(code, array) for array in arrays]
    conditions = [_has_distinct_elements(code, arrays[i]) for i in written]
    for i in written:
        for j, (low, high) in (item for item in enumerate(bounds) if item[0] != i):
            below, above = code.compare("sle", high, bounds[i][0]), code.compare("sle", bounds[i][1], low)
            is_same = (i, j) in alike and _is_same(code, arrays[i], arrays[j])
            conditions.append(code.value(below) | above | code.value(is_same, "i1"))
    return code.all(*conditions)


def _is_same(code: VectorBuilder, x: Strided, y: Strided) -> Condition:
    first, second = ((code.cast("ptrtoint", z.base, "i64"), *z.shape, *z.strides) for z in (x, y))
    return code.all(*(code.compare("eq", i, j) for i, j in zip(first, second, strict=True)))


def _reaches(code: VectorBuilder, array: Strided) -> list[Val]:
    """The bytes from the first element to the last along each axis."""
    return [code.value(size - 1) * stride for size, stride in zip(array.shape, array.strides)]


def _bounds(code: VectorBuilder, array: Strided) -> tuple[Val, Val]:
    low = high = code.cast("ptrtoint", array.base, "i64")
    for reach in _reaches(code, array):
        back = code.least(reach, 0)
        low, high = low + back, high + (reach - back)
    return low, high + array.dtype.itemsize


def _has_distinct_elements(code: VectorBuilder, array: Strided) -> Condition:
    """Each stride must step over all the axes whose strides are no longer."""
    strides, reaches = (
        [code.intrinsic("abs", code.value(x), code.const("i1", 0)) for x in xs]
        for xs in (array.strides, _reaches(code, array))
    )
    conditions = []
    for i, stride in enumerate(strides):
        others = (j for j in range(len(strides)) if j != i)
        inner = sum(code.select(code.compare("sle", strides[j], stride), reaches[j], 0) for j in others)
        steps_over = code.compare("sge", stride, inner + array.dtype.itemsize)
        conditions.append(code.value(steps_over) | code.compare("sle", array.shape[i], 1))
    return code.all(*conditions)
