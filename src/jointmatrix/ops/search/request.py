"""A search as its caller asked for it, and its division into parts that each take one plan."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable
from contextlib import closing
from typing import NamedTuple

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.ops.search import config, streaming
from jointmatrix.ops.search.kernels.scores import Metric
from jointmatrix.ops.search.rows import Rows
from jointmatrix.ops.search.views import sliced
from jointmatrix.runtime.plan import Captured, PlannedCall

Progress = Callable[[int], None]  # is told how many more pairs of a query and a row have been taken
Arrays = tuple[View, ...]


class Request(NamedTuple):
    queries: Rows
    database: Rows
    metric: Metric
    where: View | None = None  # 1-D, on the queries' device
    skips_self: bool = False
    progress: Progress | None = None
    # Of a part:
    first_query: int = 0
    first_row: Captured | None = None  # None is 0. It is no constant, so that one plan serves many parts.
    reserved: int = 0  # the bytes of the workspace that its rows came through

    def run(self, record: Callable[..., None], arrays: Arrays, *options: Hashable) -> Arrays:
        """Runs `record(plan, part, arrays, *options)` for each part, and returns the arrays that they write.
        If none are given, they are the first plan's results."""
        count, length, device = self.queries.length, self.database.length, self.queries.view.device
        uploads = self.database.view.device == HOST != device
        height, size = config.planned_shape(count, length, self.queries.clean_bytes, device, uploads)
        if not (count and length):
            return self._replace(database=self.queries.part(0, 0))._run_part(record, arrays, options)
        if count <= height and length <= size and not uploads:
            return self._run_part(record, arrays, options)
        with closing(self._parts(height, size, uploads)) as parts:
            for part in parts:
                arrays = part._run_part(record, arrays, options)
        return arrays

    def _run_part(self, record: Callable[..., None], arrays: Arrays, options: tuple[Hashable, ...]) -> Arrays:
        part = self._replace(progress=None) if self.progress else self
        results = PlannedCall(record, part, arrays, *options, written=arrays).run()
        if self.progress:
            self.progress(self.queries.length * self.database.length)
        return arrays or tuple([as_view(x, "results") for x in results])

    def _parts(self, height: int, size: int, uploads: bool) -> Generator[Request, None, None]:
        queries, width, starts = self.queries, self.queries.clean_bytes, range(0, self.database.length, size)
        pieces = (self.database.part(start, size) for start in starts)
        with closing(streaming.uploaded(pieces, size, width, queries.view) if uploads else pieces) as ready:
            for rows, start in zip(ready, starts):
                where, first = self.where and sliced(self.where, start, size), Captured(start, "row")
                part = self._replace(
                    database=rows, where=where, first_row=first, reserved=2 * size * width * uploads
                )
                for top in range(0, queries.length, height):
                    yield part._replace(queries=queries.part(top, height), first_query=top)
