"""4-bit weights times a few tokens, on NVIDIA's chips. Sub-groups share K, so one kernel fills the card.

The weights are taken as 16-bit words, and x as words of the four values that meet them. Each place within the
words is a product of its own, so a register's two weights are widened together, and nothing is unpacked.
"""

from __future__ import annotations

from math import gcd
from typing import Any, NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, float16, float32, int32, uint16, uint64
from jointmatrix.isa.targets import Target
from jointmatrix.language import (
    Const,
    apply,
    barrier,
    bitcast,
    cdiv,
    convert,
    fill,
    fma,
    group_id,
    load,
    mad,
    prefetch,
    shared,
    store,
    subgroup_id,
)
from jointmatrix.language.private import aligned, copy_chunks, pipelined_barrier, unrolled
from jointmatrix.ops.matmul.problem import Problem
from jointmatrix.ops.matmul.scaled.config import PROCESSORS, Stored
from jointmatrix.ops.matmul.scaled.kernel import Factor, element
from jointmatrix.ops.matmul.tiles import batch_index, finish

_MOST_TOKENS = 16
_MOST_SIDE = 2**29
_PLACES = 4  # in a word
_RUN = 128  # the K that a sub-group takes in one turn
_LEAST_GROUP = 32
_BAND = 16  # the rows of an instruction
_STAGES = 3
_AHEAD = 256  # the words of each row that are fetched into L2 while the kernel before still runs
_FINISHED = 8  # rows, by a sub-group at once


class Config(NamedTuple):
    weights: DType
    x: DType
    block: tuple[int | None, int | None]
    step: int  # the K of the sums that are scaled together
    rows: int
    tokens: int
    parts: int  # the sub-groups, which take the runs of K in turn
    pdl_launch: bool  # the next kernel's work-groups may start beside these


def choose(weights: Stored, x: Stored, problem: Problem, target: Target) -> Config | None:
    """None if the product is not of this kind. `problem` has the weights on the left."""
    step, zeros = gcd(weights.block[1] or _RUN, _RUN), weights.zeros
    zeros_fit = zeros in (None, x.dtype) or (zeros is not None and zeros.is_integer and zeros.bits == 8)
    types_fit = weights.dtype.bits == 4 and x.dtype.bits == 16 and problem.sum_type is float32 and zeros_fit
    sizes_fit = problem.n <= _MOST_TOKENS and step >= _LEAST_GROUP and problem.k % _LEAST_GROUP == 0
    sizes_fit &= max(problem.m, problem.k) < _MOST_SIDE
    if not (target.vendor == "nvidia" and target.generation >= 80 and types_fit and sizes_fit):
        return None
    tokens, rows, parts = 1 << (problem.n - 1).bit_length(), 32, 4
    if target.name == "sm_90":
        # Each work-group reads all of x, so they are as few as fill the card.
        bands = cdiv(problem.batches * problem.m, _BAND * PROCESSORS)
        bands = 1 if bands == 2 and tokens <= 4 else bands
        rows, parts = (_BAND * bands, 8) if bands <= 3 else (32 if bands <= 6 else 64, 4)
    # Small work-groups that start early would crowd onto the first processors that are free.
    pdl_launch = rows > _BAND or problem.batches * problem.m > _BAND * PROCESSORS
    return Config(weights.dtype, x.dtype, weights.block, step, rows, tokens, parts, pdl_launch)


