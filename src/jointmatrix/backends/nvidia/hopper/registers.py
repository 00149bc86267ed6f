"""Counts the registers that matrices take in a lane. Where they are too few, ptxas runs each `wgmma` alone,
or gives up."""

from __future__ import annotations

from collections.abc import Iterable

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.ir.analysis import CONTROL, Graph, inputs, is_matrix, nested
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.language import cdiv

# Those of a producer's lane and a consumer's, by the number of warpgroups that consume.
REGISTERS = {1: (255, 255), 2: (24, 240), 3: (32, 160), 4: (32, 112)}
_GATHERING = {
    1: (255, 255),
    2: (88, 208),
    3: (80, 144),
    4: (64, 104),
}  # a producer keeps rows of patches
# A lane's at launch where two work-groups of one consumer share a processor, and then as above.
HALF_AT_LAUNCH, _HALVED = 128, (24, 232)
_SPARE = 16  # for addresses and counters
_BESIDE_SUMS = 30  # what ptxas wants for one wgmma, a register A included


def shares(program: ir.Program) -> tuple[int, int]:
    """The registers of a producer's lane and of a consumer's, for a program that has only the consumers."""
    if program.options.halved:
        return _HALVED
    if count := program.options.registers:  # so that several work-groups share a processor
        return count, count
    return (_GATHERING if program.options.gathers else REGISTERS)[program.options.subgroups // WARPGROUP]


def fits(program: ir.Program, count: int) -> bool:
    return count + _SPARE <= shares(program)[1]


def most_sums(warpgroups: int) -> int:
    """ptxas wants each instruction to fit the equal share that a lane has at launch, before the producer's
    registers are handed over."""
    return min(255, 512 // (warpgroups + 1) // 8 * 8) - _BESIDE_SUMS


def count(matrices: Iterable[ir.Value]) -> int:
    """A lane has every eighth row and every fourth column."""
    kinds = (x.type for x in matrices if is_matrix(x))
    return sum(cdiv(cdiv(x.shape[ROW], 8) * cdiv(x.shape[COL], 4) * x.dtype.itemsize, 4) for x in kinds)


def live_across(graph: Graph) -> dict[ir.Op, set[ir.Value]]:
    """The matrices that must outlive each statement. A `fill` is made where it is used."""
    found: dict[ir.Op, set[ir.Value]] = {}

    def held(values: Iterable[ir.Value]) -> set[ir.Value]:
        return {x for x in values if is_matrix(x) and not graph.made_by(x, "fill")}

    def follow(region: ir.Region, after: set[ir.Value]) -> None:
        live = after | held(region.yields)
        for op in region.ops[::-1]:
            live = found[op] = live - {*op.results}
            own = {x for inner in nested(op) for part in inner.regions for x in part.params}
            own.update(x for inner in nested(op) for x in inner.results)
            read = held(inputs(op)) - own
            if op.name in CONTROL:
                again = {x for part in op.regions for inner in part.ops for x in inputs(inner)} & read
                found[op] = live if op.name == "if" else live | again
                for part in op.regions:
                    follow(part, found[op])
            live = live | read

    follow(graph.program.body, set())
    return found


def most_at_a_product(program: ir.Program) -> int:
    """The sums take the place of C, unless that is used again."""
    live = live_across(graph := Graph(program))
    products = (op for op in graph.ops if op.name == "wgmma")
    return max((count({*live[op], op.operands[0], *op.results}) for op in products), default=0)
