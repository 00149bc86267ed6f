"""Lowers what orders Hopper's warpgroups: mbarriers, the cluster's barrier, and turns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.nvidia.assembly import elected
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.backends.simt.part import Part
from jointmatrix.backends.simt.shared import SharedArray

if TYPE_CHECKING:
    from jointmatrix.backends.nvidia.lowering import NvidiaLowering

_FIRST_TURN_BARRIER = 2  # after that of the work-group, and that of its workers


class Barriers(Part):
    gpu: NvidiaLowering

    def begin(self) -> None:
        if any(op.name == "take_turn" for op in self.program.body.walk()):
            self.turn_barriers = self._turn_barrier(0), self._turn_barrier(1)

    def op_cluster_barrier(self, op: ir.Op) -> None:
        self.gpu.asm("fence.mbarrier_init.release.cluster;")
        self.gpu.sync_lanes()
        if self.program.options.cluster == 1:
            self.gpu.asm("bar.sync 0;")
        elif op.attrs.get("local"):
            self.gpu.asm("barrier.cluster.arrive.relaxed.aligned; bar.sync 0;")
        else:
            self.gpu.asm("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")

    def op_cluster_wait(self, op: ir.Op) -> None:
        self.gpu.asm("barrier.cluster.wait.aligned;")

    def _turn_barrier(self, later: int) -> Val:
        """The named barrier at which a warpgroup waits for its turn. Two warpgroups meet at each."""
        workers, number = self.program.options.workers or 0, self.gpu.shuffle_word(self.gpu.thread >> 7, 0)
        return (number + later) % (workers // WARPGROUP) + _FIRST_TURN_BARRIER

    def op_take_turn(self, op: ir.Op, *read: SharedArray) -> None:
        self.gpu.asm(f"bar.sync $0, {2 * 32 * WARPGROUP};", self.turn_barriers[0])

    def op_pass_turn(self, op: ir.Op) -> None:
        self.gpu.asm(f"bar.arrive $0, {2 * 32 * WARPGROUP};", self.turn_barriers[1])

    def op_mbarrier_init(self, op: ir.Op, barriers: SharedArray, index: Val) -> None:
        count = op.attrs["arrivals"] + 31 * op.attrs.get("copiers", 0)  # each of a copier's lanes arrives
        self.gpu.asm(elected(f"mbarrier.init.shared::cta.b64 [$0], {count};"), barriers.word([index]))

    def op_mbarrier_arrive_after_copies(self, op: ir.Op, barriers: SharedArray, index: Val) -> None:
        text = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"
        if op.attrs["stores"]:  # only a lane's own arrival releases them
            text = text.replace(".noinc", "") + " mbarrier.arrive.shared::cta.b64 _, [$0];"
        self.gpu.asm(text, barriers.word([index]))

    def op_mbarrier_arrive(self, op: ir.Op, barriers: SharedArray, index: Val) -> None:
        address, size = barriers.word([index]), op.attrs["expect_bytes"]
        expect, count = (".expect_tx", f", {size}") if size else ("", "")
        if op.attrs.get("after_loads"):
            self.gpu.asm("fence.proxy.async.shared::cta;")
        self.gpu.sync_lanes()
        if not op.attrs["cluster"]:
            self.gpu.asm(elected(f"mbarrier.arrive{expect}.shared::cta.b64 _, [$0]{count};"), address)
            return
        # Lane r arrives at the work-group of rank r.
        text = "{ .reg .b32 there; @$0 mapa.shared::cluster.u32 there, $1, $2; "
        text += f"@$0 mbarrier.arrive{expect}.shared::cluster.b64 _, [there]{count}; }}"
        self.gpu.asm(
            text,
            self.code.value(self.code.compare("ult", self.gpu.lane, self.program.options.cluster)),
            address,
            self.gpu.lane,
        )

    def op_mbarrier_wait(self, op: ir.Op, barriers: SharedArray, index: Val, parity: Val) -> None:
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
        text = "{ .reg .pred p; WAIT${:uid}: " + attempt + " @!p bra WAIT${:uid}; }"
        self.gpu.asm(text, barriers.word([index]), self.code.cast("trunc", parity, "i32"))
