"""Copies into another layout or type."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from jointmatrix.dtypes import float32, uint32
from jointmatrix.language import (
    Array,
    Const,
    Matrix,
    Scalar,
    apply,
    bitcast,
    fill,
    load,
    round_to_tf32,
    store,
    tiles,
)
from jointmatrix.ops.common.kernels.hooks import Hook, apply_hook

_TF32_BITS = 0xFFFFE000
_LARGEST = 2.0**128 - 2.0**106  # that two tf32 values add up to, short of infinity
_LEAST = 2.0**-136  # of tf32
# From here on the high part is cut toward zero. A low part of the other sign could make a correction
# overflow, and so give the sum the wrong infinity.
_LARGE = 2.0**11


class Config(NamedTuple):
    tile: tuple[int, int]
    hook_axes: tuple[int, ...] = ()
    by_element: bool = False  # the source is packed along a batch axis, so it has no tiles


def _read(source: Array, batch: tuple[Scalar, ...], row: Scalar, col: Scalar, config: Config) -> Matrix:
    def element(_: Scalar, i: Scalar, j: Scalar) -> Scalar:
        is_inside = row + i < source.shape[-2] and col + j < source.shape[-1]
        return source[(*batch, row + i, col + j)] if is_inside else False

    if config.by_element:
        return apply(element, fill(0, config.tile, source.dtype), coords=True)
    return load(source[batch], (row, col), config.tile)


def copy_tiles(target: Array, source: Array, hook: Hook | None, config: Const) -> None:
    """Both are (*batch, rows, columns)."""
    (rows, cols), axes = config.tile, config.hook_axes
    for corner in tiles(source.shape, config.tile):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        m = _read(source, batch, row, col, config)
        if hook is not None:
            # Without a branch round each element, what the hook reads is all in flight at once.
            if row + rows <= source.shape[-2] and col + cols <= source.shape[-1]:
                m = apply_hook(hook, axes, m, source, corner, target.dtype, inside=True)
            else:
                m = apply_hook(hook, axes, m, source, corner, target.dtype)
        store(target[batch], (row, col), m)


def _tf32_terms(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The low part, the high part, and the high part again. Only the last may be infinite or NaN."""
    is_finite = abs(x) < inf
    y = min(max(x, -_LARGEST), _LARGEST) if is_finite else 0.0
    high = round_to_tf32(y) if abs(y) < _LARGE else bitcast(bitcast(y, uint32) & _TF32_BITS, float32)
    if 0 < abs(y) < _LEAST:  # as a zero it would make a NaN of an infinity
        high = -_LEAST if y < 0 else _LEAST
    return round_to_tf32(y - high), high, high if is_finite else round_to_tf32(x)


def split_into_tf32(target: Array, source: Array, low_at: Scalar, tile: Const) -> None:
    """`target` is (term, *batch, part, row, column), and `source` is (*batch, row, column)."""
    for corner in tiles(target.shape[1:], tile):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        m = load(source[batch[:-1]], (row, batch[-1] * target.shape[-1] + col), tile)
        low, high, main = apply(_tf32_terms, m)
        for at, term in (low_at, low), (1 - low_at, high), (2, main):
            store(target[(at, *batch)], (row, col), term)
