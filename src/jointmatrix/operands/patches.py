"""`jm.Patches`: the matrix that im2col would make of an image, without the copy."""

from __future__ import annotations

import operator
from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.frontend.capture import Known
from jointmatrix.ir.patches import (
    BOX_CORNERS,
    BOX_STRIDES,
    MAX_COUNT,
    PIXEL_OFFSETS,
    SMALL_REACH,
    Divisor,
    WindowFacts,
    Windows,
)
from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.language.patches import PatchesArray

Pair = tuple[int, int]  # down, then across
_L1_BYTES = 32 << 10  # of what shared memory leaves


class _Axis(NamedTuple):
    """How the window slides along one axis of the image."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int  # the padding
    places: int

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.taps - 1) * self.dilation

    @property
    def last(self) -> int:
        """Where the last window starts."""
        return (self.places - 1) * self.stride - self.before


class Patches:
    """A read-only view of `x`, which is (n, h, w, c), for a kernel to `load` from.

    It has a row for each place (n, p, q) of a sliding window, and a column for each (r, s, c) within it.
    The padding reads as zeros. With `groups`, a first axis picks an equal share of the channels.
    """

    __module__ = "jointmatrix"
    __slots__ = ("_groups", "_image", "_sliding")

    def __init__(
        self,
        x: Any,
        window: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair | tuple[Pair, Pair] = 0,
        dilation: int | Pair = 1,
        groups: int | None = None,
    ) -> None:
        sides = padding if isinstance(padding, tuple | list) and len(padding) == 2 else (padding, padding)
        margins = tuple(as_pair(side, "padding", -MAX_COUNT) for side in sides)
        steps = as_pair(window, "window", 1), as_pair(stride, "stride", 1), as_pair(dilation, "dilation", 1)
        self._image, self._sliding = x, tuple(zip(*steps, margins))
        self._groups = None if groups is None else operator.index(groups)
        self._parts()

    @property
    def out(self) -> Pair:
        """The places of the window down an image, and across it."""
        windows = self._parts()[1]
        return int(windows.height.value), int(windows.width.value)

    @property
    def shape(self) -> tuple[int, ...]:
        size = tuple(map(int, self._parts()[1].size))
        return size if self._groups is None else (self._groups, *size)

    def __repr__(self) -> str:
        return f"jm.Patches(shape={self.shape}, out={self.out})"

    def _parts(self) -> tuple[View, Windows, WindowFacts]:
        """They are found each time, since some libraries' arrays can change their shape."""
        view = self._image if isinstance(self._image, View) else as_view(self._image, "x")
        groups = 1 if self._groups is None else self._groups
        geometry, windows, facts = _describe(view.geometry, self._sliding, groups)
        return view._replace(geometry=geometry), windows, facts

    def _in_kernel(self) -> PatchesArray:
        image, windows, facts = self._parts()
        return PatchesArray(image, windows, Known(facts), self._groups, Known(0), Known(False))  # type: ignore[arg-type]


def as_pair(value: Any, name: str, least: int) -> Pair:
    if type(value) is int and value >= least:
        return value, value
    if type(value) is tuple and len(value) == 2:  # as a layer has it, at each call
        down, across = value
        if type(down) is int and type(across) is int and down >= least and across >= least:
            return value
    try:
        numbers = [*map(operator.index, value if isinstance(value, tuple | list) else [value])]
    except TypeError:
        raise TypeError(f"{name} must be an integer or a pair of integers, not {value!r}") from None
    if len(numbers) not in (1, 2) or min(numbers) < least:
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    return numbers[0], numbers[-1]


def _axis(size: int, taps: int, stride: int, dilation: int, padding: Pair) -> _Axis:
    span, padded = (taps - 1) * dilation + 1, size + sum(padding)
    if span > padded:
        raise ValueError(
            f"a window that spans {span} pixels does not fit in {size} with the padding {padding}"
        )
    _check_count(size + sum(map(abs, padding)), "rows or columns in the padded image")
    places = (padded - span) // stride + 1
    # A stride or dilation that is never taken may be any number. As 1 it is within every limit.
    return _Axis(size, taps, stride if places > 1 else 1, dilation if taps > 1 else 1, padding[0], places)


def _check_count(count: int, what: str) -> None:
    if count > MAX_COUNT:
        raise ValueError(f"jm.Patches takes at most {MAX_COUNT:,} {what}, not {count:,}; split the array")


def _with_wider_pixels(image: Geometry, across: _Axis) -> tuple[Geometry, _Axis]:
    """Neighbouring pixels that every window takes together are one pixel, with a longer run of channels."""
    dtype, (n, h, w, c), (*outer, pixel, channel) = image
    count = gcd(across.taps, across.stride if across.places > 1 else 0, across.before)
    touch = pixel == c * dtype.itemsize and (c == 1 or channel == dtype.itemsize)
    if across.dilation > 1 or not touch or (w % count and across.last + across.taps > w - w % count):
        return image, across
    stride = max(1, across.stride // count)
    wider = _Axis(w // count, across.taps // count, stride, 1, across.before // count, across.places)
    return Geometry(dtype, (n, h, w // count, c * count), (*outer, pixel * count, dtype.itemsize)), wider


def _divisor(value: int) -> Divisor:
    shift = 31 + (max(value, 1) - 1).bit_length()
    return Divisor(np.int32(value), np.uint32(-(2**shift // -max(value, 1))), np.uint32(shift))


@lru_cache(maxsize=1024)
def _describe(image: Geometry, sliding: Any, groups: int) -> tuple[Geometry, Windows, WindowFacts]:
    if len(image.shape) != 4:
        raise ValueError(f"x must have shape (n, h, w, c), not {image.shape}")
    if groups < 1 or image.shape[3] % groups:
        raise ValueError(f"groups must divide the {image.shape[3]} channels of x, but is {groups}")
    down, across = (_axis(size, *steps) for size, steps in zip(image.shape[1:3], sliding))
    if groups == 1:
        image, across = _with_wider_pixels(image, across)
    axes, channels, itemsize = (down, across), image.shape[3] // groups, image.dtype.itemsize
    size = image.shape[0] * down.places * across.places, down.taps * across.taps * channels
    _check_count(max(*size, down.places * across.places, image.shape[3]), "rows, columns or channels")

    start, overhang = [-x.before for x in axes], [x.last - (x.size - 1) for x in axes]
    pairs = size, [x.stride for x in axes], [x.dilation for x in axes], start, overhang
    divisors = map(_divisor, (down.places, across.places, across.taps, channels))
    windows = Windows._make((*divisors, *(tuple(map(np.int32, pair)) for pair in pairs)))

    extents = down.reach, across.reach, image.shape[3]
    facts = WindowFacts(
        gcd(channels * itemsize, PANEL_BYTES) if image.strides[3] == itemsize else itemsize,
        all(x in BOX_CORNERS for x in start + overhang)
        and all(x.stride in BOX_STRIDES and x.reach in PIXEL_OFFSETS for x in axes),
        max(extents[:2]) <= SMALL_REACH
        and sum(count * abs(stride) for count, stride in zip(extents, image.strides[1:])) < 2**31,
        prod(image.shape) * itemsize <= _L1_BYTES,
    )
    return image, windows, facts
