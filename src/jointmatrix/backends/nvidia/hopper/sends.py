"""Lowers a band's way to another work-group of the cluster: each lane's registers, 16 bytes at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.nvidia.assembly import registers
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.part import Part
from jointmatrix.backends.simt.shared import SharedArray
from jointmatrix.isa.layouts import CHUNK_BYTES

if TYPE_CHECKING:
    from jointmatrix.backends.nvidia.lowering import NvidiaLowering

_WORDS = CHUNK_BYTES // 4


class Sends(Part):
    gpu: NvidiaLowering

    def _laid_out(self, matrix: Fragment) -> Fragment:
        return self.gpu.matrices.relayout(
            matrix, self.gpu.layouts.default_layout("accumulator", matrix.dtype)
        )

    def _chunks(self, words: list[Val]) -> Iterator[tuple[int, list[Val]]]:
        """Each with its offset from the lane's first."""
        lanes = self.program.target.lanes
        return ((i * 4 * lanes, words[i : i + _WORDS]) for i in range(0, len(words), _WORDS))

    def op_send(
        self, op: ir.Op, tile: SharedArray, matrix: Fragment, rank: Val, barriers: SharedArray, index: Val
    ) -> None:
        mapa, rank = "mapa.shared::cluster.u32 $0, $1, $2;", self.code.cast("trunc", rank, "i32")
        [target], [barrier] = (
            self.gpu.asm(mapa, x, rank, outputs=["i32"], memory="none")
            for x in (tile.base + self.gpu.lane * CHUNK_BYTES, barriers.word([index]))
        )
        name = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        for offset, words in self._chunks(self.gpu.matrices.flatten(self._laid_out(matrix))):
            self.gpu.asm(f"{name} [$0 + {offset}], {registers(2, _WORDS)}, [$1];", target, barrier, *words)

    def op_receive(self, op: ir.Op, tile: SharedArray, like: Fragment) -> Fragment:
        like, address, received = self._laid_out(like), tile.base + self.gpu.lane * CHUNK_BYTES, []
        for offset, words in self._chunks(self.gpu.matrices.flatten(like)):
            text = f"ld.shared.v4.b32 {registers(0, _WORDS)}, [${_WORDS} + {offset}];"
            received += self.gpu.asm(text, address, outputs=[x.type for x in words])
        return self.gpu.matrices.unflatten(like, received)
