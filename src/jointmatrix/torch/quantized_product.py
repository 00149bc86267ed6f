"""A quantised layer's product, where its input is first put in another order or rounded to 8 bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from math import prod
from typing import Any

import torch
from torch import Tensor

from jointmatrix.arrays.libraries import as_view
from jointmatrix.dtypes import float32, float64
from jointmatrix.operands.quantized import Quantized
from jointmatrix.ops import bitmask
from jointmatrix.ops.common import hooks
from jointmatrix.ops.matmul import api
from jointmatrix.ops.matmul.copies import hooked_array
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.runtime.plan import PlannedCall
from jointmatrix.torch.activations import quantize_rows

matmul: Callable[..., Tensor] = unwrap(api.matmul)


def through(x: Tensor, hook: Any, name: str) -> Tensor:
    """A copy with the hook applied."""
    call = PlannedCall(hooked_array, as_view(x, name.removeprefix("on_")), hooks.captured(hook, name))
    for view in call.views:
        view.library.refuse_gradients(view.owner)
    return call.run()  # type: ignore[no-any-return]


def quantized_product(
    a: Tensor,
    b: Quantized,
    c: Tensor | None,
    order: Tensor | None,
    rounds_input: bool,
    precision: str | None,
    on_a: Any,
    on_b: Any,
    on_accumulator: Any,
) -> Tensor:
    """Row k of `b` meets `a[..., order[k]]`. Hooks get the coordinates that they have in a plain layer."""
    (depth, width), batch = b.shape, tuple(a.shape[:-1])
    if not a.is_floating_point() or a.shape[-1:] != (depth,):
        raise (ValueError if a.is_floating_point() else TypeError)(
            f"this layer takes floats of shape (..., {depth}), not {a.dtype} of shape {tuple(a.shape)}"
        )
    if on_a is not None:
        a = through(a, on_a, "on_input")
    if order is not None:
        a = a.index_select(-1, order)
        bitmask.check(on_b, "on_weight", Operand.of(b, "b").dtype, b.shape)
        on_b = _with_coordinates(on_b, "on_weight", 2, partial(_in_order, order))
    if not rounds_input or a.itemsize == 1:
        return matmul(a, b, c, precision=precision, on_b=on_b, on_accumulator=on_accumulator)
    if on_accumulator is not None and len(batch) != 1:
        steps = -(depth // -hooks.scaled_step_length(Operand.of(b, "b").metadata is not None))
        sums = float64 if a.dtype == torch.float64 else float32
        bitmask.check(on_accumulator, "on_accumulator", sums, (*batch, width, steps))
        on_accumulator = _with_coordinates(
            on_accumulator, "on_accumulator", a.ndim + 1, partial(_in_batch, batch)
        )
    rows = quantize_rows(a.reshape(prod(batch), depth), b.block[0])
    result = matmul(rows, b, c, out_dtype=a.dtype, on_b=on_b, on_accumulator=on_accumulator)
    return result.view(*batch, width)


def _with_coordinates(hook: Any, name: str, count: int, caller: Callable[..., Any]) -> Any:
    """`caller` gives the hook its coordinates, if it takes any."""
    function = bitmask.as_function(hook)
    return partial(caller, function) if hook and hooks.coordinate_count(function, name, count) else hook


def _in_order(order: Any, hook: Any, x: Any, k: Any, col: Any) -> Any:
    return hook(x, int(order[k]), col)


def _in_batch(batch: Any, hook: Any, x: Any, row: Any, col: Any, step: Any) -> Any:
    index: tuple[Any, ...] = ()
    for size in reversed(batch):
        outer = row // size  # with a remainder, a GPU's code would depend on the low bits of a hook's numbers
        index, row = (row - outer * size, *index), outer
    return hook(x, *index, col, step)
