"""How passes are written: a `Builder` emits operations, and a `Rewriter` copies a program through one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from jointmatrix.dtypes import DType, boolean, int64, uint64
from jointmatrix.errors import Location
from jointmatrix.ir.nodes import Op, Program, Region, Scalar, Shared, Type, Value


@dataclass(frozen=True, eq=False)
class Int:
    """An integer or boolean of the IR, with operators that emit. It mixes with Python's integers."""

    builder: Builder
    value: Value

    @property
    def dtype(self) -> DType:
        dtype: DType = self.value.type.dtype
        return dtype

    def _binary(self, name: str, other: Index, neutral: int | None = None) -> Int:
        if isinstance(other, int) and other == neutral:
            return self
        return self.builder.compute(name, self, other)

    def __add__(self, other: Index) -> Int:
        return self._binary("add", other, 0)

    def __sub__(self, other: Index) -> Int:
        return self._binary("sub", other, 0)

    def __rsub__(self, other: int) -> Int:
        return self.builder.compute("sub", other, self)

    def __mul__(self, other: Index) -> Int:
        return self._binary("mul", other, 1)

    def __floordiv__(self, other: Index) -> Int:
        return self._binary("floordiv", other, 1)

    def __mod__(self, other: Index) -> Int:
        return self._binary("mod", other)

    def __and__(self, other: Index) -> Int:
        return self._binary("and", other)

    def __or__(self, other: Index) -> Int:
        return self._binary("or", other)

    def __xor__(self, other: Index) -> Int:
        return self._binary("xor", other, 0)

    def __lt__(self, other: Index) -> Int:
        return self.builder.compute("lt", self, other)

    def __le__(self, other: Index) -> Int:
        return self.builder.compute("le", self, other)

    def __gt__(self, other: Index) -> Int:
        return self.builder.compute("lt", other, self)

    def __ge__(self, other: Index) -> Int:
        return self.builder.compute("le", other, self)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time")

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Index) -> Int:
        return self.builder.compute("eq", self, other)

    def min(self, other: Index) -> Int:
        return self._binary("min", other)

    def max(self, other: Index) -> Int:
        return self._binary("max", other)

    def select(self, yes: Index, no: Index) -> Int:
        x, y = self.builder.alike(yes, no)
        return self.builder.int(self.builder.make("select", Scalar(x.type.dtype), self, x, y))

    def to(self, dtype: DType) -> Int:
        same = self.value.type.dtype is dtype
        return self if same else self.builder.int(self.builder.make("cast", Scalar(dtype), self))


Index = int | Int
Operand = Value | Index  # a Python integer stands for an int64
Body = Callable[..., Sequence[Operand] | None]
_Integer = int  # inside `Builder`, `int` is a method


class Builder:
    def __init__(self, location: Location) -> None:
        self.region, self.location = Region(), location

    def value(self, x: Operand, dtype: DType = int64) -> Value:
        if isinstance(x, _Integer):
            return self.make("const", Scalar(dtype), value=x)
        return x.value if isinstance(x, Int) else x

    def int(self, x: Operand, dtype: DType = int64) -> Int:
        return Int(self, self.value(x, dtype))

    def emit(
        self,
        name: str,
        types: Sequence[Type],
        *operands: Operand,
        regions: Sequence[Region] = (),
        writes: Value | None = None,
        **attrs: Any,
    ) -> list[Value]:
        values, results = [*map(self.value, operands)], [Value(kind) for kind in types]
        self.region.ops.append(Op(name, values, results, attrs, [*regions], self.location, writes))
        return results

    def make(self, name: str, kind: Type, /, *operands: Operand, **attrs: Any) -> Value:
        return self.emit(name, [kind], *operands, **attrs)[0]

    def effect(self, name: str, *operands: Operand, **attrs: Any) -> None:
        self.emit(name, [], *operands, **attrs)

    def alike(self, *operands: Index) -> list[Value]:
        """Python's integers take the type of the others."""
        dtype = next((x.value.type.dtype for x in operands if isinstance(x, Int)), int64)
        return [self.value(x, dtype) for x in operands]

    def compute(self, name: str, x: Index, y: Index) -> Int:
        operands = self.alike(x, y)
        dtype = boolean if name in ("lt", "le", "eq", "ne") else operands[0].type.dtype
        return Int(self, self.make(name, Scalar(dtype), *operands))

    # Arrays

    def shared(self, shape: Sequence[_Integer], dtype: DType) -> Value:
        return self.make("shared", Shared(dtype, (*shape,), (*range(len(shape)),)))

    def index(self, array: Value, i: Index) -> Value:
        kind = array.type
        rest = {"axes": kind.axes[1:]} if isinstance(kind, Shared) else {"ndim": kind.ndim - 1}
        return self.make("index", replace(kind, **rest), array, i.to(int64) if isinstance(i, Int) else i)

    def transpose(self, array: Value) -> Value:
        kind = array.type
        return self.make(
            "transpose", replace(kind, axes=kind.axes[::-1]) if isinstance(kind, Shared) else kind, array
        )

    # Control flow

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, location, self.region = self.region, self.location, region
        yield
        self.region, self.location = outer, location

    def build(self, types: Sequence[Type], body: Body) -> Region:
        """A region with parameters of `types`, which yields what `body` returns for them."""
        region = Region([Value(kind) for kind in types])
        with self.inside(region):
            region.yields = [*map(self.value, body(*region.params) or ())]
        return region

    def branch(self, condition: Int | Value, yes: Body, no: Body = lambda: None) -> list[Value]:
        regions = [self.build([], arm) for arm in (yes, no)]
        return self.emit("if", [x.type for x in regions[0].yields], condition, regions=regions)

    def loop(
        self, bounds: Sequence[Operand], carried: Sequence[Operand], body: Body, **attrs: Any
    ) -> list[Value]:
        """`bounds` is start, stop and step. `body` takes the index and the carried values."""
        values = [*map(self.value, carried)]
        types = [x.type for x in values]
        region = self.build([Scalar(int64), *types], body)
        return self.emit("for", types, *bounds, *values, regions=[region], **attrs)

    def turns(self, start: Int, stop: Int, step: Int) -> Int:
        """How often a `for` runs its body."""
        rises = step > 0
        low, high = rises.select(start, stop), rises.select(stop, start)
        count = (high - low - 1).to(uint64) // rises.select(step, 0 - step).to(uint64)
        runs = (low < high) & self.compute("ne", step, 0)
        return runs.select(count.min(2**63 - 2).to(int64) + 1, 0)


