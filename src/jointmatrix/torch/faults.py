"""`Fault`, `inject` and `random_faults`."""

from __future__ import annotations

import difflib
import operator
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jointmatrix.arrays.interception import outside_graphs
from jointmatrix.ops import bitmask
from jointmatrix.torch.base import Index, Layer
from jointmatrix.torch.upsets import KINDS, Upset, accumulator_hook, change_bit

SITES = "weight", "input", "accumulator", "output"


@dataclass(frozen=True)
class Fault:
    """One bit of one element of a converted layer, which is flipped, set or cleared.

    `layer` is the module's name, and `index` has a coordinate for each axis of the site's tensor; for an
    accumulator, of the output. There, the bit changes after `step`, which by default is the last.
    """

    layer: str
    site: str
    index: Index
    bit: int
    kind: str = "flip"
    step: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.layer, str):
            raise TypeError(f"a fault's layer is a module's name, not {type(self.layer).__name__}")
        _check_choices(self.site, self.kind)
        if self.step is not None and self.site != "accumulator":
            raise ValueError(f"only a fault in an accumulator has a step, not one in the {self.site}")
        index = self.index if np.ndim(self.index) else (self.index,)
        try:
            numbers = {"index": tuple(map(operator.index, index)), "bit": operator.index(self.bit)}  # type: ignore[arg-type]
            numbers["step"] = self.step if self.step is None else operator.index(self.step)
        except TypeError:
            raise TypeError(f"a fault's index, bit and step must be integers, but it is {self}") from None
        for name, value in numbers.items():
            object.__setattr__(self, name, value)


def _check_choices(site: str, kind: str) -> None:
    for name, value, choices in ("site", site, SITES), ("kind", kind, KINDS):
        if value not in choices:
            raise ValueError(
                f"a fault's {name} must be one of {', '.join(map(repr, choices))}, not {value!r}"
            )


def _check_index(fault: Fault, shape: Sequence[int]) -> None:
    if len(fault.index) != len(shape) or not all(0 <= i < size for i, size in zip(fault.index, shape)):
        ranges = ", ".join(f"0 to {size - 1}" for size in shape)
        tensor = "output" if fault.site == "accumulator" else fault.site
        raise ValueError(f"{fault}: the {tensor} has shape {tuple(shape)}, so the index must be ({ranges})")


def _check_below(fault: Fault, name: str, count: int) -> None:
    if not 0 <= (getattr(fault, name) or 0) < count:
        raise ValueError(
            f"{fault}: the {fault.site} has {count} {name}s, so the {name} must be 0 to {count - 1}"
        )


def _changed(tensor: Tensor, faults: Sequence[Fault]) -> Tensor:
    for fault in faults:
        _check_index(fault, tensor.shape)
        _check_below(fault, "bit", 8 * tensor.itemsize)
        change_bit(tensor, fault.index, fault.bit, fault.kind)
    return tensor


class _Injection:
    """One layer's faults, with those of the `inject` blocks round this one."""

    def __init__(self, faults: Sequence[Fault], outer: object) -> None:
        self.outer = outer if isinstance(outer, _Injection) else None
        self.faults: list[Fault] = [*(self.outer.faults if self.outer else ()), *faults]
        self.at = {site: [fault for fault in self.faults if fault.site == site] for site in SITES}
        self.has_run = False

    @outside_graphs
    def __call__(self, layer: Layer, input: Tensor) -> Tensor:
        if input.is_nested:  # PyTorch's encoder nests a padded batch. Faults see it padded again.
            padded = self(layer, torch.nested.to_padded_tensor(input, 0))
            return torch.nested.as_nested_tensor([y[: len(x)] for x, y in zip(input.unbind(), padded)])
        if self.at["input"]:
            input = _changed(input.clone(), self.at["input"])
        hook = self._on_accumulator(layer, input) if self.at["accumulator"] else layer._op_on_accumulator
        output: Tensor = layer._compute(input, hook)
        _changed(output, self.at["output"])
        injection: _Injection | None = self
        while injection:
            injection.has_run, injection = True, injection.outer
        return output

    def _on_accumulator(self, layer: Layer, input: Tensor) -> Callable[..., Any]:
        dtype, steps, upsets = layer._sum_type(input), layer._steps(input), []
        shape = layer._output_shape(input)
        for fault in self.at["accumulator"]:
            _check_index(fault, shape)
            _check_below(fault, "bit", dtype.bits)
            _check_below(fault, "step", steps)
            step = steps - 1 if fault.step is None else fault.step
            upsets.append(Upset(layer._in_op(fault.index), step, fault.bit, fault.kind))
        in_op = tuple([i + 1 for i in layer._in_op(tuple([size - 1 for size in shape]))])
        bitmask.check(own := layer._op_on_accumulator, "on_accumulator", dtype, (*in_op, steps))
        return accumulator_hook(upsets, in_op, dtype, input.device, own)


def _layer(model: nn.Module, fault: Fault) -> Layer:
    try:
        layer = model.get_submodule(fault.layer)
    except AttributeError:
        layer = None
    if isinstance(layer, Layer):
        return layer
    names = [*_layers(model).values()]
    what = "no such module" if layer is None else f"a {type(layer).__name__} there, which is not converted"
    if not names:
        raise ValueError(f"{fault}: the model has {what}, and no converted layer; call convert first")
    nearest = names if len(names) <= 8 else difflib.get_close_matches(fault.layer, names, 8, 0)
    which = "converted layers" if len(names) <= 8 else f"{len(names)} converted layers with the nearest names"
    raise ValueError(f"{fault}: the model has {what}; its {which} are {', '.join(map(repr, nearest))}")


def _layers(model: nn.Module) -> dict[Layer, str]:
    return {module: name for name, module in model.named_modules() if isinstance(module, Layer)}


