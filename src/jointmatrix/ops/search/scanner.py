"""What all searches share: the workspace, and a scan of each piece of the database for each batch of queries.

A scan fills a table with one number for each query and each block of rows. The matrix of scores never exists.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, int32, int64, uint8
from jointmatrix.language import cdiv
from jointmatrix.operands.packed import Packed
from jointmatrix.ops.search import config
from jointmatrix.ops.search.kernels import direct, scan
from jointmatrix.ops.search.kernels.order import ALIGNMENT, Blocks
from jointmatrix.ops.search.kernels.scores import Items, Scoring
from jointmatrix.ops.search.metrics import Threshold
from jointmatrix.ops.search.request import Request
from jointmatrix.ops.search.rows import Rows, copy_rows, count_rows
from jointmatrix.ops.search.views import as_bits, as_table, sliced, table
from jointmatrix.runtime.plan import Captured, Recorder


class Step(NamedTuple):
    """One batch and one piece."""

    queries: int
    first_query: int
    first_row: int | Captured
    operands: direct.Operands
    config: direct.Config
    table: View | None  # None if the piece has too few blocks to choose among


class Scanner:
    """Records the scans for each query's `k` nearest rows, or else for its hits at a `threshold`."""

    def __init__(self, plan: Recorder, part: Request, k: int = 0, threshold: Threshold | None = None) -> None:
        (queries, database, metric), device = part[:3], plan.device
        self.plan, self.device, self.part, self.test = plan, device, part, threshold and threshold.test
        if device.runs_cpu_kernels:
            skewed, copies = None, database.view.geometry.dtype is not uint8
        else:
            skewed = None if database.is_clean else database.skewed(config.is_few(queries.length, device))
            copies = not (database.is_clean or skewed)
        self.scoring = Scoring(metric, threshold is not None, threshold.dtype if threshold else int32)
        sides, is_filtered = (queries.length, database.length, queries.clean_bytes), bool(part.where)
        self.problem = config.Problem(*sides, k, self.scoring, copies, skewed, is_filtered, part.reserved)
        self.sizes = config.choose_sizes(self.problem, device)
        self.pitches = config.pitches(self.problem, self.sizes, device)
        parts = config.workspace(self.problem, self.sizes, device)
        memory = plan.scratch((sum(parts.values()),), uint8)
        starts = accumulate(parts.values(), initial=memory.address)
        self.memory = {name: memory._replace(address=start) for name, start in zip(parts, starts)}
        self.queries = queries.cleaned(plan)
        self.own_bits = None if metric.is_distance and not threshold else self.queries.set_bits(plan)

    def lists(self, name: str, dtype: DType, queries: int, length: int) -> View:
        """One of `config.pitches` for each of so many queries."""
        return table(self.memory[name], dtype, queries, length, self.pitches[name])

    def items(self, name: str, dtype: DType, *shape: int) -> Items:
        return Items(self.lists(f"{name}_ranks", dtype, *shape), self.lists(f"{name}_indices", int64, *shape))

    def select(
        self, ranks: View, picks: View | None, blocks: Blocks, best: Items, first: int | Captured
    ) -> None:
        """Merges them into `best`, which holds nothing yet if their `first` row is 0."""
        (dtype, (count, length), _), k = ranks.geometry, best.ranks.geometry.shape[1]
        slots = config.spare_slots(k, self.device)
        spare = self.items("spare", dtype, count, slots) if slots else None
        kernel, shape = config.selecting(k, count, length, blocks, self.device)
        self.plan.launch(kernel, count, ranks, picks, best, spare, first, shape)

    def best_blocks(self, numbers: View, blocks: Blocks, count: int) -> Items:
        """The ranks and first rows of so many for each query."""
        picked = self.items("picked", numbers.geometry.dtype, numbers.geometry.shape[0], count)
        self.select(numbers, None, blocks, picked, first=0)
        return picked

    def steps(self) -> Iterator[Step]:
        """The next step reuses each one's arrays."""
        width, period = self.problem.row_bytes, self.sizes.blocks.period
        for start in range(0, self.problem.rows, self.sizes.piece):
            piece = self.part.database.part(start, self.sizes.piece)
            if self.problem.copies:
                copy = table(self.memory["copy"], uint8, piece.length, width, width)
                piece = copy_rows(self.plan, piece, copy)
            # A product takes whole periods. The rows that are left are taken one query at a time.
            whole = piece.length - piece.length % period
            if whole:
                yield from self._steps(piece.part(0, whole), start, self.sizes.few)
            if whole < piece.length:
                yield from self._steps(piece.part(whole, period), start + whole, few=True)

    def _steps(self, rows: Rows, start: int, few: bool) -> Iterator[Step]:
        scoring, device, base = self.scoring, self.device, self.part.first_row
        first_row = base.holding([base.values[0] + start]) if base else start
        source = rows.source(
            device, self.part.where and as_table(sliced(self.part.where, start, rows.length))
        )
        plain = Blocks(self.sizes.blocks.size)
        blocks = plain if few else self.sizes.blocks
        scans = scoring.hits or cdiv(rows.length, blocks.size) > self.problem.k + blocks.period - 1
        shape = config.direct_config(scoring, blocks if scans else plain, rows.bits, device)
        shape = shape._replace(marked=not few and config.marks_hits(scoring, device))
        terms = self._terms(source) if scans and not (few or self.sizes.counts) else None
        for top in range(0, self.problem.queries, self.sizes.batch):
            queries, numbers = self.queries.part(top, self.sizes.batch), None
            own_bits = self.own_bits and sliced(self.own_bits, top, queries.length)
            operands = direct.Operands(queries.source(device).data, own_bits, source)
            if scans:
                count = config.block_count(rows.length, shape.blocks)
                numbers = self.lists("table", scoring.table_type, queries.length, count)
                if few:
                    groups = cdiv(queries.length * count, shape.subgroups)
                    kernel = config.direct_kernel(direct.scan_few, shape, device)
                    self.plan.launch(kernel, groups, operands, self.test, numbers, shape)
                else:
                    where = None if terms else self._by_residue(source.where)
                    factors = self._factors(queries, rows)
                    self._scan(scan.Operands(*factors, own_bits, terms, where), rows.length, numbers)
            yield Step(queries.length, self.part.first_query + top, first_row, operands, shape, numbers)

    def _terms(self, rows: direct.Source) -> View:
        dtype, blocks = self.scoring.term_type, self.sizes.blocks
        terms = table(self.memory["terms"], dtype, config.term_count(rows.length, blocks), 1, dtype.itemsize)
        count_rows(self.plan, rows, terms, self.test, self.scoring, blocks)
        return terms

    def _by_residue(self, where: View | None) -> View | None:
        if where is None:
            return None
        (dtype, (_, length), (_, step)), period = where.geometry, self.sizes.blocks.period
        return where._replace(geometry=Geometry(dtype, (period, length // period), (step, period * step)))

    def _factors(self, queries: Rows, rows: Rows) -> tuple[Packed, Packed, scan.Skew | None]:
        """The first of `scan.Operands`."""
        (_, (length, width), (pitch, _)), period = rows.view.geometry, self.sizes.blocks.period
        if not self.sizes.shifted_width:
            geometry = Geometry(uint8, (1, queries.length, width), (0, *queries.view.geometry.strides))
            return as_bits(queries.view._replace(geometry=geometry)), as_bits(rows.view), None
        skew = scan.Skew(rows.view.address % ALIGNMENT, pitch)
        sides = queries.length + config.ONES_ROWS * self.sizes.counts, self.sizes.shifted_width
        shifted = self.memory["shifted"]._replace(geometry=Geometry.dense(uint8, (period, *sides)))
        kernel = config.subgroup_kernel(scan.shift, self.device)
        grid = *map(cdiv, sides, scan.SHIFT_TILE), period
        self.plan.launch(kernel, grid, shifted, queries.view, rows.bits, skew)
        span = config.round_up(skew.start + (period - 1) * pitch + width, ALIGNMENT)
        periods = table(rows.view, uint8, length // period, span, period * pitch, -skew.start)
        return as_bits(shifted), as_bits(periods), skew

    def _scan(self, operands: scan.Operands, rows: int, numbers: View) -> None:
        (count, length), k, bounds = numbers.geometry.shape, self.problem.k, None
        problem = self.problem._replace(queries=count, rows=rows)
        shape = config.scan_config(problem, self.sizes, self.device)
        kernel = config.work_group_kernel(scan.scan, self.device)
        start = kernel, config.scan_grid(shape, self.device), operands, self.test
        if exact := config.exact_blocks(problem, self.sizes, self.device):
            self.plan.launch(*start, None, leading := sliced(numbers, 0, exact, axis=1), 0, shape)
            bounds = sliced(self.best_blocks(leading, shape.blocks, k).ranks, k - 1, 1, axis=1)
        self.plan.launch(*start, bounds, sliced(numbers, exact, length, axis=1), exact, shape)