class Rewriter(Builder):
    """Copies a program. A pass overrides `visit`, and calls `copy` for what it leaves alone.

    `self[x]` is what a value of the old program has become. A region may be run more than once.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program.location)
        self.program = program
        self.values: dict[Value, Value] = {}

    def __getitem__(self, old: Value) -> Value:
        return self.values[old]

    def visit(self, op: Op) -> Sequence[Operand] | None:
        """Emits what takes the operation's place, and returns its results. None leaves them undefined."""
        return self.copy(op)

    def run_ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.location = op.location
            if (results := self.visit(op)) is not None:
                self.values.update(zip(op.results, map(self.value, results), strict=True))

    def run(self, region: Region, *arguments: Operand) -> list[Value]:
        """Emits a region's operations here, and returns what it yields."""
        self.values.update(zip(region.params, map(self.value, arguments), strict=True))
        self.run_ops(region.ops)
        return [self[x] for x in region.yields]

    def copy_region(self, region: Region) -> Region:
        return self.build([x.type for x in region.params], lambda *params: self.run(region, *params))

    def copy(self, op: Op, operands: Sequence[Operand] | None = None, **attrs: Any) -> list[Value]:
        """`operands` are values of the new program, and `attrs` are added to the operation's own."""
        values = [self[x] for x in op.operands] if operands is None else [*map(self.value, operands)]
        return self.emit(
            op.name,
            [x.type for x in op.results],
            *values,
            regions=[self.copy_region(region) for region in op.regions],
            writes=op.writes and values[op.operands.index(op.writes)],
            **op.attrs | attrs,
        )

    def copy_carrying(
        self, op: Op, state: dict[Any, Value], keys: Sequence[Any], at_end: Callable[[], None] = lambda: None
    ) -> list[Value]:
        """Copies a branch or loop that also carries `state[key]` for each key, as a variable of the pass's
        own. `at_end` emits what follows each region's operations."""
        before, is_loop = [state[key] for key in keys], op.name != "if"

        def convert(region: Region) -> Region:
            def body(*params: Value) -> list[Value]:
                own = len(region.params)
                state.update(zip(keys, params[own:] if is_loop else before))
                results = self.run(region, *params[:own])
                at_end()
                return results + [state[key] for key in keys]

            return self.build([x.type for x in region.params + before * is_loop], body)

        operands, regions = [self[x] for x in op.operands] + before * is_loop, [*map(convert, op.regions)]
        types = [x.type for x in op.results + before]
        results = self.emit(op.name, types, *operands, regions=regions, **op.attrs)
        state.update(zip(keys, results[len(op.results) :]))
        return results[: len(op.results)]

    def run_body(self) -> None:
        self.run_ops(self.program.body.ops)

    def rewrite(self) -> Program:
        """The new program. It has the old one's parameters."""
        self.region.params = self.program.body.params
        self.values.update(zip(self.region.params, self.region.params))
        self.run_body()
        return replace(self.program, body=self.region)
