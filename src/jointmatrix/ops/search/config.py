"""Sizes a search's pieces, blocks and kernels. These are pure functions, and none changes the result."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil, log2
from typing import NamedTuple

from jointmatrix.arrays.view import HOST
from jointmatrix.dtypes import DType, float32, int32, int64, uint32, uint64
from jointmatrix.language import cdiv
from jointmatrix.ops.search.kernels import direct, heap, scan, selection
from jointmatrix.ops.search.kernels.order import Blocks
from jointmatrix.ops.search.kernels.scores import Scoring
from jointmatrix.ops.search.kernels.summaries import Summary
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.kernel import Persistent, persistent
from jointmatrix.runtime.plan import Kernel, Options

MAX_K = 2**28  # a selection counts its slots in 32 bits
WORKSPACE_BYTES = 64 << 20  # on the CPU, half of it is for the threads' own tiles
COPIED_BYTES = 32 << 20  # the most in all copies of pieces
SKEWED_BYTES = 1 << 31  # the most in a piece of unaligned rows, whose places are counted in 32 bits
ONES_ROWS = 128  # that follow each shifted copy of the queries: the tallest tile of a scan that counts

_HOPPER = "sm_90"
_ALIGNMENT = 256  # of each part of the workspace, in bytes
_MIN_BLOCK, _MAX_BLOCK = 16, 256
_PORTABLE_BLOCK, _HOPPER_BLOCK = 64, 128  # the most that a sub-group's registers hold
_CPU_HIT_BLOCK = 128  # each hit costs a second look at so many rows
_RUN, _LONG_RUNS = 1024, 512  # the rows that a work-group takes in a row, if that leaves so many runs
_STORED = 8  # blocks of a query at once, since a GPU's cache is slow to take fewer than 32 bytes
_SHARED_SLOTS = 1024  # for a larger k, the selection works in the workspace
_SCANNED_ROWS = 1 << 20  # the most in a piece if the queries need several batches
_PLANNED_ROWS, _PLANNED_BYTES = 1 << 26, 1 << 32  # the most in one plan
_PLANNED_PAIRS, _PLANNED_CPU_PAIRS = 1 << 35, 1 << 31
_BATCH_UNIT = 128  # queries: fewer would leave the product's tiles partly empty
_FEW, _FEW_ON_HOPPER, _FEW_ON_CPU = 4, 2, 6  # queries, which are faster one by one
_SCAN_COUNTS = 384  # the most queries for which a second product is faster than a pass that counts
_MIN_DEPTH, _MAX_DEPTH = 256, 1024  # bits: the K of one instruction, and of a `mad`
_SHARED_STEPS, _REGISTER_STEPS = 4, 2  # the most for which a tile's queries stay there
# The time for each query, by the height of Hopper's tile. More sub-groups hide the summary's latencies.
_HEIGHT_COSTS = {256: 1.0, 192: 1.05, 128: 1.15}
_SCREENED_TOGETHER = 400  # about the pairs that take the whole summary if one of them passes a screen
# Of finding, storing and selecting a block's rank, as bytes of rows that take as long to rescan.
_BLOCK_COST, _FEW_CPU_BLOCK_COST = 32, 512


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
    copies: bool = False  # the workspace holds a piece
    skewed: Skewed | None = None
    filtered: bool = False
    reserved: int = 0  # bytes of the workspace


class Sizes(NamedTuple):
    """The database is taken in pieces, and for each piece the queries in batches."""

    piece: int
    batch: int
    blocks: Blocks
    few: bool  # the scan takes the queries one by one
    counts: bool  # it counts the rows' bits itself
    shifted_width: int  # the bytes in a row of its shifted queries; 0 if it takes them as they are


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def runs_on_hopper(device: Device) -> bool:
    return device.target.name == _HOPPER and not device.runs_cpu_kernels


def _by_lanes(device: Device) -> bool:
    """Whether a scan's summaries go as `summaries` describes."""
    return device.target.vendor == "nvidia" and not device.runs_cpu_kernels


