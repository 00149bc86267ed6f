"""A quantised layer's keys in a state dict. Every later release reads them; see docs/guide/quantized.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jointmatrix.dtypes import BY_NAME
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Block, Quantized, as_block, block_counts
from jointmatrix.operands.sparse import Sparse, metadata_shape, stored_shape
from jointmatrix.torch.dispatch import type_name
from jointmatrix.torch.eager import torch_type

FORMAT, METADATA = "weight_format", "weight_metadata"
TENSORS = DATA, SCALES, ZEROS, ORDER = "weight_data", "weight_scales", "weight_zeros", "weight_order"
KEYS = FORMAT, METADATA, *TENSORS
VERSION = 1
TYPES = "int4", "uint4", "int8", "uint8", "float8_e4m3fn"  # the format holds an index into these


class Weights(NamedTuple):
    """Of shape (out, in). Column k holds the weights of input `order[k]`."""

    dtype: str
    block: Block
    rounds_input: bool
    data: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    metadata: Tensor | None = None

    @staticmethod
    def of(q: Quantized, rounds_input: bool) -> Weights:
        data = q.data
        stored = data.values if isinstance(data, Sparse) else data.data if isinstance(data, Packed) else data
        metadata = data.metadata if isinstance(data, Sparse) else None
        return Weights(
            type_name(data.dtype), q.block, rounds_input, stored, q.scales, q.zeros, None, metadata
        )

    def keys(self, prefix: str = "") -> dict[str, Tensor]:
        numbers = VERSION, TYPES.index(self.dtype), *(side or 0 for side in self.block), self.rounds_input
        tensors = {FORMAT: torch.tensor(numbers, device="cpu"), **dict(zip((*TENSORS, METADATA), self[3:]))}
        return {prefix + key: x for key, x in tensors.items() if isinstance(x, Tensor)}

    def matrix(self, shape: tuple[int, int]) -> Quantized:
        """With its columns in the order of the inputs. If they are stored in another, it is a copy."""
        data: Any = self.data
        if self.metadata is not None:
            data = Sparse(data, self.metadata.to(data.device), shape, data.dtype)
        elif BY_NAME[self.dtype].bits == 4:
            data = Packed(data, self.dtype, shape)
        if self.order is None:
            return Quantized(data, self.scales, self.zeros, self.block)
        places = self.order.argsort()
        if isinstance(data, Packed):
            data = Packed(pack_nibbles(unpack_nibbles(self.data)[:, places]), self.dtype, shape)
        else:
            data = self.data.view(torch.uint8)[:, places].view(self.data.dtype)
        groups = places // (self.block[1] or shape[1])
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return Quantized(data, self.scales[:, groups], zeros, (self.block[0], 1))


def unpack_nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def pack_nibbles(values: Tensor) -> Tensor:
    even = torch.nn.functional.pad(values, (0, values.shape[-1] % 2))
    return (even[:, ::2] | even[:, 1::2] << 4).contiguous()


def take(state: Mapping[str, Any], key: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
    """Without `dtypes`, it must hold floats of 16 bits or more. Floats must be finite."""
    kinds = " or ".join(map(type_name, dtypes)) or "floats"
    if key not in state:
        raise ValueError(f"{key} is missing: {kinds} of shape {shape}")
    if not isinstance(x := state[key], Tensor):
        raise ValueError(f"{key} must be a tensor, not {type(x).__name__}")
    if x.shape != shape or not (x.dtype in dtypes if dtypes else x.is_floating_point() and x.itemsize > 1):
        raise ValueError(
            f"{key} must be {kinds} of shape {shape}, not {type_name(x.dtype)} of shape {tuple(x.shape)}"
        )
    if not is_finite(x):
        raise ValueError(f"{key} of shape {shape} has a NaN or an infinity")
    return x.detach()


def is_finite(x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Also once it is cast to `dtype`."""
    if x.is_meta or not x.is_floating_point() or not x.numel():
        return True
    values = x.detach().bfloat16() if x.itemsize == 1 else x.detach()
    return bool(torch.stack(values.aminmax()).to(dtype).double().isfinite().all())


def read(state: Mapping[str, Any], prefix: str, shape: tuple[int, int]) -> Weights:
    """A `ValueError` names the first key that does not suit a weight of this shape."""
    numbers = state.get(prefix + FORMAT)
    if isinstance(numbers, Tensor) and numbers.ndim == 1 and len(numbers) and numbers[0] > VERSION:
        raise ValueError(f"{prefix}{FORMAT} has version {numbers[0]}; upgrade jointmatrix to read it")
    version, code, *sides, rounds = found = take(state, prefix + FORMAT, (5,), torch.int64).tolist()
    if version != VERSION or not 0 <= code < len(TYPES) or min(sides) < 0 or rounds not in (0, 1):
        raise ValueError(f"{prefix}{FORMAT} is {found}, which is no format of a quantised layer")
    dtype, block = BY_NAME[TYPES[code]], as_block([side or None for side in sides])
    counts, stored = block_counts(block, shape), (shape[0], -(shape[1] // -dtype.per_byte))
    zeros = order = metadata = None
    if prefix + METADATA in state:
        if dtype.bits == 4 or prefix + ORDER in state:
            raise ValueError(f"{prefix}{METADATA} suits neither 4-bit weights nor {ORDER}")
        metadata = take(state, prefix + METADATA, metadata_shape(shape, dtype), torch.uint8)
        stored = stored_shape(shape, dtype)  # type: ignore[assignment]
    data = take(state, prefix + DATA, stored, torch_type(dtype))
    scales = take(state, prefix + SCALES, counts)
    if dtype.kind == "uint":
        zeros = take(state, prefix + ZEROS, counts, torch.uint8)
    elif prefix + ZEROS in state:
        raise ValueError(f"{prefix}{ZEROS} is given, but weights of {dtype} have none")
    if prefix + ORDER in state:
        order = take(state, prefix + ORDER, shape[1:], torch.int32)
        if not order.sort().values.equal(torch.arange(shape[1], dtype=order.dtype, device=order.device)):
            raise ValueError(f"{prefix}{ORDER} must hold each of 0 to {shape[1] - 1} once")
    weights = Weights(dtype.name, block, bool(rounds), data, scales, zeros, order, metadata)
    if rounds and not can_round_input(weights.dtype, block):
        raise ValueError(f"{prefix}{FORMAT} is {found}, but such weights take no 8-bit input")
    if metadata is not None:
        try:
            weights._replace(data=data.cpu(), scales=scales.cpu()).matrix(shape)
        except ValueError as error:
            raise ValueError(f"{prefix}{METADATA}: {error}") from None
    return weights


def can_round_input(dtype: str, block: Block) -> bool:
    return BY_NAME[dtype].is_float and (block[1] or 0) % 128 == 0
