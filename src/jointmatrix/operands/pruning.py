"""`jm.prune` and `jm.compress`. A group has four slots (tf32: two), each a value or a 4-bit pair."""

from __future__ import annotations

import math
from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.dtypes import DType, boolean, float64, sparse_group, uint8, uint64
from jointmatrix.frontend.scalars import container
from jointmatrix.language import cdiv, convert, popcount
from jointmatrix.operands.elements import Index, computed, first_where
from jointmatrix.operands.packed import Packed, as_shape, check_range, pack
from jointmatrix.operands.sparse import Sparse, metadata_shape, place, sparse_type, stored_shape


def prune(w: Any, dtype: Any = None) -> Any:
    """A dense copy that keeps the largest magnitudes of each group along the last axis, in `dtype`'s pattern.

    On a tie, the lower index is kept. NaN counts as infinity.
    """
    if isinstance(w, Packed):
        return pack(prune(w.unpack(), dtype or w.dtype), w.dtype, w.axis)
    view: Any = as_view(w, "w")
    element, shape = sparse_type(dtype or view.geometry.dtype), as_shape(view.geometry.shape)
    width, slots = element.per_byte, sparse_group(element) // element.per_byte

    def pruned(index: Index) -> Any:
        first, own = divmod(index[-1] // width, slots)
        sizes = [_magnitude(_slot(view, index[:-1], first * slots + i, width)) for i in range(slots)]
        mine = _magnitude(_slot(view, index[:-1], first * slots + own, width))
        ahead = sum([int(size > mine or (size == mine and i < own)) for i, size in enumerate(sizes)])
        return view[index] if ahead < slots // 2 else 0

    return computed(view, shape, view.geometry.dtype, pruned)


def compress(w: Any, dtype: Any = None, keep: Any = None) -> Sparse:
    """The stored half of `w`, whose groups along the last axis must be at least half zero.

    `keep` is a boolean mask of what to store. A group with room to spare stores its lowest unused slots too.
    """
    if isinstance(w, Packed):
        return compress(w.unpack(), dtype or w.dtype, keep)
    view: Any = as_view(w, "w")
    element, shape = sparse_type(dtype or view.geometry.dtype), as_shape(view.geometry.shape)
    group, width = sparse_group(element), element.per_byte
    slots, wanted = group // width, view if keep is None else _mask(keep, view, shape)
    if element.is_integer and element is not view.geometry.dtype:
        check_range(w, element, "w")

    def used(row: Index, number: Any) -> Any:
        """A bit for each slot of a group."""
        parts = [_slot(wanted, row, number * slots + i, width) for i in range(slots)]
        return sum([int(part[0] != 0 or part[-1] != 0) << i for i, part in enumerate(parts)])

    def stored_slots(row: Index, number: Any) -> tuple[Any, Any]:
        """The lowest and the highest."""
        chosen = used(row, number)
        for _ in range(slots // 2):
            chosen |= chosen + 1 if popcount(chosen) < slots // 2 else 0
        return popcount(chosen - 1 & ~chosen), sum([int(chosen >> i > 0) for i in range(1, slots)])

    def value(index: Index) -> Any:
        number, at = divmod(index[-1], group // 2)
        low, high = stored_slots(index[:-1], number)
        return _padded(view, index[:-1], number * group + (high if at >= width else low) * width + at % width)

    def nibbles(index: Index) -> Any:
        pairs = [stored_slots(index[:-1], 2 * index[-1] + i) for i in range(2)]
        low, high = [first | last << 2 if slots == 4 else 0xE if first else 0x4 for first, last in pairs]
        return low | high << 4

    groups = (*shape[:-1], cdiv(shape[-1], group))
    if index := first_where(view, groups, lambda at: popcount(used(at[:-1], at[-1])) > slots // 2):
        what = "non-zero" if keep is None else "kept"
        raise ValueError(
            f"{element} stores {slots // 2} of each {slots} {'pairs' if width > 1 else 'values'}, but more "
            f"are {what} in {place(index, group, shape)}; use jm.prune first"
        )
    values = computed(view, stored_shape(shape, element), container(element), value)
    metadata = computed(view, metadata_shape(shape, element), uint8, nibbles)
    return Sparse(pack(values, element) if width > 1 else values, metadata, shape, element)


def _mask(keep: Any, w: Any, shape: tuple[int, ...]) -> Any:
    mask: Any = as_view(keep, "keep")
    if mask.geometry.dtype is not boolean:
        raise TypeError(f"keep must be a boolean array, not one of {mask.geometry.dtype}")
    if mask.geometry.shape != shape:
        raise ValueError(f"keep must have the shape of w, {shape}, not {mask.geometry.shape}")
    if index := first_where(w, shape, lambda at: w[at] != 0 and not mask[at]):
        raise ValueError(f"w{list(index)} is not zero, but keep leaves it out; set what is not kept to zero")
    return mask


# The rest is in the kernel language.


def _padded(array: Any, row: Index, col: Any) -> Any:
    return array[(*row, col)] if col < array.shape[-1] else convert(0, array.dtype)


def _slot(array: Any, row: Index, number: Any, width: int) -> list[Any]:
    return [_padded(array, row, number * width + i) for i in range(width)]


def _magnitude(values: list[Any]) -> Any:
    dtype: DType = values[0].dtype
    if dtype.bits == 64 and dtype.kind != "float" and len(values) == 1:
        return convert(abs(values[0]), uint64)
    total = sum([abs(convert(x, float64)) for x in values])
    return total if total == total else math.inf
