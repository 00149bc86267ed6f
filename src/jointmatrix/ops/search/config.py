"""Sizes a search's pieces, blocks and kernels. These are pure functions, and none changes the result."""

from __future__ import annotations

from collections.abc import Callable
from math import log2
from typing import Any, NamedTuple

from jointmatrix.backends.cpu.executable import WORKSPACE_BYTES
from jointmatrix.backends.simt.shared import PANEL_BYTES
from jointmatrix.compiler.language import cdiv
from jointmatrix.dtypes import DType, bit, int32, int64, uint32, uint64
from jointmatrix.ir import Options
from jointmatrix.ops.hopper import SLAB, Pipeline, consumers, stage_count
from jointmatrix.ops.matmul.config import PortableConfig
from jointmatrix.ops.matmul.problem import Form
from jointmatrix.ops.search import hopper, scan
from jointmatrix.ops.search.ranks import Metric
from jointmatrix.runtime.places import Place

MAX_K = 1024
ALIGNMENT = 256  # of each part of the workspace, in bytes
MIN_BLOCK, MAX_BLOCK = 16, 256

_HOPPER = "sm_90"
_COPIED_BYTES = 32 << 20  # the most in all copies of pieces
_SCANNED_ROWS = 1 << 20  # the most in a piece if the queries need several batches
_MAX_PIECE_ROWS = 1 << 26
_CPU_WORKSPACE_BYTES = WORKSPACE_BYTES // 2  # the rest is for the threads' own tiles
_USUAL_BYTES = (32, 48, 64, 96, 128, 256)  # the widths for which the CPU's plain loops are unrolled
_CPU_HEIGHT = 264  # of a tile: a whole number of register blocks
_PORTABLE_BLOCK, _HOPPER_BLOCK = 64, 128  # the most that a sub-group's registers hold
_BATCH_UNIT = 128  # queries: fewer would leave the product's tiles partly empty
_FEW, _FEW_ON_PORTABLE = 2, 4  # queries, for which counting with plain instructions is faster
_SCAN_COUNTS = 384  # the most queries for which a second product is faster than a pass that counts
_MIN_DEPTH = 32  # the bytes of a row in one `wgmma`
_MINIMUM_COST = 32  # of storing and selecting a block's rank, as bytes of rows that take as long to rescan


class Sizes(NamedTuple):
    """The database is taken in pieces, and for each piece the queries in batches."""

    piece: int
    batch: int
    block: int
    few: bool  # the scan uses plain instructions
    counts: bool  # it needs the number of bits in each row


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
    counts = round_up(sizes.piece, MAX_BLOCK) * int32.itemsize * sizes.counts
    return [
        round_up(x, ALIGNMENT) for x in (*lists, counts, *[sizes.piece * problem.row_bytes] * problem.copies)
    ]


