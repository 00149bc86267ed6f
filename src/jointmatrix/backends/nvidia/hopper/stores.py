"""Stores a sub-group's part by TMA, some columns at a time, through store buffers of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import gcd, prod
from typing import Any, NamedTuple

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper import registers
from jointmatrix.backends.nvidia.hopper.coordinates import MappedView
from jointmatrix.backends.nvidia.hopper.epilogues import Epilogue, narrowest
from jointmatrix.dtypes import int32, int64
from jointmatrix.frontend.matrices import flipped
from jointmatrix.ir.analysis import Graph, nested, reach
from jointmatrix.ir.rewriting import Index, Int, Operand, Rewriter
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, PANEL_BYTES, ROW
from jointmatrix.passes.slice_k import tile_bytes
from jointmatrix.passes.stage import SWIZZLE_ROWS

_MOST_ROWS, _MOST_TURNS = 32, 2**30
_WORKING_REGISTERS = 32  # beside the matrices of a loop that also stores
_FEW_BYTES = 1024
_REGISTER_BYTES = 128  # over a sub-group


def _is_few(graph: Graph, store: ir.Op) -> bool:
    """A few reduced numbers take less time to store than the fence that TMA needs."""
    matrix = store.operands[1]
    is_small = tile_bytes(matrix) <= _FEW_BYTES
    return is_small and any(graph.made_by(x, "reduce") for x in reach([matrix], graph.sources))


def _box(graph: Graph, op: ir.Op) -> ir.Shared | None:
    """The buffer for some columns of what is stored, if TMA can store it."""
    if op.name != "store" or not op.attrs.get("tma"):
        return None
    kind, (aligned,) = op.operands[1].type, [graph.maker[op.operands[0]]]
    rows, cols = kind.shape[ROW], gcd(kind.shape[COL], PANEL_BYTES // kind.dtype.itemsize)
    is_plain = aligned.attrs["axis"] == COL
    box = (
        ir.Shared(kind.dtype, (rows, cols), (0, 1))
        if is_plain
        else ir.Shared(kind.dtype, (cols, rows), (1, 0))
    )
    run = box.storage[1] * kind.dtype.itemsize
    fits = rows <= _MOST_ROWS and rows % SWIZZLE_ROWS == cols % SWIZZLE_ROWS == 0
    return box if fits and run >= CHUNK_BYTES and PANEL_BYTES % run == 0 and not _is_few(graph, op) else None


class _Upright(Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.graph = Graph(program)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name != "store" or not op.attrs.get("tma") or op.operands[1].type.shape[ROW] <= _MOST_ROWS:
            return self.copy(op)
        aligned, (_, matrix, row, col) = self.graph.maker[op.operands[0]], (self[x] for x in op.operands)
        array = self.transpose(self[aligned.operands[0]])
        array = self.make("aligned", array.type, array, axis=1 - aligned.attrs["axis"])
        return self.copy(op, [array, self.make("flip", flipped(matrix.type), matrix), col, row])


def stores_by_bands(program: ir.Program) -> ir.Program:
    """A part that is a band of columns is stored as a band of the array's transpose."""
    return _Upright(program).rewrite()


def store_buffers(program: ir.Program, count: int) -> dict[ir.Shared, ir.Shared]:
    """For each box, an array of `count` of them for each sub-group, or of one if they cannot alternate."""
    graph, counts = Graph(program), dict[ir.Shared, int]()
    for op in graph.ops:
        if box := _box(graph, op):
            pieces = op.operands[1].type.shape[COL] // box.shape[COL]
            counts[box] = gcd(counts.get(box, count), pieces)
    subgroups = program.options.subgroups
    return {
        box: ir.Shared(box.dtype, (subgroups, n, *box.storage), (0, 1, 2, 3)) for box, n in counts.items()
    }


class _Deferral(NamedTuple):
    """A tile's last pieces stay in registers, and are stored at even gaps in the next tile's loop."""

    store: ir.Op
    way: list[ir.Op]  # from the statement that has that loop down to the loop
    first: int  # of those pieces
    epilogue: Epilogue


