"""The 1-bit product of one row. Each column of B is used once, so it is read where it lies, along K."""

from __future__ import annotations

from jointmatrix.backends.cpu import transfer
from jointmatrix.backends.cpu.isa import CACHE_LINE, InstructionSet
from jointmatrix.backends.cpu.matrices import Tile, Window
from jointmatrix.backends.cpu.vectors import VectorBuilder, length, round_up
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.lowering import ScalarVariable

AHEAD = 4096  # bytes; one core's own prefetcher does not keep enough lines in flight


def packed_bytes(isa: InstructionSet, depth: int) -> int:
    """A, and one vector of sums' worth of columns."""
    return (1 + isa.lanes) * int(round_up(depth, CACHE_LINE))


def multiply(code: VectorBuilder, op: str, a: Window, b: Window, c: Tile, room: Val, most: int) -> None:
    """Adds the counts of `a op b` to `c`. K is at most `most`.

    A column's last vector reaches into the next columns. So an array's last few are copied first, as are
    all that are not contiguous.
    """
    size, group, pitch = code.isa.vector_bytes, code.isa.lanes, round_up(most, CACHE_LINE)
    (top, depth, left, right), (step, stride) = b.inside(), b.array.strides
    padded = code.value(round_up(depth if op == "and" else code.clamp(a.inside()[3], depth, most), size))
    layout, columns = transfer.Layout(pitch, 1, group), code.offset(room, pitch)
    transfer.read(code, a.part(0, 0, (1, code.least(a.extent[1], padded))), room, layout, (1, padded))

    def add(first: Val, stride: Index, depth: Index, col: Index, count: Index) -> None:
        numbers = map(code.value, (stride, depth, padded, count))
        code.routine(_add_counts, op, room, first, c.address(0, col), *numbers)

    in_place = not b.steps and code.all(
        code.compare("eq", step, 1),
        code.compare("sgt", stride, 0),
        code.compare("eq", code.value(top) | left, 0),
        code.compare("slt", padded - depth, size),
    )
    passed = (padded - depth + stride - 1) // code.select(in_place, code.value(stride), 1)
    safe = code.clamp(b.array.shape[1] - b.corner[1] - passed, 0, code.least(right, c.extent[1]))
    done = code.select(in_place, code.value(safe // group * group), 0)
    add(b.array.address(*b.corner), stride, depth, 0, done)
    with code.range(done, c.extent[1], group) as col:
        part = b.part(0, col, (code.least(b.extent[0], padded), code.clamp(b.extent[1] - col, 0, group)))
        transfer.read(code, part.flip(), columns, layout, (group, padded))
        add(columns, pitch, padded, col, group)


def _add_counts(
    code: VectorBuilder, op: str, a: Val, b: Val, c: Val, stride: Val, depth: Val, padded: Val, count: Val
) -> None:
    size, group = code.isa.vector_bytes, code.isa.lanes
    words, totals = vector(size // 8, "i64"), vector(group, "i32")
    sums = [ScalarVariable(code, words) for _ in range(group // 2)]  # each word has two columns' counts
    with code.range(0, count, group) as col:
        for total in sums:
            total.write(0)
        with code.range(0, padded, size) as k:
            left = code.splat(code.value(code.resize(code.least(depth - k, size), "i8")), size)
            inside = code.compare("slt", code.constants("i8", range(size)), left)
            mask = code.cast("bitcast", code.select(inside, code.const(left.type, -1), 0), words)
            x, address = code.load(words, code.offset(a, k)), code.offset(b, col * stride + k)
            for total in sums:
                counts = []
                for _ in range(2):
                    code.prefetch(code.offset(address, AHEAD))
                    y = code.load(words, address)
                    counts.append(code.intrinsic("ctpop", x & mask & y if op == "and" else x ^ (y & mask)))
                    address = code.offset(address, stride)
                total.write(total.read() + (counts[0] | counts[1] << 32))
        folded = [total.read() for total in sums]
        while len(folded) > 1:
            folded = [_fold(code, *folded[i : i + 2]) for i in range(0, len(folded), 2)]
        target = code.offset(c, 4 * col)
        code.store(code.load(totals, target) + code.cast("bitcast", folded[0], totals), target)


def _fold(code: VectorBuilder, x: Val, y: Val) -> Val:
    """The sums of neighbouring words: those of `x`, and then those of `y`."""
    even, odd = (code.shuffle(x, y, range(start, 2 * length(x), 2)) for start in (0, 1))
    return even + odd
