"""The dense ops with their gradients. Those are calls of the same ops, and so have gradients too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jointmatrix.ops.conv.gradients import Layer
from jointmatrix.ops.conv.shapes import Sliding
from jointmatrix.runtime.device import emulated, standing_in
from jointmatrix.torch import ops
from jointmatrix.torch.eager import OPS, laid_out
from jointmatrix.torch.no_gradient import refuse_transforms

Shape = Sequence[int]
_MERGED_CHANNELS = 64
# A tensor that has outlived a transform of torch.func, as a plain one.
_unwrapped = torch._C._functorch.unwrap_if_dead


class _Layer(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    precision: str | None
    channels_last: bool


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each operand serves only the other's gradient, so one may be freed or changed if that is not wanted."""
    first, second, third, *ctx.options = inputs
    addend = third if isinstance(third, Tensor) else None
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None)
    ctx.emulated = emulated()
    ctx.shapes = first.shape, second.shape, None if addend is None else addend.shape
    ctx.dtypes = first.dtype, second.dtype, None if addend is None else addend.dtype


def _in_memory(grad: Tensor) -> Tensor:
    """Autograd may only mark a gradient as negated or as all zeros, as after `conj` and `sgn`."""
    return grad.clone() if grad.is_neg() or grad._is_zerotensor() else grad


