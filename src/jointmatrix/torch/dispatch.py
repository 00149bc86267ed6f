"""Where `jm.matmul` and `jm.conv2d` send a call that is traced, needs a gradient or is under autocast.

`torch.compile` traces this file, so it reads no addresses.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

from jointmatrix.arrays.interception import NeedsGradient, at_trace_time, outside_graphs
from jointmatrix.dtypes import DType, as_dtype
from jointmatrix.frontend.capture import Capture
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Quantized
from jointmatrix.operands.sparse import Sparse
from jointmatrix.ops.conv.shapes import Sliding
from jointmatrix.torch import eager, flops, gradients, hooked_op, ops  # noqa: F401  (`flops` registers itself)
from jointmatrix.torch.closure_spec import Ingredients
from jointmatrix.torch.no_gradient import NO_FORWARD_MODE, refusing
from jointmatrix.torch.operands import packed_of, sparse_of, sparse_parts
from jointmatrix.torch.ops import is_traced

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_OPERANDS = (Tensor, Packed, Sparse, Quantized)
_MATMUL_OPTIONS = ("alpha", "beta", "precision", "out_dtype")


def matmul(a: Any, b: Any, c: Any = None, **options: Any) -> Any:
    options = {name: x for name, x in options.items() if not _is_default(name, x)}
    if "out" not in options:  # as in PyTorch
        a, b = _autocast(a, b)
    return _matmul(a, b, c, options)


def _matmul(a: Any, b: Any, c: Any, options: dict[str, Any]) -> Any:
    out = options.get("out")
    arguments = {"a": a, "b": b, "c": c, **options}
    alpha, beta = _number(options.get("alpha", 1)), _number(options.get("beta", 1))
    is_dense = isinstance(alpha, _NUMBERS) and isinstance(beta, _NUMBERS) and _is_dense(a, b, c, options)
    if is_dense and all(name in _MATMUL_OPTIONS for name in options) and _needs_op(a, b, c):
        return gradients.matmul(a, b, c, alpha, beta, options.get("precision"), _dense_type(options))
    if not is_traced():
        return _eagerly("matmul", arguments)
    if not isinstance(a, _OPERANDS) or not isinstance(b, _OPERANDS):
        return _untraced("matmul", arguments)
    shape = eager.matmul_shape(a.shape, b.shape)
    if out is None:
        return _traced("matmul", arguments, (a, b, c), shape, float_factor=ops.has_float(alpha, beta))
    if (
        not isinstance(out, Tensor)
        or tuple(out.shape) != shape
        or _dense_type(options) not in (None, out.dtype)
    ):
        return _untraced("matmul", arguments)
    others = {name: x for name, x in options.items() if name != "out"}
    return out.copy_(_matmul(a, b, c, {**others, "out_dtype": out.dtype}))


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    **options: Any,
) -> Any:
    options = {name: value for name, value in options.items() if value is not None}
    x, w = _autocast(x, w)
    arguments = {"x": x, "w": w, "bias": bias, **options}
    arguments.update(stride=stride, padding=padding, dilation=dilation, groups=groups)
    is_dense = _is_dense(x, w, bias, options) and all(name in ("precision", "out_dtype") for name in options)
    if not (_needs_op(x, w, bias) if is_dense else is_traced()):
        return _eagerly("conv2d", arguments)
    if not isinstance(x, Tensor) or not isinstance(w, Tensor) or x.ndim not in (3, 4) or w.ndim != 4:
        return _untraced("conv2d", arguments)
    if x.ndim == 3:
        return conv2d(**{**arguments, "x": x[None]})[0]
    sliding = Sliding.of(stride, (0, 0) if padding == "valid" else padding, dilation, groups)
    if isinstance(sliding.padding, str) and (sliding.padding != "same" or sliding.stride != (1, 1)):
        return _untraced("conv2d", arguments)
    channels_last = ops.is_channels_last(x, w)
    if not is_dense:
        shape = eager.conv2d_shape(x.shape, w.shape, sliding)
        return _traced("conv2d", arguments, (x, w, bias), shape, channels_last)
    if isinstance(sliding.padding, str):
        down, across = [(taps - 1) * gap for taps, gap in zip(w.shape[2:], sliding.dilation)]
        x = pad(x, (0, across % 2, 0, down % 2)) if down % 2 or across % 2 else x
        sliding = sliding._replace(padding=(down // 2, across // 2))
    return gradients.conv2d(
        x, w, bias, *sliding, options.get("precision"), _dense_type(options), channels_last
    )


def on_output(x: Tensor, hook: Any, channels_last: bool = False) -> Any:
    """A layer's result, through its last hook."""
    arguments = {"x": x, "hook": hook}
    if is_traced():
        return _traced("on_output", arguments, (x, x, None), tuple(x.shape), channels_last)
    return eager.laid_out(_eagerly("on_output", arguments), channels_last)


def quantized_product(a: Tensor, b: Quantized, c: Tensor | None, **options: Any) -> Any:
    a = autocast(a)
    arguments = {"a": a, "b": b, "c": c, **options}
    if is_traced():
        return _traced("quantized_product", arguments, (a, b, c), eager.matmul_shape(a.shape, b.shape))
    return _eagerly("quantized_product", arguments)


