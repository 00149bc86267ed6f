"""`convert`. A layer only changes its class, so its parameters, hooks and ties stay as they are."""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from jointmatrix.dtypes import boolean, find_dtype
from jointmatrix.operands import quantization
from jointmatrix.operands.pruning import compress
from jointmatrix.operands.sparse import Sparse
from jointmatrix.ops.common.types import PRECISIONS
from jointmatrix.torch import layers
from jointmatrix.torch.base import HOOKS, Layer, check_attribute
from jointmatrix.torch.emulation import MARK, Conversion
from jointmatrix.torch.operands import sparse_parts
from jointmatrix.torch.quantized import QuantizedLinear, make_quantized
from jointmatrix.torch.quantized_keys import Weights, can_round_input, is_finite

Model = TypeVar("Model", bound=nn.Module)
# The type and the block of each `quantize`.
SCHEMES = {"int4": ("uint4", (1, 128)), "int8": ("int8", (1, None)), "float8": ("float8_e4m3fn", (1, None))}


def convert(
    model: Model, sparse: bool = False, *, precision: str | None = None, quantize: str | None = None
) -> Model:
    """Changes `model` so that its linear and convolutional layers run on jointmatrix's ops, and returns it.

    With `sparse`, each linear layer whose weight has the 2:4 pattern is compressed. `precision` is the ops'.
    `quantize` is "int4" or "int8" for the linear layers' weights, or "float8" for their inputs too.
    A warning names each layer that is left as it is, dense or unquantised. Inside `jm.emulate`, the model's
    other matrix products run on the ops too. docs/guide/pytorch.md has the details.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"convert takes a torch.nn.Module that is not scripted, not {type(model).__name__}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be None, 'tf32' or 'tf32x3', not {precision!r}")
    if quantize not in (None, *SCHEMES):
        raise ValueError(f"quantize must be None or the text 'int4', 'int8' or 'float8', not {quantize!r}")
    names = {module: name or "the model" for name, module in model.named_modules()}
    classes, mark = _classes(), Conversion(precision)
    fresh = {module for module in names if type(module) in classes}
    for module in fresh:
        for name, value in (vars(module) | module._modules).items():
            if name != "qconfig":
                check_attribute(name, value)
    if quantize:
        _refuse_nonfinite(names)
    left: dict[str, list[str]] = defaultdict(list)
    for module, name in names.items():
        if isinstance(module, torch.jit.ScriptModule):
            left["not converted, nor emulated, since it is scripted"].append(name)
            continue
        vars(module)[MARK] = mark
        if issubclass(type(module), tuple(classes)) and not isinstance(module, Layer):
            if reason := _obstacle(module, module in fresh):
                left[f"not converted, since {reason}"].append(name)
            else:
                module.__class__ = classes[type(module)]
                for hook in vars(module).keys() & HOOKS:
                    setattr(module, hook, vars(module)[hook])
        if isinstance(module, Layer):
            vars(module)["_precision"] = precision
        _keep_calling_layers(module)
    for layer in _outermost(model):
        if type(layer) is layers.Linear and layer in fresh:
            layer.register_forward_pre_hook(layers.stay_called)
    if sparse and quantize != "int4":
        for reason, module in _change_all(list(names), layers.DenseProduct, _compress):
            left[f"left dense, since {reason}"].append(names[module])
    if quantize:
        if quantize == "int4":
            kinds = (layers.SparseLinear, layers.DenseProduct) if sparse else layers.SparseLinear
            for module in filter(lambda module: isinstance(module, kinds), names):
                left["not sparse, since 4-bit weights are stored dense"].append(names[module])
        for reason, module in _change_all(list(names), layers.Product, partial(_quantize, quantize)):
            left[f"not quantised, since {reason}"].append(names[module])
    if left:
        lines = [f"  {', '.join(found)}: {what}" for what, found in left.items()]
        warnings.warn("\n".join(["jointmatrix.torch.convert left some layers:", *lines]), stacklevel=2)
    return model


def precision_of(model: nn.Module) -> str | None:
    """What the last `convert` was given."""
    return getattr(vars(model).get(MARK), "precision", None)


def linear_shape(module: Any) -> tuple[int, int] | None:
    """The (out, in) of a module that is a linear layer of ours, or that `convert` would make one."""
    if isinstance(module, layers.Product):
        return None if module._stored() is None else module._shape
    new = _classes().get(type(module), Layer)
    if not issubclass(new, layers.Product) or _obstacle(module, True) or "weight" not in module._parameters:
        return None
    return tuple(module.weight.shape[:: -1 if new._inputs_first else 1])


def stored_weight(layer: Any) -> Tensor:
    """Of a module that has a `linear_shape`."""
    return layer._stored() if isinstance(layer, layers.Product) else layer.weight  # type: ignore[return-value]


def _classes() -> dict[type, Any]:
    """What each class of layer becomes."""
    classes = {nn.Linear: layers.Linear, nn.Conv1d: layers.Conv1d, nn.Conv2d: layers.Conv2d}
    if "transformers.pytorch_utils" not in sys.modules:
        return classes
    from jointmatrix.torch import gpt2

    return {**classes, gpt2.Original: gpt2.Conv1D}


def _obstacle(layer: nn.Module, has_known_class: bool) -> str | None:
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads its weight and never calls it"
    if not has_known_class:
        return f"it is a {type(layer).__name__}, which may compute something else"
    if "forward" in vars(layer):
        return "its forward was replaced"
    weight: Any = layer.weight
    if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided:
        return "its weight is not a plain tensor"
    if find_dtype(weight.dtype) in (None, boolean) or weight.device.type not in ("cpu", "cuda", "meta"):
        return f"its weight is {weight.dtype} on {weight.device}"
    return None


def _keep_calling_layers(module: nn.Module) -> None:
    """In inference, PyTorch's encoder would hand its layers' weights to a fused kernel of its own."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _outermost(model: nn.Module) -> list[nn.Module]:
    """What was passed, alone or in lists. What calls these is out of reach, and may be such an encoder."""
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        return [layer for child in model.children() for layer in _outermost(child)]
    return [model]


