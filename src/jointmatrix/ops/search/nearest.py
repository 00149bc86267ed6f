"""The k nearest rows. For each piece of the database and batch of queries:

1. The scan gives only the best rank in each block of rows.
2. Each query picks its k best blocks, the lower on a tie. A row outside them has k better rows, one in each.
   Where blocks are interleaved, it also picks those beside the k-th that tie with it.
3. The rows of those blocks are ranked again, and the k best of them and of the earlier pieces are selected.
No step depends on the order of the rows.
"""

from __future__ import annotations

from contextlib import closing
from typing import Any

from jointmatrix.language import Const, cdiv, parallel
from jointmatrix.ops.search import config, direct
from jointmatrix.ops.search.items import Each, Items, groups_for, my_share, new_items
from jointmatrix.ops.search.launch import as_table, launch, rows_of
from jointmatrix.ops.search.order import Blocks
from jointmatrix.ops.search.scanner import Request, Scanner, Step


def find_nearest(request: Request, shape: tuple[int, ...]) -> Items:
    """`shape` ends in k. If fewer rows count, each list ends in `WORST` and `NO_ROW`."""
    k, like = shape[-1] + request.skips_self, request.queries.view
    best = new_items((*shape[:-1], k), request.metric, like)
    if request.queries.length:
        scanner = Scanner(request, k)
        with closing(scanner.steps()) as steps:
            for step in steps:
                lists = (rows_of(as_table(x), step.first_query, scanner.sizes.batch) for x in best)
                _merge(scanner, step, Items(*lists))
    if not request.skips_self:
        return best
    others = new_items(shape, request.metric, like)
    launch(_without_self, groups_for(shape[0]), others, best, config=Each())
    return others


def _merge(scanner: Scanner, step: Step, best: Items) -> None:
    (count, k), rank_type, blocks = best.ranks.geometry.shape, best.ranks.geometry.dtype, step.config.blocks
    picked, length = None, config.round_up(step.inputs[2].length, blocks.size)
    if step.table is not None:
        most = k + blocks.period - 1
        picked, length = scanner.best_blocks(step.table, blocks, most), most * blocks.size
    ranks = scanner.lists("ranks", rank_type, count, length)
    launch(
        direct.rescan,
        (cdiv(length, step.config.share), count),
        *step.inputs,
        picked,
        k,
        ranks,
        config=step.config,
    )
    scanner.select(ranks, picked and picked.indices, blocks if picked else Blocks(1), best, step.first_row)


def _without_self(others: Any, best: Any, config: Const) -> None:
    """Leaves out each query's own row, or else its last."""
    first, count = my_share(best.ranks.shape[0])
    for i in parallel(count):
        query, skipped = first + i, 0
        for place in range(others.ranks.shape[1]):
            skipped = 1 if best.indices[query, place] == query else skipped
            others.ranks[query, place] = best.ranks[query, place + skipped]
            others.indices[query, place] = best.indices[query, place + skipped]
