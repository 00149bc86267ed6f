"""Whether a block's matrices fit the caches, and a thread's share of the workspace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import reduce
from math import inf, prod
from operator import or_

from jointmatrix import ir
from jointmatrix.backends.cpu import counting, microkernels
from jointmatrix.backends.cpu.elementwise import window_steps
from jointmatrix.backends.cpu.executable import WORKSPACE_BYTES
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.liveness import Liveness
from jointmatrix.backends.cpu.matrices import HEIGHT_STEP, row_pitch
from jointmatrix.backends.cpu.microkernels import Microkernel
from jointmatrix.backends.cpu.passes.batch_k import BYTE_DEPTH, DEPTH
from jointmatrix.dtypes import DType
from jointmatrix.ir.analysis import Graph, is_matrix
from jointmatrix.isa.targets import CPU
from jointmatrix.passes.patches import patches_of

GATHERED_BYTES = 256 << 10  # of a tile of patches, which must stay in the cache until it is multiplied
SPARE_BYTES = 64 << 10  # for the padding of a block of B


class Room:
    """For the body of one `tiles`. `kind` gives each matrix's type at the size that is being tried."""

    def __init__(
        self, graph: Graph, body: ir.Region, isa: InstructionSet, kind: Callable[[ir.Value], ir.Matrix]
    ) -> None:
        self.graph, self.kind, self.liveness = graph, kind, Liveness(body)
        self.isa = isa if graph.program.target is CPU else isa.with_fma_bits()
        self.products = [op for op in body.walk() if op.name == "mad"]
        deferred = self.liveness.deferrable
        self.unread = {x for x in deferred if graph.made_by(x, "load", "part", "relabel", "flip")}
        loads = (op for op in body.walk() if op.name == "load")
        self.gathered = {op.results[0] for op in loads if patches_of(graph, op.operands[0])}
        self.unread -= self.gathered
        self.cached = [self._cached(op) for op in body.walk()]
        self.stored = [self._stored(op) for op in body.walk()]

    def _alive(self, op: ir.Op) -> set[ir.Value]:
        """The operations of the second kind work in place."""
        results = [] if op.name in ("mad", "append", "for", "while", "if") else op.results
        return self.liveness.after[op] | {*filter(is_matrix, op.operands + results)}

    def _cached(self, op: ir.Op) -> set[ir.Value]:
        """A product packs its A."""
        return self._alive(op) - self.unread | {*op.operands[: op.name == "mad"]}

    def _stored(self, op: ir.Op) -> set[ir.Value]:
        """An `apply` reads its operands from tiles, and overwrites one that is dead."""
        values = {x for x in self._alive(op) if not self._is_window(x)}
        if op.name == "apply" and not all(map(self._is_window, op.results)):
            values.update(op.operands)
            dead = {(x.type.shape, x.type.dtype.itemsize) for x in {*op.operands} - self.liveness.after[op]}
            values -= {x for x in op.results[:1] if (x.type.shape, x.type.dtype.itemsize) in dead}
        return values

    def _is_window(self, x: ir.Value) -> bool:
        op = self.graph.made_by(x, "apply")
        if op and x in self.liveness.deferrable and window_steps(op) is not None:
            return self._is_window(op.operands[0])
        return x in self.unread

    def _microkernel(self, mad: ir.Op) -> Microkernel:
        if mad.attrs["op"] != "mul":
            return counting.choose(self.isa, mad.attrs["op"])
        return microkernels.choose(self.isa, *(x.type.dtype for x in mad.operands[:3]))

    def _cache_bytes(self, mad: ir.Op) -> float:
        """A long product hides the way to its sums, which may then leave the cache."""
        b = mad.operands[1].type
        is_long = mad.attrs.get("long") or b.shape[0] >= (BYTE_DEPTH if b.dtype.itemsize == 1 else DEPTH)
        return inf if is_long else 2 * self.isa.b_block_bytes

    def _tile_bytes(self, x: ir.Value, dtype: DType | None = None) -> int:
        (rows, cols), size = self.kind(x).shape, (dtype or x.type.dtype).itemsize
        return (rows + HEIGHT_STEP) * row_pitch(cols * size, self.isa)

    def fits_cache(self) -> bool:
        """Bits are counted so quickly that their sums must stay there, however long the product."""
        counts = [self._tile_bytes(op.results[0]) for op in self.products if op.attrs["op"] != "mul"]
        size = max(sum(prod(self.kind(x).shape) * x.type.dtype.itemsize for x in xs) for xs in self.cached)
        fits = size <= min(map(self._cache_bytes, self.products))
        fits &= all(prod(self.kind(x).shape) * x.type.dtype.itemsize <= GATHERED_BYTES for x in self.gathered)
        return fits and max(counts, default=0) <= 2 * self.isa.b_block_bytes

    def fits_workspace(self, threads: int) -> bool:
        """Only tiles of one size take each other's place."""
        tiles = reduce(or_, (Counter(map(self._tile_bytes, values)) for values in self.stored))
        packed_a = max(
            self._tile_bytes(op.operands[0], self._microkernel(op).a_types[-1]) for op in self.products
        )
        scratch = sum(tiles.elements()) + packed_a + self.isa.b_block_bytes + SPARE_BYTES
        return threads * scratch <= WORKSPACE_BYTES
