"""Sends each load that feeds a product through shared memory, and says how its tile can get there.

stage(array, row, col) [why, unit]    a shared tile with the array's elements from that corner, which keeps
                                      them for as long as it is used. `why` says why TMA does not fill it,
                                      and `unit` is as for `copy`. Beside TMA, a tile with a `why` is
                                      copied by the producer's lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from math import gcd

from jointmatrix import ir
from jointmatrix.dtypes import int64
from jointmatrix.ir.analysis import TILE_ACCESSES, Graph, Origin, is_matrix, nested, reach
from jointmatrix.ir.rewriting import Operand, Rewriter
from jointmatrix.isa.layouts import CHUNK_BYTES, COL, PANEL_BYTES, ROW
from jointmatrix.passes.divisibility import trailing_zeros
from jointmatrix.passes.facts import MAX_COORDINATE, TMA_MAX_AXES, Facts, MemoryLayout
from jointmatrix.passes.patches import patches_of
from jointmatrix.passes.slice_k import factors, tile_bytes

SWIZZLE_ROWS, _LEAST_PANEL_BYTES, _TMA_BOX_ROWS = 8, 32, 256
_TMA_ALIGNMENT = 128  # of a shared tile
_SMALL_BYTES = 2048  # a tile that TMA cannot read is loaded directly up to this size
_NO_PRODUCT = "it feeds no product"


class Accesses:
    """What is known of each load's and store's array and corner."""

    def __init__(self, program: ir.Program, facts: Facts) -> None:
        self.program, self.facts, self.graph = program, facts, Graph(program)
        self.zeros = trailing_zeros(program, facts.assumed_zeros(self.graph))
        self.written = facts.written(program)
        # A producer cannot follow these: they come from a matrix, or from memory that may change.
        self.changing = {
            op.results[0]
            for op in self.graph.ops
            if op.name in ("atomic", "element") or (op.name == "get" and self.is_written(op))
        }
        roots = [x for op in self.graph.ops if op.name == "mad" for x in factors(op)]
        sources = {
            x: [y for y in items if is_matrix(y)]
            for x, items in self.graph.sources.items()
            if not self.graph.made_by(x, "mad", "load_rows")
        }
        self.operands = {x for x in roots if self.graph.made_by(x, "load")}
        self.upstream = reach(roots, sources)  # of products
        self.feeding = {x for x in self.upstream if self.graph.made_by(x, "load")}

    def is_written(self, op: ir.Op) -> bool:
        return bool(self.graph.arrays(op.operands[0]) & self.written)

    def origin(self, op: ir.Op) -> Origin | None:
        return self.graph.origin(op.operands[0], sliced=True)

    def _divisor(self, op: ir.Op, origin: Origin, axis: int, ends: int) -> int:
        """The bytes, up to 16, that divide the corner along `axis`, and so many ends of any slice of it."""
        numbers = op.operands[axis - 2], *origin.slices.get(origin.axes[axis], ())[:ends]
        zeros = min(4, *(self.zeros.get(x, 0) for x in numbers))
        return int(min(origin.array.type.dtype.itemsize << zeros, CHUNK_BYTES))

    def axis(self, op: ir.Op) -> int | None:
        """The axis of the tile along which memory runs, if that is known."""
        if patches := patches_of(self.graph, op.operands[0]):
            return ROW if patches[1] else COL
        if not (origin := self.origin(op)):
            return None
        axis = self.facts.layout(self.program, origin.array).axis
        return origin.axes.index(axis) if axis in origin.axes else None

    def alignment(self, op: ir.Op) -> int:
        """The bytes, up to 16, that each run of the tile is sure to start on; 0 if its array is unaligned."""
        origin, axis = self.origin(op), self.axis(op)
        if not origin or axis is None or not self.facts.layout(self.program, origin.array).aligned:
            return 0
        return self._divisor(op, origin, axis, ends=1)

    def in_whole_chunks(self, op: ir.Op) -> bool:
        """Whether each 16 bytes of an aligned tile are inside the array, or outside it."""
        origin, axis = self.origin(op), self.axis(op)
        if not origin or axis is None or not self.facts.layout(self.program, origin.array).whole_chunks:
            return False
        return self.alignment(op) == self._divisor(op, origin, axis, ends=2) == CHUNK_BYTES

    def unit(self, op: ir.Op) -> int | None:
        """The bytes that can be copied at once, each wholly inside or outside an array of small sizes."""
        if patches_of(self.graph, op.operands[0]):
            return None if self.is_written(op) else min(self._channel_run(op), CHUNK_BYTES)
        origin, axis = self.origin(op), self.axis(op)
        if not origin or axis is None or self.is_written(op):
            return None
        layout, size = self.facts.layout(self.program, origin.array), origin.array.type.dtype.itemsize
        return (
            min(layout.unit, self._divisor(op, origin, axis, ends=2))
            if layout.in_reach and layout.unit >= size
            else None
        )

    def _patches(self, op: ir.Op) -> tuple[ir.Op, MemoryLayout | None]:
        """Those that a load reads, and their image's layout if that is known to be channels-last."""
        found = patches_of(self.graph, op.operands[0])
        assert found is not None
        image = found[0].operands[0]
        layout = self.facts.layout(self.program, image) if image in self.program.body.params else None
        return found[0], layout if layout and layout.axis == image.type.ndim - 1 else None

    def _channel_run(self, op: ir.Op) -> int:
        """The bytes of a tile of patches that at a time are aligned channels of one pixel."""
        (patches, layout), size = self._patches(op), op.operands[0].type.dtype.itemsize
        zeros = self.zeros.get(op.operands[1 + (self.axis(op) or ROW)], 0)
        run = int(min(patches.attrs["facts"].run_bytes, size << zeros))
        return size if not layout else run if layout.whole_chunks else max(size, min(run, layout.unit))

    def why_gathered(self, op: ir.Op, tile: ir.Shared) -> str | None:
        """Why the producer's lanes fill this tile, and not TMA."""
        if not patches_of(self.graph, op.operands[0]):
            return "TMA cannot gather rows" if (origin := self.origin(op)) and origin.gathered else None
        (patches, layout), (rows, cols) = self._patches(op), tile.storage
        panel = gcd(cols * tile.dtype.itemsize, PANEL_BYTES)
        if self.axis(op) == ROW and op.results[0].type.use != "b":  # its rows may yet grow to whole bands
            panel = PANEL_BYTES
        if self._channel_run(op) < panel:
            return f"its channels do not come in aligned runs of {panel} bytes"
        are_arguments = {*self.program.body.params}.issuperset(patches.operands[2:])
        if not (layout and layout.in_reach and patches.attrs["facts"].fits_tma and are_arguments):
            return "a tensor map cannot hold its window"
        if rows % SWIZZLE_ROWS or rows > _TMA_BOX_ROWS or panel < _LEAST_PANEL_BYTES or tile.dtype.bits == 64:
            return "TMA has no box of its tile's shape"
        return None if self.is_natural(op.operands[2 - (self.axis(op) or ROW)]) else "its row may be negative"

    def is_natural(self, value: ir.Value) -> bool:
        """Whether an integer cannot be negative, short of a grid or a size that wraps 64 bits."""
        if op := self.graph.made_by(value, "add", "mul", "floordiv", "mod", "min", "max"):
            return value.type.dtype is int64 and all(map(self.is_natural, op.operands))
        if self.graph.made_by(value, "size", "group_id", "group_count"):
            return True
        if op := self.graph.made_by(value, "cast"):
            return bool(op.operands[0].type.dtype.kind == "uint" and op.operands[0].type.dtype.bits < 64)
        if op := self.graph.made_by(value, "const"):
            return bool(0 <= op.attrs["value"] <= MAX_COORDINATE)
        loop = self.graph.loop_of.get(value)
        return loop is not None and (loop.name == "tiles" or all(map(self.is_natural, loop.operands[:3:2])))

    def why_not_mapped(self, op: ir.Op) -> str | None:
        """Why no tensor map serves this access, whatever its corner."""
        if not (origin := self.origin(op)):
            return "a branch or loop chooses its array, or it is a slice of a slice"
        if not self.alignment(op):
            return "its array is not contiguous in runs that start on 16 bytes"
        if not self.facts.layout(self.program, origin.array).in_reach:
            return "its array is empty, or has sizes or strides that a tensor map cannot hold"
        if origin.gathered:  # the producer's lanes copy it
            return None if self.unit(op) == CHUNK_BYTES else "its rows are not whole runs of 16 bytes"
        axis = self.axis(op) or ROW
        if origin.axes[axis] in origin.slices:
            return "its array is sliced along its contiguous axis"
        if origin.slices and (
            origin.array.type.ndim == TMA_MAX_AXES or not self.is_natural(op.operands[-1 - axis])
        ):
            return f"it may start before its slice does, or its array has {TMA_MAX_AXES} axes"
        return "its elements have 64 bits" if origin.array.type.dtype.itemsize == 8 else None

    def why_not_tma(self, op: ir.Op) -> str | None:
        if self.is_written(op):
            return "the kernel writes its array, or one that overlaps it"
        if self.graph.needs(op) & self.changing:
            return "its place depends on a matrix, or on memory that the kernel writes"
        if patches_of(self.graph, op.operands[0]):  # what TMA cannot read, the producer's lanes gather
            return None
        if why := self.why_not_mapped(op):
            return why
        kind, axis = op.results[0].type, self.axis(op) or ROW
        if self.alignment(op) < min(CHUNK_BYTES, kind.shape[axis] * kind.dtype.itemsize) or (
            self.alignment(op) < CHUNK_BYTES and op.results[0] in self.matrix_operands()
        ):
            return "its corner is not known to be a multiple of 16 bytes"
        return f"it has more than {_TMA_BOX_ROWS} runs" if kind.shape[1 - axis] > _TMA_BOX_ROWS else None

    def step_vectors(self) -> set[ir.Value]:
        """The rows and columns, such as scales, that a loop loads in each turn beside its products."""
        graph = self.graph
        products = (op for op in graph.ops if op.name == "mad")
        loops = (x for op in products for x in takewhile(lambda x: x.name == "for", graph.around(op)))
        steps = {loop.regions[0] for loop in loops}
        loads = (op.results[0] for region in steps for op in region.ops if op.name == "load")
        return {x for x in loads if 1 in x.type.shape and tile_bytes(x) <= _SMALL_BYTES}

    def epilogue_vectors(self) -> set[ir.Value]:
        """Those, such as a bias, that a tile loads after its products, while the next tile's would wait."""
        graph, found = self.graph, set[ir.Value]()
        for loop in (op for op in graph.ops if op.name == "tiles" and not self.facts.one_each):
            last_first = loop.regions[0].ops[::-1]
            after = [*takewhile(lambda op: all(x.name != "mad" for x in nested(op)), last_first)]
            found.update(op.results[0] for op in after if op.name == "load" and len(after) < len(last_first))
        return {x for x in found if 1 in x.type.shape and tile_bytes(x) <= _SMALL_BYTES}

    def matrix_operands(self) -> set[ir.Value]:
        return {x for op in self.graph.ops if op.name == "mad" for x in op.operands[:2]}

    def stops_all_at_once(self, stop: ir.Op) -> bool:
        """Whether every sub-group of the grid comes to it, or none, and before any tile is on its way."""
        graph = self.graph
        is_first = not any(is_matrix(x) for op in graph.ops[: graph.position[stop]] for x in op.results)
        differs = any(x in self.changing or graph.made_by(x, "group_id") for x in graph.needs(stop))
        return is_first and not differs and all(op.name == "if" for op in graph.around(stop))

    def obstacle(self) -> str | None:
        """What keeps a tile that the products cannot do without from TMA."""
        for op in self.graph.ops:
            if op.name == "stop" and not op.attrs["by_lane"] and not self.stops_all_at_once(op):
                return f"the assert of line {op.location.line} could leave a producer waiting"
            is_large = (
                op.results and op.results[0] in self.feeding and tile_bytes(op.results[0]) > _SMALL_BYTES
            )
            if is_large and op.results[0].type.use != "accumulator" and (why := self.why_not_tma(op)):
                return f"TMA cannot read the tile of line {op.location.line}: {why}"
        return None


