"""Arrays of bits and 4-bit values inside a kernel. The back ends see only their bytes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType, uint8, uint16
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, matrices, scalars
from jointmatrix.frontend.capture import Known
from jointmatrix.frontend.compound import Compound, Packing
from jointmatrix.frontend.entry import inline
from jointmatrix.frontend.tracing import describe, emit, intrinsic
from jointmatrix.language import subbyte
from jointmatrix.language.groups import copy, parallel
from jointmatrix.language.matrices import apply, convert
from jointmatrix.language.memory import prefetch, store
from jointmatrix.language.scalars import cdiv

_UNKNOWN = Known(False)


@dataclass(frozen=True)
class PackedArray(Compound):
    data: ir.Value
    length: Any  # of the packed axis
    packing: Packing
    fills_bytes: Any = _UNKNOWN  # its tiles need no mask: it has no spare bits, or is a `result`

    @staticmethod
    def argument(data: Any, length: int, packing: Packing) -> PackedArray:
        """What a launch passes for the view `data`."""
        return PackedArray(data, length, packing, Known(length % packing.dtype.per_byte == 0))

    @staticmethod
    def result(data: Any, length: int, packing: Packing) -> PackedArray:
        """As `argument`, for an array that is only stored to, and whose spare bits the tiles may fill."""
        return PackedArray(data, length, packing, Known(True))

    def __str__(self) -> str:
        return f"a packed {self.ndim}-D array of {self.dtype}"

    @property
    def dtype(self) -> DType:
        return self.packing.dtype

    @property
    def ndim(self) -> int:
        return int(self.data.type.ndim)

    @property
    def shape(self) -> tuple[Any, ...]:
        return with_item(arrays.shape(self.data), self.packing.axis, self.length)

    @property
    def T(self) -> PackedArray:
        packing = replace(self.packing, axis=self.ndim - 1 - self.packing.axis)
        return replace(self, data=arrays.transpose(self.data), packing=packing)

    @property
    def _extent(self) -> tuple[Any, ...]:
        return self.data, self.length, self.fills_bytes, self.dtype

    def get(self, key: Any) -> Any:
        if arrays.has_slice(key):
            packing = after_slicing(self.packing, key, self)
            return replace(self, data=arrays.sliced(self.data, key), packing=packing)
        at, axis = tuple(arrays.indices(self.data, key)), self.packing.axis
        if len(at) < self.ndim:
            packing = without_leading(self.packing, len(at), self)
            return replace(self, data=arrays.get(self.data, at), packing=packing)
        byte, place = inline(_locate, at[axis], self.length, self.dtype)
        value = subbyte.field(arrays.get(self.data, with_item(at, axis, byte)), place, self.dtype)
        return scalars.narrowed(value, self.dtype)

    def put(self, key: Any, value: Any) -> None:
        at, axis = tuple(arrays.element_indices(self.data, key, "an assignment")), self.packing.axis
        byte, place = inline(_locate, at[axis], self.length, self.dtype)
        value = scalars.convert(scalars.convert(value, self.dtype), uint8)
        inline(_put, self.data, with_item(at, axis, byte), place, value, self.dtype)

    def load_bytes(self, corner: list[ir.Value], kind: ir.Matrix) -> ir.Value:
        """The bytes of the `kind.shape` elements at `corner`, with 0 in all other bits."""
        if self.packing.axis == 0:
            return matrices.flip(self.T.load_bytes(corner[::-1], matrices.flipped(kind)))
        result: ir.Value = inline(_load, *self._extent, *corner, *kind.shape, kind.use)
        return result

    def load(self, offset: Any, shape: Any, use: str, dtype: DType | None) -> ir.Value:
        height = matrices.tile_shape(shape)[0] if self.packing.axis else None
        corner = arrays.corner(self.data, offset, "load", height)
        kind = replace(matrices.checked_type(dtype or self.dtype, shape, use), dtype=self.dtype)
        return matrices.convert(self.load_unchecked(corner, kind), dtype or self.dtype)

    def load_unchecked(self, corner: list[ir.Value], kind: ir.Matrix) -> ir.Value:
        return emit("unpack", kind, self.load_bytes(corner, kind), axis=self.packing.axis)

    def store(self, offset: Any, m: Any) -> None:
        corner = arrays.corner(self.data, offset, "store")
        if self.packing.axis == 0:
            return self.T.store(corner[::-1], matrices.flip(m))
        whole = subbyte.packed(matrices.convert(m, self.dtype), 1)
        inline(_store, *self._extent, *corner, whole, m.type.shape[1])

    def fill_from(self, source: Any, offset: Any) -> None:
        if not isinstance(self.data.type, ir.Shared) or self.ndim != 2:
            raise CompileError(f"copy fills a 2-D array from jm.shared, not {self}")
        if not isinstance(source, PackedArray) or source.dtype is not self.dtype:
            raise CompileError(f"copy does not convert, but it is from {describe(source)} to {self}")
        corner = arrays.corner(source.data, offset, "copy")
        if self.packing.axis == 0:
            return self.T.fill_from(source.T, corner[::-1])
        alike = source.data if source.packing.axis == 1 else None
        inline(_copy, self.data, source, alike, *corner)

    def prefetch(self, offset: Any, shape: tuple[int, int]) -> None:
        corner, axis, count = (
            arrays.corner(self.data, offset, "prefetch"),
            self.packing.axis,
            self.dtype.per_byte,
        )
        first = scalars.binary("floordiv", corner[axis], count)
        prefetch(self.data, with_item(corner, axis, first), with_item(shape, axis, cdiv(shape[axis], count)))


def with_item(items: Any, position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def after_slicing(packing: Packing, key: Any, array: Compound) -> Packing:
    items = key if isinstance(key, tuple) else (key,)
    if any(item != slice(None) for item in items[packing.axis : packing.axis + 1]):
        raise CompileError(
            f"a view of {array} must keep all of axis {packing.axis}, along which it is packed; "
            "write : there, and give jm.load the tile's corner"
        )
    return replace(packing, axis=packing.axis - sum(not isinstance(x, slice) for x in items[: packing.axis]))


def without_leading(packing: Packing, count: int, array: Compound) -> Packing:
    if packing.axis < count:
        raise CompileError(
            f"a view of {array} must keep axis {packing.axis}, along which it is packed; give all indices"
        )
    return replace(packing, axis=packing.axis - count)


@intrinsic
def _bytes_at(data: Any, row: Any, col: Any, shape: tuple[int, int], use: str) -> Any:
    return arrays.load(data, (row, col), ir.Matrix(uint8, shape, use))


@intrinsic
def _update(kind: str, data: Any, index: tuple[Any, ...], value: Any) -> None:
    operands = data, scalars.convert(value, uint8), *map(scalars.index, index)
    emit("atomic", ir.Scalar(uint8), *operands, writes=data, kind=kind)


# The rest is in the kernel language, for arrays that are packed along their last axis.


def _locate(index: Any, length: Any, dtype: DType) -> tuple[Any, Any]:
    """An element's byte and its place there. An index that is out of range stays so."""
    return index // dtype.per_byte if 0 <= index < length else index, index % dtype.per_byte


