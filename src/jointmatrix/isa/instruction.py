"""One row of the instruction table."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from jointmatrix.dtypes import DType
from jointmatrix.isa.layouts import Operand
from jointmatrix.isa.targets import Target


@dataclass(frozen=True)
class Instruction:
    """`d = a @ b + c` on an m × k and a k × n matrix, as one of the vendor's instructions."""

    name: str
    m: int
    n: int
    k: int
    a: DType
    b: DType
    c: DType
    d: DType
    op: str = "mul"
    sparse: bool = False
    saturate: bool = False
    native: bool = True
    # The rest is for the compiler.
    _operands: dict[str, Operand] = field(default_factory=dict, repr=False, compare=False)
    _chips: tuple[int, int | None] = field(default=(0, None), repr=False)  # first and last generation
    _subgroups: int = field(default=1, repr=False)  # how many issue it together
    _part_k: int | None = field(default=None, repr=False)  # set if it is made of rows with at most this K
    _time: int = field(default=1, repr=False)  # of one issue, beside the other rows of its types

    def __post_init__(self) -> None:
        shapes = {"a": (self.m, self.k), "b": (self.k, self.n), "d": (self.m, self.n)}
        for name, operand in self._operands.items():
            rows, cols = shapes[name]
            layout = operand.layout
            expected = {(row, col) for row in layout.offsets(0, rows) for col in layout.offsets(1, cols)}
            count = len(operand.elements) << len(layout.lane_bits)
            if set(operand.elements) != expected or count != rows * cols:
                raise ValueError(f"{self.name}: the layout of {name} must hold each element once")

    def layout(self, operand: str) -> NDArray[np.int64]:
        """`[lane, element] -> (row, col)` for "a", "b" or "d". C has the layout of D."""
        if operand not in self._operands:
            held = ", ".join(map(repr, self._operands))
            raise ValueError(f"{self.name} holds {held} in registers, not {operand!r}")
        return self._operands[operand].positions()


def runs_on(row: Instruction, target: Target) -> bool:
    first, last = row._chips
    return first <= target.generation <= (last or target.generation)