def as_words(view: View, dtype: DType) -> View:
    """Its last axis is contiguous."""
    stored, (*outer, length), (*strides, _) = view.geometry
    shape = (*outer, length * stored.itemsize // dtype.itemsize)
    return view._replace(geometry=Geometry(dtype, shape, (*strides, dtype.itemsize)))


# The rest is in the kernel language.


def _weights(words: Any, place: int, config: Config) -> Any:
    """A field in the fraction of the power of two that gives it the weight 1 adds to that power. float16's
    fraction has room for two fields, which saves a shift."""
    fraction, bias, offset = (10, 15, place % 2 * 4) if config.x is float16 else (7, 127, 0)
    power, zero = fraction - offset, 8 if config.weights.kind == "int" else 0
    field = words >> 4 * place - offset & 15 << offset
    return bitcast(field ^ (bias + power << fraction | zero << offset), config.x) - (2**power + zero)


def _values(words: Any, place: int, dtype: DType) -> Any:
    return bitcast(convert(words >> 16 * place, uint16), dtype)


def skinny_matmul(w: Factor, x: Any, d: Any, tail: Any, config: Const) -> None:
    rows, tokens, parts = config.rows, config.tokens, config.parts
    (height, width), run, count = config.block, _RUN // _PLACES, config.step // _PLACES
    first, rest = group_id(0) * rows, group_id(1)
    batch: tuple[Any, ...] = ()
    for size in reversed(d.shape[:-2]):
        rest, batch = rest // size, (rest % size, *batch)
    part = subgroup_id()
    data, x = aligned(w.data[batch_index(w.data, batch)], 1), aligned(x[batch_index(x, batch)], 1)
    prefetch(data, (first + part * (rows // parts), 0), (rows // parts, _AHEAD))
    turns = cdiv(x.shape[1], parts * run)
    w_tiles = shared((_STAGES, rows, parts * run), uint16)
    x_tiles = shared((_STAGES, tokens, parts * run), uint64)

    def column(array: Any, group: Any, dtype: DType) -> Any:
        """Unlike a `load`, it has no branch, at whose end the sub-group would wait for it."""

        def find(_: Any, i: Any, j: Any) -> Any:
            return convert(element(array, 0 if height is None else (first + i) // height, group), dtype)

        return apply(find, fill(0, (rows, 1), dtype), coords=True)

    def of_turn(array: Any, turn: Any, dtype: DType) -> Any:
        """A column for each step."""
        starts = [(turn * parts + part) * _RUN + i for i in range(0, _RUN, config.step)]
        groups = [0 if width is None else k // width for k in starts] if array is not None else []
        return [column(array, group, dtype) for group in groups]

    def scaling(turn: Any) -> Any:
        return of_turn(w.scales, turn, float32), of_turn(w.zeros, turn, config.x)

    def fetch(turn: Any, stage: Any) -> None:
        if turn < turns:
            copy_chunks(w_tiles[stage], data, (first, turn * parts * run))
            copy_chunks(x_tiles[stage], x, (0, turn * parts * run))

    # The barrier opens a turn. At its end, the assembler would move the wait above the products.
    for turn in unrolled(_STAGES - 1):
        if turn:
            pipelined_barrier(_STAGES)
        fetch(turn, turn)
    acc, following = fill(0, (rows, tokens), float32), scaling(0)
    stage, free = convert(0, int32), convert(_STAGES - 1, int32)
    for turn in range(turns):
        pipelined_barrier(_STAGES - 2)
        fetch(turn + _STAGES - 1, free)
        (scales, zeros), following = following, scaling(turn + 1)
        for i in unrolled(run // count):
            at, sums = part * run + i * count, fill(0, (rows, tokens), float32)
            a = load(w_tiles[stage], (0, at), (rows, count), "a")
            b = load(x_tiles[stage].T, (at, 0), (count, tokens), "b")
            for j in unrolled(_PLACES):
                values = _weights(a, j, config)
                sums = mad(values if w.zeros is None else values - zeros[i], _values(b, j, config.x), sums)
            acc = fma(sums, scales[i], acc)
        stage, free = 0 if stage == _STAGES - 1 else stage + 1, stage

    totals = shared((parts, tokens, rows), float32)
    store(totals[part].T, (0, 0), acc)
    barrier()
    for top in range(part * _FINISHED, rows, parts * _FINISHED):
        total = sum([load(totals[i].T, (top, 0), (_FINISHED, tokens)) for i in unrolled(parts)])
        store(d[batch], (first + top, 0), finish(total, d, batch, first + top, 0, tail))
