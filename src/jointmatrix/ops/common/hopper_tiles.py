"""The product's tile where Hopper's TMA and `wgmma` can do it. No choice here changes a bit."""

from __future__ import annotations

from jointmatrix.frontend.scalars import container
from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target
from jointmatrix.ops.common import costs
from jointmatrix.ops.common.costs import WARPGROUP_M, Tile, tiles
from jointmatrix.ops.common.problem import PLAIN, MemoryLayout, Problem, ProductKind

# How many work-groups an H100 runs at once, by the size of their clusters.
AT_ONCE = {1: 132, 2: 132, 3: 108, 4: 120, 5: 105, 8: 112}
SPARSE_DEPTH = 256  # the longest step of a sparse product, in elements

# Below this many multiplications in whole tiles, tensor maps and a pipeline cost more than they gain.
_MIN_WORK = 2**22
# An operand is repacked for TMA only if each of its elements is then used this many times.
_REPACK_MIN_USES = 256
_NARROW = 32  # the most columns of a tile for few tokens

_PLAIN_TILES = [(64, 64), (64, 128), (128, 64), (128, 128), (128, 192), (128, 256)]
_FEW_COLUMNS = [(rows, cols) for rows in (64, 128) for cols in (8, 16, 32)]
_FEW_ROWS = [(rows, cols) for rows in (8, 16, 32, 48) for cols in (64, 128)]
_USUAL_TILES = [(64, 256), (96, 128), (160, 128), (192, 128), (192, 192), (128, 96), (128, 160), (128, 224)]
_USUAL_TILES += [(64, 192)]
# These fill the last wave. The finest are stored in many small pieces, which only a long K hides.
_FINEST_TILES = [(rows, 128) for rows in range(72, 200, 16)]
_FINE_TILES = [(rows, 128) for rows in range(80, 256, 16)] + [(128, cols) for cols in range(80, 256, 16)]
_FINE_TILES += [(rows, 192) for rows in (144, 160, 176)] + [(192, cols) for cols in (144, 160, 176)]
# Each tile is one more kernel to compile, so a rarer one must gain so much. A long K repays it sooner.
_LEAST_GAIN, _LEAST_FINE_GAIN, _LONG_STEPS = 1.025, 1.04, 48
_SPLIT_TILES = [(8, 64), (16, 64), (32, 64), (64, 8), (64, 16), (64, 32), (64, 64), (128, 64), (128, 128)]
_SPLIT_TILES += [(96, 64), (96, 128)]


def has_wgmma(problem: Problem, target: Target, kind: ProductKind = PLAIN) -> bool:
    """On this device, whose driver may be older than some forms. 4-bit values are widened to bytes."""
    a, b = (container(dtype) if dtype.per_byte > 1 else dtype for dtype in (problem.a_type, problem.b_type))
    types, shape = (a, b, problem.acc_type), (WARPGROUP_M, 8, 32)
    return fastest(target, shape, types, sparse=kind.sparse, subgroups=4) is not None


def hopper_repacks(
    problem: Problem, target: Target, a: MemoryLayout, b: MemoryLayout, kind: ProductKind = PLAIN
) -> tuple[bool, bool] | None:
    """Whether A and B must be repacked for TMA and `wgmma`. None if the product is better without those."""
    m, n, k = problem[1:4]
    if not has_wgmma(problem, target, kind):
        return None
    count = tiles(problem, WARPGROUP_M, WARPGROUP_M)
    if (
        count * WARPGROUP_M * WARPGROUP_M * k < _MIN_WORK
        or max(m, n, k * problem.a_type.per_byte, count) > 2**29
    ):
        return None
    if problem.a_type.bits == 4:  # there is no such `wgmma`, so both are widened
        return None if kind.sparse or min(m, n) < _REPACK_MIN_USES else (True, True)
    transposes = problem.a_type.bits == 16  # `wgmma` reads all other types along K only
    repack_a = not (a.tma and (a.row_major or (transposes and not kind.sparse)))
    repack_b = not (b.tma and (not b.row_major or transposes))
    if (repack_a and n < _REPACK_MIN_USES) or (repack_b and m < _REPACK_MIN_USES):
        return None
    return repack_a, repack_b


def candidates(
    problem: Problem,
    kind: ProductKind,
    a: MemoryLayout,
    b: MemoryLayout,
    d: MemoryLayout | None,
    split_k: int,
) -> list[Tile]:
    """`d` is None for a packed result. A tile whose rows are no multiple of 64 is multiplied transposed."""
    is_usual = d is not None and d.tma and d.row_major and not kind.sparse
    found = _PLAIN_TILES + _FEW_COLUMNS * (problem.n <= _NARROW) + _FEW_ROWS * (problem.m < 64 or is_usual)
    found += [(96, 64)] * (is_usual and problem.m <= 96)  # where a taller one would reach outside A
    found += (_USUAL_TILES + _FINE_TILES + _FINEST_TILES * (costs.steps(problem) >= _LONG_STEPS)) * is_usual

    def suits(rows: int, cols: int) -> bool:
        if split_k > 1 and (
            (rows, cols) not in _SPLIT_TILES or tiles(problem, rows, cols) * split_k > AT_ONCE[split_k]
        ):
            return False
        if rows % WARPGROUP_M == 0:
            return cols % WARPGROUP_M == 0 or not b.row_major
        has_instruction = rows % 16 == 0 or rows < _NARROW or problem.a_type.is_float
        return a.row_major and d is not None and not kind.sparse and has_instruction

    return [tile for tile in dict.fromkeys(found) if suits(*tile)]


def handicap(problem: Problem, tile: Tile) -> float:
    if tile in _PLAIN_TILES + _FEW_COLUMNS + _FEW_ROWS:
        return 1
    return _LEAST_GAIN if tile in _USUAL_TILES or costs.steps(problem) >= _LONG_STEPS else _LEAST_FINE_GAIN


def hopper_tile(
    problem: Problem, kind: ProductKind, choices: list[Tile], split_k: int, processors: int
) -> tuple[int, int, int]:
    """The fastest of `choices`, with the K of one step."""
    rows, cols = min(
        choices, key=lambda x: costs.nanoseconds(problem, x, split_k, processors) * handicap(problem, x)
    )
    depth = PANEL_BYTES // problem.a_type.itemsize * problem.a_type.per_byte
    # TMA takes as long for a short row of metadata as for a long row of values.
    return rows, cols, min(SPARSE_DEPTH, depth * (4 if cols <= _NARROW else 2)) if kind.sparse else depth
