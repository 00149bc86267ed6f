"""GPT-2's linear layer. This imports transformers. Pickled models name what is here, so it must not move."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D as Original

from jointmatrix.torch.layers import DenseProduct

__all__ = ["Conv1D", "Original"]


class Conv1D(DenseProduct, Original):  # type: ignore[misc]
    _inputs_first = True

    @property
    def in_features(self) -> int:  # type: ignore[override]
        return int(self.weight.shape[0])

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return int(self.weight.shape[1])

    def forward(self, x: Tensor) -> Any:
        return super().forward(x)
