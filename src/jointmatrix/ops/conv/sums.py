"""In the kernel language: what happens to a tile of sums, whichever kernel made it."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.dtypes import DType, float32, tf32, uint32
from jointmatrix.language import apply, bitcast, cdiv, convert, fill, fma, load, store
from jointmatrix.language.product import TF32_BITS
from jointmatrix.ops.conv.windows import Windows, output_pixel
from jointmatrix.ops.hooks import apply_hook, is_due


class Output(NamedTuple):
    """A corner of a tile is (group, pixel, filter). A part that is not needed is None."""

    d: Any  # the result, with those axes; with `planes` it only gives their sizes
    planes: Any  # a result that is not channels-last, as (group, image, pixel, filter)
    bias: Any  # (group, 1, filter)
    epilogue: Any
    on_accumulator: Any
    work_type: DType  # in which the bias is added
    # The rest is `Known`.
    epilogue_coordinates: Any
    accumulator_coordinates: Any
    step: Any  # how many products lie between two calls of `on_accumulator`


def _hooked(
    hook: Any, count: int, m: Any, dtype: DType, d: Any, windows: Windows, corner: Any, step: Any
) -> Any:
    def at_pixel(x: Any, group: Any, row: Any, col: Any) -> Any:
        n, p, q = output_pixel(windows, row)
        return hook(x, *(int(n), group * d.shape[2] + col, int(p), int(q), step)[:count])

    return apply_hook(at_pixel, (0, 1, 2), m, d, corner, dtype)


def whole_steps(out: Output, depth: Any) -> Any:
    """How far K must be summed, zeros included, for `on_accumulator` to see the last step."""
    return depth if out.on_accumulator is None else cdiv(depth, out.step) * out.step


def after_products(sums: Any, out: Output, windows: Windows, corner: Any, done: Any) -> Any:
    """The sums of the first `done` products, through `on_accumulator` if they end a step."""
    if out.on_accumulator is not None and done % out.step == 0 and done - out.step < windows.depth:
        hook, count, step = out.on_accumulator, out.accumulator_coordinates, done // out.step - 1
        if is_due(hook, step):
            sums = _hooked(hook, count, sums, sums.dtype, out.d, windows, corner, step)
    return sums


def _factor(m: Any, config: Any) -> Any:
    if config.a_type is tf32:
        return bitcast(bitcast(m, uint32) & TF32_BITS, float32)
    return convert(m, config.sum_type)


def tap_weights(w: Any, tap: Any, first: Any, count: int, config: Any) -> Any:
    """A row of a depthwise layer's weights, from `w` = (channel, tap).

    Unlike those of a `load`, these addresses are worked out once, ahead of the loop over the taps.
    """
    zeros, last = fill(0, (1, count), w.dtype), w.shape[0] - 1
    return _factor(apply(lambda _, i, j: w[min(first + j, last), tap], zeros, coords=True), config)


def add_tap(
    sums: Any, x: Any, weights: Any, out: Output, windows: Windows, corner: Any, tap: Any, config: Any
) -> Any:
    """One step of a depthwise layer. `x` is a tile of pixels by channels."""
    sums = fma(_factor(convert(x, use="accumulator"), config), weights, sums)
    done = tap + 1 if tap + 1 < windows.depth else whole_steps(out, tap + 1)
    return after_products(sums, out, windows, corner, done)


def finish(sums: Any, out: Output, windows: Windows, corner: Any) -> Any:
    x = convert(sums, out.work_type)
    if out.bias is not None:
        x = x + load(out.bias[corner[0]], (0, corner[2]), (1, x.shape[1]), dtype=out.work_type)
    if out.epilogue is None:
        return convert(x, out.d.dtype)
    return _hooked(out.epilogue, out.epilogue_coordinates, x, out.d.dtype, out.d, windows, corner, 0)


def write(sums: Any, out: Output, windows: Windows, corner: Any) -> None:
    result, (group, row, col) = finish(sums, out, windows, corner), corner
    if out.planes is None:
        store(out.d[group], (row, col), result)
    else:
        # Each image that the tile reaches into keeps its own rows of it.
        first = output_pixel(windows, row)[0]
        last = output_pixel(windows, min(row + result.shape[0], out.d.shape[1]) - 1)[0]
        for image in range(first, last + 1):
            store(out.planes[group, image], (row - image * out.planes.shape[2], col), result)
