"""The k nearest rows. For each piece of the database and batch of queries:

1. The scan gives only the best rank in each block of rows.
2. Each query picks its k best blocks, the lower on a tie. A row outside them has k better rows, one in each.
   Where blocks are interleaved, it also picks those beside the k-th that tie with it.
3. The rows of those blocks are ranked again, and the k best of them and of the earlier pieces are selected.
No step depends on the order of the rows.
"""

from __future__ import annotations

from jointmatrix.arrays.libraries import as_view
from jointmatrix.language import cdiv
from jointmatrix.ops.search import config
from jointmatrix.ops.search.kernels import direct, lists
from jointmatrix.ops.search.kernels.order import Blocks
from jointmatrix.ops.search.kernels.scores import Items, Metric
from jointmatrix.ops.search.request import Arrays, Request
from jointmatrix.ops.search.results import as_ranks, for_each, new_items
from jointmatrix.ops.search.scanner import Scanner, Step
from jointmatrix.ops.search.views import as_table, sliced
from jointmatrix.runtime.plan import PlannedCall, Recorder


def find_nearest(request: Request, shape: tuple[int, ...]) -> Items:
    """`shape` ends in k. If fewer rows count, each list ends in `WORST` and `NO_ROW`."""
    ranks, indices = request.run(_record, (), (*shape[:-1], shape[-1] + request.skips_self))
    if request.skips_self:
        best = Items(as_ranks(ranks, request.metric), indices)
        ranks, indices = (
            as_view(x, "results") for x in PlannedCall(_without_self, best, shape, request.metric).run()
        )
    return Items(as_ranks(ranks, request.metric), indices)


def _record(plan: Recorder, request: Request, arrays: Arrays, shape: tuple[int, ...]) -> None:
    ranks, indices = arrays or new_items(plan.result, shape, request.metric)
    if request.queries.length:
        scanner, best = Scanner(plan, request, shape[-1]), (as_ranks(ranks, request.metric), indices)
        for step in scanner.steps():
            _merge(scanner, step, Items(*(sliced(as_table(x), step.first_query, step.queries) for x in best)))


def _merge(scanner: Scanner, step: Step, best: Items) -> None:
    (rank_type, (count, k), _), blocks = best.ranks.geometry, step.config.blocks
    picked, length = None, config.round_up(step.operands.rows.length, blocks.size)
    if step.table is not None:
        most = k + blocks.period - 1
        picked, length = scanner.best_blocks(step.table, blocks, most), most * blocks.size
    ranks, grid = scanner.lists("ranks", rank_type, count, length), (cdiv(length, step.config.share), count)
    kernel = config.direct_kernel(direct.rescan, step.config, scanner.device)
    scanner.plan.launch(kernel, grid, step.operands, picked, k, ranks, step.config)
    scanner.select(ranks, picked and picked.indices, blocks if picked else Blocks(1), best, step.first_row)


def _without_self(plan: Recorder, best: Items, shape: tuple[int, ...], metric: Metric) -> None:
    for_each(plan, shape[0], lists.without_self, new_items(plan.result, shape, metric), best)
