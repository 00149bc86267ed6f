"""`a @ b.T` for operands that are widened or scaled on their way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from jointmatrix.dtypes import DType, boolean
from jointmatrix.language import (
    Array,
    Const,
    Matrix,
    Scalar,
    apply,
    bitcast,
    cdiv,
    convert,
    fill,
    fma,
    load,
    mad,
    store,
    tiles,
    where,
)
from jointmatrix.ops.common.kernels.hooks import Hook, apply_hook
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue, Index, batch_index, finish

HOOK_STEP = 128  # the stored values of K between two calls of `on_accumulator`
_MOST_CHOICES = 8
_LEAST_RUN = 64
Block = tuple[int | None, int | None]  # the rows and the K that share a scale; None is the whole axis
# What the scales multiply: each value before the product, each step's sums, or the finished sums.
Scaling = Literal["values", "steps", "total"]


class Factor(NamedTuple):
    """An operand as (*batch, rows, K). Its scales and zeros have no batch axes, and may be None."""

    data: Array
    scales: Array
    zeros: Array


class Widening(NamedTuple):
    """How a `Factor` becomes an operand of `mad`."""

    dtype: DType  # as `mad` takes it
    work_type: DType  # in which its zeros, and any scales of its values, are applied
    block: Block


class Config(NamedTuple):
    a: Widening
    b: Widening
    scaling: Scaling
    acc_type: DType  # of `mad`
    total_type: DType  # of scaled sums
    tile: tuple[int, int, int]  # of the result, and the K of one turn
    step: int  # the K of one product


class Observer(NamedTuple):
    """`on_accumulator`. All but the hook is `Known`."""

    hook: Hook
    axes: Const  # of the result, that are its coordinates; None if it takes none
    bits_type: DType  # as wide as the sums


def element(array: Array, row: Scalar, col: Scalar) -> Scalar:
    """Past the array's end, one of its last row or column."""
    return array[min(row, array.shape[0] - 1), min(col, array.shape[1] - 1)]


def _chosen(choices: tuple[Scalar, ...], index: Scalar, length: int) -> Scalar:
    """`choices[index // length]`. Where the index is a tile's coordinate, it is settled at compile time."""
    result = choices[0]
    for number, other in enumerate(choices[1:]):
        result = where(index >= (number + 1) * length, other, result)
    return result


