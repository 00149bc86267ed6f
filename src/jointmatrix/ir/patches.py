"""The operands and the attribute of `patches`: the view of an (n, h, w, c) array that has a row for each
place of a sliding window, and in it the window's elements in the order (r, s, c)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_COUNT = 2**31 - 2**16  # sizes are int32, and a last tile may reach past the end
SMALL_REACH = 14  # such a window's lines, or columns, each have a bit in half a word, with one to spare
# What the fields of a tensor map and of the instruction hold, in TMA's im2col mode.
BOX_CORNERS, BOX_STRIDES, PIXEL_OFFSETS = range(-128, 128), range(1, 9), range(256)


class Divisor(NamedTuple):
    """For x from 0 to 2**31, `x // value` is `x * factor >> shift` (Granlund and Montgomery, 1994)."""

    value: Any  # int32
    factor: Any  # uint32
    shift: Any  # uint32


class Windows(NamedTuple):
    """Run-time values, so that a new layer compiles nothing. Pairs are int32: down, and across."""

    height: Divisor  # the places of the window, down one image
    width: Divisor
    taps_across: Divisor
    channels: Divisor  # in one group
    size: tuple[Any, Any]  # of the view
    stride: tuple[Any, Any]
    dilation: tuple[Any, Any]
    start: tuple[Any, Any]  # the first window's corner
    overhang: tuple[Any, Any]  # the last window's corner, from the last pixel

    def flattened(self) -> list[Any]:
        return [x for field in self for x in field]

    @staticmethod
    def of(numbers: Sequence[Any]) -> Windows:
        """The reverse of `flattened`."""
        divisors = (Divisor(*numbers[i : i + 3]) for i in range(0, 12, 3))
        return Windows._make((*divisors, *zip(numbers[12::2], numbers[13::2])))


class WindowFacts(NamedTuple):
    """What is known at compile time."""

    run_bytes: int  # of neighbours in memory: a power of two, up to 128, that divides a group's channels
    fits_tma: bool  # its corners, strides and offsets are within the limits above
    is_small: bool  # it reaches at most `SMALL_REACH` pixels each way, and under 2**31 bytes
    fits_l1: bool  # the whole image does, as a few filters do