def choose_sizes(problem: Problem, place: Place) -> Sizes:
    on_cpu = place.runs_cpu_kernels
    on_hopper = place.target.name == _HOPPER and not on_cpu
    few = problem.queries <= (_FEW if on_cpu or on_hopper else _FEW_ON_PORTABLE)
    scan_counts = on_hopper and problem.queries <= _SCAN_COUNTS
    counts = not (few or scan_counts or (on_cpu and not problem.metric.tanimoto))
    widest = MAX_BLOCK if few or on_cpu else _HOPPER_BLOCK if on_hopper else _PORTABLE_BLOCK
    piece = min(problem.rows, _MAX_PIECE_ROWS)
    if problem.copies:
        piece = min(piece, _COPIED_BYTES // problem.copies // problem.row_bytes)
    while True:
        balance = (piece * _MINIMUM_COST / (problem.k * problem.row_bytes)) ** 0.5
        block = min(max(2 ** round(log2(balance)), MIN_BLOCK), widest)
        room = (_CPU_WORKSPACE_BYTES if on_cpu else WORKSPACE_BYTES) - 8 * ALIGNMENT
        room -= sum(workspace(problem, Sizes(piece, 0, block, few, counts)))
        fit = room // (sum(list_bytes(problem, piece, block)))
        if fit >= problem.queries:
            return Sizes(piece, problem.queries, block, few, counts)
        if fit >= _BATCH_UNIT and piece <= _SCANNED_ROWS:
            unit = 2 * _BATCH_UNIT if fit >= 4 * _BATCH_UNIT else _BATCH_UNIT
            batches = cdiv(problem.queries, fit - fit % unit)
            return Sizes(piece, round_up(cdiv(problem.queries, batches), unit), block, few, counts)
        piece = max(cdiv(piece, 2), _SCANNED_ROWS * (piece > _SCANNED_ROWS))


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
        return Counting(metric, block, (1024, row_bytes // 8 if row_bytes in _USUAL_BYTES else 2), 1)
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
    slots = 2 * MAX_K if 2 * k > MAX_K else MAX_K if wide or k > 128 else 256 if k > 32 else 128
    return Selection(slots, block, sign, min(slots, 1024) // place.target.lanes)


class CpuScan(NamedTuple):
    metric: Metric
    tile: tuple[int, int, int]  # as wide as a block
    run: int  # the blocks of a work-group
    fitted: bool  # a tile ends where the arrays do, which the checker cannot follow
    fold: int = 0
    options: Options = Options(trusted=True)


class PortableScan(NamedTuple):
    metric: Metric
    fold: int  # Tanimoto's fractions are compared until so many columns are left; 0 if all are divided
    product: PortableConfig

    @property
    def options(self) -> Options:
        return self.product.options


class HopperScan(NamedTuple):
    metric: Metric
    fold: int
    block: int
    tile: tuple[int, int, int]  # queries; parts, each of the pipeline's columns; bytes
    pipeline: Pipeline
    one_step: bool  # a row fits one stage, so the sums need no zeros to start from

    @property
    def options(self) -> Options:
        return self.pipeline.options


def scanning(
    problem: Problem, sizes: Sizes, place: Place
) -> tuple[Callable[..., None], tuple[int, ...], Any]:
    """The kernel, grid and configuration for one batch and one piece."""
    (queries, rows, _, _, metric, _), block = problem, sizes.block
    if place.runs_cpu_kernels:
        height, run = _CPU_HEIGHT, 1024 // block
        grid = cdiv(queries, height), cdiv(rows, block * run)
        return scan.cpu_scan, grid, CpuScan(metric, (height, block, 256), run, not place.check)
    target = place.target
    fold = 8 if target.vendor == "nvidia" and metric.rank_type is int32 else 0  # its products fit in int32
    if target.name != _HOPPER:
        tile, stages = (_BATCH_UNIT, 2 * block, 64), 2 if target.lanes == 64 else 3
        types, layouts = (bit, bit, int32), (True, True, True)
        product = PortableConfig(tile, (32, block, 32), stages, 1, *types, *layouts, Form("and"))
        grid = cdiv(queries, tile[0]), cdiv(rows, tile[1])
        return scan.portable_scan, grid, PortableScan(metric, fold, product)
    return _hopper_scanning(problem, sizes, fold, place)


def _hopper_scanning(
    problem: Problem, sizes: Sizes, fold: int, place: Place
) -> tuple[Callable[..., None], tuple[int], HopperScan]:
    (queries, rows, row_bytes, _, metric, _), block = problem, sizes.block
    depth = min(max(1 << (row_bytes - 1).bit_length(), _MIN_DEPTH), PANEL_BYTES)
    room = place.target.shared_bytes
    if not sizes.counts:
        height, parts, shape = SLAB, 2, Pipeline(4 * SLAB, _HOPPER_BLOCK, int32, 0, slabs=2)
        room -= SLAB * depth
    elif cdiv(queries, 2 * SLAB) % 2 == 0:
        # The epilogue takes longer than the product, and more sub-groups hide its latencies better.
        height, parts, shape = 4 * SLAB, 1, Pipeline(4 * SLAB, _HOPPER_BLOCK, int32, 0)
    else:
        height, parts, shape = 2 * SLAB, 1, Pipeline(2 * SLAB, 2 * _HOPPER_BLOCK, int32, 0)
    run = cdiv(hopper.STORED_BLOCKS * block, shape.cols)
    room -= consumers(shape) * SLAB * hopper.STORED_BLOCKS * metric.rank_type.itemsize
    stages = stage_count(room, (height + parts * shape.cols) * depth, 0)
    shape = shape._replace(stages=stages, run=run)
    groups = min(cdiv(queries, height) * cdiv(rows, parts * run * shape.cols), place.processors())
    config = HopperScan(metric, fold, block, (height, parts, depth), shape, row_bytes <= depth)
    return hopper.hopper_scan if sizes.counts else hopper.counting_scan, (groups,), config