def _deferral(graph: Graph, loop: ir.Op) -> _Deferral | None:
    body, inside = loop.regions[0], [*loop.regions[0].walk()]
    stores = [op for op in inside if _box(graph, op)]
    products = [op for op in inside if op.name == "wgmma"]
    is_ordered = any(
        op.name == "take_turn" or (op.attrs.get("pending", 1) == 0 and op.name == "barrier") for op in inside
    )
    if len(stores) != 1 or not products or is_ordered or graph.home[store := stores[0]] is not body:
        return None
    way = graph.around(products[0])[: graph.around(products[0]).index(loop)][::-1]
    if store.attrs["may_be_negative"] or [op.name for op in way] not in (["for"], ["if", "for"]):
        return None
    if graph.position[store] < graph.position[way[0]] or not (box := _box(graph, store)):
        return None
    # An accumulator is counted as the loop carries it, and again only where a turn makes a new one.
    alive = [
        x for op in body.ops[: body.ops.index(way[0])] for x in op.results if _outlives(graph, x, way[0])
    ]
    made = [
        x
        for op in way[-1].regions[0].walk()
        for x in op.results
        if op.name != "wgmma_wait" and not (op.name == "wgmma" and graph.constant(op.operands[3]))
    ]
    limit = registers.shares(graph.program)[1] - _WORKING_REGISTERS
    free = limit - registers.count([*alive, *way[-1].results, *made])
    pieces = store.operands[1].type.shape[COL] // box.shape[COL]
    epilogue = narrowest(graph, loop, store.operands[1])
    count = min(pieces, free * _REGISTER_BYTES // (prod(box.shape) * epilogue.source.type.dtype.itemsize))
    return _Deferral(store, way, pieces - count, epilogue) if count > 0 and pieces < 32 else None


def _outlives(graph: Graph, value: ir.Value, statement: ir.Op) -> bool:
    end = graph.position[statement] + len([*nested(statement)])
    return any(graph.position[user] >= end for user in graph.users[value])


class _Stores(Rewriter):
    def __init__(self, program: ir.Program, count: int) -> None:
        super().__init__(program)
        self.graph = Graph(program)
        number = self.int(self.make("subgroup_id", ir.Scalar(int64)))
        self.buffers = {
            box: self.index(self.make("shared", kind), number)
            for box, kind in store_buffers(program, count).items()
        }
        self.deferral: _Deferral | None = None
        # Each held piece by its number; the tile's coordinates by their axes; a bit for each piece that
        # waits, and the turns until the next is due.
        self.held: dict[Any, ir.Value] = {}

    def run_body(self) -> None:
        super().run_body()
        if self.buffers:
            self.effect("tma_store_wait", pending=0)

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name == "barrier" and op.attrs["pending"] == 0 and self.buffers:
            self.effect("tma_store_wait", pending=0, written=True)
        if op.attrs.get("independent") and (deferral := _deferral(self.graph, op)):
            return self._tiles(op, deferral)
        if self.deferral and op in self.deferral.way:
            return self._next_tile(op, self.deferral)
        if not _box(self.graph, op):
            return self.copy(op)
        pieces, at = self._pieces(op), self._view(op).coordinates(self, self.values, op.operands[2:])
        deferral = self.deferral if self.deferral and op is self.deferral.store else None
        first = deferral.first if deferral else len(pieces)
        for i, kind in enumerate(pieces):
            whole = self[deferral.epilogue.source if deferral and i >= first else op.operands[1]]
            piece = self.make(
                "columns", replace(whole.type, shape=kind.shape), whole, start=i * kind.shape[COL]
            )
            if i < first:
                self._send(op, i, piece, at)
            else:
                self.held[i] = piece
        if deferral:
            self.held.update({("at", axis): x.to(int32).value for axis, x in enumerate(at)})
            self.held["waiting"] = self.value(2 ** len(pieces) - 2**first, int32)
        return []

    def _box(self, op: ir.Op) -> ir.Shared:
        box = _box(self.graph, op)
        assert box is not None
        return box

    def _pieces(self, op: ir.Op) -> list[ir.Matrix]:
        kind, box = op.operands[1].type, self._box(op)
        return [replace(kind, shape=box.shape)] * (kind.shape[COL] // box.shape[COL])

    def _view(self, op: ir.Op) -> MappedView:
        return MappedView(self.graph, op.operands[0], self._box(op).axes.index(1))

    def _send(self, op: ir.Op, i: int, piece: ir.Value, corner: Sequence[Int]) -> None:
        """Stores the `i`th piece of the matrix that is at `corner`."""
        box, self.location = self._box(op), op.location
        count, is_plain, left = self.buffers[box].type.shape[0], box.axes == (0, 1), i * box.shape[COL]
        buffer = self.index(self.buffers[box], i % count)
        tile = buffer if is_plain else self.transpose(buffer)
        self.effect("tma_store_wait", pending=count - 1)
        self.effect("store", tile, piece, 0, 0, writes=tile)
        self.effect("fence_shared")
        at = [*corner[:-2], corner[-2] + left * (not is_plain), corner[-1] + left * is_plain]
        view, repeats = self._view(op), {"repeats": op.attrs.get("repeats", False)}

        def by_tma() -> None:
            self.effect("tma_store", view.array, buffer, *at, writes=view.array, **view.attrs | repeats)

        def by_lanes() -> None:
            """TMA cannot store from a negative corner."""
            array, row, col = self[op.operands[0]], *(self.int(self[x]) for x in op.operands[2:])

            def some_columns(first: ir.Value) -> None:
                part = self.make("load", replace(piece.type, shape=(box.shape[ROW], 8)), tile, 0, first)
                self.effect("store", array, part, row, col + left + self.int(first), writes=array, **repeats)

            self.loop((0, box.shape[COL], 8), [], some_columns, rolled=True)
            self.effect("fence_shared", everywhere=True)
            self.effect("tma_store_wait", pending=0)  # this buffer started no store, to count among them

        self.branch((at[-2] | at[-1]) >= 0, by_tma, by_lanes) if op.attrs["may_be_negative"] else by_tma()

    # Stores behind the next tile's products

    def _tiles(self, op: ir.Op, deferral: _Deferral) -> list[ir.Value]:
        pieces, rank = self._pieces(deferral.store), self._view(deferral.store).rank
        kind = replace(deferral.epilogue.source.type, shape=pieces[0].shape)
        zero = self.make("const", ir.Scalar(kind.dtype), value=0.0 if kind.dtype.is_float else 0)
        self.held = {i: self.make("fill", kind, zero) for i in range(deferral.first, len(pieces))}
        self.held |= {("at", axis): self.value(0, int32) for axis in range(rank)}
        self.held["waiting"], self.deferral = self.value(0, int32), deferral
        results, self.deferral = self.copy_carrying(op, self.held, [*self.held]), None
        self._send_held(deferral, -1)
        return results

    def _next_tile(self, op: ir.Op, deferral: _Deferral) -> list[ir.Value]:
        def send_one() -> None:
            waiting, pause = (self.int(self.held[key]) for key in ("waiting", "pause"))
            is_due = pause <= 0
            due = is_due.select(waiting & 0 - waiting, 0)
            self._send_held(deferral, due)
            self.held["waiting"], self.held["pause"] = (
                (waiting ^ due).value,
                is_due.select(gap, pause - 1).value,
            )

        if op is deferral.way[-1]:  # all work-groups store at the same turns, and memory cannot take a burst
            turns = self.turns(*(self.int(self[x]) for x in op.operands[:3])).min(_MOST_TURNS).to(int32)
            gap = turns // (len(self._pieces(deferral.store)) - deferral.first) - 1
            self.held["pause"] = self.value(0, int32)
            results = self.copy_carrying(op, self.held, ["waiting", "pause"], send_one)
            del self.held["pause"]
        else:
            results = self.copy_carrying(op, self.held, ["waiting"])
        if op is deferral.way[0]:  # the loop may have had few turns
            self._send_held(deferral, -1)
        return results

    def _send_held(self, deferral: _Deferral, mask: Index) -> None:
        """Stores the waiting pieces that have their bit in `mask`. A chain of equalities would become an
        indirect jump, at which ptxas serialises."""
        chosen, count = self.int(self.held["waiting"]) & mask, len(self._pieces(deferral.store))

        def pinned(key: Any) -> ir.Value:
            """Nothing that follows from it moves out of the loop, where it would hold more registers."""
            return self.make("not_before", self.held[key].type, self.held[key])

        def send(i: int) -> None:
            at = [self.int(pinned(key)).to(int64) for key in self.held if isinstance(key, tuple)]
            held = pinned(i) if deferral.epilogue.steps else self.held[i]
            self._send(deferral.store, i, deferral.epilogue.piece(self, held), at)

        def send_some() -> None:
            for i in range(deferral.first, count):
                self.branch(self.compute("ne", chosen & 1 << i, 0), partial(send, i))

        self.branch(self.compute("ne", chosen, 0), send_some)


def store_by_tma(program: ir.Program, count: int) -> ir.Program:
    """With `count` buffers for each sub-group."""
    return _Stores(program, count).rewrite()
