"""Launches the product's kernel, in the tile that suits the device."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, bit, uint4, uint16
from jointmatrix.frontend.compound import Packing
from jointmatrix.ir import Options
from jointmatrix.isa.targets import Target
from jointmatrix.language import Array
from jointmatrix.language.packed import PackedArray
from jointmatrix.language.sparse import SparseArray
from jointmatrix.ops.common.costs import Tile, tiles
from jointmatrix.ops.common.hopper_tiles import candidates, hopper_tile
from jointmatrix.ops.common.host_tiles import host_grid, host_tile
from jointmatrix.ops.common.portable_tiles import portable_tiling
from jointmatrix.ops.common.problem import MemoryLayout, Problem, ProductKind
from jointmatrix.ops.common.types import factor_type
from jointmatrix.ops.matmul.counts import launch_counts
from jointmatrix.ops.matmul.kernel import Config, matmul
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.shapes import swapped
from jointmatrix.ops.matmul.split import SplitK
from jointmatrix.passes.split_k import uses_clusters
from jointmatrix.runtime.plan import Kernel, Recorder, persistent

_HOPPER_STAGES = 12  # small tiles need so many in flight to keep memory busy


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

    def in_kernel(self, problem: Problem) -> tuple[Array, Array, Array]:
        """A, B and the result."""
        last = len(self.a.geometry.shape) - 1
        a, b = _elements(self.a, problem.a_type, last), _elements(self.b, problem.b_type, last - 1)
        if self.metadata:
            length, nibbles = problem.k * problem.b_type.per_byte, _elements(self.metadata, uint4, last)
            a = SparseArray(a, nibbles, length, Packing(problem.a_type, last))
        return a, b, self.d.in_kernel()

    def transposed(self) -> Arrays:
        view, dtype, (*batch, m, n), axis = self.d[:4]
        d = Operand(swapped(view), dtype, (*batch, n, m), axis and -3 - axis)
        metadata, c = (x and swapped(x) for x in (self.metadata, self.c))
        return Arrays(swapped(self.b), swapped(self.a), d, metadata, c)


class Product(NamedTuple):
    problem: Problem
    kind: ProductKind
    arrays: Arrays
    epilogue: Epilogue


def _elements(view: View, dtype: DType, axis: int) -> Array:
    """The spare bits of a last byte count as elements."""
    if dtype.per_byte == 1:
        return view
    return PackedArray.argument(view, view.geometry.shape[axis] * dtype.per_byte, Packing(dtype, axis))


def kernel_config(product: Product, tile: tuple[int, int, int]) -> Config:
    *factors, acc_type = product.problem[4:]
    a_type, b_type = (factor_type(dtype, acc_type) for dtype in factors)
    return Config(tile, a_type, b_type, acc_type, product.kind.op)


def launch_anywhere(plan: Recorder, product: Product) -> None:
    """For any types and strides, on any device."""
    (problem, kind, arrays, epilogue), device = product, plan.device
    if device.runs_cpu_kernels:
        tile = host_tile(problem, kind.sparse, arrays.d.axis is not None, device)
        grid, options = host_grid(problem, device.processors()), Options(work_group=True, for_host=True)
    else:
        a, b = arrays.layouts
        layout = a.row_major and not b.row_major, a.aligned and b.aligned
        tile, stages = portable_tiling(problem, device.target, device.processors(), kind.sparse, *layout)
        grid, options = tiles(problem, *tile[:2]), Options(work_group=True, portable=True, stages=stages)
    config = kernel_config(product, tile)
    plan.launch(Kernel(matmul, options), grid, *arrays.in_kernel(problem), epilogue, config)


def _choices(product: Product, split_k: int) -> list[Tile]:
    problem, kind, arrays, _ = product
    stored = MemoryLayout.of(arrays.d.view) if arrays.d.axis is None else None
    return candidates(problem, kind, *arrays.layouts, stored, split_k)


def has_clusters(product: Product, split_k: SplitK, target: Target) -> bool:
    """Whether the passes will give each part of K to a work-group of its own."""
    c, d = product.epilogue.c, product.arrays.d.view
    choices = _choices(product, split_k.parts) if split_k.fits_cluster and not (c and c.overlaps(d)) else []
    return any(uses_clusters(target, tiles(product.problem, *tile), split_k.parts) for tile in choices)


def launch_on_hopper(plan: Recorder, product: Product, split_k: SplitK) -> None:
    """For operands that TMA and `wgmma` can read."""
    problem, kind, arrays, epilogue = product
    choices, processors = _choices(product, split_k.parts), plan.device.processors()
    tile = hopper_tile(problem, kind, choices, split_k.parts, processors)
    options, counts = Options(work_group=True, stages=_HOPPER_STAGES), None
    if kind.op == "xor":
        counts = launch_counts(plan, arrays.a, arrays.b, idle=-tiles(problem, *tile[:2]) % processors)
        options = replace(options, pdl_wait=True, pdl_input="counts")
    config = kernel_config(product, tile)._replace(
        op="mul",  # of bits, that is AND
        split_k=split_k.parts,
        signed_zeros=False,
        held_type=uint16 if problem.a_type is bit and problem.k * bit.per_byte < 2**16 else None,
    )
    steps = split_k.length // tile[2] if split_k.parts > 1 else None
    plan.launch(
        Kernel(matmul, options), persistent, *arrays.in_kernel(problem), epilogue, config, steps, counts
    )