def of_rows(
    array: Array,
    height: int | None,
    row: Scalar,
    shape: tuple[int, int],
    group: Scalar,
    dtype: DType,
    count: int = 1,
) -> list[Matrix]:
    """The scales or zeros of a tile's rows, for each of `count` groups from `group` on: a column or a row of
    this shape, or one for all."""
    rows, groups = shape[0] * shape[1], list(range(count))

    def columns(top: Scalar, size: int) -> list[Matrix]:
        m = load(array, (top, group), (size, count))
        return [convert(m[:, i], dtype) for i in groups]

    def from_blocks(m: Matrix) -> Matrix:
        blocks = [convert(m[:, i], dtype) for i in list(range(m.shape[1]))]
        return apply(
            lambda _, *x: _chosen(x[:-2], x[-2] + x[-1], rows // len(blocks)), zeros, *blocks, coords=True
        )

    def found(at: Scalar) -> Matrix:
        return apply(
            lambda _, i, j: convert(element(array, (row + i + j) // height, at), dtype), zeros, coords=True
        )

    if height is None or height % rows == 0:
        return columns(0 if height is None else row // height, 1)
    if height == 1 and shape[1] == 1:
        return columns(row, rows)
    if height == 1:
        return [load(array.T, (group + i, row), shape, dtype=dtype) for i in groups]
    zeros = fill(0, shape, dtype)
    if rows % height == 0 and rows // height <= _MOST_CHOICES:
        return [from_blocks(load(array.T, (group + i, row // height), (1, rows // height))) for i in groups]
    return [found(group + i) for i in groups]


def _of_turn(
    array: Array,
    block: Block,
    corner: tuple[Scalar, Scalar],
    shape: tuple[int, int],
    depth: int,
    dtype: DType,
) -> list[Matrix] | None:
    """`of_rows` for the groups of a turn, which share it equally. None if they do not, or are many."""
    (height, width), (row, k) = block, corner
    if array is None:
        return None
    if width is None or width % depth == 0:
        return of_rows(array, height, row, shape, 0 if width is None else k // width, dtype)
    is_few = depth % width == 0 and depth // width <= _MOST_CHOICES
    return of_rows(array, height, row, shape, k // width, dtype, depth // width) if is_few else None


def _widener(
    x: Factor, how: Widening, corner: tuple[Index, Scalar, Scalar], shape: tuple[int, int], scale: bool
) -> Callable[[int, int], Matrix]:
    """For the turn at `corner`, a function that gives so many of its columns from an offset."""
    (batch, row, k), (rows, depth), (height, width) = corner, shape, how.block
    data, scales = x.data[batch_index(x.data, batch)], x.scales if scale else None
    held = [_of_turn(z, how.block, (row, k), (rows, 1), depth, how.work_type) for z in (x.zeros, scales)]

    def like(values: Matrix, offset: int, array: Array, groups: list[Matrix] | None) -> Matrix:
        """Scales or zeros in a shape that broadcasts to the values."""

        def find(_: Scalar, i: Scalar, j: Scalar) -> Scalar:
            at = 0 if height is None else (row + i) // height, (k + offset + j) // width
            return convert(element(array, *at), values.dtype)

        count = values.shape[1]
        if groups is None:
            groups = _of_turn(array, how.block, (row, k + offset), (rows, 1), count, values.dtype)
            share, first = count // len(groups) if groups else 0, 0
        else:
            share, first = depth // len(groups), offset
        if groups is None:
            return apply(find, values, coords=True)
        mine = groups[first // share : cdiv(first + count, share)]
        if len(mine) == 1:
            return mine[0]
        return apply(lambda _, *z: _chosen(z[:-2], z[-1], share), values, *mine, coords=True)

    def widened(offset: int, count: int) -> Matrix:
        if x.zeros is None and scales is None:
            return load(data, (row, k + offset), (rows, count), "a", how.dtype)
        values = load(data, (row, k + offset), (rows, count), "a", how.work_type)
        if x.zeros is not None:
            values = values - like(values, offset, x.zeros, held[0])
        if scales is not None:
            values = values * like(values, offset, scales, held[1])
        return convert(values, how.dtype)

    return widened


def _scales(
    a: Factor, b: Factor, row: Scalar, col: Scalar, k: Scalar, depth: int, config: Config
) -> list[tuple[Matrix, ...]]:
    """For each step of `depth` products from `k` on, those that broadcast to a tile of its sums."""
    offsets = list(range(0, depth, min(depth, config.step)))

    def of(x: Factor, block: Block, start: Scalar, shape: tuple[int, int]) -> list[Matrix]:
        dtype = config.total_type
        groups = _of_turn(x.scales, block, (start, k), shape, depth, dtype)
        if groups is None:
            steps = [_of_turn(x.scales, block, (start, k + i), shape, config.step, dtype) for i in offsets]
            return [found[0] for found in steps if found]
        return [groups[i * len(groups) // depth] for i in offsets]

    left = [] if a.scales is None else [of(a, config.a.block, row, (config.tile[0], 1))]
    return list(zip(*left, *([] if b.scales is None else [of(b, config.b.block, col, (1, config.tile[1]))])))


def _scaled(total: Scalar, scale: Scalar, other: Scalar = 1) -> Scalar:
    return total * (scale * other)


def _add_scaled(total: Scalar, acc: Scalar, scale: Scalar, other: Scalar = 1) -> Scalar:
    return fma(convert(acc, total.dtype), scale * other, total)


def _within(m: Matrix, count: Scalar) -> Matrix:
    return apply(lambda value, i, j: value if j < count else 0, m, coords=True)


def _add_turn(
    acc: Matrix, a: Factor, b: Factor, corner: tuple[Index, Scalar, Scalar], k: Scalar, config: Config
) -> Matrix:
    (batch, row, col), (rows, cols, depth), on_values = corner, config.tile, config.scaling == "values"
    step = min(config.step, depth)
    left = _widener(a, config.a, (batch, row, k), (rows, depth), on_values)
    right = _widener(b, config.b, (batch, col, k), (cols, depth), on_values)
    # Short runs of bytes are slow to load.
    whole = left(0, depth) if step < min(depth, _LEAST_RUN) and a.data.dtype.bits == 4 else None
    scales = _scales(a, b, row, col, k, depth, config) if config.scaling == "steps" else None
    for offset in list(range(0, depth, step)):
        x = left(offset, step) if whole is None else whole[:, offset : offset + step]
        y = right(offset, step)
        if a.zeros is not None and b.zeros is not None:  # one of them must be 0 past the end of K
            y = _within(y, b.data.shape[-1] - k - offset)
        if scales is None:
            acc = mad(x, y.T, acc)
        else:
            partial = mad(x, y.T, fill(0, (rows, cols), config.acc_type))
            acc = apply(_add_scaled, acc, partial, *scales[offset // step])
    return acc


def _zeros(config: Config) -> Matrix:
    return fill(0, config.tile[:2], config.total_type if config.scaling == "steps" else config.acc_type)


def _total(acc: Matrix, a: Factor, b: Factor, row: Scalar, col: Scalar, config: Config) -> Matrix:
    total = convert(acc, config.total_type)
    if config.scaling == "total" and not (a.scales is None and b.scales is None):
        return apply(_scaled, total, *_scales(a, b, row, col, 0, 1, config)[0])
    return total


def scaled_matmul(
    a: Factor, b: Factor, d: Array, turns: Scalar, epilogue: Epilogue | None, config: Const
) -> None:
    """Without an `epilogue`, K has parts of so many `turns`, whose sums go along `d`'s last batch axis."""
    rows, cols, depth = config.tile
    for corner in tiles(d.shape, (rows, cols)):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        start, stop = 0, b.data.shape[-1]
        if epilogue is None:
            start = batch[-1] * turns * depth
            stop = min(stop, start + turns * depth)
        acc = _zeros(config)
        for k in range(start, stop, depth):
            acc = _add_turn(acc, a, b, (batch[:-1] if epilogue is None else batch, row, col), k, config)
        total = _total(acc, a, b, row, col, config)
        result = total if epilogue is None else finish(total, d, batch, row, col, epilogue)
        store(d[batch], (row, col), result)


def observed_matmul(
    a: Factor, b: Factor, d: Array, plain: Array, epilogue: Epilogue, observer: Observer, config: Const
) -> None:
    """After each turn the hook sees the scaled sums. One that it has not changed before the last turn becomes
    that of `plain`, the product without a hook, whose kernel may sum in another order."""
    rows, cols, depth = config.tile

    def resume(
        seen: Scalar, new: Scalar, done: Scalar, acc: Scalar, is_changed: Scalar
    ) -> tuple[Scalar, ...]:
        is_same = bitcast(seen, observer.bits_type) == bitcast(new, observer.bits_type)
        return done if is_same else new, acc if is_same else 0, is_changed or not is_same

    def at_step(value: Scalar, *at: Scalar) -> Scalar:
        return observer.hook(value) if observer.axes is None else observer.hook(value, *at, k // depth)

    for corner in tiles(d.shape, (rows, cols)):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        done = new = fill(0, (rows, cols), config.total_type)
        acc, changed = _zeros(config), fill(False, (rows, cols), boolean)
        for k in range(0, b.data.shape[-1], depth):
            acc = _add_turn(acc, a, b, (batch, row, col), k, config)
            seen = done + _total(acc, a, b, row, col, config)
            if k + depth >= b.data.shape[-1]:
                seen = where(changed, seen, load(plain[batch], (row, col), (rows, cols)))
            new = apply_hook(at_step, observer.axes or (), seen, d, corner, config.total_type)
            done, acc, changed = apply(resume, seen, new, done, acc, changed)
        store(d[batch], (row, col), finish(new, d, batch, row, col, epilogue))
