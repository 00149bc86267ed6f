"""PyTorch's matrix products as calls of `matmul` and `conv2d`. Parameters have PyTorch's names."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from jointmatrix.ops.conv.api import conv2d
from jointmatrix.ops.matmul.api import matmul
from jointmatrix.torch.dispatch import autocast

Sizes = int | Sequence[int]


def is_channels_last(x: Tensor) -> bool:
    """To PyTorch, whose layout a model's `view` relies on. `image.permute(2, 0, 1)[None]` is not."""
    if x.ndim != 4:
        return False
    image, channel, row, col = x.stride()
    return 0 < channel < row <= image and channel <= col <= row


def _pair(sizes: Sizes) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


def one_row(stride: Sizes, padding: Sizes | str, dilation: Sizes) -> tuple[Any, Any, Any]:
    """A 1-D convolution's options, for an image of one row."""
    margins = padding if isinstance(padding, str) else (0, _pair(padding)[1])
    return (1, _pair(stride)[1]), margins, (1, _pair(dilation)[1])


@dataclass(frozen=True)
class Products:
    precision: str | None

    def _product(self, a: Tensor, b: Tensor, c: Tensor | None = None, **options: Any) -> Tensor:
        if not a.is_floating_point():
            options["out_dtype"] = a.dtype
        result: Tensor = matmul(a, b, c, precision=self.precision, **options)
        return result

    def matmul(self, input: Tensor, other: Tensor) -> Tensor:
        return self._product(input, other)

    def __rmatmul__(self, input: Tensor, other: Tensor) -> Tensor:  # type: ignore[misc]
        return self._product(other, input)

    def mm(self, input: Tensor, mat2: Tensor) -> Tensor:
        return self._product(input, mat2)

    def mv(self, input: Tensor, vec: Tensor) -> Tensor:
        return self._product(input, vec)

    def dot(self, input: Tensor, tensor: Tensor) -> Tensor:
        return self._product(input, tensor)

    bmm, vdot, __matmul__ = mm, matmul, matmul

    def addmm(
        self, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        return self._product(mat1, mat2, input, alpha=alpha, beta=beta)

    def addmv(self, input: Tensor, mat: Tensor, vec: Tensor, **factors: float) -> Tensor:
        return self.addmm(input, mat, vec, **factors)

    def baddbmm(self, input: Tensor, batch1: Tensor, batch2: Tensor, **factors: float) -> Tensor:
        return self.addmm(input, batch1, batch2, **factors)

    def addbmm(self, input: Tensor, batch1: Tensor, batch2: Tensor, **factors: float) -> Tensor:
        return self.addmm(input, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), **factors)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._product(input, weight.t(), bias)

    def bilinear(self, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = self.einsum("...i,oij,...j->...o", input1, weight, input2)
        return result if bias is None else result + bias

    def multi_dot(self, tensors: Sequence[Tensor]) -> Tensor:
        return reduce(self._product, tensors)

    def chain_matmul(self, *matrices: Tensor) -> Tensor:
        return self.multi_dot(matrices)

    def inner(self, input: Tensor, other: Tensor) -> Tensor:
        return self.tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other

    def vecdot(self, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        return self.einsum("...k,...k", *(z.movedim(dim, -1) for z in torch.broadcast_tensors(x, y)))  # type: ignore[no-untyped-call]

    def tensordot(self, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
        if isinstance(dims, Tensor):
            dims = dims.tolist() if dims.numel() > 1 else dims.item()
        axes = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
        first, second = [*string.ascii_lowercase[: a.ndim]], [*string.ascii_uppercase[: b.ndim]]
        for i, j in zip(*axes, strict=True):
            second[j] = first[i]
        kept = [x for x in first + second if (x in first) != (x in second)]
        return self.einsum("".join([*first, ",", *second, "->", *kept]), a, b)

    def einsum(self, equation: str, *operands: Any, path: object = None) -> Tensor:
        """From left to right. PyTorch's own `einsum` moves, and sums, the axes that only one operand has."""
        tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
        labels, wanted = _labels(equation, [x.ndim for x in tensors])
        (held, result), *rest = zip(labels, tensors)
        for number, (other, x) in enumerate(rest):
            later = wanted + "".join(labels[number + 2 :])
            held, result = self._contract(held, result, other, x, later)
        return torch.einsum(f"{held}->{wanted}", result)

    def _contract(self, left: str, a: Tensor, right: str, b: Tensor, later: str) -> tuple[str, Tensor]:
        """The product over the shared axes that are not needed `later`, and its labels."""
        shared = [x for x in dict.fromkeys(left) if x in right]
        batch, summed = ("".join(x for x in shared if (x in later) == kept) for kept in (True, False))
        rows, cols = (
            "".join(x for x in dict.fromkeys(own) if x in later and x not in shared) for own in (left, right)
        )
        a, b = (
            torch.einsum(f"{left}->{batch}{rows}{summed}", a),
            torch.einsum(f"{right}->{batch}{summed}{cols}", b),
        )
        start = len(batch)
        m, n = a.shape[start : start + len(rows)], b.shape[start + len(summed) :]
        k = torch.broadcast_shapes(a.shape[start + len(rows) :], b.shape[start : start + len(summed)])  # type: ignore[no-untyped-call]
        a = a.expand(*a.shape[:start], *m, *k) if summed else a
        b = b.expand(*b.shape[:start], *k, *n) if summed else b
        a, b = a.reshape(*a.shape[:start], prod(m), prod(k)), b.reshape(*b.shape[:start], prod(k), prod(n))
        result = self._product(a, b) if summed else a * b
        return batch + rows + cols, result.reshape((*result.shape[:start], *m, *n))

    def scaled_dot_product_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """As in fused kernels, the scores keep the sums' width, and the weights have the values' type."""
        query, key, value = map(autocast, (query, key, value))
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = self._product(query, key.mT, alpha=scale, out_dtype=wide)
        if is_causal:
            scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -inf)
        if attn_mask is not None:
            scores = scores.where(attn_mask, -inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        is_blind = scores.isneginf().all(-1, keepdim=True)  # such a query's result is zero, not NaN
        weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
        return self._product(dropout(weights, dropout_p).to(value.dtype), value)

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        sliding = _pair(stride), padding if isinstance(padding, str) else _pair(padding), _pair(dilation)
        dtype = None if input.is_floating_point() else input.dtype
        result: Tensor = conv2d(
            input, weight, bias, *sliding, groups, precision=self.precision, out_dtype=dtype
        )
        return result if is_channels_last(input) or is_channels_last(weight) else result.contiguous()

    def conv1d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        sliding = one_row(stride, padding, dilation)
        result = self.conv2d(input.unsqueeze(-2), weight.unsqueeze(-2), bias, *sliding, groups)
        return result.squeeze(-2).contiguous()

    def conv_transpose2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The input, spread out by the stride with zeros, convolved with the mirrored filters."""
        (down, across), (height, width) = _pair(stride), input.shape[-2:]
        spread = input.new_zeros(*input.shape[:-2], (height - 1) * down + 1, (width - 1) * across + 1)
        spread[..., ::down, ::across] = input
        axes = zip(weight.shape[2:], _pair(dilation), _pair(padding))
        (top, left), (below, right) = [(n - 1) * gap - cut for n, gap, cut in axes], _pair(output_padding)
        spread = pad(spread, (left, left + right, top, top + below))
        mirrored = torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
        result = self.conv2d(spread, mirrored, bias, 1, 0, dilation, groups)
        if result.ndim == 4 and (is_channels_last(input) or is_channels_last(weight)):
            return result.contiguous(memory_format=torch.channels_last)
        return result.contiguous()

    def conv_transpose1d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        stride, padding, dilation = one_row(stride, padding, dilation)
        options = stride, padding, (0, _pair(output_padding)[1]), groups, dilation
        result = self.conv_transpose2d(input.unsqueeze(-2), weight.unsqueeze(-2), bias, *options)
        return result.squeeze(-2).contiguous()


def _labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Of each operand's axes and of the result's, with letters in place of each ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(x for x in string.ascii_letters if x not in equation)[: max(hidden)]
    if not arrow:
        counts = Counter(inputs)
        output = "..." + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    labels = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden)]
    return labels, output.replace("...", spare)
