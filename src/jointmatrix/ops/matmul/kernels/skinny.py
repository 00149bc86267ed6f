"""4-bit weights times a few tokens, on NVIDIA's chips. Sub-groups share K, so one kernel fills the card.

The weights are taken as 16-bit words, and x as words of the four values that meet them. Each place within the
words is a product of its own, so a register's two weights are widened together, and nothing is unpacked.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, float16, float32, uint16, uint32, uint64
from jointmatrix.language import (
    Array,
    Const,
    Matrix,
    Scalar,
    apply,
    barrier,
    bitcast,
    cdiv,
    convert,
    copy,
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
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue, batch_index, finish
from jointmatrix.ops.matmul.kernels.scaled import Factor, element

_PLACES = 4  # in a word
RUN = 128  # the K that a sub-group takes in one turn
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
    split_k: int  # the sub-groups, which take the runs of K in turn
    pdl_launch: bool  # the next kernel's work-groups may start beside these


def _weights(words: Matrix, place: int, config: Config) -> Matrix:
    """A field in the fraction of the power of two that gives it the weight 1 adds to that power. float16's
    fraction has room for two fields, which saves a shift."""
    fraction, bias, offset = (10, 15, place % 2 * 4) if config.x is float16 else (7, 127, 0)
    power, zero = fraction - offset, 8 if config.weights.kind == "int" else 0
    field = words >> 4 * place - offset & 15 << offset
    return bitcast(field ^ (bias + power << fraction | zero << offset), config.x) - (2**power + zero)


def _values(words: Matrix, place: int, dtype: DType) -> Matrix:
    return bitcast(convert(words >> 16 * place, uint16), dtype)


def skinny_matmul(w: Factor, x: Array, d: Array, epilogue: Epilogue, config: Const) -> None:
    rows, tokens, split_k = config.rows, config.tokens, config.split_k
    (height, width), run, count = config.block, RUN // _PLACES, config.step // _PLACES
    first, rest = group_id(0) * rows, group_id(1)
    batch: tuple[Scalar, ...] = ()
    for size in reversed(d.shape[:-2]):
        rest, batch = rest // size, (rest % size, *batch)
    part = subgroup_id()
    data, x = w.data[batch_index(w.data, batch)], x[batch_index(x, batch)]
    prefetch(data, (first + part * (rows // split_k), 0), (rows // split_k, _AHEAD))
    turns = cdiv(x.shape[1], split_k * run)
    w_tiles = shared((_STAGES, rows, split_k * run), uint16)
    x_tiles = shared((_STAGES, tokens, split_k * run), uint64)

    def column(array: Array, group: Scalar, dtype: DType) -> Matrix:
        """Unlike a `load`, it has no branch, at whose end the sub-group would wait for it."""

        def find(_: Scalar, i: Scalar, j: Scalar) -> Scalar:
            return convert(element(array, 0 if height is None else (first + i) // height, group), dtype)

        return apply(find, fill(0, (rows, 1), dtype), coords=True)

    def of_turn(array: Array | None, turn: Scalar, dtype: DType) -> list[Matrix]:
        """A column for each step."""
        starts = [(turn * split_k + part) * RUN + i for i in range(0, RUN, config.step)]
        groups = [0 if width is None else k // width for k in starts] if array is not None else []
        return [column(array, group, dtype) for group in groups]

    def scaling(turn: Scalar) -> tuple[list[Matrix], list[Matrix]]:
        return of_turn(w.scales, turn, float32), of_turn(w.zeros, turn, config.x)

    def fetch(turn: Scalar, stage: Scalar) -> None:
        if turn < turns:
            copy(w_tiles[stage], data, (first, turn * split_k * run))
            copy(x_tiles[stage], x, (0, turn * split_k * run))

    # The barrier opens a turn. At its end, the assembler would move the wait above the products.
    for turn in list(range(_STAGES - 1)):
        if turn:
            barrier(pending=_STAGES)
        fetch(turn, turn)
    acc, following = fill(0, (rows, tokens), float32), scaling(0)
    stage, free = convert(0, uint32), convert(_STAGES - 1, uint32)
    for turn in range(turns):
        stage, free = min(stage, _STAGES - 1), min(free, _STAGES - 1)  # which spares their bounds checks
        barrier(pending=_STAGES - 2)
        fetch(turn + _STAGES - 1, free)
        (scales, zeros), following = following, scaling(turn + 1)
        for i in list(range(run // count)):
            at, step_acc = part * run + i * count, fill(0, (rows, tokens), float32)
            a = load(w_tiles[stage], (0, at), (rows, count), "a")
            b = load(x_tiles[stage].T, (at, 0), (count, tokens), "b")
            for j in list(range(_PLACES)):
                values = _weights(a, j, config)
                step_acc = mad(
                    values if w.zeros is None else values - zeros[i], _values(b, j, config.x), step_acc
                )
            acc = fma(step_acc, scales[i], acc)
        stage, free = 0 if stage == _STAGES - 1 else stage + 1, stage

    totals = shared((split_k, tokens, rows), float32)
    store(totals[part].T, (0, 0), acc)
    barrier()
    for top in range(part * _FINISHED, rows, split_k * _FINISHED):
        total = sum([load(totals[i].T, (top, 0), (_FINISHED, tokens)) for i in list(range(split_k))])
        store(d[batch], (first + top, 0), finish(total, d, batch, first + top, 0, epilogue))
