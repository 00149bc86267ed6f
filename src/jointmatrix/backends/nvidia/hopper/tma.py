"""Lowers the copy engine's loads and stores."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import TYPE_CHECKING, NamedTuple

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.nvidia.assembly import elected, registers
from jointmatrix.backends.simt.part import Part
from jointmatrix.backends.simt.shared import SharedArray
from jointmatrix.isa.layouts import COL, PANEL_BYTES, ROW

if TYPE_CHECKING:
    from jointmatrix.backends.nvidia.lowering import NvidiaLowering

COPIES = ("tma_load", "tma_load_pixels", "tma_store")


class TensorMap(NamedTuple):
    """What the copy engine must be told of an array: each copy is a box of this many rows of one panel."""

    param: int
    rows: int
    width: int  # of a panel, in bytes
    box: tuple[int, ...] = ()  # for im2col: the parameters that hold `tma_load_pixels`'s box
    axes: tuple[int, ...] | None = None  # the array's, in the map's order
    ragged: bool = False


class Tma(Part):
    gpu: NvidiaLowering

    def __init__(self, gpu: NvidiaLowering) -> None:
        super().__init__(gpu)
        copies = (op for op in self.program.body.walk() if op.name in COPIES)
        self.tensor_maps = [*dict.fromkeys(map(self._tensor_map, copies))]

    def begin(self) -> None:
        with self.code.when(self.code.compare("eq", self.gpu.thread, 0)):
            for tensor_map in self.tensor_maps:
                self.gpu.asm("prefetch.tensormap [$0];", self._map_address(tensor_map))

    def _tensor_map(self, op: ir.Op) -> TensorMap:
        tile, array = op.operands[1::-1] if op.name == "tma_store" else op.operands[:2]
        bands = self.program.options.cluster if op.attrs.get("multicast") else 1
        param, *box = map(self.program.body.params.index, (array, *op.attrs.get("box", ())))
        rows, cols = tile.type.shape
        width = cols * tile.type.dtype.itemsize
        return TensorMap(
            param,
            rows // bands,
            width if rows == 1 else gcd(width, PANEL_BYTES),
            tuple(box),
            op.attrs.get("axes"),
            op.attrs.get("ragged", False),
        )

    def _map_address(self, tensor_map: TensorMap) -> Val:
        return Val(self.code, "ptr", f"%map{self.tensor_maps.index(tensor_map)}")

    def _boxes(self, tile: SharedArray, corner: Sequence[Val], band: Val | int = 0) -> list[list[Val]]:
        """For each panel: its shared address, then its coordinates, innermost first."""
        *batch, row, col = (self.code.cast("trunc", x, "i32") for x in corner)
        return [
            [
                tile.base + band * tile.strides[ROW] + tile.offset(COL, left),
                col + left,
                row + band,
                *batch[::-1],
            ]
            for left in range(0, tile.fixed_shape[COL], tile.panel_width or tile.fixed_shape[COL])
        ]

    def _copy(self, op: ir.Op, name: str, operands: str, *inputs: Val) -> None:
        """The policy `evict_normal` is not the default: it makes loads that share their data much slower."""
        if op.attrs["evict_first"]:
            policy = self.gpu.asm(
                "createpolicy.fractional.L2::evict_first.b64 $0;", outputs=["i64"], memory="none"
            )
            name, operands, inputs = (
                f"{name}.L2::cache_hint",
                f"{operands}, ${len(inputs)}",
                (*inputs, *policy),
            )
        self.gpu.asm(elected(f"{name} {operands};"), *inputs)

    def op_tma_load(
        self, op: ir.Op, tile: SharedArray, array: Strided, barriers: SharedArray, index: Val, *corner: Val
    ) -> None:
        tensor_map, multicast = self._tensor_map(op), op.attrs["multicast"]
        ndim = len(corner)
        name = f"cp.async.bulk.tensor.{ndim}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        name += ".multicast::cluster" * multicast
        operands = f"[$2], [$0, {registers(3, ndim)}], [$1]"
        operands += f", {(1 << self.program.options.cluster) - 1}" * multicast
        band = self.gpu.special("cluster.ctarank") * tensor_map.rows if multicast else 0
        for box in self._boxes(tile, corner, band):
            self._copy(op, name, operands, self._map_address(tensor_map), barriers.word([index]), *box)

    def op_tma_load_pixels(
        self, op: ir.Op, tile: SharedArray, array: Strided, barriers: SharedArray, index: Val, *place: Val
    ) -> None:
        text = "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
        text += f"[$2], [$0, {registers(3, 4)}], [$1], {registers(7, 2)};"
        tensor_map, offsets = self._tensor_map(op), [self.code.cast("trunc", x, "i16") for x in place[:3:-1]]
        start = tile.base + tile.offset(COL, op.attrs["left"])
        box = (self.code.cast("trunc", x, "i32") for x in place[3::-1])
        inputs = self._map_address(tensor_map), barriers.word([index]), start, *box, *offsets
        self.gpu.asm(elected(text), *inputs)

    def op_fence_shared(self, op: ir.Op) -> None:
        self.gpu.asm("fence.proxy.async;" if op.attrs.get("everywhere") else "fence.proxy.async.shared::cta;")
        self.gpu.sync_lanes()

    def op_tma_store(self, op: ir.Op, array: Strided, tile: SharedArray, *corner: Val) -> None:
        name = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
        operands = f"[$0, {registers(2, len(corner))}], [$1]"
        for box in self._boxes(tile, corner):
            self._copy(op, name, operands, self._map_address(self._tensor_map(op)), *box)
        self.gpu.asm("cp.async.bulk.commit_group;")

    def op_tma_store_wait(self, op: ir.Op) -> None:
        self.gpu.asm(
            f"cp.async.bulk.wait_group{'' if op.attrs.get('written') else '.read'} {op.attrs['pending']};"
        )
        self.gpu.sync_lanes()
