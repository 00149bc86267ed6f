"""Tiles that hold less than a byte for each element: bits and 4-bit values, and a sparse integer A."""

from __future__ import annotations

from functools import reduce

from jointmatrix.backends.cpu.matrices import Extent, Tile
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType
from jointmatrix.ir import FIRST_SLOTS


def along(extent: Extent, axis: int, size: Index) -> Extent:
    return (extent[0], size) if axis else (size, extent[1])


def pack(code: VectorBuilder, values: Tile, out: Tile, axis: int) -> None:
    """The IR's `pack`. What lies past the extent of `values` counts as 0."""
    dtype, width, (rows, cols) = values.dtype, code.isa.vector_bytes, values.extent
    type, count = vector(width, "i8"), dtype.per_byte

    def joined(places: list[Val]) -> Val:
        return reduce(
            Val.__or__, [(x & (1 << dtype.bits) - 1) << i * dtype.bits for i, x in enumerate(places)]
        )

    with code.range(0, out.extent[0]) as row, code.range(0, cols, width) as col:
        if axis == 0:
            sources = [row * count + i for i in range(count)]
            loaded = [code.load(type, values.address(code.least(i, rows - 1), col)) for i in sources]
            places = [code.select(code.compare("slt", i, rows), x, 0) for i, x in zip(sources, loaded)]
            code.store(joined(places), out.address(row, col))
            return
        left = code.cast("trunc", code.value(code.least(cols - col, width)), "i8")
        exists = code.compare("slt", code.ramp(code.const("i8", 0), width), code.splat(left, width))
        x = code.select(exists, code.load(type, values.address(row, col)), 0)
        if dtype.bits == 1:
            x = code.cast("bitcast", code.cast("trunc", x, vector(width, "i1")), f"i{width}")
        else:
            x = joined([code.shuffle(x, x, range(i, width, count)) for i in range(count)])
        code.store(x, out.address(row, col // count))


def unpack(code: VectorBuilder, packed: Tile, out: Tile, axis: int) -> None:
    """The IR's `unpack`, to `out`'s type."""
    dtype, width = out.dtype, code.isa.vector_bytes
    type, count = vector(width, "i8"), dtype.per_byte
    with code.range(0, out.extent[0]) as row, code.range(0, out.extent[1], width) as col:
        if axis == 0:
            place = code.splat(code.cast("trunc", row % count, "i8"), width)
            x = _field(code.load(type, packed.address(row // count, col)), place, dtype)
        elif dtype.bits == 1:
            bits = code.load(f"i{width}", packed.address(row, col // count))
            x = code.cast("zext", code.cast("bitcast", bits, vector(width, "i1")), type)
        else:
            pairs = code.load(vector(width // count, "i8"), packed.address(row, col // count))
            x = code.interleave([_field(pairs, code.const(pairs.type, i), dtype) for i in range(count)])
        code.store(x, out.address(row, col))


def _field(byte: Val, place: Val, dtype: DType) -> Val:
    top = byte << 8 - dtype.bits - place * dtype.bits
    return byte.code.binary("ashr" if dtype.kind == "int" else "lshr", top, 8 - dtype.bits)


def expand(code: VectorBuilder, values: Tile, metadata: Tile, out: Tile) -> None:
    """A 2:4 sparse matrix with zeros in the slots that it skips. Only integers may be multiplied so."""
    width = max(8, code.isa.vector_bytes // out.dtype.itemsize)
    with code.range(0, out.extent[0]) as row, code.range(0, out.extent[1], width) as col:
        stored = code.load(vector(width // 2, llvm_type(out.dtype)), values.address(row, col // 2))
        fields = code.load(vector(width // 8, "i8"), metadata.address(row, col // 8))
        fields = code.shuffle(fields, fields, [i // 8 for i in range(width)]) ^ FIRST_SLOTS
        parts = []
        for second in 0, 1:
            shifts = [i // 4 % 2 * 4 + 2 * second for i in range(width)]
            masks = code.constants("i8", [3 << shift for shift in shifts])
            slots = code.constants("i8", [i % 4 << shift for i, shift in enumerate(shifts)])
            candidates = code.shuffle(stored, stored, [i // 4 * 2 + second for i in range(width)])
            parts.append(code.select(code.compare("eq", fields & masks, slots), candidates, 0))
        code.store(parts[0] + parts[1], out.address(row, col))