def _compared_in(problem: Problem, device: Device) -> DType | None:
    """The type in which a scan compares two similarities by their cross products. None if it divides."""
    (metric, hits, _), bits = problem.scoring, 8 * problem.row_bytes
    if hits or not _by_lanes(device) or not (metric.kind == "cosine" or metric.alpha or metric.beta):
        return None
    largest = bits**3 if metric.kind == "cosine" else (metric.alpha + metric.beta) * bits**2
    if metric.alpha == metric.beta == 1 and largest <= 2**24:
        return float32
    return int32 if largest < 2**31 else int64 if largest < 2**63 else None


def marks_hits(scoring: Scoring, device: Device) -> bool:
    """Whether the scan says where in a block its hits are."""
    return scoring.hits and scoring.metric.kind != "cosine" and _by_lanes(device)


def planned_shape(queries: int, rows: int, row_bytes: int, device: str, uploads: bool) -> tuple[int, int]:
    """The most queries and rows of one plan. This bounds its launches, and the time between two reports."""
    pairs = _PLANNED_CPU_PAIRS if device == HOST else _PLANNED_PAIRS
    most = min((COPIED_BYTES // 2 if uploads else _PLANNED_BYTES) // row_bytes, _PLANNED_ROWS)
    rows = min(rows, most, max(pairs // (queries or 1), _SCANNED_ROWS)) or 1
    return round_up(cdiv(pairs, rows), 2 * _BATCH_UNIT), rows


def is_few(queries: int, device: Device) -> bool:
    on_gpu = _FEW_ON_HOPPER if runs_on_hopper(device) else _FEW
    return queries <= (_FEW_ON_CPU if device.runs_cpu_kernels else on_gpu)


def block_count(rows: int, blocks: Blocks) -> int:
    return int(cdiv(term_count(rows, blocks) if blocks.period > 1 else rows, blocks.size))


def term_count(rows: int, blocks: Blocks) -> int:
    return round_up(rows, blocks.run * blocks.period)


def spare_slots(k: int, device: Device) -> int:
    """For each query, in the workspace."""
    return 0 if k <= _SHARED_SLOTS else k if device.runs_cpu_kernels else 2 * k


def pitches(problem: Problem, sizes: Sizes, device: Device) -> dict[str, int]:
    """The bytes of each of a query's lists."""
    size, blocks = problem.scoring.table_type.itemsize, block_count(sizes.piece, sizes.blocks)
    lists = {"table": blocks * size}
    if not problem.scoring.hits:
        most = problem.k + sizes.blocks.period - 1
        for name, count in ("picked", min(blocks, most)), ("spare", spare_slots(most, device)):
            lists |= {f"{name}_ranks": count * size, f"{name}_indices": count * int64.itemsize}
        lists["ranks"] = min(blocks, most) * sizes.blocks.size * size  # of the picked blocks' rows
    return {name: round_up(x, 32) for name, x in lists.items()}


def workspace(problem: Problem, sizes: Sizes, device: Device) -> dict[str, int]:
    """The bytes of each part."""
    parts = {name: sizes.batch * pitch for name, pitch in pitches(problem, sizes, device).items()}
    if not (sizes.few or sizes.counts):
        parts["terms"] = term_count(sizes.piece, sizes.blocks) * problem.scoring.term_type.itemsize
    parts["shifted"] = sizes.blocks.period * (sizes.batch + ONES_ROWS * sizes.counts) * sizes.shifted_width
    parts["copy"] = sizes.piece * problem.row_bytes * problem.copies
    return {name: round_up(x, _ALIGNMENT) for name, x in parts.items()}


def choose_sizes(problem: Problem, device: Device) -> Sizes:
    on_cpu, on_hopper, few = device.runs_cpu_kernels, runs_on_hopper(device), is_few(problem.queries, device)
    counts = on_hopper and not few and problem.queries <= _SCAN_COUNTS
    widest = _MAX_BLOCK if few or on_cpu else _HOPPER_BLOCK if on_hopper else _PORTABLE_BLOCK
    period, width = problem.skewed[:2] if problem.skewed and not few else (1, 0)
    # A scan that memory limits takes neighbouring residues in a row, since they share lines of the cache.
    run = _HOPPER_BLOCK if counts else _RUN
    is_large = spare_slots(problem.k + period - 1, device) > 0
    unit = _BATCH_UNIT // 8 if is_large else _BATCH_UNIT
    room = (WORKSPACE_BYTES >> on_cpu) - problem.reserved - 12 * _ALIGNMENT
    piece, cost = problem.rows, _FEW_CPU_BLOCK_COST if few and on_cpu else _BLOCK_COST
    if problem.copies:
        piece = min(piece, COPIED_BYTES // problem.row_bytes)
    if problem.skewed:
        piece = min(piece, SKEWED_BYTES // problem.skewed.pitch)
    while True:
        if problem.skewed and piece < problem.rows:
            piece = max(piece - piece % 16, 16)  # so that all pieces have the same shifts
        if problem.scoring.hits:
            block = min(widest, _CPU_HIT_BLOCK) if on_cpu and not few else widest
        else:
            balance = (piece * cost / (problem.k * problem.row_bytes)) ** 0.5
            block = min(max(2 ** round(log2(balance)), _MIN_BLOCK), widest)
        sizes = Sizes(piece, 0, Blocks(block, period, run), few, counts, width)
        each = sum(pitches(problem, sizes, device).values()) + period * width
        fit = (room - sum(workspace(problem, sizes, device).values())) // each
        if fit >= problem.queries:
            return sizes._replace(batch=problem.queries)
        if fit >= unit and piece <= _SCANNED_ROWS:
            unit *= 2 if fit >= 4 * unit else 1
            batches = cdiv(problem.queries, fit - fit % unit)
            return sizes._replace(batch=round_up(cdiv(problem.queries, batches), unit))
        if piece <= (problem.k if is_large else 16):  # the slots are too large for a smaller one to help
            return sizes._replace(batch=max(fit, 1))
        piece = max(cdiv(piece, 2), _SCANNED_ROWS * (piece > _SCANNED_ROWS))


def work_group_kernel(function: Callable[..., None], device: Device) -> Kernel:
    return Kernel(function, Options(work_group=True, for_host=device.runs_cpu_kernels))


def subgroup_kernel(function: Callable[..., None], device: Device, subgroups: int = 1) -> Kernel:
    return Kernel(function, Options(subgroups, for_host=device.runs_cpu_kernels))


def word_type(row_bytes: int) -> DType:
    """A GPU's tile is at least 8 words wide."""
    return uint64 if row_bytes % 64 in (0, 48) and row_bytes > 48 else uint32


def direct_config(scoring: Scoring, blocks: Blocks, bits: int, device: Device) -> direct.Config:
    if device.runs_cpu_kernels:
        return direct.Config(scoring, blocks, (blocks.size, _MAX_DEPTH), subgroups=1)
    words = 16 if round_up(bits, 128) // 8 % 128 in (0, 112) else 8
    return direct.Config(scoring, blocks, (min(blocks.size, 32), words), subgroups=4)


def direct_kernel(function: Callable[..., None], config: direct.Config, device: Device) -> Kernel:
    """As a work-group kernel, the CPU's takes all of a row in one product."""
    if device.runs_cpu_kernels:
        return work_group_kernel(function, device)
    return subgroup_kernel(function, device, config.subgroups)


def selecting(
    k: int, queries: int, length: int, blocks: Blocks, device: Device
) -> tuple[Kernel, selection.Config]:
    most = _SHARED_SLOTS
    if device.runs_cpu_kernels:
        return subgroup_kernel(heap.select, device), selection.Config(most, blocks)
    # Few work-groups with long lists need all their lanes to keep enough loads in flight.
    wide = length > 4096 and queries <= 2 * device.processors()
    slots = 2 * most if 2 * k > most else most if wide or k > 128 else 256 if k > 32 else 128
    kernel = subgroup_kernel(selection.select, device, min(slots, 1024) // device.target.lanes)
    return kernel, selection.Config(slots, blocks)


def sorting(longest: int, device: Device) -> Kernel:
    if device.runs_cpu_kernels:
        return subgroup_kernel(heap.sort, device)
    lanes = device.target.lanes if longest <= 128 else 256 if longest <= 4096 else 1024
    return subgroup_kernel(selection.sort, device, lanes // device.target.lanes)


def scan_config(problem: Problem, sizes: Sizes, device: Device) -> scan.Config:
    """For one batch and one piece."""
    blocks, compared_in = sizes.blocks, _compared_in(problem, device)
    filtered, marked = problem.filtered and compared_in is not None, marks_hits(problem.scoring, device)
    summary = Summary(problem.scoring, compared_in, filtered, marked)
    bits = 8 * (sizes.shifted_width or problem.row_bytes)
    depth = min(max(1 << (bits - 1).bit_length(), _MIN_DEPTH), _MAX_DEPTH)
    depth //= 2 if depth < bits <= 1.5 * depth else 1
    if device.runs_cpu_kernels:  # the compiler joins tiles, and ends the last with the queries
        tile, most_steps = (32, blocks.size, _MAX_DEPTH), 0
    elif runs_on_hopper(device):
        tile, most_steps = (_hopper_height(problem, sizes, device), _HOPPER_BLOCK, depth), _SHARED_STEPS
    elif device.target.vendor == "nvidia":
        tile, most_steps = (128 if problem.queries <= 128 else 256, _PORTABLE_BLOCK, depth), _REGISTER_STEPS
        if bits > most_steps * depth:  # each step loads the queries again, so it takes more rows
            tile, most_steps = (tile[0], 2 * _PORTABLE_BLOCK, _MAX_DEPTH // 2), 0
    else:  # a product of bits is eight of bytes there, whose operands fill the registers
        tile, most_steps = (2 * device.target.lanes, _PORTABLE_BLOCK, _MIN_DEPTH), 0
    is_long = cdiv(problem.queries, tile[0]) * problem.rows >= _LONG_RUNS * _RUN
    taken, steps = max(_STORED, _RUN // blocks.size * is_long), cdiv(bits, tile[2])
    stored = 1 if device.runs_cpu_kernels else _STORED
    if steps > most_steps:
        return scan.Config(tile, blocks, summary, taken, stored)
    resident = blocks.period == 1 or taken * blocks.size <= blocks.run
    return scan.Config(tile, blocks, summary, taken, stored, steps, resident)


def _hopper_height(problem: Problem, sizes: Sizes, device: Device) -> int:
    if sizes.counts:
        return min(round_up(problem.queries, 64), ONES_ROWS)
    if exact_blocks(problem, sizes, device):  # the screen's rare branch needs a shorter tile's registers
        return 192
    if not problem.scoring.hits and 2 * _MAX_DEPTH < 8 * problem.row_bytes <= _SHARED_STEPS * _MAX_DEPTH:
        return 192  # more of such wide queries would leave the rows too few stages
    return min(_HEIGHT_COSTS, key=lambda x: round_up(problem.queries, x) * _HEIGHT_COSTS[x])


def scan_grid(config: scan.Config, device: Device) -> int | Persistent:
    """A persistent kernel on Hopper lets the cache drop the rows at once, but the next residue shares their
    lines. Two work-groups of the shortest tile fit a processor."""
    if config.blocks.period == 1 or not runs_on_hopper(device):
        return persistent
    return device.processors() * (2 if config.tile[0] == 64 else 1)


def exact_blocks(problem: Problem, sizes: Sizes, device: Device) -> int:
    """How many blocks a scan for similarities takes first, so that their k-th best screens the others; or 0.

    Their rows cost the whole summary, and the fewer they are, the more of the others pass the screen.
    """
    screens = problem.scoring.metric.beta and _compared_in(problem, device) and runs_on_hopper(device)
    if sizes.counts or not screens:
        return 0
    block, period, run = sizes.blocks
    unit = run * period if period > 1 else _STORED * block
    rows = round_up(ceil((_SCREENED_TOGETHER * problem.k * problem.rows) ** 0.5), unit)
    is_worthwhile = 4 * rows <= problem.rows and rows > (problem.k + period) * block
    return rows // block * is_worthwhile
