"""Quantised integer weights times a few vectors, on the CPU, where a tile of widened weights would cost more
to write and read than to multiply.

A weight's row is taken as 32-bit words, one run of them for each scale. Each place within the words meets its
own strided part of the vector, so nothing is unpacked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jointmatrix.dtypes import DType, float32
from jointmatrix.language import (
    Array,
    Const,
    Matrix,
    Scalar,
    apply,
    bitcast,
    convert,
    fill,
    fma,
    load,
    reduce,
    store,
    tiles,
)
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue, batch_index, finish
from jointmatrix.ops.matmul.kernels.scaled import Factor

_OUTPUTS = 64  # of a tile


class Config(NamedTuple):
    dtype: DType  # of the weights
    run: int  # the weights in a run
    runs: int  # that are summed in one turn
    turns: int  # of a row
    block_rows: int
    width: int | None  # of a block


def _dot(word: Scalar, zero: Scalar, xs: Sequence[Scalar], dtype: DType) -> Scalar:
    """A field in a float32's fraction, under the exponent that gives it the weight 1, is that power of two
    plus the field. Subtracting the power and the zero is exact."""
    bits, count = dtype.bits, 16 // dtype.bits
    mask, offset = (1 << bits) - 1, 1 << bits - 1 if dtype.kind == "int" else 0
    total: Scalar = None
    for half, fields in enumerate((word, word >> 16)):
        for i in list(range(count)):
            power = 23 - i * bits
            biased = bitcast(fields & mask << i * bits ^ (127 + power << 23 | offset << i * bits), float32)
            weight, x = biased - (zero + float(2**power + offset)), xs[half * count + i]
            total = weight * x if total is None else fma(weight, x, total)
    return total


def _row_sum(w: Factor, row: Scalar, xs: Sequence[Matrix], config: Config) -> Matrix:
    words, places, block = w.data[row], 32 // config.dtype.bits, row // config.block_rows
    scales, zeros = w.scales[block], None if w.zeros is None else w.zeros[block]
    runs = [load(words[i], (0, 0), xs[0].shape) for i in range(config.runs)]

    def dot(*others: Scalar) -> Scalar:
        turn = others[-2]
        total: Scalar = None
        for i in list(range(config.runs)):
            group = (turn * config.runs + i) * config.run // config.width if config.width else 0
            word = others[len(xs) + i]
            zero = 0.0 if zeros is None else convert(zeros[group], float32)
            sums, scale = (
                _dot(word, zero, others[i * places :], config.dtype),
                convert(scales[group], float32),
            )
            total = sums * scale if total is None else fma(sums, scale, total)
        return total

    return reduce(reduce(apply(dot, *xs, *runs, coords=True), "sum", 0), "sum", 1)


def _with_element(m: Matrix, column: Scalar, element: Matrix) -> Matrix:
    return apply(lambda old, new, i, j: new if j == column else old, m, element, coords=True)


def gemv(w: Factor, x: Array, d: Array, epilogue: Epilogue, config: Const) -> None:
    outputs, places = w.data.shape[0], 32 // config.dtype.bits
    shape = config.turns, config.run // places
    for corner in tiles((*d.shape[:-2], d.shape[-1], outputs), (_OUTPUTS,)):
        batch, vector, first = corner[:-2], corner[-2], corner[-1]
        parts = x[(*batch_index(x, batch), vector)]
        windows = [load(parts[i // places, i % places], (0, 0), shape) for i in range(config.runs * places)]
        xs = [convert(m, float32) + 0.0 for m in windows]  # the sum makes a copy, once for all rows
        acc = fill(0, (1, _OUTPUTS), float32)
        for row in range(first, min(first + _OUTPUTS, outputs)):
            acc = _with_element(acc, row - first, _row_sum(w, row, xs, config))
        store(d[batch], (first, vector), finish(acc.T, d, batch, first, vector, epilogue))
