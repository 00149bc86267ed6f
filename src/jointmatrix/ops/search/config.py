"""Sizes a search's pieces, blocks and kernels. These are pure functions, and none changes the result."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil, log2
from typing import Any, NamedTuple

from jointmatrix.backends.cpu.executable import WORKSPACE_BYTES
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP_M
from jointmatrix.dtypes import DType, bit, float32, int32, int64, uint32, uint64
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.language import cdiv
from jointmatrix.ops.common.problem import ProductKind
from jointmatrix.ops.hopper import MAX_STAGES, Pipeline, consumers, stage_count
from jointmatrix.ops.matmul.config import PortableConfig
from jointmatrix.ops.search import hopper, scan
from jointmatrix.ops.search.metrics import Metric, Threshold
from jointmatrix.ops.search.order import RUN, Blocks
from jointmatrix.ops.search.ranks import Scoring
from jointmatrix.runtime.places import Place

MAX_K = 2**28  # a selection counts its slots in 32 bits
ALIGNMENT = 256  # of each part of the workspace, in bytes
MIN_BLOCK, MAX_BLOCK = 16, 256
MASK_ROWS = WARPGROUP_M  # that follow each shifted copy of the queries

_HOPPER = "sm_90"
_SHARED_SLOTS = 1024  # for a larger k, the selection works in the workspace
_COPIED_BYTES = 32 << 20  # the most in all copies of pieces
_SCANNED_ROWS = 1 << 20  # the most in a piece if the queries need several batches
_MAX_PIECE_ROWS = 1 << 26
SKEWED_BYTES = 1 << 31  # the most in a piece of unaligned rows, whose places are counted in 32 bits
_CPU_WORKSPACE_BYTES = WORKSPACE_BYTES // 2  # the rest is for the threads' own tiles
_CPU_HEIGHT = 264  # of a tile: a whole number of register blocks
_CPU_DEPTH = 256  # of a tile, in bytes
_CPU_HIT_BLOCK = 128  # each hit costs a second look at so many rows
_PORTABLE_BLOCK, _HOPPER_BLOCK = 64, 128  # the most that a sub-group's registers hold
_BATCH_UNIT = 128  # queries: fewer would leave the product's tiles partly empty
_FEW, _FEW_ON_HOPPER, _FEW_ON_CPU = 4, 2, 6  # queries, which are faster one by one
_SCAN_COUNTS = 384  # the most queries for which a second product is faster than a pass that counts
_MIN_DEPTH = 32  # the bytes of a row in one `wgmma`
_RESIDENT_STEPS = 4  # the most for which a tile's queries fit in shared memory
_SCREENED_TOGETHER = 400  # about the pairs that take the whole epilogue if one of them passes a screen
_MINIMUM_COST = 32  # of storing and selecting a block's rank, as bytes of rows that take as long to rescan


class Skewed(NamedTuple):
    """Rows that a GPU reads where they lie, though they are not aligned. See `order`."""

    period: int
    width: int  # of the shifted queries, in bytes
    pitch: int


class Problem(NamedTuple):
    queries: int
    rows: int
    row_bytes: int  # a multiple of 16
    k: int  # 0 for all hits
    scoring: Scoring
    copies: int = 0  # how many pieces the workspace holds
    skewed: Skewed | None = None
    filtered: bool = False


class Sizes(NamedTuple):
    """The database is taken in pieces, and for each piece the queries in batches."""

    piece: int
    batch: int
    block: int
    few: bool  # the scan takes the queries one by one
    counts: bool  # it needs each row's term first


class Pitches(NamedTuple):
    """The bytes of each of a query's lists."""

    table: int  # a number for each block
    picked_ranks: int
    picks: int
    ranks: int  # of the picked blocks' rows
    spare_ranks: int
    spare_indices: int


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def runs_on_hopper(place: Place) -> bool:
    return place.target.name == _HOPPER and not place.runs_cpu_kernels


def _compared_in(metric: Metric, bits: int, place: Place) -> DType | None:
    """The type in which a scan compares two similarities by their cross products. None if it divides."""
    if metric.is_distance or place.runs_cpu_kernels or place.target.vendor != "nvidia":
        return None
    if metric.kind == "tversky" and metric.alpha == metric.beta == 0:
        return None
    largest = bits**3 if metric.kind == "cosine" else (metric.alpha + metric.beta) * bits**2
    if metric.alpha == metric.beta == 1 and largest <= 2**24:
        return float32
    return int32 if largest < 2**31 else int64 if largest < 2**63 else None


