"""Convolution on any GPU: the ring of shared tiles, filled by `gather`.

Here and in the other kernels `x` is (n, h, w, c), and `w` is (group, filter, K).
"""

from __future__ import annotations

from typing import Any

from jointmatrix.language import Const, copy, group_id
from jointmatrix.language.gather import gather
from jointmatrix.language.private import aligned
from jointmatrix.ops.conv.sums import after_products, whole_steps, write
from jointmatrix.ops.conv.windows import window_corner, within_window
from jointmatrix.ops.matmul.tiles import tile_origin, without_negative_zeros
from jointmatrix.ops.ring import my_part, ring_product


def portable_conv(x: Any, w: Any, out: Any, windows: Any, config: Const, run: Const) -> None:
    (group,), row, col = tile_origin(group_id(0), out.d, config.tile[:2], config.group_m)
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
