"""A depthwise layer on any GPU. A matrix instruction would have one useful column, so each tap is FMAs."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.dtypes import int32
from jointmatrix.language import Const, barrier, convert, fill, group_id, load, shared
from jointmatrix.language.gather import gather
from jointmatrix.language.private import unrolled
from jointmatrix.ops.conv.blocks import LINE, line_corner, my_block, write_lines
from jointmatrix.ops.conv.sums import add_tap, tap_weights, write
from jointmatrix.ops.conv.windows import Divisor, divide, tap_offset, window_corner
from jointmatrix.ops.matmul.tiles import tile_origin
from jointmatrix.ops.ring import my_part, ring


class Staging(NamedTuple):
    """How the input under a block lies in shared memory, a pixel to a row.

    Each line of it is dealt out into as many phases as the stride, so a tap's pixels are neighbouring rows.
    """

    lines: Any
    phases: Divisor
    pitch: Divisor  # the pixels in a phase


def staged_depthwise(
    x: Any, w: Any, out: Any, windows: Any, staging: Any, config: Const, run: Const, room: Const
) -> None:
    """The rows of `config`'s tile and part are whole lines of a block."""
    (rows, channels, _), (lines, phases, pitch) = config.tile, staging
    pixels = shared((room, channels), x.dtype)
    block, (top, left) = my_block(out, windows, rows // LINE, channels)

    def of_row(i: Any) -> tuple[Any, ...]:
        strip, across = divide(i, pitch)
        down, phase = divide(strip, phases)
        return block[1] if down < lines else -1, top + down, left + across * phases.value + phase, 0

    gather(pixels, x, of_row, lambda j: (0, 0, 0, block[4] + j), run)
    barrier()

    first, channel = my_part(config)
    mine, part = [first // LINE + i for i in unrolled(config.part[0] // LINE)], (LINE, config.part[1])
    block, apart = (*block[:4], block[4] + channel), windows.stride[0] * phases.value * pitch.value
    sums = tuple(fill(0, part, config.sum_type) for _ in mine)
    for tap in range(windows.depth):
        down, across = tap_offset(windows, tap)
        shift, phase = divide(across, phases)
        start = (down * phases.value + phase) * pitch.value + shift
        weights = tap_weights(w[0], tap, block[4], part[1], config)

        def add(line: Any, total: Any) -> Any:
            inputs = load(pixels, (start + convert(line, int32) * apart, channel), part)
            return add_tap(total, inputs, weights, out, windows, line_corner(out, block, line), tap, config)

        sums = tuple(add(line, total) for line, total in zip(mine, sums))
    write_lines(sums, out, windows, block, mine)


def gathered_depthwise(x: Any, w: Any, out: Any, windows: Any, config: Const, run: Const) -> None:
    """For windows too far apart, or too wide, to be staged: each tap's pixels go through the ring."""
    tiles = shared((config.stages, *config.tile[:2]), x.dtype)
    _, row, col = tile_origin(group_id(0), out.d, config.tile[:2], config.group_m)
    top, left = my_part(config)
    corner = (0, row + top, col + left)

    def fetch(tap: Any, stage: Any) -> None:
        at = (0, *tap_offset(windows, tap))
        gather(tiles[stage], x, lambda i: window_corner(windows, row + i), lambda j: (*at, col + j), run)

    def multiply(tap: Any, stage: Any, sums: Any, refill: Any) -> Any:
        refill()
        inputs = load(tiles[stage], (top, left), sums.shape)
        weights = tap_weights(w[0], tap, corner[2], sums.shape[1], config)
        return add_tap(sums, inputs, weights, out, windows, corner, tap, config)

    sums = ring(config.stages, windows.depth, fetch, multiply, fill(0, config.part[:2], config.sum_type))
    write(sums, out, windows, corner)
