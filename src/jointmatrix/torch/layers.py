"""What `convert` turns a layer into. Pickled models name what is here, so it must not move."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from jointmatrix.arrays.interception import is_plain_call
from jointmatrix.dtypes import as_dtype, uint64
from jointmatrix.ir import FIRST_SLOTS
from jointmatrix.operands.pruning import compress
from jointmatrix.operands.sparse import Sparse, metadata_shape, stored_shape
from jointmatrix.ops import bitmask
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.common import hooks
from jointmatrix.ops.conv.api import conv2d
from jointmatrix.ops.conv.plan import MAX_TRIPLED_DEPTH
from jointmatrix.ops.matmul import tf32x3
from jointmatrix.ops.matmul.api import matmul
from jointmatrix.ops.matmul.shapes import Shapes
from jointmatrix.torch import dispatch, gradients, pretrained
from jointmatrix.torch.base import Hook, Index, Layer, StoredBits
from jointmatrix.torch.dispatch import type_name
from jointmatrix.torch.eager import OPS
from jointmatrix.torch.operands import sparse_of, sparse_parts
from jointmatrix.torch.ops import is_traced
from jointmatrix.torch.products import is_channels_last, one_row
from jointmatrix.torch.quantized_keys import FORMAT, METADATA

# With `METADATA`, a sparse layer's keys. They hold `Sparse.values` and `Sparse.metadata`, in every release.
VALUES = "weight_values"
# What a dense weight was replaced by during a load, so that layers which shared it share that too.
_loaded: Any = WeakIdKeyDictionary()
# The metadata that was last put beside each `weight_values`.
_patterns: Any = WeakIdKeyDictionary()


class _Convolution(Layer):
    padding_mode: Any
    groups: int
    stride: Index
    dilation: Index
    _reversed_padding_repeated_twice: list[int]

    def _padded(self, input: Tensor) -> tuple[Tensor, Any]:
        """The input, and the padding that is left to the op."""
        if self.padding_mode == "zeros":
            return input, self.padding
        return nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0

    @property
    def _depth(self) -> int:
        return prod(self.weight.shape[1:])

    def _output_shape(self, input: Tensor) -> Index:
        filters, _, *taps = self.weight.shape
        margins = self._reversed_padding_repeated_twice[::-1]
        axes = zip(input.shape[-len(taps) :], margins[::2], margins[1::2], taps, self.dilation, self.stride)
        sizes = [(size + a + b - (n - 1) * gap - 1) // step + 1 for size, a, b, n, gap, step in axes]
        return *input.shape[: -len(taps) - 1], filters, *sizes

    def _steps(self, input: Tensor) -> int:
        (filters, *taps), types = self.weight.shape, self._operand_types(input)
        depth, is_depthwise = prod(taps), taps[0] == 1 and filters == self.groups > 1
        if self._is_tripled(types) and not is_depthwise and depth <= MAX_TRIPLED_DEPTH:
            depth *= 3
        return -(depth // -hooks.step_length(*types))


class Conv2d(_Convolution, nn.Conv2d):
    def _compute(self, input: Tensor, on_accumulator: Hook) -> Any:
        (input, padding), weight = self._padded(input), self.weight
        if is_plain_call() and self._trains(input, weight, padding, on_accumulator):
            # The op would find that out too, but the host's time decides a small model's training step.
            sliding = self.stride, padding, self.dilation, self.groups
            layout = is_channels_last(input) or is_channels_last(weight)
            return gradients.conv2d(input, weight, self.bias, *sliding, self._precision, None, layout)
        result = conv2d(
            input,
            weight,
            self.bias,
            self.stride,  # type: ignore[arg-type]
            padding,
            self.dilation,  # type: ignore[arg-type]
            self.groups,
            precision=self._precision,
            on_input=self.on_input,
            on_weight=self.on_weight,
            on_accumulator=on_accumulator,
        )
        channels_last = is_channels_last(input) or is_channels_last(weight)
        if self.on_output is not None:
            batch = dispatch.on_output(
                result if result.ndim == 4 else result[None], self.on_output, channels_last
            )
            result = batch if result.ndim == 4 else batch[0]
        return result if channels_last else result.contiguous()

    def _trains(self, input: Tensor, weight: Tensor, padding: Any, on_accumulator: Hook) -> bool:
        """Whether it is the usual call of a training step: a batch, and no hook."""
        has_no_hook = self.on_input is self.on_weight is on_accumulator is self.on_output is None
        is_usual = type(input) is Tensor and input.ndim == 4 and type(padding) is tuple and has_no_hook
        return is_usual and weight.requires_grad and torch.is_grad_enabled()

    def _in_op(self, index: Index) -> Index:
        return (0, *index)[-4:]


class Conv1d(_Convolution, nn.Conv1d):
    """A 2-D convolution of one row. Its hooks lack that axis."""

    def _for_op(self, name: str, hook: Hook) -> Hook:
        if hook is None or name == "on_output":
            return hook
        after = 2 if name == "on_accumulator" else 1  # the axes that follow the missing one
        if isinstance(hook, BitMask):
            return BitMask(*(_with_axis(mask, after) for mask in (hook.clear, hook.set, hook.flip)))
        return partial(_in_one_row, hook) if hooks.coordinate_count(hook, name, 2 + after) else hook

    def _compute(self, input: Tensor, on_accumulator: Hook) -> Any:
        input, padding = self._padded(input)
        result = conv2d(
            input.unsqueeze(-2),
            self.weight.unsqueeze(2),
            self.bias,
            *one_row(self.stride, padding, self.dilation),
            self.groups,
            precision=self._precision,
            on_input=self._op_on_input,
            on_weight=self._op_on_weight,
            on_accumulator=on_accumulator,
        ).squeeze(-2)
        if self.on_output is None:
            return result.contiguous()
        batch = dispatch.on_output(result if result.ndim == 3 else result[None], self.on_output)
        return batch if result.ndim == 3 else batch[0]

    def _in_op(self, index: Index) -> Index:
        return (*(0, *index)[-3:-1], 0, index[-1])


def _with_axis(mask: Any, after: int) -> Any:
    return mask[(..., None, *[slice(None)] * after)] if len(getattr(mask, "shape", ())) > after else mask


def _in_one_row(hook: Callable[..., Any], x: Any, *at: Any) -> Any:
    return hook(x, *at[:2], *at[3:])


class Product(Layer):
    """The product reads a weight of (in, out), but `on_weight` gets the weight's own coordinates."""

    in_features: int
    out_features: int
    _inputs_first = False  # the weight is (in, out), as GPT-2 keeps it

    @property
    def _weight_shape(self) -> Index:
        return self._shape[:: -1 if self._inputs_first else 1]

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def _for_op(self, name: str, hook: Hook) -> Hook:
        if hook is None or name != "on_weight":
            return hook
        if isinstance(hook, BitMask):
            bitmask.check(hook, name, uint64, self._weight_shape)
            return hook if self._inputs_first else BitMask(*map(_turned, (hook.clear, hook.set, hook.flip)))
        count = hooks.coordinate_count(hook, name, 2, "in, out" if self._inputs_first else "out, in")
        return partial(_swapped, hook) if count and not self._inputs_first else hook

    def _operand(self) -> Any:
        """The weight as (in, out)."""
        return self.weight if self._inputs_first else self.weight.T

    def _compute(self, input: Tensor, on_accumulator: Hook) -> Any:
        if _is_nested_batch(input):  # PyTorch's encoder nests a padded batch. Hooks see it padded again.
            padded = self._compute(torch.nested.to_padded_tensor(input, 0), on_accumulator)
            return torch.nested.as_nested_tensor([y[: len(x)] for x, y in zip(input.unbind(), padded)])
        result = self._product(input, on_accumulator)
        return result if self.on_output is None else dispatch.on_output(result, self.on_output)

    def _product(self, input: Tensor, on_accumulator: Hook) -> Any:
        return matmul(
            input,
            self._operand(),
            self.bias,
            precision=self._precision,
            on_a=self.on_input,
            on_b=self._op_on_weight,
            on_accumulator=on_accumulator,
        )

    @property
    def _depth(self) -> int:
        return self.in_features

    def _output_shape(self, input: Tensor) -> Index:
        return *input.shape[:-1], self.out_features

    def _steps(self, input: Tensor) -> int:
        types, weight = self._operand_types(input), (self.in_features, self.out_features)
        count, length = 1, self.in_features
        if types[0].is_float8 or types[1].is_float8:
            return -(length // -hooks.scaled_step_length(False))
        if self._is_tripled(types) and input.numel() and self.out_features:
            count, length = tf32x3.cut(Shapes.of(input.shape, weight), input.shape, weight)
            length *= 3
        return count * -(length // -hooks.step_length(*types))

    def _loads_quantized(self, state: Any, prefix: str, *rest: Any) -> bool:
        """A quantised layer's keys make this one quantised."""
        from jointmatrix.torch import quantized

        if prefix + FORMAT not in state or prefix + "weight" in state or self._stored() is None:
            return False
        quantized.load(self, state, prefix, *rest)
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release kept `on_weight` under another name."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_on_weight" in state:
            self.on_weight = vars(self).pop("_on_weight")

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)

    def extra_repr(self) -> str:
        return nn.Linear.extra_repr(self)  # type: ignore[arg-type]


def _is_nested_batch(x: Any) -> bool:
    return getattr(x, "is_nested", False) is True and x.layout is torch.strided and x.dim() == 3


def stay_called(layer: nn.Module, inputs: Any) -> None:
    """A forward pre-hook. PyTorch's encoder takes no fused path past a layer that has one."""


def _turned(mask: Any) -> Any:
    axes = len(getattr(mask, "shape", ()))
    return mask.T if axes == 2 else mask[:, None] if axes == 1 else mask


def _swapped(hook: Callable[..., Any], x: Any, k: Any, col: Any) -> Any:
    return hook(x, col, k)


class DenseProduct(Product):
    def _compute(self, input: Tensor, on_accumulator: Hook) -> Any:
        """The usual call skips what the op would ask, since the host's time decides a small layer's."""
        has_no_hook = self.on_input is self._op_on_weight is on_accumulator is self.on_output is None
        if has_no_hook and type(input) is Tensor and is_plain_call() and not input.is_nested:
            stored = self._parameters  # an attribute of a module takes several times as long
            is_shadowed = "weight" in self.__dict__ or "bias" in self.__dict__
            if type(weight := stored.get("weight")) is nn.Parameter and "bias" in stored and not is_shadowed:
                operands = input, weight if self._inputs_first else weight.t(), stored["bias"]
                if not torch.is_grad_enabled():
                    return OPS["matmul"](*operands, precision=self._precision)
                if weight.requires_grad:
                    return gradients.matmul(*operands, 1, 1, self._precision, None)
        return super()._compute(input, on_accumulator)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A sparse layer's keys make this one sparse, so that a new model can load a pruned one's."""
        weight = self._parameters.get("weight")
        if self._loads_quantized(state_dict, prefix, *rest):
            return None
        if prefix + METADATA not in state_dict or prefix + "weight" in state_dict or weight is None:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        if (kept := _validated(self, weight, state_dict, prefix, errors=rest[-1])) is not None:
            if weight not in _loaded:
                values = weight.new_zeros(_values_shape(self, weight))
                _loaded[weight] = nn.Parameter(values, weight.requires_grad)
            make_sparse(self, _loaded[weight], kept.to(weight.device))
            self._load_from_state_dict(state_dict, prefix, *rest)


class Linear(DenseProduct, nn.Linear):
    pass


class Compressed(Product):
    """A layer whose weight is no tensor."""

    def densify(self, state: dict[str, Any], prefix: str) -> None:
        """Puts a dense layer's `weight` in place of this one's keys."""
        raise NotImplementedError


class SparseLinear(Compressed):
    """The metadata is held only in the kernels' form, and is validated wherever it comes from outside."""

    weight_values: nn.Parameter
    bias: nn.Parameter | None
    _kept: Tensor

    @property
    def weight(self) -> Sparse:
        return self._sparse(self.weight_values, transposed=self._inputs_first)

    @property
    def _precision(self) -> None:  # type: ignore[override]
        """tf32 has no 2:4 instruction, so float32 values are multiplied exactly."""

    def __setattr__(self, name: str, value: Any) -> None:
        """`functional_call` sets each key of a state dict, and would pair new values with the old pattern."""
        if name == METADATA:
            raise TypeError(f"a sparse layer's {METADATA} cannot be assigned; use load_state_dict")
        super().__setattr__(name, value)

    def _sparse(self, values: Tensor, transposed: bool) -> Sparse:
        shape = self.out_features, self.in_features
        return sparse_of(values, self._kept, shape, type_name(values.dtype), transposed, is_traced())

    def _operand(self) -> Sparse:
        return self._sparse(self.weight_values, transposed=True)

    def _stored(self) -> Tensor:
        return self.weight_values

    def _locate(self, index: Index) -> StoredBits | None:
        return locate_kept(self._kept, *index[:: -1 if self._inputs_first else 1])

    def _steps(self, input: Tensor) -> int:
        a, b = self._operand_types(input)
        step = hooks.scaled_step_length(True) if a.is_float8 or b.is_float8 else 2 * hooks.step_length(a, b)
        return -(self.in_features // -step)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The metadata only follows the values. `to_empty` and `type` would make it invalid."""
        kept = self._buffers.pop("_kept")
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers["_kept"] = beside(self.weight_values, kept)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + METADATA] = public_form(self, self.weight_values)
        pretrained.save_dense(Compressed)

    def densify(self, state: dict[str, Any], prefix: str) -> None:
        if prefix + VALUES in state and prefix + METADATA in state:
            values, metadata = (state.pop(prefix + key).detach().cpu() for key in (VALUES, METADATA))
            shape = self.out_features, self.in_features
            sparse = Sparse(values, metadata, shape, values.dtype)
            state[prefix + "weight"] = (sparse.T if self._inputs_first else sparse).to_dense()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if self._loads_quantized(state_dict, prefix, *rest):
            return
        *_, missing, _, errors = rest
        state, kept = dict(state_dict), None
        if prefix + "weight" in state and prefix + METADATA not in state:
            try:
                dense = state.pop(prefix + "weight").detach()
                sparse = compress(dense.t() if self._inputs_first else dense)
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
        self._kept = beside(self.weight_values, self._kept)
        if kept is not None:
            self._kept.copy_(kept)  # in place, since a CUDA graph may hold its address

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        buffers = {name: x for name, x in self._buffers.items() if name != "_kept"}
        return state | {"_buffers": buffers, METADATA: public_form(self, self.weight_values)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        metadata = state.pop(METADATA)
        super().__setstate__(state)
        self._buffers["_kept"] = beside(self.weight_values, kept_form(self, self.weight_values, metadata))
        pretrained.save_dense(Compressed)


def change_class(layer: Product, new: type[Compressed], weights: dict[str, Any]) -> None:
    """`weights` take the place of the parameter that held the weight."""
    others = {name: x for name, x in layer._parameters.items() if name not in ("weight", VALUES)}
    for name in "in_features", "out_features", "_inputs_first":  # which the old class may have provided
        vars(layer)[name] = getattr(layer, name)
    layer.__class__, layer._parameters = new, weights | others
    pretrained.save_dense(Compressed)


def make_sparse(layer: Product, values: nn.Parameter, kept: Tensor) -> None:
    change_class(layer, SparseLinear, {VALUES: values})
    layer.register_buffer("_kept", kept, persistent=False)


def locate_kept(kept: Tensor, row: int, k: int) -> StoredBits | None:
    nibble = (int(kept[row, k // 8]) ^ FIRST_SLOTS) >> (k & 4)
    slots = nibble & 3, nibble >> 2 & 3
    return StoredBits((row, k // 4 * 2 + slots.index(k % 4))) if k % 4 in slots else None


def public_form(layer: Product, values: Tensor) -> Any:
    """Of a layer's metadata. Unlike `Sparse.metadata`, this works on the meta device and in an export."""
    _, cols = metadata_shape(layer._shape, as_dtype(values.dtype))
    return layer.get_buffer("_kept")[:, :cols] ^ FIRST_SLOTS


def beside(values: Tensor, kept: Any) -> Any:
    """On the values' device; in the kernels' form, zeros are valid. Tied layers get one tensor, so that
    loading the values and metadata of one leaves none with an old pattern."""
    kept = torch.zeros_like(kept, device=values.device) if kept.is_meta else kept.to(values.device)
    known, (rows, stored) = _patterns.get(values), values.shape
    used = slice(None), slice(metadata_shape((rows, 2 * stored), as_dtype(values.dtype))[1])  # not padding
    if known is None or known.device != kept.device or not (kept.is_meta or known[used].equal(kept[used])):
        known = _patterns[values] = kept
    return known


def _values_shape(layer: Product, like: Tensor) -> tuple[int, ...]:
    return stored_shape((layer.out_features, layer.in_features), as_dtype(like.dtype))


def kept_form(layer: Product, like: Tensor, metadata: Any) -> Any:
    """It is validated on the CPU."""
    if not isinstance(metadata, Tensor):
        raise TypeError(f"metadata must be a tensor, not {type(metadata).__name__}")
    values = torch.zeros((), dtype=like.dtype, device="cpu").expand(_values_shape(layer, like))
    return sparse_parts(Sparse(values, metadata.cpu(), layer._shape, like.dtype))[1]


def _validated(layer: Product, like: Tensor, state: Any, prefix: str, errors: list[str]) -> Tensor | None:
    """A state dict's metadata in the kernels' form. None, and an error, if it or the values do not fit."""
    wanted = _values_shape(layer, like)
    try:
        kept = kept_form(layer, like, state[prefix + METADATA])
    except (TypeError, ValueError) as error:
        return errors.append(f"{prefix}{METADATA}: {error}")  # type: ignore[func-returns-value]
    if prefix + VALUES in state and (found := tuple(getattr(state[prefix + VALUES], "shape", ()))) != wanted:
        return errors.append(f"{prefix}{VALUES} must have shape {wanted}, not {found}")  # type: ignore[func-returns-value]
    return kept  # type: ignore[no-any-return]
