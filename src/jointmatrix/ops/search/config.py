"""Sizes a search's pieces, blocks and kernels. These are pure functions, and none changes the result."""

from __future__ import annotations

from math import log2
from typing import NamedTuple

from jointmatrix.backends.cpu.executable import WORKSPACE_BYTES
from jointmatrix.backends.simt.shared import PANEL_BYTES
from jointmatrix.compiler.ir import Options
from jointmatrix.compiler.language import cdiv
from jointmatrix.dtypes import DType, int32, int64, uint32, uint64
from jointmatrix.ops.hopper import SLAB, Pipeline, stage_count
from jointmatrix.ops.search.ranks import Metric
from jointmatrix.runtime.places import Place

MAX_K = 1024
ALIGNMENT = 256  # of each part of the workspace, in bytes
MIN_BLOCK, MAX_BLOCK = 16, 256

_HOPPER = "sm_90"
_COPIED_BYTES = 16 << 20  # the most in a piece that has to be copied
_SCANNED_ROWS = 1 << 20  # the most in a piece whose rows' bits are counted
_MAX_PIECE_ROWS = 1 << 26
_CPU_WORKSPACE_BYTES = WORKSPACE_BYTES // 2  # the rest is for the threads' own tiles
_BATCH_UNIT = 128  # queries: fewer would leave the product's tiles partly empty
_FEW_ON_CPU, _FEW_ON_GPU = 2, 4  # queries, for which counting with plain instructions is faster
_MINIMUM_COST = 32  # of storing and selecting a block's rank, as bytes of rows that take as long to rescan


class Sizes(NamedTuple):
    """The database is taken in pieces, and for each piece the queries in batches."""

    piece: int
    batch: int
    block: int
    few: bool


class Problem(NamedTuple):
    queries: int
    rows: int
    row_bytes: int  # a multiple of 16
    k: int
    metric: Metric
    copies: int  # how many pieces the workspace holds


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def list_bytes(problem: Problem, piece: int, block: int) -> tuple[int, int, int, int]:
    """A query's lists: the blocks' ranks, the picked blocks' ranks and numbers, and their rows' ranks."""
    size, blocks = problem.metric.rank_type.itemsize, cdiv(piece, block)
    picked = min(blocks, problem.k)
    minima, best, picks, ranks = blocks * size, picked * size, picked * int64.itemsize, picked * block * size
    return round_up(minima, 32), round_up(best, 16), round_up(picks, 16), ranks


def workspace(problem: Problem, sizes: Sizes) -> list[int]:
    """The bytes of each part: the four lists, the rows' counts, and the copies of pieces."""
    lists = (sizes.batch * pitch for pitch in list_bytes(problem, sizes.piece, sizes.block))
    counts = 0 if sizes.few else round_up(sizes.piece, MAX_BLOCK) * int32.itemsize
    return [
        round_up(x, ALIGNMENT) for x in (*lists, counts, *[sizes.piece * problem.row_bytes] * problem.copies)
    ]


