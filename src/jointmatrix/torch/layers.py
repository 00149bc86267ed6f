"""What `convert` turns a layer into. Pickled models name what is here, so it must not move."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from jointmatrix.dtypes import as_dtype, uint64
from jointmatrix.ir import FIRST_SLOTS
from jointmatrix.operands.pruning import compress
from jointmatrix.operands.sparse import Sparse, metadata_shape, stored_shape
from jointmatrix.ops import bitmask, hooks
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.conv.api import conv2d
from jointmatrix.ops.matmul.api import matmul
from jointmatrix.torch import pretrained
from jointmatrix.torch.dispatch import type_name
from jointmatrix.torch.operands import sparse_of, sparse_parts
from jointmatrix.torch.ops import is_traced

Hook = Callable[..., Any] | BitMask | None
HOOKS = "on_input", "on_weight"
_OTHER_HOOKS = "on_a", "on_b", "on_accumulator", "epilogue"  # of the ops
# A sparse layer's keys in a state dict. They hold `Sparse.values` and `Sparse.metadata`, in every release.
VALUES, METADATA = "weight_values", "weight_metadata"
# What a dense weight was replaced by during a load, so that layers which shared it share that too.
_loaded: Any = WeakIdKeyDictionary()
# The metadata that was last put beside each `weight_values`.
_patterns: Any = WeakIdKeyDictionary()


def check_attribute(name: str, value: Any) -> None:
    """Refuses what is meant as a hook, and would have no effect."""
    if name in HOOKS:
        if isinstance(value, nn.Module):  # PyTorch would keep it as a child, and the hook would read as None
            raise TypeError(
                f"{name} must be a function in the kernel language or a jm.BitMask, not the module "
                f"{type(value).__name__}; write it as a function, such as lambda x: max(x, 0)"
            )
    elif value is not None and (
        name in _OTHER_HOOKS or (name.startswith("on_") and (callable(value) or isinstance(value, BitMask)))
    ):
        raise AttributeError(
            f"a converted layer has no hook {name}, only {' and '.join(HOOKS)}; for the ops' other hooks, "
            "call jm.matmul or jm.conv2d in a module of your own"
        )


class _Hooked(nn.Module):
    def __setattr__(self, name: str, value: Any) -> None:
        check_attribute(name, value)
        super().__setattr__(name, value)


class Conv2d(_Hooked, nn.Conv2d):
    on_input: Hook = None
    on_weight: Hook = None

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = (0, 0)
        sliding: Any = self.stride, padding, self.dilation, self.groups
        result = conv2d(input, weight, bias, *sliding, on_input=self.on_input, on_weight=self.on_weight)
        return result if _is_channels_last(input) or _is_channels_last(weight) else result.contiguous()

    def _get_name(self) -> str:
        return "jointmatrix.Conv2d"


def _is_channels_last(x: Tensor) -> bool:
    """To PyTorch, whose layout a model's `view` relies on. `image.permute(2, 0, 1)[None]` is not."""
    if x.ndim != 4:
        return False
    image, channel, row, col = x.stride()
    return 0 < channel < row <= image and channel <= col <= row


class _Product(_Hooked):
    """The product reads the weight's transpose, but `on_weight` gets the weight's own coordinates."""

    in_features: int
    out_features: int
    on_input: Hook = None
    _on_weight: Hook = None
    _on_transpose: Hook = None

    @property
    def on_weight(self) -> Hook:
        return self._on_weight

    @on_weight.setter
    def on_weight(self, hook: Hook) -> None:
        turned = hook
        if isinstance(hook, BitMask):
            bitmask.check(hook, "on_weight", uint64, (self.out_features, self.in_features))
            turned = BitMask(*map(_turned, (hook.clear, hook.set, hook.flip)))
        elif hook is not None and hooks.coordinate_count(hook, "on_weight", 2, "out, in"):
            turned = partial(_swapped, hook)
        self._on_weight, self._on_transpose = hook, turned

    def _nested(self, input: Tensor) -> Tensor:
        """PyTorch's encoder nests a padded batch. Hooks see it padded again."""
        result = self.forward(torch.nested.to_padded_tensor(input, 0))
        return torch.nested.as_nested_tensor([y[: len(x)] for x, y in zip(input.unbind(), result)])

    def extra_repr(self) -> str:
        return nn.Linear.extra_repr(self)  # type: ignore[arg-type]

    def _get_name(self) -> str:
        return f"jointmatrix.{type(self).__name__}"


