"""Tensor maps describe only a kernel's parameters, so a view's indices and slices become coordinates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import int64, uint64
from jointmatrix.ir.analysis import Graph, Origin
from jointmatrix.ir.rewriting import Builder, Int
from jointmatrix.passes.facts import MAX_COORDINATE


class MappedView:
    """A 2-D view whose `axis` is contiguous. Only the other may be sliced."""

    def __init__(self, graph: Graph, view: ir.Value, axis: int) -> None:
        origin = graph.origin(view, sliced=True)
        assert origin is not None
        self.origin: Origin = origin
        self.array, self.axis, self.rank = origin.array, axis, origin.array.type.ndim + bool(origin.slices)
        axes = (*origin.indices, origin.axes[1 - axis], origin.axes[axis])
        self.attrs: dict[str, Any] = {"axes": axes, "ragged": bool(origin.slices), "evict_first": False}

    def coordinates(
        self, code: Builder, values: Mapping[ir.Value, ir.Value], corner: Sequence[ir.Value]
    ) -> list[Int]:
        """Of the tile at `corner`, in 32 bits. A negative index puts the whole tile outside its array."""
        indices = (code.int(values[x]) for x in self.origin.indices.values())
        batch = [x.to(uint64).min(MAX_COORDINATE).to(int64) for x in indices]
        at = [code.int(values[x]).max(-MAX_COORDINATE).min(MAX_COORDINATE) for x in corner]
        row, col = at[1 - self.axis], at[self.axis]
        for axis, bounds in self.origin.slices.items():
            size = code.int(code.make("size", ir.Scalar(int64), self.array, axis=axis))
            start = code.int(values[bounds[0]]).max(0).min(size)
            stop = code.int(values[bounds[1]]).max(start).min(size)
            row = row.to(uint64).min(MAX_COORDINATE).to(int64)  # only a sum that wrapped is negative
            return [stop, *batch, size + start + row - stop, col]
        return [*batch, row, col]
