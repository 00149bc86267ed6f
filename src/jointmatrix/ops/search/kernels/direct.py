"""The kernels that take one query at a time, and read rows of any width where they lie.

A sub-group takes a tile of rows at once. On a GPU that keeps 4 KiB of loads in flight.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.dtypes import DType, bit, int32, int64, uint32
from jointmatrix.language import (
    Array,
    Const,
    Matrix,
    Scalar,
    apply,
    atomic_add,
    barrier,
    convert,
    fill,
    group_id,
    load,
    mad,
    popcount,
    reduce,
    shared,
    store,
    subgroup_id,
    where,
)
from jointmatrix.ops.search.kernels.order import Blocks, is_marked, listed_row, position_of, row_at
from jointmatrix.ops.search.kernels.scores import WORST, Items, Scoring, Test, is_hit, rank_of, row_term

TALLIED = (8, 64)  # the queries and blocks of a work-group of `collect`
Overlap = tuple[Matrix, Scalar, Matrix]  # the bits in both, in the query and in each row


class Config(NamedTuple):
    scoring: Scoring
    blocks: Blocks
    tile: tuple[int, int]  # the rows, and the words or the CPU's bits, that a sub-group takes at once
    subgroups: int
    skips_self: bool = False
    marked: bool = False  # the table's numbers are sums of `order.mark`

    @property
    def share(self) -> int:
        """The rows of a work-group."""
        return self.tile[0] * self.subgroups


class Source(NamedTuple):
    """A piece of the database."""

    data: (
        Array  # the CPU's has rows of bits; a GPU's has rows of words, or else all the words that they touch
    )
    length: Scalar
    bits: Scalar
    where: Array | None  # a row of booleans
    start: Scalar = 0  # of the first row among those words, in bytes
    pitch: Scalar = 0
    last_bytes: Array | None = None  # the CPU's, if they have spare bits: a row with each row's


class Operands(NamedTuple):
    queries: Array  # in the type of the rows' data
    own_bits: Array  # a column with each query's set bits; None for the nearest by distance
    rows: Source


class Hits(NamedTuple):
    """Where `collect` puts the hits: in any order with their `queries`, or without those by `offsets`."""

    ranks: Array
    indices: Array
    queries: Array
    offsets: Array
    counts: Array  # of all hits, then of each query's. They go up in the first case, and down in the second.


def next_slot(hits: Hits, query: Scalar) -> Scalar:
    return hits.offsets[query] + atomic_add(hits.counts, 1 + query, -1) - 1


def task(config: Config) -> Scalar:
    return group_id(0) if config.subgroups == 1 else group_id(0) * config.subgroups + subgroup_id()


def _low_bits(count: Scalar, dtype: DType) -> Scalar:
    return ~(~convert(0, dtype) << convert(min(max(count, 0), dtype.bits), dtype))


def _words(rows: Source, top: Scalar, word: Scalar, config: Config) -> Matrix:
    """A tile of rows, with 0 in each bit past their ends."""
    data, dtype = rows.data, rows.data.dtype
    if data.ndim == 2:
        return load(data, (top, word), config.tile)

    def joined(_: Scalar, i: Scalar, j: Scalar) -> Scalar:
        row = convert(min(top, rows.length), uint32) + convert(i, uint32) * config.blocks.period
        start = min(row, convert(rows.length - 1, uint32)) * convert(rows.pitch, uint32) + rows.start
        column, shift = convert(word + j, uint32), convert(start % dtype.itemsize * 8, dtype)
        first, last = start // dtype.itemsize + column, convert(data.shape[0] - 1, uint32)
        low, high = data[min(first, last)], data[min(first + 1, last)]
        mask = _low_bits(convert(rows.bits, int32) - convert(column, int32) * dtype.bits, dtype)
        return (low >> shift | high << 1 << (dtype.bits - 1 - shift)) & mask

    return apply(joined, fill(0, config.tile, int32), coords=True)


def _product(queries: Array, query: Scalar, rows: Source, top: Scalar, op: str, config: Config) -> Matrix:
    """A row's own bits are those that differ from the zeros outside an array."""
    (height, depth), acc = config.tile, fill(0, (1, config.tile[0]), int32)
    for k in range(0, rows.data.shape[1], depth):
        a = load(queries, (query, k), (1, depth), "a") if op else load(rows.data, (-1, k), (1, depth), "a")
        acc = mad(a, load(rows.data.T, (k, top), (depth, height), "b"), acc, op=op or "xor")
    if op == "and" or rows.last_bytes is None:
        return acc
    return acc - popcount(load(rows.last_bytes, (0, top), (1, height), dtype=int32) >> rows.bits % 8)


