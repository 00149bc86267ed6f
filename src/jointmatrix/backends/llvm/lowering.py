"""Lowers what is the same on every target: scalars, control flow, array views and element access."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, Protocol

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Builder, Condition, Index, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.llvm.scalars import Scalars, llvm_type
from jointmatrix.dtypes import DType, float32, float64, int64
from jointmatrix.errors import CompileError
from jointmatrix.ir.analysis import flushes_subnormals

MAX_INSTRUCTIONS = 200_000  # LLVM and the driver need about a minute for this many


class Variable(Protocol):
    """Carries a value out of a branch or round a loop."""

    def read(self) -> Any: ...

    def write(self, value: Any) -> None: ...


class ScalarVariable:
    def __init__(self, code: Builder, type: str) -> None:
        self.code, self.type, self.pointer = code, type, code.alloca(type)

    def read(self) -> Val:
        return self.code.load(self.type, self.pointer)

    def write(self, value: Index) -> None:
        self.code.store(self.code.value(value, self.type), self.pointer)


class ArrayVariable:
    """Holds what the type leaves open: a global array's sizes and strides, and any array's place."""

    def __init__(self, code: Builder, like: Strided, fixed_shape: bool) -> None:
        self.like = like
        self.base, self.valid = ScalarVariable(code, like.base.type), ScalarVariable(code, "i1")
        self.words = [] if fixed_shape else [ScalarVariable(code, "i64") for _ in 2 * like.shape]

    def read(self) -> Strided:
        array = replace(self.like, base=self.base.read(), valid=self.valid.read())
        words, ndim = tuple(word.read() for word in self.words), len(array.shape)
        return replace(array, shape=words[:ndim], strides=words[ndim:]) if words else array

    def write(self, value: Strided) -> None:
        self.base.write(value.base)
        self.valid.write(value.valid)
        for word, part in zip(self.words, (*value.shape, *value.strides)):
            word.write(part)


class Lowering(ABC):
    """Walks a program, and calls `op_<name>(op, *operands)` for each operation.

    Such a method returns None, the one result, or a list of results. A scalar is a `Val`, an array a
    `Strided`, and a matrix whatever the back end chooses.
    """

    global_pointer = "ptr"
    scalars_class = Scalars

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.code = Builder()
        self.scalars = self.scalars_class(self.code)
        self.values: dict[ir.Value, Any] = {}
        self.grid: list[Val] = []

    # What a back end supplies, beside the operations on matrices and work-groups

    @abstractmethod
    def shared_array(self, kind: ir.Shared, offset: int) -> Strided:
        """The view `kind` of the array that starts at `offset` in the work-group's memory."""

    @abstractmethod
    def matrix_variable(self, value: ir.Value) -> Variable:
        """A variable for `value`, a result of `if`, `for` or `while`."""

    def alignment(self, dtype: DType) -> int:
        """What may be assumed of an element's address."""
        return 1

    def once(self) -> AbstractContextManager[None]:
        """Surrounds a scalar's write, which happens once for the sub-group."""
        return nullcontext()

    # The walk

    def read_arguments(self, block: Val) -> list[Any]:
        """Reads the block that `pack_values` and `pack_sizes` wrote. Returns the body's arguments."""
        code, params = self.code, self.program.body.params

        def word(index: int, type: str = "i64") -> Val:
            return code.load(type, code.offset(block, 8 * index), 8)

        sizes = count(len(params))
        self.grid = [word(next(sizes)) for _ in range(3)]
        arguments: list[Any] = []
        for index, param in enumerate(params):
            dtype = param.type.dtype
            if isinstance(param.type, ir.Global):
                shape, strides = (tuple(word(next(sizes)) for _ in range(param.type.ndim)) for _ in range(2))
                arguments.append(Strided(dtype, word(index, self.global_pointer), shape, strides))
            elif not dtype.is_float:
                arguments.append(self.scalars.cast(word(index), int64, dtype))
            elif dtype is float64:
                arguments.append(word(index, "double"))
            else:
                single = self.scalars.cast(word(index, "double"), float64, float32)
                arguments.append(self.scalars.cast(single, float32, dtype))
        return arguments

    def run(self, region: ir.Region, *arguments: Any) -> list[Any]:
        """Lowers a region at the current place, and returns what it yields. It may be lowered again."""
        values = self.values
        values.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            results = self.lower(op, *(values[operand] for operand in op.operands))
            if len(self.code.lines) > MAX_INSTRUCTIONS:
                raise CompileError(
                    f"the kernel passes the limit of {MAX_INSTRUCTIONS:,} instructions on "
                    f"{self.program.target.name}; use smaller matrices, or unroll less",
                    op.location,
                )
            if op.results:
                values.update(
                    zip(op.results, results if isinstance(results, list) else [results], strict=True)
                )
        return [values[value] for value in region.yields]

    def parts(self) -> list[object]:
        """The objects that have `op_<name>` methods."""
        return [self]

    @cached_property
    def _methods(self) -> dict[str, Callable[..., Any]]:
        return {x[3:]: getattr(part, x) for part in self.parts() for x in dir(part) if x.startswith("op_")}

    def lower(self, op: ir.Op, *operands: Any) -> Any:
        method = self._methods.get(op.name)
        if method is None and op.name in ir.ARITHMETIC:
            return self.scalars.compute(op.name, op.operands[0].type.dtype, *operands)
        if method is None:
            raise NotImplementedError(f"{type(self).__name__} cannot lower {op.name}")
        return method(op, *operands)

    # Scalars

    def op_const(self, op: ir.Op) -> Val:
        return self.scalars.const(op.attrs["value"], op.results[0].type.dtype)

    def op_select(self, op: ir.Op, condition: Val, x: Val, y: Val) -> Val:
        return self.code.select(self.scalars.truth(condition), x, y)

    def op_cast(self, op: ir.Op, x: Val) -> Val:
        return self.scalars.cast(x, op.operands[0].type.dtype, op.results[0].type.dtype)

    def op_bitcast(self, op: ir.Op, x: Val) -> Val:
        return self.code.cast("bitcast", x, llvm_type(op.results[0].type.dtype))

    def op_group_count(self, op: ir.Op) -> Val:
        return self.grid[int(op.attrs["axis"])]

    # Control flow

    def variable(self, value: ir.Value) -> Variable:
        kind, code = value.type, self.code
        if isinstance(kind, ir.Scalar):
            return ScalarVariable(code, llvm_type(kind.dtype))
        if isinstance(kind, ir.Matrix):
            return self.matrix_variable(value)
        if isinstance(kind, ir.Shared):
            return ArrayVariable(code, self.shared_array(kind, 0), fixed_shape=True)
        like = Strided(kind.dtype, Val(code, self.global_pointer, "null"), (0,) * kind.ndim, (0,) * kind.ndim)
        return ArrayVariable(code, like, fixed_shape=False)

    def assign(self, variables: Sequence[Variable], values: Sequence[Any]) -> None:
        """Assigns all at once. Override it if a value that was read from a variable still refers to it."""
        for variable, value in zip(variables, values, strict=True):
            variable.write(value)

    def loop_hint(self, op: ir.Op) -> str:
        return ""

    def op_if(self, op: ir.Op, condition: Val) -> list[Any]:
        variables = [self.variable(result) for result in op.results]
        self.code.choose(
            self.scalars.truth(condition),
            lambda: self.assign(variables, self.run(op.regions[0])),
            lambda: self.assign(variables, self.run(op.regions[1])),
        )
        return [variable.read() for variable in variables]

    def op_for(self, op: ir.Op, start: Val, stop: Val, step: Val, *carried: Any) -> list[Any]:
        code = self.code
        counter, variables = ScalarVariable(code, "i64"), [self.variable(result) for result in op.results]
        counter.write(start)
        self.assign(variables, carried)

        # With any step but 1 the index may overflow on its way past `stop`, so the turns are counted.
        turns = None if step.text == "1" else ScalarVariable(code, "i64")
        if turns:
            turns.write(self._turns(start, stop, step))

        def goes_on() -> Condition:
            return code.compare("ne", turns.read(), 0) if turns else code.compare("slt", counter.read(), stop)

        with code.repeat(goes_on, self.loop_hint(op)):
            i = counter.read()
            self.assign(variables, self.run(op.regions[0], i, *(variable.read() for variable in variables)))
            counter.write(code.binary("add nsw", i, step))  # after an overflow it is not read again
            if turns:
                turns.write(turns.read() - 1)
        return [variable.read() for variable in variables]

    def _turns(self, start: Val, stop: Val, step: Val) -> Val:
        code, up = self.code, self.code.compare("sgt", step, 0)
        low, high = code.select(up, start, stop), code.select(up, stop, start)
        size = code.intrinsic("umax", code.select(up, step, 0 - step), code.const("i64", 1))
        any_turn = code.all(code.compare("slt", low, high), code.compare("ne", step, 0))
        return code.select(any_turn, (high - low - 1) // size + 1, 0)

    def op_while(self, op: ir.Op, condition: Val, *carried: Any) -> list[Any]:
        flag, variables = ScalarVariable(self.code, "i8"), [self.variable(result) for result in op.results]
        flag.write(condition)
        self.assign(variables, carried)
        with self.code.repeat(lambda: self.scalars.truth(flag.read()), self.loop_hint(op)):
            again, *values = self.run(op.regions[0], *(variable.read() for variable in variables))
            flag.write(again)
            self.assign(variables, values)
        return [variable.read() for variable in variables]

    # Arrays

    def op_shared(self, op: ir.Op) -> Strided:
        return self.shared_array(op.results[0].type, op.attrs["offset"])

    def op_size(self, op: ir.Op, array: Strided) -> Val:
        return self.code.value(array.shape[op.attrs["axis"]])

    def op_index(self, op: ir.Op, array: Strided, i: Val) -> Strided:
        return array.with_first(op.attrs.get("axis", 0)).index(i)

    def op_transpose(self, op: ir.Op, array: Strided) -> Strided:
        return array.transpose()

    def op_slice(self, op: ir.Op, array: Strided, start: Val, stop: Val) -> Strided:
        return array.slice(op.attrs["axis"], 0 if start.text == "0" else start, stop)

    def op_exists(self, op: ir.Op, array: Strided) -> Val:
        return self.code.cast("zext", self.code.value(array.valid, "i1"), "i8")

    def op_aligned(self, op: ir.Op, array: Strided) -> Strided:
        strides = list(array.strides)
        strides[op.attrs["axis"]] = array.dtype.itemsize
        return replace(array, strides=tuple(strides), aligned=True)

    def locate(self, region: ir.Region, array: Strided, position: Val) -> tuple[list[Val], Val]:
        """What a row or a column of a `gather` adds to the indices, and to the address."""
        code = self.code
        indices = self.run(region, code.value(code.resize(position, "i32")))
        offsets = (array.offset(axis, code.resize(i, "i64", signed=True)) for axis, i in enumerate(indices))
        return indices, code.value(sum(offsets))

    def read_element(self, dtype: DType, address: Val, inside: Condition) -> Val:
        """The element at `address`, or 0 without touching it."""
        code, type = self.code, llvm_type(dtype)
        [value] = code.choose(
            inside, lambda: [code.load(type, address, self.alignment(dtype))], lambda: [code.const(type, 0)]
        )
        return self.scalars.stored(value, dtype)

    def write_element(self, value: Val, dtype: DType, address: Val, inside: Condition) -> None:
        with self.code.when(inside):
            self.code.store(value, address, self.alignment(dtype))

    def op_get(self, op: ir.Op, array: Strided, *indices: Val) -> Val:
        return self.read_element(array.dtype, array.address(*indices), array.contains(*indices))

    def op_set(self, op: ir.Op, array: Strided, value: Val, *indices: Val) -> None:
        with self.once():
            self.write_element(value, array.dtype, array.address(*indices), array.contains(*indices))

    def op_atomic(self, op: ir.Op, array: Strided, value: Val, *indices: Val) -> Val:
        [old] = self.code.choose(
            array.contains(*indices),
            lambda: [self.atomic(op, array.address(*indices), value)],
            lambda: [self.code.const(value.type, 0)],
        )
        return old

    def atomic(self, op: ir.Op, address: Val, value: Val) -> Val:
        """Floats go round a compare-and-swap loop. A back end overrides this where it has an instruction."""
        code, kind, dtype = self.code, op.attrs["kind"], op.operands[0].type.dtype
        size, flush = dtype.itemsize, self._flushed if flushes_subnormals(op, self.program.target) else _same
        if not dtype.is_float:
            name = "u" + kind if dtype.kind == "uint" and kind in ("min", "max") else kind
            return code.emit(value.type, f"atomicrmw {name} {address}, {value} monotonic, align {size}")
        word, wide = f"i{dtype.bits}", float32 if dtype.bits == 16 else dtype
        seen, again = ScalarVariable(code, word), ScalarVariable(code, "i1")
        seen.write(0)
        again.write(True)
        with code.repeat(again.read):
            expected = seen.read()
            operands = map(flush, (code.cast("bitcast", expected, value.type), value))
            new = self.scalars.compute(kind, wide, *(self.scalars.cast(x, dtype, wide) for x in operands))
            bits = code.cast("bitcast", flush(self.scalars.cast(new, wide, dtype)), word)
            swap = f"cmpxchg {address}, {expected}, {bits} monotonic monotonic, align {size}"
            found = code.emit(word, f"extractvalue {code.emit(f'{{{word}, i1}}', swap)}, 0")
            seen.write(found)
            again.write(code.compare("ne", found, expected))
        return code.cast("bitcast", seen.read(), value.type)

    def _flushed(self, x: Val) -> Val:
        code, bits = self.code, self.code.cast("bitcast", x, "i32")
        kept = code.select(code.compare("ne", bits & 0x7F800000, 0), bits, bits & 1 << 31)
        return code.cast("bitcast", kept, x.type)


def _same(x: Val) -> Val:
    return x
