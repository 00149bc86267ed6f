"""Finds what of a tile's epilogue can wait for the next tile's products, beside the store itself."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from jointmatrix import ir
from jointmatrix.ir.analysis import VIEWS, Graph, captured, defined_in, inputs, is_array, is_matrix, nested
from jointmatrix.ir.rewriting import Rewriter
from jointmatrix.isa.layouts import COL

_CHEAP = {*ir.ARITHMETIC, *VIEWS, "size", "exists", "subgroup_id"} - {"floordiv", "mod", "div", "sqrt"}


@dataclass
class Epilogue:
    """What is stored follows from `source` element by element, with rows and columns of constant arrays."""

    source: ir.Value
    matrices: list[ir.Op]  # that compute it, in order
    scalars: list[ir.Op]  # that place their loads
    carried: list[ir.Value]  # the tile's own scalars, from which those follow

    @property
    def loads(self) -> list[ir.Op]:
        return [op for op in self.matrices if op.name == "load"]

    def vectors(self, code: Rewriter, start: int, width: int) -> list[ir.Value]:
        """Emits the loads for `width` columns from `start`."""
        code.run_ops(self.scalars)
        loaded = []
        for op in self.loads:
            (array, row, col), kind = (code[x] for x in op.operands), piece_type(op.results[0], width)
            left, code.location = code.int(col) + (start if kind.shape[COL] > 1 else 0), op.location
            loaded.append(code.make("load", kind, array, row, left, **op.attrs))
        return loaded

    def piece(self, code: Rewriter, held: ir.Value, vectors: Sequence[ir.Value], start: int) -> ir.Value:
        """Emits the rest, for the columns from `start` that `held` has of the source."""
        code.run_ops(self.scalars)
        width = held.type.shape[COL]
        pieces = {self.source: held} | {op.results[0]: x for op, x in zip(self.loads, vectors)}
        for op in (op for op in self.matrices if op.name == "apply"):
            kind, code.location = piece_type(op.results[0], width), op.location

            def body(*params: ir.Value) -> list[ir.Value]:
                col = code.int(params[-1]) + (start if kind.shape[COL] > 1 else 0)
                return code.run(op.regions[0], *params[:-1], col)

            region, operands = code.build([x.type for x in op.regions[0].params], body), op.operands
            held = code.make(
                "apply", kind, *map(pieces.__getitem__, operands), regions=[region], shape=kind.shape
            )
            pieces[op.results[0]] = held
        return held


def piece_type(matrix: ir.Value, width: int) -> ir.Matrix:
    rows, cols = matrix.type.shape
    kind: ir.Matrix = replace(matrix.type, shape=(rows, min(cols, width)))
    return kind


def _is_constant(graph: Graph, op: ir.Op, constant: Collection[ir.Value]) -> bool:
    reads = (x.operands[0] for x in nested(op) if x.name in ("load", "get"))
    has_effect = any(x.writes or x.name == "stop" for x in nested(op))
    return not has_effect and all(array in constant for view in reads for array in graph.arrays(view))


def _vector(graph: Graph, value: ir.Value, constant: Collection[ir.Value]) -> set[ir.Op] | None:
    """What makes a row or a column, if it can be made again."""
    op = graph.made_by(value, "load", "apply")
    if not op or 1 not in value.type.shape or len(op.results) > 1 or not _is_constant(graph, op, constant):
        return None
    parts = [_vector(graph, x, constant) for x in op.operands if is_matrix(x)]
    return None if None in parts else {op}.union(*filter(None, parts))


def _with_scalars(graph: Graph, loop: ir.Op, source: ir.Value, matrices: set[ir.Op]) -> Epilogue | None:
    own, scalars, carried = defined_in(loop), set[ir.Op](), dict[ir.Value, None]()
    todo = [x for op in matrices for x in (*op.operands, *captured(op)) if not is_matrix(x)]
    while todo:
        if (value := todo.pop()) not in own:
            continue
        if op := graph.made_by(value, *_CHEAP):
            todo += inputs(op) if op not in scalars else ()
            scalars.add(op)
        elif is_array(value):
            return None
        else:
            carried[value] = None
    order = graph.position.__getitem__
    first = sorted(carried, key=lambda x: graph.position.get(graph.maker.get(x, loop), 0))
    return Epilogue(source, sorted(matrices, key=order), sorted(scalars, key=order), first)


def narrowest(graph: Graph, loop: ir.Op, stored: ir.Value, constant: Collection[ir.Value]) -> Epilogue:
    """From the matrix that takes the fewest registers, on the way to one that `loop` stores."""
    best, value, matrices = Epilogue(stored, [], [], []), stored, set[ir.Op]()
    while (
        (op := graph.made_by(value, "apply")) and len(op.results) == 1 and _is_constant(graph, op, constant)
    ):
        whole = {x for x in op.operands if x.type.shape == stored.type.shape}
        vectors = [_vector(graph, x, constant) for x in op.operands if x not in whole]
        if len(whole) != 1 or None in vectors:
            break
        (value,), matrices = whole, matrices.union([op], *filter(None, vectors))
        if 8 <= value.type.dtype.bits < best.source.type.dtype.bits:
            best = _with_scalars(graph, loop, value, matrices) or best
    return best
