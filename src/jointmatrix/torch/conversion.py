"""`convert`. A layer only changes its class, so its parameters, hooks and ties stay as they are."""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from jointmatrix.dtypes import boolean, find_dtype
from jointmatrix.operands.pruning import compress
from jointmatrix.ops.matmul.types import PRECISIONS
from jointmatrix.torch import layers
from jointmatrix.torch.base import HOOKS, Layer, check_attribute
from jointmatrix.torch.emulation import MARK, Conversion
from jointmatrix.torch.operands import sparse_parts

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, sparse: bool = False, *, precision: str | None = None) -> Model:
    """Changes `model` so that its linear and convolutional layers run on jointmatrix's ops, and returns it.

    With `sparse`, each linear layer whose weight has the 2:4 pattern is compressed. `precision` is the ops'.
    A warning names each layer that is left as it is, or left dense. Inside `jm.emulate`, the model's other
    matrix products run on the ops too. docs/pytorch.md has the details.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"convert takes a torch.nn.Module that is not scripted, not {type(model).__name__}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be None, 'tf32' or 'tf32x3', not {precision!r}")
    names = {module: name or "the model" for name, module in model.named_modules()}
    classes, mark = _classes(), Conversion(precision)
    fresh = {module for module in names if type(module) in classes}
    for module in fresh:
        for name, value in (vars(module) | module._modules).items():
            check_attribute(name, value)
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
    if sparse:
        for reason, module in _compress_all(list(names)):
            left[f"left dense, since {reason}"].append(names[module])
    if left:
        lines = [f"  {', '.join(found)}: {what}" for what, found in left.items()]
        warnings.warn("\n".join(["jointmatrix.torch.convert left some layers:", *lines]), stacklevel=2)
    return model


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


def _compress_all(modules: list[nn.Module]) -> list[tuple[str, nn.Module]]:
    """Gives the layers that stay dense, each with the reason."""
    users: dict[int, list[Any]] = defaultdict(list)  # of each parameter
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            users[id(parameter)].append(module if name == "weight" else None)
    left = []
    for layer in modules:
        if isinstance(layer, layers.DenseProduct) and (
            reason := _compress(layer, users.get(id(layer.weight)))
        ):
            left.append((reason, layer))
    return left  # type: ignore[return-value]


def _compress(layer: layers.DenseProduct, users: list[Any] | None) -> str | None:
    weight = layer.weight
    if not users:
        return "its weight is computed from other parameters"
    if any(type(user) is not type(layer) for user in users):
        return "another kind of layer shares its weight"
    if weight.is_meta:
        return "its weight has no values yet"
    try:
        values, kept, *_ = sparse_parts(compress(layer._operand().detach().T))
    except ValueError:
        return "its weight lacks the 2:4 pattern, which jm.prune gives it"
    shared = nn.Parameter(values, weight.requires_grad)
    for user in users:
        layers.make_sparse(user, shared, kept)
    return None
