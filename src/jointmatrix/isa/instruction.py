"""One row of the instruction table."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from jointmatrix.dtypes import DType, sparse_group
from jointmatrix.isa.layouts import Operand, Shape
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
    # The rest is for the compiler. Its operands count bytes where those hold bits or 4-bit values.
    _operands: dict[str, Operand] = field(default_factory=dict, repr=False, compare=False)
    _chips: tuple[int, int | None] = field(default=(0, None), repr=False)  # first and last generation
    _ptx: int = field(default=0, repr=False)  # the oldest PTX that has it, if its chip's oldest does not
    _native_until: int | None = field(default=None, repr=False)  # later generations emulate it
    _subgroups: int = field(default=1, repr=False)  # how many issue it together
    _part_k: int | None = field(default=None, repr=False)  # set if it is made of rows with at most this K
    _time: int = field(default=1, repr=False)  # of one issue, beside the other rows of its types

    def __post_init__(self) -> None:
        for name, operand in self._operands.items():
            if operand.shape != self._shape(name):
                raise ValueError(f"{self.name}: the layout of {name} must hold each element once")

    def _shape(self, operand: str) -> Shape:
        """Of an operand as it is stored. "e" is the bytes of a sparse A's metadata."""
        depth = self.k // self.a.per_byte
        return {
            "a": (self.m, depth >> self.sparse),
            "b": (depth, self.n),
            "d": (self.m, self.n),
            "e": (self.m, self.k // sparse_group(self.a) // 2),
        }[operand]

    def layout(self, operand: str) -> NDArray[np.int64]:
        """`[lane, element] -> (row, col)` for "a", "b" or "d". C has the layout of D.

        The columns of a sparse A are those of its stored values.
        """
        if operand not in self._operands or operand == "e":
            held = ", ".join(repr(name) for name in self._operands if name != "e")
            raise ValueError(f"{self.name} holds {held} in registers, not {operand!r}")
        places, count = self._operands[operand].positions(), 1 if operand == "d" else self.a.per_byte
        along_k = np.array([0, 1] if operand == "a" else [1, 0], np.int64)
        spread = places[:, :, None] * (1 + along_k * (count - 1)) + np.arange(count)[:, None] * along_k
        return spread.reshape(len(places), -1, 2)


def runs_on(row: Instruction, target: Target) -> bool:
    first, last = row._chips
    return first <= target.generation <= (last or target.generation) and row._ptx <= target.ptx
