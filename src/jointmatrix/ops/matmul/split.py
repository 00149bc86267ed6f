"""A small result with a long K: parts of K are multiplied apart, and their sums are added in order.

That is done by a batch of products and a second kernel, or with the same bits inside the Hopper kernel.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES, PANEL_BYTES
from jointmatrix.isa.targets import CPU, PORTABLE_CLUSTER, Target
from jointmatrix.language import cdiv, fill, group_id, load, store
from jointmatrix.language.private import unrolled
from jointmatrix.ops.matmul import costs
from jointmatrix.ops.matmul.config import has_wgmma, hopper_repacks
from jointmatrix.ops.matmul.hopper import SPARSE_PART_STEPS
from jointmatrix.ops.matmul.problem import MemoryLayout, Problem, ProductKind
from jointmatrix.ops.matmul.shapes import broadcast
from jointmatrix.ops.matmul.tiles import finish, tile_origin
from jointmatrix.runtime.kernel import Kernel

SIDE = 8  # of the second kernel's tiles
_IN_FLIGHT = 8  # parts that it loads at once

# These fix the order of summation, so they do not follow the card's size.
_GROUPS, _TILE, _MAX_PARTS = 132, 64, 32
_STEP = 16  # parts start on a whole instruction, and on 16 bytes
_MIN_PART, _MIN_SAVED = 256, 1792  # values of K: what is worth a work-group, and what is worth a launch
_MIN_SPARSE_STEPS = 8  # of a part
_CLUSTER_STEPS = 384  # how much of K the largest cluster sums before a second kernel pays


class Parts(NamedTuple):
    number: int
    length: int  # of all but the last
    fit_cluster: bool = False  # the Hopper kernel can add them itself, if the device has clusters that large

    def runs(self, k: int) -> list[tuple[int, int, int]]:
        """The parts of each length: the first of them, their number, and that length."""
        whole, rest = divmod(k, self.length)
        return [(0, whole, self.length), (whole, 1, rest)][: 2 if rest else 1]


def cut(problem: Problem, target: Target) -> Parts:
    """How a target cuts the K of plain operands."""
    number, k = 1 if target is CPU else _equal_parts(problem), problem.k
    equal = Parts(number, k // number)
    if not has_wgmma(problem, target) or (
        number >= PORTABLE_CLUSTER and costs.steps(problem) > _CLUSTER_STEPS
    ):
        return equal
    # Off the Hopper kernel, a cluster's parts take up to three launches.
    if hopper_repacks(problem, target, *_k_major(problem)) is None and (number > 1 or k < 2 * _MIN_SAVED):
        return equal
    number = costs.best_parts(problem)
    return Parts(number, costs.steps(problem, number) * PANEL_BYTES // problem.a_type.itemsize, True)


def cut_sparse(problem: Problem, target: Target) -> Parts:
    """For a sparse A. Its steps do not overlap, so it gains from as many work-groups as run at once."""
    if hopper_repacks(problem, target, *_k_major(problem), ProductKind(sparse=True)) is None:
        return Parts(1, problem.k)
    most = _GROUPS // costs.tiles(problem, _TILE, _TILE)
    for number in (n for n in (8, 4, 2) if n <= most):
        steps = costs.steps(problem, number * SPARSE_PART_STEPS) * SPARSE_PART_STEPS
        if steps >= _MIN_SPARSE_STEPS and (number - 1) * steps < costs.steps(problem):
            return Parts(number, steps * PANEL_BYTES // problem.a_type.itemsize, True)
    return Parts(1, problem.k)


def _k_major(problem: Problem) -> tuple[MemoryLayout, MemoryLayout]:
    """Strides may not decide the parts, so the guess is that the operands are dense."""
    is_aligned = problem.k * problem.a_type.itemsize % CHUNK_BYTES == 0
    return MemoryLayout(True, is_aligned, is_aligned), MemoryLayout(False, is_aligned, is_aligned)


def _equal_parts(problem: Problem) -> int:
    k = problem.k
    most = min(_MAX_PARTS, _GROUPS // costs.tiles(problem, _TILE, _TILE), k // _MIN_PART)
    fitting = (n for n in range(most, 2, -1) if k % (n * _STEP) == 0 and k - k // n >= _MIN_SAVED)
    return next(fitting, 1)


def in_parts(operand: View, shape: tuple[int, ...], k_axis: int, first: int, count: int, length: int) -> View:
    """With one more batch axis than a result of `shape`, for `count` parts from number `first` on. The last
    part may be shorter than `length`. `k_axis` is -1 or -2."""
    # Where both operands only repeat along a batch axis, neither has its length any more.
    whole = broadcast(operand.geometry, (*shape[:-2], *operand.geometry.shape[-2:]), "an operand")
    dtype, (*batch, rows, cols), (*outer, down, across) = whole
    sizes, step = [rows, cols], (down, across)[k_axis]
    sizes[k_axis] = min(length, sizes[k_axis] - first * length)
    geometry = Geometry(dtype, (*batch, count, *sizes), (*outer, length * step, down, across))
    return operand._replace(address=operand.address + first * length * step, geometry=geometry)


def stack_of(shape: tuple[int, ...], dtype: DType, count: int) -> Geometry:
    """The parts' sums, each padded to whole tiles, one below the other."""
    *batch, m, n = shape
    return Geometry.dense(dtype, (*batch, count * (m + -m % SIDE), n + -n % SIDE))


def in_stack(stack: View, shape: tuple[int, ...], first: int, count: int) -> View:
    """Where `count` parts, from number `first` on, put their sums."""
    (*batch, m, n), (*outer, down, across) = shape, stack.geometry.strides
    step = (m + -m % SIDE) * down
    geometry = Geometry(stack.geometry.dtype, (*batch, count, m, n), (*outer, step, down, across))
    return stack._replace(address=stack.address + first * step, geometry=geometry)


def tile_total(shape: tuple[int, ...]) -> int:
    return int(prod(shape[:-2]) * cdiv(shape[-2], SIDE) * cdiv(shape[-1], SIDE))


def _add_parts(stack: Any, d: Any, tail: Any) -> None:
    batch, row, col = tile_origin(group_id(0), d, (SIDE, SIDE), 1)
    parts, rows = stack[batch], cdiv(d.shape[-2], SIDE) * SIDE
    sums = fill(0, (SIDE, SIDE), stack.dtype)
    for top in range(row, parts.shape[0], _IN_FLIGHT * rows):
        sums = sum([load(parts, (top + i * rows, col), (SIDE, SIDE)) for i in unrolled(_IN_FLIGHT)], sums)
    store(d[batch], (row, col), finish(sums, d, batch, row, col, tail))


ADD_PARTS = Kernel(_add_parts, Options(unchecked=True, pdl_wait=True))
