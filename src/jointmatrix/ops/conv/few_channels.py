"""Convolution of few channels on any GPU. They fill no vector, so each would be fetched once for each tap.

Instead a work-group fetches the pixels under a block of the output once, and builds A from shared memory.
"""

from __future__ import annotations

from typing import Any

from jointmatrix.dtypes import int32
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.language import Const, apply, barrier, cdiv, convert, fill, load, mad, parallel, shared
from jointmatrix.language.gather import gather
from jointmatrix.language.private import unrolled
from jointmatrix.ops.conv.blocks import LINE, line_corner, my_block, write_lines
from jointmatrix.ops.conv.sums import after_products, whole_steps
from jointmatrix.ops.conv.windows import divide, tap_offset
from jointmatrix.ops.matmul.tiles import without_negative_zeros
from jointmatrix.ops.ring import my_part, ring


def thin_conv(x: Any, w: Any, out: Any, windows: Any, config: Const, room: Const) -> None:
    """`room` holds the input's lines and then a line of zeros, each as columns times channels.

    The rows of `config`'s tile and part are whole lines of a block. Each filter of `w` is padded to whole
    vectors with any bits at all: a copy of part of a vector is slow, and every block would make one.
    """
    (rows, cols, depth), part_k, stages = config.tile, config.part[2], config.stages
    pixels, zeros = shared(room, config.a_type), room[0] - 1
    filters = shared((stages, cols, depth), config.b_type)
    downs, acrosses = shared((stages, depth), int32), shared((stages, depth), int32)  # of each k in a window
    block, (top, left) = my_block(out, windows, rows // LINE, cols)
    group, n, _, _, col = block
    lines = [my_part(config)[0] // LINE + i for i in unrolled(config.part[0] // LINE)]

    def of_column(j: Any) -> tuple[Any, ...]:
        across, channel = divide(j, windows.channels)
        return 0, 0, left + across, group * windows.channels.value + channel

    def fetch(step: Any, stage: Any) -> None:
        run = CHUNK_BYTES // w.dtype.itemsize
        gather(filters[stage], w, lambda i: (group, col + i, 0), lambda j: (0, 0, step * depth + j), run)
        for j in parallel(depth):
            tap, channel = divide(step * depth + j, windows.channels)
            (down, across), real = tap_offset(windows, tap), step * depth + j < windows.depth
            downs[stage, j] = down if real else zeros
            acrosses[stage, j] = across * windows.channels.value + channel if real else 0

    def clear_padding(stage: Any, first: Any) -> None:
        for i in parallel(cols):
            for k in range(windows.depth - first, w.shape[2] - first):
                filters[stage, i, k] = 0
        barrier()

    def patches(line: Any, stage: Any, k: int) -> Any:
        def element(_: Any, i: Any, j: Any) -> Any:
            row = convert(line, int32) * windows.stride[0] + downs[stage, k + j]
            column = convert(i, int32) * windows.stride[1] * windows.channels.value + acrosses[stage, k + j]
            return pixels[min(row, convert(zeros, int32)), column]

        return apply(element, fill(0, (LINE, part_k), config.a_type, "a"), coords=True)

    def multiply(step: Any, stage: Any, sums: Any, refill: Any) -> Any:
        def add(line: Any, total: Any, b: Any, k: int) -> Any:
            total = mad(patches(line, stage, k), b, total)
            return after_products(
                total, out, windows, line_corner(out, block, line), step * depth + k + part_k
            )

        refill()
        if step == windows.depth // depth:
            clear_padding(stage, step * depth)
        for i in unrolled(depth // part_k):
            b = load(filters[stage].T, (i * part_k, 0), (part_k, cols), "b")
            sums = tuple(add(line, total, b, i * part_k) for line, total in zip(lines, sums))
        return sums

    gather(pixels, x, lambda i: (n if i < zeros else -1, top + i, 0, 0), of_column, 1)
    sums = tuple(fill(0, (LINE, cols), config.sum_type) for _ in lines)
    sums = ring(stages, cdiv(whole_steps(out, windows.depth), depth), fetch, multiply, sums)
    write_lines([without_negative_zeros(total) for total in sums], out, windows, block, lines)