def _change_all(
    modules: list[nn.Module], kind: type, change: Callable[[Any, list[Any]], str | None]
) -> list[tuple[str, nn.Module]]:
    """Calls `change` with each layer of that kind, and all that share its weight. Gives those that stay as
    they are, each with the reason."""
    users: dict[int, list[Any]] = defaultdict(list)  # of each parameter
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            users[id(parameter)].append(module if name in ("weight", layers.VALUES) else None)
    chosen: list[Any] = [layer for layer in modules if isinstance(layer, kind)]
    sharers = {layer: users.get(id(layer._stored()), []) for layer in chosen}
    left, done = [], set()
    for layer, group in sharers.items():
        if layer in done:
            continue
        if reason := _why_fixed(layer, group) or change(layer, group):
            left.append((reason, layer))
        else:
            done.update(group)
    return left


def _why_fixed(layer: layers.Product, users: list[Any]) -> str | None:
    if isinstance(layer, QuantizedLinear):
        return None
    if not users:
        return "its weight is computed from other parameters"
    if any(type(user) is not type(layer) for user in users):
        return "another kind of layer shares its weight"
    return "its weight has no values yet" if stored_weight(layer).is_meta else None


def _compress(layer: layers.DenseProduct, users: list[Any]) -> str | None:
    try:
        values, kept, *_ = sparse_parts(compress(layer._operand().detach().T))
    except ValueError:
        return "its weight lacks the 2:4 pattern, which jm.prune gives it"
    shared = nn.Parameter(values, layer.weight.requires_grad)
    for user in users:
        layers.make_sparse(user, shared, kept)
    return None


def _refuse_nonfinite(names: dict[nn.Module, str]) -> None:
    """Before any layer is changed."""
    found = []
    for module, name in names.items():
        if linear_shape(module) and not is_finite(stored_weight(module)):
            found.append(f"{name}, of shape {linear_shape(module)}")
    if found:
        raise ValueError(f"weights with a NaN or an infinity cannot be quantised: {'; '.join(found)}")


@torch.no_grad()
def _quantize(scheme: str, layer: layers.Product, users: list[Any]) -> str | None:
    (dtype, block), rounds_input = SCHEMES[scheme], scheme == "float8"
    if isinstance(layer, QuantizedLinear):
        if rounds_input and can_round_input(layer._dtype, layer._block):
            layer._rounds_input = True
            return None
        is_alike = layer._dtype.removeprefix("u") == scheme
        return None if is_alike else f"its weights are {layer._dtype} in blocks of {layer._block} already"
    stored: Any = layer._stored()
    if not stored.is_floating_point() or stored.itemsize == 1:
        return f"its weight is {stored.dtype}"
    matrix = layer._operand().T
    matrix = matrix.to_dense() if isinstance(matrix, Sparse) and scheme == "int4" else matrix
    weights = Weights.of(quantization.quantize(matrix, dtype, block), rounds_input)
    for user in users:
        make_quantized(user, weights)
    return None
