"""Checks that a program is well formed. A failure is a fault in a pass, never in the user's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jointmatrix.ir.analysis import CONTROL, carried, is_array
from jointmatrix.ir.nodes import ARITHMETIC, Op, Program, Region, Scalar, Type, Value


class Malformed(AssertionError):
    """A pass broke a rule of the IR."""


def verify(program: Program) -> Program:
    _verify_region(program.body, set(), set())
    return program


def _verify_region(region: Region, visible: set[Value], defined: set[Value]) -> None:
    own: list[Value] = []

    def define(values: Sequence[Value]) -> None:
        if defined.intersection(values):
            raise Malformed(f"{', '.join(str(x.type) for x in values)} is defined twice")
        for known in visible, defined:
            known.update(values)
        own.extend(values)

    define(region.params)
    for op in region.ops:
        problem = _problem(op) if visible.issuperset(op.operands) else "reads a value that is out of scope"
        if problem:
            operands = ", ".join(str(x.type) for x in op.operands)
            raise Malformed(f"{op.name}({operands}) {problem}\n{op.location}")
        for inner in op.regions:
            _verify_region(inner, visible, defined)
        define(op.results)
    if not visible.issuperset(region.yields):
        raise Malformed("a region yields a value that is out of scope")
    visible.difference_update(own)


def _plain(kind: Type) -> Type:
    """Only the frontend cares which scalars stand for Python's numbers."""
    return replace(kind, weak=False) if isinstance(kind, Scalar) else kind


def _problem(op: Op) -> str | None:
    types, results = [x.type for x in op.operands], [x.type for x in op.results]
    if op.writes and op.writes not in op.operands:
        return "writes an array that is not its operand"
    if op.name in ARITHMETIC:
        if not all(isinstance(kind, Scalar) for kind in types + results):
            return "takes only scalars"
        if len({kind.dtype for kind in types[op.name == "select" :]}) > 1:
            return "mixes types"
    elif op.name in CONTROL:
        if any(len(region.yields) != len(results) + (op.name == "while") for region in op.regions):
            return "yields another number of values than it has results"
        if any(_plain(x.type) != _plain(y.type) for x, y in carried(op)):
            return "changes the type of a value that it carries"
    elif op.name in ("load", "store"):
        matrix = results[0] if op.name == "load" else types[1]
        if not is_array(op.operands[0]) or types[0].ndim != 2 or types[0].dtype.numpy != matrix.dtype.numpy:
            return f"needs a 2-D array of {matrix.dtype}"
    elif op.name == "apply":
        shape = op.attrs["shape"]
        if any(size not in (1, full) for kind in types for size, full in zip(kind.shape, shape)):
            return f"has an operand that does not broadcast to {shape}"
        if any(kind.shape != shape for kind in results) or len(op.regions[0].params) != len(types) + 2:
            return "does not fit its body"
    elif op.name == "mad":
        a, b, c = (kind.shape for kind in types[:3])
        if (a[0], b[1]) != c or results[0].shape != c or (len(types) == 3 and a[1] != b[0]):
            return "has shapes that do not fit"
    return None
