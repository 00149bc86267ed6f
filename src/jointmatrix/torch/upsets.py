"""Changes single bits: of a tensor in place, or of partial sums through a hook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jointmatrix.compiler.language import bitcast, convert
from jointmatrix.dtypes import DType, as_dtype, wrap
from jointmatrix.ops import bitmask, hooks
from jointmatrix.torch.base import Hook, Index

KINDS = "flip", "set", "clear"
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def change_bit(tensor: Tensor, index: Index, bit: int, kind: str) -> None:
    word = tensor.detach()[index].view(_WORDS[tensor.itemsize])
    mask = wrap(1 << bit, as_dtype(word.dtype))
    if kind == "clear":
        word &= ~mask
    elif kind == "set":
        word |= mask
    else:
        word ^= mask


class Upset(NamedTuple):
    output: Index  # as the op counts
    step: int
    bit: int
    kind: str


def accumulator_hook(
    upsets: Sequence[Upset], dtype: DType, device: torch.device, first: Hook
) -> Callable[..., Any]:
    """The hook `first`, and then the upsets. All of them are run-time values, and so is their number.

    A table covers the box round the upsets. It has the number of each output's row of masks, and then those
    rows. It is flat and in whole chunks, since a GPU's code depends on its arrays' layouts.
    """
    places = np.array([(*upset.output, upset.step) for upset in upsets])
    low = places.min(0)
    places -= low
    sizes = places.max(0) + 1
    rows = np.zeros(sizes[:-1], f"u{dtype.itemsize}")
    masks = np.zeros((len(upsets) + 1, sizes[-1], 2), rows.dtype)  # what to clear, and then to flip
    for number, ((*at, step), (*_, bit, kind)) in enumerate(zip(places.tolist(), upsets), 1):
        rows[*at] = row = rows[*at] or number
        clear, flip = masks[row, step].tolist()
        if kind != "flip":
            clear, flip = clear | 1 << bit, flip & ~(1 << bit)
        masks[row, step] = clear, flip if kind == "clear" else flip ^ 1 << bit
    table = np.concatenate([rows, masks, np.zeros(-(rows.size + masks.size) % 4, masks.dtype)], None)
    words = torch.from_numpy(table.view(f"i{dtype.itemsize}")).to(device, non_blocking=True)
    hook = partial(_upset, tuple(low.tolist()), tuple(sizes.tolist()), rows.size, words)
    if first is None:
        return hook
    function = bitmask.as_function(first)
    takes_coordinates = hooks.operand_coordinates(function, "on_accumulator", dtype, len(low))
    return partial(_after if takes_coordinates else _after_value, hook, function)


def _upset(low: Any, sizes: Any, first_mask: Any, table: Any, x: Any, *at: Any) -> Any:
    step = at[-1] - low[-1]
    if 0 <= step < sizes[-1]:
        place, is_inside = 0, True
        for i, start, size in zip(at[:-1], low[:-1], sizes[:-1]):
            place, is_inside = place * size + (i - start), is_inside and 0 <= i - start < size
        if is_inside:
            mask = first_mask + 2 * (int(table[place]) * sizes[-1] + step)
            x = bitcast(bitcast(x, table.dtype) & ~table[mask] ^ table[mask + 1], x.dtype)
    return x


def _after(hook: Any, first: Any, x: Any, *at: Any) -> Any:
    return hook(convert(first(x, *at), x.dtype), *at)


def _after_value(hook: Any, first: Any, x: Any, *at: Any) -> Any:
    return hook(convert(first(x), x.dtype), *at)
