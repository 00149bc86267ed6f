"""What `FlopCounterMode` counts for the custom ops: two operations for each product of a dense sum."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from jointmatrix.torch import eager, hooked_op, ops  # noqa: F401  (`ops` defines the dense ops)


@register_flop_formula(torch.ops.jointmatrix.matmul)
def _matmul(a: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * prod(out_shape) * a[-1]


@register_flop_formula(torch.ops.jointmatrix.conv2d)
def _conv2d(x: Sequence[int], w: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * prod(out_shape) * prod(w[1:])


@register_flop_formula(torch.ops.jointmatrix.conv2d_input_gradient)
def _input_gradient(grad: Sequence[int], w: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * prod(grad) * prod(w[1:])


@register_flop_formula(torch.ops.jointmatrix.conv2d_weight_gradient)
def _weight_gradient(grad: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * prod(grad) * prod(out_shape[1:])


@register_flop_formula(torch.ops.jointmatrix.opaque, get_raw=True)
def _opaque(key: str, tensors: Any, numbers: Any, shape: Sequence[int], *_: Any, **__: Any) -> int:
    name, arguments = hooked_op.arguments(key, tensors, numbers)
    if name in ("matmul", "quantized_product"):
        a, b = arguments["a"].shape, arguments["b"].shape
        return 2 * prod(eager.matmul_shape(a, b)) * a[-1]  # type: ignore[no-any-return]
    return 2 * prod(shape) * prod(arguments["w"].shape[1:]) if name == "conv2d" else 0
