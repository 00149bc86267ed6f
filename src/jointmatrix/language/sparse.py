"""Sparse arrays inside a kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType, sparse_group, uint4
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, matrices, operators, scalars
from jointmatrix.frontend.compound import Compound, Packing
from jointmatrix.frontend.entry import inline
from jointmatrix.frontend.tracing import emit, emit_effect, intrinsic
from jointmatrix.language.matrices import convert
from jointmatrix.language.packed import PackedArray, after_slicing, with_item, without_leading
from jointmatrix.language.product import SparseMatrix


@dataclass(frozen=True)
class SparseArray(Compound):
    values: Any  # an array, or a packed one
    metadata: PackedArray  # a nibble for each group, in the IR's form
    length: Any  # of the compressed axis
    packing: Packing

    def __str__(self) -> str:
        return f"a sparse {self.ndim}-D array of {self.dtype}"

    @property
    def dtype(self) -> DType:
        return self.packing.dtype

    @property
    def ndim(self) -> int:
        return self.metadata.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        return with_item(self.metadata.shape, self.packing.axis, self.length)

    @property
    def T(self) -> SparseArray:
        packing = replace(self.packing, axis=self.ndim - 1 - self.packing.axis)
        return SparseArray(operators.attribute(self.values, "T"), self.metadata.T, self.length, packing)

    def get(self, key: Any) -> Any:
        if arrays.has_slice(key):
            packing = after_slicing(self.packing, key, self)
            return SparseArray(
                operators.get_item(self.values, key), self.metadata.get(key), self.length, packing
            )
        at, axis = tuple(arrays.indices(self.metadata.data, key)), self.packing.axis
        if len(at) == self.ndim:
            return inline(
                _element,
                self.values,
                self.metadata,
                self.length,
                self.dtype,
                at[:axis],
                at[axis],
                at[axis + 1 :],
            )
        packing = without_leading(self.packing, len(at), self)
        return SparseArray(operators.get_item(self.values, at), self.metadata.get(at), self.length, packing)

    def load(self, offset: Any, shape: Any, use: str, dtype: DType | None) -> SparseMatrix:
        row, col = arrays.corner(self.metadata.data, offset, "load")
        kind, group = matrices.checked_type(dtype or self.dtype, shape, use), sparse_group(self.dtype)
        if use != "ba"[self.packing.axis]:
            raise CompileError(
                f"{self} is loaded with use='a', and its transpose with use='b', not use={use!r}"
            )
        if self.packing.axis == 0:
            return self.T.load((col, row), kind.shape[::-1], "a", dtype).T
        if sparse_group(kind.dtype) != group or kind.shape[1] % group:
            raise CompileError(f"{self} has groups of {group}, which {kind} does not keep")
        emit_effect(
            "multiple", col, of=group, what=f"a load from {self} cannot start inside a group: its column"
        )
        (rows, cols), corner = kind.shape, [row, scalars.binary("floordiv", col, 2)]
        stored = ir.Matrix(self.dtype, (rows, cols // 2), use)
        if isinstance(self.values, PackedArray):
            values = self.values.load_unchecked(corner, stored)
        else:
            values = emit("load", replace(stored, dtype=self.values.type.dtype), self.values, *corner)
        corner = [row, scalars.binary("floordiv", col, group)]
        metadata = self.metadata.load_bytes(corner, ir.Matrix(uint4, (rows, cols // group), use))
        return SparseMatrix(matrices.convert(values, kind.dtype), metadata)


group_size = intrinsic(sparse_group)


def _element(
    values: Any, metadata: Any, length: Any, dtype: DType, before: Any, index: Any, after: Any
) -> Any:
    """In the kernel language. A slot is one element, or a pair of 4-bit ones."""
    group, width = group_size(dtype), dtype.per_byte
    number = index // group if 0 <= index < length else index
    nibble, slot = int(metadata[(*before, number, *after)]) ^ 4, index % group // width
    first = (nibble & 3) == (2 * slot if group == 2 else slot)
    second = group > 2 and nibble >> 2 == slot
    result = convert(0, values.dtype)
    if first or second:
        result = values[(*before, number * (group // 2) + second * width + index % width, *after)]
    return convert(result, dtype)
