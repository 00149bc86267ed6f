"""Issues `mma.sync` and `mma.sp`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.nvidia.assembly import registers
from jointmatrix.backends.simt.products import Products
from jointmatrix.isa.instruction import Instruction

if TYPE_CHECKING:
    from jointmatrix.backends.nvidia.lowering import NvidiaLowering


class MmaSync(Products):
    gpu: NvidiaLowering

    def issue(
        self, row: Instruction, a: list[Val], b: list[Val], c: list[Val], *metadata: list[Val]
    ) -> list[Val]:
        x, y = (
            [self.code.cast("bitcast", w, "i32") if w.type == "float" else w for w in self.gpu.words(z)]
            for z in (a, b)
        )
        sums = self.gpu.words(c)
        total = registers(0, len(sums))
        factors = f"{registers(len(sums), len(x))}, {registers(len(sums) + len(x), len(y))}"
        text = f"{row.name} {total}, {factors}, {total}"
        text += f", ${len(sums) + len(x) + len(y)}, 0;" if metadata else ";"
        words = [*map(self.gpu.metadata_word, metadata)]
        return self.gpu.elements(self.gpu.asm(text, *x, *y, *words, tied=sums, memory="none"), c[0].type)