def choose_sizes(problem: Problem, on_cpu: bool) -> Sizes:
    few = problem.queries <= (_FEW_ON_CPU if on_cpu else _FEW_ON_GPU)
    most = _MAX_PIECE_ROWS if few else _SCANNED_ROWS
    piece = min(problem.rows, most, _COPIED_BYTES // problem.row_bytes if problem.copies else most)
    while True:
        balance = (piece * _MINIMUM_COST / (problem.k * problem.row_bytes)) ** 0.5
        block = min(max(2 ** round(log2(balance)), MIN_BLOCK), MAX_BLOCK)
        room = (_CPU_WORKSPACE_BYTES if on_cpu else WORKSPACE_BYTES) - 8 * ALIGNMENT
        room -= sum(workspace(problem, Sizes(piece, 0, block, few)))
        fit = room // (sum(list_bytes(problem, piece, block)))
        if fit >= problem.queries:
            return Sizes(piece, problem.queries, block, few)
        if fit >= _BATCH_UNIT:
            unit = 2 * _BATCH_UNIT if fit >= 4 * _BATCH_UNIT else _BATCH_UNIT
            batches = cdiv(problem.queries, fit - fit % unit)
            return Sizes(piece, round_up(cdiv(problem.queries, batches), unit), block, few)
        piece = cdiv(piece, 2)


class Counting(NamedTuple):
    """For the kernels that count with plain instructions."""

    metric: Metric | None
    block: int
    tile: tuple[int, int]  # the rows and words that a sub-group takes at once
    subgroups: int

    @property
    def options(self) -> Options:
        return Options(self.subgroups, trusted=True)

    @property
    def share(self) -> int:
        """The rows of a work-group."""
        return self.tile[0] * self.subgroups


def word_type(row_bytes: int, on_cpu: bool) -> DType:
    """On a GPU, a tile is at least 8 words wide."""
    return uint64 if on_cpu or row_bytes % 64 == 0 else uint32


def counting(metric: Metric | None, block: int, row_bytes: int, on_cpu: bool) -> Counting:
    if on_cpu:
        return Counting(metric, block, (1024, 1), 1)
    return Counting(metric, block, (min(block, 32), 16 if row_bytes % 128 == 0 else 8), 4)


class Selection(NamedTuple):
    slots: int
    block: int  # of the picks, if the list has any
    sign: int
    subgroups: int

    @property
    def options(self) -> Options:
        return Options(self.subgroups, trusted=True)


def selection(k: int, queries: int, length: int, block: int, sign: int, place: Place) -> Selection:
    if place.runs_cpu_kernels:
        return Selection(MAX_K, block, sign, 1)
    # Few work-groups with long lists need all their lanes to keep enough loads in flight.
    wide = length > 4096 and queries <= 2 * place.processors()
    slots = 2 * MAX_K if 2 * k > MAX_K else MAX_K if wide or k > 128 else 256
    return Selection(slots, block, sign, min(slots, 1024) // place.target.lanes)


class Scan(NamedTuple):
    metric: Metric
    block: int
    fold: int  # Tanimoto's fractions are compared until so many columns are left; 0 if all are divided
    tile: tuple[int, int, int]
    run: int  # the blocks of a work-group
    subgroups: int
    fitted: bool  # a tile has only as many rows as there are queries

    @property
    def options(self) -> Options:
        return Options(self.subgroups, trusted=True)


class HopperScan(NamedTuple):
    metric: Metric
    block: int
    fold: int
    pipeline: Pipeline

    @property
    def options(self) -> Options:
        return self.pipeline.options


def scanning(
    metric: Metric, block: int, queries: int, rows: int, place: Place
) -> tuple[Scan | HopperScan, tuple[int, ...]]:
    """The configuration and the grid. The fold's products of two counts must fit in int32."""
    on_cpu, target = place.runs_cpu_kernels, place.target
    fold = 8 if not on_cpu and target.vendor == "nvidia" and metric.rank_type is int32 else 0
    if target.name == _HOPPER and not on_cpu:
        height, processors = SLAB if queries <= SLAB else 2 * SLAB, place.processors()
        cluster = 2 if cdiv(queries, height) % 2 == 0 else 1
        stages = stage_count(target.shared_bytes, (height + MAX_BLOCK) * PANEL_BYTES, 0)
        groups = min(cdiv(queries, height) * cdiv(rows, MAX_BLOCK), processors - processors % cluster)
        return HopperScan(metric, block, fold, Pipeline(height, MAX_BLOCK, int32, stages, cluster)), (groups,)
    if on_cpu:
        config = Scan(metric, block, fold, (256, block, 256), 1024 // block, 1, not place.check)
    else:
        config = Scan(metric, block, fold, (32, min(block, 64), 32), 1024 // block, 4, False)
    return config, (cdiv(queries, config.tile[0] * config.subgroups), cdiv(rows, block * config.run))
