"""The CPU product."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.compiler.language import Const, cdiv, fill, group_id, load, mad, store
from jointmatrix.dtypes import DType
from jointmatrix.ops.matmul.problem import Problem
from jointmatrix.ops.matmul.tiles import batch_index, finish, place


class CpuConfig(NamedTuple):
    tile: tuple[int, int, int]
    a_type: DType
    b_type: DType
    sum_type: DType


def configure(problem: Problem, threads: int) -> tuple[CpuConfig, int]:
    return CpuConfig((96, 128, 128), *problem[4:]), problem.batches * cdiv(problem.m, 96) * cdiv(problem.n, 128)


def cpu_matmul(a: Any, b: Any, d: Any, tail: Any, config: Const) -> None:
    tile_m, tile_n, tile_k = config.tile
    batch, row, col = place(group_id(0), d, (tile_m, tile_n), 1)
    a, b = a[batch_index(a, batch)], b[batch_index(b, batch)]
    sums = fill(0, (tile_m, tile_n), config.sum_type)
    for k in range(0, a.shape[1], tile_k):
        x = load(a, (row, k), (tile_m, tile_k), "a", config.a_type)
        sums = mad(x, load(b, (k, col), (tile_k, tile_n), "b", config.b_type), sums)
    store(d[batch], (row, col), finish(sums, d, batch, row, col, tail))
