"""Convolution on any GPU: the ring of shared tiles, filled by `gather`.

Here and in the other kernels `x` is (n, h, w, c), and `w` is (group, filter, K).
"""

from __future__ import annotations

from typing import Any

from jointmatrix.compiler.gather import gather
from jointmatrix.compiler.language import Const, aligned, copy, fill, group_id, load, shared
from jointmatrix.ops.conv.sums import add_tap, after_products, whole_steps, write
from jointmatrix.ops.conv.windows import tap_offset, window_corner, within_window
from jointmatrix.ops.matmul.tiles import place, without_negative_zeros
from jointmatrix.ops.ring import my_part, ring, ring_product


def portable_conv(x: Any, w: Any, out: Any, windows: Any, config: Const, run: Const) -> None:
    (group,), row, col = place(group_id(0), out.d, config.tile[:2], config.swath)
    top, left = my_part(config)
    corner, filters = (group, row + top, col + left), aligned(w[group], 1).T

    def fetch(a: Any, b: Any, k: Any) -> None:
        gather(
            a,
            x,
            lambda i: window_corner(windows, row + i),
            lambda j: within_window(windows, group, k + j),
            run,
        )
        copy(b, filters, (k, col))

    def watch(sums: Any, done: Any) -> Any:
        return after_products(sums, out, windows, corner, done)

    sums = ring_product(config, whole_steps(out, windows.depth), fetch, watch)
    write(without_negative_zeros(sums), out, windows, corner)


def portable_depthwise(x: Any, w: Any, out: Any, windows: Any, config: Const, run: Const) -> None:
    """A matrix instruction would have one useful column. So each tap is a tile of FMAs, channels across."""
    tiles = shared((config.stages, *config.tile[:2]), x.dtype)
    _, row, col = place(group_id(0), out.d, config.tile[:2], config.swath)
    top, left = my_part(config)
    corner = (0, row + top, col + left)

    def fetch(tap: Any, stage: Any) -> None:
        down, across = tap_offset(windows, tap)
        gather(
            tiles[stage],
            x,
            lambda i: window_corner(windows, row + i),
            lambda j: (0, down, across, col + j),
            run,
        )

    def multiply(tap: Any, stage: Any, sums: Any, refill: Any) -> Any:
        refill()
        return add_tap(
            sums, load(tiles[stage], (top, left), sums.shape), w[0], out, windows, corner, tap, config
        )

    sums = ring(config.stages, windows.depth, fetch, multiply, fill(0, config.part[:2], config.sum_type))
    write(sums, out, windows, corner)