def _count(
    queries: Array, query: Scalar, rows: Source, top: Scalar, ops: tuple[str, ...], config: Config
) -> list[Matrix]:
    """For each op, a row with the bits of `query op row` for the rows from `top`. "" counts their own."""
    tile, word_bits = config.tile, rows.data.dtype.bits
    if rows.data.dtype is bit:
        return [_product(queries, query, rows, top, op, config) for op in ops]
    accs = [fill(0, tile, int32) for _ in ops]
    for word in range(0, (rows.bits + word_bits - 1) // word_bits, tile[1]):
        a = None if queries is None else load(queries, (query, word), (1, tile[1]))
        b = _words(rows, top, word, config)
        words = [a ^ b if op == "xor" else a & b if op else b for op in ops]
        accs = [acc + convert(popcount(z), int32) for acc, z in zip(accs, words)]
    return [reduce(acc, "sum", 1).T for acc in accs]


def overlap(x: Operands, query: Scalar, top: Scalar, config: Config) -> Overlap:
    """Of a query and the rows from `top`; or other numbers that give the same distance."""
    if config.scoring.metric.kind == "hamming":
        [differing] = _count(x.queries, query, x.rows, top, ("xor",), config)
        return differing * 0, convert(0, int32), differing
    both, theirs = _count(x.queries, query, x.rows, top, ("and", ""), config)
    return both, x.own_bits[query, 0], theirs


def _counting(rows: Source, top: Scalar, like: Matrix, config: Config) -> Matrix:
    """Which of the rows from `top` count."""
    period = config.blocks.period
    if rows.where is not None and rows.data.dtype is bit:
        return load(rows.where, (0, top), like.shape)
    left = convert(min(rows.length - top, like.shape[1] * period), int32)

    def counts(_: Scalar, i: Scalar, j: Scalar) -> Scalar:
        inside = convert(j, int32) * period < left
        if rows.where is None:
            return inside
        return inside & rows.where[0, min(top + j * period, rows.length - 1)]

    return apply(counts, like, coords=True)


def _ranks(x: Operands, query: Scalar, top: Scalar, config: Config) -> Matrix:
    both, own, theirs = overlap(x, query, top, config)

    def rank(both: Scalar, theirs: Scalar, counts: Scalar) -> Scalar:
        return where(counts, rank_of(both, own, theirs, config.scoring.metric), WORST)

    return apply(rank, both, theirs, _counting(x.rows, top, theirs, config))


def _hits(bits: Overlap, rows: Source, top: Scalar, test: Test, config: Config) -> Matrix:
    (both, own, theirs), scoring = bits, config.scoring

    def passes(both: Scalar, theirs: Scalar, counts: Scalar) -> Scalar:
        return is_hit(both, own, row_term(theirs, counts, test, scoring), test, scoring)

    return apply(passes, both, theirs, _counting(rows, top, theirs, config))


def row_terms(rows: Source, terms: Array, test: Test, config: Const) -> None:
    """Fills a column in the order of a scan. It may be longer than the rows."""
    position = task(config) * config.tile[0]
    top = row_at(position, config.blocks)
    [theirs] = _count(None, 0, rows, top, ("",), config)
    counts = _counting(rows, top, theirs, config)
    store(terms.T, (0, position), row_term(theirs, counts, test, config.scoring))


def scan_few(x: Operands, test: Test, table: Array, config: Const) -> None:
    """The scan of `scan.py`. Neighbouring sub-groups share a block in the cache."""
    (block, query), size = divmod(task(config), x.queries.shape[0]), config.blocks.size
    if block < table.shape[1]:
        result = fill(0 if config.scoring.hits else WORST, (1, 1), table.dtype)
        for top in range(block * size, (block + 1) * size, config.tile[0]):
            if config.scoring.hits:
                result += reduce(_hits(overlap(x, query, top, config), x.rows, top, test, config), "sum", 1)
            else:
                result = min(result, reduce(_ranks(x, query, top, config), "min", 1))
        store(table, (query, block), result)


def rescan(x: Operands, picked: Items | None, k: Scalar, ranks: Array, config: Const) -> None:
    """The rank of each row in each query's picked blocks, or in all. Axis 1 of the grid counts the queries.

    A pick after the k-th counts only if it ties with that one, and their rows are interleaved.
    """
    query, slot, (size, period, _) = group_id(1), task(config) * config.tile[0], config.blocks
    if slot < ranks.shape[1]:
        top, is_needed = slot, True
        if picked is not None:
            (best, picks), pick = picked, slot // size
            top, is_needed = listed_row(picks, query, slot, config.blocks), best[query, pick] < WORST
            if period > 1 and pick >= k:
                is_beside = picks[query, pick] // (size * period) == picks[query, k - 1] // (size * period)
                is_needed = is_needed and is_beside and best[query, pick] == best[query, k - 1]
        if is_needed:
            store(ranks, (query, slot), _ranks(x, query, top, config))
        else:
            store(ranks, (query, slot), fill(WORST, (1, config.tile[0]), ranks.dtype))


def collect(
    x: Operands, test: Test, table: Array, hits: Hits, first_query: Scalar, first_row: Scalar, config: Const
) -> None:
    """Scores the blocks in which `table` counts a hit again, and writes the hits out if there is room."""
    (size, period, _), scoring, rows = config.blocks, config.scoring, x.rows
    down, across = group_id(1) * TALLIED[0], group_id(0) * TALLIED[1]
    numbers = load(table, (down, across), TALLIED)
    numbers = numbers & 255 if config.marked else numbers

    def own_block(_: Scalar, i: Scalar, j: Scalar) -> Scalar:
        """The block in which a query is its own hit, if there is one."""
        row = first_query + down + i - first_row
        own = x.own_bits[min(down + i, table.shape[0] - 1), 0]
        counts = 0 <= row < rows.length and down + i < table.shape[0]
        if rows.where is not None:
            counts = counts and rows.where[0, row]
        is_own = is_hit(own, own, row_term(own, counts, test, scoring), test, scoring)
        return convert(position_of(row, config.blocks) // size - across if is_own else -1, int32)

    if config.skips_self:
        blocks = apply(own_block, fill(0, (TALLIED[0], 1), int32), coords=True)
        numbers = apply(lambda n, block, _, j: n - 1 if j == block else n, numbers, blocks, coords=True)

    listed, state = shared(TALLIED[0] * TALLIED[1], int32), shared((1, 3), int32)
    by_query = reduce(numbers, "sum", 1)
    store(state, (0, 0), reduce(by_query, "sum", 0))
    state[0, 1], state[0, 2] = 0, 0  # the blocks that are listed, and the hits that are written
    barrier()
    total, base = state[0, 0], convert(0, int64)
    if total == 0:
        return

    def count(n: Scalar, i: Scalar, j: Scalar) -> None:
        if n > 0:
            atomic_add(hits.counts, 1 + first_query + down + i, n)

    if hits.queries is not None:
        apply(count, by_query, coords=True)
        base = atomic_add(hits.counts, 0, total)
        if base + total > hits.ranks.shape[0]:
            return

    def note(n: Scalar, i: Scalar, j: Scalar) -> None:
        if n > 0:
            listed[atomic_add(state, (0, 1), 1)] = i * TALLIED[1] + j

    apply(note, numbers, coords=True)
    barrier()
    for number in range(state[0, 1]):
        query, block = down + listed[number] // TALLIED[1], across + listed[number] % TALLIED[1]
        marks = table[query, block] if config.marked else None
        for position in range(block * size, (block + 1) * size, config.tile[0]):
            if config.marked and not is_marked(marks, position - block * size):
                continue
            top = row_at(position, config.blocks)
            bits = both, own, theirs = overlap(x, query, top, config)

            def write(passes: Scalar, both: Scalar, theirs: Scalar, i: Scalar, j: Scalar) -> None:
                index = first_row + top + j * period
                if passes and not (config.skips_self and index == first_query + query):
                    if hits.queries is None:
                        slot = next_slot(hits, first_query + query)
                    else:
                        slot = base + atomic_add(state, (0, 2), 1)
                        hits.queries[slot] = first_query + query
                    hits.ranks[slot], hits.indices[slot] = rank_of(both, own, theirs, scoring.metric), index

            apply(write, _hits(bits, rows, top, test, config), both, theirs, coords=True)
