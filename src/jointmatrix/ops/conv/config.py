"""Picks the dense kernel's tile. These are pure functions: nothing is timed, and no choice changes a bit."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from typing import Literal, NamedTuple

from jointmatrix.dtypes import DType
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES, LEAST_COPIED_BYTES, PANEL_BYTES
from jointmatrix.language import cdiv
from jointmatrix.ops.common import costs
from jointmatrix.ops.common.costs import Tile, steps, tiles
from jointmatrix.ops.common.hopper_tiles import has_wgmma
from jointmatrix.ops.common.host_tiles import host_grid
from jointmatrix.ops.common.portable_tiles import portable_tiling
from jointmatrix.ops.common.problem import Problem
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.kernel import Persistent, persistent


class Source(Enum):
    """How Hopper brings the patches. Each value is the time that a row takes, beside a matrix's."""

    MATRIX = 1.0  # they are the image itself
    IM2COL = 1.1
    COPIES = 1.5  # the producer's lanes gather them
    ELEMENTS = 6.0  # and through registers


class Layer(NamedTuple):
    problem: Problem  # a batch is a group
    result_type: DType
    source: Source
    pixel_bytes: int  # that the image has for each row of patches
    has_aligned_filters: bool
    is_planar: bool  # its result is not channels-last
    step: int | None  # of `on_accumulator`


class Choice(NamedTuple):
    tile: tuple[int, int, int]
    options: Options
    grid: int | Persistent
    filters: Literal["in place", "padded", "gathered"]  # if they are gathered, so are the patches


class FilterCosts(NamedTuple):
    """In nanoseconds. All processors read the same filters, so a flaw costs more than in a matrix."""

    copy: float  # that pads them to whole tiles
    short_row: float  # for TMA to bring a row that ends within a step
    straddling_row: float  # more for each step of one that does not start on a sector
    missing_row: float


HOPPER_FILTERS = FilterCosts(1500, 6.4, 2.8, 4.0)

_TILES = [(64, 32), (64, 64), (64, 128), (192, 96), (192, 128), *((128, cols) for cols in range(32, 257, 32))]
_COPIED_TILES = [(192, 32), (192, 64)]  # three warpgroups to a producer
_THIN_TILE = (128, 16)
_FEW_TILES = [(64, 64), *((128, cols) for cols in (32, 64, 128, 256))]  # for rare layers
_NARROW = 64  # the most filters in a tile of which a processor holds two
_SHARING_REGISTERS, _PORTABLE_REGISTERS = 80, 128  # so that it does, with a producer and without
_SHARED_WAVES = 4  # with fewer, the second work-group gains nothing
_ELEMENTS_DEPTH = 32  # so that a lane has all its loads of a step in flight
_SECTOR_BYTES = 32
_HOST_SIDE, _HOST_DEPTH, _PLANAR_HEIGHTS, _PACK_COST = 64, 32, (64, 128, 200, 256), 24


def source_of(run_bytes: int, fits_tma: bool) -> Source:
    if run_bytes < LEAST_COPIED_BYTES:
        return Source.ELEMENTS
    return Source.IM2COL if fits_tma and run_bytes == PANEL_BYTES else Source.COPIES


def choose(layer: Layer, device: Device) -> Choice:
    if device.runs_cpu_kernels:
        return _for_host(layer, device)
    if has_wgmma(layer.problem, device.target) and not layer.step and layer.problem.k:
        return _for_hopper(layer, device.processors())
    return _for_any_gpu(layer, device)


def _for_host(layer: Layer, device: Device) -> Choice:
    """The compiler joins tiles into blocks that suit the caches, but not those of several images' planes."""
    heights = _PLANAR_HEIGHTS if layer.is_planar and not device.check else [_HOST_SIDE]
    rows = min(heights, key=lambda x: cdiv(layer.problem.m, x) * (x + _PACK_COST))
    tile, grid = (rows, _HOST_SIDE, layer.step or _HOST_DEPTH), host_grid(layer.problem, device.processors())
    return Choice(tile, Options(work_group=True, for_host=True), grid, "in place")


