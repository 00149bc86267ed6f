"""`a @ b.T` for operands that are widened or scaled on their way, in the kernel language."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from jointmatrix.compiler.language import Const, apply, bitcast, columns, convert, fill, fma, load, mad, store
from jointmatrix.compiler.packed import in_whole_bytes
from jointmatrix.compiler.tiles import tiles
from jointmatrix.dtypes import DType
from jointmatrix.ops.hooks import apply_hook
from jointmatrix.ops.matmul.tiles import batch_index, finish

HOOK_STEP = 128  # the stored values of K between two calls of `on_accumulator`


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
    # What the scales multiply: each value before the product, each step's sums, or the finished sums.
    scaling: Literal["values", "steps", "total"]
    sum_type: DType  # of `mad`
    total_type: DType  # of scaled sums
    tile: tuple[int, int, int]  # of one product's result, and the K of one turn
    step: int  # the K of one product, if steps are scaled
    products: int = 1  # side by side, of one A


class Observer(NamedTuple):
    """`on_accumulator`. All but the hook is `Known`."""

    hook: Any
    axes: Any  # of the result, that are its coordinates; None if it takes none
    bits_type: DType  # as wide as the sums


def _element(array: Any, row: Any, col: Any) -> Any:
    """Past the array's end, one of its last row or column."""
    return array[min(row, array.shape[0] - 1), min(col, array.shape[1] - 1)]


def _of_rows(array: Any, height: int | None, row: Any, rows: int, group: Any, dtype: DType) -> Any:
    """One column of scales or zeros, for a tile's rows. It is a scalar if one block has them all."""
    if height is None or height % rows == 0:
        return convert(_element(array, 0 if height is None else row // height, group), dtype)
    if height == 1:
        return load(array, (row, group), (rows, 1), dtype=dtype)

    def find(_: Any, i: Any, j: Any) -> Any:
        return convert(_element(array, (row + i) // height, group), dtype)

    return apply(find, fill(0, (rows, 1), dtype), coords=True)


def _of_tile(array: Any, block: tuple[int | None, int | None], values: Any, row: Any, k: Any) -> Any:
    """The scales or zeros of a tile of `values`, in their type, and in a shape that broadcasts to them."""
    (height, width), (rows, depth), dtype = block, values.shape, values.dtype
    if width is None or width % depth == 0:
        return _of_rows(array, height, row, rows, 0 if width is None else k // width, dtype)
    if height == 1 and depth % width == 0 and width >= 16:

        def choose(_: Any, *arguments: Any) -> Any:
            result, j = arguments[0], arguments[-1]
            for number, other in enumerate(arguments[1:-2]):
                result = other if j >= (number + 1) * width else result
            return result

        groups = [_of_rows(array, 1, row, rows, k // width + i, dtype) for i in range(depth // width)]
        return apply(choose, values, *groups, coords=True)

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
    """Of a tile of sums whose products start at `k`."""

    def of(x: Factor, how: Widening, start: Any, count: int) -> Any:
        height, width = how.block
        return _of_rows(x.scales, height, start, count, 0 if width is None else k // width, config.total_type)

    (rows, cols, _), height = config.tile, config.b.block[0]
    if b.scales is None:
        return of(a, config.a, row, rows)
    right = of(b, config.b, col, cols)
    right = right if height is None or height % cols == 0 else right.T
    return right if a.scales is None else of(a, config.a, row, rows) * right


def _within(m: Any, count: Any) -> Any:
    return apply(lambda value, i, j: value if j < count else 0, m, coords=True)


def _add_turn(accs: list[Any], a: Factor, b: Factor, corner: tuple[Any, ...], k: Any, config: Config) -> Any:
    (batch, row, col), (rows, cols, depth), on_values = corner, config.tile, config.scaling == "values"
    step = config.step if config.scaling == "steps" else depth
    is_cut = step < depth and a.data.dtype.bits == 4  # short runs of bytes are slow to load
    whole = _widened(a, config.a, (batch, row, k), (rows, depth), False) if is_cut else None
    for offset in list(range(0, depth, step)):
        at, results = k + offset, []
        if is_cut:
            x = columns(whole, offset, step)
        else:
            x = _widened(a, config.a, (batch, row, at), (rows, step), on_values)
        for number, acc in enumerate(accs):
            left = col + number * cols
            y = _widened(b, config.b, (batch, left, at), (cols, step), on_values)
            if a.zeros is not None and b.zeros is not None:  # one of them must be 0 past the end of K
                y = _within(y, b.data.shape[-1] - at)
            if config.scaling == "steps":
                scales = _scales(a, b, row, left, at, config)
                sums = mad(x, y.T, fill(0, (rows, cols), config.sum_type))
                results.append(fma(convert(sums, config.total_type), scales, acc))
            else:
                results.append(mad(x, y.T, acc))
        accs = results
    return accs


def _zeros(config: Config) -> Any:
    return fill(0, config.tile[:2], config.total_type if config.scaling == "steps" else config.sum_type)


def _total(acc: Any, a: Factor, b: Factor, row: Any, col: Any, config: Config) -> Any:
    total = convert(acc, config.total_type)
    if config.scaling == "total" and not (a.scales is None and b.scales is None):
        return total * _scales(a, b, row, col, 0, config)
    return total


def scaled_matmul(a: Factor, b: Factor, d: Any, turns: Any, tail: Any, config: Const) -> None:
    """Without a `tail`, K is cut into parts of so many `turns`, and `d`'s last batch axis takes their sums."""
    rows, cols, depth = config.tile
    for corner in tiles(d.shape, (rows, config.products * cols)):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        start, stop = 0, b.data.shape[-1]
        if tail is None:
            start = batch[-1] * turns * depth
            stop = min(stop, start + turns * depth)
        accs = [_zeros(config) for _ in range(config.products)]
        for k in range(start, stop, depth):
            accs = _add_turn(accs, a, b, (batch[:-1] if tail is None else batch, row, col), k, config)
        for number, acc in enumerate(accs):
            left = col + number * cols
            total = _total(acc, a, b, row, left, config)
            result = total if tail is None else finish(total, d, batch, row, left, tail)
            store(in_whole_bytes(d[batch]), (row, left), result)


def observed_matmul(
    a: Factor, b: Factor, d: Any, turns: Any, tail: Any, observer: Any, config: Const
) -> None:
    """With the bits of `scaled_matmul` in parts of so many `turns`. After each turn the hook sees the scaled sum
    of the finished parts and the current one. A sum that it changes takes the place of both."""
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
                [acc] = _add_turn([acc], a, b, (batch, row, col), k, config)
                seen = done + _total(acc, a, b, row, col, config)
                new = apply_hook(at_step, observer.axes or (), seen, d, corner, config.total_type)
                done, acc = apply(resume, seen, new, done, acc)
            done += _total(acc, a, b, row, col, config)
        store(in_whole_bytes(d[batch]), (row, col), finish(done, d, batch, row, col, tail))
