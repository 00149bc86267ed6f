"""Lowers the body of an `apply` for a vector of neighbouring elements at once.

No scalar operation can trap, and a read outside an array gives 0, so both arms of an `if` run and a select
picks the result. A value that is the same in all lanes stays a scalar.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.cpu.vectors import VectorBuilder, length
from jointmatrix.backends.llvm.builder import Val, mangle, vector
from jointmatrix.backends.llvm.lowering import Lowering
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.llvm.scalars import llvm_type

_BYTES_AHEAD = 4096  # the processor's own prefetcher stops at the end of a page
_UNIFORM = frozenset(
    {"size", "exists", "transpose", "aligned", "shared", "group_id", "group_count", "subgroup_id"}
)


def can_vectorise(body: ir.Region) -> bool:
    """Whether a body is free of writes and loops, and reads the same arrays in all lanes."""
    varying = set(body.params)

    def visit(region: ir.Region) -> bool:
        for op in region.ops:
            if not all(visit(inner) for inner in op.regions):
                return False
            if not varying.isdisjoint([*op.operands, *(x for inner in op.regions for x in inner.yields)]):
                varying.update(op.results)
            if op.name == "if":
                allowed = all(isinstance(result.type, ir.Scalar) for result in op.results)
            elif op.name in ("index", "slice"):
                allowed = op.results[0] not in varying
            else:
                allowed = op.name in ir.ARITHMETIC or op.name in _UNIFORM or op.name == "get"
            if not allowed:
                return False
        return True

    return visit(body)


class Lanes:
    def __init__(self, lowering: Lowering, code: VectorBuilder, width: int) -> None:
        self.lowering, self.code, self.width = lowering, code, width
        self.starts: dict[Val, Val] = {}  # the vectors that count up by one, and their first elements

    def ramp(self, start: Val) -> Val:
        result = self.code.ramp(start, self.width)
        self.starts[result] = start
        return result

    def run(self, region: ir.Region, *arguments: Val | partial[Val]) -> list[Val]:
        """An argument may be a function, which is called where the value is first used."""
        values = self.lowering.values

        def value(x: ir.Value) -> Any:
            if isinstance(values[x], partial):
                values[x] = values[x]()
            return values[x]

        values.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            values.update(zip(op.results, self._lower(op, [*map(value, op.operands)]), strict=True))
        return [*map(value, region.yields)]

    def _lower(self, op: ir.Op, operands: list[Any]) -> list[Any]:
        code = self.code
        if op.name == "if":
            condition = code.scalars.truth(operands[0])
            arms = zip(self.run(op.regions[0]), self.run(op.regions[1]))
            return [code.select(condition, *self._alike(x, y, condition)[:2]) for x, y in arms]
        if op.name in ("get", "index", "slice"):
            # The arm that holds this may not have been taken, so even an unchecked index may be out of range.
            operands[0] = replace(operands[0], unchecked=False)
        varying = [x for x in operands if isinstance(x, Val) and length(x)]
        if not varying:
            return [self.lowering.lower(op, *operands)]
        if op.name == "get":
            return [self._get(*operands)]
        if op.name == "bitcast":
            return [
                code.cast("bitcast", operands[0], vector(self.width, llvm_type(op.results[0].type.dtype)))
            ]
        counts_up = op.name == "add" or (op.name == "sub" and length(operands[0]))
        if counts_up and len(varying) == 1 and varying[0] in self.starts:
            return [self.ramp(self.lowering.lower(op, *(self.starts.get(x, x) for x in operands)))]
        return [self.lowering.lower(op, *self._alike(*operands))]

    def _alike(self, *values: Val) -> list[Val]:
        """All as vectors, if any is one."""
        return [self.code.splat(x, self.width) for x in values] if any(map(length, values)) else list(values)

    def _get(self, array: Strided, *indices: Val) -> Val:
        code, type = self.code, vector(self.width, llvm_type(array.dtype))
        axes = [axis for axis, index in enumerate(indices) if length(index)]
        if len(axes) > 1 or indices[axes[0]] not in self.starts:
            return code.scalars.stored(self._gather(array, indices, type), array.dtype)
        first = [self.starts.get(index, index) for index in indices]
        inside = array.covers(first, [self.width if length(index) else 1 for index in indices])
        touching = code.compare("eq", array.strides[axes[0]], array.dtype.itemsize)

        def load() -> list[Val]:
            address = array.address(*first)
            code.prefetch(code.offset(address, _BYTES_AHEAD), level=2)
            return [code.load(type, address)]

        [x] = code.choose(code.all(inside, touching), load, lambda: [self._gather(array, indices, type)])
        return code.scalars.stored(x, array.dtype)

    def _gather(self, array: Strided, indices: tuple[Val, ...], type: str) -> Val:
        code, width = self.code, self.width
        inside = code.splat(code.value(array.valid, "i1"), width)
        offsets = code.const(vector(width, "i64"), 0)
        for index, size, stride in zip(indices, array.shape, array.strides):
            index, size, stride = (code.splat(code.value(x), width) for x in (index, size, stride))
            inside &= code.compare("ult", index, size)
            offsets += index * stride
        addresses = code.emit(vector(width, "ptr"), f"getelementptr i8, {array.base}, {offsets}")
        name = f"llvm.masked.gather.{mangle(type)}.v{width}p0"
        return code.call(name, type, addresses, code.const("i32", 1), inside, code.const(type, 0))
