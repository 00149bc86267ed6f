"""Proves that integers are multiples of a power of two, where a kernel would otherwise go wrong unseen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from jointmatrix import ir
from jointmatrix.errors import CompileError
from jointmatrix.ir.analysis import CONTROL, carried, deciders

ALL_ZEROS = 64  # only 0 has so many


def zeros_of(number: int) -> int:
    return (number & -number).bit_length() - 1 if number else ALL_ZEROS


def trailing_zeros(program: ir.Program, assumed: dict[ir.Value, int]) -> dict[ir.Value, int]:
    """The low bits of each integer that are sure to be 0: at first all, then fewer until none changes."""
    ops, given = [*program.body.walk()], dict(assumed)
    constants = {op.results[0]: op.attrs["value"] for op in ops if op.name == "const"}
    makers = {op.results[0]: op for op in ops if op.name in ir.ARITHMETIC}
    sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for op in (op for op in ops if op.name in CONTROL):
        for source, result in carried(op):
            sources[result].append(source)
        if op.name == "for":
            sources[op.regions[0].params[0]] = op.operands[0:3:2]
        if op.name == "tiles":
            corner = op.regions[0].params[: len(deciders(op))]
            given.update(zip(corner[::-1], map(zeros_of, op.attrs["tile"][::-1])))
    zeros, before = dict.fromkeys([*makers, *sources], ALL_ZEROS) | given, None

    def known(value: ir.Value) -> int:
        return zeros.get(value, 0)

    while zeros != before:
        before = dict(zeros)
        zeros.update((value, _of(op, known, constants)) for value, op in makers.items())
        zeros.update((value, min(map(known, items))) for value, items in sources.items())
    return zeros


def prove(program: ir.Program) -> None:
    """Checks and removes each `multiple`.

    One that holds if some of the kernel's arguments are multiples adds those to `program.demands`.
    """
    body, ops, solve = program.body, [*program.body.walk()], partial(trailing_zeros, program)
    constants = {op.results[0]: op.attrs["value"] for op in ops if op.name == "const"}
    numbers = [x for x in body.params if isinstance(x.type, ir.Scalar) and x.type.dtype.is_integer]
    assumed = dict.fromkeys(numbers, 0)
    zeros = solve(assumed)
    for op in (op for op in ops if op.name == "multiple"):
        value, size = op.operands[0], op.attrs["of"]
        rule, needed = f"{op.attrs['what']} must be a multiple of {size}", size.bit_length() - 1
        if zeros.get(value, 0) >= needed:
            continue
        earlier, assumed = assumed, {x: max(count, needed) for x, count in assumed.items()}
        if solve(assumed).get(value, 0) < needed:
            remedy = (
                f"but is {constants[value]}"
                if value in constants
                else f"which the compiler cannot see; if it is one, write it as x // {size} * {size}"
            )
            raise CompileError(f"{rule}, {remedy}", op.location)
        for x in numbers:  # ask no more of each than the proof needs
            while assumed[x] > earlier[x] and solve(assumed | {x: assumed[x] - 1})[value] >= needed:
                assumed[x] -= 1
            if assumed[x] > earlier[x]:
                program.demands.append(ir.Demand(body.params.index(x), 1 << assumed[x], rule, op.location))
        zeros = solve(assumed)
    for region in (body, *(region for op in ops for region in op.regions)):
        region.ops = [op for op in region.ops if op.name != "multiple"]


def _of(op: ir.Op, known: Callable[[ir.Value], int], constants: dict[ir.Value, int]) -> int:
    if not op.results[0].type.dtype.is_integer:
        return 0
    zeros = [*map(known, op.operands)]
    match op.name:
        case "const":
            return zeros_of(op.attrs["value"])
        case "mul":
            return min(ALL_ZEROS, sum(zeros))
        case "shl":
            return min(ALL_ZEROS, zeros[0] + max(0, constants.get(op.operands[1], 0)))
        case "shr" | "floordiv" if (number := constants.get(op.operands[1], 0)) > 0:
            shift = (
                number
                if op.name == "shr"
                else number.bit_length() - 1
                if number.bit_count() == 1
                else ALL_ZEROS
            )
            return max(0, zeros[0] - shift)
        case "mod" if (number := constants.get(op.operands[1], 0)) > 0 and number.bit_count() == 1:
            return ALL_ZEROS if zeros[0] >= zeros[1] else zeros[0]
        case "and":
            return max(zeros)
        case "select":
            return min(zeros[1:])
        case "add" | "sub" | "neg" | "abs" | "min" | "max" | "or" | "xor" | "mod" | "cast":
            return min(zeros)
    return 0
