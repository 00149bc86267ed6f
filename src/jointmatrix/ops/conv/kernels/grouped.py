"""A layer whose groups have a few channels each, on tensor cores.

Such a layer is bound by memory, and its matrix of patches would read each pixel once for every tap. So a
sub-group walks down the lines of a few groups, keeps the last lines in shared memory, and picks each group's
patches from there. Its filters stay in registers.

The images lie side by side, each with its padding. A product's rows are neighbouring windows of that row,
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
    # The lines, pixels and words in shared memory. A line's last pixel is spare, and pads K with zeros.
    ring: tuple[int, int, int]
    buffer_width: int  # for the results
    lines: int  # of the result, in one turn
    repeats: int = 1  # the tiles that a sub-group takes
    index_type: DType = int32  # of pixels' coordinates and rows


def grouped(
    x: Images,
    w: Array,
    result: Result,
    padding: tuple[Scalar, Scalar],
    pitch: Scalar,
    height: Scalar,
    config: Const,
) -> None:
    """`w` is (K, filter), and an image takes `pitch` windows of the row. The grid counts sets of groups,
    bands of `height` lines, and tiles of windows."""
    y, (stride_h, stride_w) = result.images, config.stride
    reach_h = (config.window[0] - 1) * config.dilation[0]
    words, filters = config.groups * config.channels // config.per_word, config.groups * config.filters
    word0, k0 = group_id(0) * words, group_id(0) * filters
    p0 = convert(group_id(1), config.index_type) * height
    count, top = min(height, y.height - p0), p0 * stride_h - padding[0]
    ring, buffer = shared(config.ring, x.lines.dtype), shared((TILE_M, config.buffer_width), y.lines.dtype)

    columns = list(range(0, filters, TILE_N))
    weights = [load(w, (0, k0 + col), (_padded_depth(config), TILE_N), "b") for col in columns]
    biases = [load_bias(result, k0 + col, TILE_N) for col in columns]

    def walk(tile: Scalar) -> None:
        def windows() -> tuple[Matrix, Matrix]:
            """(n, q) of each row. A matrix has one layout, so products and stores each find their own."""
            numbers = counting(tile * TILE_M, TILE_M, config.index_type)
            return numbers // pitch, numbers % pitch

        slots, image = counting(0, config.ring[1], config.index_type), pitch * stride_w
        pixels = (tile * TILE_M + slots % _phase_length(config)) * stride_w + slots // _phase_length(config)
        is_spare = slots >= _phase_length(config) * stride_w
        sources = rows_of(x, pixels // image, where(is_spare, -1, pixels % image - padding[1]))
        (n, q), targets = windows(), rows_of(y, *windows())

        def load_line(i: Scalar) -> Matrix:
            h = top + i if i <= (count - 1) * stride_h + reach_h else -1
            return load(line_of(x, h), (sources, word0), (config.ring[1], words))

        # Each turn brings `fresh` lines, and the turn before has left it `kept`.
        kept, fresh = max(reach_h + 1 - stride_h, 0), config.lines * stride_h
        leading, coming = [load_line(i) for i in range(kept)], [load_line(kept + i) for i in range(fresh)]
        for i, line in enumerate(leading):
            store(ring[i], (0, 0), line)
        for done in range(0, count, config.lines):
            first = kept + convert(done, config.index_type) * stride_h
            for i, line in enumerate(coming):
                store(ring[(first + i) % config.ring[0]], (0, 0), line)
            coming = [load_line(first + fresh + i) for i in range(fresh)]
            for p in range(done, min(done + config.lines, count)):
                for col, acc, bias in zip(columns, _products(ring, p * stride_h, weights, config), biases):
                    store(buffer, (0, col), finished(acc, bias, result, n, p0 + p, q, k0 + col))
                store(y.lines[p0 + p], (targets, k0), load(buffer, (0, 0), (TILE_M, filters)))

    for i in range(config.repeats):
        walk(group_id(2) * config.repeats + i)


def _products(ring: Array, top: Scalar, weights: list[Matrix], config: Config) -> list[Matrix]:
    """Groups that share a block of `weights` each multiply all of it, and keep only their own columns. So an
    infinity in one group reaches no other."""
    result = [fill(0, (TILE_M, TILE_N), float32) for _ in weights]
    for group in list(range(config.groups)):
        first = group * config.filters
        blocks = list(range(first // TILE_N, cdiv(first + config.filters, TILE_N)))
        acc = [fill(0, (TILE_M, TILE_N), float32) for _ in blocks]
        for k in list(range(0, _padded_depth(config), TILE_K)):
            a = _patches(ring, top, group, k, config)
            acc = [mad(a, weights[block][k : k + TILE_K], total) for block, total in zip(blocks, acc)]
        for block, total in zip(blocks, acc):
            result[block] = _from_column(first % TILE_N, total, result[block])
    return result


def _patches(ring: Array, top: Scalar, group: int, k: int, config: Config) -> Matrix:
    """One step of K of a group's matrix of patches, whose windows start in line `top`."""
    taps, words = config.window[0] * config.window[1], config.channels // config.per_word

    def element(_: Scalar, i: Scalar, j: Scalar) -> Scalar:
        tap, word = divmod(convert(k + j, int32) // config.per_word, words)
        r, s = divmod(min(tap, taps - 1), config.window[1])
        line = (convert(top, int32) + r * config.dilation[0]) % config.ring[0]
        shift, phase = divmod(s * config.dilation[1], config.stride[1])
        pixel = phase * _phase_length(config) + convert(i, int32) + shift
        bits = ring[line, where(tap < taps, pixel, config.ring[1] - 1), group * words + word]
        return bitcast(convert(bits >> j % config.per_word * 16, uint16), config.dtype)

    shape = TILE_M, min(TILE_K, _padded_depth(config) - k)
    return apply(element, fill(0, shape, config.dtype, "a"), coords=True)


def _phase_length(config: Config) -> int:
    """A line in shared memory is dealt out into as many phases as the stride, so a tap's pixels are
    neighbours there, and lie in different banks."""
    return TILE_M + (config.window[1] - 1) * config.dilation[1] // config.stride[1]


def _from_column(first: int, m: Matrix, before: Matrix) -> Matrix:
    return apply(lambda new, old, _, j: new if j >= first else old, m, before, coords=True)


def _padded_depth(config: Config) -> int:
    return int(cdiv(config.window[0] * config.window[1] * config.channels, TILE_K // 2) * TILE_K // 2)
