"""`a @ b.T` for operands that are widened or scaled on their way, in the kernel language."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from jointmatrix.compiler.functions import where
from jointmatrix.compiler.language import (
    Const,
    apply,
    bitcast,
    columns,
    convert,
    fill,
    fma,
    load,
    mad,
    prefetch,
    store,
)
from jointmatrix.compiler.packed import in_whole_bytes
from jointmatrix.compiler.tiles import tiles
from jointmatrix.dtypes import DType
from jointmatrix.ops.hooks import apply_hook
from jointmatrix.ops.matmul.tiles import batch_index, finish

HOOK_STEP = 128  # the stored values of K between two calls of `on_accumulator`
_MOST_CHOICES = 8
# What the scales multiply: each value before the product, each step's sums, or the finished sums.
Scaling = Literal["values", "steps", "total"]


class Factor(NamedTuple):
    """An operand as (*batch, rows, K). Its scales and zeros have no batch axes, and may be None."""

    data: Any
    scales: Any
    zeros: Any


class Widening(NamedTuple):
    """How a `Factor` becomes an operand of `mad`."""

    dtype: DType  # as `mad` takes it
    work_type: DType  # in which its zeros, and any scales of its values, are applied
    block: tuple[int | None, int | None]


class Config(NamedTuple):
    a: Widening
    b: Widening
    scaling: Scaling
    sum_type: DType  # of `mad`
    total_type: DType  # of scaled sums
    tile: tuple[int, int, int]  # of the result, and the K of one turn
    step: int  # the K of one product, if steps are scaled
    prefetch: bool = False


class Observer(NamedTuple):
    """`on_accumulator`. All but the hook is `Known`."""

    hook: Any
    axes: Any  # of the result, that are its coordinates; None if it takes none
    bits_type: DType  # as wide as the sums


def _element(array: Any, row: Any, col: Any) -> Any:
    """Past the array's end, one of its last row or column."""
    return array[min(row, array.shape[0] - 1), min(col, array.shape[1] - 1)]


def _chosen(choices: Any, index: Any, length: int) -> Any:
    """`choices[index // length]`. Where the index is a tile's coordinate, it is settled at compile time."""
    result = choices[0]
    for number, other in enumerate(choices[1:]):
        result = where(index >= (number + 1) * length, other, result)
    return result