def _for_any_gpu(layer: Layer, device: Device) -> Choice:
    """The product's tile, but narrower for few filters: gathering the patches is the greater cost."""
    problem = layer.problem
    (rows, cols, depth), stages = portable_tiling(problem, device.target, device.processors(), False, True)
    if problem.n <= _NARROW and problem.acc_type.bits == 32:
        rows, cols = 128, max(16, 1 << (problem.n - 1).bit_length())
    if rows > cols or layer.source is Source.ELEMENTS:
        depth = min(depth, PANEL_BYTES // 2 // problem.a_type.itemsize)
    options = Options(work_group=True, portable=True, stages=stages, row_major=True)
    if cols <= _NARROW and problem.acc_type.bits == 32:
        options = replace(options, registers=_PORTABLE_REGISTERS)
    filters: Literal["in place", "padded"] = "in place" if layer.has_aligned_filters else "padded"
    return Choice((rows, cols, layer.step or depth), options, tiles(problem, rows, cols), filters)


def _for_hopper(layer: Layer, processors: int) -> Choice:
    problem, is_by_elements = layer.problem, layer.source is Source.ELEMENTS
    size = problem.a_type.itemsize
    length = problem.k * size
    may_gather = problem.batches == 1 and not is_by_elements and length % LEAST_COPIED_BYTES == 0

    def with_tile(tile: Tile) -> tuple[float, Choice]:
        (rows, cols), waves = tile, cdiv(tiles(problem, *tile), processors)
        # With many tiles, filters that would just fill half a step are better gathered into a whole one.
        is_short = length < PANEL_BYTES // 2 or (length == PANEL_BYTES // 2 and waves == 1)
        step_bytes = _ELEMENTS_DEPTH * size if is_by_elements else PANEL_BYTES // (2 if is_short else 1)
        options = Options(work_group=True, row_major=True)
        is_wide = cols * layer.result_type.itemsize > PANEL_BYTES  # its store buffers take a stage's room
        is_worth_sharing = is_by_elements or (problem.n <= cols and waves >= _SHARED_WAVES and not is_wide)
        if rows == 128 and cols <= _NARROW and is_worth_sharing:
            options = replace(options, registers=_SHARING_REGISTERS, stages=3 if is_wide else 4)
        choice = Choice((rows, cols, step_bytes // size), options, persistent, "in place")
        time, flaws = _nanoseconds(layer, tile, processors), waves * _flaws(layer, cols, step_bytes)
        if may_gather and (length < step_bytes if waves > 1 else not layer.has_aligned_filters):
            return time, choice._replace(filters="gathered")
        if flaws > HOPPER_FILTERS.copy or not layer.has_aligned_filters:
            early = replace(options, pdl_wait=True)
            return time + HOPPER_FILTERS.copy, choice._replace(options=early, filters="padded")
        return time + flaws, choice

    choices = _TILES + _COPIED_TILES * (layer.source is Source.COPIES)
    choices = _FEW_TILES if layer.is_planar or is_by_elements else choices
    choices = [_THIN_TILE] if problem.n <= _THIN_TILE[1] else choices
    return min(map(with_tile, choices), key=lambda pair: pair[0])[1]


def _nanoseconds(layer: Layer, tile: Tile, processors: int) -> float:
    """As a product, whose rows come more slowly, but which finds most of them in the cache."""
    (_, m, n, k), size = layer.problem[:4], layer.problem.a_type.itemsize
    share = (m * min(layer.pixel_bytes / size, k) + n * k + m * n) / ((m + n) * k + m * n)
    row, memory = costs.HOPPER.row * layer.source.value, costs.HOPPER.memory_byte * share
    constants = costs.HOPPER._replace(row=row, missing_row=0, memory_byte=memory)
    return costs.nanoseconds(layer.problem, tile, 1, processors, constants)


def _flaws(layer: Layer, cols: int, step_bytes: int) -> float:
    """What a tile loses to filters that are not padded."""
    problem, constants = layer.problem, HOPPER_FILTERS
    length, present = problem.k * problem.a_type.itemsize, min(cols, problem.n)
    in_step = constants.missing_row * (cols - present)
    in_step += constants.straddling_row * present * (length % _SECTOR_BYTES == CHUNK_BYTES)
    return steps(problem) * in_step + constants.short_row * present * (length % step_bytes != 0)
