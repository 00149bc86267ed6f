"""`precision="tf32x3"`: each float32 is cut into a high and a low tf32, and K is made three times as long.

A is copied as [low, high, high] and B as [high, low, high], so one tf32 product sums the two corrections,
while the sum is still small, and then the product of the high parts.
"""

from __future__ import annotations

from math import prod

from jointmatrix.language import cdiv
from jointmatrix.ops.matmul.shapes import Shape, Shapes

# Tensor cores round each step toward zero, so a sum's error grows as its length. These count values of K.
_SHORT_PART, _LONG_PART, _STEP = 512, 4096, 8


def cut(shapes: Shapes, a: Shape, b: Shape) -> tuple[int, int]:
    """How many parts of K are summed apart, and their length with padding.

    They are short as far as their sums take no more memory, and so time, than the larger operand.
    """
    cheap = max(prod(a), prod(b)) // prod(shapes.result)
    count = max(cdiv(shapes.k, _LONG_PART), min(cdiv(shapes.k, _SHORT_PART), cheap))
    return count, cdiv(shapes.k, count * _STEP) * _STEP
