"""From the key of a call to a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType
from jointmatrix.errors import CompileError, Location
from jointmatrix.frontend import scalars, source
from jointmatrix.frontend.builtins import BUILTINS
from jointmatrix.frontend.capture import Capture, Key
from jointmatrix.frontend.flow import Frame, List, Unusable
from jointmatrix.frontend.interpreter import Closure, call
from jointmatrix.frontend.operators import Record
from jointmatrix.frontend.tracing import INTRINSICS, NeedsUnrolling, Tracer, describe, tracing
from jointmatrix.isa.targets import CPU, Target

HOOK_RULE = "a Python function in the kernel language, such as lambda x: max(x, 0)"
ALIASES: dict[Any, Callable[..., Any]] = {}  # what the functions of `math` mean on run-time values


@cache
def _math(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(*args: Any) -> Any:
        if function in ALIASES and any(isinstance(x, ir.Value) for x in args):
            return ALIASES[function](*args)
        for x in (x for arg in args for x in (arg if isinstance(arg, tuple | list) else [arg])):
            if isinstance(x, ir.Value):
                raise NeedsUnrolling(
                    f"math.{function.__name__} works only on constants in a kernel, but got {x.type} that is "
                    "computed at run time; write it with operators and the functions that take any value: "
                    + ", ".join(sorted(alias.__name__ for alias in ALIASES))
                )
        return function(*args)

    return evaluate


def _public(value: Any) -> Any:
    return (
        value if isinstance(value, DType) or value in INTRINSICS else Unusable("works only outside kernels")
    )


class _Thaw:
    """Turns keys into the compiler's values. Each run-time value becomes a parameter."""

    def __init__(self) -> None:
        self.params: list[ir.Value] = []
        self.functions: list[Closure] = []

    def param(self, kind: ir.Type) -> ir.Value:
        self.params.append(ir.Value(kind))
        return self.params[-1]

    def named(self, pairs: Sequence[tuple[Any, Key]]) -> dict[Any, Any]:
        return {name: self(key) for name, key in pairs}

    def __call__(self, key: Key) -> Any:
        match key:
            case "plain", value:
                return value
            case "number", kind, text, dtype:
                number = float.fromhex(text) if kind is float else text
                return scalars.convert(number, dtype) if dtype else number
            case "scalar", dtype, weak:
                return self.param(ir.Scalar(dtype, weak))
            case "array", dtype, ndim:
                return self.param(ir.Global(dtype, ndim))
            case "function", code, file, captures, defaults:
                closure = Closure(code.co_name, file, partial(source.definition, code, file), Frame(), {})
                self.functions.append(closure)
                closure.frame.update(self.named(captures))
                closure.defaults.update(self.named(defaults))
                return closure
            case "again", index:
                return self.functions[index]
            case "captured", inner:  # it numbers its functions by itself
                outer, self.functions = self.functions, []
                value, self.functions = self(inner), outer
                return value
            case "sequence", kind, parts:
                values = [self(part) for part in parts]
                return List(values, sealed=True) if kind is list else getattr(kind, "_make", tuple)(values)
            case "dict", pairs:
                return self.named(pairs)
            case "record", name, pairs:
                return Record(name, self.named(pairs))
            case "package", package:
                return Record("jm", {name: _public(getattr(package, name)) for name in package.__all__})
            case "partial", parts:
                *values, keywords = map(self, parts)
                return partial(call, *values, **keywords)
            case "builtin", function if function in BUILTINS:
                return BUILTINS[function]
            case "builtin", function if function.__module__ == "math":
                return _math(function)
            case "builtin", _:
                return Unusable("is not available in a kernel")
        return Unusable(key[1])


@cache
def _frozen(function: Callable[..., Any]) -> Key:
    return Capture().freeze(function, function.__name__, vary=False)


def inline(function: Callable[..., Any], *args: Any) -> Any:
    """Calls one of the library's own functions that is written in the kernel language."""
    return _Thaw()(_frozen(function))(*args)


def _start(function: Key) -> Location:
    return Location(function[2], function[1].co_firstlineno) if function[0] == "function" else Location("", 0)


def build(
    function: Key, arguments: dict[str, Key], names: Sequence[str], target: Target, options: ir.Options
) -> ir.Program:
    """The keys come from one `Capture`: the arguments in order, then the function."""
    tracer, thaw = Tracer(target, options, _start(function)), _Thaw()
    try:
        with tracing(tracer):
            values = thaw.named([*arguments.items()])
            closure = thaw(function)
            result = closure.inline(values)
            if result is not None:
                raise CompileError(f"a kernel returns nothing, not {describe(result)}; store it in an array")
    except RecursionError:
        raise CompileError("the kernel's branches and calls nest too deeply", _start(function)) from None
    except CompileError as error:
        error.location = error.location or _start(function)
        raise CompileError(error.args[0], error.location) from error.__cause__
    program = ir.Program(closure.__name__, target, options, tracer.region, [*names], _start(function))
    program.body.params, program.messages = thaw.params, tracer.messages
    if program.messages:
        program.body.params.append(tracer.log)
        program.names.append("the log of print and assert")
    return program


def result_type(function: Key, use: Callable[[Any], Any]) -> ir.Scalar:
    """The type of the scalar that `use` computes with the function."""
    with tracing(Tracer(CPU, ir.Options(), _start(function))):
        if isinstance(thawed := _Thaw()(function), Unusable):
            raise TypeError(f"a hook must be {HOOK_RULE}, but this one {thawed.reason}")
        try:
            return scalars.type_of(use(thawed))
        except CompileError as error:
            start = _start(function) if function[0] == "function" else None
            raise CompileError(error.args[0], error.location or start) from error.__cause__
