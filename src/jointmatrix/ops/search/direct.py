"""The kernels that take one query at a time, and read rows of any width where they lie.

A sub-group takes a tile of rows at once. On a GPU that keeps 4 KiB of loads in flight.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import int32, int64, uint8, uint32
from jointmatrix.language import (
    Const,
    apply,
    atomic_add,
    barrier,
    convert,
    fill,
    group_id,
    load,
    popcount,
    reduce,
    shared,
    store,
    subgroup_id,
    where,
)
from jointmatrix.language.private import aligned, mad_bits
from jointmatrix.ops.search.order import is_marked, listed_row, position_of, row_at
from jointmatrix.ops.search.ranks import WORST, is_hit, rank_of, row_term

TALLIED = (8, 64)  # the queries and blocks of a work-group of `collect`


class Source(NamedTuple):
    """A piece of the database."""

    data: (
        View  # the CPU's has rows of bytes; a GPU's has rows of words, or else all the words that they touch
    )
    length: int
    bits: int
    start: int  # of the first row among those words, in bytes
    pitch: int
    where: View | None  # a row of booleans


class Hits(NamedTuple):
    """Where `collect` puts the hits: in any order, with their `queries`; or else between the `offsets`."""

    ranks: View
    indices: View
    queries: View | None
    offsets: View | None
    counts: View  # of all hits, then of each query's. They go up in the first case, and down in the second.


def next_slot(hits: Any, query: Any) -> Any:
    return hits.offsets[query] + atomic_add(hits.counts, 1 + query, -1) - 1


def task(config: Any) -> Any:
    return group_id(0) * config.subgroups + subgroup_id()


def _low_bits(count: Any, dtype: Any) -> Any:
    return ~(~convert(0, dtype) << convert(min(max(count, 0), dtype.bits), dtype))


def _count_bytes(queries: Any, query: Any, rows: Any, top: Any, op: str, config: Any) -> Any:
    (height, depth), sums = config.tile, fill(0, (1, config.tile[0]), int32)
    for k in range(0, rows.data.shape[1], depth):
        if queries is None:
            x = apply(
                lambda _, i, j: _low_bits(convert(rows.bits - 8 * (k + j), int32), uint8),
                fill(0, (1, depth), uint8, "a"),
                coords=True,
            )
        else:
            x = load(queries, (query, k), (1, depth), "a")
        sums = mad_bits(x, load(rows.data.T, (k, top), (depth, height), "b"), sums, op)
    return sums


def _words(rows: Any, top: Any, word: Any, config: Any) -> Any:
    """A tile of rows, with 0 in each bit past their ends."""
    data, dtype = rows.data, rows.data.dtype
    if data.ndim == 2:
        return load(aligned(data, 1), (top, word), config.tile)

    def joined(_: Any, i: Any, j: Any) -> Any:
        row = convert(min(top, rows.length), uint32) + convert(i, uint32) * config.blocks.period
        start = min(row, convert(rows.length - 1, uint32)) * convert(rows.pitch, uint32) + rows.start
        column, shift = convert(word + j, uint32), convert(start % dtype.itemsize * 8, dtype)
        first, last = start // dtype.itemsize + column, convert(data.shape[0] - 1, uint32)
        low, high = aligned(data, 0)[min(first, last)], aligned(data, 0)[min(first + 1, last)]
        mask = _low_bits(convert(rows.bits, int32) - convert(column, int32) * dtype.bits, dtype)
        return (low >> shift | high << 1 << (dtype.bits - 1 - shift)) & mask

    return apply(joined, fill(0, config.tile, int32), coords=True)


def _count(queries: Any, query: Any, rows: Any, top: Any, ops: tuple[str, ...], config: Any) -> list[Any]:
    """For each op, a row with the bits of `query op row` for the rows from `top`. "" counts their own."""
    if config.on_cpu:
        return [_count_bytes(queries if op else None, query, rows, top, op or "and", config) for op in ops]
    tile, word_bits = config.tile, rows.data.dtype.bits
    sums = [fill(0, tile, int32) for _ in ops]
    for word in range(0, (rows.bits + word_bits - 1) // word_bits, tile[1]):
        x = None if queries is None else load(aligned(queries, 1), (query, word), (1, tile[1]))
        y = _words(rows, top, word, config)
        words = [x ^ y if op == "xor" else x & y if op else y for op in ops]
        sums = [total + convert(popcount(z), int32) for total, z in zip(sums, words)]
    return [reduce(total, "sum", 1).T for total in sums]


def overlap(queries: Any, own_bits: Any, query: Any, rows: Any, top: Any, config: Any) -> Any:
    """The bits in both, the query's and the rows'; or other numbers that give the same distance."""
    if config.by_xor:
        differing, zero = _count(queries, query, rows, top, ("xor",), config)[0], convert(0, int32)
        return differing * 0, zero, differing
    both, theirs = _count(queries, query, rows, top, ("and", ""), config)
    return both, own_bits[query, 0], theirs


def _counting(rows: Any, top: Any, like: Any, config: Any) -> Any:
    """Which of the rows from `top` count."""
    period = config.blocks.period
    if rows.where is not None and config.on_cpu:
        return load(rows.where, (0, top), like.shape)
    left = convert(min(rows.length - top, like.shape[1] * period), int32)

    def counts(_: Any, i: Any, j: Any) -> Any:
        inside = convert(j, int32) * period < left
        if rows.where is None:
            return inside
        return inside & rows.where[0, min(top + j * period, rows.length - 1)]

    return apply(counts, like, coords=True)


def _ranks(queries: Any, own_bits: Any, query: Any, rows: Any, top: Any, config: Any) -> Any:
    both, own, theirs = overlap(queries, own_bits, query, rows, top, config)

    def rank(x: Any, y: Any, counts: Any) -> Any:
        return where(counts, rank_of(x, own, y, config.scoring.metric), WORST)

    return apply(rank, both, theirs, _counting(rows, top, theirs, config))


def _hits(bits: Any, rows: Any, top: Any, test: Any, config: Any) -> Any:
    (both, own, theirs), scoring = bits, config.scoring

    def passes(x: Any, y: Any, counts: Any) -> Any:
        return is_hit(x, own, row_term(y, counts, test, scoring), test, scoring)

    return apply(passes, both, theirs, _counting(rows, top, theirs, config))


def row_terms(rows: Any, terms: Any, test: Any, config: Const) -> None:
    """Fills a column in the order of a scan. It may be longer than the rows."""
    position = task(config) * config.tile[0]
    top = row_at(position, config.blocks.period)
    theirs = _count(None, 0, rows, top, ("",), config)[0]
    store(
        terms.T, (0, position), row_term(theirs, _counting(rows, top, theirs, config), test, config.scoring)
    )


def scan_few(queries: Any, own_bits: Any, rows: Any, test: Any, table: Any, config: Const) -> None:
    """The scan of `scan.py`. Neighbouring sub-groups share a block in the cache."""
    (block, query), size = divmod(task(config), queries.shape[0]), config.blocks.size
    if block < table.shape[1]:
        result = fill(0 if config.scoring.hits else WORST, (1, 1), table.dtype)
        for top in range(block * size, (block + 1) * size, config.tile[0]):
            if config.scoring.hits:
                counts = overlap(queries, own_bits, query, rows, top, config)
                result += reduce(_hits(counts, rows, top, test, config), "sum", 1)
            else:
                result = min(result, reduce(_ranks(queries, own_bits, query, rows, top, config), "min", 1))
        store(table, (query, block), result)


def rescan(queries: Any, own_bits: Any, rows: Any, picked: Any, k: Any, ranks: Any, config: Const) -> None:
    """The rank of each row in each query's picked blocks, or in all. Axis 1 of the grid counts the queries.

    A pick after the k-th counts only if it ties with that one, and their rows are interleaved.
    """
    query, place, (size, period) = group_id(1), task(config) * config.tile[0], config.blocks
    if place < ranks.shape[1]:
        top, is_needed = place, True
        if picked is not None:
            (best, picks), pick = picked, place // size
            top, is_needed = listed_row(picks, query, place, config.blocks), best[query, pick] < WORST
            if period > 1 and pick >= k:
                is_beside = picks[query, pick] // (size * period) == picks[query, k - 1] // (size * period)
                is_needed = is_needed and is_beside and best[query, pick] == best[query, k - 1]
        if is_needed:
            store(ranks, (query, place), _ranks(queries, own_bits, query, rows, top, config))
        else:
            store(ranks, (query, place), fill(WORST, (1, config.tile[0]), ranks.dtype))


def collect(
    queries: Any,
    own_bits: Any,
    rows: Any,
    test: Any,
    table: Any,
    hits: Any,
    first_query: Any,
    first_row: Any,
    config: Const,
) -> None:
    """Scores the blocks in which `table` counts a hit again, and writes the hits out if there is room."""
    (size, period), scoring = config.blocks, config.scoring
    down, across = group_id(1) * TALLIED[0], group_id(0) * TALLIED[1]
    numbers = load(table, (down, across), TALLIED)
    numbers = numbers & 255 if config.marked else numbers

    def own_block(_: Any, i: Any, j: Any) -> Any:
        """The block in which a query is its own hit, if there is one."""
        row, own = first_query + down + i - first_row, own_bits[min(down + i, table.shape[0] - 1), 0]
        counts = 0 <= row < rows.length and down + i < table.shape[0]
        if rows.where is not None:
            counts = counts and rows.where[0, row]
        is_own = is_hit(own, own, row_term(own, counts, test, scoring), test, scoring)
        return convert(position_of(row, period) // size - across if is_own else -1, int32)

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

    def count(n: Any, i: Any, j: Any) -> None:
        if n > 0:
            atomic_add(hits.counts, 1 + first_query + down + i, n)

    if hits.queries is not None:
        apply(count, by_query, coords=True)
        base = atomic_add(hits.counts, 0, total)
        if base + total > hits.ranks.shape[0]:
            return

    def note(n: Any, i: Any, j: Any) -> None:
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
            top = row_at(position, period)
            counts = both, own, theirs = overlap(queries, own_bits, query, rows, top, config)

            def write(passes: Any, x: Any, y: Any, i: Any, j: Any) -> None:
                index = first_row + top + j * period
                if passes and not (config.skips_self and index == first_query + query):
                    if hits.queries is None:
                        slot = next_slot(hits, first_query + query)
                    else:
                        slot = base + atomic_add(state, (0, 2), 1)
                        hits.queries[slot] = first_query + query
                    hits.ranks[slot], hits.indices[slot] = rank_of(x, own, y, scoring.metric), index

            apply(write, _hits(counts, rows, top, test, config), both, theirs, coords=True)
