"""Products of 8-bit floats: which instruction takes them, and how its short sums are kept accurate."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from jointmatrix import ir
from jointmatrix.dtypes import DType, bfloat16, float16, sparse_group
from jointmatrix.frontend import matrices, scalars
from jointmatrix.frontend.tracing import current, emit
from jointmatrix.isa.arithmetic import PROMOTION_STEP, has_short_sums
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.table import fastest
from jointmatrix.isa.targets import Target

_WARPGROUP = 4
# By the number of warpgroups: the most columns of which the registers hold a total and a product; and half
# a product, which takes a multiple of 32.
_MOST_COLUMNS = {1: (232, 256), 2: (216, 256), 3: (136, 192), 4: (88, 128)}


def unfit_for_warpgroups(row: Instruction, a: ir.Matrix, c: ir.Matrix) -> str | None:
    """Why Hopper's `wgmma` cannot take a product. Only shapes decide it, since its bits are its own."""
    (rows, cols), most = c.shape, _MOST_COLUMNS.get(-(c.shape[0] // -row.m), (0, 0))[c.shape[1] % 32 == 0]
    if a.shape[1] % row.k or cols % 8:
        return f"K must be a multiple of {row.k} and N of 8, not {a.shape[1]} and {cols}"
    return f"with {rows} rows it takes at most {most} columns, not {cols}" if cols > most else None


def row_for(a: ir.Matrix, b: ir.Matrix, c: ir.Matrix, sparse: bool) -> Instruction | None:
    target, options = current().target, current().options
    find = partial(fastest, target, (*c.shape, a.shape[1]), (a.dtype, b.dtype, c.dtype), sparse=sparse)
    row = find(subgroups=_WARPGROUP) if options.work_group and not options.portable else None
    return row if row and not unfit_for_warpgroups(row, a, c) else find(emulated=True)


def widened_type(a: DType, b: DType, target: Target) -> DType:
    """One that holds both exactly, and has an instruction if it can. gfx90a flushes float16's subnormals."""
    wider = max(a, b, key=lambda dtype: dtype.bits)
    return wider if wider.bits > 8 else float16 if target.vendor == "nvidia" else bfloat16


def promoted(row: Instruction, c: ir.Value, a: ir.Value, b: ir.Value, *metadata: ir.Value) -> ir.Value:
    """`a @ b + c`. A unit with short sums starts from zero for each `PROMOTION_STEP` stored products."""
    group, depth, spread = sparse_group(row.a), a.type.shape[1], 1 + row.sparse
    issue = partial(emit, "mad", c.type, row=row, op="mul", group=group)
    if not has_short_sums(row):
        return issue(a, b, c, *metadata)
    for start in range(0, depth, PROMOTION_STEP):
        size = min(PROMOTION_STEP, depth - start)
        y = b if size == depth else matrices.flip(_columns(matrices.flip(b), start * spread, size * spread))
        fields = [_columns(x, start // group, -(size // -group)) for x in metadata]
        part = issue(_columns(a, start, size), y, matrices.fill(0, c.type), *fields)
        c = part if _is_zero(c) else matrices.apply(partial(scalars.binary, "add"), [c, part])
    return c


def _columns(matrix: ir.Value, start: int, count: int) -> ir.Value:
    rows, cols = matrix.type.shape
    return (
        matrix
        if count == cols
        else emit("columns", replace(matrix.type, shape=(rows, count)), matrix, start=start)
    )


def _is_zero(matrix: ir.Value) -> bool:
    """Whether this region filled it with a constant zero. The unit never gives -0, so adding that is idle."""
    makers = {x: op for op in current().region.ops for x in op.results}
    fill = makers.get(matrix)
    number = makers.get(fill.operands[0]) if fill and fill.name == "fill" else None
    return number is not None and number.name == "const" and number.attrs["value"] == 0
