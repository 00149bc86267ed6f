"""Proves that integers are multiples of a power of two, where a kernel would otherwise go wrong unseen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from jointmatrix.compiler import ir
from jointmatrix.errors import CompileError

_ALL = 64


def prove(body: ir.Region, carried: Iterable[tuple[ir.Value, ir.Value]]) -> None:
    """Checks and removes each `multiple`. `carried` is how values pass through branches and loops."""
    ops = [*body.walk()]
    constants = {op.results[0]: op.attrs["value"] for op in ops if op.name == "const"}
    sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for source, result in carried:
        sources[result].append(source)
    sources.update((op.regions[0].params[0], op.operands[0:3:2]) for op in ops if op.name == "for")
    makers = {op.results[0]: op for op in ops if op.name in ir.ARITHMETIC}

    # The trailing zeros that each value is sure to have: at first all, then fewer until nothing changes.
    zeros = dict.fromkeys([*makers, *sources], _ALL)

    def known(value: ir.Value) -> int:
        return zeros.get(value, 0)

    settled = False
    while not settled:
        before = dict(zeros)
        for value in zeros:
            zeros[value] = (
                _of(makers[value], known, constants) if value in makers else min(map(known, sources[value]))
            )
        settled = zeros == before

    for op in (op for op in ops if op.name == "multiple"):
        value, size = op.operands[0], op.attrs["of"]
        if 1 << known(value) < size:
            remedy = (
                f"but is {constants[value]}"
                if value in constants
                else f"which the compiler cannot see; write it as {size} * i"
            )
            raise CompileError(f"{op.attrs['what']} must be a multiple of {size}, {remedy}", op.location)
    for region in (body, *(region for op in ops for region in op.regions)):
        region.ops = [op for op in region.ops if op.name != "multiple"]


def _of(op: ir.Op, known: Callable[[ir.Value], int], constants: dict[ir.Value, int]) -> int:
    if not op.results[0].type.dtype.is_integer:
        return 0
    zeros = [*map(known, op.operands)]
    match op.name:
        case "const":
            number: int = op.attrs["value"]
            return (number & -number).bit_length() - 1 if number else _ALL
        case "mul":
            return min(_ALL, sum(zeros))
        case "shl":
            return min(_ALL, zeros[0] + max(0, constants.get(op.operands[1], 0)))
        case "and":
            return max(zeros)
        case "select":
            return min(zeros[1:])
        case "add" | "sub" | "neg" | "abs" | "min" | "max" | "or" | "xor" | "mod" | "cast":
            return min(zeros)
    return 0
