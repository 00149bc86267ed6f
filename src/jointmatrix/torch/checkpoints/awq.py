"""AWQ's "GEMM" layout."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from jointmatrix.operands.quantized import block_counts
from jointmatrix.torch.checkpoints import words
from jointmatrix.torch.checkpoints.words import Tensors, choice, key_of
from jointmatrix.torch.quantized_keys import Weights, pack_nibbles, take

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs


class Awq:
    suffixes: tuple[str, ...] = "qweight", "qzeros", "scales"

    def __init__(self, settings: dict[str, Any]) -> None:
        choice(settings, "bits", (4,), settings.get("w_bit"))
        for name in "version", "format", "checkpoint_format":
            choice(settings, name, ("gemm",), "gemm")
        if "llm" in str(settings.get("backend")).lower():
            raise ValueError(f"its backend is {settings['backend']!r}, but only AutoAWQ's layout can be read")
        self.width = words.group_width(settings.get("group_size", settings.get("q_group_size")))

    def read(self, tensors: Tensors, name: str, layer: nn.Module, shape: tuple[int, int]) -> Weights | None:
        if not any(key_of(name, suffix) in tensors for suffix in self.suffixes):
            return None
        (outputs, inputs), (_, groups) = shape, block_counts((1, self.width), shape)

        def by_output(suffix: str, rows: int) -> Tensor:
            packed = words.take_words(tensors, key_of(name, suffix), rows, outputs, 4)
            values = words.unpack(packed, 8 * packed.shape[1], 4).view(*packed.shape, 8)
            return values[..., _NIBBLES].flatten(1)[:, :outputs].T

        data, zeros = pack_nibbles(by_output("qweight", inputs)), by_output("qzeros", groups)
        scales = take(tensors, key_of(name, "scales"), (groups, outputs)).T
        return words.weights_of(data, 4, inputs, (1, self.width), scales, zeros)

    def doubts(self) -> list[str]:
        return []