def _of_rows(
    array: Any, height: int | None, row: Any, shape: tuple[int, int], group: Any, dtype: DType
) -> Any:
    """One group's scales or zeros for a tile's rows, as a column or a row of this shape; or one for all."""
    rows = shape[0] * shape[1]
    if height is None or height % rows == 0:
        return fill(_element(array, 0 if height is None else row // height, group), (1, 1), dtype)
    if height == 1 and shape[1] == 1:
        return load(array, (row, group), shape, dtype=dtype)
    if height == 1:
        return load(array.T, (group, row), shape, dtype=dtype)
    if rows % height == 0 and rows // height <= _MOST_CHOICES:
        blocks = [convert(_element(array, row // height + i, group), dtype) for i in range(rows // height)]
        return apply(lambda _, i, j: _chosen(blocks, i + j, height), fill(0, shape, dtype), coords=True)

    def find(_: Any, i: Any, j: Any) -> Any:
        return convert(_element(array, (row + i + j) // height, group), dtype)

    return apply(find, fill(0, shape, dtype), coords=True)


def _of_tile(array: Any, block: tuple[int | None, int | None], values: Any, row: Any, k: Any) -> Any:
    """The scales or zeros of a tile of `values`, in their type, and in a shape that broadcasts to them."""
    (height, width), (rows, depth), dtype = block, values.shape, values.dtype
    if width is None or width % depth == 0:
        return _of_rows(array, height, row, (rows, 1), 0 if width is None else k // width, dtype)
    if height == 1 and depth % width == 0 and depth // width <= _MOST_CHOICES:
        groups = [_of_rows(array, 1, row, (rows, 1), k // width + i, dtype) for i in range(depth // width)]
        return apply(lambda _, *x: _chosen(x[:-2], x[-1], width), values, *groups, coords=True)

    def find(_: Any, i: Any, j: Any) -> Any:
        return convert(_element(array, 0 if height is None else (row + i) // height, (k + j) // width), dtype)

    return apply(find, values, coords=True)


def _widened(x: Factor, how: Widening, corner: tuple[Any, ...], shape: tuple[int, int], scale: bool) -> Any:
    (batch, row, k), has_scales = corner, scale and x.scales is not None
    data = x.data[batch_index(x.data, batch)]
    if x.zeros is None and not has_scales:
        return load(data, (row, k), shape, "a", how.dtype)
    values = load(data, (row, k), shape, "a", how.work_type)
    if x.zeros is not None:
        values = values - _of_tile(x.zeros, how.block, values, row, k)
    if has_scales:
        values = values * _of_tile(x.scales, how.block, values, row, k)
    return convert(values, how.dtype)


def _scales(a: Factor, b: Factor, row: Any, col: Any, k: Any, config: Config) -> Any:
    """Those that broadcast to a tile of sums whose products start at `k`."""

    def of(x: Factor, how: Widening, start: Any, shape: tuple[int, int]) -> Any:
        height, width = how.block
        return _of_rows(x.scales, height, start, shape, 0 if width is None else k // width, config.total_type)

    left = [] if a.scales is None else [of(a, config.a, row, (config.tile[0], 1))]
    return left if b.scales is None else [*left, of(b, config.b, col, (1, config.tile[1]))]


def _scaled(total: Any, scale: Any, other: Any = 1) -> Any:
    return total * (scale * other)


def _add_scaled(total: Any, sums: Any, scale: Any, other: Any = 1) -> Any:
    return fma(convert(sums, total.dtype), scale * other, total)


def _within(m: Any, count: Any) -> Any:
    return apply(lambda value, i, j: value if j < count else 0, m, coords=True)


def _add_turn(acc: Any, a: Factor, b: Factor, corner: tuple[Any, ...], k: Any, config: Config) -> Any:
    (batch, row, col), (rows, cols, depth), on_values = corner, config.tile, config.scaling == "values"
    step = config.step if config.scaling == "steps" else depth
    is_cut = step < depth and a.data.dtype.bits == 4  # short runs of bytes are slow to load
    whole = _widened(a, config.a, (batch, row, k), (rows, depth), False) if is_cut else None
    for offset in list(range(0, depth, step)):
        at = k + offset
        scales = _scales(a, b, row, col, at, config) if config.scaling == "steps" else None
        x = (
            columns(whole, offset, step)
            if is_cut
            else _widened(a, config.a, (batch, row, at), (rows, step), on_values)
        )
        y = _widened(b, config.b, (batch, col, at), (cols, step), on_values)
        if a.zeros is not None and b.zeros is not None:  # one of them must be 0 past the end of K
            y = _within(y, b.data.shape[-1] - at)
        if scales is None:
            acc = mad(x, y.T, acc)
        else:
            acc = apply(_add_scaled, acc, mad(x, y.T, fill(0, (rows, cols), config.sum_type)), *scales)
    return acc


def _zeros(config: Config) -> Any:
    return fill(0, config.tile[:2], config.total_type if config.scaling == "steps" else config.sum_type)


def _total(acc: Any, a: Factor, b: Factor, row: Any, col: Any, config: Config) -> Any:
    total = convert(acc, config.total_type)
    if config.scaling == "total" and not (a.scales is None and b.scales is None):
        return apply(_scaled, total, *_scales(a, b, row, col, 0, config))
    return total


def _prefetch(x: Factor, how: Widening, row: Any, rows: int, k: Any) -> None:
    """A tile's first scales, so that no product waits for them."""
    if x.scales is not None and how.block[0] == 1:
        prefetch(
            x.scales,
            (row, 0 if how.block[1] is None else k // how.block[1]),
            (rows, 1 if how.block[1] is None else 32),
        )


def scaled_matmul(a: Factor, b: Factor, d: Any, turns: Any, tail: Any, config: Const) -> None:
    """Without a `tail`, K has parts of so many `turns`, whose sums go along `d`'s last batch axis."""
    rows, cols, depth = config.tile
    for corner in tiles(d.shape, (rows, cols)):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        start, stop = 0, b.data.shape[-1]
        if tail is None:
            start = batch[-1] * turns * depth
            stop = min(stop, start + turns * depth)
        if config.prefetch:
            _prefetch(a, config.a, row, rows, start)
            _prefetch(b, config.b, col, cols, start)
        acc = _zeros(config)
        for k in range(start, stop, depth):
            acc = _add_turn(acc, a, b, (batch[:-1] if tail is None else batch, row, col), k, config)
        total = _total(acc, a, b, row, col, config)
        result = total if tail is None else finish(total, d, batch, row, col, tail)
        store(in_whole_bytes(d[batch]), (row, col), result)


def observed_matmul(
    a: Factor, b: Factor, d: Any, turns: Any, tail: Any, observer: Any, config: Const
) -> None:
    """With the bits of `scaled_matmul` in parts of so many `turns`. After each turn the hook sees the scaled
    sum of the finished parts and the current one. A sum that it changes takes the place of both."""
    rows, cols, depth = config.tile

    def resume(seen: Any, new: Any, done: Any, acc: Any) -> tuple[Any, Any]:
        is_same = bitcast(seen, observer.bits_type) == bitcast(new, observer.bits_type)
        return done if is_same else new, acc if is_same else 0

    def at_step(value: Any, *at: Any) -> Any:
        return observer.hook(value) if observer.axes is None else observer.hook(value, *at, k // depth)

    for corner in tiles(d.shape, (rows, cols)):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        done = fill(0, (rows, cols), config.total_type)
        for start in range(0, b.data.shape[-1], turns * depth):
            acc = _zeros(config)
            for k in range(start, min(b.data.shape[-1], start + turns * depth), depth):
                acc = _add_turn(acc, a, b, (batch, row, col), k, config)
                seen = done + _total(acc, a, b, row, col, config)
                new = apply_hook(at_step, observer.axes or (), seen, d, corner, config.total_type)
                done, acc = apply(resume, seen, new, done, acc)
            done += _total(acc, a, b, row, col, config)
        store(in_whole_bytes(d[batch]), (row, col), finish(done, d, batch, row, col, tail))
