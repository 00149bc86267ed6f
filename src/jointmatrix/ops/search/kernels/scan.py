"""The product of many queries with the rows, of which only one number for each block of rows is stored."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from jointmatrix.dtypes import bit, int32, uint8
from jointmatrix.language import (
    Array,
    Const,
    Matrix,
    Scalar,
    apply,
    convert,
    fill,
    group_id,
    load,
    mad,
    store,
    tiles,
    where,
)
from jointmatrix.ops.search.kernels.order import ALIGNMENT, Blocks, row_at
from jointmatrix.ops.search.kernels.scores import Scoring, Test, row_term
from jointmatrix.ops.search.kernels.summaries import Summary, screen_of, summarise

SHIFT_TILE = (8, 64)


class Config(NamedTuple):
    tile: tuple[int, int, int]  # queries, rows, and the bits of one step
    blocks: Blocks
    summary: Summary
    taken: int  # the blocks that a work-group takes in a row
    stored: int  # and that it stores at once
    steps: int = 0  # of a row, if they are unrolled
    resident: bool = False  # then a tile's queries are loaded once for those blocks, which have one residue


class Skew(NamedTuple):
    """Where rows lie that are not aligned. See `order`."""

    start: Scalar  # of the first row, in bytes past a multiple of 16
    pitch: Scalar


class Operands(NamedTuple):
    queries: Array  # of bits: (residue, query, bit). With `skew` but no `terms`, a tile of set bits follows.
    rows: Array  # of bits: a line is a period of rows
    skew: Skew | None
    own_bits: Array | None  # a column with each query's set bits
    terms: Array | None  # a column with each position's `row_term`; None if the scan counts the rows' bits
    where: Array | None  # in that case: (residue, line), whether the row counts


def scan(x: Operands, test: Test, bounds: Array, table: Array, first_block: Scalar, config: Const) -> None:
    """Fills `table`, whose columns are the blocks from `first_block` on. With `bounds`, only a rank that
    beats its query's has to be exact."""
    (height, width, depth), (block, period, _) = config.tile, config.blocks
    steps, scoring, stored = [*range(0, config.steps * depth, depth)], config.summary.scoring, config.stored
    for top, first in tiles(table.shape, (height, config.taken)):
        own = None if x.own_bits is None else load(x.own_bits, (top, 0), (height, 1))
        screen = None if bounds is None else screen_of(load(bounds, (top, 0), (height, 1)), scoring.metric)

        def query_tiles(col: Scalar, k: Scalar) -> list[Matrix]:
            """The queries for the rows of a column of `table`, and a tile with all of a row's bits set."""
            queries = x.queries[row_at((first_block + col) * block, config.blocks) % period]
            tile = load(queries, (top, k), (height, depth), "a")
            if x.skew is None or x.terms is not None:
                return [tile, fill(1, (height, depth), bit, "a")]
            return [tile, load(queries, (table.shape[0], k), (height, depth), "a")]

        resident = [query_tiles(first, k) for k in steps] if config.resident else None

        def summaries(col: Scalar) -> list[Matrix]:
            """The numbers of a tile's blocks, from `col` on."""
            position = (first_block + col) * block
            line, residue = divmod(row_at(position, config.blocks), period)
            start = 0 if x.skew is None else (x.skew.start + residue * x.skew.pitch) // ALIGNMENT * ALIGNMENT
            both = counts = fill(0, (height, width), int32)
            for k in steps or range(0, x.queries.shape[2], depth):
                queries, ones = resident[k // depth] if resident else query_tiles(col, k)
                rows = load(x.rows.T, (8 * start + k, line), (depth, width), "b")
                both = mad(queries, rows, both, op="and")
                if x.terms is None:
                    counts = mad(ones, rows, counts, op="and")
            if x.terms is None:
                terms = _terms(counts, x, residue, line, test, scoring)
            else:
                terms = load(x.terms.T, (0, position), (1, width))
            blocks = [(both[:, j : j + block], terms[:, j : j + block]) for j in range(0, width, block)]
            return [summarise(part, own, theirs, test, screen, config.summary) for part, theirs in blocks]

        for left in _columns(table, first, config.taken, stored):
            numbers = fill(0, (height, stored), table.dtype)
            ahead = apply(lambda _, i, j: convert(j, int32), fill(0, (1, stored), int32), coords=True)
            for col in _columns(table, left, stored, width // block):
                for column in summaries(col):
                    numbers, ahead = where(ahead == 0, column, numbers), ahead - 1
            store(table, (top, left), numbers)


def _columns(table: Array, first: Scalar, count: int, step: int) -> Iterable[Scalar]:
    """One step needs no loop."""
    return range(first, min(first + count, table.shape[1]), step) if count > step else [first]


def _terms(bits: Matrix, x: Operands, residue: Scalar, line: Scalar, test: Test, scoring: Scoring) -> Matrix:
    """Of a tile's rows, from their set bits."""
    if x.where is not None:
        return row_term(bits, load(x.where, (residue, line), (1, bits.shape[1])), test, scoring)
    return apply(lambda n, i, j: row_term(n, line + j < x.rows.shape[0], test, scoring), bits, coords=True)


def shift(shifted: Array, queries: Array, bits: Scalar, skew: Skew) -> None:
    """For each residue, the queries and then rows with all bits set, as far past 16 bytes as its rows are."""
    top, left, residue = group_id(0) * SHIFT_TILE[0], group_id(1) * SHIFT_TILE[1], group_id(2)
    start = left - (skew.start + residue * skew.pitch) % ALIGNMENT

    def byte(x: Scalar, i: Scalar, j: Scalar) -> Scalar:
        mask = (1 << min(max(bits - 8 * (start + j), 0), 8)) - 1 if start + j >= 0 else 0
        return x if top + i < queries.shape[0] else convert(mask, uint8)

    store(shifted[residue], (top, left), apply(byte, load(queries, (top, start), SHIFT_TILE), coords=True))
