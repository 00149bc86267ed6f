"""Lowers Hopper's operations. `language.py` says what each means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.nvidia.hopper.language import WARPGROUP
from jointmatrix.backends.nvidia.lowering import NvidiaLowering, registers
from jointmatrix.backends.simt.fragments import ROLLED, Fragment
from jointmatrix.backends.simt.shared import PANEL_BYTES, SharedArray
from jointmatrix.dtypes import uint64
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW, Layout

_COPIES = ("tma_load", "tma_load_pixels", "tma_store")
OPERATIONS = {"wgmma", *_COPIES, "set_registers"}  # a program with one of these is for sm_90a
_FIRST_TURN_BARRIER = 2  # after that of the work-group, and that of its workers
_SWIZZLES = {128: 1, 64: 2, 32: 3}  # as a matrix descriptor has them, by the bytes in a panel's row


class TensorMap(NamedTuple):
    """What the copy engine must be told of an array: each copy is a box of this many rows of one panel."""

    param: int
    rows: int
    width: int  # of a panel, in bytes
    box: tuple[int, ...] = ()  # for im2col: the parameters that hold `tma_load_pixels`'s box
    whole_rows: bool = False
    axes: tuple[int, ...] | None = None  # the array's, in the map's order
    ragged: bool = False


def _elected(text: str) -> str:
    """One lane runs `text`. It is the same lane each time, which bulk groups rely on."""
    guarded = " ".join(f"@p {statement.strip()};" for statement in text.split(";")[:-1])
    return f"{{ .reg .pred p; elect.sync _|p, 0xffffffff; {guarded} }}"


def _metadata_layout(row: Instruction) -> Layout:
    """Within one warp's band."""
    return Layout(row._operands["e"].layout.lane_bits[:5])


