"""What the runtime asks of a back end."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, Protocol

from jointmatrix import ir
from jointmatrix.arrays.view import Geometry
from jointmatrix.dtypes import uint64
from jointmatrix.errors import DeviceError
from jointmatrix.ir import Program
from jointmatrix.ir.printer import to_text

if TYPE_CHECKING:
    from jointmatrix.backends.report import Report

Grid = tuple[int, int, int]

# Takes one value for each parameter (an array's address, or a number) and a stream, which the CPU ignores.
# It may be called many times, and from several threads.
Launch = Callable[[Sequence[Any], int], None]


class ClusterRefused(DeviceError):
    """A kernel with clusters was not started. A green context's stream may have no room for them."""


class Executable(Protocol):
    def bind(self, grid: Grid, geometries: Sequence[Geometry]) -> Launch:
        """Fixes a grid that is not empty, and the geometry of each array parameter in order."""

    def resident(self) -> int:
        """How many work-groups the device runs at once."""


@dataclass(frozen=True)
class Compiled:
    """A kernel as LLVM IR, as assembly, and as the bytes that are loaded."""

    llvm: str = field(repr=False)
    asm: str = field(repr=False)
    binary: bytes = field(repr=False)
    _program: Program = field(repr=False, compare=False)

    @property
    def ir(self) -> str:
        """Our own IR, after the passes."""
        return to_text(self._program)

    @cached_property
    def report(self) -> Report:
        from jointmatrix.backends.report import report

        return report(self._program, self.asm)


def pack_values(program: ir.Program) -> struct.Struct:
    """The first part of the argument block, which changes with each launch: 8 bytes for each parameter.

    A scalar travels as float64, int64 or uint64, whichever holds it.
    """

    def letter(kind: ir.Type) -> str:
        if not isinstance(kind, ir.Scalar) or kind.dtype is uint64:
            return "Q"
        return "d" if kind.dtype.is_float else "q"

    return struct.Struct("=" + "".join(letter(param.type) for param in program.body.params))


def pack_sizes(grid: Grid, geometries: Sequence[Geometry]) -> bytes:
    """The second part, as int64: the grid, then each array's shape and strides."""
    words = [*grid, *(word for array in geometries for word in (*array.shape, *array.strides))]
    return struct.pack(f"={len(words)}q", *words)


def split_grid(grid: Grid, limits: Grid) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """The first work-group and the size of each launch that a grid needs under a driver's limits."""
    for first in product(*(range(0, size, most) for size, most in zip(grid, limits))):
        yield first, [min(size - at, most) for size, at, most in zip(grid, first, limits)]