def choose_scoring(metric: Metric, threshold: Threshold | None) -> Scoring:
    return Scoring(metric, threshold is not None, threshold.dtype if threshold else int32)


def is_few(queries: int, place: Place) -> bool:
    return queries <= (
        _FEW_ON_CPU if place.runs_cpu_kernels else _FEW_ON_HOPPER if runs_on_hopper(place) else _FEW
    )


def period_of(problem: Problem, few: bool) -> int:
    return problem.skewed.period if problem.skewed and not few else 1


def block_count(rows: int, blocks: Blocks) -> int:
    return cdiv(round_up(rows, RUN * blocks.period) if blocks.period > 1 else rows, blocks.size)  # type: ignore[no-any-return]


def spare_slots(k: int, place: Place) -> int:
    """For each query, in the workspace."""
    return 0 if k <= _SHARED_SLOTS else k if place.runs_cpu_kernels else 2 * k


def list_bytes(problem: Problem, sizes: Sizes, place: Place) -> Pitches:
    period = period_of(problem, sizes.few)
    blocks = block_count(sizes.piece, Blocks(sizes.block, period))
    if problem.scoring.hits:
        return Pitches(round_up(blocks * int32.itemsize, 32), 0, 0, 0, 0, 0)
    size, picked = problem.scoring.metric.rank_type.itemsize, min(blocks, problem.k + period - 1)
    slots = spare_slots(problem.k + period - 1, place)
    lists = blocks * size, picked * size, picked * 8, picked * sizes.block * size, slots * size, slots * 8
    return Pitches(*(round_up(x, 32) for x in lists))


def workspace(problem: Problem, sizes: Sizes, place: Place) -> list[int]:
    """The bytes of each part: the lists, the rows' terms, the shifted queries, and the copies of pieces."""
    lists = (sizes.batch * pitch for pitch in list_bytes(problem, sizes, place))
    period, skewed = period_of(problem, sizes.few), None if sizes.few else problem.skewed
    terms = round_up(sizes.piece, RUN * period) * problem.scoring.term_type.itemsize * sizes.counts
    shifted = period * (sizes.batch + MASK_ROWS) * skewed.width if skewed else 0
    copies = [sizes.piece * problem.row_bytes] * problem.copies
    return [round_up(x, ALIGNMENT) for x in (*lists, terms, shifted, *copies)]


