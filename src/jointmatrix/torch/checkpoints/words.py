"""What the schemes share: unsigned values of 4 or 8 bits in int32 words, the lowest first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from jointmatrix.language import cdiv
from jointmatrix.operands.quantized import Block
from jointmatrix.torch.quantized_keys import Weights, pack_nibbles, take, unpack_nibbles

Tensors = Mapping[str, Tensor]


class Scheme(Protocol):
    suffixes: tuple[str, ...]  # of a quantised layer's keys

    def read(self, tensors: Tensors, name: str, layer: nn.Module, shape: tuple[int, int]) -> Weights | None:
        """None if that layer is not quantised. `name` is the checkpoint's, and `shape` is (out, in)."""

    def doubts(self) -> list[str]:
        """Of the layers that were read."""


def key_of(name: str, suffix: str) -> str:
    return f"{name}.{suffix}" if name else suffix


def choice(settings: Mapping[str, Any], name: str, known: tuple[Any, ...], default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        raise ValueError(f"its {name} is {value!r}, but only {' or '.join(map(repr, known))} can be read")
    return known[known.index(value)]


def group_width(size: Any) -> int | None:
    if type(size) is not int or (size < 1 and size != -1):
        raise ValueError(f"its group_size must be a positive integer or -1, not {size!r}")
    return None if size == -1 else size


def take_words(tensors: Tensors, key: str, rows: int, count: int, bits: int, down: bool = False) -> Tensor:
    """The words of so many rows of `count` values. With `down`, the checkpoint has them as columns."""
    shape = rows, cdiv(count * bits, 32)
    words = take(tensors, key, shape[::-1] if down else shape, torch.int32)
    return words.T if down else words


def as_bytes(words: Tensor) -> Tensor:
    return words.reshape(-1).view(torch.uint8).view(len(words), 4 * words.shape[1])


def unpack(words: Tensor, count: int, bits: int) -> Tensor:
    data = as_bytes(words)
    return (unpack_nibbles(data) if bits == 4 else data)[:, :count]


def activation_order(groups: Tensor, key: str, width: int | None) -> Tensor | None:
    """The inputs, sorted by their groups. None if they are so already."""
    plain = torch.arange(len(groups)) // (width or max(1, len(groups)))
    ordered, order = groups.long().sort(stable=True)
    if not ordered.equal(plain):
        raise ValueError(
            f"{key} of shape {tuple(groups.shape)} must put {width or len(groups)} inputs in each group "
            f"from 0 to {plain[-1]}, and the rest in the last"
        )
    return None if ordered.equal(groups.long()) else order.int()


def weights_of(
    data: Tensor, bits: int, count: int, block: Block, scales: Tensor, zeros: Tensor | None, order: Any = None
) -> Weights:
    """`data` is bytes of (out, in). If each zero is the middle value, or None, the weights become signed."""
    if order is not None:
        data = pack_nibbles(unpack_nibbles(data)[:, order]) if bits == 4 else data[:, order]
    data = data[:, : cdiv(count * bits, 8)]
    if zeros is not None and (zeros != 1 << bits - 1).any():
        return Weights(f"uint{bits}", block, False, data, scales, zeros, order)
    signed = data ^ 0x88 if bits == 4 else (data ^ 0x80).view(torch.int8)
    return Weights(f"int{bits}", block, False, signed, scales, None, order)
