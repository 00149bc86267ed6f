"""Runs a function of the kernel language for each index of a shape, on its arrays' device."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType
from jointmatrix.ir import Options
from jointmatrix.language import atomic_min, cdiv, group_id, parallel
from jointmatrix.runtime.array import allocator, to_device
from jointmatrix.runtime.kernel import Kernel

Index = tuple[Any, ...]
_TURNS = 2048  # for each work-group


def _each(like: Any, shape: Index, count: Any, body: Any) -> None:
    start = group_id(0) * _TURNS
    for turn in parallel(min(_TURNS, count - start)):
        rest, index = start + turn, ()
        for size in reversed(shape[1:]):
            rest, last = divmod(rest, size)
            index = (last, *index)  # type: ignore[assignment]
        body((rest, *index), start + turn)


_EACH = Kernel(_each, Options(subgroups=4))


def _run(like: View, shape: Index, body: Callable[[Index, Any], None]) -> None:
    """`like` comes first, so the launch goes on its library's stream."""
    _EACH[cdiv(prod(shape), _TURNS)](like, shape, prod(shape), body)


def for_each(like: View, shape: Index, body: Callable[[Index], None]) -> None:
    _run(like, shape, lambda index, number: body(index))


def computed(like: View, shape: Index, dtype: DType, element: Callable[[Index], Any]) -> Any:
    """A new array of `like`'s library, which holds `element(index)`."""
    result = allocator(shape, dtype, like)()[0]
    view = as_view(result, "the result")

    def write(index: Index, number: Any) -> None:
        view[index] = element(index)  # type: ignore[index]

    _run(like, shape, write)
    return like.library.adopt(result, like)


def first_where(like: View, shape: Index, test: Callable[[Index], Any]) -> Index | None:
    """The lowest index that passes the test. It waits for the device."""
    first = to_device(np.array([prod(shape)]), like.device)

    def look(index: Index, number: Any) -> None:
        if test(index):
            atomic_min(first, 0, number)

    _run(like, shape, look)
    number = to_device(first, "cpu")[0]
    return None if number == prod(shape) else tuple(map(int, np.unravel_index(number, shape)))


def transposed(array: Any) -> Any:
    """With its axes reversed. PyTorch keeps `.T` for two axes."""
    return array.permute(*reversed(range(array.ndim))) if hasattr(array, "permute") else array.T
