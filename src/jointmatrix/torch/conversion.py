"""`convert`. A layer only changes its class, so its parameters, hooks and ties stay as they are."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from jointmatrix.operands.pruning import compress
from jointmatrix.torch import layers
from jointmatrix.torch.operands import sparse_parts

Model = TypeVar("Model", bound=nn.Module)
_CLASSES: dict[type, Any] = {nn.Linear: layers.Linear, nn.Conv2d: layers.Conv2d}
_CONVERTED = tuple(_CLASSES.values())
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def convert(model: Model, sparse: bool = False) -> Model:
    """Changes `model` so that its `Linear` and `Conv2d` layers run on jointmatrix's ops, and returns it.

    With `sparse`, each `Linear` whose weight has the 2:4 pattern is compressed. A warning names each layer
    that is left as it is, or left dense. docs/pytorch.md has the details.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"convert takes a torch.nn.Module that is not scripted, not {type(model).__name__}")
    names = {module: name or "the model" for name, module in model.named_modules()}
    fresh = {module for module in names if type(module) in _CLASSES}
    for module in fresh:
        for name, value in (vars(module) | module._modules).items():
            layers.check_attribute(name, value)
    left: dict[str, list[str]] = defaultdict(list)
    for module, name in names.items():
        if isinstance(module, nn.Linear | nn.Conv2d) and not isinstance(module, _CONVERTED):
            if reason := _obstacle(module):
                left[f"not converted, since {reason}"].append(name)
            else:
                module.__class__ = _CLASSES[type(module)]
                if "on_weight" in vars(module):  # a Linear's property would hide it
                    module.on_weight = vars(module).pop("on_weight")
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


def _obstacle(layer: nn.Linear | nn.Conv2d) -> str | None:
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads its weight and never calls it"
    if type(layer) not in _CLASSES:
        return f"it is a {type(layer).__name__}, which may compute something else"
    if "forward" in vars(layer):
        return "its forward was replaced"
    weight = layer.weight
    if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided:
        return "its weight is not a plain tensor"
    if weight.dtype not in _FLOATS or weight.device.type not in ("cpu", "cuda", "meta"):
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
        if type(layer) is layers.Linear and (reason := _compress(layer, users.get(id(layer.weight)))):
            left.append((reason, layer))
    return left  # type: ignore[return-value]


def _compress(layer: layers.Linear, users: list[Any] | None) -> str | None:
    weight = layer.weight
    if not users:
        return "its weight is computed from other parameters"
    if any(type(user) is not layers.Linear for user in users):
        return "another kind of layer shares its weight"
    if weight.is_meta:
        return "its weight has no values yet"
    try:
        values, kept, *_ = sparse_parts(compress(weight.detach()))
    except ValueError:
        return "its weight lacks the 2:4 pattern, which jm.prune gives it"
    shared = nn.Parameter(values, weight.requires_grad)
    for user in users:
        layers.make_sparse(user, shared, kept)
    return None
