"""Brings the pieces of a database, and small arrays, to the queries' device."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.backends import devices
from jointmatrix.operands.array import scratch, to_device
from jointmatrix.ops.search.launch import rows_of
from jointmatrix.ops.search.rows import Rows


def copied(pieces: Iterable[Rows], buffers: list[View]) -> Generator[Rows, None, None]:
    """Clean copies, if there is a buffer for them."""
    for piece in pieces:
        yield piece.copy_to(rows_of(buffers[0], 0, piece.length)) if buffers else piece


def uploaded(pieces: Iterable[Rows], buffers: list[View]) -> Generator[Rows, None, None]:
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
            yield Rows(target, 8 * row_bytes)
            gpu.order(first=work, then=stream)


def upload(array: NDArray[Any], like: View) -> View:
    """A copy in `like`'s library and on its device."""
    source = as_view(np.ascontiguousarray(array), "array")
    result = scratch(array.shape, source.geometry.dtype, like)
    if like.device == HOST:
        to_device(result.owner, HOST)[...] = array
    elif array.size:
        devices.gpu(like.device).copy(
            result.address, source.address, array.nbytes, like.library.stream(like.device)
        )
    return result
