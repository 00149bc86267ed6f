"""The loops over a tile's elements: `fill`, `apply` and `reduce`."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix.backends.cpu.lanes import Lanes, can_vectorise
from jointmatrix.backends.cpu.matrices import Extent, Tile
from jointmatrix.backends.cpu.transfer import vector_width
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.lowering import Lowering, ScalarVariable
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.compiler import ir
from jointmatrix.dtypes import DType, float32


def fill(code: VectorBuilder, tile: Tile, value: Val) -> None:
    """Fills each row to the end of its last register block, where a stale subnormal would slow `mad`."""
    width = code.isa.panel_bytes // tile.dtype.itemsize
    values = code.splat(value, width)
    with code.range(0, tile.extent[0]) as row, code.range(0, tile.extent[1], width) as col:
        code.store(values, tile.address(row, col))


def apply(
    lowering: Lowering,
    code: VectorBuilder,
    op: ir.Op,
    extent: Extent,
    ins: Sequence[Tile],
    outs: Sequence[Tile],
) -> None:
    """An output may share its place with an input of its shape and element size."""
    body, cols = op.regions[0], op.attrs["shape"][1]
    width = vector_width(code, cols) if can_vectorise(body) else 1

    def element(tile: Tile, row: Val, col: Val) -> Val:
        type = llvm_type(tile.dtype)
        address = tile.address(row if tile.shape[0] > 1 else 0, col if tile.shape[1] > 1 else 0)
        return code.load(vector(width, type) if min(width, tile.shape[1]) > 1 else type, address)

    with code.range(0, extent[0]) as row, code.range(0, extent[1], width) as col:
        elements = [element(tile, row, col) for tile in ins]
        if width == 1:
            results = lowering.run(body, *elements, row, col)
        else:
            lanes = Lanes(lowering, code, width)
            results = [code.splat(x, width) for x in lanes.run(body, *elements, row, lanes.ramp(col))]
        for tile, result in zip(outs, results, strict=True):
            code.store(result, tile.address(row, col))


def reduce(code: VectorBuilder, tile: Tile, kind: str, axis: int) -> None:
    """Folds a tile in place, onto its first row or column."""
    width = vector_width(code, tile.shape[1])
    code.routine(_reduce, kind, axis, tile.dtype, width, tile.base, tile.pitch, *tile.extent)


def _reduce(
    code: VectorBuilder, kind: str, axis: int, dtype: DType, width: int, base: Val, pitch: int, *extent: Index
) -> None:
    scalars, type = code.scalars, vector(width, llvm_type(dtype))
    wide = float32 if dtype.is_float and dtype.bits == 16 else dtype
    remaining = ScalarVariable(code, "i64")
    remaining.write(extent[axis])
    with code.repeat(lambda: code.compare("sgt", remaining.read(), 1)):
        count = remaining.read()
        half = code.const("i64", 1) << 63 - code.intrinsic("ctlz", count - 1, code.const("i1", 0))
        rows, cols = (extent[0], count - half) if axis else (count - half, extent[1])
        with code.range(0, rows) as row, code.range(0, cols, width) as col:
            address = code.offset(base, row * pitch + col * dtype.itemsize)
            x = code.load(type, address)
            y = code.load(type, code.offset(address, half * (dtype.itemsize if axis else pitch)))
            both = scalars.compute(kind, wide, scalars.cast(x, dtype, wide), scalars.cast(y, dtype, wide))
            paired = code.compare("slt", code.ramp(col, width), code.splat(code.value(cols), width))
            code.store(code.select(paired, scalars.cast(both, wide, dtype), x), address)
        remaining.write(half)
