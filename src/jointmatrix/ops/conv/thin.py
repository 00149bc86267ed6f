"""Convolution of few channels on any GPU. They fill no vector, so each would be fetched once for each tap.

Instead a work-group fetches the pixels under a block of the output once, and builds A from shared memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.compiler.gather import gather
from jointmatrix.compiler.ir import Options
from jointmatrix.compiler.language import (
    Const,
    aligned,
    apply,
    cdiv,
    convert,
    copy,
    fill,
    group_id,
    load,
    mad,
    parallel,
    shared,
    store,
    subgroup_id,
    unrolled,
)
from jointmatrix.dtypes import DType, int32
from jointmatrix.ops.conv.sums import after_products, finish, whole_steps
from jointmatrix.ops.conv.windows import divide, tap_offset
from jointmatrix.ops.matmul.tiles import without_negative_zeros
from jointmatrix.ops.ring import ring

LINE = 16  # the output pixels across a block
DEPTH, STAGES = 32, 3


class ThinConfig(NamedTuple):
    subgroups: int
    lines: int  # of the block, for each sub-group
    filters: int
    room: tuple[int, int]  # for the input: its rows and a row of zeros, and its columns times channels
    part_k: int
    a_type: DType
    b_type: DType
    sum_type: DType

    @property
    def options(self) -> Options:
        return Options(self.subgroups, trusted=True)


def thin_conv(x: Any, w: Any, out: Any, windows: Any, config: Const) -> None:
    """`out.planes` is (group, n, p, q, filter). The grid counts blocks across, blocks down, and images."""
    pixels, zeros = shared(config.room, config.a_type), config.room[0] - 1
    filters = shared((STAGES, config.filters, DEPTH), config.b_type)
    downs, acrosses = shared((STAGES, DEPTH), int32), shared((STAGES, DEPTH), int32)
    groups, _, height, width, count = out.planes.shape
    n, group = divmod(group_id(2), groups)
    q, col = divmod(group_id(0), cdiv(count, config.filters))
    p, q, col = group_id(1) * config.subgroups * config.lines, q * LINE, col * config.filters
    top, left = p * windows.stride[0] + windows.start[0], q * windows.stride[1] + windows.start[1]

    def of_column(j: Any) -> tuple[Any, ...]:
        across, channel = divide(j, windows.channels)
        return 0, 0, left + across, group * windows.channels.value + channel

    gather(pixels, x, lambda i: (n if i < zeros else -1, top + i, 0, 0), of_column, 1)
    lines = [subgroup_id() * config.lines + i for i in unrolled(config.lines)]
    corners = [(group, (n * height + p + line) * width + q, col) for line in lines]

    def fetch(step: Any, stage: Any) -> None:
        copy(filters[stage], aligned(w[group], 1), (col, step * DEPTH))
        for j in parallel(DEPTH):
            tap, channel = divide(step * DEPTH + j, windows.channels)
            (down, across), real = tap_offset(windows, tap), step * DEPTH + j < windows.depth
            downs[stage, j] = down if real else zeros
            acrosses[stage, j] = across * windows.channels.value + channel if real else 0

    def patches(line: Any, stage: Any, k: int) -> Any:
        def element(_: Any, i: Any, j: Any) -> Any:
            row = convert(line, int32) * windows.stride[0] + downs[stage, k + j]
            column = convert(i, int32) * windows.stride[1] * windows.channels.value + acrosses[stage, k + j]
            return pixels[min(row, convert(zeros, int32)), column]

        return apply(element, fill(0, (LINE, config.part_k), config.a_type, "a"), coords=True)

    def multiply(step: Any, stage: Any, sums: Any, refill: Any) -> Any:
        refill()
        for i in unrolled(DEPTH // config.part_k):
            k, done = i * config.part_k, step * DEPTH + (i + 1) * config.part_k
            b = load(filters[stage].T, (k, 0), (config.part_k, config.filters), "b")
            sums = tuple(mad(patches(line, stage, k), b, c) for line, c in zip(lines, sums))
            sums = tuple(after_products(c, out, windows, corner, done) for corner, c in zip(corners, sums))
        return sums

    sums = tuple(fill(0, (LINE, config.filters), config.sum_type) for _ in lines)
    sums = ring(STAGES, cdiv(whole_steps(out, windows.depth), DEPTH), fetch, multiply, sums)
    for line, corner, c in zip(lines, corners, sums):
        if p + line < height:
            result = finish(without_negative_zeros(c), out, windows, corner)
            store(out.planes[group, n, p + line], (q, col), result)
