"""Inside `jm.emulate`, gives every matrix product that a converted model makes to our ops.

A function mode lasts as long as the block, so a model has no hook to pay for outside it. The mode lies above
autograd, which therefore records our ops. Each function that it passes on runs under a dispatch mode, which
refuses the products that were made out of its sight.
"""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # where PyTorch's manual takes it from

from jointmatrix.arrays.interception import outside_graphs
from jointmatrix.dtypes import find_dtype
from jointmatrix.runtime.device import add_to_emulation
from jointmatrix.torch.products import Products
from jointmatrix.torch.recurrent import Recurrent

MARK = "_conversion"
# Python functions that call others which the mode must see. A backward pass may run a forward pass again.
_OPENED = {
    nn.functional.multi_head_attention_forward,
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
}
_PLAIN = re.compile(
    "get|[gs]etitem|data_ptr|dim|size|stride|.*storage.*|is_.*|tensor|(new_)?empty.*|cat|mean|softmax"
)
_PRODUCT = re.compile(
    r"(?!upsample|_upsample).*(mm$|mm_|mv_?$|dot$|matmul|linear|conv(?!ert)|attention|transformer|rnn|lstm|gru"
    r"|euclidean_dist|matrix_exp|affine_grid)"
)


class Conversion:
    """The mark of each module of a converted model. Pickled models name this class."""

    def __init__(self, precision: str | None) -> None:
        self.precision = precision
        add_to_emulation(_taking_products)

    def __reduce__(self) -> tuple[Any, ...]:
        return Conversion, (self.precision,)


def _calling_model() -> Conversion | None:
    """The mark of the nearest module that has a method running. Hooks would miss `model.forward(x)`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",):
            module = frame.f_locals.get("self")
            if issubclass(type(module), nn.Module) and MARK in vars(module):
                return vars(module)[MARK]  # type: ignore[no-any-return]
    return None


@cache
def _taken() -> dict[Any, str]:
    """The name of each function that `Products` or `Recurrent` stands in for, in each of its spellings."""
    names = [name for name in (*vars(Products), *vars(Recurrent)) if name[0] != "_" or "matmul" in name]
    found: dict[Any, str] = {}
    for name in *names, *(f"{name}_" for name in names):
        packet = (
            getattr(torch.ops.aten, name, None) if name != "tensordot" else None
        )  # which has other options
        spellings = [getattr(owner, name, None) for owner in (torch, Tensor, nn.functional, torch.linalg)]
        overloads = [getattr(packet, overload, None) for overload in ("default", "input", "data", "padding")]
        found |= {function: name for function in (*spellings, packet, *overloads) if function is not None}
    return found


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for x in values:
        yield from [x] if isinstance(x, Tensor) else _tensors(x) if isinstance(x, list | tuple) else ()


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"jm.emulate cannot take {what}; write it with matmul or conv2d on plain tensors, or convert only "
        "the parts of the model that do not make it"
    )


def _product(name: str, precision: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for x in _tensors([*args, *kwargs.values()]):
        if x.is_nested or x.layout != torch.strided:
            raise _refusal(f"{name} of a {'nested' if x.is_nested else x.layout} tensor")
        if x.is_quantized or find_dtype(x.dtype) is None:
            raise _refusal(f"{name} of {x.dtype}")
        if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not torch.compiler.is_exporting():
            raise _refusal(f"{name} of a {type(x).__name__}")
    products, options = Products(precision), dict(kwargs)
    out = options.pop("out", None)
    if name.endswith("_") and not name.endswith("__"):
        return args[0].copy_(getattr(products, name[:-1])(*args, **options))
    result = getattr(products if hasattr(products, name) else Recurrent(products.linear), name)(
        *args, **options
    )
    return result if out is None else out.resize_(result.shape).copy_(result)


@cache
def _opened(function: FunctionType) -> FunctionType:
    """A copy that runs its body, where the original would hand itself to the mode again."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = FunctionType(
        function.__code__, function.__globals__ | checks, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@cache
def _is_plain(called: str) -> bool:
    """Whether a function surely makes no product. Most calls are such, and watching one takes 0.1 ms."""
    name = called.strip("_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, x) for x in getattr(packet, "overloads", list)()]
    return bool(_PLAIN.fullmatch(name)) or any(x.is_view or torch.Tag.pointwise in x.tags for x in overloads)


class TakeProducts(TorchFunctionMode):
    @outside_graphs
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, called = kwargs or {}, getattr(func, "__name__", "")
        if _is_plain(called):
            return func(*args, **kwargs)
        model = _calling_model()
        if func in _OPENED and (model or called != "multi_head_attention_forward"):
            with self:
                return _opened(func)(*args, **kwargs)
        if model is None:
            return func(*args, **kwargs)
        if name := _taken().get(func):
            return _product(name, model.precision, args, kwargs)
        with _RefuseProducts(called):
            return func(*args, **kwargs)


@cache
def _is_product(op: Any) -> bool:
    return op.namespace != "jointmatrix" and bool(_PRODUCT.match(op.__name__.partition(".")[0]))


class _RefuseProducts(TorchDispatchMode):
    def __init__(self, called: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.called = called

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # there, an op that is made of others arrives whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if _is_product(func):
            raise _refusal(f"{self.called}, which makes the matrix product {func.name()}")
        return func(*args, **kwargs)


class _Eager:
    """Compiled code would hide its products. PyTorch's switch is for all threads, so blocks are counted."""

    def __init__(self) -> None:
        self.lock, self.blocks, self.stance = threading.Lock(), 0, ExitStack()

    @outside_graphs
    def count(self, change: int) -> None:
        with self.lock:
            if self.blocks == 0:
                self.stance.enter_context(torch.compiler.set_stance("force_eager"))
            self.blocks += change
            if self.blocks == 0:
                self.stance.close()


_EAGER = _Eager()


@contextmanager
def _taking_products() -> Iterator[None]:
    _EAGER.count(1)
    try:
        with TakeProducts():
            yield
    finally:
        _EAGER.count(-1)
