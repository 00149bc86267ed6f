"""`precision="tf32x3"`: each float32 is cut into a high and a low tf32, and K is made three times as long.

A is copied as [low, high, high] and B as [high, low, high], so one tf32 product sums the two corrections,
while the sum is still small, and then the product of the high parts.
"""

from __future__ import annotations

from math import inf, prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.dtypes import float32, uint32
from jointmatrix.ir import Options
from jointmatrix.language import Const, apply, bitcast, cdiv, group_id, load, round_to_tf32, store
from jointmatrix.language.product import TF32_BITS
from jointmatrix.ops.matmul.problem import MemoryLayout
from jointmatrix.ops.matmul.repack import staged
from jointmatrix.ops.matmul.shapes import Shape, Shapes
from jointmatrix.ops.matmul.tiles import tile_origin
from jointmatrix.runtime.kernel import prepare
from jointmatrix.runtime.plan import Kernel

_TILE = (16, 32)
_LARGEST = 2.0**128 - 2.0**106  # that two tf32 values add up to, short of infinity
_LEAST = 2.0**-136  # of tf32
# From here on the high part is cut toward zero. A low part of the other sign could make a correction
# overflow, and so give the sum the wrong infinity.
_LARGE = 2.0**11

# Tensor cores round each step toward zero, so a sum's error grows as its length. These count values of K.
_SHORT_PART, _LONG_PART, _STEP = 512, 4096, 8


def cut(shapes: Shapes, a: Shape, b: Shape) -> tuple[int, int]:
    """How many parts of K are summed apart, and their length with padding.

    They are short as far as their sums take no more memory, and so time, than the larger operand.
    """
    cheap = max(prod(a), prod(b)) // prod(shapes.result)
    count = max(cdiv(shapes.k, _LONG_PART), min(cdiv(shapes.k, _SHORT_PART), cheap))
    return count, cdiv(shapes.k, count * _STEP) * _STEP


def _terms(x: Any) -> tuple[Any, Any, Any]:
    """The low part, the high part, and the high part again. Only the last may be infinite or NaN."""
    is_finite = abs(x) < inf
    y = min(max(x, -_LARGEST), _LARGEST) if is_finite else 0.0
    high = round_to_tf32(y) if abs(y) < _LARGE else bitcast(bitcast(y, uint32) & TF32_BITS, float32)
    if 0 < abs(y) < _LEAST:  # as a zero it would make a NaN of an infinity
        high = -_LEAST if y < 0 else _LEAST
    return round_to_tf32(y - high), high, high if is_finite else round_to_tf32(x)


def _triple(target: Any, source: Any, low_at: Any, along: Const) -> None:
    """`target` is (term, *batch, part, row, column), and `source` is (*batch, row, column)."""
    batch, row, col = tile_origin(group_id(0), target[0], _TILE, 1)
    tile = staged(source[batch[:-1]], (row, batch[-1] * target.shape[-1] + col), _TILE, along)
    low, high, main = apply(_terms, load(tile, (0, 0), _TILE))
    for at, term in (low_at, low), (1 - low_at, high), (2, main):
        store(target[(at, *batch)], (row, col), term)


_KERNEL = Kernel(_triple, Options(unchecked=True))


def prepare_tripled(source: View, is_b: bool, count: int, length: int) -> tuple[View, Launch | None]:
    """A dense copy at address 0, and the launch that takes its address and the source's.

    The last axis is cut into `count` parts of `length`, with zeros past its end, and each is tripled.
    """
    *batch, rows, _ = source.geometry.shape
    whole = Geometry.dense(float32, (*batch, rows, count * 3 * length))
    *outer, down, across = whole.strides
    strides = length * across, *outer, 3 * length * across, down, across
    copy = source._replace(address=0, geometry=whole, writable=True)
    target = copy._replace(geometry=Geometry(float32, (3, *batch, count, rows, length), strides))
    groups = prod(batch) * count * cdiv(rows, _TILE[0]) * cdiv(length, _TILE[1])
    low_at, along = int(is_b), -1 if MemoryLayout.of(source).row_major else -2
    launch = prepare(_KERNEL, groups, target, source, low_at, along)
    return copy, launch and (lambda values, stream: launch([*values, low_at], stream))
