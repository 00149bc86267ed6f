"""What the CPU adds to the LLVM builder: vector shuffles, counted loops and shared routines."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

from jointmatrix.backends.cpu import ex2
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.llvm.builder import Builder, Index, Val, element_type, mangle, vector, with_element
from jointmatrix.backends.llvm.scalars import Scalars, llvm_type
from jointmatrix.dtypes import DType, float16, float32, limits
from jointmatrix.isa.arithmetic import NAN_MAKERS

NO_UNROLL = '!"llvm.loop.unroll.disable"'

# A type to cast to, the bits to keep, or a function that keeps the type. Each leaves 0 as 0.
Step = DType | int | Callable[[Builder, Val], Val]


def length(x: Val) -> int:
    """The elements of a vector; 0 for a scalar."""
    return int(x.type[1:].split(" ")[0]) if x.type.startswith("<") else 0


def round_up(x: Any, step: int) -> Any:
    return (x + (step - 1)) // step * step


class HostScalars(Scalars):
    one_nan = False  # as `has_one_nan`, of the chip that is emulated

    def canonical(self, x: Val, like: Val | None = None) -> Val:
        """A 16- or 32-bit float with every bit but the sign set where it, or else `like`, is NaN."""
        code, size, like = self.code, 16 if element_type(x.type) == "i16" else 32, x if like is None else like
        is_number = code.emit(with_element(x.type, "i1"), f"fcmp ord {like}, {like.text}")
        bits = code.cast("bitcast", x, with_element(x.type, f"i{size}"))
        return code.cast("bitcast", code.select(is_number, bits, 2 ** (size - 1) - 1), x.type)

    def compute(self, name: str, dtype: DType, *args: Val) -> Val:
        if name == "exp2":
            return ex2.exp2(self.code, *args)
        result = super().compute(name, dtype, *args)
        return self.computed(result) if name in NAN_MAKERS else result

    def computed(self, x: Val) -> Val:
        return self.canonical(x) if self.one_nan and element_type(x.type) == "float" else x

    def widen(self, x: Val, source: DType) -> Val:
        result = super().widen(x, source)
        return self.computed(result) if source is float16 else result

    def narrow(self, x: Val, dtype: DType) -> Val:
        return super().narrow(self.computed(x), dtype)

    def cast(self, x: Val, source: DType, dtype: DType) -> Val:
        if not (source.is_float and source.bits > 16 and dtype.is_integer):
            return super().cast(x, source, dtype)
        # LLVM's saturating conversion takes a vector apart; comparisons do not.
        code, (low, high) = self.code, limits(dtype)

        def holds(test: str, bound: float) -> Val:
            return code.emit(with_element(x.type, "i1"), f"fcmp {test} {x}, {code.const(x.type, bound).text}")

        type = with_element(x.type, llvm_type(dtype))
        inside = code.cast("fptosi" if low else "fptoui", x, type)
        below = code.select(holds("ord", 0.0), code.const(type, low), 0)
        result = code.select(holds("ogt", float(low)), inside, below)
        return code.select(holds("oge", float(high + 1)), code.const(type, high), result)

    def convert(self, x: Val, steps: Sequence[Step]) -> Val:
        """Takes `x`, whose type is the first step, through the others."""
        source = steps[0]
        for step in steps[1:]:
            assert isinstance(source, DType)
            if isinstance(step, int):
                bits = self.code.cast("bitcast", x, with_element(x.type, f"i{source.bits}"))
                x = self.code.cast("bitcast", bits & step, x.type)
                continue
            if not isinstance(step, DType):
                x = step(self.code, x)
                continue
            if source is not step and (source.is_small_float or step.is_small_float):
                x, source = self.cast(x, source, float32), float32
            x, source = self.cast(x, source, step), step
        return x


class VectorBuilder(Builder):
    """Writes one function of a module that has several."""

    def __init__(self, isa: InstructionSet, sibling: VectorBuilder | None = None) -> None:
        super().__init__()
        self.isa, self.scalars = isa, HostScalars(self)
        self.routines: dict[Hashable, str] = {}
        self._names = count(1)
        if sibling:
            self.globals, self.routines, self._names = sibling.globals, sibling.routines, sibling._names
            self.scalars.one_nan = sibling.scalars.one_nan

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def define(
        self, name: str, params: Iterable[Val], linkage: str = "internal", attributes: str = ""
    ) -> None:
        """Ends the function, and adds it to the module."""
        bits = 8 * self.isa.vector_bytes
        attributes += f' nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        header = f"define {linkage} void @{name}({', '.join(map(str, params))}) {attributes} {{"
        body = ["entry:", *self.allocas, "br label %start", "start:", *self.lines, "ret void"]
        self.globals[name] = "\n".join([header, *body, "}"])

    def text(self) -> str:
        return "\n".join(self.globals.values()) + "\n"

    def routine(self, write: Callable[..., None], *arguments: Any) -> None:
        """Calls the function that `write(code, *arguments)` emits. It is emitted once for each set of the
        arguments that are no `Val`s, so a kernel's code does not grow with its number of operations."""
        key = (write, *(x.type if isinstance(x, Val) else x for x in arguments))
        if key not in self.routines:
            code = VectorBuilder(self.isa, self)
            name = self.routines[key] = self.name(write.__name__.lstrip("_") + ".")
            params = [Val(code, x.type, code.name("%p")) if isinstance(x, Val) else x for x in arguments]
            write(code, *params)
            code.define(name, [x for x in params if isinstance(x, Val)], attributes="noinline")
        self.call(self.routines[key], "void", *(x for x in arguments if isinstance(x, Val)))

    def range(self, start: Index, stop: Index, step: int = 1) -> AbstractContextManager[Val]:
        """A loop that stays rolled: unrolling these buys little, and would double the time to compile."""
        return self.loop(start, stop, step, NO_UNROLL)

    def least(self, x: Index, y: Index) -> Index:
        if isinstance(x, int) and isinstance(y, int):
            return min(x, y)
        return self.intrinsic("smin", self.value(x), self.value(y))

    def prefetch(self, address: Val, level: int = 1) -> None:
        """Fetches a line into that level of the cache."""
        hints = (self.const("i32", hint) for hint in (0, 4 - level, 1))
        self.call("llvm.prefetch.p0", "void", address, *hints)

    # Vectors

    def shuffle(self, x: Val, y: Val, order: Sequence[int]) -> Val:
        mask = f"{vector(len(order), 'i32')} <{', '.join(f'i32 {i}' for i in order)}>"
        return self.emit(vector(len(order), element_type(x.type)), f"shufflevector {x}, {y}, {mask}")

    def splat(self, x: Val, width: int) -> Val:
        """A scalar in each of `width` places; a vector as it is."""
        if length(x):
            return x
        one = self.pack([x])
        return self.shuffle(one, one, [0] * width)

    def constants(self, element: str, numbers: Sequence[int]) -> Val:
        items = ", ".join(str(self.const(element, number)) for number in numbers)
        return Val(self, vector(len(numbers), element), f"<{items}>")

    def ramp(self, start: Val, width: int) -> Val:
        """`start`, `start + 1` and so on."""
        return self.splat(start, width) + self.constants(start.type, range(width))

    def interleave(self, rows: Sequence[Val]) -> Val:
        """The first element of each row, then the second of each, and so on; for 1, 2, 4 or 8 rows."""
        if len(rows) == 1:
            return rows[0]
        x, y = self.interleave(rows[::2]), self.interleave(rows[1::2])
        return self.shuffle(x, y, [i // 2 + i % 2 * length(x) for i in range(2 * length(x))])

    def transpose(self, square: Sequence[Val]) -> list[Val]:
        """The side is a power of two. Runs of 16 bytes change places first, and then the elements within
        them, so that each shuffle is one instruction."""
        rows, side = list(square), len(square)
        run = min(side, 128 // int(mangle(element_type(rows[0].type))[1:]))
        runs, half = side // run, run // 2
        parities = [[2 * j - j % run + odd * run for j in range(side)] for odd in (0, 1)]
        for _ in range(runs.bit_length() - 1):
            pairs = [(rows[i], rows[i + run]) for i in range(side) if not i & run]
            rows = [self.shuffle(x, y, order) for order in parities for x, y in pairs]
        zips = [
            [j - j % run + j % run // 2 + j % 2 * side + start for j in range(side)] for start in (0, half)
        ]
        for _ in range(run.bit_length() - 1):
            pairs = [(rows[i], rows[i + half]) for i in range(side) if not i & half]
            rows = [self.shuffle(x, y, order) for x, y in pairs for order in zips]
        return rows
