"""`jm.pairwise`, `jm.nearest`, `jm.within` and `jm.butina`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jointmatrix.arrays.libraries import as_view, find_view
from jointmatrix.arrays.view import HOST
from jointmatrix.dtypes import DType, as_dtype, bit, boolean, int32, uint8
from jointmatrix.operands.packed import Packed
from jointmatrix.ops.matmul.api import matmul
from jointmatrix.ops.search import dask
from jointmatrix.ops.search.arguments import (
    Given,
    check_kinds,
    check_packed,
    check_widths,
    read_rows,
    row_bits,
)
from jointmatrix.ops.search.butina import find_clusters
from jointmatrix.ops.search.config import MAX_K
from jointmatrix.ops.search.kernels.scores import NO_ROW, Metric
from jointmatrix.ops.search.metrics import (
    Number,
    Tversky,
    check_metric,
    ranked_metric,
    read_metric,
    read_threshold,
)
from jointmatrix.ops.search.nearest import find_nearest
from jointmatrix.ops.search.pairwise import record_scores
from jointmatrix.ops.search.request import Progress, Request
from jointmatrix.ops.search.results import with_scores
from jointmatrix.ops.search.rows import Rows
from jointmatrix.ops.search.streaming import upload
from jointmatrix.ops.search.views import as_table, table
from jointmatrix.ops.search.within import HitSearch, find_within
from jointmatrix.runtime.array import _on_host, to_device
from jointmatrix.runtime.device import device_of
from jointmatrix.runtime.plan import PlannedCall


def pairwise(x: Any, y: Any, metric: str | Tversky = "hamming", *, out_dtype: Any = None) -> Any:
    """The score of each row of bits in `x` against each in `y`. A 1-D array is one row, and gives no axis.

    "hamming" gives int32 counts of the bits that differ. "tanimoto", "dice", "cosine" and a `Tversky` give
    float32 similarities, which are 0 for an empty row.
    """
    check_metric(metric)
    first, second = _read(x, "x", metric, one_row=True), _read(y, "y", metric, one_row=True)
    left, right, kinds = first.rows, second.rows, (first.kind, second.kind)
    check_kinds(("x", "y"), kinds)
    check_widths(("x", "y"), left.bits, right.bits)
    device_of([left.view, right.view])
    exact, like = read_metric(metric, left.bits), left.view
    dtype, shape = _score_type(out_dtype, exact, left.bits), (*first.leading, *second.leading)
    is_product = exact.is_distance and dtype is int32 and set(kinds) in ({"uint8"}, {"Packed"})
    if is_product and len(shape) == 2:
        if not isinstance(x, Packed):
            x, y = Packed(x, bit, (left.length, left.bits)), Packed(y, bit, (right.length, right.bits))
        if not hasattr(y.data, "T"):  # DLPack alone promises none
            y = to_device(y, right.view.device)
        return matmul(x, y.T, op="xor")

    return like.library.adopt(PlannedCall(record_scores, left, right, exact, shape, dtype).run(), like)


def nearest(
    queries: Any,
    database: Any = None,
    k: int | None = None,
    metric: str | Tversky = "hamming",
    *,
    where: Any = None,
) -> tuple[Any, Any]:
    """The scores and the int64 indices of each query's `k` nearest rows of `database`, the nearest first.

    Rows and scores are as in `pairwise`. The result is exact, and the lower index wins a tie. It runs where
    the queries are. The database may be there too, or be a host array, a memory map or a Dask array. With
    None, each query is searched for among the others. Only rows for which `where` is True count.
    """
    return nearest_with_progress(queries, database, k, metric, where, None)


def within(
    queries: Any,
    database: Any = None,
    threshold: Number | None = None,
    metric: str | Tversky = "hamming",
    *,
    where: Any = None,
) -> tuple[Any, Any, Any]:
    """The offsets, scores and indices of all rows that are at least as near as `threshold`.

    Query i has `offsets[i]:offsets[i + 1]` of the other two, in the order of `nearest`, whose arguments it
    takes. The threshold is the decimal as typed, and is compared exactly: 7/10 passes 0.7.
    """
    return within_with_progress(queries, database, threshold, metric, where, None)


def butina(rows: Any, threshold: Number, metric: str | Tversky = "tanimoto") -> tuple[Any, Any]:
    """Each row's cluster, and each cluster's centroid, as RDKit's `Butina.ClusterData` numbers them.

    Neighbours are as in `within`. In the order of their numbers of neighbours, and the higher index first on
    a tie, each row that is still free becomes a centroid, and takes its neighbours that are still free.
    """
    return butina_with_progress(rows, threshold, metric, None)


class _Call(NamedTuple):
    """The checked arguments of `nearest` or `within`."""

    queries: Rows
    leading: tuple[int, ...]
    rows: Rows | None  # None for a Dask array
    database: Any
    length: float  # NaN if Dask does not know it
    metric: Metric
    where: Any

    def request(self, progress: Progress | None) -> Request:
        assert self.rows is not None
        like, where = self.queries.view, None
        if self.where is not None:
            given = self.where.compute() if dask.is_dask_array(self.where) else self.where
            where = as_view(given, "where")
            where = where if where.device == like.device else upload(_on_host(where), like)
        return Request(self.queries, self.rows, self.metric, where, self.database is None, progress)

    @property
    def chunked(self) -> tuple[Any, Any, Metric]:
        is_ready = self.where is None or dask.is_dask_array(self.where)
        return self.database, self.where if is_ready else to_device(self.where, HOST), self.metric


def _read_call(queries: Any, database: Any, metric: str | Tversky, where: Any) -> _Call:
    check_metric(metric)
    names, wanted = ("queries", "database"), _read(queries, "queries", metric, one_row=database is not None)
    if dask.is_dask_array(database):
        database = database if where is None else dask.with_lengths(database)
        rows, length, kind = None, database.shape[0], str(database.dtype)
        bits = row_bits("database", database.dtype, database.shape)
    else:
        rows, kind, _ = wanted if database is None else _read(database, "database", metric)
        length, bits = rows.length, rows.bits
    check_kinds(names, (wanted.kind, kind))
    check_widths(names, wanted.rows.bits, bits)
    if where is not None:
        where = _checked_where(where, length)
    return _Call(wanted.rows, wanted.leading, rows, database, length, ranked_metric(metric, bits), where)


def _checked_where(where: Any, length: float) -> Any:
    if dask.is_dask_array(where):
        where = dask.with_lengths(where) if where.ndim else where
        dtype, shape = where.dtype, where.shape
    elif view := find_view(where):
        dtype, shape = view.geometry[:2]
    else:  # a list, or a column of a table
        where = np.asarray(where)
        dtype, shape = where.dtype, where.shape
    if str(dtype) != str(boolean):
        raise TypeError(f"where must hold a boolean for each row of the database, but it holds {dtype}")
    if shape != (length,):
        raise ValueError(
            f"where must have one entry for each of the database's {length:,} rows, but it has "
            + (f"{shape[0]:,}" if len(shape) == 1 else f"the shape {shape}")
        )
    return where


def nearest_with_progress(
    queries: Any, database: Any, k: int | None, metric: str | Tversky, where: Any, progress: Progress | None
) -> tuple[Any, Any]:
    call = _read_call(queries, database, metric, where)
    like, count = call.queries.view, _checked_k(k)
    shape = *call.leading, count
    _check_enough(call, count, call.length, is_filtered=False)
    if call.rows is None:
        items, counted = dask.nearest_in_chunks(queries, *call.chunked, shape, like)
        _check_enough(call, count, counted, is_filtered=where is not None)
        scores, indices = with_scores(items, call.metric)
        return like.library.adopt(scores, like), like.library.adopt_indices(indices, like)

    request = call.request(progress)
    chosen = request.where
    # To count on a GPU would hold up the search. There, a list that ends early shows that rows are lacking.
    is_deferred = like.device != HOST and database is not None and call.queries.length > 0
    if chosen and not is_deferred:
        _check_enough(call, count, int(np.count_nonzero(_on_host(chosen))), is_filtered=True)

    scores, indices = with_scores(find_nearest(request, shape), call.metric)
    if chosen and is_deferred:
        found = as_table(as_view(indices, "indices"))
        if _on_host(table(found, found.geometry.dtype, 1, 1, 0, 8 * (count - 1))).item() == NO_ROW:
            _check_enough(call, count, int(np.count_nonzero(_on_host(chosen))), is_filtered=True)
    return like.library.adopt(scores, like), like.library.adopt_indices(indices, like)


def within_with_progress(
    queries: Any, database: Any, threshold: Any, metric: str | Tversky, where: Any, progress: Progress | None
) -> tuple[Any, Any, Any]:
    call = _read_call(queries, database, metric, where)
    like, test = call.queries.view, read_threshold(threshold, call.metric, call.queries.bits)
    if call.rows is None:
        found = dask.within_chunks(queries, *call.chunked, test, like)
    else:
        found = find_within(call.request(progress), test)
    (scores, indices), library = with_scores(found.items, call.metric), like.library
    offsets = library.adopt_indices(found.offsets.owner, like)
    return offsets, library.adopt(scores, like), library.adopt_indices(indices, like)


def count_within(
    queries: Any, database: Any, threshold: Number, metric: str | Tversky, progress: Progress | None
) -> NDArray[np.int64]:
    """The number of each query's hits."""
    call = _read_call(queries, database, metric, None)
    return HitSearch(
        call.request(progress), read_threshold(threshold, call.metric, call.queries.bits), 0
    ).counts


