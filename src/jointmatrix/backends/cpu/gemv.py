"""`mad` with a few rows of A, as in a product with a vector: B goes from its array straight into the sums.

Each sum still takes K in ascending order, so the bits are those of the packed product.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jointmatrix.backends.cpu.matrices import Tile, Window
from jointmatrix.backends.cpu.packing import Plan
from jointmatrix.backends.cpu.vectors import Step, VectorBuilder
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.lowering import ScalarVariable
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType

STREAMS = 8  # rows of B that are read side by side
AHEAD = 512  # bytes by which each is fetched early


def multiply(code: VectorBuilder, plan: Plan, a: Val, b: Window, c: Tile) -> list[Val]:
    """Adds the product of the packed `a` and a first part of `b`, and gives that part's depth and width.

    The part is empty unless the elements of `b` touch along one axis.
    """
    top, bottom, left, right = map(code.value, b.inside())
    cols, panel = code.value(c.extent[1]), plan.b_layout.panel
    whole_panels = code.value(code.least(right, cols) // panel * panel)
    stream = _Stream(plan, b.array.dtype, b.steps, code.isa.vector_bytes // plan.c_type.itemsize)
    arrays, nothing = (a, b.array.address(*b.corner), c.base), [code.const("i64", 0)] * 2

    def touch(axis: int) -> bool | Val:
        is_dense = code.compare("eq", b.array.strides[axis], b.array.dtype.itemsize)
        return code.all(is_dense, code.compare("eq", top | left, 0))

    def by_columns() -> list[Val]:
        unit = stream.lanes * plan.kernel.group
        size = [bottom // unit * unit, code.select(code.compare("sge", right, cols), cols, whole_panels)]
        code.routine(_down_columns, stream, *arrays, b.array.strides[1], *size)
        return size

    def by_rows() -> list[Val]:
        size = [bottom // STREAMS * STREAMS, whole_panels]
        code.routine(_along_rows, stream, *arrays, b.array.strides[0], *size)
        return size

    return code.choose(touch(0), by_columns, lambda: code.choose(touch(1), by_rows, lambda: nothing))


@dataclass(frozen=True)
class _Stream:
    plan: Plan
    dtype: DType  # of B's array
    steps: tuple[Step, ...]
    lanes: int  # sums in a vector

    @property
    def words(self) -> str:
        return vector(self.lanes, llvm_type(self.plan.c_type))

    def read(self, code: VectorBuilder, count: int, address: Val) -> Val:
        x = code.scalars.stored(code.load(vector(count, llvm_type(self.dtype)), address), self.dtype)
        return code.scalars.convert(x, (self.dtype, *self.steps))

    def sums_at(self, code: VectorBuilder, c: Val, col: Index) -> list[Val]:
        """The address of a vector in each row of C."""
        plan = self.plan
        return [code.offset(c, i * plan.c_pitch + col * plan.c_type.itemsize) for i in range(plan.thin_rows)]

    def add(self, code: VectorBuilder, a: Val, k: Val, ys: Sequence[Val], sums: list[Val]) -> list[Val]:
        """`ys` are the rows of B's words from `k` on."""
        plan, layout = self.plan, self.plan.a_layout
        a = code.offset(a, k * layout.step)
        for j, y in enumerate(ys):
            y = code.cast("bitcast", y, self.words)
            for i, total in enumerate(sums):
                x = code.load(llvm_type(plan.c_type), code.offset(a, layout.offset(i, j * plan.kernel.group)))
                sums[i] = plan.kernel.step(code, code.splat(x, self.lanes), y, total)
        return sums


def _along_rows(
    code: VectorBuilder, stream: _Stream, a: Val, b: Val, c: Val, stride: Index, depth: Val, cols: Val
) -> None:
    """The sums stay in the first-level cache."""
    group = stream.plan.kernel.group
    with code.range(0, depth, STREAMS) as k, code.range(0, cols, stream.lanes) as col:
        corner = code.offset(b, k * stride + col * stream.dtype.itemsize)
        for i in range(STREAMS):
            code.prefetch(code.offset(corner, i * stride + AHEAD))
        rows = [stream.read(code, stream.lanes, code.offset(corner, i * stride)) for i in range(STREAMS)]
        ys = [code.interleave(rows[i : i + group]) for i in range(0, STREAMS, group)]
        places = stream.sums_at(code, c, col)
        for total, place in zip(
            stream.add(code, a, k, ys, [code.load(stream.words, x) for x in places]), places
        ):
            code.store(total, place)


def _down_columns(
    code: VectorBuilder, stream: _Stream, a: Val, b: Val, c: Val, stride: Index, depth: Val, cols: Val
) -> None:
    """Squares of words are transposed in registers. The last column stands in for those past the end."""
    unit = stream.lanes * stream.plan.kernel.group
    sums = [ScalarVariable(code, stream.words) for _ in range(stream.plan.thin_rows)]
    with code.range(0, cols, stream.lanes) as col:
        starts = [code.offset(b, code.least(col + i, cols - 1) * stride) for i in range(stream.lanes)]
        places = stream.sums_at(code, c, col)
        for total, place in zip(sums, places):
            total.write(code.load(stream.words, place))
        with code.range(0, depth, unit) as k:
            columns = [stream.read(code, unit, code.offset(x, k * stream.dtype.itemsize)) for x in starts]
            ys = code.transpose([code.cast("bitcast", x, stream.words) for x in columns])
            for total, x in zip(sums, stream.add(code, a, k, ys, [total.read() for total in sums])):
                total.write(x)
        for total, place in zip(sums, places):
            code.store(total.read(), place)
