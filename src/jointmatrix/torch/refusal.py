"""Results that have no gradient. The forward pass works, and a backward pass through them raises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MESSAGE = (
    "jointmatrix has no gradient for a call with a hook, a Packed, a Sparse or an array that is no tensor, "
    "nor for jm.prune and jm.compress; train with dense tensors and no hooks, or .detach() the result"
)


@torch.library.custom_op("jointmatrix::refuse_gradient", mutates_args=())
def refuse_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An op, since the compiler traces a backward pass even if it is never run."""
    raise RuntimeError(MESSAGE)


@refuse_gradient.register_fake
def _gradient_like(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


class _Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *sources: Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(MESSAGE)


def refusing(compute: Callable[[], Any], sources: Sequence[Tensor]) -> Any:
    """What `compute` gives with autograd off, as a result that depends on `sources`."""
    return _Refusing.apply(compute, *sources)  # type: ignore[no-untyped-call]