def choose_sizes(problem: Problem, place: Place) -> Sizes:
    on_cpu, on_hopper, few = place.runs_cpu_kernels, runs_on_hopper(place), is_few(problem.queries, place)
    counts = not (few or (on_hopper and problem.queries <= _SCAN_COUNTS))
    widest = MAX_BLOCK if few or on_cpu else _HOPPER_BLOCK if on_hopper else _PORTABLE_BLOCK
    is_large = spare_slots(problem.k + period_of(problem, few) - 1, place) > 0
    unit = _BATCH_UNIT // 8 if is_large else _BATCH_UNIT
    piece = min(problem.rows, _MAX_PIECE_ROWS)
    if problem.copies:
        piece = min(piece, _COPIED_BYTES // problem.copies // problem.row_bytes)
    if problem.skewed:
        piece = min(piece, SKEWED_BYTES // problem.skewed.pitch)
    while True:
        if problem.skewed and piece < problem.rows:
            piece = max(piece - piece % 16, 16)  # so that all pieces have the same shifts
        if problem.scoring.hits:
            block = min(widest, _CPU_HIT_BLOCK) if on_cpu and not few else widest
        else:
            balance = (piece * _MINIMUM_COST / (problem.k * problem.row_bytes)) ** 0.5
            block = min(max(2 ** round(log2(balance)), MIN_BLOCK), widest)
        sizes = Sizes(piece, 0, block, few, counts)
        room = (_CPU_WORKSPACE_BYTES if on_cpu else WORKSPACE_BYTES) - 12 * ALIGNMENT
        shifted = problem.skewed.period * problem.skewed.width if problem.skewed and not few else 0
        each = sum(list_bytes(problem, sizes, place)) + shifted
        fit = (room - sum(workspace(problem, sizes, place))) // each
        if fit >= problem.queries:
            return sizes._replace(batch=problem.queries)
        if fit >= unit and piece <= _SCANNED_ROWS:
            unit *= 2 if fit >= 4 * unit else 1
            batches = cdiv(problem.queries, fit - fit % unit)
            return sizes._replace(batch=round_up(cdiv(problem.queries, batches), unit))
        if piece <= (
            problem.k if is_large else 16
        ):  # the slots alone are too large for a smaller one to help
            return sizes._replace(batch=max(fit, 1))
        piece = max(cdiv(piece, 2), _SCANNED_ROWS * (piece > _SCANNED_ROWS))


class Direct(NamedTuple):
    """For the kernels of `direct`."""

    scoring: Scoring
    blocks: Blocks
    tile: tuple[int, int]  # the rows, and the words or the CPU's bytes, that a sub-group takes at once
    subgroups: int
    on_cpu: bool
    by_xor: bool = False
    skips_self: bool = False
    marked: bool = False  # the table's numbers are sums of `order.mark`

    @property
    def options(self) -> Options:
        return Options(self.subgroups, unchecked=True)

    @property
    def share(self) -> int:
        """The rows of a work-group."""
        return self.tile[0] * self.subgroups


def word_type(row_bytes: int) -> DType:
    """A GPU's tile is at least 8 words wide."""
    return uint64 if row_bytes % 64 in (0, 48) and row_bytes > 48 else uint32


def direct(scoring: Scoring, blocks: Blocks, bits: int, on_cpu: bool) -> Direct:
    """The CPU reads whole bytes, so it cannot leave spare bits out of an XOR."""
    by_xor, row_bytes = scoring.metric.is_distance and not (on_cpu and bits % 8), round_up(bits, 128) // 8
    if on_cpu:
        return Direct(scoring, blocks, (blocks.size, _CPU_DEPTH), 1, True, by_xor)
    return Direct(
        scoring, blocks, (min(blocks.size, 32), 16 if row_bytes % 128 in (0, 112) else 8), 4, False, by_xor
    )


class Selection(NamedTuple):
    slots: int
    blocks: Blocks
    subgroups: int

    @property
    def options(self) -> Options:
        return Options(self.subgroups, unchecked=True)


def selection(k: int, queries: int, length: int, blocks: Blocks, place: Place) -> Selection:
    most = _SHARED_SLOTS
    if place.runs_cpu_kernels:
        return Selection(most, blocks, 1)
    # Few work-groups with long lists need all their lanes to keep enough loads in flight.
    wide = length > 4096 and queries <= 2 * place.processors()
    slots = 2 * most if 2 * k > most else most if wide or k > 128 else 256 if k > 32 else 128
    return Selection(slots, blocks, min(slots, 1024) // place.target.lanes)


class CpuScan(NamedTuple):
    scoring: Scoring
    tile: tuple[int, int, int]  # as wide as a block
    run: int  # the blocks of a work-group
    fitted: bool  # a tile ends where the arrays do, which the checker cannot follow
    compared_in: None = None
    screens: bool = False
    options: Options = Options(unchecked=True)


class PortableScan(NamedTuple):
    scoring: Scoring
    compared_in: DType | None
    filtered: bool
    period: int
    product: PortableConfig
    screens: bool = False

    @property
    def options(self) -> Options:
        return self.product.options


class HopperScan(NamedTuple):
    scoring: Scoring
    compared_in: DType | None
    filtered: bool
    period: int
    block: int
    tile: tuple[int, int, int]  # queries; parts, each of the pipeline's columns; bytes
    pipeline: Pipeline
    steps: int  # the stages that a row takes; 0 if they are many, and counted at run time
    query_slots: int = 0
    reuse: int = 1  # the tiles in a row that have the same queries
    takes_turns: bool = False  # so that one consumer's product runs during the others' epilogues
    screens: bool = True

    @property
    def options(self) -> Options:
        return self.pipeline.options


def scanning(
    problem: Problem, sizes: Sizes, place: Place
) -> tuple[Callable[..., None], tuple[int, ...], Any]:
    """The kernel, grid and configuration for one batch and one piece."""
    grid: tuple[int, ...]
    scoring, block, period, target = problem.scoring, sizes.block, period_of(problem, False), place.target
    positions = block_count(problem.rows, Blocks(block, period)) * block
    if place.runs_cpu_kernels:
        run = 1024 // block
        grid = cdiv(problem.queries, _CPU_HEIGHT), cdiv(positions, block * run)
        return scan.cpu_scan, grid, CpuScan(scoring, (_CPU_HEIGHT, block, _CPU_DEPTH), run, not place.check)
    compared_in = None if scoring.hits else _compared_in(scoring.metric, 8 * problem.row_bytes, place)
    common = scoring, compared_in, problem.filtered and compared_in is not None, period
    if target.name != _HOPPER:
        tile, stages = (_BATCH_UNIT, 2 * block, 64), 2 if target.vendor == "amd" else 3
        types, layouts = (bit, bit, int32), (True, True, True)
        product = PortableConfig(tile, (32, block, 32), stages, 1, *types, *layouts, ProductKind("and"))
        grid = cdiv(problem.queries, tile[0]), cdiv(positions, tile[1])
        return scan.portable_scan, grid, PortableScan(*common, product)

    row_bytes = problem.skewed.width if problem.skewed else problem.row_bytes
    depth = min(max(1 << (row_bytes - 1).bit_length(), _MIN_DEPTH), PANEL_BYTES)
    if round_up(row_bytes, depth // 2) < round_up(row_bytes, depth) and depth < row_bytes < 2 * depth:
        depth //= 2
    steps = cdiv(row_bytes, depth) if row_bytes <= _RESIDENT_STEPS * depth else 0
    is_screened = exact_blocks(problem, sizes, place) > 0
    if not sizes.counts:
        height, parts, shape = WARPGROUP_M, 2, Pipeline(4 * WARPGROUP_M, _HOPPER_BLOCK, int32, 0, slabs=2)
    elif is_screened:  # its rare branch needs the registers that a fourth consumer would take
        height, parts, shape = 3 * WARPGROUP_M, 1, Pipeline(3 * WARPGROUP_M, _HOPPER_BLOCK, int32, 0)
    elif cdiv(problem.queries, 2 * WARPGROUP_M) % 2 == 0:
        # The epilogue takes longer than the product, and more sub-groups hide its latencies better.
        height, parts, shape = 4 * WARPGROUP_M, 1, Pipeline(4 * WARPGROUP_M, _HOPPER_BLOCK, int32, 0)
    else:
        height, parts, shape = 2 * WARPGROUP_M, 1, Pipeline(2 * WARPGROUP_M, 2 * _HOPPER_BLOCK, int32, 0)
    run = cdiv(hopper.STORED_BLOCKS * block, shape.cols)
    gathered = consumers(shape) * WARPGROUP_M * hopper.STORED_BLOCKS * scoring.metric.rank_type.itemsize
    grid = (
        min(cdiv(problem.queries, height) * cdiv(positions, parts * run * shape.cols), place.processors()),
    )
    room, tile = target.shared_bytes - gathered, (height, parts, depth)
    if not sizes.counts:
        room, staged = (room, shape.rows) if problem.skewed else (room - WARPGROUP_M * depth, WARPGROUP_M)
        shape = shape._replace(stages=stage_count(room, (staged + parts * shape.cols) * depth, 0), run=run)
        return hopper.counting_scan, grid, HopperScan(*common, block, tile, shape, int(steps == 1))

    reuse, unit = (min(run, RUN // shape.cols) if problem.skewed else run) if steps else 1, steps or 1

    def stages_beside(slots: int) -> int:
        """The rows' ring may not run so far ahead that it overwrites queries in use."""
        fit = stage_count(room - slots * height * depth, shape.cols * depth, 0)
        return min(fit, ((slots // unit - 1) * reuse + 1) * unit)

    slots = max(range(unit, MAX_STAGES + 1, unit), key=stages_beside)
    shape = shape._replace(stages=stages_beside(slots), run=run)
    takes_turns = 0 < 2 * steps <= shape.stages and not is_screened
    return (
        hopper.hopper_scan,
        grid,
        HopperScan(*common, block, tile, shape, steps, slots, reuse, takes_turns),
    )


def exact_blocks(problem: Problem, sizes: Sizes, place: Place) -> int:
    """How many blocks a scan for similarities takes first, so that their k-th best screens the others; or 0.

    Their rows cost the whole epilogue, and the fewer they are, the more of the others pass the screen.
    """
    metric, period = problem.scoring.metric, period_of(problem, False)
    screens = metric.beta and _compared_in(metric, 8 * problem.row_bytes, place)
    if problem.scoring.hits or not (screens and sizes.counts and runs_on_hopper(place)):
        return 0
    unit = max(RUN * period, hopper.STORED_BLOCKS * sizes.block)
    rows = round_up(ceil((_SCREENED_TOGETHER * problem.k * problem.rows) ** 0.5), unit)
    return (
        rows // sizes.block if 4 * rows <= problem.rows and rows > (problem.k + period) * sizes.block else 0
    )
