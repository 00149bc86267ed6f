"""Brings the pieces of a database, and small arrays, to the queries' device."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.libraries import NUMPY, as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.dtypes import uint8
from jointmatrix.ops.search.rows import Rows, copy_rows
from jointmatrix.ops.search.views import sliced
from jointmatrix.runtime.array import scratch, to_device
from jointmatrix.runtime.device import gpu_of
from jointmatrix.runtime.plan import PlannedCall


def uploaded(pieces: Iterable[Rows], rows: int, row_bytes: int, like: View) -> Generator[Rows, None, None]:
    """Two lanes take turns. So the host fills one while the other's piece is copied and searched.

    Close the generator: it holds page-locked memory.
    """
    gpu, work = gpu_of(like.device), like.library.stream(like.device)
    buffers = [scratch((rows, row_bytes), uint8, like) for _ in range(2)]
    with gpu.upload_lane(rows * row_bytes) as first, gpu.upload_lane(rows * row_bytes) as second:
        for turn, piece in enumerate(pieces):
            (pinned, stream), target = (first, second)[turn % 2], sliced(buffers[turn % 2], 0, piece.length)
            if turn < 2:  # earlier work may still use the memory that the buffer was given
                gpu.order(first=work, then=stream)
            else:
                gpu.finish(stream)
            staged = View(pinned, target.geometry, HOST, True, NUMPY, None)
            PlannedCall(copy_rows, piece, staged, written=[staged]).run()
            gpu.start_copy(target.address, pinned, piece.length * row_bytes, stream)
            gpu.order(first=stream, then=work)
            yield Rows(target, 8 * row_bytes)
            gpu.order(first=work, then=stream)


def upload(array: NDArray[Any], like: View) -> View:
    """A copy in `like`'s library and on its device."""
    source = as_view(np.ascontiguousarray(array), "array")
    result = scratch(array.shape, source.geometry.dtype, like)
    if like.device == HOST:
        to_device(result.owner, HOST)[...] = array
    elif array.size:
        gpu_of(like.device).copy(
            result.address, source.address, array.nbytes, like.library.stream(like.device)
        )
    return result