def _is_nested_batch(x: Any) -> bool:
    return getattr(x, "is_nested", False) is True and x.layout is torch.strided and x.dim() == 3


def stay_called(layer: nn.Module, inputs: Any) -> None:
    """A forward pre-hook. PyTorch's encoder takes no fused path past a layer that has one."""


def _turned(mask: Any) -> Any:
    axes = len(getattr(mask, "shape", ()))
    return mask.T if axes == 2 else mask[:, None] if axes == 1 else mask


def _swapped(hook: Callable[..., Any], x: Any, k: Any, col: Any) -> Any:
    return hook(x, col, k)


class Linear(_Product, nn.Linear):
    def forward(self, input: Tensor) -> Any:
        if _is_nested_batch(input):
            return self._nested(input)
        return matmul(input, self.weight.T, self.bias, on_a=self.on_input, on_b=self._on_transpose)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A sparse layer's keys make this one sparse, so that a new model can load a pruned one's."""
        weight = self._parameters.get("weight")
        if prefix + METADATA not in state_dict or prefix + "weight" in state_dict or weight is None:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        if (kept := _validated(self, weight, state_dict, prefix, errors=rest[-1])) is not None:
            if weight not in _loaded:
                values = weight.new_zeros(_values_shape(self, weight))
                _loaded[weight] = nn.Parameter(values, weight.requires_grad)
            make_sparse(self, _loaded[weight], kept.to(weight.device))
            self._load_from_state_dict(state_dict, prefix, *rest)


class SparseLinear(_Product):
    """The metadata is held only in the kernels' form, and is validated wherever it comes from outside."""

    weight_values: nn.Parameter
    bias: nn.Parameter | None
    _kept: Tensor

    @property
    def weight(self) -> Sparse:
        return self._sparse(self.weight_values, transposed=False)

    def __setattr__(self, name: str, value: Any) -> None:
        """`functional_call` sets each key of a state dict, and would pair new values with the old pattern."""
        if name == METADATA:
            raise TypeError(f"a sparse layer's {METADATA} cannot be assigned; use load_state_dict")
        super().__setattr__(name, value)

    def _sparse(self, values: Tensor, transposed: bool) -> Sparse:
        shape = self.out_features, self.in_features
        return sparse_of(values, self._kept, shape, type_name(values.dtype), transposed, is_traced())

    def forward(self, input: Tensor) -> Any:
        if _is_nested_batch(input):
            return self._nested(input)
        weight = self._sparse(self.weight_values, transposed=True)
        return matmul(input, weight, self.bias, on_a=self.on_input, on_b=self._on_transpose)

    def _metadata(self) -> Any:
        """In the public form. Unlike `Sparse.metadata`, this works on the meta device and in an export."""
        sizes = metadata_shape((self.out_features, self.in_features), as_dtype(self.weight_values.dtype))
        return self._kept[0, : sizes[0], : sizes[1]] ^ FIRST_SLOTS

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The metadata only follows the values. `to_empty` and `type` would make it invalid."""
        kept = self._buffers.pop("_kept")
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers["_kept"] = _beside(self.weight_values, kept)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + METADATA] = self._metadata()
        pretrained.save_dense(SparseLinear)

    def densify(self, state: dict[str, Any], prefix: str) -> None:
        """Puts a dense layer's `weight` in place of this one's keys."""
        if prefix + VALUES in state and prefix + METADATA in state:
            values, metadata = (state.pop(prefix + key).detach().cpu() for key in (VALUES, METADATA))
            shape = self.out_features, self.in_features
            state[prefix + "weight"] = Sparse(values, metadata, shape, values.dtype).to_dense()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        state, kept = dict(state_dict), None
        if prefix + "weight" in state and prefix + METADATA not in state:
            try:
                sparse = compress(state.pop(prefix + "weight").detach())
            except (TypeError, ValueError) as error:
                errors.append(f"{prefix}weight is loaded into a sparse layer: {error}")
                return
            state |= {prefix + VALUES: sparse.values, prefix + METADATA: sparse.metadata}
        if prefix + METADATA not in state:
            missing.append(prefix + METADATA)
        elif (kept := _validated(self, self.weight_values, state, prefix, errors)) is None:
            return
        state.pop(prefix + METADATA, None)
        values = self.weight_values
        super()._load_from_state_dict(state, prefix, *rest)
        if self.weight_values is not values:  # `assign=True` has untied it from any other layer
            self._kept = self._kept.clone()
        self._kept = _beside(self.weight_values, self._kept)
        if kept is not None:
            self._kept.copy_(kept)  # in place, since a CUDA graph may hold its address

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        buffers = {name: x for name, x in self._buffers.items() if name != "_kept"}
        return state | {"_buffers": buffers, METADATA: self._metadata()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        metadata = state.pop(METADATA)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._buffers["_kept"] = _beside(self.weight_values, _kept_form(self, self.weight_values, metadata))
        pretrained.save_dense(SparseLinear)


def make_sparse(layer: nn.Module, values: nn.Parameter, kept: Tensor) -> None:
    others = {name: x for name, x in layer._parameters.items() if name != "weight"}
    layer.__class__ = SparseLinear
    layer._parameters = {VALUES: values, **others}
    layer.register_buffer("_kept", kept, persistent=False)
    pretrained.save_dense(SparseLinear)


def _beside(values: Tensor, kept: Any) -> Any:
    """On the values' device; in the kernels' form, zeros are valid. Tied layers get one tensor, so that
    loading the values and metadata of one leaves none with an old pattern."""
    kept = torch.zeros_like(kept, device=values.device) if kept.is_meta else kept.to(values.device)
    known, (rows, stored) = _patterns.get(values), values.shape
    used = 0, slice(rows), slice(metadata_shape((rows, 2 * stored), as_dtype(values.dtype))[1])  # not padding
    if known is None or known.device != kept.device or not (kept.is_meta or known[used].equal(kept[used])):
        known = _patterns[values] = kept
    return known


def _values_shape(layer: _Product, like: Tensor) -> tuple[int, ...]:
    return stored_shape((layer.out_features, layer.in_features), as_dtype(like.dtype))


def _kept_form(layer: _Product, like: Tensor, metadata: Any) -> Any:
    """It is validated on the CPU."""
    if not isinstance(metadata, Tensor):
        raise TypeError(f"metadata must be a tensor, not {type(metadata).__name__}")
    values = torch.zeros((), dtype=like.dtype, device="cpu").expand(_values_shape(layer, like))
    return sparse_parts(Sparse(values, metadata.cpu(), (layer.out_features, layer.in_features), like.dtype))[
        1
    ]


def _validated(layer: _Product, like: Tensor, state: Any, prefix: str, errors: list[str]) -> Tensor | None:
    """A state dict's metadata in the kernels' form. None, and an error, if it or the values do not fit."""
    wanted = _values_shape(layer, like)
    try:
        kept = _kept_form(layer, like, state[prefix + METADATA])
    except (TypeError, ValueError) as error:
        return errors.append(f"{prefix}{METADATA}: {error}")  # type: ignore[func-returns-value]
    if prefix + VALUES in state and (found := tuple(getattr(state[prefix + VALUES], "shape", ()))) != wanted:
        return errors.append(f"{prefix}{VALUES} must have shape {wanted}, not {found}")  # type: ignore[func-returns-value]
    return kept  # type: ignore[no-any-return]
