"""Philox-4x32-10, of Salmon, Moraes, Dror and Shaw (2011), in the kernel language."""

from __future__ import annotations

from typing import Any

from jointmatrix.dtypes import uint32, uint64
from jointmatrix.language.matrices import convert

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def halves(x: Any) -> Any:
    """The low and the high word of a uint64."""
    return convert(x, uint32), convert(x >> 32, uint32)


def philox(counter: Any, key: Any) -> Any:
    """Four uint32 from four and two."""
    (a, b, c, d), (first, second) = counter, key
    for _ in list(range(ROUNDS)):
        low_a, high_a = halves(convert(a, uint64) * MULTIPLIERS[0])
        low_c, high_c = halves(convert(c, uint64) * MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
        first, second = first + KEY_STEPS[0], second + KEY_STEPS[1]
    return a, b, c, d


def first_word(seed: Any, counter: Any) -> Any:
    zero = convert(0, uint32)
    return philox((*halves(counter), zero, zero), halves(seed))[0]