def shared_tile(kind: ir.Matrix, axis: int, least_bytes: int = _LEAST_PANEL_BYTES) -> ir.Shared:
    """Room for a matrix, in runs along `axis`, padded to a layout that is swizzled."""
    runs, size = kind.shape[1 - axis], kind.dtype.itemsize
    length = kind.shape[axis] * size
    length += -length % (_LEAST_PANEL_BYTES if length > least_bytes else least_bytes)
    storage = runs + -runs % SWIZZLE_ROWS, length // size
    return ir.Shared(kind.dtype, storage, (0, 1) if axis == COL else (1, 0))


class _Stage(Rewriter):
    def __init__(self, accesses: Accesses, no_tma: str | None, only_operands: bool) -> None:
        super().__init__(accesses.program)
        self.accesses, self.graph, self.no_tma = accesses, accesses.graph, no_tma
        self.staged = accesses.operands if only_operands else accesses.feeding
        if not (no_tma or only_operands):
            self.staged = self.staged | accesses.step_vectors() | accesses.epilogue_vectors()

    def visit(self, op: ir.Op) -> Sequence[Operand]:
        if op.name == "tiles":
            # Two tiles may be taken by two work-groups, so nothing can rely on their order.
            has_own_memory = op.results or any(x.name == "group_id" for x in self.graph.ops)
            return self.copy(op, independent=not has_own_memory)
        if op.name == "store":
            tma = not self.no_tma and self._is_stored_by_tma(op)
            may_be_negative = not all(map(self.accesses.is_natural, op.operands[-2:]))
            return self._direct(op, tma=tma, may_be_negative=may_be_negative)
        if op.name == "mad" and op.attrs["row"] and op.attrs["row"]._subgroups > 1:
            a, b, *rest = (self[x] for x in op.operands)
            maker = self.graph.made_by(op.operands[1], "load", "fill")
            is_in_registers = maker and (maker.name == "fill" or self._why_direct(maker))
            return self.copy(op, [a, self._computed(b) if is_in_registers else b, *rest])
        if op.name == "stop" and not self.no_tma and not self.accesses.stops_all_at_once(op):
            return self.copy(op, by_lane=True)  # others would wait for ever, so it goes on
        if op.name in ("load_rows", "store_rows"):
            return self._direct(op, why=op.attrs.get("why", _NO_PRODUCT))
        if op.name != "load":
            return self.copy(op)
        if why := self._why_direct(op):
            return self._direct(op, why=why)
        return [self._stage(op)]

    def _direct(self, op: ir.Op, **attrs: object) -> list[ir.Value]:
        """A tile that ends within a chunk is left out: `distribute` may end the array there."""
        kind, axis = (op.results or op.operands[1:])[0].type, self.accesses.axis(op) or ROW
        whole = (
            self.accesses.in_whole_chunks(op) and kind.shape[axis] * kind.dtype.itemsize % CHUNK_BYTES == 0
        )
        return self.copy(op, self._operands(op), whole=whole, **attrs)

    def _operands(self, op: ir.Op) -> list[ir.Value]:
        """With the array marked as aligned, if the tile is."""
        array, *rest = (self[x] for x in op.operands)
        if self.accesses.alignment(op) == CHUNK_BYTES:
            array = self.make("aligned", array.type, array, axis=self.accesses.axis(op))
        return [array, *rest]

    def _why_direct(self, op: ir.Op) -> str | None:
        value = op.results[0]
        if value not in self.staged:
            return "shared memory is full" if value in self.accesses.feeding else _NO_PRODUCT
        if not self.no_tma:
            return self.accesses.why_not_tma(op)
        if value.type.use == "b" and value in self.accesses.operands:
            return None
        around = self.graph.around(op)
        if self.accesses.is_written(op):
            return self.accesses.why_not_tma(op)
        if not around or around[0].name != "for":
            return "nothing could fetch it ahead of time"
        home = self.graph.home[op]
        is_used_here = all(self.graph.home[user] is home for user in self.graph.users[value])
        return None if is_used_here else "it stays in registers through a loop"

    def _stage(self, op: ir.Op) -> ir.Value:
        kind, axis = op.results[0].type, self.accesses.axis(op)
        along_k = ROW if kind.use == "b" else COL
        axis = along_k if axis is None else axis
        is_operand = op.results[0] in self.accesses.matrix_operands()
        array, *corner = self._operands(op)
        stored = replace(kind, dtype=array.type.dtype)
        tile_type = shared_tile(stored, axis, _LEAST_PANEL_BYTES if is_operand else CHUNK_BYTES)
        if (
            not (self.no_tma or is_operand)
            and kind.shape[1 - axis] == 1
            and kind.shape[axis] <= _TMA_BOX_ROWS
        ):
            length = tile_type.storage[1]  # one run needs no swizzle, and so is one box
            tile_type = replace(
                tile_type, storage=(1, length + -length % (_TMA_ALIGNMENT // stored.dtype.itemsize))
            )
        start: list[Operand] = [*corner]
        offset: list[Operand] = [0, 0]
        is_strided = not patches_of(self.graph, op.operands[0])
        if not self.no_tma and is_strided and self.accesses.alignment(op) < CHUNK_BYTES:  # within one chunk
            offset[axis] = rest = self.int(corner[axis]) & CHUNK_BYTES // kind.dtype.itemsize - 1
            start[axis] = self.int(corner[axis]) - rest
        for i in (ROW, COL) if self.accesses.is_written(op) else ():  # others may be writing beside the tile
            array = self.make("slice", array.type, array, 0, self.int(corner[i]) + kind.shape[i], axis=i)
        why = self.no_tma and (self.accesses.why_not_tma(op) or self.no_tma)
        why = why or self.accesses.why_gathered(op, tile_type)
        tile = self.make("stage", tile_type, array, *start, why=why, unit=self.accesses.unit(op))
        matrix = self.make("load", kind, tile, *offset)
        if not self.no_tma and is_operand and kind.use == "b" and axis != along_k and kind.dtype.bits != 16:
            return self._computed(matrix)  # `wgmma` reads these types only along K
        return matrix

    def _computed(self, b: ir.Value) -> ir.Value:
        """The same B. A computed one is stored to shared memory, contiguous along K."""
        same = self.build([ir.Scalar(b.type.dtype), *2 * [ir.Scalar(int64)]], lambda x, i, j: [x])
        return self.make("apply", b.type, b, regions=[same], shape=b.type.shape)

    def _is_stored_by_tma(self, op: ir.Op) -> bool:
        """TMA writes whole chunks, and only in order with other writes of its own."""
        accesses, origin = self.accesses, self.accesses.origin(op)
        if not origin or accesses.why_not_mapped(op) or accesses.alignment(op) < CHUNK_BYTES:
            return False
        others = (
            x
            for x in self.graph.ops
            if x is not op
            and x.name in (*TILE_ACCESSES, "get", "set", "atomic")
            and origin.array in self.graph.arrays(x.operands[0])
        )
        return (
            accesses.facts.layout(self.program, origin.array).whole_chunks
            and (not origin.slices or all(map(accesses.is_natural, op.operands[-2:])))
            and self.program.body.params.index(origin.array) not in accesses.facts.overlapping
            and not any(others)
        )


def stage(accesses: Accesses, no_tma: str | None, only_operands: bool) -> ir.Program:
    """`no_tma` is why the kernel does without TMA, if it does. With `only_operands`, what is computed on
    before a product is not staged."""
    program = _Stage(accesses, no_tma, only_operands).rewrite()
    graph = Graph(program)
    copied = (op for op in graph.ops if op.name == "stage" and op.attrs["why"] and not no_tma)
    gathers = any(patches_of(graph, op.operands[0]) for op in copied)
    return replace(program, options=replace(program.options, gathers=gathers))
