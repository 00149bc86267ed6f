"""Bits and 4-bit values in bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jointmatrix.dtypes import DType, bit

Elements = NDArray[Any]


def packed(x: Elements, dtype: DType, axis: int) -> Elements:
    x = np.moveaxis(x, axis, -1).view(np.uint8)
    bits = np.unpackbits(x[..., None], -1, dtype.bits, "little").reshape(len(x), -1)
    return np.moveaxis(np.packbits(bits, -1, "little"), -1, axis)


def unpacked(x: Elements, dtype: DType, axis: int) -> Elements:
    """Wider types stay as they are."""
    if dtype.per_byte == 1:
        return x
    x = np.moveaxis(x, axis, -1)
    tops = x[..., None] << np.arange(8 - dtype.bits, -1, -dtype.bits).astype(np.uint8)
    values: Elements = tops.view(dtype.numpy) >> 8 - dtype.bits
    return np.moveaxis(values.reshape(*x.shape[:-1], -1), -1, axis)


def counts(a: Elements, b: Elements, c: Elements, op: str) -> Elements:
    """`c` plus the population count of `a op b`. float32 holds the counts exactly."""
    x, y = unpacked(a, bit, 1).astype(np.float32), unpacked(b, bit, 0).astype(np.float32)
    total = x @ y if op == "and" else x @ (1 - y) + (1 - x) @ y
    return np.asarray(c + total.astype(c.dtype))
