"""Has Hugging Face's `save_pretrained` write sparse and quantised weights dense.

Its `from_pretrained` builds dense layers, and leaves random the weights that it does not find. It has no hook
for saving, and a layer cannot reach the model around it. So the method is wrapped in the libraries' base
classes; for a model without such layers, the wrapper only calls it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

_BASES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}


def save_dense(compressed: type) -> None:
    """In each library that is imported. `compressed.densify` rewrites a layer's keys in a state dict."""
    for module, name in _BASES.items():
        if base := getattr(sys.modules.get(module), name, None):
            _wrap(base, compressed)


@cache
def _wrap(base: Any, compressed: Any) -> None:
    save: Callable[..., Any] = base.save_pretrained

    def densify(model: nn.Module, state: dict[str, Any], prefix: str = "", *_: Any) -> None:
        for name, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, compressed):
                layer.densify(state, prefix + (name and f"{name}."))

    def dense(model: nn.Module, argument: Any) -> Any:
        if isinstance(argument, dict):
            densify(model, argument := argument.copy())
        return argument

    @wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(model, nn.Module) and any(isinstance(x, compressed) for x in model.modules())):
            return save(model, *args, **kwargs)
        with model.register_state_dict_post_hook(densify):  # type: ignore[no-untyped-call]
            given = {name: dense(model, x) for name, x in kwargs.items()}
            return save(model, *[dense(model, x) for x in args], **given)

    base.save_pretrained = save_pretrained
