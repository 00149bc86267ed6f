"""`load_checkpoint`. The whole checkpoint is put in our own keys and checked, before the model is touched."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jointmatrix.dtypes import as_dtype
from jointmatrix.operands.sparse import Sparse, metadata_shape, stored_shape
from jointmatrix.torch import layers, quantized_keys
from jointmatrix.torch.checkpoints import compressed_tensors, files
from jointmatrix.torch.checkpoints.awq import Awq
from jointmatrix.torch.checkpoints.compressed_tensors import CompressedTensors
from jointmatrix.torch.checkpoints.gptq import Gptq
from jointmatrix.torch.checkpoints.words import Scheme, choice, key_of
from jointmatrix.torch.conversion import Model, convert, linear_shape, precision_of, stored_weight
from jointmatrix.torch.dispatch import type_name
from jointmatrix.torch.layers import VALUES
from jointmatrix.torch.quantized_keys import DATA, FORMAT, KEYS, METADATA, is_finite

_SCHEMES: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
}
# Constants that older releases of transformers saved.
_COMPUTED = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")
_MOST_FAULTS = 8


def load_checkpoint(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Loads a folder of safetensors into a model that was built from its configuration, converts the model,
    and returns it in evaluation mode.

    It reads plain weights, GPTQ, AWQ, compressed-tensors, and our sparse and quantised layers' keys.
    If the checkpoint does not fit, a `ValueError` says why, and the model is as it was.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"load_checkpoint takes a torch.nn.Module that is not scripted, not {type(model).__name__}"
        )
    if not (path := Path(folder)).is_dir():
        raise (NotADirectoryError if path.exists() else FileNotFoundError)(
            f"{path} is no folder; huggingface_hub.snapshot_download gives the folder of a model's name"
        )
    reading = _Reading(model, files.read_tensors(path), files.read_settings(path))
    reading.read()
    if faults := reading.faults:
        more = [f"and {len(faults) - _MOST_FAULTS} more"] * (len(faults) > _MOST_FAULTS)
        raise ValueError("\n  ".join([f"cannot load {path}:", *faults[:_MOST_FAULTS], *more]))
    for doubt in reading.scheme.doubts() if reading.scheme else ():
        warnings.warn(f"{path} {doubt}", stacklevel=2)
    convert(model, precision=precision_of(model))
    for x in model.state_dict(keep_vars=True).values():
        if isinstance(x, Tensor) and x.is_meta:
            empty = torch.empty_like(x, device="cpu")
            torch.utils.swap_tensors(  # type: ignore[no-untyped-call]
                x, nn.Parameter(empty, x.requires_grad) if isinstance(x, nn.Parameter) else empty
            )
    model.load_state_dict(reading.state)
    for module in model.modules():  # else `save_pretrained` would label its dense weights as quantised
        if hasattr(config := vars(module).get("config"), "quantization_config"):
            del config.quantization_config  # type: ignore[union-attr]
    return model.eval()


class _Reading:
    """Moves each tensor of the checkpoint to `state`, under the model's name for it."""

    def __init__(self, model: nn.Module, tensors: dict[str, Tensor], settings: dict[str, Any] | None) -> None:
        self.model, self.tensors, self.settings = model, tensors, settings
        self.wanted = model.state_dict(keep_vars=True)
        self.state: dict[str, Any] = {}
        self.faults: list[str] = []
        self.scheme: Scheme | None = None
        # Hugging Face's models with and without a head read each other's checkpoints.
        base = f"{getattr(model, 'base_model_prefix', '')}."
        here, there = (any(key.startswith(base) for key in keys) for keys in (self.wanted, tensors))
        self.removed, self.added = base * (here and not there), base * (there and not here)

    def stored_name(self, name: str) -> str:
        return self.added + name.removeprefix(self.removed)

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.faults.append(str(error))

    def read(self) -> None:
        with self.noting():
            self.scheme = _scheme(self.settings)
        for name, x in self.model.named_buffers():
            if x.is_meta and name not in self.wanted:
                self.faults.append(
                    f"the model's {name} is on the meta device, and no checkpoint holds it; build the model "
                    "with only its parameters there, as accelerate.init_empty_weights does"
                )
        if self.faults:
            return
        linear = {
            name: (layer, shape)
            for name, layer in self.model.named_modules(remove_duplicate=False)
            if (shape := linear_shape(layer))
        }
        self.fill_ties({name: layer for name, (layer, _) in linear.items()})
        for name, (layer, shape) in linear.items():
            with self.noting():
                self.read_layer(name, layer, shape)
        self.read_plain()
        ignored = {self.stored_name(name) for name, _ in self.model.named_buffers(remove_duplicate=False)}
        for key, x in self.tensors.items():
            is_unused = isinstance(self.scheme, CompressedTensors) and compressed_tensors.UNUSED.search(key)
            if key.startswith(self.added) and not (key in ignored or is_unused or _COMPUTED.search(key)):
                self.faults.append(f"{key} of shape {tuple(x.shape)} has no place in the model")

    def fill_ties(self, linear: dict[str, nn.Module]) -> None:
        """A file holds only once what several layers share."""
        groups = defaultdict(list)
        for name, layer in linear.items():
            stored = stored_weight(layer)
            groups[stored.data_ptr() or id(stored)].append(self.stored_name(name))
        for names in groups.values():
            holders = [
                name
                for name in names
                if key_of(name, DATA) in self.tensors or key_of(name, VALUES) in self.tensors
            ]
            for name in names if holders else ():
                if name not in holders and key_of(name, "weight") not in self.tensors:
                    for suffix in *KEYS, VALUES:
                        if (x := self.tensors.get(key_of(holders[0], suffix))) is not None:
                            self.tensors.setdefault(key_of(name, suffix), x)

    def read_layer(self, name: str, layer: Any, shape: tuple[int, int]) -> None:
        """If its weight is quantised or sparse. Its keys count as read even if they have a fault."""
        stored, tensors, weights = self.stored_name(name), self.tensors, None
        source, prefix = key_of(stored, ""), key_of(name, "")
        suffixes: tuple[str, ...] = (*KEYS, VALUES)
        try:
            if source + FORMAT in tensors or source + DATA in tensors:
                self.state |= quantized_keys.read(tensors, source, shape).keys(prefix)
            elif source + VALUES in tensors or source + METADATA in tensors:
                self.state |= {prefix + key: x for key, x in _sparse(tensors, source, layer, shape).items()}
            elif self.scheme:
                suffixes = self.scheme.suffixes
                if weights := self.scheme.read(tensors, stored, layer, shape):
                    self.state |= weights.keys(prefix)
                    if layer.bias is None and not tensors.get(source + "bias", torch.ones(1)).any():
                        del tensors[source + "bias"]  # AutoGPTQ writes zeros for a layer that has none
                else:
                    suffixes = ()
            else:
                suffixes = ()
            if not suffixes and isinstance(layer, layers.Compressed):
                suffixes = ("weight",)
                raise ValueError(
                    f"{name} is sparse or quantised already, but {source}weight is not; use a new model"
                )
        finally:
            for suffix in suffixes:
                tensors.pop(source + suffix, None)
            for suffix in ("weight", VALUES, *KEYS) if suffixes else ():
                self.wanted.pop(prefix + suffix, None)

    def read_plain(self) -> None:
        aliases = defaultdict(list)
        for name, x in self.wanted.items():
            aliases[id(x)].append(name)
        for names in aliases.values():
            wanted, keys = self.wanted[names[0]], [self.stored_name(name) for name in names]
            found = {key: self.tensors.pop(key) for key in keys if key in self.tensors}
            with self.noting():
                value = _plain(found, keys[0], wanted) if isinstance(wanted, Tensor) else wanted
                self.state |= dict.fromkeys(names, value)


