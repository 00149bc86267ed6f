"""Quantised integer weights times a few vectors, on the CPU, where a tile of widened weights would cost more
to write and read than to multiply.

A weight's row is taken as 32-bit words, one run of them for each scale. Each place within the words meets its
own strided part of the vector, so nothing is unpacked.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.compiler.language import Const, apply, bitcast, cdiv, convert, fill, fma, load, reduce, store
from jointmatrix.compiler.tiles import tiles
from jointmatrix.dtypes import DType, float32, uint32
from jointmatrix.ops.matmul.problem import Problem
from jointmatrix.ops.matmul.scaled.config import Stored
from jointmatrix.ops.matmul.scaled.kernel import Factor
from jointmatrix.ops.matmul.tiles import finish

_MOST_VECTORS = 8
_RUN = 128  # weights, where one scale serves the whole row
_MOST_SIDE = 256
_OUTPUTS = 64  # of a tile


class Config(NamedTuple):
    dtype: DType  # of the weights
    shape: tuple[int, int]  # the most runs in a row, and the words in a run
    block_rows: int


def choose(weights: Stored, x: Stored, problem: Problem) -> Config | None:
    """None if the product is not of this kind. `problem` has the weights on the left."""
    run, zeros = weights.block[1] or _RUN, weights.zeros
    words = run * weights.dtype.bits // 32
    is_plain = (
        weights.dtype.is_integer and not weights.sparse and not x.scales and problem.a_type.name != "tf32"
    )
    has_byte_zeros = zeros is None or (zeros.is_integer and zeros.bits == 8)
    fits = run % 64 == problem.k % run == 0 and max(problem.k // run, words) <= _MOST_SIDE
    if not (is_plain and has_byte_zeros and fits and problem.sum_type is float32):
        return None
    shape = cdiv(problem.k // run, 8) * 8, words
    is_thin = problem.batches == 1 and problem.n <= _MOST_VECTORS
    return Config(weights.dtype, shape, weights.block[0] or problem.m) if is_thin else None


def as_words(weights: Factor, data: View, x: View, config: Config) -> tuple[Factor, View]:
    """The weights as (output, run, word), and x as (vector, place, run, word)."""
    words, places = config.shape[1], 32 // config.dtype.bits
    (outputs, _), (pitch, _) = data.geometry.shape[-2:], data.geometry.strides[-2:]
    (vectors, k), (down, across) = x.geometry.shape[-2:], x.geometry.strides[-2:]
    runs = k // (words * places)

    stored = data._replace(geometry=Geometry(uint32, (outputs, runs, words), (pitch, 4 * words, 4)))
    strides = down, across, words * places * across, places * across
    parts = x._replace(geometry=Geometry(x.geometry.dtype, (vectors, places, runs, words), strides))
    return Factor(stored, weights.scales, weights.zeros), parts


# The rest is in the kernel language.


def _dot(word: Any, scale: Any, zero: Any, xs: Any, dtype: DType) -> Any:
    """A field in a float32's fraction, under the exponent that gives it the weight 1, is that power of two
    plus the field. Subtracting the power and the zero is exact."""
    bits, count = dtype.bits, 16 // dtype.bits
    mask, offset = (1 << bits) - 1, 1 << bits - 1 if dtype.kind == "int" else 0
    word ^= 0xFFFFFFFF // mask * offset
    sums: list[Any] = []
    for half, fields in enumerate((word, word >> 16)):
        for i in list(range(count)):
            power = 23 - i * bits
            biased = bitcast(fields & mask << i * bits | 127 + power << 23, float32)
            weight, x = biased - (zero + float(2**power + offset)), xs[half * count + i]
            sums = [*sums[:half], fma(weight, x, sums[half]) if i else weight * x]
    return (sums[0] + sums[1]) * scale


def _row_sum(w: Factor, row: Any, xs: Any, config: Config) -> Any:
    block, last = row // config.block_rows, w.scales.shape[1] - 1

    def dot(word: Any, *others: Any) -> Any:
        run = min(others[-2], last)
        zero = 0.0 if w.zeros is None else convert(w.zeros[block, run], float32)
        return _dot(word, convert(w.scales[block, run], float32), zero, others, config.dtype)

    sums = apply(dot, load(w.data[row], (0, 0), config.shape), *xs, coords=True)
    return reduce(reduce(sums, "sum", 0), "sum", 1)


def _with_element(m: Any, place: Any, element: Any) -> Any:
    return apply(lambda old, new, i, j: new if j == place else old, m, element, coords=True)


def gemv(w: Factor, x: Any, d: Any, tail: Any, config: Const) -> None:
    batch, places = (0,) * (d.ndim - 2), 32 // config.dtype.bits
    for vector in range(x.shape[0]):
        xs = [load(x[vector, i], (0, 0), config.shape, dtype=float32) + 0.0 for i in range(places)]
        for (first,) in tiles(w.data.shape[:1], (_OUTPUTS,)):
            sums = fill(0, (1, _OUTPUTS), float32)
            for row in range(first, min(first + _OUTPUTS, w.data.shape[0])):
                sums = _with_element(sums, row - first, _row_sum(w, row, xs, config))
            store(d[batch], (first, vector), finish(sums.T, d, batch, first, vector, tail))
