"""Reads and checks the rows that a caller gives."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jointmatrix.arrays.libraries import as_view
from jointmatrix.dtypes import bit, int8, uint8
from jointmatrix.operands.packed import Packed
from jointmatrix.ops.search.kernels.scores import MAX_BITS
from jointmatrix.ops.search.rows import ELEMENT_BITS, Rows
from jointmatrix.ops.search.views import as_table, sliced, table
from jointmatrix.runtime.array import _on_host

_PACKED = "Packed"
_SAMPLED_ROWS, _TELLING_WIDTH = 16, 16  # so many packed bytes in a row are never all from -1 to 1


class Given(NamedTuple):
    rows: Rows
    kind: str  # how they hold their bits
    leading: tuple[int, ...]  # their number, or nothing for one row that is 1-D


def row_bits(name: str, dtype: object, shape: tuple[int, ...], one_row: bool = False) -> int:
    """The width of an array's rows. With `one_row`, it may be 1-D."""
    if str(dtype) not in ELEMENT_BITS:
        remedy = "x > 0 gives one bit for each element"
        if "int" in str(dtype):
            remedy = f"view it as unsigned if its bits are packed already, or else {remedy}"
        raise TypeError(
            f"{name} must hold booleans, or bits packed into unsigned words, but it holds {dtype}; {remedy}"
        )
    if len(shape) != 2 and not (one_row and len(shape) == 1):
        remedy = "one row is x[None]" if len(shape) == 1 else "reshape it"
        raise ValueError(f"{name} must have the shape (rows, width), not {shape}; {remedy}")
    return ELEMENT_BITS[str(dtype)] * shape[-1]


def read_rows(x: Any, name: str, is_distance: bool = False, one_row: bool = False) -> Given:
    """int8 is `packbits` less 128, which flips a bit of each byte. That changes no distance."""
    if isinstance(x, Packed):
        if x.dtype is not bit:
            raise TypeError(f"{name} must hold bits, but it is a Packed of {x.dtype}; use jm.pack(x, jm.bit)")
        if len(x.shape) not in (2, 2 - one_row) or x.axis != len(x.shape) - 1:
            raise ValueError(
                f"{name} must have the shape (rows, bits) and be packed along its rows, but it has the shape "
                f"{x.shape} and is packed along axis {x.axis}; pack a 2-D array with axis=-1"
            )
        return Given(Rows(as_table(x._view()), x.shape[-1]), _PACKED, x.shape[:-1])
    view = as_view(x, name)
    kind, shape = str(view.geometry.dtype), view.geometry.shape
    bits, view = row_bits(name, kind, shape, one_row), as_table(view)
    dtype, (count, width), (pitch, step) = view.geometry
    if dtype is int8 and is_distance:
        view = view._replace(geometry=view.geometry._replace(dtype=uint8))
    elif dtype.itemsize > 1 and (step == dtype.itemsize or width <= 1):
        view = table(view, uint8, count, bits // 8, pitch)
    return Given(Rows(view, bits), kind, shape[:-1])


def check_packed(x: Given, name: str, is_distance: bool) -> None:
    """int8 is also how people keep one bit, or one sign, in each element. The first rows tell."""
    if x.kind != "int8":
        return
    sample = _on_host(sliced(x.rows.view, 0, _SAMPLED_ROWS)).view(np.int8)
    if not len(sample) or sample.shape[1] < _TELLING_WIDTH:
        return
    low, high = sample.min(), sample.max()
    is_harmless = low >= 0 and (is_distance or high == 0)  # 0 and 1 differ in one bit either way
    if low >= -1 and high <= 1 and not is_harmless:
        raise ValueError(
            "int8 is read as eight bits in each element, as sentence-transformers packs them, but the first "
            f"rows of {name} hold only {low} to {high}; x > 0 gives one bit for each element"
        )


def check_kinds(names: tuple[str, str], kinds: tuple[str, str]) -> None:
    """A `Packed` of bits has its booleans in a known order. No other two kinds say how theirs correspond."""
    if kinds[0] == kinds[1] or set(kinds) == {"bool", _PACKED}:
        return
    if _PACKED in kinds:
        packed, plain = names if kinds[0] == _PACKED else names[::-1]
        remedy = f"if both have the lowest bit first, pass {packed}.data, or wrap {plain} in jm.Packed"
    elif "bool" in kinds:
        remedy = "pack the booleans as the other was packed, such as by numpy.packbits(x, axis=-1)"
    elif "int8" in kinds:
        remedy = (
            "x.view(numpy.uint8) ^ 128 gives the bits of sentence-transformers' 'binary', which is "
            "packbits minus 128; leave out the ^ 128 for packed bytes that were only cast to int8"
        )
    else:
        remedy = "if their bytes are in one order, view both as uint8"
    first, second = (f"{name} {'is a' if x == _PACKED else 'holds'} {x}" for name, x in zip(names, kinds))
    raise TypeError(f"{first} but {second}, and their bit orders may differ; {remedy}")


def check_widths(names: tuple[str, str], bits: int, other_bits: int) -> None:
    if bits != other_bits:
        raise ValueError(
            f"all rows must be equally wide, but those of {names[0]} have {bits:,} bits and those of "
            f"{names[1]} have {other_bits:,}"
        )
    if bits > MAX_BITS:
        raise ValueError(f"a row may have at most {MAX_BITS:,} bits, but these have {bits:,}")
