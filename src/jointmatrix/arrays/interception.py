"""Hands the calls that PyTorch has to see to the functions that `torch_hooks.py` registers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


class NeedsGradient(TypeError):
    """An op met a tensor that autograd is recording. It has written nothing yet."""


class Handlers(NamedTuple):
    """Each imports a function when it is first needed, and returns it."""

    op: Callable[[str], Callable[..., Any]]  # takes the place of the op of that name
    untraced: Callable[[], Callable[..., Any]]
    refusing: Callable[[], Callable[..., Any]]


_handlers: Handlers


def register(handlers: Handlers) -> None:
    global _handlers
    _handlers = handlers


def at_trace_time(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the tracer."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_torch: Any = None


@at_trace_time
def _has_torch() -> bool:
    """The tracer must not see `sys.modules`: PyTorch 2.11 fails if a module arrives while it copies that."""
    global _torch
    _torch = _torch or sys.modules.get("torch")
    return _torch is not None


def _first_question() -> object:
    """Tells if autocast, a mode such as export's, the JIT's tracer or forward differentiation is on.

    Every call asks, and the public forms of these questions cost several times as much. So this looks the
    private ones up once, and puts a quicker function in its own place.
    """
    global _is_watched
    state, forward = _torch._C, _torch.autograd.forward_ad
    autocast, modes, jit = state._is_any_autocast_enabled, state._len_torch_dispatch_stack, state._is_tracing
    function_modes = state._is_torch_function_mode_enabled

    def question() -> object:
        is_on = autocast() or modes() or jit() or forward._current_level >= 0
        return is_on or (function_modes() and is_traced_before_dispatch())

    _is_watched = question
    return question()


def is_traced_before_dispatch() -> bool:
    """As by `make_fx(pre_dispatch=True)`, whose mode is not on the dispatcher's stack."""
    state = sys.modules["torch"]._C
    return bool(state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch))


_is_watched: Callable[[], object] = _first_question


def is_plain_call() -> bool:
    """Whether nothing but autograd has to see a call."""
    return not (_has_torch() and (_torch.compiler.is_dynamo_compiling() or _is_watched()))


def refuse_recording(views: Iterable[Any]) -> None:
    """A tracer would record a launch's allocations but not the launch, and its program would give garbage."""
    if not _has_torch() or _torch.compiler.is_dynamo_compiling() or not _is_watched():
        return
    fx, state = sys.modules.get("torch.fx.experimental.proxy_tensor"), _torch._C
    # The JIT's tracer records an `autograd.Function` whole. Its `forward` runs with forward mode off.
    by_jit = state._is_tracing() and (state._is_fwd_grad_enabled() or _torch.is_inference_mode_enabled())
    if (by_jit or (fx and fx.get_proxy_mode())) and any(isinstance(x.owner, _torch.Tensor) for x in views):
        raise TypeError(
            "a call is traced only if it is a matmul or conv2d and all its arrays are tensors, captured ones "
            "too; convert them, or wrap the call in torch.library.custom_op"
        )


def interceptable(
    shortcut: Callable[[Any, Any], Any] | None = None,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """For an op that PyTorch may trace, differentiate or autocast.

    A call with only two arguments first tries `shortcut`, which gives the result or None. That spares a small
    product the filling in of the op's defaults.
    """

    def decorate(op: Callable[P, Any]) -> Callable[P, Any]:
        name = op.__name__

        @wraps(op)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            if not _has_torch() or not (_torch.compiler.is_dynamo_compiling() or _is_watched()):
                try:
                    result = (
                        shortcut(args[0], args[1]) if shortcut and len(args) == 2 and not kwargs else None
                    )
                    return op(*args, **kwargs) if result is None else result
                except NeedsGradient:
                    pass
            return _handlers.op(name)(*args, **kwargs)

        return call

    return decorate


def outside_graphs(function: Callable[P, Any]) -> Callable[P, Any]:
    """`torch.compile` ends its graph at such a function. Otherwise it would go on to trace our compiler."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        if not _has_torch() or not _torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        return _handlers.untraced()(function, args, kwargs)

    return call


def without_gradient(result: Any, source: Any) -> Any:
    """Makes a backward pass through `result` raise, where it would else leave `source` out."""
    return _handlers.refusing()(lambda: result, [source])
