"""GPTQ. Its first version stores each zero less one, and its second as it is."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from jointmatrix.operands.quantized import block_counts
from jointmatrix.torch.checkpoints import words
from jointmatrix.torch.checkpoints.words import Tensors, choice, key_of
from jointmatrix.torch.quantized_keys import Weights, take

_VERSIONS = "gptq", "gptq_v2"
_SAMPLED_ROWS, _LEAST_SAMPLE = 64, 2048


class Gptq:
    suffixes: tuple[str, ...] = "qweight", "qzeros", "scales", "g_idx"

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        labels = {
            choice(settings, name, _VERSIONS)
            for name in ("checkpoint_format", "format")
            if settings.get(name)
        }
        if len(labels) > 1:
            raise ValueError("its checkpoint_format and its format name different versions of GPTQ")
        self.is_v1 = labels != {"gptq_v2"}
        choice(settings, "is_marlin_format", (False,), False)
        choice(settings, "pack_dtype", ("int32",), "int32")
        for name in "rotation", "adapter":
            choice(settings, name, (None,))
        self.overrides = [
            (re.compile(pattern.removeprefix("+:")), dict(own))
            for pattern, own in (settings.get("dynamic") or {}).items()
        ]
        self._form(settings)
        # GPTQModel subtracts from whole words, so a zero of 0 borrows from its neighbour.
        self.borrows = "gptqmodel" in str(settings.get("meta")).lower()
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.steps = self.sampled = 0  # the sum and the number of some weights, in steps from their zeros

    @staticmethod
    def _form(settings: dict[str, Any]) -> tuple[int, int | None]:
        """The bits, and the width of a group."""
        return choice(settings, "bits", (4, 8)), words.group_width(settings.get("group_size", -1))

    def read(self, tensors: Tensors, name: str, layer: nn.Module, shape: tuple[int, int]) -> Weights | None:
        weight_key, zeros_key, scales_key, groups_key = keys = [key_of(name, x) for x in self.suffixes]
        if not any(key in tensors for key in keys):
            return None
        settings = self.settings | next((own for pattern, own in self.overrides if pattern.match(name)), {})
        (bits, width), (outputs, inputs) = self._form(settings), shape
        _, groups = block_counts((1, width), shape)
        packed = words.take_words(tensors, weight_key, outputs, inputs, bits, down=True)
        stored = words.take_words(tensors, zeros_key, groups, outputs, bits)
        scales = take(tensors, scales_key, (groups, outputs)).T
        order, group_of = None, torch.arange(inputs) // (width or max(1, inputs))
        if groups_key in tensors or (settings.get("desc_act") and not settings.get("static_groups")):
            group_of = take(tensors, groups_key, (inputs,), torch.int32, torch.int64)
            order = words.activation_order(group_of, groups_key, width)
        zeros = self._zeros(stored, zeros_key, outputs, bits, settings.get("sym")).T
        if (zeros != 1 << bits - 1).any():
            values = words.unpack(packed[:_SAMPLED_ROWS], inputs, bits).long()
            self.steps += int((values - zeros[:_SAMPLED_ROWS, group_of]).sum())
            self.sampled += values.numel()
        return words.weights_of(words.as_bytes(packed), bits, inputs, (1, width), scales, zeros, order)

    def _zeros(self, stored: Tensor, key: str, count: int, bits: int, is_symmetric: Any) -> Tensor:
        middle, most, values = 1 << bits - 1, (1 << bits) - 1, words.unpack(stored, count, bits)
        label, other = _VERSIONS[:: 1 if self.is_v1 else -1]
        if (values == middle - (not self.is_v1)).all():  # the other version's symmetric zeros
            if is_symmetric is False:
                raise ValueError(
                    f"{key} of shape {tuple(stored.shape)} has the symmetric zeros of {other!r}, but the "
                    f"checkpoint says {label!r} and not sym; correct its checkpoint_format or sym"
                )
            self.notes[f"is labelled {label!r}, but has the zeros of {other!r}, and was read so"].append(key)
            return torch.full_like(values, middle)
        if is_symmetric and (values != middle - self.is_v1).any():
            raise ValueError(
                f"{key} of shape {tuple(stored.shape)} has zeros other than {middle}, but the checkpoint "
                "says sym; if it is not symmetric, set sym to false"
            )
        if not self.is_v1:
            return values
        if self.borrows:
            return words.unpack(stored + 0xFFFFFFFF // most, count, bits)
        is_full = words.unpack(stored, 32 // bits * stored.shape[1], bits).view(-1, 32 // bits) == most
        if is_full[:, :-1].any() and (is_full[:, :-1] <= is_full[:, 1:]).all():
            self.notes["has lost zeros: AutoGPTQ lets a zero of 0 overwrite the rest of its word"].append(key)
        return values + 1 & most

    def doubts(self) -> list[str]:
        """A trained layer's weights have a mean near 0. The wrong version moves them all by one step."""
        mean = self.steps / max(1, self.sampled)
        if self.sampled >= _LEAST_SAMPLE and abs(mean - (-1 if self.is_v1 else 1)) < 0.3:
            label, other = _VERSIONS[:: 1 if self.is_v1 else -1]
            raise ValueError(
                f"the checkpoint is labelled {label!r}, but its weights lie {mean:.2f} steps from their "
                f"zeros on average, as if it were {other!r}; correct its checkpoint_format"
            )
        return [f"{note} ({len(keys)} tensors, such as {keys[0]})" for note, keys in self.notes.items()]
