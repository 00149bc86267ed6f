"""The order in which a scan takes the rows, and the rows that its blocks hold. Kernels call these too.

A GPU's copy engine reads only from multiples of 16 bytes. Whatever the rows' pitch, those that are `period`
apart lie equally far past such a multiple, and so can be read as one tile, to meet queries that were shifted
as far. A scan then takes `RUN` rows of each residue in turn. Aligned rows have a period of 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

RUN = 256  # a multiple of each block, and of each tile of a product
MARKED_ROWS = 32  # a quarter of a block of hits on Hopper


class Blocks(NamedTuple):
    size: int
    period: int = 1


def row_at(position: Any, period: int) -> Any:
    if period == 1:
        return position
    run = position // RUN
    return (run // period * RUN + position % RUN) * period + run % period


def position_of(row: Any, period: int) -> Any:
    if period == 1:
        return row
    line = row // period
    return (line // RUN * period + row % period) * RUN + line % RUN


def listed_row(picks: Any, query: Any, place: Any, blocks: Blocks) -> Any:
    """The row at a place in a query's list: of the rows in the blocks that start at its `picks`, or without
    those, of each block's first row."""
    if picks is None:
        return row_at(place * blocks.size, blocks.period)
    return picks[query, place // blocks.size] + place % blocks.size * blocks.period


def mark(column: int) -> int:
    """What a hit adds to a marked block's number: 1 to its low byte, and 1 to the six bits of its quarter."""
    return 1 + (1 << 8 + column // MARKED_ROWS * 6)


def is_marked(number: Any, column: Any) -> Any:
    return number >> 8 + column // MARKED_ROWS * 6 & 63 != 0