def _is_default(name: str, value: Any) -> bool:
    if name == "op":
        return isinstance(value, str) and value == "mul"
    return not value if name == "saturate" else value is None and name not in ("alpha", "beta")


def _number(x: Any) -> Any:
    """A NumPy scalar as Python's."""
    return x.item() if type(x).__module__ == "numpy" and x.ndim == 0 else x


@at_trace_time
def _torch_type(dtype: Any) -> torch.dtype | None:
    """None if it is packed."""
    return eager.torch_type(as_dtype(dtype)) if as_dtype(dtype).per_byte == 1 else None


def _dense_type(options: dict[str, Any]) -> torch.dtype | None:
    dtype = options.get("out_dtype")
    return None if dtype is None else _torch_type(dtype.name if isinstance(dtype, DType) else dtype)


def _is_dense(first: Any, second: Any, addend: Any, options: dict[str, Any]) -> bool:
    return (
        all(isinstance(x, Tensor) for x in (first, second, first if addend is None else addend))
        and isinstance(options.get("precision", ""), str)
        and ("out_dtype" not in options or _dense_type(options) is not None)
    )


def _needs_op(*tensors: Tensor | None) -> bool:
    given = [x for x in tensors if x is not None]
    _refuse_tangents(given)
    return is_traced() or (torch.is_grad_enabled() and any(x.requires_grad for x in given))


def _refuse_tangents(tensors: list[Tensor]) -> None:
    unpack: Any = forward_ad.unpack_dual
    if forward_ad._current_level >= 0 and any(unpack(x).tangent is not None for x in tensors):
        raise NotImplementedError(NO_FORWARD_MODE)


def _autocast(first: Any, second: Any) -> tuple[Any, Any]:
    """The sum is in float32 anyway, so what is added to it keeps its type."""
    if any(isinstance(x, Sparse) and x.dtype.name == "tf32" for x in (first, second)):
        return first, second  # its pattern suits no other type
    return autocast(first), autocast(second)


def autocast(x: Any) -> Any:
    if isinstance(x, Sparse):
        values, kept, shape, _, transposed = sparse_parts(x)
        cast = autocast(values)
        return x if cast is values else sparse_of(cast, kept, shape, type_name(cast.dtype), transposed, True)
    return x.to(dtype) if isinstance(x, Tensor) and (dtype := autocast_type(x)) != x.dtype else x


def autocast_type(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_cast = x.is_floating_point() and x.dtype != torch.float64 and device in ("cpu", "cuda")
    return torch.get_autocast_dtype(device) if is_cast and torch.is_autocast_enabled(device) else x.dtype


def type_name(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, DType) else str(dtype).removeprefix("torch.")


def _eagerly(name: str, arguments: dict[str, Any]) -> Any:
    if forward_ad._current_level >= 0:
        _refuse_tangents(_tensors(arguments))
    try:
        return eager.run(name, **arguments)
    except NeedsGradient as error:
        if "out" in arguments:
            raise
        result = refusing(lambda: eager.run(name, **arguments), _tensors(arguments))
        if not isinstance(result, (Tensor, Packed)):
            raise error from None
    return result


def _tensors(arguments: dict[str, Any]) -> list[Tensor]:
    """With those that hooks capture."""
    capture = Capture()
    capture.freeze(arguments, "the arguments", True)
    return [view.owner for view in capture.views if isinstance(view.owner, Tensor)]


@outside_graphs
def _untraced(name: str, arguments: dict[str, Any]) -> Any:
    """For a call that is wrong, and so gets the op's own error, or that has arrays of another library."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    result = _eagerly(name, arguments)
    if torch._C._is_tracing() or get_proxy_mode() is not None:
        raise TypeError(
            f"{name} is traced only if all its arrays are tensors, captured ones too; convert them"
        )
    return result


def _type_names(a: Any, b: Any, c: Any) -> tuple[str | None, ...]:
    """Of a plain product that has this one's result. Beside a `Quantized`, the other operand decides."""
    names = [type_name(x.dtype) if isinstance(x, (Tensor, Packed, Sparse)) else None for x in (a, b, c)]
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        names[:2] = [names[0] or names[1] or "float32"] * 2
    return tuple(names)


def _traced(
    name: str,
    arguments: dict[str, Any],
    operands: tuple[Any, ...],
    shape: tuple[int, ...],
    channels_last: bool = False,
    float_factor: bool = False,
) -> Any:
    parts = Ingredients()
    recipe = parts.recipe(arguments)
    if not parts.is_complete:
        return _untraced(name, arguments)
    _refuse_tangents(parts.tensors)
    types = _type_names(*operands)
    key, dtype, element, per_byte = hooked_op.register(name, recipe, types, float_factor, len(shape))
    stored = shape if per_byte == 1 else (*shape[:-1], (shape[-1] + per_byte - 1) // per_byte)
    result = hooked_op.call(key, parts.tensors, parts.numbers, stored, dtype, channels_last)
    return result if per_byte == 1 else packed_of(result, element, shape, len(shape) - 1)
