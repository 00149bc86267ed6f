"""The state of the compilation in progress, and how operations are added to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jointmatrix import ir
from jointmatrix.dtypes import uint64
from jointmatrix.errors import CompileError, Location
from jointmatrix.frontend.compound import Compound
from jointmatrix.ir.messages import FString, Message
from jointmatrix.isa.targets import Target

MAX_STEPS = 400_000  # each expression that is read is one step
MATRIX_STEPS = 100  # what an operation on matrices counts for


class NeedsUnrolling(CompileError):
    """An error that unrolling the loop around it may cure."""


@dataclass
class Tracer:
    target: Target
    options: ir.Options
    location: Location
    region: ir.Region = field(default_factory=ir.Region)
    by_lane: str | None = None  # "apply" or "parallel", while inside one
    steps: int = 0
    depth: int = 0  # of inlined calls
    region_start: int = 0  # `steps` when the innermost region began
    journal: list[tuple[Any, Any, Any]] = field(default_factory=list)  # (container, key, former value)
    log: ir.Value = field(default_factory=lambda: ir.Value(ir.Global(uint64, 1)))
    messages: list[Message] = field(default_factory=list)

    def spend(self, steps: int = 1) -> int:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise CompileError(
                f"the kernel is too large: unrolling and inlining pass the limit of {MAX_STEPS:,} steps; "
                "use loops whose index is not needed at compile time"
            )
        return self.steps


_TRACER: ContextVar[Tracer] = ContextVar("tracer")
INTRINSICS: set[Callable[..., Any]] = set()
Function = TypeVar("Function", bound=Callable[..., Any])


def intrinsic(function: Function) -> Function:
    """Marks a function that the compiler calls, where it would inline any other."""
    INTRINSICS.add(function)
    return function


def current() -> Tracer:
    tracer = _TRACER.get(None)
    if tracer is None:
        raise TypeError("this function of the kernel language works only inside a @jm.kernel or a hook")
    return tracer


@contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    token = _TRACER.set(tracer)
    try:
        yield
    finally:
        _TRACER.reset(token)


@contextmanager
def inside(region: ir.Region, by_lane: str | None = None) -> Iterator[ir.Region]:
    """Sends operations to `region`."""
    tracer = current()
    outer = tracer.region, tracer.by_lane, tracer.region_start
    tracer.region, tracer.by_lane, tracer.region_start = region, by_lane or tracer.by_lane, tracer.spend()
    try:
        yield region
    finally:
        tracer.region, tracer.by_lane, tracer.region_start = outer


def collective(name: str) -> None:
    """Refuses an operation of the whole sub-group where code differs by lane."""
    tracer = current()
    if tracer.by_lane:
        raise CompileError(
            f"{name} needs all lanes together, so it cannot stand inside {tracer.by_lane}; move it outside"
        )
    tracer.spend(MATRIX_STEPS)


def emit_many(
    name: str,
    types: Sequence[ir.Type],
    *operands: ir.Value,
    regions: Sequence[ir.Region] = (),
    writes: ir.Value | None = None,
    **attrs: Any,
) -> list[ir.Value]:
    tracer = current()
    tracer.spend(4)
    results = [ir.Value(kind) for kind in types]
    tracer.region.ops.append(
        ir.Op(name, list(operands), results, attrs, list(regions), tracer.location, writes)
    )
    return results


def emit(name: str, result: ir.Type, *operands: ir.Value, **attrs: Any) -> ir.Value:
    return emit_many(name, [result], *operands, **attrs)[0]


def emit_effect(name: str, *operands: ir.Value, **attrs: Any) -> None:
    emit_many(name, [], *operands, **attrs)


def describe(x: object) -> str:
    """A value as an error message names it."""
    if isinstance(x, ir.Value):
        return str(x.type)
    if isinstance(x, Compound):
        return str(x)
    if isinstance(x, FString):
        return "an f-string of run-time values"
    if isinstance(x, tuple | list):
        return f"({', '.join(map(describe, x[:6]))}{', ...' * (len(x) > 6)})"
    return getattr(x, "__name__", None) or repr(x)


def constant(x: Any, what: str) -> Any:
    """`x`, which must be known at compile time."""
    if isinstance(x, ir.Value):
        raise NeedsUnrolling(
            f"{what} must be known at compile time, but is {x.type} that is computed at run time; "
            "use a literal, a parameter annotated jm.Const, or a captured number (but not in a hook)"
        )
    return x


def constant_int(x: Any, what: str) -> int:
    if type(constant(x, what)) is not int:
        raise CompileError(f"{what} must be an integer, not {describe(x)}")
    return int(x)


def one_of(x: Any, what: str, *choices: Any) -> Any:
    if not any(type(constant(x, what)) is type(choice) and x == choice for choice in choices):
        raise CompileError(f"{what} must be {' or '.join(map(repr, choices))}, not {describe(x)}")
    return x
