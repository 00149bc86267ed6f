"""A layer whose groups have a few channels each, on tensor cores.

Such a layer is bound by memory, and its matrix of patches would read each pixel once for every tap. So a
sub-group walks down the lines of a few groups, keeps the last lines in shared memory, and picks each group's
patches from there. Its filters stay in registers.

The images lie side by side, each with its padding. A product's rows are neighbouring windows of that strip,
and those that straddle two images are dropped.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, float32, int32, uint16
from jointmatrix.language import (
    Array,
    Const,
    Matrix,
    Scalar,
    apply,
    bitcast,
    cdiv,
    convert,
    fill,
    group_count,
    group_id,
    load,
    mad,
    shared,
    store,
    where,
)
from jointmatrix.ops.conv.kernels.lines import Images, Result, counting, finished, line_of, load_bias, rows_of

TILE_M, TILE_N, TILE_K = 16, 8, 16  # of an instruction


class Config(NamedTuple):
    groups: int  # that a sub-group takes
    channels: int  # in a group
    filters: int  # in a group: a multiple of `TILE_N`, or a divisor
    window: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    dtype: DType  # of 16 bits
    per_word: int  # the channels in an element of `x`
    ring: tuple[int, int, int]  # the lines, pixels and words that are kept; the lines are a power of two
    buffer_width: int  # for the results
    index_type: DType = int32  # of pixels' coordinates and rows
    lines: int = 1  # of the result, in one turn


def grouped(
    x: Images,
    w: Array,
    result: Result,
    padding: tuple[Scalar, Scalar],
    pitch: Scalar,
    height: Scalar,
    config: Const,
) -> None:
    """`w` is (K, filter), and an image takes `pitch` windows of the strip. The grid counts sets of groups,
    bands of `height` lines, and sub-groups that share the strip."""
    y, (stride_h, stride_w) = result.images, config.stride
    words, filters = config.groups * config.channels // config.per_word, config.groups * config.filters
    depth, reach = (
        config.window[0] * config.window[1] * config.channels,
        (config.window[0] - 1) * config.dilation[0],
    )
    ring, buffer = shared(config.ring, x.lines.dtype), shared((TILE_M, config.buffer_width), y.lines.dtype)
    word0, k0, p0 = (
        group_id(0) * words,
        group_id(0) * filters,
        convert(group_id(1), config.index_type) * height,
    )
    count, top = min(height, y.height - p0), p0 * stride_h - padding[0]

    steps, columns = list(range(0, depth, TILE_K)), list(range(0, filters, TILE_N))
    blocks = [load(w, (0, k0 + col), (cdiv(depth, 8) * 8, TILE_N), "b") for col in columns]
    weights = [[block[k : k + TILE_K] for k in steps] for block in blocks]
    biases = [load_bias(result, k0 + col, TILE_N) for col in columns]

    def patches(group: int, k: int, first_line: Scalar) -> Matrix:
        def element(_: Scalar, i: Scalar, j: Scalar) -> Scalar:
            index, last = (k + convert(j, int32)) // config.per_word, depth // config.per_word - 1
            tap, word = divmod(min(index, last), config.channels // config.per_word)
            r, s = divmod(tap, config.window[1])
            line = (convert(first_line, int32) + r * config.dilation[0]) % config.ring[0]
            word += group * config.channels // config.per_word
            bits = ring[line, convert(i, int32) * stride_w + s * config.dilation[1], word]
            bits = where(index <= last, bits, 0)
            return bitcast(convert(bits >> j % config.per_word * 16, uint16), config.dtype)

        return apply(element, fill(0, (TILE_M, _step_length(depth - k)), config.dtype, "a"), coords=True)

    def multiply(first_line: Scalar) -> list[Matrix]:
        """Where several groups share an instruction's columns, each keeps its own of its own product."""
        acc = [fill(0, (TILE_M, TILE_N), float32) for _ in columns]
        for group in list(range(config.groups)):
            first = group * config.filters
            mine = list(range(first // TILE_N, cdiv(first + config.filters, TILE_N)))
            sums = [fill(0, (TILE_M, TILE_N), float32) for _ in mine]
            for step, k in enumerate(steps):
                a = patches(group, k, first_line)
                sums = [mad(a, weights[i][step], total) for i, total in zip(mine, sums)]
            for i, total in zip(mine, sums):
                acc[i] = apply(
                    lambda old, new, _, j: new if j >= first % TILE_N else old, acc[i], total, coords=True
                )
        return acc

    for first in range(group_id(2) * TILE_M, y.count * pitch, group_count(2) * TILE_M):
        inputs, outputs = (
            counting(first * stride_w, config.ring[1], config.index_type),
            counting(first, TILE_M, config.index_type),
        )
        is_read = inputs <= (first + TILE_M - 1) * stride_w + (config.window[1] - 1) * config.dilation[1]
        sources = rows_of(
            x, inputs // (pitch * stride_w), where(is_read, inputs % (pitch * stride_w) - padding[1], -1)
        )
        n, q = outputs // pitch, outputs % pitch
        again = counting(first, TILE_M, config.index_type)
        targets = rows_of(y, again // pitch, again % pitch)

        def load_line(i: Scalar) -> Matrix:
            h = top + i if i <= (count - 1) * stride_h + reach else -1
            return load(line_of(x, h), (sources, word0), (config.ring[1], words))

        # Each turn brings `fresh` lines, and the turn before has left it `kept`.
        kept, fresh = max(reach + 1 - stride_h, 0), config.lines * stride_h
        leading, coming = [load_line(i) for i in range(kept)], [load_line(kept + i) for i in range(fresh)]
        for i, line in enumerate(leading):
            store(ring[i], (0, 0), line)
        for done in range(0, count, config.lines):
            start = kept + convert(done, int32) * stride_h
            for i, line in enumerate(coming):
                store(ring[(start + i) % config.ring[0]], (0, 0), line)
            coming = [load_line(start + fresh + i) for i in range(fresh)]
            for p in range(done, min(done + config.lines, count)):
                for col, acc, bias in zip(columns, multiply(p * stride_h), biases):
                    store(buffer, (0, col), finished(acc, bias, result, n, p0 + p, q, k0 + col))
                store(y.lines[p0 + p], (targets, k0), load(buffer, (0, 0), (TILE_M, filters)))


def _step_length(left: int) -> int:
    return TILE_K if left > TILE_K // 2 else TILE_K // 2
