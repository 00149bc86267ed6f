"""What only `torch.compile` needs. Importing its tracer takes seconds, so this is imported from within it."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables import (
    ConstantVariable,
    NestedUserFunctionVariable,
    TupleVariable,
    VariableTracker,
)


@torch.compiler.disable(  # type: ignore[no-untyped-call, untyped-decorator]
    reason="jointmatrix traces only valid calls of matmul and conv2d whose arrays are all tensors"
)
def untraced(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def scopes_if_traced(function: Any) -> tuple[Any, ...] | None:
    """The cells' contents, globals, defaults and keyword defaults of a function made in the traced code.

    Such a function does not exist yet, and the tracer shows traced code only its `__code__`.
    """
    scopes = None
    comptime(_read_scopes)
    return scopes


def _read_scopes(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function, graph = frame.symbolic_locals["function"].realize(), frame.output
    if not isinstance(function, NestedUserFunctionVariable):
        return
    closure: Any = function.closure
    cells = [graph.side_effects.load_cell(cell) for cell in (closure.items if closure is not None else ())]
    # With a source, what is read from the globals is guarded. Its name must outlast a restart of the trace.
    name = f"__jointmatrix_globals_{id(function.f_globals)}"
    graph.global_scope[name] = function.f_globals
    module = VariableTracker.build(frame, function.f_globals, GlobalSource(name))
    defaults = [
        ConstantVariable.create(None) if x is None else x for x in (function.defaults, function.kwdefaults)
    ]
    frame.symbolic_locals["scopes"] = TupleVariable([TupleVariable(cells), module, *defaults])