def _low_bits(count: Any) -> Any:
    return (1 << min(max(count, 0), 8)) - 1


def _merge(data: Any, index: tuple[Any, ...], value: Any, mask: Any) -> None:
    """Others may be writing the byte's other bits."""
    _update("and", data, index, ~mask)
    _update("or", data, index, value & mask)


def _put(data: Any, index: tuple[Any, ...], place: Any, value: Any, dtype: DType) -> None:
    _merge(data, index, value << place * dtype.bits, _low_bits(dtype.bits) << place * dtype.bits)


def _load(
    data: Any, length: Any, fills_bytes: Any, dtype: DType, row: Any, col: Any, rows: int, cols: int, use: str
) -> Any:
    count = dtype.per_byte
    shape, first, shift = (rows, cdiv(cols, count)), col // count, col % count * dtype.bits
    m = _bytes_at(data, row, first, shape, use)
    if cols % count != 0 or shift != 0 or (not fills_bytes and length % count != 0 and col + cols > length):
        live = min(length - col, cols) * dtype.bits

        def tidy(low: Any, high: Any, i: Any, j: Any) -> Any:
            return convert(
                (convert(low, uint16) | convert(high, uint16) << 8) >> convert(shift, uint16)
                & _low_bits(live - 8 * j),
                uint8,
            )

        m = apply(tidy, m, _bytes_at(data, row, first + 1, shape, use), coords=True)
    return m


def _store(
    data: Any, length: Any, fills_bytes: Any, dtype: DType, row: Any, col: Any, m: Any, cols: int
) -> None:
    count = dtype.per_byte
    first, shift, live = col // count, col % count * dtype.bits, min(length - col, cols) * dtype.bits

    def merge(byte: Any, i: Any, j: Any) -> None:
        value, mask = int(byte) << shift, _low_bits(live - 8 * j) << shift
        for half in range(2):
            part = mask >> 8 * half & 255
            if part != 0 and first + j + half >= 0 and 0 <= row + i < data.shape[0]:
                _merge(data, (row + i, first + j + half), value >> 8 * half, part)

    if cols % count == 0 and shift == 0 and (fills_bytes or length % count == 0 or col + cols <= length):
        store(data, (row, first), m)
    else:
        apply(merge, m, coords=True)


def _copy(target: Any, source: Any, source_bytes: Any, row: Any, col: Any) -> None:
    (rows, width), count, bits = target.shape, source.dtype.per_byte, source.dtype.bits
    height, length = source.shape
    if (
        source_bytes is not None
        and col % count == 0
        and (length % count == 0 or col + width * count <= length)
    ):
        copy(target, source_bytes, (row, col // count))
    else:
        for number in parallel(rows * width):
            i, j = divmod(number, width)
            byte = 0
            for place in range(count):
                at = col + j * count + place
                if 0 <= row + i < height and 0 <= at < length:
                    byte |= (int(source[row + i, at]) & _low_bits(bits)) << place * bits
            target[i, j] = byte
