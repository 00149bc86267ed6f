"""Lists of ranks and indices, and their way out to the caller."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, int32, int64
from jointmatrix.ir import Options
from jointmatrix.language import Const, bitcast, cdiv, group_id, parallel
from jointmatrix.operands.array import scratch
from jointmatrix.ops.search.launch import as_list, launch
from jointmatrix.ops.search.metrics import Metric
from jointmatrix.ops.search.ranks import score_of

_SHARE = 1024


class Items(NamedTuple):
    """Dense arrays of one shape. Ranks of 32 bits lie in an array that their scores can replace them in."""

    ranks: View
    indices: View


class Each(NamedTuple):
    """For a kernel that loops over `my_share` of some elements."""

    metric: Metric | None = None
    options: Options = Options(unchecked=True)


def my_share(length: Any) -> Any:
    """The first element of this work-group, and their number."""
    return group_id(0) * _SHARE, min(length - group_id(0) * _SHARE, _SHARE)


def groups_for(length: int) -> int:
    return int(cdiv(length, _SHARE))


def stored_type(metric: Metric) -> DType:
    return metric.result_type if metric.rank_type is int32 else int64


def as_ranks(array: View, metric: Metric) -> View:
    return array._replace(geometry=array.geometry._replace(dtype=metric.rank_type))


def new_items(shape: tuple[int, ...], metric: Metric, like: View) -> Items:
    return Items(as_ranks(scratch(shape, stored_type(metric), like), metric), scratch(shape, int64, like))


def _to_scores(scores: Any, ranks: Any, config: Const) -> None:
    first, count = my_share(ranks.shape[0])
    for i in parallel(count):
        score = score_of(ranks[first + i], config.metric)
        if scores is None:
            ranks[first + i] = bitcast(score, ranks.dtype)
        else:
            scores[first + i] = score


def with_scores(items: Items, metric: Metric) -> tuple[Any, Any]:
    """The arrays of scores and indices. The ranks may be overwritten."""
    ranks, scores = items.ranks, None
    if metric.rank_type is int64:
        scores = scratch(ranks.geometry.shape, metric.result_type, ranks)
    if not metric.is_distance:
        listed = as_list(ranks)
        launch(
            _to_scores,
            groups_for(*listed.geometry.shape),
            scores and as_list(scores),
            listed,
            config=Each(metric),
        )
    return (scores or ranks).owner, items.indices.owner
