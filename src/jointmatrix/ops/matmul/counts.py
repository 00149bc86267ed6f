"""Launches the kernel that counts the set bits of an XOR product's operands."""

from __future__ import annotations

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import int32, uint64
from jointmatrix.ir import Options
from jointmatrix.ops.matmul.kernels.counts import Rows, count_bits
from jointmatrix.ops.matmul.shapes import swapped
from jointmatrix.runtime.plan import Kernel, Recorder, persistent

# With so many registers, all of a tile's loads are in flight at once.
_KERNEL = Kernel(count_bits, Options(work_group=True, registers=255, pdl_launch=True))
_WORDS, _LONGEST_SIDE = 2**14, 256  # of a tile


def launch_counts(plan: Recorder, a: View, b: View, idle: int) -> tuple[View, View]:
    """A column for A and a row for B. Both operands are bytes that are aligned along K.

    The product's last wave leaves `idle` processors. If those are many, they count while the others start on
    the product, which needs no count until its first tiles are summed.
    """

    def rows(x: View) -> Rows:
        _, (*batch, height, length), strides = x.geometry
        words = x._replace(geometry=Geometry(uint64, (*batch, height, length // 8), (*strides[:-1], 8)))
        counts = plan.scratch((*batch, height + -height % 4, 1), int32)  # each batch starts on 16 bytes
        return Rows(words, x, counts._replace(geometry=counts.geometry._replace(shape=(*batch, height, 1))))

    left, right = rows(a), rows(swapped(b))
    words = min(_LONGEST_SIDE, max(8, 1 << (a.geometry.shape[-1] // 8 - 1).bit_length()))
    grid = idle if 3 * idle >= plan.device.processors() else persistent
    plan.launch(_KERNEL, grid, left, right, (min(_LONGEST_SIDE, _WORDS // words), words))
    return left.counts, swapped(right.counts)
