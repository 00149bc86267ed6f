"""What the product's kernels share, in the kernel language: the order of tiles, and a tile's last steps."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.dtypes import DType, int32, int64, limits, tf32, uint8
from jointmatrix.frontend.tracing import intrinsic
from jointmatrix.language import convert, load, shared
from jointmatrix.ops.hooks import apply_hook


class Tail(NamedTuple):
    """What turns `a @ b` into the result. A step that is not needed is None."""

    c: Any  # with the result's axes; those of batches and rows may have length 1
    alpha: Any
    beta: Any
    epilogue: Any
    work_type: DType  # in which `alpha * (a @ b) + beta * c` is computed
    # The rest is `Known`.
    c_is_row: Any
    saturate: Any
    hook_axes: Any
    c_is_column: Any = False
    reads_c: Any = True  # as in BLAS, not if beta is 0


def pieces(size: Any, side: int, dtype: DType) -> Any:
    """`cdiv` in fewer instructions, for a size that is far from the type's limit."""
    return (convert(size, dtype) + (side - 1)) // side


def tile_count(d: Any, tile: tuple[int, int], dtype: DType = int64) -> Any:
    count = pieces(d.shape[-2], tile[0], dtype) * pieces(d.shape[-1], tile[1], dtype)
    for size in d.shape[:-2]:
        count *= convert(size, dtype)
    return count


def tile_origin(number: Any, d: Any, tile: tuple[int, int], group_m: int) -> tuple[tuple[Any, ...], Any, Any]:
    """The batch, row and column of a tile. The arithmetic is in the type of `number`.

    Tiles go down a group of `group_m` rows of tiles before they go across, so that those that run at the
    same time share their operands in the cache.
    """
    down, across = (pieces(size, side, number.dtype) for size, side in zip(d.shape[-2:], tile))
    batch: tuple[Any, ...] = ()
    if d.ndim > 2:
        rest, number = divmod(number, down * across)
        for size in reversed(d.shape[1:-2]):
            rest, index = divmod(rest, convert(size, number.dtype))
            batch = (int(index), *batch)
        batch = (int(rest), *batch)
    group, number = divmod(number, group_m * across)
    col, row = divmod(number, min(group_m, down - group * group_m))
    return batch, int(group * group_m + row) * tile[0], int(col) * tile[1]


def batch_index(operand: Any, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """An axis of length 1 broadcasts."""
    return tuple(min(index, size - 1) for index, size in zip(batch, operand.shape))


def stage_tiles(stages: tuple[int, ...], side: int, depth: int, dtype: DType, k_major: bool) -> Any:
    """Shared tiles of `side` rows of A or columns of B, stored in the operand's own order."""
    shape = (*stages, side, depth) if k_major else (*stages, depth, side)
    return shared(shape, uint8 if dtype.per_byte > 1 else dtype)


def factor_type(dtype: DType, sum_type: DType) -> DType:
    """As `mad` takes an operand. Integers whose sum could pass int64 may be summed as floats."""
    return sum_type if sum_type.is_float and not dtype.is_float else dtype


def rows_per_metadata_byte(dtype: DType) -> int:
    """Of B, as it is stored."""
    return 4 if dtype is tf32 else 8


def without_negative_zeros(sums: Any) -> Any:
    """A sum of -0 becomes +0 if K is padded, which depends on the tile. So it always does."""
    return sums + 0.0 if sums.dtype.is_float else sums


@intrinsic
def clamp_range(result: DType) -> tuple[int, int]:
    """Of `saturate=True`: what both int32 and the result hold."""
    low, high = limits(result if result.is_integer else int32)
    return max(low, -(2**31)), min(high, 2**31 - 1)


def finish(sums: Any, d: Any, batch: tuple[Any, ...], row: Any, col: Any, tail: Tail) -> Any:
    """The tile of `d` at (row, col), from its part of `a @ b`."""
    rows, cols = sums.shape
    x = convert(sums, tail.work_type)
    if tail.alpha is not None:
        x = x * tail.alpha
    if tail.c is not None and tail.reads_c:
        corner = 0 if tail.c_is_row else row, 0 if tail.c_is_column else col
        shape = 1 if tail.c_is_row else rows, 1 if tail.c_is_column else cols
        c = load(tail.c[batch_index(tail.c, batch)], corner, shape, dtype=tail.work_type)
        x = x + (c if tail.beta is None else c * tail.beta)
    if tail.saturate:
        low, high = clamp_range(d.dtype if tail.epilogue is None else int32)
        x = convert(min(max(x, low), high), int32)
    if tail.epilogue is None and d.dtype.per_byte > 1:  # as a hook, it leaves the spare bits zero
        return apply_hook(lambda value: value, (), x, d, (*batch, row, col))
    if tail.epilogue is None:
        return convert(x, d.dtype)
    return apply_hook(tail.epilogue, tail.hook_axes, x, d, (*batch, row, col))