def _check_ahead(layer: Layer, fault: Fault) -> None:
    """What can be told without the input."""
    if fault.site != "weight":
        return
    if layer._stored() is None:
        raise ValueError(f"{fault}: the layer's weight is computed from other parameters, and is not stored")
    _check_index(fault, layer._weight_shape)
    _check_below(fault, "bit", layer._weight_bits)
    if layer._locate(fault.index) is None:
        raise ValueError(
            f"{fault}: that weight was pruned, and a sparse layer stores only the two others of its four"
        )


@contextmanager
def _in_weight(layer: Layer, fault: Fault) -> Iterator[None]:
    """Inference mode lets it write to any tensor. The layer may have been moved or cast by the end."""
    stored: Any = layer._stored
    index, shift = layer._locate(fault.index)  # type: ignore[misc]
    with torch.inference_mode():
        original = stored().detach()[index].clone()
    try:
        with torch.inference_mode():
            change_bit(stored(), index, shift + fault.bit, fault.kind)
        yield
    finally:
        with torch.inference_mode():
            stored().detach()[index].copy_(original)


@contextmanager
def _intercepting(layer: Layer, interceptor: Callable[[Layer, Tensor], Any]) -> Iterator[None]:
    outer, vars(layer)["_interceptor"] = layer._interceptor, interceptor
    try:
        yield
    finally:
        vars(layer)["_interceptor"] = outer


@contextmanager
def inject(model: nn.Module, *faults: Fault) -> Iterator[None]:
    """Inside this block, a converted model runs with these faults. docs/guide/faults.md has the rules."""
    by_layer = defaultdict(list)
    for fault in faults:
        if not isinstance(fault, Fault):
            raise TypeError(
                f"inject takes each Fault as an argument, not a {type(fault).__name__}; write *faults"
            )
        _check_ahead(layer := _layer(model, fault), fault)
        by_layer[layer].append(fault)
    injections = {layer: _Injection(own, layer._interceptor) for layer, own in by_layer.items()}
    with ExitStack() as stack:
        for layer, own in by_layer.items():
            stack.enter_context(_intercepting(layer, injections[layer]))
            for fault in own:
                if fault.site == "weight":
                    stack.enter_context(_in_weight(layer, fault))
        yield
    if missed := [own[0] for layer, own in by_layer.items() if not injections[layer].has_run]:
        names = ", ".join(repr(fault.layer) for fault in missed)
        raise ValueError(
            f"{missed[0]} was never applied, since these layers did not run in the block: {names}"
        )


class _Elements(NamedTuple):
    """Of one site in one layer. An accumulator's last axis is the steps."""

    shape: Index
    bits: int


def _survey(model: nn.Module, example: Any, site: str) -> dict[Layer, _Elements]:
    """Of each layer that runs; if it runs twice, the elements that it has both times."""
    found: dict[Layer, _Elements] = {}

    @outside_graphs
    def note(layer: Layer, input: Tensor) -> Any:
        output = layer._compute(input, layer._op_on_accumulator)
        if site == "weight":
            shape, bits = layer._weight_shape, layer._weight_bits
        elif site == "accumulator":
            shape, bits = (*output.shape, layer._steps(input)), layer._sum_type(input).bits
        else:
            tensor = input if site == "input" else output
            shape, bits = tuple(tensor.shape), 8 * tensor.itemsize
        before = found.get(layer, _Elements(shape, bits))
        shape = tuple(map(min, shape, before.shape)) if len(shape) == len(before.shape) else (0,)
        found[layer] = _Elements(shape, min(bits, before.bits))
        return output

    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():  # so that no statistics move, and no random numbers are drawn
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for layer in _layers(model):
            stack.enter_context(_intercepting(layer, note))
        if isinstance(example, Mapping):
            model(**example)
        else:
            model(*example if isinstance(example, tuple) else (example,))
    return {layer: elements for layer, elements in found.items() if prod(elements.shape) and elements.bits}


def random_faults(
    model: nn.Module,
    example: Tensor | tuple[Any, ...] | Mapping[str, Any],
    count: int,
    site: str,
    *,
    kind: str = "flip",
    bits: int | Iterable[int] | None = None,
    seed: int = 0,
) -> list[Fault]:
    """`count` faults, each drawn evenly over that site's elements in all converted layers, and over `bits`.

    It runs the model once on `example`, which is its input, its arguments or its keyword arguments.
    """
    _check_choices(site, kind)
    if operator.index(count) < 0:
        raise ValueError(f"count must be 0 or more, not {count}")
    chosen = None if bits is None else [*map(operator.index, bits if isinstance(bits, Iterable) else [bits])]
    names, survey = _layers(model), _survey(model, example, site)
    if not survey:
        raise ValueError(
            f"no converted layer has a {site} when the model runs on this example; call convert first"
        )
    for layer, (_, width) in survey.items():
        if chosen is not None and not (chosen and min(chosen) >= 0 and max(chosen) < width):
            raise ValueError(
                f"the {site} of {names[layer]!r} has {width} bits, so bits must be some of 0 to {width - 1}, "
                f"not {chosen}"
            )
    generator, faults = random.Random(operator.index(seed)), list[Fault]()
    layers, totals = [*survey], [*accumulate(prod(elements.shape) for elements in survey.values())]
    while len(faults) < count:
        (layer,) = generator.choices(layers, cum_weights=totals)
        shape, width = survey[layer]
        index, bit = tuple(map(generator.randrange, shape)), generator.choice(chosen or range(width))
        if site == "accumulator":
            faults.append(Fault(names[layer], site, index[:-1], bit, kind, index[-1]))
        elif site != "weight" or layer._locate(index) is not None:
            faults.append(Fault(names[layer], site, index, bit, kind))
    return faults
