"""Computes a tile's origin while its last product runs. Between two tiles, the tensor cores would wait for
its divisions."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix import ir
from jointmatrix.ir.analysis import Graph, inputs
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.passes.dead_code import remove_dead_code

_DIVISIONS = ("floordiv", "mod")


def _products(graph: Graph, tiles: ir.Op) -> ir.Op | None:
    """The branch whose loop has all of a tile's products, and leaves the last one in flight."""
    products = [op for op in tiles.regions[0].walk() if op.name == "wgmma"]
    ways = {(*graph.around(op)[: graph.around(op).index(tiles)],) for op in products}
    if len(ways) != 1 or [op.name for op in next(iter(ways))] != ["for", "if"]:
        return None
    ((loop, branch),) = ways
    is_waited_for = any(op.name == "wgmma_wait" for x in loop.results for op in graph.users[x])
    return branch if is_waited_for else None


class _Origins(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = graph = Graph(program)
        self.late: dict[ir.Op, list[ir.Op]] = {}  # by the branch, the scalars that wait for its last product
        for tiles in (op for op in graph.ops if op.name == "for" and op.attrs.get("independent")):
            if (branch := _products(graph, tiles)) and (late := self._origin(tiles, branch)):
                self.late[branch] = late
        self.skipped = {op for ops in self.late.values() for op in ops}

    def _origin(self, tiles: ir.Op, branch: ir.Op) -> list[ir.Op]:
        """The arithmetic ahead of the branch that only the epilogue needs, if it divides."""
        statements = tiles.regions[0].ops
        before = statements[: statements.index(branch)]
        needed, late = {*inputs(branch)}, list[ir.Op]()
        for op in before[::-1]:
            if op.name in (*ir.ARITHMETIC, "index", "size") and op.results[0] not in needed:
                late.insert(0, op)
            else:
                needed.update(inputs(op))
        return late if any(op.name in _DIVISIONS for op in late) else []

    def visit(self, op: ir.Op) -> Sequence[Operand] | None:
        if op in self.skipped:
            return None
        return self._branch(op) if op in self.late else self.copy(op)

    def _branch(self, op: ir.Op) -> list[ir.Value]:
        late = self.late[op]
        quotients = [x.results[0] for x in late if x.name in _DIVISIONS]

        def arm(region: ir.Region) -> list[ir.Value]:
            cut = next((i + 1 for i, x in enumerate(region.ops) if x.name == "for"), 0)
            self.run_ops(region.ops[:cut])
            self.values.update((x.results[0], self.copy(x)[0]) for x in late)
            pinned = [self.make("not_before", x.type, self[x], fence=True) for x in quotients]
            self.run_ops(region.ops[cut:])
            return [self[x] for x in region.yields] + pinned

        results = self.branch(self[op.operands[0]], lambda: arm(op.regions[0]), lambda: arm(op.regions[1]))
        known = dict(zip(quotients, results[len(op.results) :]))
        self.values.update((x.results[0], known.get(x.results[0]) or self.copy(x)[0]) for x in late)
        return results[: len(op.results)]


def hide_origins(program: ir.Program) -> ir.Program:
    origins = _Origins(program)
    return remove_dead_code(origins.rewrite()) if origins.late else program
