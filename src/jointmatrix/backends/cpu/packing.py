"""How a dense `mad` lays its operands out in scratch memory, and which microkernel reads them."""

from __future__ import annotations

from dataclasses import dataclass

from jointmatrix import ir
from jointmatrix.backends.cpu import counting, microkernels
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.matrices import HEIGHT_STEP, Tile, row_pitch
from jointmatrix.backends.cpu.transfer import Layout
from jointmatrix.backends.cpu.vectors import round_up
from jointmatrix.dtypes import DType

# An A with so few rows, and so long, uses B too little to pay for packing it.
THIN_ROWS, THIN_DEPTH = 8, 1024
STRIP_BLOCKS = 4
_LEAST_MOVE = 8  # bytes that are packed at once; NEON has no shorter vector


@dataclass(frozen=True)
class Plan:
    """All that is constant about one `mad`."""

    kernel: microkernels.Microkernel
    c_type: DType
    c_pitch: int
    depth: int
    padded: bool  # a sum of -0 becomes +0, as when zeros follow to fill a chip's last instruction
    a_layout: Layout
    b_layout: Layout
    a_bytes: int
    block_cols: int
    height: int  # of the register block
    height_step: int  # by which a last one shrinks
    vectors: int  # in a row of it
    thin_rows: int  # those of A, if B is read where it lies; else 0

    @property
    def packed_bytes(self) -> int:
        return self.a_bytes + self.block_cols // self.b_layout.panel * self.b_layout.panel_pitch

    @property
    def strip_rows(self) -> int:
        """How many rows of A are packed at a time."""
        return STRIP_BLOCKS * self.height

    @property
    def excess_offset(self) -> int:
        """Each panel of B ends with a spare row, for what `a_toggle` adds to the sums of its columns."""
        return self.b_layout.panel_pitch - self.b_layout.pitch


def plan(
    isa: InstructionSet,
    a: ir.Matrix,
    b: ir.Matrix,
    c: Tile,
    op: str = "mul",
    padded: bool = False,
    is_large: bool = False,
) -> Plan:
    """`is_large` is for a work-group's product, which alone may use AMX or an instruction for bfloat16."""
    (rows, depth), cols, is_large = a.shape, b.shape[1], is_large and op == "mul"
    is_thin = (
        rows <= THIN_ROWS and depth >= THIN_DEPTH and op == "mul" and c.dtype.bits >= 32 and not is_large
    )
    isa = isa if is_large else isa.with_fma_bits()
    kernel = (
        microkernels.choose(isa, a.dtype, b.dtype, c.dtype, is_thin)
        if op == "mul"
        else counting.choose(isa, op)
    )
    word, group, lanes = kernel.word_bytes, kernel.group, isa.vector_bytes // kernel.sum_type.itemsize
    long_block = kernel.block if isinstance(kernel, microkernels.TileDot) else isa.long_block
    (height, vectors), height_step = (long_block, 2) if is_large else (isa.block, HEIGHT_STEP)
    steps, panel = round_up(depth, group * kernel.stride) // group, vectors * lanes
    size, panel_bytes, swapped = word // group, panel * word, kernel.swaps_pairs
    a_pitch, panel_pitch = row_pitch(steps * word, isa), (steps + 1) * panel_bytes
    fewest = _LEAST_MOVE // size
    return Plan(
        kernel,
        c.dtype,
        c.pitch,
        depth,
        padded,
        Layout(a_pitch, size, max(isa.lanes, fewest), toggle=kernel.a_toggle, swapped=swapped),
        Layout(panel_bytes, word, max(lanes, fewest), group, panel, panel_pitch, swapped=swapped),
        (rows + HEIGHT_STEP - 1) * a_pitch,
        min(round_up(cols, panel), max(1, isa.b_block_bytes // (steps * panel_bytes)) * panel),
        height,
        height_step,
        vectors,
        rows if is_thin else 0,
    )
