"""What the product's kernels share, in the kernel language: the order of tiles."""

from __future__ import annotations

from typing import Any

from jointmatrix.dtypes import DType, int64, tf32, uint8
from jointmatrix.language import convert, shared
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue
from jointmatrix.ops.matmul.kernels.epilogue import batch_index as batch_index
from jointmatrix.ops.matmul.kernels.epilogue import finish as finish
from jointmatrix.ops.matmul.kernels.epilogue import without_negative_zeros as without_negative_zeros

Tail = Epilogue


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


def stage_tiles(stages: tuple[int, ...], side: int, depth: int, dtype: DType, k_major: bool) -> Any:
    """Shared tiles of `side` rows of A or columns of B, stored in the operand's own order."""
    shape = (*stages, side, depth) if k_major else (*stages, depth, side)
    return shared(shape, uint8 if dtype.per_byte > 1 else dtype)


def rows_per_metadata_byte(dtype: DType) -> int:
    """Of B, as it is stored."""
    return 4 if dtype is tf32 else 8
