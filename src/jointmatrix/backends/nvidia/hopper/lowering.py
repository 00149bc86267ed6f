"""Lowers Hopper's operations. `language.py` says what each means."""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.backends.nvidia.hopper.barriers import Barriers
from jointmatrix.backends.nvidia.hopper.sends import Sends
from jointmatrix.backends.nvidia.hopper.tma import COPIES, Tma
from jointmatrix.backends.nvidia.hopper.wgmma import Wgmma
from jointmatrix.backends.nvidia.lowering import NvidiaLowering
from jointmatrix.backends.simt.fragments import ROLLED

OPERATIONS = {"wgmma", *COPIES, "set_registers"}  # a program with one of these is for sm_90a


class HopperLowering(NvidiaLowering):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.tma, self.barriers = Tma(self), Barriers(self)
        self.extra_params = [
            f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{i}'
            for i in range(len(self.tma.tensor_maps))
        ]

    def parts(self) -> list[object]:
        return [*super().parts(), self.tma, self.barriers, Sends(self), Wgmma(self)]

    def begin(self) -> None:
        self.tma.begin()
        self.barriers.begin()

    def loop_hint(self, op: ir.Op) -> str:
        """A pipeline gains nothing from unrolling, and copies of its sums would make ptxas serialise it."""
        piped = any(inner.name in OPERATIONS for inner in op.regions[0].walk())
        return ROLLED if piped else super().loop_hint(op)

    def op_set_registers(self, op: ir.Op) -> None:
        self.asm(f"setmaxnreg.{'inc' if op.attrs['grow'] else 'dec'}.sync.aligned.u32 {op.attrs['count']};")
