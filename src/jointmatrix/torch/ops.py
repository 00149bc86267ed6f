"""The custom ops for dense tensors. Exported programs hold their names and schemas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.types import Number

from jointmatrix.arrays.interception import is_traced_before_dispatch
from jointmatrix.ops.conv.gradients import Layer
from jointmatrix.ops.conv.shapes import Sliding
from jointmatrix.torch import eager
from jointmatrix.torch.no_gradient import refuse_forward_mode


def _custom_op(name: str, run: Callable[..., Tensor]) -> CustomOpDef:
    @wraps(run)
    def call(*inputs: Any) -> Tensor:
        refuse_forward_mode()
        return run(*inputs)

    return torch.library.custom_op(f"jointmatrix::{name}", call, mutates_args=())


def run_matmul(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: Number,
    beta: Number,
    precision: str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    options = {"alpha": alpha, "beta": beta, "precision": precision, "out_dtype": out_dtype}
    return eager.OPS["matmul"](a, b, c, **options)  # type: ignore[no-any-return]


matmul = _custom_op("matmul", run_matmul)


@matmul.register_fake
def _matmul_like(
    a: Tensor, b: Tensor, c: Any, alpha: Any, beta: Any, precision: Any, out_dtype: Any
) -> Tensor:
    dtype = eager.result_type(_types(a, b, c), has_float(alpha, beta), out_dtype)
    return a.new_empty(eager.matmul_shape(a.shape, b.shape), dtype=eager.torch_type(dtype))


def run_conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    precision: str | None,
    out_dtype: torch.dtype | None,
    channels_last: bool,
) -> Tensor:
    result = eager.OPS["conv2d"](
        x, w, bias, stride, padding, dilation, groups, precision=precision, out_dtype=out_dtype
    )
    return eager.laid_out(result, channels_last)


conv2d = _custom_op("conv2d", run_conv2d)


@conv2d.register_fake
def _conv2d_like(x: Tensor, w: Tensor, bias: Any, *options: Any) -> Tensor:
    *sliding, _, out_dtype, channels_last = options
    return torch.empty(
        eager.conv2d_shape(x.shape, w.shape, Sliding(*sliding)),
        dtype=eager.torch_type(eager.result_type(_types(x, w, bias), False, out_dtype)),
        device=x.device,
        memory_format=eager.memory_format(channels_last),
    )


def run_input_gradient(
    grad: Tensor,
    w: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    precision: str | None,
    out_dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    layer = Layer(Sliding.of(stride, padding, dilation, groups), precision, out_dtype, channels_last)
    return eager.OPS["input_gradient"](grad, w, tuple(size), layer)  # type: ignore[no-any-return]


input_gradient = _custom_op("conv2d_input_gradient", run_input_gradient)


@input_gradient.register_fake
def _input_gradient_like(grad: Tensor, w: Tensor, size: Sequence[int], *options: Any) -> Tensor:
    *_, groups, _, out_dtype, channels_last = options
    shape, layout = (grad.shape[0], w.shape[1] * groups, *size), eager.memory_format(channels_last)
    return torch.empty(shape, dtype=out_dtype, device=w.device, memory_format=layout)


def run_weight_gradient(
    grad: Tensor,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    precision: str | None,
    out_dtype: torch.dtype,
) -> Tensor:
    grad, x = eager.laid_out(grad, True), eager.laid_out(x, True)
    layer = Layer(Sliding.of(stride, padding, dilation, groups), precision, out_dtype)
    return eager.OPS["weight_gradient"](grad, x, tuple(window), layer)  # type: ignore[no-any-return]


weight_gradient = _custom_op("conv2d_weight_gradient", run_weight_gradient)


@weight_gradient.register_fake
def _weight_gradient_like(grad: Tensor, x: Tensor, window: Sequence[int], *options: Any) -> Tensor:
    *_, groups, _, out_dtype = options
    return x.new_empty((grad.shape[1], *window, x.shape[1] // groups), dtype=out_dtype).permute(0, 3, 1, 2)


def is_traced() -> bool:
    state = torch._C
    return bool(
        torch.compiler.is_dynamo_compiling()
        or state._len_torch_dispatch_stack()
        or state._is_tracing()
        or (state._is_torch_function_mode_enabled() and is_traced_before_dispatch())
    )


def _types(*operands: Tensor | None) -> list[torch.dtype | None]:
    return [None if x is None else x.dtype for x in operands]


def has_float(*numbers: Any) -> bool:
    return any(isinstance(x, (float, torch.SymFloat)) for x in numbers)


def is_channels_last(x: Tensor, w: Tensor) -> bool:
    """Whether `jm.conv2d` gives such a result."""
    return any(bool(0 < z.stride(1) < z.stride(2)) for z in (x, w))
