"""Registers `jointmatrix.torch` with the layers below it. It is imported only when a call needs it."""

from collections.abc import Callable
from typing import Any

from jointmatrix.arrays import interception


def _op(name: str) -> Any:
    from jointmatrix.torch import dispatch

    return getattr(dispatch, name)


def _untraced() -> Any:
    from jointmatrix.torch.dynamo import untraced

    return untraced


def _refusing() -> Callable[..., Any]:
    from jointmatrix.torch.no_gradient import refusing

    return refusing


interception.register(interception.Handlers(_op, _untraced, _refusing))
