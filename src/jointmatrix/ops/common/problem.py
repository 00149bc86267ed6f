"""What a product's configuration may depend on."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType

_SECTOR_BYTES = 32
_TMA_MAX_AXES, _TMA_MAX_LENGTH, _TMA_MAX_STRIDE = 5, 2**31 - 2**10, 2**40


class Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    a_type: DType
    b_type: DType
    acc_type: DType


class ProductKind(NamedTuple):
    """What sets a product apart from a plain dense one. K counts the rows of B as it is stored."""

    op: str = "mul"
    sparse: bool = False  # A is


PLAIN = ProductKind()


class MemoryLayout(NamedTuple):
    """How the last two axes of an array lie in memory. It never changes the order of summation."""

    row_major: bool  # neighbours along a row are nearer than those along a column
    aligned: bool  # they touch, and each run of them starts on 16 bytes
    tma: bool  # the copy engine can address it
    ragged: bool = False  # its runs are not whole sectors of L2 apart, which slows that engine

    @staticmethod
    def of(view: View) -> MemoryLayout:
        dtype, shape, strides = view.geometry

        def aligned(axis: int) -> bool:
            others = [stride for i, stride in enumerate(strides) if i != axis and shape[i] > 1]
            touching = strides[axis] == dtype.itemsize or shape[axis] == 1
            return touching and all(number % 16 == 0 for number in (view.address, *others))

        last = len(shape) - 1
        row_major = aligned(last) or (not aligned(last - 1) and abs(strides[-1]) <= abs(strides[-2]))
        is_aligned = aligned(last if row_major else last - 1)
        in_reach = all(
            length < _TMA_MAX_LENGTH and (length == 1 or 0 < stride < _TMA_MAX_STRIDE)
            for length, stride in zip(shape, strides)
        )
        tma = is_aligned and in_reach and len(shape) <= _TMA_MAX_AXES
        across = last - 1 if row_major else last
        return MemoryLayout(
            row_major, is_aligned, tma, shape[across] > 1 and strides[across] % _SECTOR_BYTES != 0
        )
