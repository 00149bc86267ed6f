"""Launches the kernel that counts the set bits of an XOR product's operands."""

from __future__ import annotations

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import int32, uint64
from jointmatrix.ir import Options
from jointmatrix.ops.matmul.kernels.counts import Rows, count_bits
from jointmatrix.ops.matmul.shapes import swapped
from jointmatrix.runtime.plan import Kernel, Recorder, persistent

_KERNEL = Kernel(count_bits, Options(work_group=True, pdl_launch=True))


def launch_counts(plan: Recorder, a: View, b: View) -> tuple[View, View]:
    """A column for A and a row for B. Both operands are bytes that are aligned along K."""

    def rows(x: View) -> Rows:
        _, (*batch, height, length), strides = x.geometry
        words = x._replace(geometry=Geometry(uint64, (*batch, height, length // 8), (*strides[:-1], 8)))
        counts = plan.scratch((*batch, height + -height % 4, 1), int32)  # each batch starts on 16 bytes
        return Rows(words, x, counts._replace(geometry=counts.geometry._replace(shape=(*batch, height, 1))))

    left, right = rows(a), rows(swapped(b))
    plan.launch(_KERNEL, persistent, left, right)
    return left.counts, swapped(right.counts)
