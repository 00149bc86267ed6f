"""The ops as they run when PyTorch is not involved, and the shapes and types of their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from jointmatrix.dtypes import DType, as_dtype
from jointmatrix.ops import bitmask
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.types import Wanted, choose_types, types_with_epilogue
from jointmatrix.ops.conv.api import conv2d
from jointmatrix.ops.conv.gradients import both_gradients, input_gradient, weight_gradient
from jointmatrix.ops.conv.shapes import Sliding, conv_shapes
from jointmatrix.ops.matmul.api import matmul
from jointmatrix.ops.matmul.shapes import Shapes
from jointmatrix.torch.quantized_product import quantized_product, through


def _on_output(x: Tensor, hook: Any) -> Tensor:
    return through(x, hook, "on_output")


OPS: dict[str, Callable[..., Any]] = {
    "matmul": unwrap(matmul),
    "conv2d": unwrap(conv2d),
    "both_gradients": both_gradients,
    "input_gradient": input_gradient,
    "weight_gradient": weight_gradient,
    "on_output": _on_output,
    "quantized_product": quantized_product,
}
# Where `torch.compile` gives up on a call, it would else trace each function that the op calls.
_frames: Any = torch._C._dynamo.eval_frame
for _op in OPS.values():
    _frames.set_code_exec_strategy(_op.__code__, _frames._FrameExecStrategy(*[_frames._FrameAction.SKIP] * 2))


def run(name: str, /, **arguments: Any) -> Any:
    return OPS[name](**arguments)


def laid_out(result: Tensor, channels_last: bool) -> Tensor:
    """As it was traced. The compiler may change the stride of an axis of length 1, which `conv2d` heeds."""
    return result.contiguous(memory_format=memory_format(channels_last))


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def torch_type(dtype: DType) -> torch.dtype:
    """Of an array, or of a `Packed`'s bytes."""
    return getattr(torch, "uint8" if dtype.per_byte > 1 else dtype.numpy.name)  # type: ignore[no-any-return]


def result_type(
    operands: Sequence[Any],
    float_factor: bool,
    out_dtype: Any,
    epilogue: Any = None,
    saturate: bool = False,
    ndim: int = 0,
) -> DType:
    """`operands` are the types of a, b and c, which may be None."""
    if out_dtype is not None:
        return as_dtype(out_dtype)
    a, b, c = operands
    addend, hook = None if c is None else as_dtype(c), bitmask.as_function(epilogue)
    float_tail = float_factor or bool(addend and addend.is_float)
    choose = partial(choose_types, as_dtype(a), as_dtype(b), 0, None, saturate, float_tail)
    result = choose(wanted := Wanted(addend=addend)).result
    if hook is None or result.is_float:
        return result
    return types_with_epilogue(choose, wanted, hook, hooks.coordinate_count(hook, "epilogue", ndim)).result


def matmul_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """Sizes may be symbols, which the ops' own checks would pin to their present values."""
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        Shapes.of(tuple(a), tuple(b))
    batch = torch.broadcast_shapes(tuple(a[:-2]), tuple(b[:-2]))  # type: ignore[no-untyped-call]
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def conv2d_shape(x: Sequence[int], w: Sequence[int], sliding: Sliding) -> tuple[int, ...]:
    if len(x) == len(w) == 4 and x[1] == w[1] * sliding.groups:
        if isinstance(sliding.padding, str):
            return x[0], w[0], x[2], x[3]
        axes = zip(x[2:], w[2:], sliding.stride, sliding.padding, sliding.dilation)
        out = [
            (size + 2 * margin - (taps - 1) * gap - 1) // step + 1 for size, taps, step, margin, gap in axes
        ]
        if out[0] > 0 and out[1] > 0:
            return x[0], w[0], out[0], out[1]
    return conv_shapes(tuple(x), tuple(w), None, sliding).result
