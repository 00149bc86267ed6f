"""A small result with a long K: parts of K are multiplied apart, and their sums are added in order.

The parts fix the bits. So integer rules choose them from the shapes, types and target alone, and neither
strides nor a card's size nor a timing enters.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES, PANEL_BYTES
from jointmatrix.isa.targets import CPU, PORTABLE_CLUSTER, Target
from jointmatrix.language import cdiv
from jointmatrix.ops.common import costs
from jointmatrix.ops.common.hopper_tiles import AT_ONCE, SPARSE_DEPTH, has_wgmma, hopper_repacks
from jointmatrix.ops.common.problem import MemoryLayout, Problem, ProductKind
from jointmatrix.ops.matmul.kernels.add_parts import add_parts
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue
from jointmatrix.ops.matmul.shapes import broadcast, swapped
from jointmatrix.runtime.plan import Kernel, Recorder

_TILE, _MAX_PARTS = 64, 32
_STEP = 16  # equal parts start on a whole instruction, and on 16 bytes
_MIN_PART, _MIN_SAVED = 256, 1792  # values of K: what is worth a work-group, and what is worth a launch
_CLUSTER_STEPS = 384  # how much of K the largest cluster sums before a second kernel pays
_ADDED, _ADDED_SIDE = 1024, 256  # the elements of `add_parts`'s tile, and the most along a run
_LOADED = 4096  # of all its parts, which are in flight at once
_ADD_PARTS = Kernel(add_parts, Options(work_group=True, pdl_wait=True))


class SplitK(NamedTuple):
    parts: int
    length: int  # of all but the last
    fits_cluster: bool = False  # on Hopper, one kernel can add them

    def runs(self, k: int) -> list[tuple[int, int, int]]:
        """The parts of each length: the first of them, their number, and that length."""
        whole, rest = divmod(k, self.length)
        return [(0, whole, self.length), (whole, 1, rest)][: 2 if rest else 1]


def choose_split(problem: Problem, kind: ProductKind, target: Target) -> SplitK:
    """For operands that are not packed."""
    k, parts = problem.k, 1 if target is CPU or kind.sparse else _equal_parts(problem)
    is_long = parts >= PORTABLE_CLUSTER and costs.steps(problem) > _CLUSTER_STEPS
    if not has_wgmma(problem, target, kind) or is_long:
        return SplitK(parts, k // parts)
    # Strides may not decide, so the guess is that the operands are dense. Without TMA, a cluster's parts
    # take up to three launches.
    is_aligned = k * problem.a_type.itemsize % CHUNK_BYTES == 0
    a, b = (MemoryLayout(row_major, is_aligned, is_aligned) for row_major in (True, False))
    if hopper_repacks(problem, target, a, b, kind) is None and (
        kind.sparse or parts > 1 or k < 2 * _MIN_SAVED
    ):
        return SplitK(parts, k // parts)
    return _among_cluster(problem, kind.sparse)


def _equal_parts(problem: Problem) -> int:
    k = problem.k
    most = min(_MAX_PARTS, AT_ONCE[1] // costs.tiles(problem, _TILE, _TILE), k // _MIN_PART)
    fitting = (n for n in range(most, 2, -1) if k % (n * _STEP) == 0 and k - k // n >= _MIN_SAVED)
    return next(fitting, 1)


def _among_cluster(problem: Problem, is_sparse: bool) -> SplitK:
    """The most parts, of whole steps, that run in one wave and are each long enough to repay their sums."""
    unit = SPARSE_DEPTH if is_sparse else PANEL_BYTES // problem.a_type.itemsize
    is_narrow = min(problem.m, problem.n) <= _TILE
    count, steps = costs.tiles(problem, _TILE if is_narrow else 2 * _TILE, _TILE), costs.steps(problem)
    rules = [(8, count, 64)] * is_narrow + [(4, count, max(12, count)), (2, count, 24)]
    if not (is_narrow or is_sparse):
        rules += [(8, costs.tiles(problem, _TILE, _TILE), 64), (5, count, 128), (3, count, 96)]
        # A large tile reads less for its sums, if the result fills it, but takes longer to add up.
        large = costs.tiles(problem, 2 * _TILE, 2 * _TILE)
        is_filled = 20 * problem.batches * problem.m * problem.n >= 17 * large * (2 * _TILE) ** 2
        rules += [(4, large, 144), (2, large, 96)] * (is_filled or problem.m <= 2 * _TILE)
    for parts, groups, least_steps in sorted(rules, reverse=True):
        length = cdiv(problem.k, parts * unit) * unit
        if groups * parts <= AT_ONCE[parts] and steps >= least_steps and (parts - 1) * length < problem.k:
            return SplitK(parts, length, fits_cluster=True)
    return SplitK(1, problem.k)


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


def scratch_for_parts(plan: Recorder, d: View, dtype: DType, parts: int) -> View:
    """(*batch, part, rows, columns), with the result's contiguous axis, in runs that start on 16 bytes."""
    (*batch, m, n), is_row_major = d.geometry.shape, MemoryLayout.of(d).row_major
    runs, length = (m, n) if is_row_major else (n, m)
    padded = plan.scratch((*batch, parts, runs, length + -length % 4), dtype)
    view = padded._replace(geometry=padded.geometry._replace(shape=(*batch, parts, runs, length)))
    return view if is_row_major else swapped(view)


def some_parts(parts: View, first: int, count: int) -> View:
    *batch, _, m, n = parts.geometry.shape
    address = parts.address + first * parts.geometry.strides[-3]
    return parts._replace(address=address, geometry=parts.geometry._replace(shape=(*batch, count, m, n)))


def launch_sum(plan: Recorder, parts: View, d: View, epilogue: Epilogue) -> None:
    """Adds up what `scratch_for_parts` gave."""
    (*batch, count, m, n), is_row_major = parts.geometry.shape, MemoryLayout.of(d).row_major
    size = min(_ADDED, _LOADED >> (count - 1).bit_length())
    side = min(_ADDED_SIDE, size, 1 << ((n if is_row_major else m) - 1).bit_length())
    tile = (size // side, side)[:: 1 if is_row_major else -1]
    plan.launch(
        _ADD_PARTS, prod(batch) * cdiv(m, tile[0]) * cdiv(n, tile[1]), parts, d, epilogue, count, tile
    )
