"""The dense ops with their gradients. Those are calls of the same ops, and so have gradients too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from jointmatrix.runtime import places
from jointmatrix.torch import ops
from jointmatrix.torch.no_gradient import refuse_transforms

_PART_IMAGES = 8  # become the channels of a group, which are read 16 bytes at a time
_BUSY_SUMS = 2**21  # 512 tiles of 64 × 64


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each operand serves only the other's gradient, so one may be freed or changed if that is not wanted."""
    first, second, addend, *ctx.options = inputs
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None)
    ctx.emulated = places.emulated()
    ctx.shapes = first.shape, second.shape, None if addend is None else addend.shape
    ctx.dtypes = first.dtype, second.dtype, None if addend is None else addend.dtype


def _in_memory(grad: Tensor) -> Tensor:
    """Autograd may only mark a gradient as negated or as all zeros, as after `conj` and `sgn`."""
    return grad.clone() if grad.is_neg() or grad._is_zerotensor() else grad


def _summed(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return grad.to(torch.promote_types(grad.dtype, dtype)).sum_to_size(shape).to(dtype)


def _folded(x: Tensor, y: Tensor, batch: Sequence[int], *options: Any) -> Tensor:
    """`x @ y`, summed over the batch axes along which `batch` broadcasts: those become part of K."""
    ndim = max(x.ndim, y.ndim)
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


def _input_gradient(
    grad: Tensor, w: Tensor, shape: Sequence[int], dtype: torch.dtype, options: Any
) -> Tensor:
    """The gradient, spread out by the stride, convolved with the mirrored filters."""
    stride, padding, dilation, groups, precision, _, channels_last = options
    reach = [(taps - 1) * gap for taps, gap in zip(w.shape[2:], dilation)]
    margins = [max(extent - margin, 0) for extent, margin in zip(reach, padding)]
    if tuple(stride) != (1, 1):
        sizes = [size + 2 * margin - extent for size, margin, extent in zip(shape[2:], padding, reach)]
        spread = grad.new_zeros(grad.shape[0], *sizes, grad.shape[1]).permute(0, 3, 1, 2)
        spread[..., :: stride[0], :: stride[1]] = grad
        grad = spread
    mirrored = torch.unflatten(w, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
    result = conv2d(grad, mirrored, None, (1, 1), margins, dilation, groups, precision, dtype, channels_last)
    top, left = (min(extent - margin, 0) for extent, margin in zip(reach, padding))
    return pad(result, (left, left, top, top)) if top or left else result


def _batch_parts(images: int, weights: int) -> int:
    """A small layer's gradient has too few tiles to fill a GPU, so parts of the batch are summed apart."""
    if not isinstance(images, int) or images % _PART_IMAGES:  # it may be a symbol
        return 1
    most = min(_BUSY_SUMS // max(weights, 1), images // _PART_IMAGES)
    return max([1, *(count for count in range(1, most + 1) if images // _PART_IMAGES % count == 0)])


def _weight_gradient(
    grad: Tensor, x: Tensor, shape: Sequence[int], dtype: torch.dtype, options: Any
) -> Tensor:
    """The input convolved with the gradient, with the images as channels, and stride and dilation swapped."""
    stride, padding, dilation, groups, precision = options[:5]
    parts = _batch_parts(x.shape[0], prod(shape))
    split = parts, x.shape[0] // parts
    images = x.view(*split, groups, shape[1], *x.shape[2:]).permute(3, 4, 5, 0, 2, 1).flatten(3)
    filters = grad.view(*split, *grad.shape[1:]).permute(0, 2, 3, 4, 1).flatten(0, 1)
    wide = dtype if parts == 1 else torch.promote_types(dtype, torch.float32)
    operands = (z.permute(0, 3, 1, 2) for z in (images, filters))
    result = conv2d(*operands, None, dilation, padding, stride, parts * groups, precision, wide, True)
    result = result[..., : shape[2], : shape[3]].view(shape[1], parts, shape[0], *shape[2:])
    return (result[:, 0] if parts == 1 else result.sum(1).to(dtype)).transpose(0, 1)


def _conv2d_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), shapes, dtypes = ctx.saved_tensors, ctx.shapes, ctx.dtypes
    needed, grad = ctx.needs_input_grad, _in_memory(grad)
    return (
        _input_gradient(grad, w, shapes[0], dtypes[0], ctx.options) if needed[0] else None,
        _weight_gradient(grad, x, shapes[1], dtypes[1], ctx.options) if needed[1] else None,
        _summed(grad, (grad.shape[1], 1, 1), dtypes[2]).flatten() if needed[2] else None,
        *[None] * len(ctx.options),
    )


def _differentiable(
    op: Any, run: Callable[..., Tensor], gradients: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Only a traced call needs the custom op, which takes several times as long as a small product."""

    def on_the_same_chip(ctx: Any, grad: Tensor) -> Any:
        if ctx.emulated is None:
            return gradients(ctx, grad)
        with places.standing_in(ctx.emulated):
            return gradients(ctx, grad)

    op.register_autograd(on_the_same_chip, setup_context=_save)

    class Product(torch.autograd.Function):
        backward = staticmethod(on_the_same_chip)

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            _save(ctx, inputs, result := run(*inputs))
            return result

    def call(*inputs: Any) -> Any:
        if ops.is_traced():
            return op(*inputs)
        refuse_transforms()
        return Product.apply(*inputs) if torch.is_grad_enabled() else run(*inputs)  # type: ignore[no-untyped-call]

    return call


matmul = _differentiable(ops.matmul, ops.run_matmul, _matmul_backward)
conv2d = _differentiable(ops.conv2d, ops.run_conv2d, _conv2d_backward)
