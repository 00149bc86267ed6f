"""`jm.tiles`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import int64
from jointmatrix.errors import CompileError
from jointmatrix.frontend import flow, scalars
from jointmatrix.frontend.tracing import collective, constant_int, describe, intrinsic

_MAX_SIDE = 2**31


@dataclass(frozen=True)
class Tiles:
    shape: tuple[ir.Value, ...]
    tile: tuple[int, ...]

    def __repr__(self) -> str:
        return "jm.tiles(...)"

    def loop(self, body: Callable[[Any], None]) -> None:
        def trace(region: ir.Region) -> None:
            region.params = [ir.Value(ir.Scalar(int64, weak=True)) for _ in self.shape]
            body((*region.params,))

        collective("tiles")
        flow.loop("tiles", self.shape, trace, tile=self.tile)


@intrinsic
def tiles(shape: Any, tile: Any) -> Any:
    """`for row, col in tiles(shape, tile)` shares out the tiles that cover `shape` among the work-groups.

    Each turn gets a tile's corner. Leading axes of `shape` that `tile` lacks come first, as indices.
    """
    if not all(isinstance(x, tuple | list) for x in (shape, tile)) or not 0 < len(tile) <= len(shape):
        raise CompileError(
            "tiles takes a shape and a tile of no more axes, as in jm.tiles(out.shape, (128, 128)), "
            f"not {describe(shape)} and {describe(tile)}"
        )
    sides = tuple(constant_int(side, "a tile's side") for side in tile)
    if not all(0 < side <= _MAX_SIDE for side in sides):
        raise CompileError(f"each side of a tile must be from 1 to {_MAX_SIDE:,}, not {sides}")
    return Tiles(tuple(scalars.index(size, "a size") for size in shape), sides)