def butina_with_progress(
    rows: Any, threshold: Number, metric: str | Tversky, progress: Progress | None
) -> tuple[Any, Any]:
    check_metric(metric)
    given = _read(rows, "rows", metric).rows
    check_widths(("rows", "rows"), given.bits, given.bits)
    like, exact = given.view, ranked_metric(metric, given.bits)
    found = find_clusters(given, exact, read_threshold(threshold, exact, given.bits), progress)
    labels, centroids = (like.library.adopt_indices(upload(x, like).owner, like) for x in found)
    return labels, centroids


def _read(x: Any, name: str, metric: str | Tversky, one_row: bool = False) -> Given:
    if dask.is_dask_array(x):
        raise TypeError(f"only a database may be a Dask array, not {name}; pass {name}.compute()")
    if name == "database" and isinstance(x, int | float):
        raise TypeError(f"database must be an array, not {x}; to search the queries themselves, pass None")
    rows = read_rows(x, name, metric == "hamming", one_row)
    check_packed(rows, name, metric == "hamming")
    return rows


def _score_type(out_dtype: Any, metric: Metric, bits: int) -> DType:
    dtype = metric.result_type if out_dtype is None else as_dtype(out_dtype)
    if not metric.is_distance:
        if dtype.numpy.name not in ("float16", "bfloat16", "float32", "float64"):
            raise TypeError(f"a similarity's out_dtype must be a float of 16 bits or more, not {dtype}")
        return dtype
    numbers = np.array([bits - 1, bits]).clip(0)
    if (
        dtype.bits < uint8.bits
        or dtype is boolean
        or (numbers.astype(dtype.numpy).astype(float) != numbers).any()
    ):
        raise TypeError(f"out_dtype must hold each distance up to {bits:,}, which {dtype} does not")
    return dtype


def _checked_k(k: Any) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, not {k!r}")
    if not 1 <= (count := operator.index(k)) <= MAX_K:
        raise ValueError(f"k must be from 1 to {MAX_K:,}, not {count}")
    return count


def _check_enough(call: _Call, k: int, rows: float, is_filtered: bool) -> None:
    is_self = call.database is None
    if k > rows - is_self:
        subject = "where keeps" if is_filtered else "the queries have" if is_self else "the database has"
        reason = ", and none matches itself" * is_self
        raise ValueError(f"k is {k:,}, but {subject} only {rows:,} rows{reason}; use a smaller k")
