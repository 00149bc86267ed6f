"""What every converted layer has: hooks, and what `inject` needs to know of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from jointmatrix.dtypes import DType, as_dtype, float32
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.common.types import Wanted, choose_types
from jointmatrix.torch.dispatch import autocast_type

Hook = Callable[..., Any] | BitMask | None
Index = tuple[int, ...]
HOOKS = "on_input", "on_weight", "on_accumulator", "on_output"
_OTHER_HOOKS = "on_a", "on_b", "epilogue"  # of the ops
_QUANTIZE = "quantise the model before convert, or with convert(model, quantize=...)"


def check_attribute(name: str, value: Any) -> None:
    """Refuses what is meant as a hook, and would have no effect."""
    if name in HOOKS:
        if isinstance(value, nn.Module):  # PyTorch would keep it as a child, and the hook would read as None
            raise TypeError(
                f"{name} must be a function in the kernel language or a jm.BitMask, not the module "
                f"{type(value).__name__}; write it as a function, such as lambda x: max(x, 0)"
            )
    elif name == "qconfig":  # PyTorch's quantisers set it on each module, and then skip unknown classes
        raise TypeError(f"PyTorch's quantisers do not take a converted layer; {_QUANTIZE}")
    elif name == "weight" and _has_own_operations(value):
        raise TypeError(f"a converted layer's weight cannot be a {type(value).__name__}; {_QUANTIZE}")
    elif value is not None and (
        name in _OTHER_HOOKS or (name.startswith("on_") and (callable(value) or isinstance(value, BitMask)))
    ):
        raise AttributeError(
            f"a converted layer has no hook {name}, only {', '.join(HOOKS[:-1])} and {HOOKS[-1]}; for the "
            "ops' other hooks, call jm.matmul or jm.conv2d in a module of your own"
        )


def _has_own_operations(x: Any) -> bool:
    """As torchao's weights do. PyTorch's own stand-ins, with which it traces a model, do not count."""
    kind = type(x)
    is_foreign = isinstance(x, Tensor) and not kind.__module__.startswith("torch.")
    return is_foreign and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


@cache
def _sum_type(a: DType, b: DType, depth: int, addend: DType | None) -> DType:
    wanted = Wanted(addend=addend, on_accumulator=True)
    return choose_types(a, b, depth, None, False, bool(addend and addend.is_float), wanted).acc


class StoredBits(NamedTuple):
    """Where a weight lies in the tensor that holds it."""

    position: Index
    shift: int = 0


class Layer(nn.Module):
    weight: Any
    bias: Any
    on_input: Hook = None
    on_weight: Hook = None
    on_accumulator: Hook = None
    on_output: Hook = None
    # The same, with the coordinates of the op.
    _op_on_input: Hook = None
    _op_on_weight: Hook = None
    _op_on_accumulator: Hook = None
    _precision: str | None = None
    _interceptor: Callable[[Layer, Tensor], Any] | None = None  # runs in place of `forward`

    def __setattr__(self, name: str, value: Any) -> None:
        check_attribute(name, value)
        if name in HOOKS[:3]:
            vars(self)[f"_op_{name}"] = self._for_op(name, value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        check_attribute(name, param)
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        vars(self).pop(f"_op_{name}", None)

    def forward(self, input: Tensor) -> Any:
        if self._interceptor is not None:
            return self._interceptor(self, input)
        return self._compute(input, self._op_on_accumulator)

    def _get_name(self) -> str:
        return f"jointmatrix.{type(self).__name__}"

    def _compute(self, input: Tensor, on_accumulator: Hook) -> Any:
        raise NotImplementedError

    def _for_op(self, name: str, hook: Hook) -> Hook:
        return hook

    def _in_op(self, index: Index) -> Index:
        """The op's coordinates of an output."""
        return index

    @property
    def _weight_shape(self) -> Index:
        return tuple(self.weight.shape)

    @property
    def _weight_bits(self) -> int:
        stored = self._stored()
        return 0 if stored is None else 8 * stored.itemsize

    def _stored(self) -> Tensor | None:
        """The tensor that holds the weights. None if they are computed at each call."""
        return self._parameters.get("weight", self._buffers.get("weight"))

    def _locate(self, index: Index) -> StoredBits | None:
        """None for a weight that is not stored."""
        return StoredBits(index)

    def _operand_types(self, input: Tensor) -> tuple[DType, DType]:
        stored = self._stored()
        return as_dtype(autocast_type(input)), as_dtype(
            autocast_type(self.weight if stored is None else stored)
        )

    def _is_tripled(self, types: tuple[DType, DType]) -> bool:
        return self._precision == "tf32x3" and types == (float32, float32)

    def _sum_type(self, input: Tensor) -> DType:
        addend = None if self.bias is None else as_dtype(self.bias.dtype)
        return _sum_type(*self._operand_types(input), self._depth, addend)

    @property
    def _depth(self) -> int:
        """How many products each output sums."""
        raise NotImplementedError

    def _output_shape(self, input: Tensor) -> Index:
        raise NotImplementedError

    def _steps(self, input: Tensor) -> int:
        """How many times `on_accumulator` sees each sum."""
        raise NotImplementedError
