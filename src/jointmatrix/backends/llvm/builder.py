"""Writes one LLVM function as text.

Index arithmetic mixes Python integers and `Val`s, and conditions mix `bool`s and `Val`s, so the same
code serves sizes that are known now and sizes that are known at run time.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "eq": operator.eq, "ne": operator.ne, "slt": operator.lt, "sle": operator.le,
    "sgt": operator.gt, "sge": operator.ge, "ult": lambda x, y: x % 2**64 < y % 2**64,
}  # fmt: skip


class Val:
    """An LLVM value. Its operators are for integers; `>>`, `//` and `%` take them as unsigned."""

    __slots__ = ("code", "text", "type")

    def __init__(self, code: Builder, type: str, text: str) -> None:
        self.code, self.type, self.text = code, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time")

    def _binary(self, name: str, other: Index, neutral: int | None = None) -> Val:
        if isinstance(other, int) and other == neutral:
            return self
        return self.code.binary(name, self, other)

    def __add__(self, other: Index) -> Val:
        return self._binary("add", other, 0)

    def __sub__(self, other: Index) -> Val:
        return self._binary("sub", other, 0)

    def __rsub__(self, other: int) -> Val:
        return self.code.const(self.type, other) - self

    def __mul__(self, other: Index) -> Val:
        return self._binary("mul", other, 1)

    def __floordiv__(self, other: Index) -> Val:
        return self._binary("udiv", other, 1)

    def __mod__(self, other: Index) -> Val:
        return self._binary("urem", other)

    def __and__(self, other: Index) -> Val:
        return self._binary("and", other)

    def __or__(self, other: Index) -> Val:
        return self._binary("or", other, 0)

    def __xor__(self, other: Index) -> Val:
        return self._binary("xor", other, 0)

    def __lshift__(self, other: Index) -> Val:
        return self._binary("shl", other, 0)

    def __rshift__(self, other: Index) -> Val:
        return self._binary("lshr", other, 0)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__


Index = int | Val
Condition = bool | Val


def vector(count: int, element: str) -> str:
    return f"<{count} x {element}>"


def element_type(type: str) -> str:
    return type[:-1].split(" x ")[1] if type.startswith("<") else type


def with_element(type: str, element: str) -> str:
    """`element`, or a vector of it as long as `type`."""
    return f"{type.split(' x ')[0]} x {element}>" if type.startswith("<") else element


def mangle(type: str) -> str:
    """A type as intrinsics' names spell it."""
    element = {"half": "f16", "float": "f32", "double": "f64"}.get(element_type(type), element_type(type))
    return f"v{type[1:].split(' ')[0]}{element}" if type.startswith("<") else element


