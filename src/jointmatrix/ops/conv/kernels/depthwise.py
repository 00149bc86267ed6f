"""A depthwise layer. A matrix instruction would have one useful column, so each tap is FMAs.

A matrix has a column for each channel, and a row for each strip: a few outputs of one line, whose windows
overlap. The kernel walks down the lines. It loads each input of a strip once, and adds it to every sum that
it belongs to.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, float32, tf32, uint32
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
    fma,
    group_id,
    load,
    store,
    where,
)
from jointmatrix.ops.conv.kernels.lines import (
    ElementHook,
    Images,
    Result,
    counting,
    finished,
    line_of,
    load_bias,
    rows_of,
    through_hook,
)


class Axis(NamedTuple):
    """The windows along one axis of the image."""

    stride: Scalar
    dilation: Scalar
    padding: Scalar
    spacing: Scalar  # the least distance of outputs whose taps lie on one lattice; 1 without dilation


class Config(NamedTuple):
    tile: tuple[int, int]  # strips, and channels
    strip: int  # the outputs in one
    window: tuple[int, int]  # the taps that are unrolled: all, one row of them, or one
    shift: tuple[int, int]  # the taps from one output's window to the next one's; at most `window`
    # How many turns' lines are on their way from memory. With 0, `window` is only a part, and neither lines
    # nor weights stay in registers.
    ahead: int
    factor_type: DType
    acc_type: DType
    index_type: DType  # of pixels' coordinates and rows
    hook_step: int  # the taps between two calls of `on_accumulator`


def depthwise(
    x: Images,
    w: Array,
    result: Result,
    on_accumulator: ElementHook | None,
    down: Axis,
    across: Axis,
    height: Scalar,
    config: Const,
) -> None:
    """`w` is (r, s, channel). The grid counts tiles of channels, bands of `height` lines, and strips."""
    y, (window_r, window_s), (shift_r, shift_s) = result.images, config.window, config.shift
    channel, outputs = group_id(0) * config.tile[1], list(range(config.strip))
    p0 = _first_output(convert(group_id(1), config.index_type), height, down.spacing)
    count = min(height, cdiv(y.height - p0, down.spacing))
    strips = counting(group_id(2) * config.tile[0], config.tile[0], config.index_type)
    in_line = cdiv(y.width, config.strip * across.spacing) * across.spacing
    n, q0 = strips // in_line, _first_output(strips % in_line, config.strip, across.spacing)
    top, left = p0 * down.stride - down.padding, q0 * across.stride - across.padding
    columns = [q0 + j * across.spacing for j in outputs]
    targets = [rows_of(y, n, q) for q in columns]
    zeros, bias = fill(0, config.tile, config.acc_type), load_bias(result, channel, config.tile[1])

    def find_inputs(s0: Scalar) -> list[Matrix]:
        places = [divmod(i, shift_s) for i in range((config.strip - 1) * shift_s + window_s)]
        return [rows_of(x, n, left + _offset(across, j, s0 + s)) for j, s in places]

    def load_line(h: Scalar, inputs: list[Matrix]) -> list[Matrix]:
        line = line_of(x, h)
        return [load(line, (rows, channel), config.tile) for rows in inputs]

    def load_weights(r: Scalar, s0: Scalar) -> list[Matrix]:
        """Unlike a `load`'s, these elements share the work of finding their addresses."""
        like, last = fill(0, (1, config.tile[1]), w.dtype), w.shape[2] - 1
        taps = [
            apply(lambda _, i, j: w[r, s0 + s, min(channel + j, last)], like, coords=True)
            for s in range(window_s)
        ]
        return [_factor(m, config) for m in taps]

    def add_taps(acc: list[Matrix], line: list[Matrix], weights: list[Matrix]) -> list[Matrix]:
        def of_channel(*values: Scalar) -> list[Scalar]:
            sums, pixels = values[: len(acc)], values[len(acc) : -window_s]
            for s, weight in enumerate(values[-window_s:]):
                sums = tuple([fma(pixels[j * shift_s + s], weight, sums[j]) for j in outputs])
            return list(sums)

        return list(apply(of_channel, *acc, *line, *weights))

    def write(acc: list[Matrix], p: Scalar) -> None:
        for total, q, rows in zip(acc, columns, targets):
            store(y.lines[p], (rows, channel), finished(total, bias, result, n, p, q, channel))

    if config.ahead:
        weights, inputs = [load_weights(r, 0) for r in range(window_r)], find_inputs(0)
        depth, needed = cdiv(window_r, shift_r), (count - 1) * shift_r + window_r

        def load_turn(turn: Scalar) -> list[list[Matrix]]:
            is_needed = [turn * shift_r + r < needed for r in range(shift_r)]
            return [
                load_line(where(is_needed[r], top + _offset(down, turn, r), -1), inputs)
                for r in range(shift_r)
            ]

        # In each turn, `open_sums[i]` is the output line `turn - i`.
        open_sums, slots = [[zeros for _ in outputs] for _ in range(depth)], list(range(config.ahead))
        coming = [load_turn(slot) for slot in slots]
        for first in range(0, count + depth - 1, config.ahead):
            for slot in slots:
                turn = convert(first, config.index_type) + slot
                lines = [[_factor(m, config) for m in line] for line in coming[slot]]
                coming[slot] = load_turn(turn + config.ahead)
                for i in reversed(list(range(depth))):
                    if 0 <= turn - i < count:
                        acc = open_sums[i - 1] if i else [zeros for _ in outputs]
                        for line, row in zip(lines, weights[i * shift_r :]):
                            acc = add_taps(acc, line, row)
                        if i == depth - 1:
                            write(acc, p0 + (turn - i) * down.spacing)
                        else:
                            open_sums[i] = acc
        return

    for turn in range(count):
        acc, p = [zeros for _ in outputs], p0 + turn * down.spacing
        for r in range(w.shape[0]):
            for s in [0] if window_s > 1 else range(w.shape[1]):
                line = load_line(top + _offset(down, turn, r), find_inputs(s))
                acc = add_taps(acc, [_factor(m, config) for m in line], load_weights(r, s))
                step, tap = divmod(r * w.shape[1] + s, config.hook_step)
                is_last = r == w.shape[0] - 1 and s == w.shape[1] - 1
                if on_accumulator is not None and (tap == config.hook_step - 1 or is_last):
                    at = [(n, p, q, channel, step) for q in columns]
                    acc = [through_hook(on_accumulator, m, m.dtype, y, *place) for m, place in zip(acc, at)]
        write(acc, p)


def _first_output(part: Scalar | Matrix, length: Scalar, spacing: Scalar) -> Scalar | Matrix:
    """Each part of an axis has `length` outputs that are `spacing` apart, so that many parts interleave."""
    return part // spacing * spacing * length + part % spacing


def _offset(axis: Axis, output: Scalar, tap: Scalar) -> Scalar:
    """From the first tap of a part's first output."""
    return output * axis.spacing * axis.stride + tap * axis.dilation


def _factor(m: Matrix, config: Config) -> Matrix:
    if config.factor_type is tf32:
        return bitcast(bitcast(m, uint32) >> 13 << 13, float32)
    return convert(m, config.acc_type)
