"""The custom op for a traced call that has hooks, or packed, sparse or quantised operands."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Number

from jointmatrix.arrays.interception import at_trace_time
from jointmatrix.dtypes import as_dtype
from jointmatrix.torch import eager
from jointmatrix.torch.closure_spec import Recipe, cook, spelled
from jointmatrix.torch.no_gradient import refuse_forward_mode, refuse_gradient

_calls: dict[str, tuple[str, Recipe]] = {}


@at_trace_time
def register(name: str, recipe: Recipe, types: Any, float_factor: bool, ndim: int) -> tuple[Any, ...]:
    """The call's key; then its result's type in PyTorch, its name here, and how many share a byte."""
    key = hashlib.sha256(spelled((name, recipe)).encode()).hexdigest()[:32]
    _calls[key] = name, recipe

    def tensor(index: int, dtype: torch.dtype, axes: int) -> Any:
        return np.zeros((1,) * axes, as_dtype(dtype).numpy)

    given = dict(zip(*recipe[1:]))
    out_dtype, epilogue = (
        x and cook(x, tensor, lambda index, kind: kind()) for x in map(given.get, ("out_dtype", "epilogue"))
    )
    dtype = eager.result_type(types, float_factor, out_dtype, epilogue, "saturate" in given, ndim)
    return key, eager.torch_type(dtype), dtype.name, dtype.per_byte


def arguments(key: str, tensors: Sequence[Tensor], numbers: Sequence[Number]) -> tuple[str, dict[str, Any]]:
    """The op's name, and what it is called with."""
    name, recipe = _calls[key]
    return name, cook(recipe, lambda i, *_: tensors[i], lambda i, kind: kind(numbers[i]))


@torch.library.custom_op("jointmatrix::opaque", mutates_args=())
def call(
    key: str,
    tensors: Sequence[Tensor],
    numbers: Sequence[Number],
    shape: Sequence[int],
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    refuse_forward_mode()
    if key not in _calls:
        raise RuntimeError(
            "a traced call with hooks, or with packed, sparse or quantised operands, runs only in the "
            "process that traced it; save the model's state dict, and trace it again after loading"
        )
    name, given = arguments(key, tensors, numbers)
    result = eager.run(name, **given)
    return eager.laid_out(result if isinstance(result, Tensor) else result.data, channels_last)


@call.register_fake
def _result_like(key: str, tensors: Any, numbers: Any, shape: Any, dtype: Any, channels_last: bool) -> Tensor:
    layout = eager.memory_format(channels_last)
    return torch.empty(shape, dtype=dtype, device=tensors[0].device, memory_format=layout)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.forms = [(x.shape, x.dtype) if x.requires_grad else None for x in inputs[1]]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grads = [form and refuse_gradient(grad, *form) for form in ctx.forms]
    return None, grads, *[x if x == [] else None for x in ctx.needs_input_grad[2:]]


call.register_autograd(_backward, setup_context=_save)
