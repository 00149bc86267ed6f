"""Changes single bits: of a tensor in place, or of partial sums through a hook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jointmatrix.dtypes import DType, as_dtype, wrap
from jointmatrix.language import bitcast, convert
from jointmatrix.ops import bitmask
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.kernels.hooks import between_steps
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
    upsets: Sequence[Upset], shape: Index, dtype: DType, device: torch.device, first: Hook
) -> Callable[..., Any]:
    """The hook `first`, and then the upsets. All of them are run-time values, and so is their number.

    `shape` is the output's, as the op counts. For each output from the first upset one to the last, a table
    has the place of a row of masks, and then come those rows; the first changes nothing. It is flat and in
    whole chunks, since a GPU's code depends on its arrays' layouts.
    """
    places, steps = [_flat(shape, upset.output) for upset in upsets], [upset.step for upset in upsets]
    low, first_step = min(places), min(steps)
    count, row_length = max(places) - low + 1, 2 * (max(steps) - first_step + 1)
    length, free = count + (len(upsets) + 1) * row_length, count
    table = np.zeros(length + -length % 4, f"u{dtype.itemsize}")
    table[:count] = count
    for place, (_, step, bit, kind) in zip(places, upsets):
        if (row := table.item(place - low)) == count:
            table[place - low] = row = free = free + row_length
        mask = row + 2 * (step - first_step)  # what to clear, and then to flip
        clear, flip = table.item(mask), table.item(mask + 1)
        if kind != "flip":
            clear, flip = clear | 1 << bit, flip & ~(1 << bit)
        table[mask], table[mask + 1] = clear, flip if kind == "clear" else flip ^ 1 << bit
    words = torch.from_numpy(table.view(f"i{dtype.itemsize}")).to(device, non_blocking=True)

    def upset(x: Any, *at: Any) -> Any:
        place = _flat(shape, at[:-1]) - low
        if 0 <= place < count:
            mask = words[place] + 2 * (at[-1] - first_step)
            x = bitcast(bitcast(x, words.dtype) & ~words[mask] ^ words[mask + 1], x.dtype)
        return x

    hook = partial(between_steps, first_step, max(steps), upset)
    if first is None:
        return hook
    function = bitmask.as_function(first)
    takes_coordinates = hooks.operand_coordinates(function, "on_accumulator", dtype, len(shape) + 1)
    return partial(_after if takes_coordinates else _after_value, hook, function)


def _flat(shape: Any, index: Any) -> Any:
    place = 0
    for size, i in zip(shape, index):
        place = place * size + i
    return place


def _after(hook: Any, first: Any, x: Any, *at: Any) -> Any:
    return hook(convert(first(x, *at), x.dtype), *at)


def _after_value(hook: Any, first: Any, x: Any, *at: Any) -> Any:
    return hook(convert(first(x), x.dtype), *at)
