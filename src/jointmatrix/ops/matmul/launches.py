"""Picks the kernel for a checked product, and launches it."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import NamedTuple

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, uint4
from jointmatrix.frontend.compound import Packing
from jointmatrix.ir import Options
from jointmatrix.language import Array
from jointmatrix.language.packed import PackedArray
from jointmatrix.language.sparse import SparseArray
from jointmatrix.operands.sparse import by_block
from jointmatrix.ops.matmul import config, kernel
from jointmatrix.ops.matmul.costs import tiles
from jointmatrix.ops.matmul.counts import count_bits
from jointmatrix.ops.matmul.hopper import hopper_matmul
from jointmatrix.ops.matmul.host_tiles import host_grid, host_tile
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.portable_tiles import portable_tiling
from jointmatrix.ops.matmul.problem import MemoryLayout, Problem, ProductKind
from jointmatrix.ops.matmul.repack import swapped
from jointmatrix.ops.matmul.tiles import Tail, factor_type
from jointmatrix.runtime.plan import Kernel, Recorder

_ON_HOST = Kernel(kernel.matmul, Options(work_group=True, for_host=True))


class Arrays(NamedTuple):
    """Each is (*batch, rows, columns). The operands are as they are stored: values, or their bytes."""

    a: View
    b: View
    d: Operand
    metadata: View | None
    c: View | None

    @property
    def layouts(self) -> tuple[MemoryLayout, MemoryLayout]:
        return MemoryLayout.of(self.a), MemoryLayout.of(self.b)

    def operands(self, problem: Problem) -> tuple[Array, Array]:
        """A and B as the kernel takes them. The spare bits of a last byte count as elements."""
        last = len(self.a.geometry.shape) - 1
        a, b = _elements(self.a, problem.a_type, last), _elements(self.b, problem.b_type, last - 1)
        if self.metadata:
            length, nibbles = problem.k * problem.b_type.per_byte, _elements(self.metadata, uint4, last)
            a = SparseArray(a, nibbles, length, Packing(problem.a_type, last))
        return a, b

    def transposed(self) -> Arrays:
        view, dtype, (*batch, m, n), axis = self.d[:4]
        d = Operand(swapped(view), dtype, (*batch, n, m), axis and -3 - axis)
        metadata, c = (x and swapped(x) for x in (self.metadata, self.c))
        return Arrays(swapped(self.b), swapped(self.a), d, metadata, c)


def _elements(view: View, dtype: DType, axis: int) -> Array:
    if dtype.per_byte == 1:
        return view
    return PackedArray.argument(view, view.geometry.shape[axis] * dtype.per_byte, Packing(dtype, axis))


def _config(problem: Problem, form: ProductKind, tile: tuple[int, int, int]) -> kernel.Config:
    a_type, b_type = (factor_type(dtype, problem.sum_type) for dtype in (problem.a_type, problem.b_type))
    return kernel.Config(tile, a_type, b_type, problem.sum_type, form.op)


def launch_product(
    plan: Recorder,
    problem: Problem,
    form: ProductKind,
    arrays: Arrays,
    tail: Tail,
    on_hopper: bool,
    parts: int,
    blocks_offset: int,
) -> None:
    (a, b, result, metadata, _), place = arrays, plan.place
    d, facts = result.in_kernel(), (problem, place.target, place.processors(), *arrays.layouts)
    if place.runs_cpu_kernels:
        chosen = _config(problem, form, host_tile(problem, form.sparse, place))
        operands, groups = arrays.operands(problem), host_grid(problem, place.processors())
        plan.launch(_ON_HOST, groups, *operands, d, tail, chosen)
    elif on_hopper:
        stored = MemoryLayout.of(result.view)
        stored = stored._replace(tma=stored.tma and (stored.row_major or len(result.shape) == 2))
        hopper, grid = config.hopper_config(*facts, stored, result.dtype, form, parts)
        grid = grid if len(result.shape) == 2 else (prod(grid), 1, 1)
        counts = count_bits(plan, a, b) if form.op == "xor" else None
        metadata = metadata and by_block(metadata, problem.a_type, blocks_offset)
        a, b = a if hopper.a_k_major else swapped(a), swapped(b) if hopper.b_k_major else b
        d = swapped(d) if hopper.stores_columns else d
        options = replace(hopper.pipeline.options, pdl_wait=counts is not None)
        plan.launch(Kernel(hopper_matmul, options), grid, a, b, d, metadata, tail, hopper, counts)
    else:
        tile, stages = portable_tiling(problem, place.target, place.processors(), form.sparse)
        portable = Kernel(kernel.matmul, Options(work_group=True, portable=True, stages=stages))
        operands, count = arrays.operands(problem), tiles(problem, *tile[:2])
        plan.launch(portable, count, *operands, d, tail, _config(problem, form, tile))
