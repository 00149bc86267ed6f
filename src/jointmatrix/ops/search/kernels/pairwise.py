"""All scores of two sets of rows."""

from __future__ import annotations

from jointmatrix.dtypes import DType, float32, float64, int32
from jointmatrix.language import (
    Array,
    Const,
    Scalar,
    apply,
    convert,
    fill,
    load,
    mad,
    sqrt,
    store,
    tiles,
    where,
)
from jointmatrix.ops.search.kernels.direct import Operands, overlap, task
from jointmatrix.ops.search.kernels.scores import Metric, exact_score

_TILE = (128, 128, 1024)


def _score(both: Scalar, own: Scalar, theirs: Scalar, metric: Metric, dtype: DType) -> Scalar:
    """In float64, cosine and Tversky take several roundings, which are RDKit's."""
    if metric.kind == "hamming":
        return own + theirs - 2 * both
    if metric.score_type is float32 and dtype is not float64:
        return exact_score(both, own, theirs, metric)
    both, own, theirs = [convert(x, float64) for x in (both, own, theirs)]
    if metric.kind == "cosine":
        return both / sqrt(max(own * theirs, 1))
    alpha, beta = metric.alpha / metric.shared, metric.beta / metric.shared
    return both / where(both > 0, alpha * own + beta * theirs + (1 - alpha - beta) * both, 1.0)


def scores(x: Array, y: Array, x_bits: Array, y_bits: Array, out: Array, metric: Const) -> None:
    height, width, depth = _TILE
    for row, col in tiles(out.shape, (height, width)):
        both = fill(0, (height, width), int32)
        for k in range(0, x.shape[1], depth):
            a, b = load(x, (row, k), (height, depth), "a"), load(y.T, (k, col), (depth, width), "b")
            both = mad(a, b, both, op="and")
        own, theirs = load(x_bits, (row, 0), (height, 1)), load(y_bits.T, (0, col), (1, width))
        store(out, (row, col), apply(lambda p, q, r: _score(p, q, r, metric, out.dtype), both, own, theirs))


def few_scores(x: Operands, out: Array, config: Const) -> None:
    number, query = divmod(task(config), x.queries.shape[0])
    top, metric = number * config.tile[0], config.scoring.metric
    both, own, theirs = overlap(x, query, top, config)
    store(out, (query, top), apply(lambda p, r: _score(p, own, r, metric, out.dtype), both, theirs))
