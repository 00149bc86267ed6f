"""Runs a hook on a dense channels-last array, a 64-bit word at a time.

`repack` could do it too. But a masked layer waits for this kernel, so on a GPU it must be tiny.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.dtypes import uint64, unsigned
from jointmatrix.frontend.capture import Hook
from jointmatrix.ir import Options
from jointmatrix.language import Const, bitcast, cdiv, convert, group_id, parallel
from jointmatrix.language.private import aligned, unrolled
from jointmatrix.ops.conv.windows import Divisor, divide
from jointmatrix.ops.hooks import call_pure
from jointmatrix.runtime.kernel import Kernel, prepare

WORDS = 256  # of each half, for a work-group


def rewrite(
    target: Any, source: Any, hook: Any, sizes: Any, coordinates: Const, dtype: Const, bits: Const
) -> None:
    """The arrays are two halves of words, so that a lane has two loads in flight."""
    target, source, half = aligned(target, 1), aligned(source, 1), source.shape[1]

    def changed(word: Any, number: Any) -> Any:
        rest, channel = divide(number * (64 // dtype.bits), sizes[2])
        rest, across = divide(rest, sizes[1])
        outer, down = divide(rest, sizes[0])
        result = convert(0, uint64)
        for i in unrolled(64 // dtype.bits):
            x = bitcast(convert(word >> i * dtype.bits, bits), dtype)
            x = call_pure(hook, x, *(int(outer), int(channel) + i, int(down), int(across))[:coordinates])
            result |= convert(bitcast(convert(x, dtype), bits), uint64) << i * dtype.bits
        return result

    for lane in parallel(WORDS):
        at = group_id(0) * WORDS + lane
        if at < half:
            target[0, at], target[1, at] = changed(source[0, at], at), changed(source[1, at], half + at)


def prepare_rewrite(
    source: View, hook: Callable[..., Any], coordinates: int, lanes: int
) -> tuple[Launch | None, tuple[Divisor, ...]]:
    """`source` is (outer, down, across, channel): under 2**31 elements, whole words of channels, and halves
    that start on 16 bytes. The launch takes two addresses, the hook's values, and those of the sizes."""
    dtype, shape, _ = source.geometry
    half, sizes = prod(shape) * dtype.itemsize // 16, tuple(map(Divisor.of, shape[1:]))
    words = source._replace(geometry=Geometry.dense(uint64, (2, half)))
    kernel = Kernel(rewrite, Options(WORDS // lanes, unchecked=True))
    arguments = (
        words._replace(writable=True),
        words,
        Hook(hook),
        sizes,
        coordinates,
        dtype,
        unsigned(dtype.bits),
    )
    return prepare(kernel, cdiv(half, WORDS), *arguments), sizes
