"""`on_a` or `on_b` of a sparse operand's stored values. Skipped places and padding are not passed to it."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType
from jointmatrix.language import Array, Const, Scalar, convert, group_id, parallel
from jointmatrix.ops.common.kernels.hooks import Hook
from jointmatrix.ops.matmul.kernels.epilogue import Index

SLOTS = 2048  # for each work-group


class Config(NamedTuple):
    dtype: DType
    axis: int  # that is compressed
    group: int  # the elements of which half are stored
    metadata_mask: int  # with which the metadata is kept XORed
    coordinates: int  # that the hook takes


def _with(index: Index, axis: int, item: Scalar) -> Index:
    return (*index[:axis], item, *index[axis + 1 :])


def _unravel(number: Scalar, shape: Index) -> Index:
    index: Index = ()
    for size in reversed(shape[1:]):
        number, last = divmod(number, size)
        index = (last, *index)
    return (number, *index)


def hook_values(
    result: Array, values: Array, metadata: Array, hook: Hook, length: Scalar, count: Scalar, config: Const
) -> None:
    """`values` has `count` slots, each a value or a byte of two. `length` is the dense one along the axis."""
    dtype, axis, group, width = config.dtype, config.axis, config.group, config.dtype.per_byte

    def changed(value: Scalar, index: Index, k: Scalar) -> Scalar:
        at = _with(index, axis, k)[: config.coordinates]
        return convert(hook(convert(value, dtype), *at), dtype) if k < length else 0

    start = group_id(0) * SLOTS
    for turn in parallel(min(SLOTS, count - start)):
        index = _unravel(start + turn, values.shape)
        number, slot = divmod(index[axis], group // width // 2)  # the group, and which of its stored slots
        nibble = int(metadata[_with(index, axis, number // 2)] ^ config.metadata_mask) >> number % 2 * 4
        k = number * group + (nibble >> 1 & 1 if group == 2 else nibble >> 2 * slot & 3) * width
        if width == 1:
            result[index] = changed(values[index], index, k)
        else:
            low, high = [int(changed(values[index] >> 4 * i, index, k + i)) & 15 for i in range(2)]
            result[index] = low | high << 4
