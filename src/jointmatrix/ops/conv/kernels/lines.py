"""A batch of images as the depthwise and grouped kernels walk it: a line of every image at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.dtypes import DType
from jointmatrix.language import Array, Matrix, Scalar, apply, convert, fill, load, where


class ElementHook(NamedTuple):
    function: Any
    coordinates: Any  # how many it takes after the value; known at compile time


class Images(NamedTuple):
    """Pixel (n, h, w) is `lines[h, first_row + n * image_rows + w * pixel_rows]`, so that one gather takes
    pixels of several images."""

    lines: Array  # (h, row, channel)
    count: Scalar
    height: Scalar
    width: Scalar
    first_row: Scalar
    image_rows: Scalar
    pixel_rows: Scalar


class Result(NamedTuple):
    """Where the sums go, and what is done to them."""

    images: Images
    bias: Array | None  # (1, filter)
    epilogue: ElementHook | None
    work_type: DType  # in which the bias is added


def counting(first: Scalar, count: int, dtype: DType) -> Matrix:
    """The column of `count` integers from `first`."""
    return apply(lambda _, i, j: convert(first + i, dtype), fill(0, (count, 1), dtype), coords=True)


def line_of(images: Images, h: Scalar) -> Array:
    """`images.lines[h]`. In the padding it has no channels, and so reads as zeros."""
    inside = 0 <= h < images.height
    return images.lines[where(inside, h, 0), :, : where(inside, 2**31, 0)]


def rows_of(images: Images, n: Matrix, w: Matrix) -> Matrix:
    """The rows of `images.lines[h]` that hold these pixels, or -1 outside the images."""

    def row(n: Scalar, w: Scalar) -> Scalar:
        inside = (n < images.count) & (w >= 0) & (w < images.width)
        return where(inside, images.first_row + n * images.image_rows + w * images.pixel_rows, -1)

    return apply(row, n, w)


def through_hook(
    hook: ElementHook,
    m: Matrix,
    dtype: DType,
    y: Images,
    n: Matrix,
    p: Scalar,
    q: Matrix,
    k: Scalar,
    *step: Scalar,
) -> Matrix:
    """Row i of `m` is pixel (n[i], p, q[i]), from filter `k`. The hook sees no element outside `y`."""

    def element(x: Scalar, n: Scalar, q: Scalar, _: Scalar, j: Scalar) -> Scalar:
        exists = n < y.count and q < y.width and k + j < y.lines.shape[2]
        at = int(n), k + j, int(p), int(q), *step
        return convert(hook.function(x, *at[: hook.coordinates]) if exists else False, dtype)

    return apply(element, m, n, q, coords=True)


def load_bias(result: Result, k: Scalar, count: int) -> Matrix | None:
    return None if result.bias is None else load(result.bias, (0, k), (1, count), dtype=result.work_type)


def finished(
    acc: Matrix, bias: Matrix | None, result: Result, n: Matrix, p: Scalar, q: Matrix, k: Scalar
) -> Matrix:
    y, total = result.images, convert(acc, result.work_type)
    if bias is not None:
        total = total + bias
    if result.epilogue is None:
        return convert(total, y.lines.dtype)
    return through_hook(result.epilogue, total, y.lines.dtype, y, n, p, q, k)
