"""Convolution on the CPU. Compiled for a GPU's target, it is the emulation of that GPU's kernels."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.cpu.language import empty_part, fill_part, gather_part, mad_step
from jointmatrix.language import Const, convert, group_count, group_id, load, mad
from jointmatrix.ops.conv.sums import Output, add_tap, after_products, tap_weights, write
from jointmatrix.ops.conv.windows import tap_offset, window_corner, within_window
from jointmatrix.ops.matmul.cpu import COLUMN_UNIT, ROW_UNIT, tile_side
from jointmatrix.ops.matmul.tiles import factor_type, without_negative_zeros


def _my_tile(d: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The corner and the extent. The grid counts the tiles across, the tiles down and the groups."""
    _, m, n = d.shape
    rows, cols = tile_side(m, group_count(1), ROW_UNIT), tile_side(n, group_count(0), COLUMN_UNIT)
    row, col = group_id(1) * rows, group_id(0) * cols
    return (group_id(2), row, col), (min(rows, m - row), min(cols, n - col))


def _takes_sums_as_they_are(out: Output) -> bool:
    return out.planes is None and out.bias is None and out.epilogue is None


def cpu_conv(x: Any, w: Any, out: Any, windows: Any, config: Const, run: Const) -> None:
    tile_m, tile_n, tile_k = config.tile
    corner, extent = _my_tile(out.d)
    group, row, col = corner
    room = (tile_m, tile_n), config.sum_type, extent
    sums = empty_part(*room) if config.stepped else fill_part(0, *room)
    is_direct = config.stepped and out.d.dtype is config.sum_type and _takes_sums_as_they_are(out)
    for k in range(0, max(windows.depth, config.stepped), tile_k):
        patches = gather_part(
            x,
            lambda i: window_corner(windows, row + i),
            lambda j: within_window(windows, group, k + j),
            run,
            (tile_m, tile_k),
            (extent[0], min(tile_k, windows.depth - k)),
        )
        filters = load(
            w[group].T, (k, col), (tile_k, tile_n), "b", factor_type(config.b_type, config.sum_type)
        )
        patches = convert(patches, factor_type(config.a_type, config.sum_type))
        if config.stepped:
            last = (k + tile_k >= windows.depth, out.d[group], (row, col)) if is_direct else None
            sums = mad_step(patches, filters, sums, k == 0, last)
        else:
            sums = mad(patches, filters, sums)
        sums = after_products(sums, out, windows, corner, k + tile_k)
    if not is_direct:
        write(sums if config.stepped else without_negative_zeros(sums), out, windows, corner)


def cpu_depthwise(x: Any, w: Any, out: Any, windows: Any, config: Const, run: Const) -> None:
    corner, extent = _my_tile(out.d)
    _, row, col = corner
    sums = fill_part(0, config.tile[:2], config.sum_type, extent)
    for tap in range(windows.depth):
        down, across = tap_offset(windows, tap)
        pixels = gather_part(
            x,
            lambda i: window_corner(windows, row + i),
            lambda j: (0, down, across, col + j),
            run,
            sums.shape,
            extent,
        )
        sums = add_tap(
            sums,
            pixels,
            tap_weights(w[0], tap, col, sums.shape[1], config),
            out,
            windows,
            corner,
            tap,
            config,
        )
    write(sums, out, windows, corner)


def reorder_filters(target: Any, source: Any) -> None:
    """Copies (filter, r, s, c) arrays. There are too few taps to transpose in vectors."""
    to, of = target[group_id(0)], source[group_id(0)]
    for r in range(of.shape[0]):
        for s in range(of.shape[1]):
            for c in range(of.shape[2]):
                to[r, s, c] = of[r, s, c]
