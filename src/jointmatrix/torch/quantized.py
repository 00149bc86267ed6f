"""The quantised layer. Pickled models name what is here, so it must not move."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from jointmatrix.dtypes import BY_NAME, DType, float32, float64
from jointmatrix.operands.pruning import compress
from jointmatrix.operands.quantization import quantize
from jointmatrix.operands.quantized import Block, Quantized
from jointmatrix.ops.common import hooks
from jointmatrix.torch import dispatch, layers, pretrained, quantized_keys
from jointmatrix.torch.base import Hook, Index, StoredBits
from jointmatrix.torch.layers import Product
from jointmatrix.torch.operands import packed_of, quantized_of, sparse_of
from jointmatrix.torch.ops import is_traced
from jointmatrix.torch.quantized_keys import FORMAT, KEYS, METADATA, TENSORS, Weights

_BUFFERS = *TENSORS, "_kept"
Buffers = dict[str, Any]
# The buffers that last took a tensor's place, so that layers which shared it share those too.
_successors: Any = WeakIdKeyDictionary()


class QuantizedLinear(layers.Compressed):
    """Its tensors are buffers, which follow the layer's device and keep their types."""

    weight_data: Tensor
    weight_scales: Tensor
    weight_zeros: Tensor | None
    weight_order: Tensor | None
    _kept: Tensor | None  # a sparse layer's metadata, in the kernels' form
    _dtype: str
    _block: Block
    _rounds_input: bool
    _dense_type: torch.dtype  # what the weight's type would be

    @property
    def weight(self) -> Quantized:
        matrix = self._operand() if self.weight_order is None else self._weights().matrix(self._shape).T
        return matrix if self._inputs_first else matrix.T

    def __setattr__(self, name: str, value: Any) -> None:
        """`functional_call` sets each key of a state dict, and would read new values in the old format."""
        if name in (FORMAT, METADATA):
            raise TypeError(f"a quantised layer's {name} cannot be assigned; use load_state_dict")
        super().__setattr__(name, value)

    def _weights(self) -> Weights:
        metadata = None if self._kept is None else layers.public_form(self, self.weight_data)
        tensors: Any = [self._buffers[name] for name in TENSORS]
        return Weights(self._dtype, self._block, self._rounds_input, *tensors)._replace(metadata=metadata)

    def _operand(self) -> Quantized:
        """In the stored order. Each call makes it, so it takes the shortest way."""
        buffers: Buffers = self._buffers
        data, zeros, kept = buffers["weight_data"], buffers["weight_zeros"], buffers["_kept"]
        if kept is not None:
            data = sparse_of(data, kept, self._shape, self._dtype, True, is_traced())
        elif self._weight_bits == 4:
            data = packed_of(data.t(), self._dtype, (self.in_features, self.out_features), 0)
        else:
            data = data.t()
        return quantized_of(
            data, buffers["weight_scales"].t(), zeros if zeros is None else zeros.t(), self._block[::-1]
        )

    def _product(self, input: Tensor, on_accumulator: Hook) -> Any:
        order = self._buffers["weight_order"]
        if order is None and not self._rounds_input:
            return super()._product(input, on_accumulator)
        return dispatch.quantized_product(
            input,
            self._operand(),
            self.bias,
            order=order,
            rounds_input=self._rounds_input,
            precision=self._precision,
            on_a=self.on_input,
            on_b=self._op_on_weight,
            on_accumulator=on_accumulator,
        )

    @property
    def _weight_bits(self) -> int:
        return 4 if self._dtype in ("int4", "uint4") else 8

    def _stored(self) -> Tensor:
        return self.weight_data

    def _locate(self, index: Index) -> StoredBits | None:
        row, k = index[:: -1 if self._inputs_first else 1]
        if self._kept is not None:
            return layers.locate_kept(self._kept, row, k)
        if self.weight_order is not None:
            k = int((self.weight_order == k).nonzero())
        return StoredBits((row, k // 2), k % 2 * 4) if self._weight_bits == 4 else StoredBits((row, k))

    def _sum_type(self, input: Tensor) -> DType:
        return float64 if input.dtype == torch.float64 else float32

    def _steps(self, input: Tensor) -> int:
        return -(self.in_features // -hooks.scaled_step_length(self._kept is not None))

    def extra_repr(self) -> str:
        notes = {"sparse": self._kept is not None, "activation order": self.weight_order is not None}
        notes["8-bit input"] = self._rounds_input
        form = [f"dtype={self._dtype}", f"block={self._block}", *(note for note, has in notes.items() if has)]
        return ", ".join([super().extra_repr(), *form])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        old = {name: self._buffers[name] for name in _BUFFERS}
        like = fn(torch.empty(0, dtype=self._dense_type, device=self.weight_data.device))
        self._buffers.update(dict.fromkeys(old))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update(old)
        self._dense_type = like.dtype if like.is_floating_point() else self._dense_type
        if like.device != self.weight_data.device:
            moved = {name: x if x is None else _moved(x, like.device) for name, x in old.items()}
            self._buffers.update(_shared(self.weight_data, moved))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, x in self._weights().keys(prefix).items():
            destination.setdefault(key, x)
        pretrained.save_dense(layers.Compressed)

    def densify(self, state: dict[str, Any], prefix: str) -> None:
        if prefix + FORMAT in state:
            own = {key: state.pop(prefix + key).cpu() for key in KEYS if prefix + key in state}
            matrix = quantized_keys.read(own, "", self._shape).matrix(self._shape)
            dense = matrix.dequantize(self._dense_type)
            state[prefix + "weight"] = dense.T.contiguous() if self._inputs_first else dense

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        state, (*_, missing, _, errors) = dict(state_dict), rest
        if prefix + "weight" in state and prefix + FORMAT not in state:
            try:
                state |= self._quantized(state, prefix).keys(prefix)
            except ValueError as error:
                return errors.append(f"{prefix}weight is loaded into a quantised layer: {error}")  # type: ignore[no-any-return]
        if any(prefix + key in state for key in TENSORS):
            return load(self, state, prefix, *rest)
        missing.extend(key for key in self._weights().keys(prefix) if key not in state)
        _load_others(self, state, prefix, *rest)

    def _quantized(self, state: dict[str, Any], prefix: str) -> Weights:
        """Takes a dense weight out of `state`, and rounds it to this layer's format."""
        dense = quantized_keys.take(state, prefix + "weight", self._weight_shape).to(self._dense_type)
        del state[prefix + "weight"]
        dense = dense.T if self._inputs_first else dense
        matrix = quantize(dense if self._kept is None else compress(dense), self._dtype, self._block)
        return Weights.of(matrix, self._rounds_input)

    def __getstate__(self) -> dict[str, Any]:
        """8-bit floats go as bytes, since PyTorch cannot unpickle them outside `torch.load`."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        data = self.weight_data
        buffers = {"weight_data": data.view(torch.uint8) if data.is_floating_point() else data, "_kept": None}
        return state | {"_buffers": self._buffers | buffers, METADATA: self._weights().metadata}

    def __setstate__(self, state: dict[str, Any]) -> None:
        metadata = state.pop(METADATA)
        super().__setstate__(state)
        if BY_NAME[self._dtype].is_float:
            self.weight_data = self.weight_data.view(getattr(torch, self._dtype))
        self._buffers["_kept"] = _kept(self, self.weight_data, metadata)
        pretrained.save_dense(layers.Compressed)


def load(layer: Product, state: Any, prefix: str, options: dict[str, Any], *rest: Any) -> None:
    """Any linear layer takes the quantised weights in `state`. If they do not fit, it only adds an error."""
    try:
        weights = quantized_keys.read(state, prefix, layer._shape)
    except ValueError as error:
        return rest[-1].append(str(error))  # type: ignore[no-any-return]
    old: Any = layer._stored()
    if options.get("assign_to_params_buffers"):
        make_quantized(layer, weights)
    elif isinstance(layer, QuantizedLinear) and _form(layer._weights()) == _form(weights):
        for name, x in _buffers(layer, weights).items():
            if x is not None:
                layer.get_buffer(name).copy_(x)  # in place, since a CUDA graph may hold its address
    else:
        make_quantized(layer, weights, copy_to=old.device)
    _load_others(layer, state, prefix, options, *rest)


def _load_others(layer: Product, state: Any, prefix: str, *rest: Any) -> None:
    """The bias, and whatever else was given to the layer."""
    own = {name: layer._buffers[name] for name in TENSORS}
    layer._buffers.update(dict.fromkeys(own))
    try:
        others = {key: x for key, x in state.items() if key.removeprefix(prefix) not in KEYS}
        torch.nn.Module._load_from_state_dict(layer, others, prefix, *rest)
    finally:
        layer._buffers.update(own)


def make_quantized(layer: Product, weights: Weights, copy_to: torch.device | None = None) -> None:
    old: Any = layer._stored()
    buffers = {
        name: x if x is None else x.to(copy_to, copy=copy_to is not None).contiguous()
        for name, x in _buffers(layer, weights).items()
    }
    if not isinstance(layer, QuantizedLinear):
        vars(layer)["_dense_type"] = old.dtype
        layers.change_class(layer, QuantizedLinear, {})
    vars(layer).update(_dtype=weights.dtype, _block=weights.block, _rounds_input=weights.rounds_input)
    for name, x in _shared(old, buffers).items():
        layer.register_buffer(name, x, persistent=name != "_kept")


def _form(weights: Weights) -> tuple[Any, ...]:
    return *weights[:3], *(x if x is None else x.dtype for x in weights[3:])


def _kept(layer: Product, data: Tensor, metadata: Tensor | None) -> Any:
    return None if metadata is None else layers.kept_form(layer, data, metadata).to(data.device)


def _buffers(layer: Product, weights: Weights) -> Buffers:
    return dict(zip(_BUFFERS, (*weights[3:7], _kept(layer, weights.data, weights.metadata))))


def _moved(x: Tensor, device: torch.device) -> Tensor:
    """From the meta device, as zeros: they are a valid order to read, and valid metadata."""
    return torch.zeros_like(x, device=device) if x.is_meta else x.to(device)


def _shared(old: Tensor, new: Buffers) -> Buffers:
    def is_same(x: Any, y: Any) -> bool:
        if x is None or y is None:
            return x is y
        is_alike = (x.dtype, x.shape, x.device) == (y.dtype, y.shape, y.device)
        return is_alike and (x.is_meta or x.view(torch.uint8).equal(y.view(torch.uint8)))

    known = _successors.get(old)
    if known is None or not all(is_same(known[name], new[name]) for name in TENSORS):
        known = _successors[old] = new
    kept = new["_kept"]
    return {**known, "_kept": kept if kept is None else layers.beside(known["weight_data"], kept)}
