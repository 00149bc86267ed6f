"""The IR as text, for people."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jointmatrix.ir.nodes import Global, Matrix, Op, Program, Region, Scalar, Type, Value


def _type(kind: Type) -> str:
    if isinstance(kind, Scalar):
        return str(kind.dtype)
    if isinstance(kind, Matrix):
        use = "" if kind.use == "accumulator" else f", {kind.use}"
        return f"matrix<{kind.shape[0]}x{kind.shape[1]}, {kind.dtype}{use}>"
    if isinstance(kind, Global):
        return f"array<{'x'.join('?' * kind.ndim)}, {kind.dtype}>"
    transposed = ", transposed" * (kind.axes != (*sorted(kind.axes),))
    return f"shared<{'x'.join(map(str, kind.shape))}, {kind.dtype}{transposed}>"


class _Printer:
    """Constants stand where they are used."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.count = 0

    def define(self, values: list[Value]) -> str:
        for value in values:
            if value not in self.names:
                self.names[value] = f"%{self.count}"
                self.count += 1
        return ", ".join(f"{self.names[value]}: {_type(value.type)}" for value in values)

    def use(self, values: list[Value]) -> str:
        return ", ".join(self.names.get(value, "%undefined") for value in values)

    def attribute(self, x: Any) -> str:
        if isinstance(x, tuple):
            return f"({', '.join(map(self.attribute, x))})"
        return self.use([x]) if isinstance(x, Value) else str(getattr(x, "name", x))

    def operation(self, op: Op) -> Iterator[str]:
        if op.name == "const":
            self.names[op.results[0]] = repr(op.attrs["value"])
            return
        attrs = ", ".join(f"{name}={self.attribute(x)}" for name, x in op.attrs.items())
        text = f"{op.name}({self.use(op.operands)})" + f" [{attrs}]" * bool(attrs)
        yield (
            f"{self.define(op.results)} = " * bool(op.results)
            + f"{text}  # line {op.location.of_user().line}"
        )
        labels = ("then", "else") if op.name == "if" else ("body",) * len(op.regions)
        for label, region in zip(labels, op.regions):
            if region.ops or region.yields:
                yield from (f"  {line}" for line in self.region(label, region))

    def region(self, label: str, region: Region) -> Iterator[str]:
        yield label + f"({self.define(region.params)})" * bool(region.params) + ":"
        yield from (f"  {line}" for op in region.ops for line in self.operation(op))
        if region.yields:
            yield f"  yield {self.use(region.yields)}"


def to_text(program: Program) -> str:
    printer = _Printer()
    for index, (param, name) in enumerate(zip(program.body.params, program.names)):
        printer.names[param] = f"%{name}" + f".{index}" * (program.names.count(name) > 1)
    return "\n".join(printer.region(f"kernel {program.name}", program.body)) + "\n"
