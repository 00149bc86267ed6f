"""Emits the run-time choice of a block's sides. Fewer blocks pack less, and more share out better."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.dtypes import float32, int64
from jointmatrix.ir.rewriting import Builder, Index, Int

PACK_COST = 24  # of an element of an operand, in multiply-adds
STRAGGLE = 1  # the tenths of a block by which the last thread ends late


def cdiv(x: Int, y: Index) -> Int:
    return x if isinstance(y, int) and y == 1 else (x - 1) // y + 1


class Side(NamedTuple):
    length: Int  # of the whole axis
    unit: int  # that a block's side is a multiple of
    room: int  # the most that it may be

    def cut(self, parts: Int) -> Int:
        return (cdiv(cdiv(self.length, parts), self.unit).max(1) * self.unit).min(self.room)

    def parts(self, side: Index) -> Int:
        return cdiv(self.length, side).max(1)


def choose_block(code: Builder, rows: Side, cols: Side, batches: Int, threads: Int) -> list[Int]:
    """The sides with which the threads should end soonest. Each takes one block in each round."""
    fewest_down, fewest_across = rows.parts(rows.room), cols.parts(cols.room)

    def try_rounds(rounds: ir.Value, *best: ir.Value) -> list[ir.Value]:
        """Each way to write the blocks of one batch as a product of two counts."""
        blocks = code.int(rounds) * threads // batches
        root = code.int(code.make("sqrt", ir.Scalar(float32), blocks.to(float32))).to(int64)
        least = fewest_down.min(fewest_across)

        def try_cut(number: ir.Value, *best: ir.Value) -> list[Int]:
            fewer, is_down = code.int(number) // 2, (code.int(number) & 1).equals(0)
            more = blocks // fewer
            height, width = rows.cut(is_down.select(fewer, more)), cols.cut(is_down.select(more, fewer))
            needed = cdiv(batches * rows.parts(height) * cols.parts(width), threads)
            cost = (10 * needed + STRAGGLE) * (height * width + PACK_COST * (height + width))
            is_better = cost <= code.int(best[0])  # on a tie, threads share fewer lines of the result
            return [is_better.select(x, code.int(y)) for x, y in zip((cost, height, width), best)]

        return code.loop((2 * least, 2 * root.min(least + threads) + 2, 1), best, try_cut)

    first = cdiv(batches * fewest_down * fewest_across, threads)
    stop = (threads > 1).select(first + 2, first)
    start = 2**63 - 1, rows.cut(fewest_down), cols.cut(fewest_across)
    return [*map(code.int, code.loop((first, stop, 1), start, try_rounds)[1:])]
