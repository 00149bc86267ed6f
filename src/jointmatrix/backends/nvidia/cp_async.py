"""Copies to shared memory by `cp.async`, from sm_80 on."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from jointmatrix.backends.llvm.builder import Index, Val
from jointmatrix.backends.simt.copies import Copies, Unit
from jointmatrix.isa.layouts import CHUNK_BYTES

if TYPE_CHECKING:
    from jointmatrix.backends.nvidia.lowering import NvidiaLowering


class CpAsync(Copies):
    gpu: NvidiaLowering

    def copy_chunk(self, target: Val, source: Val, size: Index) -> None:
        """`cp.async` can fill part of a chunk too, but it then reads past the array's end."""
        code = self.code

        def whole_or_zeros() -> None:
            skip = code.value(code.compare("eq", size, 0), "i1")
            text = f"cp.async.cg.shared.global [$0], [$1], {CHUNK_BYTES}"
            self.gpu.asm(
                *(
                    (text + ";", target, source)
                    if size == CHUNK_BYTES
                    else (text + ", $2;", target, source, skip)
                )
            )

        is_simple = self.gpu.async_copies and code.compare("eq", size % CHUNK_BYTES, 0)
        code.choose(is_simple, whole_or_zeros, partial(super().copy_chunk, target, source, size))

    def copy_units(self, pieces: list[Unit], size: int, through_l1: bool = False) -> None:
        if not self.gpu.async_copies or not (size in (4, 8) or through_l1):
            super().copy_units(pieces, size)
            return
        for target, source, inside, exists in pieces:
            with self.code.when(exists):
                self.gpu.asm(f"cp.async.ca.shared.global [$0], [$1], {size}, $2;", target, source, inside ^ 1)