def _summed(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return grad.to(torch.promote_types(grad.dtype, dtype)).sum_to_size(shape).to(dtype)


def _folded(x: Tensor, y: Tensor, batch: Sequence[int], *options: Any) -> Tensor:
    """`x @ y`, summed over the batch axes along which `batch` broadcasts: those become part of K."""
    if (ndim := max(x.ndim, y.ndim)) == 2:
        return matmul(x, y, None, *options)
    x, y = (z[(None,) * (ndim - z.ndim)] for z in (x, y))
    batch = (1,) * (ndim - 2 - len(batch)) + tuple(batch)
    summed = [axis for axis, size in enumerate(batch) if size == 1]
    kept = [axis for axis in range(ndim - 2) if axis not in summed]
    depth = prod([x.shape[axis] for axis in summed]) * x.shape[-1]
    x, y = (
        z.permute(*kept, *summed, -2, -1).reshape(*[z.shape[axis] for axis in kept], depth, z.shape[-1])
        for z in (x.mT, y)
    )
    return matmul(x.mT, y, None, *options)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (alpha, beta, precision, _) = ctx.saved_tensors, ctx.options
    (a_shape, b_shape, c_shape), (a_type, b_type, c_type) = ctx.shapes, ctx.dtypes
    grad_a = grad_b = grad_c = None
    grad = _in_memory(grad)
    matrix = grad if len(b_shape) > 1 else grad.unsqueeze(-1)
    matrix = matrix if len(a_shape) > 1 else matrix.unsqueeze(-2)
    if ctx.needs_input_grad[0]:
        turned = b.mT if b.ndim > 1 else b[None]
        grad_a = _folded(matrix, turned, a_shape[:-2], alpha, 1, precision, a_type).reshape(a_shape)
    if ctx.needs_input_grad[1]:  # as a transpose, which is how a layer keeps its weight
        rows = a if a.ndim > 1 else a[None]
        grad_b = _folded(matrix.mT, rows, b_shape[:-2], alpha, 1, precision, b_type).mT.reshape(b_shape)
    if ctx.needs_input_grad[2]:
        grad_c = _summed(grad, c_shape, c_type)
        grad_c = grad_c if beta == 1 else grad_c * beta
    return grad_a, grad_b, grad_c, None, None, None, None


def _input_gradient(grad: Tensor, w: Tensor, shape: Shape, dtype: torch.dtype, layer: _Layer) -> Tensor:
    return input_gradient(grad, w, shape[2:], *layer[:-1], dtype, layer.channels_last)


def _weight_gradient(grad: Tensor, x: Tensor, shape: Shape, dtype: torch.dtype, layer: _Layer) -> Tensor:
    """Small groups would fill no tile. So several are taken as one, whose diagonal blocks are theirs."""
    filters, channels = shape[0] // layer.groups, shape[1]
    most = _MERGED_CHANNELS // max(filters, channels, 1)
    merged = gcd(layer.groups, 1 << max(int(most).bit_length() - 1, 0))
    operands = (z.bfloat16() if z.element_size() == 1 else z for z in (grad, x))
    result = weight_gradient(*operands, shape[2:], *layer[:3], layer.groups // merged, layer.precision, dtype)
    if merged == 1:
        return result
    blocks = result.view(layer.groups // merged, merged, filters, merged, *shape[1:])
    return blocks.diagonal(dim1=1, dim2=3).movedim(-1, 1).reshape(shape)


def _conv2d_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), shapes, dtypes = ctx.saved_tensors, ctx.shapes, ctx.dtypes
    needed, grad = ctx.needs_input_grad, _in_memory(grad)
    *sliding, precision, _, channels_last = ctx.options
    if needed[0] and needed[1] and sliding[3] == 1 and _is_last_derivative(grad, x):
        planned = Layer(Sliding.of(*sliding), precision, None, channels_last)
        grad_x, grad_w = OPS["both_gradients"](laid_out(grad, True), laid_out(x, True), w, planned)
    else:
        layer = _Layer._make((*sliding, precision, channels_last))
        grad_x = _input_gradient(grad, w, shapes[0], dtypes[0], layer) if needed[0] else None
        grad_w = _weight_gradient(grad, x, shapes[1], dtypes[1], layer) if needed[1] else None
    grad_bias = _summed(grad, (grad.shape[1], 1, 1), dtypes[2]).flatten() if needed[2] else None
    return grad_x, grad_w, grad_bias, *[None] * len(ctx.options)


def _is_last_derivative(grad: Tensor, x: Tensor) -> bool:
    """Whether PyTorch need not see the gradients' own ops, and the operands need no widening."""
    refuse_transforms()
    return not (torch.is_grad_enabled() or ops.is_traced()) and min(grad.itemsize, x.itemsize) > 1


def _input_gradient_backward(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    """What flows back has the input's shape, and takes its place in the layer."""
    (grad, w), needed, x = ctx.saved_tensors, ctx.needs_input_grad, _in_memory(x)
    layer = _Layer._make((*ctx.options[:-2], ctx.options[-1]))
    return (
        conv2d(x, w, None, *layer[:-1], ctx.dtypes[0], layer.channels_last) if needed[0] else None,
        _weight_gradient(grad, x, ctx.shapes[1], ctx.dtypes[1], layer) if needed[1] else None,
        *[None] * (1 + len(ctx.options)),
    )


def _weight_gradient_backward(ctx: Any, w: Tensor) -> tuple[Tensor | None, ...]:
    """What flows back has the weights' shape, and takes their place in the layer."""
    (grad, x), needed, w = ctx.saved_tensors, ctx.needs_input_grad, _in_memory(w)
    layer = _Layer._make((*ctx.options[:-1], True))
    return (
        conv2d(x, w, None, *layer[:-1], ctx.dtypes[0], True) if needed[0] else None,
        _input_gradient(grad, w, ctx.shapes[1], ctx.dtypes[1], layer) if needed[1] else None,
        *[None] * (1 + len(ctx.options)),
    )


def _differentiable(
    op: Any, run: Callable[..., Tensor], gradients: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Only a traced call needs the custom op, which takes several times as long as a small product."""

    def on_the_same_chip(ctx: Any, grad: Tensor) -> Any:
        if ctx.emulated is None:
            return gradients(ctx, grad)
        with standing_in(ctx.emulated):
            return gradients(ctx, grad)

    op.register_autograd(on_the_same_chip, setup_context=_save)

    class Product(torch.autograd.Function):
        backward = staticmethod(on_the_same_chip)

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            _save(ctx, inputs, result := run(*inputs))
            return result

    # `Product.apply` wraps this in Python, which takes as long as a small product.
    record: Any = super(torch.autograd.Function, Product).apply

    def call(first: Tensor, second: Tensor, third: Any, *options: Any) -> Any:
        if ops.is_traced():
            return op(first, second, third, *options)
        refuse_transforms()
        if not torch.is_grad_enabled():
            return run(first, second, third, *options)
        third = _unwrapped(third) if isinstance(third, Tensor) else third
        return record(_unwrapped(first), _unwrapped(second), third, *options)

    return call


matmul = _differentiable(ops.matmul, ops.run_matmul, _matmul_backward)
conv2d = _differentiable(ops.conv2d, ops.run_conv2d, _conv2d_backward)
input_gradient = _differentiable(ops.input_gradient, ops.run_input_gradient, _input_gradient_backward)
weight_gradient = _differentiable(ops.weight_gradient, ops.run_weight_gradient, _weight_gradient_backward)
