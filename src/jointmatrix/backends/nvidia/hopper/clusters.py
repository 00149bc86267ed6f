"""Gives each work-group of a cluster one turn of a split K. The cluster has one tile.

The work-groups own the tile's bands in turn. A band's owner is sent the others' results for it, folds them in
the loop's order, and runs the rest of the kernel.

send(tile, matrix, rank, barriers, index)   writes the matrix to that tile in the work-group of that rank, in
                                            its own order. The bytes count at that work-group's mbarrier
receive(tile, like)                         the matrix that was sent, which has the type of `like`
cluster_barrier [local]                     only the work-group meets, and tells the cluster that it has
cluster_wait                                until the whole cluster has done so
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.language import WARP_M
from jointmatrix.dtypes import int64, uint32, uint64
from jointmatrix.ir.analysis import TILE_ACCESSES, Graph, nested
from jointmatrix.ir.rewriting import Int, Operand, Rewriter
from jointmatrix.passes.dead_code import remove_dead_code
from jointmatrix.passes.split_k import SplitK, find_split_k

_SHARED_BY_BANDS = ("stage", "buffer", "shared", "barrier", "mad", "wgmma")


class _Spread(Rewriter):
    def __init__(self, graph: Graph, split: SplitK) -> None:
        super().__init__(graph.program)
        self.graph, self.split, self.count = graph, split, len(split.turns)

    def run_body(self) -> None:
        ops, (loop, turns, _, result) = self.program.body.ops, self.split
        position, body = ops.index(loop), loop.regions[0]
        self.run_ops(ops[:position])
        self.location = loop.location
        rank = self.int(self.make("group_id", ir.Scalar(int64), axis=0))
        self.values[body.params[0]] = (rank * turns.step + turns.start).value
        self.run_ops([op for op in body.ops if op is not self.split.fold])

        # Registers are sent as the product left them.
        flip, self.location = self.graph.made_by(result, "flip"), loop.location
        own = self[flip.operands[0] if flip else result]
        band = self.int(self.make("subgroup_id", ir.Scalar(int64))).to(uint32)
        slot, owner = (band // self.count).to(int64), (band % self.count).to(int64)
        slots = -(self.program.options.subgroups // -self.count)
        kind = ir.Shared(own.type.dtype, (slots, self.count - 1, *own.type.shape), (0, 1, 2, 3))
        tiles = self.index(self.make("shared", kind, ordered=True), slot)
        arrived = self.make("shared", ir.Shared(uint64, (slots,), (0,)), ordered=True, for_sends=True)

        def tile_of(sender: Int) -> ir.Value:
            return self.index(tiles, sender - (sender > owner).to(int64))

        def send() -> None:
            self.effect("cluster_wait")
            self.effect("send", tile := tile_of(rank), own, owner, arrived, slot, writes=tile)

        def finish() -> None:
            size = (self.count - 1) * prod(own.type.shape) * own.type.dtype.itemsize
            self.effect("mbarrier_arrive", arrived, slot, expect_bytes=size, cluster=False)
            self.effect("mbarrier_wait", arrived, slot, 0)
            total = self[loop.operands[3]]
            for sender in map(self.int, range(self.count)):
                [part] = self.branch(
                    sender.equals(rank),
                    lambda: [own],
                    lambda: [self.make("receive", own.type, tile_of(sender), own)],
                )
                self.values[result] = self.make("flip", result.type, part) if flip else part
                self.values[body.params[1]] = total
                [total] = self.copy(self.split.fold)
            self.values[loop.results[0]] = total
            self.run_ops(ops[position + 1 :])

        self.branch(rank.equals(owner), finish, send)
        self.region.ops[-1].attrs["divergent"] = True


def spread(program: ir.Program, written: Collection[ir.Value]) -> ir.Program | None:
    """For a distributed program. None unless each band can finish alone, with no access to wait for."""
    graph, ops = Graph(program), program.body.ops
    if not (split := find_split_k(graph, program.body)):
        return None
    rest = [x for op in ops[ops.index(split.loop) + 1 :] for x in nested(op)]
    accesses = [op for op in graph.ops if op.writes or op.name in (*TILE_ACCESSES, "get")]
    uses = [x for op in accesses for x in graph.arrays(op.operands[0]) if x in written]
    flip = graph.made_by(split.result, "flip")
    rows, cols = (flip.operands[0] if flip else split.result).type.shape
    is_band = rows == WARP_M and cols % 8 == 0
    if not is_band or any(op.name in _SHARED_BY_BANDS for op in rest) or len(uses) > len({*uses}):
        return None
    options = replace(program.options, cluster=len(split.turns))
    return replace(remove_dead_code(_Spread(graph, split).rewrite()), options=options)


class _Prologue(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.barriers = next(op for op in program.body.walk() if op.attrs.get("for_sends"))

    def visit(self, op: ir.Op) -> Sequence[Operand] | None:
        if op is self.barriers:
            return None
        if op.name != "cluster_barrier":
            return self.copy(op)
        arrived = self.values[self.barriers.results[0]] = self.copy(self.barriers)[0]
        slot = self.program.options.subgroups - 1 - self.int(self.make("subgroup_id", ir.Scalar(int64)))
        self.branch(
            slot < arrived.type.shape[0], lambda: self.effect("mbarrier_init", arrived, slot, arrivals=1)
        )
        return self.copy(op, local=True)


def with_prologue(program: ir.Program, cluster: int) -> ir.Program:
    """Sets up the mbarriers of a program that was spread, once it has its roles."""
    return replace(_Prologue(program).rewrite(), options=replace(program.options, cluster=cluster))
