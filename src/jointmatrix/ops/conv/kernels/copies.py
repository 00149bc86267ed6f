"""Copies of a convolution's operands that the general one would be slow at."""

from __future__ import annotations

from jointmatrix.dtypes import uint32
from jointmatrix.language import Array, Const, Scalar, apply, convert, group_id, load, store
from jointmatrix.ops.common.kernels.hooks import Hook


def apply_to_pixels(
    target: Array, source: Array, hook: Hook, size: tuple[Scalar, Scalar], tile: Const, coordinates: Const
) -> None:
    """Both are (pixel, channel), in images of `size`. The grid counts tiles down and across.

    A masked layer waits for this kernel, so it must be tiny.
    """
    row, col = group_id(0) * tile[0], group_id(1) * tile[1]

    def element(x: Scalar, i: Scalar, j: Scalar) -> Scalar:
        """Past the end it repeats the last element's coordinates, since a branch would cost more."""
        line, across = divmod(convert(min(row + i, source.shape[0] - 1), uint32), size[1])
        image, down = divmod(line, size[0])
        at = int(image), min(col + j, source.shape[1] - 1), int(down), int(across)
        return convert(hook(x, *at[:coordinates]), target.dtype)

    store(target, (row, col), apply(element, load(source, (row, col), tile), coords=True))


def pad(target: Array, source: Array, tile: Const) -> None:
    """Both have three axes, and `target` is the larger. The grid counts tiles down, across and deep."""
    corner = group_id(0) * tile[0], group_id(1) * tile[1]
    store(target[group_id(2)], corner, load(source[group_id(2)], corner, tile))


def reorder_filters(target: Array, source: Array) -> None:
    """On the CPU, for (filter, r, s, c) arrays. There are too few taps to transpose in vectors."""
    to, of = target[group_id(0)], source[group_id(0)]
    for r in range(of.shape[0]):
        for s in range(of.shape[1]):
            for c in range(of.shape[2]):
                to[r, s, c] = of[r, s, c]