class HopperLowering(NvidiaLowering):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        copies = (op for op in program.body.walk() if op.name in _COPIES)
        self.tensor_maps = [*dict.fromkeys(map(self._tensor_map, copies))]
        self.extra_params = [
            f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{i}'
            for i in range(len(self.tensor_maps))
        ]

    def _tensor_map(self, op: ir.Op) -> TensorMap:
        tile, array = op.operands[1::-1] if op.name == "tma_store" else op.operands[:2]
        bands = self.program.options.cluster if op.attrs.get("multicast") else 1
        param, *box = map(self.program.body.params.index, (array, *op.attrs.get("box", ())))
        rows, cols = prod(tile.type.shape[:-1]), tile.type.shape[-1]
        width = cols * tile.type.dtype.itemsize
        return TensorMap(
            param,
            rows // bands,
            width if rows == 1 else gcd(width, PANEL_BYTES),
            tuple(box),
            op.attrs.get("whole_rows", False),
            op.attrs.get("axes"),
            op.attrs.get("ragged", False),
        )

    def _map_address(self, tensor_map: TensorMap) -> Val:
        return Val(self.code, "ptr", f"%map{self.tensor_maps.index(tensor_map)}")

    def begin(self) -> None:
        with self.code.when(self.code.compare("eq", self.thread, 0)):
            for tensor_map in self.tensor_maps:
                self.asm("prefetch.tensormap [$0];", self._map_address(tensor_map))
        if any(op.name == "take_turn" for op in self.program.body.walk()):
            self.turn_barriers = self._turn_barrier(0), self._turn_barrier(1)

    def loop_hint(self, op: ir.Op) -> str:
        """A pipeline gains nothing from unrolling, and copies of its sums would make ptxas serialise it."""
        piped = any(inner.name in OPERATIONS for inner in op.regions[0].walk())
        return ROLLED if piped else super().loop_hint(op)

    def op_set_registers(self, op: ir.Op) -> None:
        self.asm(f"setmaxnreg.{'inc' if op.attrs['grow'] else 'dec'}.sync.aligned.u32 {op.attrs['count']};")

    def op_cluster_barrier(self, op: ir.Op) -> None:
        self.asm("fence.mbarrier_init.release.cluster;")
        self.sync_lanes()
        if self.program.options.cluster == 1:
            self.asm("bar.sync 0;")
        else:
            self.asm("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")

    def _turn_barrier(self, later: int) -> Val:
        """The named barrier at which a warpgroup waits for its turn. Two warpgroups meet at each."""
        workers, number = self.program.options.workers or 0, self.shuffle_word(self.thread >> 7, 0)
        return (number + later) % (workers // WARPGROUP) + _FIRST_TURN_BARRIER

    def op_take_turn(self, op: ir.Op, *read: SharedArray) -> None:
        self.asm(f"bar.sync $0, {2 * 32 * WARPGROUP};", self.turn_barriers[0])

    def op_pass_turn(self, op: ir.Op) -> None:
        self.asm(f"bar.arrive $0, {2 * 32 * WARPGROUP};", self.turn_barriers[1])

    # mbarriers

    def op_mbarrier_init(self, op: ir.Op, barriers: SharedArray, index: Val) -> None:
        count = op.attrs["arrivals"] + 31 * op.attrs.get("copiers", 0)  # each of a copier's lanes arrives
        self.asm(_elected(f"mbarrier.init.shared::cta.b64 [$0], {count};"), barriers.word([index]))

    def op_mbarrier_arrive_after_copies(self, op: ir.Op, barriers: SharedArray, index: Val) -> None:
        self.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barriers.word([index]))

    def op_mbarrier_arrive(self, op: ir.Op, barriers: SharedArray, index: Val) -> None:
        address, size = barriers.word([index]), op.attrs["expect_bytes"]
        expect, count = (".expect_tx", f", {size}") if size else ("", "")
        self.sync_lanes()
        if not op.attrs["cluster"]:
            self.asm(_elected(f"mbarrier.arrive{expect}.shared::cta.b64 _, [$0]{count};"), address)
            return
        # Lane r arrives at the work-group of rank r.
        text = "{ .reg .b32 there; @$0 mapa.shared::cluster.u32 there, $1, $2; "
        text += f"@$0 mbarrier.arrive{expect}.shared::cluster.b64 _, [there]{count}; }}"
        self.asm(
            text,
            self.code.value(self.code.compare("ult", self.lane, self.program.options.cluster)),
            address,
            self.lane,
        )

    def op_mbarrier_wait(self, op: ir.Op, barriers: SharedArray, index: Val, parity: Val) -> None:
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
        text = "{ .reg .pred p; WAIT${:uid}: " + attempt + " @!p bra WAIT${:uid}; }"
        self.asm(text, barriers.word([index]), self.code.cast("trunc", parity, "i32"))

    # Copies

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
        if op.attrs["streams"]:
            policy = self.asm(
                "createpolicy.fractional.L2::evict_first.b64 $0;", outputs=["i64"], memory="none"
            )
            name, operands, inputs = (
                f"{name}.L2::cache_hint",
                f"{operands}, ${len(inputs)}",
                (*inputs, *policy),
            )
        self.asm(_elected(f"{name} {operands};"), *inputs)

    def op_tma_load(
        self, op: ir.Op, tile: SharedArray, array: Strided, barriers: SharedArray, index: Val, *corner: Val
    ) -> None:
        tensor_map, multicast = self._tensor_map(op), op.attrs["multicast"]
        ndim = len(corner) - tensor_map.whole_rows
        name = f"cp.async.bulk.tensor.{ndim}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        name += ".multicast::cluster" * multicast
        operands = f"[$2], [$0, {registers(3, ndim)}], [$1]"
        operands += f", {(1 << self.program.options.cluster) - 1}" * multicast
        band = self.special("cluster.ctarank") * tensor_map.rows if multicast else 0
        for box in self._boxes(tile if len(tile.shape) == 2 else tile.index(0), corner, band):
            if tensor_map.whole_rows:
                box[1:3] = [box[2] * (tensor_map.width // uint64.itemsize)]
            self._copy(op, name, operands, self._map_address(tensor_map), barriers.word([index]), *box)

    def op_tma_load_pixels(
        self, op: ir.Op, tile: SharedArray, array: Strided, barriers: SharedArray, index: Val, *place: Val
    ) -> None:
        text = "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
        text += f"[$2], [$0, {registers(3, 4)}], [$1], {registers(7, 2)};"
        tensor_map, offsets = self._tensor_map(op), [self.code.cast("trunc", x, "i16") for x in place[:3:-1]]
        for box in self._boxes(tile, place[:4]):
            self.asm(_elected(text), self._map_address(tensor_map), barriers.word([index]), *box, *offsets)

    def op_tma_send(
        self, op: ir.Op, tile: SharedArray, source: SharedArray, rank: Val, barriers: SharedArray, index: Val
    ) -> None:
        mapa, rank = "mapa.shared::cluster.u32 $0, $1, $2;", self.code.cast("trunc", rank, "i32")
        [target], [barrier] = (
            self.asm(mapa, x, rank, outputs=["i32"], memory="none")
            for x in (tile.base, barriers.word([index]))
        )
        text = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
        text += f"[$0], [$1], {prod(tile.fixed_shape) * tile.dtype.itemsize}, [$2];"
        self.asm(_elected(text), target, source.base, barrier)

    def op_fence_shared(self, op: ir.Op) -> None:
        self.asm("fence.proxy.async;" if op.attrs.get("everywhere") else "fence.proxy.async.shared::cta;")
        self.sync_lanes()

    def op_tma_store(self, op: ir.Op, array: Strided, tile: SharedArray, *corner: Val) -> None:
        name = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
        operands = f"[$0, {registers(2, len(corner))}], [$1]"
        for box in self._boxes(tile, corner):
            self._copy(op, name, operands, self._map_address(self._tensor_map(op)), *box)
        self.asm("cp.async.bulk.commit_group;")

    def op_tma_store_wait(self, op: ir.Op) -> None:
        self.asm(
            f"cp.async.bulk.wait_group{'' if op.attrs.get('written') else '.read'} {op.attrs['pending']};"
        )
        self.sync_lanes()

    # Products

    def _descriptors(self, tile: SharedArray, k_axis: int, steps: range, top: Val | int = 0) -> list[Val]:
        """One matrix descriptor for each K step. Its fields count 16 bytes: the address in bits 0 to 13,
        the distance between panels from bit 16, and that between groups of eight rows from bit 32.
        The swizzle is in the top two bits."""
        code = self.code
        panels = 16 if tile.contiguous_axis == k_axis else tile.panel_stride
        start = (tile.base + tile.offset(1 - k_axis, top) >> 4 & 0x3FFF) | panels >> 4 << 16
        width = tile.panel_width * tile.dtype.itemsize
        high = code.const("i32", _SWIZZLES[width] << 30 | 8 * width >> 4)
        return [self.join([start + (tile.offset(k_axis, k) >> 4), high], "i64") for k in steps]

    def _a_registers(self, row: Instruction, a: Fragment, left: int) -> list[Val]:
        words = self.words([a.get(i, left + j) for i, j in row._operands["a"].elements])
        return [self.code.cast("bitcast", word, "i32") for word in words]

    def _copier(self) -> Callable[[Val], Val]:
        ones = self.all_ones()
        return lambda word: word & ones

    def op_wgmma(
        self,
        op: ir.Op,
        a: SharedArray | Fragment,
        b: SharedArray,
        c: Fragment,
        accumulate: Val,
        top: Val,
        *metadata: Fragment,
    ) -> Fragment:
        row, depth, sums = op.attrs["row"], op.attrs["depth"], self._sums(c)
        if accumulate.text == "0":  # nothing need be put into the registers
            sums = [Val(self.code, x.type, "undef") for x in sums]
        a_steps = range(0, depth, row._shape("a")[COL])
        b_steps = range(0, depth << row.sparse, row._shape("b")[ROW])
        b_parts = self._descriptors(b, ROW, b_steps, op.attrs.get("left", 0))
        flags = ", 1, 1" * row.a.is_float
        copy = self._copier() if op.attrs.get("copies") else lambda word: word
        if isinstance(a, Fragment):
            a = self.relayout(a, self.default_layout("a", a.dtype))
            a_parts = [[copy(x) for x in self._a_registers(row, a, left)] for left in a_steps]
        else:
            a_parts = [[x] for x in self._descriptors(a, COL, a_steps, top)]
            flags += f", {int(a.contiguous_axis == ROW)}" * (row.a.bits == 16)
        flags += f", {int(b.contiguous_axis == COL)}" * (row.a.bits == 16)
        n = len(sums)  # operand n says whether to accumulate, and each instruction's own follow it
        inputs, products = [self.scalars.truth(accumulate)], []
        for i, (x, y) in enumerate(zip(a_parts, b_parts)):
            first, rest = n + len(inputs), [y, *(copy(self._metadata(row, matrix, i)) for matrix in metadata)]
            names = [registers(first, len(x)) if len(x) > 1 else f"${first}"]
            names += [f"${first + len(x) + j}" for j in range(len(rest))] + ["0"] * row.sparse
            products.append(
                f"{row.name} {registers(0, n)}, {', '.join(names)}, {1 if i else f'${n}'}{flags};"
            )
            inputs += x + rest
        text = f"wgmma.fence.sync.aligned; {' '.join(products)} wgmma.commit_group.sync.aligned;"
        return self._from_sums(op, self.asm(text, *inputs, tied=sums))

    def _metadata(self, row: Instruction, matrix: Fragment, turn: int) -> Val:
        matrix, left = self.relayout(matrix, _metadata_layout(row)), turn * row._shape("e")[COL]
        return self.metadata_word([matrix.get(i, left + j) for i, j in row._operands["e"].elements])

    def _look_back(self, op: ir.Op) -> None:
        if op.name == "wgmma" and op.attrs["row"].sparse:
            self._wanted[op.operands[-1]] = _metadata_layout(op.attrs["row"])
        if op.name == "wgmma" and isinstance(op.operands[0].type, ir.Matrix):
            self._wanted[op.operands[0]] = self.default_layout("a", op.operands[0].type.dtype)
        super()._look_back(op)

    def op_concatenate(self, op: ir.Op, left: Fragment, right: Fragment) -> Fragment:
        result = self.fragment(op.results[0], self.default_layout("accumulator", left.dtype))
        for start, part in (0, left), (left.shape[COL], right):
            part = self.relayout(part, result.layout)
            for row, col in part.offsets():
                result.set(row, start + col, part.get(row, col))
        return result

    def op_not_before(self, op: ir.Op, x: Fragment | Val) -> Fragment | Val:
        if isinstance(x, Val):
            return self.opaque(x)
        text = (
            "pmevent 0;" if op.attrs.get("fence") else ""
        )  # it only counts, but ptxas moves nothing past it
        return self.unflatten(x, self.asm(text, tied=self.flatten(x)))

    def op_wgmma_wait(self, op: ir.Op, c: Fragment, *read: SharedArray) -> Fragment:
        # The sums pass through the wait, so that no use of them can move above it.
        return self._from_sums(
            op, self.asm(f"wgmma.wait_group.sync.aligned {op.attrs['pending']};", tied=self._sums(c))
        )

    def _places(self, c: Fragment) -> list[tuple[int, int]]:
        return [(row, col + i) for col in range(0, c.shape[COL], 8) for row in (0, 8) for i in (0, 1)]

    def _sums(self, c: Fragment) -> list[Val]:
        c = self.relayout(c, self.default_layout("accumulator", c.dtype))
        return [c.get(*at) for at in self._places(c)]

    def _from_sums(self, op: ir.Op, sums: Sequence[Val]) -> Fragment:
        result = self.fragment(op.results[0], self.default_layout("accumulator", op.results[0].type.dtype))
        result.registers.update(zip(self._places(result), sums))
        return result
