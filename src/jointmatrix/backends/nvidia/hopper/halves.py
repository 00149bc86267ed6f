"""Does a product that starts from zero in two halves of its columns, if it is then added to a total.

One half's sums are added before the other's are made, so a (128, 256) total and its next addend fit the
registers. Products of 8-bit floats, and those with a scale for each step of K, have this form.

concatenate(left, right)    the columns of both
wgmma [left]                B starts at that column of its tile
not_before [fence]          the matrix is computed before what follows; ptxas would start the next half first,
                            and spill
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.ir.analysis import Graph
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.isa.layouts import COL, ROW
from jointmatrix.isa.table import fastest
from jointmatrix.passes.dead_code import remove_dead_code

_PANEL_COLUMNS = 64  # a B that is not K-major can start only on a panel


def _chain(graph: Graph, first: ir.Op) -> list[ir.Op]:
    """The product, and the products and arithmetic that alone use it in turn. Empty if it is not halved."""
    if first.name != "wgmma" or graph.constant(first.operands[3]) != 0:
        return []
    chain, shape = [first], first.results[0].type.shape
    while len(users := {*graph.users[chain[-1].results[0]]}) == 1:
        (op,) = users
        is_arithmetic = (
            op.name == "apply"
            and len(op.results) == 1
            and all(x.name in ir.ARITHMETIC for x in op.regions[0].ops)
        )
        goes_on = op.name == chain[-1].name == "wgmma" and op.operands[2] is chain[-1].results[0]
        passed = graph.ops[graph.position[chain[-1]] + 1 : graph.position[op]]
        is_next = graph.home[op] is graph.home[first] and not any(x.name == "wgmma" for x in passed)
        if not (is_next and (is_arithmetic or goes_on)):
            break
        chain.append(op)
    between = graph.ops[graph.position[first] : graph.position[chain[-1]]]
    is_k_major = all(op.operands[1].type.axes[ROW] == 1 for op in chain if op.name == "wgmma")
    is_possible = shape[COL] % (2 * (16 if is_k_major else _PANEL_COLUMNS)) == 0
    return chain if is_possible and chain[-1].name == "apply" and not any(op.writes for op in between) else []


class _Halves(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        graph = Graph(program)
        self.chains: dict[ir.Op, list[ir.Op]] = {}  # by their last operation, in whose place they run
        self.moved: set[ir.Op] = set()
        for op in graph.ops:
            chain = _chain(graph, op)
            # Where two products' chains meet, the later one ends before that.
            while chain and chain[-1] in self.moved:
                chain.pop()
            if chain and chain[-1].name == "apply":
                self.chains[chain[-1]] = chain
                self.moved.update(chain)

    def visit(self, op: ir.Op) -> Sequence[Operand] | None:
        if op not in self.moved:
            return self.copy(op)
        if op not in self.chains:
            return None
        chain, half = self.chains[op], op.results[0].type.shape[COL] // 2
        made = {x.results[0] for x in chain}
        operands = (y for x in chain for y in (x.operands if x.name == "apply" else x.operands[2:3]))
        wide = [x for x in dict.fromkeys(operands) if x not in made and x.type.shape[COL] > 1]
        cuts = {
            left: {x: self.make("columns", _halved(x), self[x], start=left) for x in wide}
            for left in (0, half)
        }
        return [
            self.make("concatenate", op.results[0].type, *(self._half(chain, *cut) for cut in cuts.items()))
        ]

    def _half(self, chain: list[ir.Op], left: int, parts: dict[ir.Value, ir.Value]) -> ir.Value:
        for op in chain:
            self.location, kind = op.location, _halved(op.results[0])
            operands = [parts.get(x) or self[x] for x in op.operands]
            if op.name == "apply":
                result = self.make(
                    "apply", kind, *operands, regions=[self._moved(op, left)], shape=kind.shape
                )
            else:
                own = op.attrs["row"]
                shape, types = (own.m, kind.shape[COL], own.k), (own.a, own.b, own.c)
                row = fastest(
                    self.program.target, shape, types, op=own.op, sparse=own.sparse, subgroups=WARPGROUP
                )
                if op is chain[0]:
                    zero = self.make("const", ir.Scalar(kind.dtype), value=0.0 if kind.dtype.is_float else 0)
                    operands[2] = self.make("fill", kind, zero)
                result = self.make("wgmma", kind, *operands, **op.attrs | {"row": row, "left": left})
            parts[op.results[0]] = result
        return self.make("not_before", result.type, result, fence=True)

    def _moved(self, op: ir.Op, left: int) -> ir.Region:
        """The body of an `apply`, for the columns from `left` on."""
        body = op.regions[0]
        return self.build(
            [x.type for x in body.params], lambda *x: self.run(body, *x[:-1], self.int(x[-1]) + left)
        )


def _halved(matrix: ir.Value) -> ir.Matrix:
    kind: ir.Matrix = matrix.type
    return replace(kind, shape=(kind.shape[ROW], kind.shape[COL] // 2))


def in_halves(program: ir.Program) -> ir.Program:
    return remove_dead_code(_Halves(program).rewrite())
