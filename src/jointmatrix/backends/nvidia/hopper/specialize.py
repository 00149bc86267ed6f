"""The passes that give a distributed program Hopper's form: TMA, a producer warp and `wgmma`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper import clusters, registers, roles
from jointmatrix.backends.nvidia.hopper.halves import in_halves
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.backends.nvidia.hopper.origins import hide_origins
from jointmatrix.backends.nvidia.hopper.overlap import overlap
from jointmatrix.backends.nvidia.hopper.products import choose_wgmma, needs_wgmma
from jointmatrix.backends.nvidia.hopper.rings import deepen, find_rings, stage_count, use_rings
from jointmatrix.backends.nvidia.hopper.stores import store_buffers, store_by_tma, stores_by_bands
from jointmatrix.backends.nvidia.hopper.turns import early_vectors, room_for_two, shared_room, take_turns
from jointmatrix.backends.nvidia.hopper.waits import place_waits
from jointmatrix.ir.analysis import Graph, is_array
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.facts import Facts
from jointmatrix.passes.shared_memory import allocations, pool_buffers, total_bytes
from jointmatrix.passes.slice_k import fit_registers
from jointmatrix.passes.synchronize import synchronize

_ENOUGH_STAGES = 5  # with fewer, one more is worth more than a second store buffer


class _Fences(Rewriter):
    """`wgmma` sees what a sub-group stored only after a proxy fence."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = graph = Graph(program)
        tiles = (x for op in graph.ops if op.name == "wgmma" for x in op.operands if is_array(x))
        self.read = {x for tile in tiles for x in graph.arrays(tile)}

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        results = self.copy(op)
        if op.writes and self.graph.arrays(op.writes) & self.read:
            self.effect("fence_shared")
        return results


def _stays_in_its_lanes(columns: ir.Op) -> bool:
    kind = columns.results[0].type
    return bool(kind.use == "accumulator" and columns.attrs["start"] % 8 == kind.shape[1] % 8 == 0)


class _Columns(Rewriter):
    """Columns of a staged tile are read from it where the whole was, and so need no shuffles."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)
        self.read: set[ir.Op] = set()

    def visit(self, op: ir.Op) -> Sequence[Operand] | None:
        if op.name == "load" and self.graph.made_by(op.operands[0], "stage"):
            (tile, row, col), users = (self[x] for x in op.operands), self.graph.users[op.results[0]]
            is_cut = all(x.name == "columns" for x in users)
            for user in users if is_cut and not all(map(_stays_in_its_lanes, users)) else ():
                (part,), start = user.results, self.int(col) + user.attrs["start"]
                self.values[part] = self.make("load", part.type, tile, row, start, **op.attrs)
                self.read.add(user)
        return None if op in self.read else self.copy(op)


def specialize(program: ir.Program, facts: Facts, may_spill: bool = False) -> ir.Program | str:
    """Or why the program cannot have this form."""
    constant = {*program.body.params} - facts.written(program)
    program = (
        facts.split_k and not facts.overlapping and clusters.spread(program, facts.written(program))
    ) or program
    program = remove_dead_code(_Columns(program).rewrite())
    program, groups = choose_wgmma(stores_by_bands(program)), program.options.subgroups // WARPGROUP
    if not registers.fits(program, registers.most_at_a_product(program)):
        program = in_halves(program)
    program = pool_buffers(fit_registers(program, constant, always=True))
    if needs_wgmma(program) or not any(op.name == "wgmma" for op in program.body.walk()):
        return "no B that wgmma could take is in shared memory"
    needed = registers.most_at_a_product(program)
    if not may_spill and not registers.fits(program, needed):
        most = registers.shares(program)[1]
        return f"its matrices take {needed} registers at a product, which leaves too few of wgmma's {most}"
    sums = max(registers.count(op.results) for op in program.body.walk() if op.name == "wgmma")
    if sums > (most := registers.most_sums(groups)):
        return f"a product's sums take {sums} registers, and {groups} warpgroups leave wgmma {most}"
    graph = Graph(program := room_for_two(early_vectors(program)))
    rings, fixed = find_rings(graph), [op.results[0].type for op in allocations(program)]

    def slots_beside(buffers: int) -> int:
        """Of the ring whose slots are largest, among those of inner loops."""
        taken = total_bytes([*fixed, *store_buffers(program, buffers).values()])
        deepen(rings, shared_room(program) - taken)
        return max(((ring.slot_bytes, ring.depth) for ring in rings if ring.is_hot), default=(0, 1))[1]

    buffers = 1 if slots_beside(2) < slots_beside(1) <= _ENOUGH_STAGES else 2
    slots_beside(buffers)
    whole = use_rings(graph, rings)
    consumer = place_waits(take_turns(overlap(_Fences(roles.consumer_of(whole)).rewrite())))
    consumer = hide_origins(store_by_tma(synchronize(consumer, facts), buffers))
    joined = replace(roles.join_roles(roles.producer_of(whole), consumer, rings), stages=stage_count(rings))
    _mark_evict_first(joined, facts)
    return clusters.with_prologue(joined, cluster) if (cluster := program.options.cluster) > 1 else joined


def _mark_evict_first(program: ir.Program, facts: Facts) -> None:
    """An array that streams through L2 then does not push out what else is there."""
    streamed = None if facts.streamed is None else program.body.params[facts.streamed]
    for op in program.body.walk():
        if op.name in ("tma_load", "tma_store") and streamed in op.operands[:2]:
            op.attrs["evict_first"] = True
