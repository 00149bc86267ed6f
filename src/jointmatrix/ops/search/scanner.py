"""What all searches share: the workspace, and a scan of each piece of the database for each batch of queries.

A scan fills a table with one number for each query and each block of rows. The matrix of scores never exists.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from jointmatrix.arrays.view import HOST, Geometry, View
from jointmatrix.dtypes import DType, int32, int64, uint8
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.language import Const, apply, cdiv, convert, group_id, load, store
from jointmatrix.operands.array import scratch
from jointmatrix.ops.search import config, direct, heap, hopper, repeats, selection, streaming
from jointmatrix.ops.search.items import Items
from jointmatrix.ops.search.launch import launch, retyped, rows_of, table
from jointmatrix.ops.search.metrics import Metric, Threshold
from jointmatrix.ops.search.order import RUN, Blocks
from jointmatrix.ops.search.rows import Rows
from jointmatrix.ops.search.summaries import marks_hits
from jointmatrix.runtime.places import place_of

Progress = Callable[[int], None]  # is told how many more pairs of a query and a row have been taken


class Request(NamedTuple):
    queries: Rows
    database: Rows
    metric: Metric
    where: View | None = None  # 1-D, on the queries' device
    skips_self: bool = False
    progress: Progress | None = None

    def replayed(self, search: Callable[[], tuple[Any, ...]], *options: Hashable) -> tuple[Any, ...]:
        """`search()`, which depends on nothing but the request and the options."""
        if self.progress:
            return search()
        inputs = [self.queries.view, self.database.view, *([self.where] if self.where else [])]
        return repeats.replayed(search, inputs, (self.queries.bits, self.metric, self.skips_self, *options))


class Step(NamedTuple):
    """One batch and one piece."""

    first_query: int
    first_row: int
    inputs: tuple[View, View | None, direct.Source]  # the first arguments of the kernels of `direct`
    config: config.Direct
    table: View | None  # None if the piece has too few blocks to choose among


class _Skew(NamedTuple):
    start: int  # of the first row, in bytes past a multiple of 16
    pitch: int
    height: int  # of each shifted copy of the queries


class _Shifting(NamedTuple):
    tile: tuple[int, int] = (8, 64)
    options: Options = Options(unchecked=True)


def _shift(shifted: Any, queries: Any, bits: Any, skew: Any, config: Const) -> None:
    """For each residue, the queries and then rows with all bits set, as far past 16 bytes as its rows are."""
    top, left, residue = group_id(0) * config.tile[0], group_id(1) * config.tile[1], group_id(2)
    start = left - (skew.start + residue * skew.pitch) % CHUNK_BYTES

    def byte(x: Any, i: Any, j: Any) -> Any:
        mask = (1 << min(max(bits - 8 * (start + j), 0), 8)) - 1 if start + j >= 0 else 0
        return x if top + i < queries.shape[0] else convert(mask, uint8)

    x = apply(byte, load(queries, (top, start), config.tile, "a"), coords=True)
    store(shifted[residue * skew.height : (residue + 1) * skew.height], (top, left), x)


class Scanner:
    """For each query's `k` nearest rows, or else for its hits at a `threshold`."""

    def __init__(self, request: Request, k: int = 0, threshold: Threshold | None = None) -> None:
        (queries, database, metric), like = request[:3], request.queries.view
        self.request, self.test = request, threshold.test if threshold else None
        self.uploads = database.view.device == HOST != like.device
        self.place = place = place_of([like] if self.uploads else [like, database.view])
        self.on_cpu, row_bytes, skewed = place.runs_cpu_kernels, queries.clean_bytes, None
        if self.uploads or self.on_cpu:
            copies = 2 if self.uploads else int(database.view.geometry.dtype is not uint8)
        else:
            skewed = None if database.is_clean else database.skewed(config.is_few(queries.length, place))
            copies = int(not (database.is_clean or skewed))
        scoring, filtered = (
            config.choose_scoring(metric, threshold),
            request.where is not None,
        )
        self.problem = config.Problem(
            queries.length, database.length, row_bytes, k, scoring, copies, skewed, filtered
        )
        self.sizes = config.choose_sizes(self.problem, place)
        self.pitches = config.list_bytes(self.problem, self.sizes, place)
        *self.offsets, size = accumulate(config.workspace(self.problem, self.sizes, place), initial=0)
        memory = scratch((size + config.ALIGNMENT,), uint8, like)
        self.memory = memory._replace(address=config.round_up(memory.address, config.ALIGNMENT))
        self.queries = queries.cleaned()
        by_xor = config.direct(scoring, Blocks(RUN), queries.bits, self.on_cpu).by_xor
        self.own_bits = None if by_xor and not threshold else self.queries.set_bits()

    def lists(self, name: str, dtype: DType, queries: int, length: int) -> View:
        """One of `config.Pitches` for each of so many queries."""
        part = self.pitches._fields.index(name)
        return table(self.memory, dtype, queries, length, self.pitches[part], self.offsets[part])

    def select(self, listed: View, picks: View | None, blocks: Blocks, best: Items, first: int) -> None:
        """Merges ranks into `best`, which holds nothing yet if their `first` row is 0."""
        (dtype, (count, length), _), k, spare = listed.geometry, best.ranks.geometry.shape[1], None
        if slots := config.spare_slots(k, self.place):
            spare = (
                self.lists("spare_ranks", dtype, count, slots),
                self.lists("spare_indices", int64, count, slots),
            )
        kernel, shape = (
            (heap if self.on_cpu else selection).select,
            config.selection(k, count, length, blocks, self.place),
        )
        launch(kernel, count, listed, picks, best, spare, first, k if first else 0, config=shape)

    def best_blocks(self, numbers: View, blocks: Blocks, count: int) -> Items:
        """The ranks and first rows of so many for each query."""
        dtype, (queries, _), _ = numbers.geometry
        picked = Items(
            self.lists("picked_ranks", dtype, queries, count), self.lists("picks", int64, queries, count)
        )
        self.select(numbers, None, blocks, picked, first=0)
        return picked

    def steps(self) -> Generator[Step, None, None]:
        """The next step reuses each one's arrays. Close the generator: it may hold page-locked memory."""
        database, size, first_row = self.request.database, self.sizes.piece, 0
        width, starts = self.problem.row_bytes, self.offsets[len(self.pitches) + 2 :]
        buffers = [table(self.memory, uint8, size, width, width, start) for start in starts]
        parts = (database.part(start, size) for start in range(0, database.length, size))
        period = config.period_of(self.problem, self.sizes.few)
        with closing((streaming.uploaded if self.uploads else streaming.copied)(parts, buffers)) as pieces:
            for piece in pieces:
                # A product takes whole periods. The rows that are left are taken one query at a time.
                whole = piece.length - piece.length % period
                for rows in piece.part(0, whole), piece.part(whole, period):
                    if rows.length:
                        yield from self._steps_of(rows, first_row, self.sizes.few or rows.length < period)
                        first_row += rows.length

    def _steps_of(self, rows: Rows, first_row: int, few: bool) -> Iterator[Step]:
        problem, sizes, where = self.problem, self.sizes, self.request.where
        if where is not None:
            dtype, _, (step,) = where.geometry
            geometry = Geometry(dtype, (1, rows.length), (0, step))
            where = View(where.address + first_row * step, geometry, *where[2:])
        blocks = Blocks(sizes.block, config.period_of(problem, few))
        scans = problem.scoring.hits or cdiv(rows.length, blocks.size) > problem.k + blocks.period - 1
        blocks, source = blocks if scans else Blocks(blocks.size), rows.source(where, self.on_cpu)
        shape = config.direct(problem.scoring, blocks, self.request.queries.bits, self.on_cpu)
        if not few and config.runs_on_hopper(self.place):
            shape = shape._replace(marked=marks_hits(problem.scoring))
        terms = self._row_terms(source, blocks.period) if scans and sizes.counts and not few else None
        for start in range(0, problem.queries, sizes.batch):
            queries = rows_of(self.queries.view, start, sizes.batch)
            own_bits, count = (
                self.own_bits and rows_of(self.own_bits, start, sizes.batch),
                queries.geometry.shape[0],
            )
            inputs = (
                queries if self.on_cpu else retyped(queries, source.data.geometry.dtype),
                own_bits,
                source,
            )
            numbers = None
            if scans:
                dtype = int32 if problem.scoring.hits else problem.scoring.metric.rank_type
                numbers = self.lists("table", dtype, count, config.block_count(rows.length, blocks))
                if few:
                    groups = cdiv(count * numbers.geometry.shape[1], shape.subgroups)
                    launch(direct.scan_few, groups, *inputs, self.test, numbers, config=shape)
                else:
                    self._multiply(queries, own_bits, rows, terms, where, numbers)
            yield Step(start, first_row, inputs, shape, numbers)
            if self.request.progress:
                self.request.progress(rows.length * count)

    def _row_terms(self, source: direct.Source, period: int) -> View:
        scoring, length = self.problem.scoring, config.round_up(source.length, RUN * period)
        dtype, start = scoring.term_type, self.offsets[len(self.pitches)]
        terms = table(self.memory, dtype, length, 1, dtype.itemsize, start)
        shape = config.direct(scoring, Blocks(RUN, period), source.bits, self.on_cpu)
        launch(direct.row_terms, length // shape.share, source, terms, self.test, config=shape)
        return terms

    def _multiply(
        self,
        queries: View,
        own_bits: View | None,
        rows: Rows,
        terms: View | None,
        where: View | None,
        numbers: View,
    ) -> None:
        part = self.problem._replace(queries=queries.geometry.shape[0], rows=rows.length)
        kernel, grid, shape = config.scanning(part, self.sizes, self.place)
        if self.on_cpu:
            (count, _), (pitch, _) = queries.geometry[1:]
            queries = table(queries, uint8, count, rows.view.geometry.shape[1], pitch)  # padding costs time
            launch(kernel, grid, queries, rows.view, own_bits, terms, self.test, numbers, config=shape)
            return
        operands, period = (queries, rows.view, None), config.period_of(part, False)
        if terms is None and where is not None:  # the scan counts the rows' bits itself
            dtype, _, (_, step) = where.geometry
            terms = where._replace(
                geometry=Geometry(dtype, (period, rows.length // period), (step, period * step))
            )
        arrays = self._shifted(queries, rows, part.skewed) if part.skewed else operands
        scan = partial(launch, kernel, grid, *arrays, own_bits, terms, self.test, config=shape)
        if kernel is not hopper.hopper_scan:
            scan(numbers)
        elif exact := config.exact_blocks(part, self.sizes, self.place):
            dtype, (count, _), (pitch, _) = numbers.geometry
            leading, picked = (
                table(numbers, dtype, count, exact, pitch),
                self.lists("picked_ranks", dtype, count, part.k),
            )
            bounds = table(picked, dtype, count, 1, self.pitches.picked_ranks, (part.k - 1) * dtype.itemsize)
            scan(leading, None, 0)
            self.best_blocks(leading, Blocks(shape.block, period), part.k)
            scan(numbers, bounds, exact * shape.block)
        else:
            scan(numbers, None, 0)

    def _shifted(self, queries: View, rows: Rows, skewed: config.Skewed) -> tuple[View, View, _Skew]:
        """The operands of `scan.corners`."""
        (period, width, pitch), shape = skewed, _Shifting()
        skew = _Skew(rows.view.address % CHUNK_BYTES, pitch, queries.geometry.shape[0] + config.MASK_ROWS)
        shifted = table(
            self.memory, uint8, period * skew.height, width, width, self.offsets[len(self.pitches) + 1]
        )
        grid = cdiv(skew.height, shape.tile[0]), cdiv(width, shape.tile[1]), period
        launch(_shift, grid, shifted, queries, rows.bits, skew, config=shape)
        span = config.round_up(skew.start + (period - 1) * pitch + rows.view.geometry.shape[1], CHUNK_BYTES)
        return (
            shifted,
            table(rows.view, uint8, rows.length // period, span, period * pitch, -skew.start),
            skew,
        )
