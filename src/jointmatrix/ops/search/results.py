"""Lists of ranks and indices, and their way out to the caller."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, int32, int64
from jointmatrix.language import cdiv
from jointmatrix.ops.search.kernels import lists
from jointmatrix.ops.search.kernels.scores import Items, Metric
from jointmatrix.ops.search.views import as_list
from jointmatrix.runtime.kernel import kernel
from jointmatrix.runtime.plan import PlannedCall, Recorder

Allocate = Callable[[tuple[int, ...], DType], View]


def stored_type(metric: Metric) -> DType:
    """Ranks of 32 bits lie in an array that their scores can replace them in."""
    return metric.result_type if metric.rank_type is int32 else int64


def as_ranks(array: View, metric: Metric) -> View:
    if array.geometry.dtype is metric.rank_type:
        return array
    return array._replace(geometry=array.geometry._replace(dtype=metric.rank_type))


def new_items(allocate: Allocate, shape: tuple[int, ...], metric: Metric) -> Items:
    return Items(as_ranks(allocate(shape, stored_type(metric)), metric), allocate(shape, int64))


def for_each(plan: Recorder, length: int, function: Callable[..., None], *arguments: Any) -> None:
    """Launches a kernel of `lists` on so many elements."""
    plan.launch(kernel(function), cdiv(length, lists.SHARE), *arguments)


def _record_scores(plan: Recorder, ranks: View, metric: Metric) -> None:
    scores = (
        as_list(plan.result(ranks.geometry.shape, metric.result_type)) if metric.rank_type is int64 else None
    )
    for_each(plan, prod(ranks.geometry.shape), lists.to_scores, scores, as_list(ranks), metric)


def with_scores(items: Items, metric: Metric) -> tuple[Any, Any]:
    """The arrays of scores and indices. The ranks may be overwritten."""
    ranks, indices = items
    scores = None if metric.is_distance else PlannedCall(_record_scores, ranks, metric, written=[ranks]).run()
    return ranks.owner if scores is None else scores, indices.owner
