"""`jm.pairwise` and `jm.nearest`."""

from __future__ import annotations

import operator
from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.backends import devices
from jointmatrix.dtypes import DType, bit, float32, float64, int32, int64
from jointmatrix.operands.array import allocator, scratch, to_device
from jointmatrix.operands.packed import Packed
from jointmatrix.ops.matmul.api import matmul
from jointmatrix.ops.matmul.repack import copy_into
from jointmatrix.ops.search import cluster
from jointmatrix.ops.search.config import MAX_K
from jointmatrix.ops.search.ranks import Metric, similarity
from jointmatrix.ops.search.repeats import search_again
from jointmatrix.ops.search.rows import Rows, check_bytes, check_widths, count_bits, read_rows
from jointmatrix.ops.search.search import Progress
from jointmatrix.ops.search.streaming import search_all
from jointmatrix.runtime.places import place_of

METRICS = ("hamming", "tanimoto")


def pairwise(x: Any, y: Any, metric: str = "hamming") -> Any:
    """The score of each row of `x` against each row of `y`: two uint8 arrays of packed bits, or two `Packed`.

    "hamming" gives int32 counts of the bits that differ. "tanimoto" gives float32 similarities: the bits in
    both rows over the bits in either, and 0 for two empty rows.
    """
    _check_call(("x", "y"), x, y, metric)
    left, right = _read(x, "x"), _read(y, "y")
    check_widths(("x", "y"), left.bits, right.bits)
    place_of([left.view, right.view])
    if not isinstance(x, Packed):
        x, y = Packed(x, bit, (left.length, left.bits)), Packed(y, bit, (right.length, right.bits))
    if not hasattr(y.data, "T"):  # DLPack alone promises none
        y = to_device(y, right.view.device)
    if metric == "hamming":
        return matmul(x, y.T, op="xor")
    counts: Any = [count_bits(z.cleaned(), scratch((z.length, 1), int32, left.view)) for z in (left, right)]

    def tanimoto(both: Any, row: Any, col: Any) -> Any:
        return similarity(both, counts[0][row, 0] + counts[1][col, 0] - both, float32)

    return matmul(x, y.T, op="and", epilogue=tanimoto)


def nearest(queries: Any, database: Any, k: int, metric: str = "hamming") -> tuple[Any, Any]:
    """The scores and the int64 indices of each query's `k` nearest rows of `database`, the nearest first.

    Rows and scores are as in `pairwise`. The result is exact, and the lower index wins a tie. It runs where
    the queries are. The database may be there too, or be a host array, a memory map or a Dask array.
    """
    return nearest_with_progress(queries, database, k, metric, None)


def nearest_with_progress(
    queries: Any, database: Any, k: int, metric: str, progress: Progress | None
) -> tuple[Any, Any]:
    names = "queries", "database"
    _check_call(names, queries, database, metric)
    wanted = _read(queries, "queries")
    if cluster.is_dask_array(database):
        check_bytes("database", database.dtype, database.shape)
        rows, length, bits = None, database.shape[0], 8 * database.shape[1]
    else:
        rows = _read(database, "database")
        length, bits = rows.length, rows.bits
    check_widths(names, wanted.bits, bits)
    k, exact, like = _checked_k(k, length), Metric.of(metric, bits), wanted.view

    if not wanted.length:
        scores, indices = (allocator((0, k), dtype, like)()[0] for dtype in (exact.score_type, int64))
    elif rows is None:
        found = cluster.search_chunks(to_device(queries, HOST), database, k, exact, like.device)
        _checked_k(k, found.rows)  # Dask may not have known the length
        scores, indices = _beside(found.scores, like), _beside(found.indices, like)
    elif progress:
        scores, indices = search_all(wanted, rows, k, exact, progress)
    else:
        scores, indices = search_again(wanted, rows, k, exact)
    if exact.score_type is float64:
        scores = _converted(as_view(scores, "scores"), float32, like)
    return like.library.adopt(scores, like), like.library.adopt_indices(indices, like)


def _check_call(names: tuple[str, str], x: Any, y: Any, metric: Any) -> None:
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"metric must be 'hamming' or 'tanimoto', not {metric!r}")
    if isinstance(x, Packed) != isinstance(y, Packed):
        packed, plain = names if isinstance(x, Packed) else names[::-1]
        raise TypeError(
            f"{packed} is a Packed but {plain} is not, and their bit orders may differ; if both have the "
            f"lowest bit first, pass {packed}.data, or wrap {plain} in jm.Packed"
        )


def _read(x: Any, name: str) -> Rows:
    if cluster.is_dask_array(x):
        raise TypeError(f"only nearest's database may be a Dask array, not {name}; pass {name}.compute()")
    if not isinstance(x, Packed):
        return read_rows(x, name)
    if x.dtype is not bit:
        raise TypeError(f"{name} must hold bits, but it is a Packed of {x.dtype}; use jm.pack(x, jm.bit)")
    if len(x.shape) != 2 or x.axis != 1:
        raise ValueError(
            f"{name} must have the shape (rows, bits) and be packed along its rows, but it has the shape "
            f"{x.shape} and is packed along axis {x.axis}; pack a 2-D array with axis=-1"
        )
    return Rows(x._view(), x.shape[1])


def _checked_k(k: Any, rows: float) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, not {k!r}")
    count = operator.index(k)
    if not 1 <= count <= MAX_K:
        raise ValueError(f"k must be from 1 to {MAX_K}, not {count}; jm.pairwise gives all scores")
    if count > rows:
        raise ValueError(f"k is {count}, but the database has only {rows} rows; use a smaller k")
    return count


def _converted(source: View, dtype: DType, like: View) -> Any:
    result = allocator(source.geometry.shape, dtype, like)()[0]
    copy_into(as_view(result, "result"), source)
    return result


def _beside(array: Any, like: View) -> Any:
    """A contiguous NumPy array's values, in `like`'s library and on its device."""
    source = as_view(array, "result")
    if like.device == HOST:
        return _converted(source, source.geometry.dtype, like)
    result, address = allocator(array.shape, source.geometry.dtype, like)()
    devices.gpu(like.device).copy(address, source.address, array.nbytes, like.library.stream(like.device))
    return result
