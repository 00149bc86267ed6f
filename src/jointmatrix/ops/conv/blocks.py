"""In the kernel language: tiles that are blocks of one image, so that their windows overlap both ways.

For these kernels `out.planes` is (group, n, p, q, filter). A block is its first element's indices there.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.interface import Grid
from jointmatrix.dtypes import uint32
from jointmatrix.language import cdiv, convert, group_id, store
from jointmatrix.ops.conv.shapes import Shapes
from jointmatrix.ops.conv.sums import Output, finish
from jointmatrix.ops.conv.windows import Windows
from jointmatrix.ops.matmul.problem import Problem

LINE = 16  # the output pixels across a block


def block_grid(shapes: Shapes, problem: Problem, lines: int, filters: int) -> Grid:
    blocks = cdiv(shapes.out[0], lines) * cdiv(shapes.out[1], LINE)
    return problem.batches * cdiv(problem.n, filters), blocks, shapes.images


def my_block(out: Output, windows: Windows, lines: int, filters: int) -> tuple[Any, Any]:
    """The block, and the corner of its first window."""
    _, _, _, width, count = out.planes.shape
    group, col = (int(x) for x in divmod(convert(group_id(0), uint32), convert(cdiv(count, filters), uint32)))
    p, q = (int(x) for x in divmod(convert(group_id(1), uint32), convert(cdiv(width, LINE), uint32)))
    p, q = p * lines, q * LINE
    corner = p * windows.stride[0] + windows.start[0], q * windows.stride[1] + windows.start[1]
    return (group, group_id(2), p, q, col * filters), corner


def line_corner(out: Output, block: Any, line: Any) -> tuple[Any, Any, Any]:
    """As (group, pixel, filter)."""
    group, n, p, q, col = block
    return group, (n * out.planes.shape[2] + p + line) * out.planes.shape[3] + q, col


def write_lines(sums: Any, out: Output, windows: Windows, block: Any, lines: Any) -> None:
    group, n, p, q, col = block
    for line, total in zip(lines, sums):
        if p + line < out.planes.shape[2]:
            result = finish(total, out, windows, line_corner(out, block, line))
            store(out.planes[group, n, p + line], (q, col), result)
