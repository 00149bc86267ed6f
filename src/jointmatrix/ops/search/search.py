"""One search, on the queries' device. It takes the database piece by piece, and keeps the best so far.

For each piece and batch of queries:
1. The product gives only the best rank in each block of neighbouring rows.
2. Each query picks its k best blocks, the lower on a tie. A row outside them has k better rows, one in each.
3. The rows of those blocks are ranked again, and the k best of them and of the earlier pieces are selected.
No step depends on the order of the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.compiler.language import cdiv
from jointmatrix.dtypes import int32, int64, uint8
from jointmatrix.operands.array import allocator, scratch
from jointmatrix.ops.search import config, cpu, gpu, scan, selection
from jointmatrix.ops.search.launch import launch, retyped, rows_of, table
from jointmatrix.ops.search.ranks import Metric
from jointmatrix.ops.search.rows import Rows, count_bits
from jointmatrix.runtime.places import place_of

Progress = Callable[[int], None]  # is told how many more pairs of a query and a row have been taken


class Search:
    def __init__(self, queries: Rows, rows: int, k: int, metric: Metric, copies: int) -> None:
        """`copies` is how many `buffers` are wanted, each with room for a piece of clean rows."""
        self.place, self.k, self.metric, self.seen = place_of([queries.view]), k, metric, 0
        self.on_cpu = self.place.runs_cpu_kernels
        self.queries, row_bytes = queries.cleaned(), queries.clean_bytes
        self.word_type = config.word_type(row_bytes, self.on_cpu)
        self.problem = problem = config.Problem(queries.length, rows, row_bytes, k, metric, copies)
        self.sizes = piece, _, block, _, _ = config.choose_sizes(problem, self.place)
        self.counting = config.counting(metric, block, row_bytes, self.on_cpu)

        self.scores, self.indices = (
            allocator((queries.length, k), dtype, queries.view)()[0] for dtype in (metric.score_type, int64)
        )
        self.best = (
            retyped(as_view(self.scores, "scores"), metric.rank_type),
            as_view(self.indices, "indices"),
        )

        self.pitches = config.list_bytes(problem, piece, block)
        *self.offsets, size = accumulate(config.workspace(problem, self.sizes), initial=0)
        memory = scratch((size + config.ALIGNMENT,), uint8, queries.view)
        self.memory = memory._replace(address=config.round_up(memory.address, config.ALIGNMENT))
        self.buffers = [table(self.memory, uint8, piece, row_bytes, row_bytes, x) for x in self.offsets[5:]]
        self.query_bits: View | None = None

    def add(self, rows: View, progress: Progress | None) -> None:
        """Takes the next piece of the database: clean rows, on this device."""
        length, (_, batch, block, _, counts) = rows.geometry.shape[0], self.sizes
        row_bits = None
        if counts and length > self.k * block:
            padded = config.round_up(length, config.MAX_BLOCK)
            row_bits = table(self.memory, int32, padded, 1, int32.itemsize, self.offsets[4])
            count_bits(rows, row_bits, 0 if self.metric.tanimoto else scan.PAST_THE_END)
        for start in range(0, self.queries.geometry.shape[0], batch):
            self._add_to_batch(start, rows, row_bits)
            if progress:
                progress(length * min(batch, self.queries.geometry.shape[0] - start))
        self.seen += length

    def _add_to_batch(self, start: int, rows: View, row_bits: View | None) -> None:
        (_, batch, block, few, _), k, rank_type = self.sizes, self.k, self.metric.rank_type
        queries, kernels = rows_of(self.queries, start, batch), cpu if self.on_cpu else gpu
        count, blocks = queries.geometry.shape[0], cdiv(rows.geometry.shape[0], block)
        shapes = (rank_type, blocks), (rank_type, k), (int64, k), (rank_type, min(blocks, k) * block)
        minima, picked_ranks, picks, ranks = (
            table(self.memory, dtype, count, cols, pitch, offset)
            for (dtype, cols), pitch, offset in zip(shapes, self.pitches, self.offsets)
        )
        words = retyped(queries, self.word_type), retyped(rows, self.word_type)
        if blocks > k:
            if few:
                groups = cdiv(count * blocks, self.counting.subgroups)
                launch(kernels.scan_few, groups, *words, minima, config=self.counting)
            else:
                part = self.problem._replace(queries=count, rows=rows.geometry.shape[0])
                kernel, grid, shape = config.scanning(part, self.sizes, self.place)
                launch(kernel, grid, queries, rows, self._query_bits(start), row_bits, minima, config=shape)
            self._select(minima, None, (picked_ranks, picks), first=0, sign=1)
        chosen = picks if blocks > k else None
        grid = cdiv(ranks.geometry.shape[1], self.counting.share), count
        launch(kernels.rescan, grid, *words, chosen, ranks, config=self.counting)
        best = rows_of(self.best[0], start, batch), rows_of(self.best[1], start, batch)
        self._select(ranks, chosen, best, self.seen, -1 if self.metric.tanimoto else 1)

    def _query_bits(self, start: int) -> View | None:
        if not self.metric.tanimoto:
            return None
        if self.query_bits is None:
            column = scratch((self.queries.geometry.shape[0], 1), int32, self.queries)
            self.query_bits = count_bits(self.queries, column)
        return rows_of(self.query_bits, start, self.sizes.batch)

    def _select(
        self, listed: View, picks: View | None, best: tuple[View, View], first: int, sign: int
    ) -> None:
        count, length = listed.geometry.shape
        shape = config.selection(self.k, count, length, self.sizes.block if picks else 1, sign, self.place)
        kernel = cpu.select if self.on_cpu else selection.select
        launch(kernel, count, listed, picks, *best, first, self.k if first else 0, config=shape)
