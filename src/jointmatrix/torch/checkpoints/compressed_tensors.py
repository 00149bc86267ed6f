"""compressed-tensors: packed integers of 4 or 8 bits, int8 and e4m3."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from jointmatrix.operands.quantized import Block, as_block, block_counts
from jointmatrix.torch.checkpoints import words
from jointmatrix.torch.checkpoints.words import Tensors, choice, key_of
from jointmatrix.torch.quantized_keys import Weights, pack_nibbles, take

_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
# The scales and zeros of activations and of the attention cache, which are not quantised here.
UNUSED = re.compile(r"(^|\.)(input|output|q|k|v)_(scale|zero_point)$")


class CompressedTensors:
    suffixes: tuple[str, ...] = (
        "weight",
        *(f"weight_{part}" for part in ("packed", "scale", "zero_point", "shape", "g_idx")),
    )

    def __init__(self, settings: dict[str, Any]) -> None:
        if settings.get("transform_config"):
            raise ValueError("it has a transform_config, whose rotations cannot be applied")
        choice(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
        self.targets: dict[str, tuple[str, dict[str, Any]]] = {}  # with the layout and the weights' settings
        for group in settings["config_groups"].values():
            if weights := group.get("weights"):
                layout = choice(group, "format", _FORMATS, settings.get("format"))
                kind = choice(weights, "type", ("int",) if layout == _FORMATS[0] else ("int", "float"), "int")
                choice(weights, "num_bits", (4, 8) if kind == "int" else (8,), 8)
                _block(weights)
                self.targets |= dict.fromkeys(group["targets"], (layout, weights))
        self.patterns = {x: re.compile(x[3:]) for x in self.targets if x.startswith("re:")}

    def _settings(self, name: str, layer: nn.Module) -> tuple[str, dict[str, Any]]:
        """A layer's own name counts first, then a pattern, and then a class."""
        patterns = [target for target, pattern in self.patterns.items() if pattern.match(name)]
        for target in name, *patterns, *(kind.__name__ for kind in type(layer).__mro__), "Linear":
            if target in self.targets:
                return self.targets[target]
        raise ValueError(f"{name} has quantised weights, but is no target of the config_groups")

    def read(self, tensors: Tensors, name: str, layer: nn.Module, shape: tuple[int, int]) -> Weights | None:
        plain_key, packed_key, scales_key, zeros_key, shape_key, groups_key = keys = [
            key_of(name, suffix) for suffix in self.suffixes
        ]
        is_narrow = plain_key in tensors and tensors[plain_key].itemsize == 1
        if not is_narrow and not any(key in tensors for key in keys[1:]):
            return None
        layout, settings = self._settings(name, layer)
        bits, block, (outputs, inputs) = settings.get("num_bits") or 8, _block(settings), shape
        counts, is_float = block_counts(block, shape), str(settings.get("type")).lower() == "float"
        if shape_key in tensors and (said := tuple(tensors[shape_key].flatten().tolist())) != shape:
            raise ValueError(f"{shape_key} is {said}, but the model's weight has shape {shape}")
        scales = _by_block(tensors, scales_key, counts)
        is_symmetric = settings.get("symmetric", True)
        if is_symmetric and zeros_key in tensors and tensors[zeros_key].float().any():
            raise ValueError(
                f"{zeros_key} of shape {tuple(tensors[zeros_key].shape)} is not 0, but the checkpoint says "
                "symmetric; if it is not, set symmetric to false"
            )
        order = None
        if groups_key in tensors or settings.get("actorder") in ("group", "dynamic", True):
            groups = take(tensors, groups_key, (inputs,), torch.int32, torch.int64)
            order = None if (groups == -1).all() else words.activation_order(groups, groups_key, block[1])
        if is_float:
            choice(settings, "symmetric", (True,), True)
            data = take(tensors, plain_key, shape, torch.float8_e4m3fn)
            data = data if order is None else data.view(torch.uint8)[:, order].view(data.dtype)
            return Weights("float8_e4m3fn", block, False, data, scales, None, order)
        if layout == _FORMATS[0]:
            data = words.as_bytes(words.take_words(tensors, packed_key, outputs, inputs, bits))
        else:
            data = _unsigned(take(tensors, plain_key, shape, torch.int8), plain_key, bits)
            data = pack_nibbles(data) if bits == 4 else data
        zeros = None if is_symmetric else _zeros(tensors, zeros_key, counts, bits)
        return words.weights_of(data, bits, inputs, block, scales, zeros, order)

    def doubts(self) -> list[str]:
        return []


def _block(weights: dict[str, Any]) -> Block:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match choice(weights, "strategy", ("tensor", "channel", "group", "block"), implied):
        case "group":
            return 1, words.group_width(size)
        case "block":
            sides = weights["block_structure"]
            return as_block([*map(int, sides.split("x"))] if isinstance(sides, str) else sides)
        case strategy:
            return 1 if strategy == "channel" else None, None


def _by_block(tensors: Tensors, key: str, counts: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
    """One for the whole tensor may have any number of axes."""
    is_single = key in tensors and tensors[key].numel() == 1 and counts == (1, 1)
    return take({key: tensors[key].view(1, 1)} if is_single else tensors, key, counts, *dtypes)


def _unsigned(values: Tensor, key: str, bits: int) -> Tensor:
    if bits == 4 and ((values < -8) | (values > 7)).any():
        raise ValueError(f"{key} of shape {tuple(values.shape)} has values that 4 bits do not hold")
    return values.view(torch.uint8) + (1 << bits - 1)


def _zeros(tensors: Tensors, key: str, counts: tuple[int, ...], bits: int) -> Tensor:
    """Beside packed weights in groups or rows, they are packed along the outputs."""
    if key not in tensors or tensors[key].dtype != torch.int32:
        return _unsigned(_by_block(tensors, key, counts, torch.int8), key, bits)
    return words.unpack(
        words.take_words(tensors, key, counts[1], counts[0], bits, down=True), counts[0], bits
    ).T
