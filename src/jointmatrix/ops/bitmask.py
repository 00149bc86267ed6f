"""`jm.BitMask`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jointmatrix.arrays.libraries import LIBRARIES, find_view
from jointmatrix.dtypes import DType, bit, boolean, find_dtype, int64, unsigned, wrap
from jointmatrix.frontend import arrays, scalars
from jointmatrix.frontend.tracing import intrinsic
from jointmatrix.runtime.array import to_device

_PARTS = ("clear", "set", "flip")


@dataclass(frozen=True, eq=False)
class BitMask:
    """A hook that changes each element's bits to `((bits & ~clear) | set) ^ flip`.

    Each part is an integer, or an array of integers that broadcasts to the hook's tensor. A negative mask
    is read as two's complement. docs/guide/bits.md has each type's bits.
    """

    clear: Any = 0
    set: Any = 0
    flip: Any = 0
    _function: Callable[..., Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in _PARTS:
            object.__setattr__(self, name, _integers(getattr(self, name), name))
        # As int64, all numbers share one compiled kernel. `check` refuses those that do not fit.
        masks = [wrap(x, int64) if type(x) is int else x for x in (self.clear, self.set, self.flip)]
        function = _masked if all(type(x) is int for x in masks) else _masked_at
        object.__setattr__(self, "_function", partial(function, *masks))


def _integers(mask: Any, name: str) -> Any:
    dtype = find_dtype(mask.dtype) if getattr(mask, "ndim", 0) else None
    if type(mask) is int or (dtype is not None and dtype.is_integer):
        return mask  # with no address taken, so that PyTorch can trace it
    view = find_view(mask)
    if view is None and hasattr(mask, "__index__"):
        return +operator.index(mask)
    if view is None or not view.geometry.dtype.is_integer:
        what = f"an array of {view.geometry.dtype}" if view else type(mask).__name__
        raise TypeError(
            f"BitMask's {name} must be an integer or an array of integers, not {what}; "
            "write bit i of the element as 1 << i"
        )
    return mask


@intrinsic
def _masked(clear: Any, set: Any, flip: Any, x: Any) -> Any:
    dtype = x.type.dtype
    word, binary = boolean if dtype is bit else unsigned(dtype.bits), scalars.binary
    clear, set, flip = (scalars.convert(mask, word) for mask in (clear, set, flip))
    recast = scalars.convert if dtype is bit else scalars.bitcast
    kept = binary("and", recast(x, word), scalars.unary("invert", clear))
    return recast(binary("xor", binary("or", kept, set), flip), dtype)


@intrinsic
def _masked_at(clear: Any, set: Any, flip: Any, x: Any, *at: Any) -> Any:
    def element(mask: Any) -> Any:
        if not arrays.is_array(mask):
            return mask
        lasts = [scalars.binary("sub", size, 1) for size in arrays.shape(mask)]
        indices = ((0,) * len(lasts) + at)[len(at) :]  # as many as it has axes, from the last
        return arrays.get(mask, tuple(map(partial(scalars.binary, "min"), indices, lasts)))

    return _masked(element(clear), element(set), element(flip), x)


def as_function(hook: Any) -> Any:
    """A hook as the compiler takes it."""
    return hook._function if type(hook) is BitMask else hook


def is_its_function(hook: Any) -> bool:
    return type(hook) is partial and hook.func in (_masked, _masked_at)


def identify(hook: Any, array_type: type) -> tuple[Hashable, list[int]]:
    """For a `BitMask` of integers and arrays of that type: a key for all that `check` and the compiler read
    from it, short of the arrays' elements; and its run-time values. The key is None for any other hook."""
    if type(hook) is not BitMask:
        return None, []
    key: Hashable
    keys, values = [], []
    for mask in hook.clear, hook.set, hook.flip:
        if type(mask) is int:
            value, key = wrap(mask, int64), -(_width(mask) // -8)  # its bytes
        elif type(mask) is array_type and (library := LIBRARIES.get(array_type)):
            value, key = library.identify(mask)
        else:
            key = None
        if key is None:
            return None, []
        keys.append(key)
        values.append(value)
    return tuple(keys), values


def _width(value: int) -> int:
    return max(value.bit_length(), 1) if value >= 0 else (~value).bit_length() + 1


def is_settled(hook: Any, dtype: DType) -> bool:
    """Whether `check` reads no array's elements."""
    views = (find_view(getattr(hook, part)) for part in _PARTS if type(hook) is BitMask)
    return all(view is None or view.geometry.dtype.bits <= dtype.bits for view in views)


def check(hook: Any, name: str, dtype: DType, shape: tuple[int, ...]) -> None:
    """Refuses a `BitMask` that does not fit the tensor; any other hook passes."""
    for part in _PARTS if type(hook) is BitMask else ():
        mask = getattr(hook, part)
        extremes = [mask]
        if type(mask) is not int and (view := find_view(mask)):
            kind, sizes, _ = view.geometry
            if len(sizes) > len(shape) or any(x not in (1, y) for x, y in zip(sizes[::-1], shape[::-1])):
                raise ValueError(
                    f"{name}'s mask `{part}` has shape {sizes}, which does not broadcast to {shape}; "
                    "give each of its axes that length, or 1"
                )
            extremes = []
            if kind.bits > dtype.bits and 0 not in sizes:
                values = to_device(mask, "cpu")
                extremes = [int(values.max()), int(values.min())]
        for value in extremes:
            if (width := _width(value)) > dtype.bits:
                shown = f"{value:#x}" if width <= 128 else "a value"
                raise ValueError(
                    f"{name}'s mask `{part}` has {shown}, which needs {width} bits, but {dtype} has "
                    f"{dtype.bits}; a mask covers one element, so keep it within {(1 << dtype.bits) - 1:#x}"
                )
