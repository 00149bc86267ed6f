"""Runs one warpgroup's products beside another's reductions, in a loop whose turns reduce their own results.

Left alone, all warpgroups wait for the same slot, multiply together, and then reduce together while the
tensor cores idle. So they issue their products in turns. A lone one shares its processor with a second
work-group instead. Rows and columns that the reduction needs are read before the products, since shared
memory is slow to answer while products run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper import registers
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.backends.nvidia.hopper.rings import deepen, find_rings, stage_count
from jointmatrix.backends.nvidia.hopper.stores import store_buffers
from jointmatrix.ir.analysis import PURE, VIEWS, Graph, inputs, is_array, nested, reach
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.passes.shared_memory import allocations, total_bytes

# What may stand between the first product and the last. None of these needs a barrier.
_WITHIN_A_TURN = PURE - {"mad", "if", "for"} | {"wgmma", "stage"}
_WITHIN_A_TURN |= {"ring_claim", "ring_wait", "ring_tile", "ring_release"}
_MOVABLE = ir.ARITHMETIC | {*VIEWS, "size", "stage"}
_RESERVED_BYTES = 1024  # of shared memory, which the driver keeps for each work-group
_LEAST_STAGES = 3


def _reduces_products(graph: Graph, loop: ir.Op) -> bool:
    inside = [*loop.regions[0].walk()]
    results = {op.results[0] for op in inside if op.name == "wgmma"}
    reduced = reach((op.operands[0] for op in inside if op.name == "reduce"), graph.sources)
    return bool(results) and results <= reduced


class _EarlyVectors(Rewriter):
    """A staged vector then shares the product's slot, whose release need not wait for the loads."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)

    def run(self, region: ir.Region, *arguments: Operand) -> list[ir.Value]:
        loop, ops = self.graph.parent[region], region.ops
        starts = [i for i, op in enumerate(ops) if any(x.name == "wgmma" for x in nested(op))]
        if loop.name != "for" or not starts or not _reduces_products(self.graph, loop):
            return super().run(region, *arguments)
        before, after = ops[: starts[0]], ops[starts[0] :]
        early = {x for op in ops[starts[-1] :] if self._is_vector(op) for x in self._slice(op, after)}
        ops = [*before, *(op for op in after if op in early), *(op for op in after if op not in early)]
        return super().run(replace(region, ops=ops), *arguments)

    def _is_vector(self, op: ir.Op) -> bool:
        is_staged = op.name == "load" and self.graph.made_by(op.operands[0], "stage")
        return bool(is_staged) and 1 in op.results[0].type.shape

    def _slice(self, load: ir.Op, ops: list[ir.Op]) -> list[ir.Op]:
        """The load and what it needs of `ops`; or nothing, if one of those cannot move."""
        needed = reach(load.results, self.graph.sources)
        found = [op for op in ops if needed.intersection(op.results)]
        return found if all(op is load or op.name in _MOVABLE for op in found) else []


def early_vectors(program: ir.Program) -> ir.Program:
    return _EarlyVectors(program).rewrite()


def _reduced_products(graph: Graph, loop: ir.Op) -> list[ir.Op]:
    """The loop's products, if they follow each other and each ends in a reduction."""
    body, inside = loop.regions[0], [*loop.regions[0].walk()]
    products = [op for op in inside if op.name == "wgmma"]
    if not products or any(graph.home[op] is not body for op in inside if op.name in ("wgmma", "ring_claim")):
        return []
    results = {op.results[0] for op in products}
    for op in body.ops[body.ops.index(products[0]) : body.ops.index(products[-1])]:
        is_read = op.name != "wgmma" and not results.isdisjoint(inputs(op))
        if is_read or any(x.name not in _WITHIN_A_TURN for x in nested(op)):
            return []
    return products if _reduces_products(graph, loop) else []


def _gains_by_turns(loop: ir.Op) -> bool:
    """The warpgroup whose turn it is must not wait for a slot that one behind it has yet to use. Where lanes
    branch after a single product, the warpgroups drift apart on their own, and turns would make all wait for
    the slowest."""
    inside = [*loop.regions[0].walk()]
    claims = Counter(op.attrs["ring"] for op in inside if op.name == "ring_claim")
    branches = any(x.name == "if" for op in inside if op.name == "apply" for x in nested(op))
    is_long = sum(op.name == "wgmma" for op in inside) > 1
    return (is_long or not branches) and all(2 * count <= ring.depth for ring, count in claims.items())


class _Turns(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = graph = Graph(program)
        loops = (op for op in graph.ops if op.name == "for" and _gains_by_turns(op))
        turns = [products for loop in loops if (products := _reduced_products(graph, loop))]
        self.starts, self.ends = {x[0]: x for x in turns}, {x[-1] for x in turns}

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op in self.starts:
            # A barrier for these must come before the turn is taken: the others cannot reach one within it.
            tiles = (x for product in self.starts[op] for x in product.operands if is_array(x))
            arrays = dict.fromkeys(x for tile in tiles for x in self.graph.arrays(tile))
            self.effect("take_turn", *(self[x] for x in arrays if self.graph.made_by(x, "shared")))
        return self.copy(op, passes_turn=True) if op in self.ends else self.copy(op)


def take_turns(consumer: ir.Program) -> ir.Program:
    """Unless `overlap` has given them turns."""
    if consumer.options.subgroups == WARPGROUP or any(op.name == "take_turn" for op in consumer.body.walk()):
        return consumer
    return _Turns(consumer).rewrite()


def shared_room(program: ir.Program) -> int:
    whole = program.target.shared_bytes
    return (whole - _RESERVED_BYTES) // 2 if program.options.halved else whole


def room_for_two(program: ir.Program) -> ir.Program:
    """A program of one warpgroup with half of the registers and shared memory, if it gains and fits so."""
    if program.options.subgroups > WARPGROUP or program.options.gathers or program.options.registers:
        return program
    graph = Graph(program)
    if not any(op.name == "for" and _reduced_products(graph, op) for op in graph.ops):
        return program
    half = replace(program, options=replace(program.options, registers=registers.HALF_AT_LAUNCH, halved=True))
    rings, fixed = find_rings(graph), [op.results[0].type for op in allocations(program)]
    deepen(rings, shared_room(half) - total_bytes([*fixed, *store_buffers(program, 2).values()]))
    sums = max(registers.count(op.results) for op in graph.ops if op.name == "wgmma")
    fits = registers.fits(half, registers.most_at_a_product(half)) and sums <= registers.most_sums(3)
    return half if fits and stage_count(rings) >= (program.options.stages or _LEAST_STAGES) else program