class Builder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.globals: dict[str, str] = {}  # declarations and definitions, by name
        self.block = "start"
        self._count = 0

    def module(self, header: str) -> str:
        """The whole module. `header` is the function's `define` line without its brace."""
        body = ["entry:", *self.allocas, "br label %start", "start:", *self.lines, "ret void"]
        return "\n".join([*self.globals.values(), header + " {", *body, "}", ""])

    def name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    # Values

    def emit(self, type: str, text: str) -> Val:
        if type == "void":
            self.lines.append(text)
            return Val(self, type, "")
        name = self.name("%v")
        self.lines.append(f"{name} = {text}")
        return Val(self, type, name)

    def const(self, type: str, number: float) -> Val:
        """A scalar constant, or a vector with it in each place."""
        element = element_type(type)
        if element in ("float", "double"):
            text = "0x" + struct.pack(">d", number).hex()
        else:
            bits = int(element[1:])
            text = str((int(number) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))
        return Val(self, type, text if element == type else f"splat ({element} {text})")

    def value(self, x: Index | float, type: str = "i64") -> Val:
        return x if isinstance(x, Val) else self.const(type, x)

    def binary(self, name: str, x: Val, y: Index | float) -> Val:
        return self.emit(x.type, f"{name} {x}, {self.value(y, x.type).text}")

    def compare(self, predicate: str, x: Index, y: Index) -> Condition:
        if isinstance(x, int) and isinstance(y, int):
            return _COMPARISONS[predicate](x, y)
        type = x.type if isinstance(x, Val) else self.value(y).type
        text = f"icmp {predicate} {self.value(x, type)}, {self.value(y, type).text}"
        return self.emit(with_element(type, "i1"), text)

    def all(self, *conditions: Condition) -> Condition:
        if any(condition is False for condition in conditions):
            return False
        open_ = [condition for condition in conditions if isinstance(condition, Val)]
        return reduce(Val.__and__, open_) if open_ else True

    def select(self, condition: Condition, x: Val, y: Index | float) -> Val:
        other = self.value(y, x.type)
        if isinstance(condition, bool):
            return x if condition else other
        return self.emit(x.type, f"select {condition}, {x}, {other}")

    def clamp(self, x: Index, low: Index, high: Index) -> Index:
        """`min(max(x, low), high)`, signed."""
        if isinstance(x, int) and isinstance(low, int) and isinstance(high, int):
            return min(max(x, low), high)
        type = next(item.type for item in (x, low, high) if isinstance(item, Val))
        raised = self.intrinsic("smax", self.value(x, type), self.value(low, type))
        return self.intrinsic("smin", raised, self.value(high, type))

    def cast(self, name: str, x: Val, type: str) -> Val:
        return x if x.type == type else self.emit(type, f"{name} {x} to {type}")

    def resize(self, x: Index, type: str, signed: bool = False) -> Index:
        """An integer at another width."""
        if isinstance(x, int):
            return x
        if int(element_type(x.type)[1:]) > int(element_type(type)[1:]):
            return self.cast("trunc", x, type)
        return self.cast("sext" if signed else "zext", x, type)

    def pack(self, elements: Sequence[Val]) -> Val:
        result = Val(self, vector(len(elements), elements[0].type), "poison")
        for index, element in enumerate(elements):
            result = self.emit(result.type, f"insertelement {result}, {element}, i32 {index}")
        return result

    def extract(self, x: Val, index: int) -> Val:
        return self.emit(element_type(x.type), f"extractelement {x}, i32 {index}")

    # Calls

    def call(self, name: str, type: str, *args: Val) -> Val:
        self.globals.setdefault(name, f"declare {type} @{name}({', '.join(arg.type for arg in args)})")
        return self.emit(type, f"call {type} @{name}({', '.join(map(str, args))})")

    def intrinsic(self, name: str, x: Val, *more: Val) -> Val:
        """One of LLVM's intrinsics whose result has the type of its first operand."""
        return self.call(f"llvm.{name}.{mangle(x.type)}", x.type, x, *more)

    # Memory

    def alloca(self, type: str, align: int = 16) -> Val:
        name = self.name("%m")
        self.allocas.append(f"{name} = alloca {type}, align {align}")
        return Val(self, "ptr", name)

    def offset(self, pointer: Val, size: Index) -> Val:
        """`pointer` moved by a number of bytes."""
        if isinstance(size, int) and size == 0:
            return pointer
        return self.emit(pointer.type, f"getelementptr i8, {pointer}, {self.value(size)}")

    def load(self, type: str, pointer: Val, align: int = 1) -> Val:
        return self.emit(type, f"load {type}, {pointer}, align {align}")

    def store(self, x: Val, pointer: Val, align: int = 1) -> None:
        self.lines.append(f"store {x}, {pointer}, align {align}")

    # Control flow

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def branch(self, condition: Condition, yes: str, no: str) -> None:
        self.lines.append(f"br {self.value(condition, 'i1')}, label %{yes}, label %{no}")

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        if condition is True:
            yield
            return
        yes, end = self.name("then"), self.name("end")
        self.branch(condition, yes, end)
        self.begin(yes)
        yield
        self.jump(end)
        self.begin(end)

    def choose(
        self,
        condition: Condition,
        yes: Callable[[], Sequence[Val] | None],
        no: Callable[[], Sequence[Val] | None],
    ) -> list[Val]:
        """An if-else whose arms give values of the same types, or None."""
        if isinstance(condition, bool):
            return list((yes() if condition else no()) or ())
        labels, end = (self.name("then"), self.name("else")), self.name("end")
        self.branch(condition, *labels)
        arms = []
        for label, arm in zip(labels, (yes, no)):
            self.begin(label)
            arms.append([(value, self.block) for value in arm() or ()])
            self.jump(end)
        self.begin(end)
        return [
            self.emit(x.type, f"phi {x.type} [{x.text}, %{x_from}], [{y.text}, %{y_from}]")
            for (x, x_from), (y, y_from) in zip(*arms, strict=True)
        ]

    @contextmanager
    def repeat(self, condition: Callable[[], Condition], hint: str = "") -> Iterator[None]:
        """A while loop. `hint` is the inside of an `llvm.loop` property: `!"llvm.loop.unroll.disable"`."""
        head, body, end = self.name("head"), self.name("body"), self.name("end")
        self.jump(head)
        self.begin(head)
        self.branch(condition(), body, end)
        self.begin(body)
        yield
        self.jump(head)
        if hint:
            node = self.name("!")
            self.globals[node] = f"{node} = distinct !{{{node}, !{{{hint}}}}}"
            self.lines[-1] += f", !llvm.loop {node}"
        self.begin(end)

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: int = 1, hint: str = "", type: str = "i64"
    ) -> Iterator[Val]:
        """`for i in range(start, stop, step)`, with a positive step."""
        counter = self.alloca(type)
        self.store(self.value(start, type), counter)
        with self.repeat(lambda: self.compare("slt", self.load(type, counter), stop), hint):
            index = self.load(type, counter)
            yield index
            self.store(self.binary("add nsw", index, step), counter)
