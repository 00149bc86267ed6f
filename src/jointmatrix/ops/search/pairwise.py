"""All scores of two sets of rows."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, bit, float32, float64, int32, uint8
from jointmatrix.frontend.compound import Packing
from jointmatrix.ir import Options
from jointmatrix.language import Const, apply, cdiv, convert, fill, load, mad, sqrt, store, tiles, where
from jointmatrix.language.packed import PackedArray
from jointmatrix.ops.search import config, direct
from jointmatrix.ops.search.launch import launch, retyped
from jointmatrix.ops.search.metrics import Metric
from jointmatrix.ops.search.order import RUN, Blocks
from jointmatrix.ops.search.ranks import Scoring, exact_score
from jointmatrix.ops.search.rows import Rows
from jointmatrix.runtime.kernel import persistent
from jointmatrix.runtime.places import place_of


class _Product(NamedTuple):
    metric: Metric
    tile: tuple[int, int, int] = (128, 128, 1024)
    options: Options = Options(work_group=True)


def _score(both: Any, own: Any, theirs: Any, metric: Metric, dtype: DType) -> Any:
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


def _scores(x: Any, y: Any, x_bits: Any, y_bits: Any, out: Any, config: Const) -> None:
    (height, width, depth), metric = config.tile, config.metric
    for row, col in tiles(out.shape, (height, width)):
        both = fill(0, (height, width), int32)
        for k in range(0, x.shape[1], depth):
            a, b = load(x, (row, k), (height, depth), "a"), load(y.T, (k, col), (depth, width), "b")
            both = mad(a, b, both, op="and")
        own, theirs = load(x_bits, (row, 0), (height, 1)), load(y_bits.T, (0, col), (1, width))
        store(out, (row, col), apply(lambda p, q, r: _score(p, q, r, metric, out.dtype), both, own, theirs))


def _few_scores(queries: Any, own_bits: Any, rows: Any, out: Any, config: Const) -> None:
    number, query = divmod(direct.task(config), queries.shape[0])
    top, metric = number * config.tile[0], config.scoring.metric
    both, own, theirs = direct.overlap(queries, own_bits, query, rows, top, config)
    store(out, (query, top), apply(lambda p, r: _score(p, own, r, metric, out.dtype), both, theirs))


def fill_scores(x: Rows, y: Rows, metric: Metric, out: View) -> None:
    place, x = place_of([x.view]), x.cleaned()
    if not config.is_few(x.length, place):
        y = y.cleaned()
        operands = (PackedArray(z.view, z.bits, Packing(bit, 1)) for z in (x, y))  # type: ignore[arg-type]
        launch(_scores, persistent, *operands, x.set_bits(), y.set_bits(), out, config=_Product(metric))
        return
    on_cpu, is_short = place.runs_cpu_kernels, y.view.geometry.span()[1] <= config.SKEWED_BYTES
    in_place = y.view.geometry.dtype is uint8 if on_cpu else is_short and y.skewed(few=True)
    y = y if in_place else y.cleaned()
    source, shape = (
        y.source(None, on_cpu),
        config.direct(Scoring(metric, False, int32), Blocks(RUN), y.bits, on_cpu),
    )
    queries = x.view if on_cpu else retyped(x.view, source.data.geometry.dtype)
    groups = cdiv(x.length * cdiv(y.length, shape.tile[0]), shape.subgroups)
    launch(_few_scores, groups, queries, None if shape.by_xor else x.set_bits(), source, out, config=shape)
