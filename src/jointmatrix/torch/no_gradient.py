"""Results that have no gradient. The forward pass works, and a backward pass through them raises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

MESSAGE = (
    "jointmatrix has no gradient for a call with a hook, a Packed, a Sparse, a Quantized or an array that "
    "is no tensor, nor for jm.prune and jm.compress; train with dense tensors and no hooks, or .detach() the "
    "result"
)
NO_FORWARD_MODE = "jointmatrix's ops have no forward-mode gradient; use backward mode"


def refuse_forward_mode() -> None:
    """For a custom op. It is not shown its inputs' tangents, and PyTorch would take its result's as zero."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(NO_FORWARD_MODE)


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "jointmatrix's ops do not run under torch.func's transforms; "
            "pass a batch in place of vmap, and use torch.autograd for gradients"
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
    refuse_transforms()
    return _Refusing.apply(compute, *sources)  # type: ignore[no-untyped-call]
