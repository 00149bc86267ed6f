"""The arrays that a launch changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.arrays.libraries import Torch
from jointmatrix.arrays.view import View


class Write(NamedTuple):
    array: int  # its place among the arrays of the call
    name: str


def writes_of(program: ir.Program) -> tuple[Write, ...]:
    params = program.body.params[: -1 if program.messages else None]
    arrays = [index for index, param in enumerate(params) if isinstance(param.type, ir.Global)]
    return tuple(Write(i, program.names[param]) for i, param in enumerate(arrays) if param in program.written)


def note_writes(writes: Sequence[Write], views: Sequence[View]) -> None:
    """Autograd then refuses a backward pass that needs a tensor's former values."""
    for index, _ in writes:
        view = views[index]
        if type(view.library) is Torch:
            view.library.torch.autograd.graph.increment_version(view.owner)
