"""Feeds a search with a database, wherever that lies."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from jointmatrix.arrays.view import HOST, View
from jointmatrix.backends import devices
from jointmatrix.ops.search.launch import rows_of
from jointmatrix.ops.search.ranks import Metric
from jointmatrix.ops.search.rows import Rows
from jointmatrix.ops.search.search import Progress, Search
from jointmatrix.runtime.places import place_of


def search_all(
    queries: Rows, database: Rows, k: int, metric: Metric, progress: Progress | None = None
) -> tuple[Any, Any]:
    """The scores, in the metric's exact type, and the indices."""
    uploads = database.view.device == HOST != queries.view.device
    if not uploads:
        place_of([queries.view, database.view])
    search = Search(queries, database.length, k, metric, copies=2 if uploads else int(not database.is_clean))
    size = search.sizes.piece
    pieces = (Rows(rows_of(database.view, i, size), database.bits) for i in range(0, database.length, size))
    with closing(_uploaded(pieces, search.buffers) if uploads else _cleaned(pieces, search.buffers)) as ready:
        for piece in ready:
            search.add(piece, progress)
    return search.scores, search.indices


def _cleaned(pieces: Iterator[Rows], buffers: list[View]) -> Generator[View, None, None]:
    for piece in pieces:
        yield piece.copy_to(rows_of(buffers[0], 0, piece.length)) if buffers else piece.view


def _uploaded(pieces: Iterator[Rows], buffers: list[View]) -> Generator[View, None, None]:
    """Two lanes take turns. So the host fills one while the other's piece is copied and searched."""
    device, (rows, row_bytes) = buffers[0].device, buffers[0].geometry.shape
    gpu, work = devices.gpu(device), buffers[0].library.stream(device)
    with gpu.upload_lane(rows * row_bytes) as first, gpu.upload_lane(rows * row_bytes) as second:
        for turn, piece in enumerate(pieces):
            (pinned, stream), target = (first, second)[turn % 2], rows_of(buffers[turn % 2], 0, piece.length)
            if turn < 2:  # earlier work may still use the memory that the buffer was given
                gpu.order(first=work, then=stream)
            else:
                gpu.finish(stream)
            piece.copy_to(View(pinned, target.geometry, HOST, True, piece.view.library, None))
            gpu.start_copy(target.address, pinned, piece.length * row_bytes, stream)
            gpu.order(first=stream, then=work)
            yield target
            gpu.order(first=work, then=stream)
