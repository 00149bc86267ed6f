"""A convolution as the product of its patches and its filters, on every target."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, uint32
from jointmatrix.language import Array, Const, Matrix, Scalar, apply, convert, fill, load, mad, store, tiles
from jointmatrix.ops.common.kernels.hooks import Hook, StepHook, is_due


class Config(NamedTuple):
    tile: tuple[int, int, int]  # pixels, filters, and the K of one step
    a_type: DType  # as `mad` takes it
    b_type: DType
    acc_type: DType
    work_type: DType  # in which the bias is added
    accumulator_coordinates: int  # how many that hook takes
    epilogue_coordinates: int


class Output(NamedTuple):
    """Where the sums go, and what is done to them."""

    y: Array  # (group, pixel, filter) if it is channels-last; else (group, image, pixel, filter)
    size: tuple[Scalar, Scalar]  # of one image
    bias: Array | None  # (group, 1, filter)
    epilogue: Hook | None


def conv(patches: Array, w: Array, out: Output, on_accumulator: StepHook | None, config: Const) -> None:
    """`patches` is (group, pixel, K), and `w` is (group, filter, K). With a hook, a tile's K is its step."""
    y, (rows, cols, depth) = out.y, config.tile
    for corner in tiles((y.shape[0], _pixels(y), y.shape[-1]), (rows, cols)):
        group, row, col = corner
        acc = fill(0, (rows, cols), config.acc_type)
        for k in range(0, w.shape[2], depth):
            a = load(patches[group], (row, k), (rows, depth), "a", config.a_type)
            b = load(w[group].T, (k, col), (depth, cols), "b", config.b_type)
            acc = mad(a, b, acc)
            if on_accumulator is not None and is_due(on_accumulator, k // depth):
                hook, count = on_accumulator.function, config.accumulator_coordinates
                acc = _through_hook(hook, count, acc, acc.dtype, out, corner, k // depth)

        # A sum of -0 becomes +0 if K is padded, which depends on the tile. So it always does.
        total = convert(acc + 0.0 if acc.dtype.is_float else acc, config.work_type)
        if out.bias is not None:
            total += load(out.bias[group], (0, col), (1, cols), dtype=config.work_type)
        if out.epilogue is not None:
            total = _through_hook(out.epilogue, config.epilogue_coordinates, total, y.dtype, out, corner)
        if y.ndim == 3:
            store(y[group], (row, col), total)
        else:  # each image that the tile reaches into keeps its own rows of it
            result, area = convert(total, y.dtype), y.shape[2]
            for image in range(row // area, min((row + rows - 1) // area + 1, y.shape[1])):
                store(y[group, image], (row - image * area, col), result)


def _pixels(y: Array) -> Scalar:
    return y.shape[1] if y.ndim == 3 else y.shape[1] * y.shape[2]


def _through_hook(
    hook: Hook, count: int, m: Matrix, dtype: DType, out: Output, corner: tuple[Scalar, ...], *step: Scalar
) -> Matrix:
    """The hook takes `count` coordinates, and sees no element outside the result."""
    (group, row, col), pixels, filters = corner, _pixels(out.y), out.y.shape[-1]

    def element(x: Scalar, i: Scalar, j: Scalar) -> Scalar:
        line, q = divmod(convert(row + i, uint32), out.size[1])
        n, p = divmod(line, out.size[0])
        at = int(n), group * filters + (col + j), int(p), int(q), *step
        exists = row + i < pixels and col + j < filters
        return convert(hook(x, *at[:count]) if exists else False, dtype)

    return apply(element, m, coords=True)
