"""A search makes many launches on parts of a few arrays. These make the parts, and make each launch cheap."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.dtypes import DType
from jointmatrix.language.packed import PackedArray
from jointmatrix.ops.caches import keep
from jointmatrix.runtime.kernel import Kernel, prepare
from jointmatrix.runtime.places import place_of
from jointmatrix.runtime.streams import submit

Made = tuple[Launch, list[View | float]]  # a launch and its arguments
Argument = View | PackedArray | float | tuple[Any, ...] | None  # a tuple holds more of them

_launches: dict[Hashable, Launch | None] = {}
_record: ContextVar[deque[Made] | None] = ContextVar("record", default=None)


@contextmanager
def recording(count: int) -> Iterator[deque[Made]]:
    """The last `count` launches of the block."""
    made: deque[Made] = deque(maxlen=count)
    token = _record.set(made)
    try:
        yield made
    finally:
        _record.reset(token)


def _flattened(args: Iterable[Argument], found: list[View | float | None]) -> list[View | float | None]:
    for x in args:
        if isinstance(x, PackedArray):
            _flattened((x.data, x.length), found)  # type: ignore[arg-type]
        elif isinstance(x, View) or not isinstance(x, tuple):
            found.append(x)
        else:
            _flattened(x, found)
    return found


def launch(function: Callable[..., None], grid: Any, *args: Argument, config: Any) -> None:
    """Runs `function(*args, config)` as a kernel with `config.options`."""
    values = _flattened(args, [])
    views = [x for x in values if isinstance(x, View)]
    key: Any = (
        function,
        grid,
        config,
        place_of(views),
        *[x.geometry if isinstance(x, View) else type(x) for x in values],
    )
    prepared = _launches.get(key)
    if prepared is None:
        prepared = prepare(Kernel(function, config.options), grid, *args, config)
        keep(_launches, key, prepared)
    if prepared:
        given = [x for x in values if x is not None]
        submit(prepared, [x.address if isinstance(x, View) else x for x in given], views)
        if (made := _record.get()) is not None:
            made.append((prepared, given))


def table(memory: View, dtype: DType, rows: int, cols: int, pitch: int, offset: int = 0) -> View:
    """A 2-D array at `offset` bytes into another, whose rows are `pitch` bytes apart."""
    return View(memory.address + offset, Geometry(dtype, (rows, cols), (pitch, dtype.itemsize)), *memory[2:])


def rows_of(array: View, start: int, count: int) -> View:
    """`array[start : start + count]`."""
    dtype, (rows, cols), strides = array.geometry
    geometry = Geometry(dtype, (min(count, rows - start), cols), strides)
    return View(array.address + start * strides[0], geometry, *array[2:])


def retyped(array: View, dtype: DType) -> View:
    """The same contiguous rows as another type."""
    old, (rows, cols), (pitch, _) = array.geometry
    return table(array, dtype, rows, cols * old.itemsize // dtype.itemsize, pitch)


def as_table(array: View) -> View:
    """A 1-D array as one row, and a 2-D array as it is."""
    dtype, shape, strides = array.geometry
    return array if len(shape) == 2 else array._replace(geometry=Geometry(dtype, (1, *shape), (0, *strides)))


def as_list(array: View) -> View:
    """The elements of a dense array."""
    return array._replace(geometry=Geometry.dense(array.geometry.dtype, (prod(array.geometry.shape),)))
