"""The order in which a scan takes the rows, and the rows that its blocks hold.

A GPU's copy engine reads only from multiples of 16 bytes. Whatever the rows' pitch, those that are `period`
apart lie equally far past such a multiple, and so can be read as one tile, to meet queries that were shifted
as far. A scan then takes a `run` of rows of each residue in turn. Aligned rows have a period of 1.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.language import Array, Scalar

ALIGNMENT = 16
MARKED_ROWS = 32  # a quarter of a block of hits on Hopper


class Blocks(NamedTuple):
    size: int
    period: int = 1
    run: int = 1  # with a period, a multiple of the size and of a scan's tile


def row_at(position: Scalar, blocks: Blocks) -> Scalar:
    _, period, run = blocks
    if period == 1:
        return position
    turn = position // run
    return (turn // period * run + position % run) * period + turn % period


def position_of(row: Scalar, blocks: Blocks) -> Scalar:
    _, period, run = blocks
    if period == 1:
        return row
    line = row // period
    return (line // run * period + row % period) * run + line % run


def listed_row(picks: Array, query: Scalar, slot: Scalar, blocks: Blocks) -> Scalar:
    """The row at a slot of a query's list: of the rows in the blocks that start at its `picks`, or without
    those, of each block's first row."""
    if picks is None:
        return row_at(slot * blocks.size, blocks)
    return picks[query, slot // blocks.size] + slot % blocks.size * blocks.period


def mark(column: int) -> int:
    """What a hit adds to a marked block's number: 1 to its low byte, and 1 to the six bits of its quarter."""
    return 1 + (1 << 8 + column // MARKED_ROWS * 6)


def is_marked(number: Scalar, column: Scalar) -> Scalar:
    return number >> 8 + column // MARKED_ROWS * 6 & 63 != 0
