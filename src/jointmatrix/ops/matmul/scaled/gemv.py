"""Quantised integer weights times a few vectors, on the CPU, where a tile of widened weights would cost more
to write and read than to multiply.

A weight's row is taken as 32-bit words, one run of them for each scale. Each place within the words meets its
own strided part of the vector, so nothing is unpacked.
"""

from __future__ import annotations

from math import gcd
from typing import Any, NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.cpu import isa
from jointmatrix.dtypes import DType, float32, tf32, uint32
from jointmatrix.language import Const, apply, bitcast, convert, fill, fma, load, reduce, store, tiles
from jointmatrix.ops.matmul.problem import Problem
from jointmatrix.ops.matmul.scaled.config import Stored
from jointmatrix.ops.matmul.scaled.kernel import Factor
from jointmatrix.ops.matmul.tiles import batch_index, finish

_MOST_VECTORS = 4
_LEAST_RUN, _RUN = 32, 128
_MOST_RUNS, _MOST_TURNS = 4, 256
_OUTPUTS = 64  # of a tile


class Config(NamedTuple):
    dtype: DType  # of the weights
    run: int  # the weights in a run
    runs: int  # that are summed in one turn
    turns: int  # of a row
    block_rows: int
    width: int | None  # of a block
    copies: bool  # a row's words first. That pays where each read's bounds check serves few of them.


def choose(weights: Stored, x: Stored, problem: Problem) -> Config | None:
    """None if the product is not of this kind. `problem` has the weights on the left."""
    (height, width), zeros = weights.block, weights.zeros
    run = gcd(width or _RUN, _RUN, problem.k)
    runs = gcd(problem.k // run, _MOST_RUNS)
    turns = problem.k // (run * runs)
    is_plain = weights.dtype.is_integer and not weights.sparse and not x.scales and problem.a_type is not tf32
    has_byte_zeros = zeros is None or (zeros.is_integer and zeros.bits == 8)
    fits = run >= _LEAST_RUN and turns <= _MOST_TURNS and problem.batches * problem.n <= _MOST_VECTORS
    if not (is_plain and has_byte_zeros and fits and problem.sum_type is float32):
        return None
    copies = min(isa.selected().vector_bytes, run * weights.dtype.bits // 8) < 64
    return Config(weights.dtype, run, runs, turns, height or problem.m, width, copies)


def as_words(weights: Factor, data: View, x: View, config: Config) -> tuple[Factor, View]:
    """The weights as (output, run, turn, word), and x as (*batch, vector, run, place, turn, word)."""
    places = 32 // config.dtype.bits
    words = config.run // places
    outputs, pitch = data.geometry.shape[-2], data.geometry.strides[-2]
    stored = Geometry(
        uint32, (outputs, config.runs, config.turns, words), (pitch, 4 * words, 4 * words * config.runs, 4)
    )

    dtype, (*vectors, _), (*down, across) = x.geometry
    steps = config.run, 1, config.runs * config.run, places
    parts = Geometry(
        dtype,
        (*vectors, config.runs, places, config.turns, words),
        (*down, *(step * across for step in steps)),
    )
    return weights._replace(data=data._replace(geometry=stored)), x._replace(geometry=parts)


# The rest is in the kernel language.


def _dot(word: Any, zero: Any, xs: Any, dtype: DType) -> Any:
    """A field in a float32's fraction, under the exponent that gives it the weight 1, is that power of two
    plus the field. Subtracting the power and the zero is exact."""
    bits, count = dtype.bits, 16 // dtype.bits
    mask, offset = (1 << bits) - 1, 1 << bits - 1 if dtype.kind == "int" else 0
    total: Any = None
    for half, fields in enumerate((word, word >> 16)):
        for i in list(range(count)):
            power = 23 - i * bits
            biased = bitcast(fields & mask << i * bits ^ (127 + power << 23 | offset << i * bits), float32)
            weight, x = biased - (zero + float(2**power + offset)), xs[half * count + i]
            total = weight * x if total is None else fma(weight, x, total)
    return total


def _row_sum(w: Factor, row: Any, xs: Any, config: Config) -> Any:
    words, places, block = w.data[row], 32 // config.dtype.bits, row // config.block_rows
    scales, zeros = w.scales[block], None if w.zeros is None else w.zeros[block]
    copied = [load(words[i], (0, 0), xs[0].shape) for i in range(config.runs)] if config.copies else []

    def dot(*others: Any) -> Any:
        turn, column = others[-2:]
        total: Any = None
        for i in list(range(config.runs)):
            group = (turn * config.runs + i) * config.run // config.width if config.width else 0
            word = others[len(xs) + i] if config.copies else words[i, turn, column]
            zero = 0.0 if zeros is None else convert(zeros[group], float32)
            sums, scale = (
                _dot(word, zero, others[i * places :], config.dtype),
                convert(scales[group], float32),
            )
            total = sums * scale if total is None else fma(sums, scale, total)
        return total

    return reduce(reduce(apply(dot, *xs, *copied, coords=True), "sum", 0), "sum", 1)


def _with_element(m: Any, place: Any, element: Any) -> Any:
    return apply(lambda old, new, i, j: new if j == place else old, m, element, coords=True)


def gemv(w: Factor, x: Any, d: Any, tail: Any, config: Const) -> None:
    outputs, places = w.data.shape[0], 32 // config.dtype.bits
    shape = config.turns, config.run // places
    for corner in tiles((*d.shape[:-2], d.shape[-1], outputs), (_OUTPUTS,)):
        batch, vector, first = corner[:-2], corner[-2], corner[-1]
        parts = x[(*batch_index(x, batch), vector)]
        windows = [load(parts[i // places, i % places], (0, 0), shape) for i in range(config.runs * places)]
        xs = [convert(m, float32) + 0.0 for m in windows]  # the sum makes a copy, once for all rows
        sums = fill(0, (1, _OUTPUTS), float32)
        for row in range(first, min(first + _OUTPUTS, outputs)):
            sums = _with_element(sums, row - first, _row_sum(w, row, xs, config))
        store(d[batch], (first, vector), finish(sums.T, d, batch, first, vector, tail))
