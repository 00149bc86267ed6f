"""In the kernel language: where in the (n, h, w, c) input a row and a column of the product lie."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jointmatrix.dtypes import int32, uint32, uint64
from jointmatrix.language import convert
from jointmatrix.ops.conv.shapes import Shapes


class Divisor(NamedTuple):
    """Divides numbers below 2**31 with a product and a shift (Granlund and Montgomery, 1994)."""

    value: Any
    factor: Any
    shift: Any

    @staticmethod
    def of(value: int) -> Divisor:
        shift = 31 + (max(value, 1) - 1).bit_length()
        return Divisor(np.int32(value), np.uint32(-(2**shift // -max(value, 1))), np.uint32(shift))


class Windows(NamedTuple):
    """The sizes as a kernel takes them: int32 values of run time, so that a new layer compiles nothing."""

    height: Divisor  # of the output
    width: Divisor
    taps_across: Divisor
    channels: Divisor  # in one group
    depth: Any
    stride: Any
    dilation: Any
    start: Any  # the first window's corner
    overhang: Any  # the last window's corner, from the last pixel

    @staticmethod
    def of(shapes: Shapes) -> Windows:
        divisors = map(Divisor.of, (*shapes.out, shapes.taps[1], shapes.channels))
        pairs = shapes.stride, shapes.dilation, np.negative(shapes.before), overhang(shapes)
        numbers = (tuple(map(np.int32, pair)) for pair in pairs)
        return Windows._make((*divisors, np.int32(shapes.depth), *numbers))


def overhang(shapes: Shapes) -> tuple[int, ...]:
    return tuple(after - reach for after, reach in zip(shapes.after, shapes.reach))


def divide(x: Any, by: Divisor) -> tuple[Any, Any]:
    x = convert(x, int32)
    quotient = convert((convert(convert(x, uint32), uint64) * by.factor) >> (by.shift & 63), int32)
    return quotient, x - quotient * by.value


def output_pixel(windows: Windows, row: Any) -> tuple[Any, Any, Any]:
    """(n, p, q)."""
    line, q = divide(row, windows.width)
    n, p = divide(line, windows.height)
    return n, p, q


def window_corner(windows: Windows, row: Any) -> tuple[Any, ...]:
    """Past the last row, the image is outside the input."""
    n, p, q = output_pixel(windows, row)
    return n, p * windows.stride[0] + windows.start[0], q * windows.stride[1] + windows.start[1], 0


def tap_offset(windows: Windows, tap: Any) -> tuple[Any, Any]:
    r, s = divide(tap, windows.taps_across)
    return r * windows.dilation[0], s * windows.dilation[1]


def within_window(windows: Windows, group: Any, k: Any) -> tuple[Any, ...]:
    """Past the last column, the channel is outside the input."""
    tap, channel = divide(k, windows.channels)
    channel += convert(group, int32) * windows.channels.value
    return 0, *tap_offset(windows, tap), channel if convert(k, int32) < windows.depth else -1