def _scheme(settings: dict[str, Any] | None) -> Scheme | None:
    if settings is None:
        return None
    try:
        return _SCHEMES[choice(settings, "quant_method", (*_SCHEMES,), settings.get("method"))](settings)
    except (LookupError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"its quantization_config is incomplete or malformed: {error!r}") from None


def _sparse(tensors: dict[str, Tensor], prefix: str, layer: Any, shape: tuple[int, int]) -> dict[str, Tensor]:
    if isinstance(layer, layers.Compressed) and not isinstance(layer, layers.SparseLinear):
        raise ValueError(f"{prefix}{VALUES} is not quantised, but that layer is; use a new model")
    like = stored_weight(layer)
    dtype = as_dtype(like.dtype)
    kinds = () if like.is_floating_point() and like.itemsize > 1 else (like.dtype,)
    values = quantized_keys.take(tensors, prefix + VALUES, stored_shape(shape, dtype), *kinds)
    metadata = quantized_keys.take(tensors, prefix + METADATA, metadata_shape(shape, dtype), torch.uint8)
    try:
        Sparse(values, metadata, shape, values.dtype)
    except ValueError as error:
        raise ValueError(f"{prefix}{METADATA}: {error}") from None
    return {VALUES: values, METADATA: metadata}


def _plain(found: dict[str, Tensor], name: str, wanted: Tensor) -> Tensor:
    """`found` has the checkpoint's tensors for each name of `wanted`."""
    if not found:
        raise ValueError(f"{name} is missing: {type_name(wanted.dtype)} of shape {tuple(wanted.shape)}")
    (name, x), *others = found.items()
    is_parameter = isinstance(wanted, nn.Parameter)
    is_cast = x.is_floating_point() and wanted.is_floating_point() and x.itemsize > 1
    if x.shape != wanted.shape or (is_parameter and not is_cast and x.dtype != wanted.dtype):
        raise ValueError(
            f"{name} is {type_name(x.dtype)} of shape {tuple(x.shape)}, but the model has "
            f"{type_name(wanted.dtype)} of shape {tuple(wanted.shape)}"
        )
    if is_parameter and not is_finite(x, wanted.dtype):
        raise ValueError(
            f"{name} of shape {tuple(x.shape)} has a NaN or an infinity as {type_name(wanted.dtype)}"
        )
    for other, y in others:
        if y.shape != x.shape or not y.to(x.dtype).equal(x):
            raise ValueError(f"{name} and {other} differ, but the model ties them")
    return x
