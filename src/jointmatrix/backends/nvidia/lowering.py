"""What every NVIDIA target does in its own way: the entry point, lanes, barriers and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Condition, Index, Val
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.backends.nvidia.assembly import state_space
from jointmatrix.backends.nvidia.cp_async import CpAsync
from jointmatrix.backends.nvidia.matrices import NvidiaLayouts, NvidiaMatrices
from jointmatrix.backends.nvidia.mma_sync import MmaSync
from jointmatrix.backends.nvidia.scalars import NvidiaScalars
from jointmatrix.backends.nvidia.tiles import NvidiaTiles
from jointmatrix.backends.simt.lowering import GpuLowering
from jointmatrix.backends.simt.shared import SHARED_POINTER
from jointmatrix.dtypes import DType, bfloat16, float16
from jointmatrix.ir.analysis import PURE, Graph, is_array, nested
from jointmatrix.isa import nvidia

ENTRY = "kernel"
_CONSTRAINTS = {
    "i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d",
    "ptr": "l", "ptr addrspace(1)": "l",
}  # fmt: skip
FLOAT8_CONVERSIONS_PTX = 81  # on sm_89; later chips have them from the start
_REGISTER_FILE = 65536
_MOST_ELEMENTS = 64  # of a matrix in a lane, with which a kernel is far from spilling


class NvidiaLowering(GpuLowering):
    scalars_class = NvidiaScalars
    scalars: NvidiaScalars

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.generation = self.scalars.half2.generation = program.target.generation
        self.scalars.converts_float8 = self.generation >= (
            89 if program.target.ptx >= FLOAT8_CONVERSIONS_PTX else 90
        )
        copies = any(op.name in ("copy", "copy_rows", "gather") for op in program.body.walk())
        self.async_copies = self.generation >= 80 and copies
        self.extra_params: list[str] = []
        self.waits_before: ir.Op | None = None  # for the kernel before this one
        self.waiting_loads = _loads_of(program, program.options.pdl_input) if self.generation >= 90 else set()
        self.layouts, self.matrices = NvidiaLayouts(self), NvidiaMatrices(self)
        self.products, self.tiles, self.copies = MmaSync(self), NvidiaTiles(self), CpAsync(self)

    def lower(self, op: ir.Op, *operands: Any) -> Any:
        if op is self.waits_before or op in self.waiting_loads:
            self.asm("griddepcontrol.wait;")  # until that kernel has ended, and its writes show
            self.waits_before = None
        return super().lower(op, *operands)

    def module(self) -> str:
        """The kernel takes its argument block, the first work-group of this launch, then any extras."""
        code, program = self.code, self.program
        code.globals["shared"] = "@shared = external addrspace(3) global [0 x i8], align 1024"
        self.shared_base = code.emit("i32", f"ptrtoint {SHARED_POINTER} @shared to i32")
        self.thread = self._thread_number()
        self.lane = self.thread & 31
        arguments = self.read_arguments(Val(code, "ptr", "%block"))
        self.begin()
        options = program.options
        if self.generation >= 90 and options.pdl_launch:
            self.asm("griddepcontrol.launch_dependents;")
        if self.generation >= 90 and options.pdl_wait and not options.pdl_input:
            self.waits_before = next((op for op in program.body.ops if _touches_global(op)), None)
        self.run(program.body, *arguments)
        if self.async_copies:
            self.asm("cp.async.wait_all;")
        words = self.argument_words()
        params = [f"ptr byval([{words} x i64]) align 8 %block", *(f"i64 %first{axis}" for axis in range(3))]
        resident = max(1, _REGISTER_FILE // (options.registers * self.threads)) if options.registers else 1
        attributes = f'convergent nounwind "nvvm.reqntid"="{self.threads}"'
        # Left to itself, ptxas trades registers for occupancy, which suits a kernel that only moves memory.
        # But if that must spill, ptxas spills all but 32 registers.
        is_full = any(
            prod(x.type.shape) > _MOST_ELEMENTS * program.target.lanes for x in self.layouts.coalesced
        )
        has_products = any(op.name in ("mad", "wgmma") for op in program.body.walk())
        if is_full or has_products or options.registers:
            attributes += f' "nvvm.minctasm"="{resident}"'
        if program.options.cluster > 1:
            attributes += f' "nvvm.cluster_dim"="{program.options.cluster},1,1"'
        return code.module(
            f"define ptx_kernel void @{ENTRY}({', '.join(params + self.extra_params)}) {attributes}"
        )

    def all_ones(self) -> Val:
        """The warp's vote, which no optimiser knows, removes or moves out of a loop."""
        text = "vote.sync.ballot.b32 $0, $1, 0xffffffff;"
        return self.asm(text, self.code.const("i1", 1), outputs=["i32"])[0]

    def _thread_number(self) -> Val:
        """Short of registers, ptxas computes again what follows from `tid.x`, and 13.0 can then read a
        register that it has just overwritten. So a user's kernel hides that source, unless it is Hopper's
        pipeline, whose registers the passes have counted."""
        number = self.special("tid.x")
        if self.program.options.workers:
            return number
        return number & self.all_ones() & (1 << (self.threads - 1).bit_length()) - 1

    def begin(self) -> None:
        """Code that runs before the body."""

    def special(self, name: str) -> Val:
        return self.code.call(f"llvm.nvvm.read.ptx.sreg.{name}", "i32")

    def asm(
        self,
        text: str,
        *inputs: Val,
        outputs: Sequence[str] = (),
        tied: Sequence[Val] = (),
        memory: str = "readwrite",
    ) -> list[Val]:
        """Inline PTX. Operands are numbered: `outputs` (types), `tied` (read and written), then `inputs`."""
        code, types = self.code, [*outputs, *(x.type for x in tied)]
        inputs = tuple(code.cast("ptrtoint", x, "i32") if x.type == SHARED_POINTER else x for x in inputs)
        constraints = [
            *("=" + _CONSTRAINTS[type] for type in types),
            *(_CONSTRAINTS[x.type] for x in inputs),
            *(str(len(outputs) + i) for i in range(len(tied))),
            *(["~{memory}"] if memory != "none" else []),
        ]
        type = "void" if not types else types[0] if len(types) == 1 else "{" + ", ".join(types) + "}"
        effect, traits = (
            ("sideeffect ", "convergent") if memory == "readwrite" else ("", f"willreturn memory({memory})")
        )
        if memory == "none":
            traits += " convergent"
        operands = ", ".join(map(str, (*inputs, *tied)))
        result = code.emit(
            type, f'call {type} asm {effect}"{text}", "{",".join(constraints)}"({operands}) nounwind {traits}'
        )
        if len(types) <= 1:
            return [result][: len(types)]
        return [code.emit(part, f"extractvalue {result}, {i}") for i, part in enumerate(types)]

    def shuffle_word(self, word: Val, lane: Index) -> Val:
        everyone, source, last = (self.code.value(x, "i32") for x in (-1, lane, 31))
        return self.code.call("llvm.nvvm.shfl.sync.idx.i32", "i32", everyone, word, source, last)

    def sync_lanes(self) -> None:
        self.asm("bar.warp.sync 0xffffffff;")

    def op_group_id(self, op: ir.Op) -> Val:
        axis = op.attrs["axis"]
        return Val(self.code, "i64", f"%first{axis}") + self.wide(self.special(f"ctaid.{'xyz'[axis]}"))

    def op_barrier(self, op: ir.Op) -> None:
        if self.async_copies and op.attrs["pending"] is not None:
            self.asm(f"cp.async.commit_group; cp.async.wait_group {op.attrs['pending']};")
        workers = self.program.options.workers
        self.asm(f"bar.sync 1, {32 * workers};" if workers else "bar.sync 0;")

    def read_element(self, dtype: DType, address: Val, inside: Condition) -> Val:
        """A predicated load, since a branch for each element would make LLVM slow."""
        if isinstance(inside, bool):
            return super().read_element(dtype, address, inside)
        bits = max(dtype.bits, 16)
        text = f"mov.b{bits} $0, 0; @$1 ld.{state_space(address)}.u{dtype.bits} $0, [$2];"
        [word] = self.asm(text, inside, address, outputs=[f"i{bits}"], memory="read")
        return self.scalars.stored(
            self.code.cast("bitcast" if bits == dtype.bits else "trunc", word, llvm_type(dtype)), dtype
        )

    def write_element(self, value: Val, dtype: DType, address: Val, inside: Condition) -> None:
        if isinstance(inside, bool):
            super().write_element(value, dtype, address, inside)
            return
        word = self.code.cast("zext", value, "i16") if dtype.bits == 8 else value
        self.asm(f"@$0 st.{state_space(address)}.b{dtype.bits} [$1], $2;", inside, address, word)

    def atomic(self, op: ir.Op, address: Val, value: Val) -> Val:
        dtype = op.operands[0].type.dtype
        if not dtype.is_float or op.attrs["kind"] != "add" or (dtype is bfloat16 and self.generation < 90):
            return super().atomic(op, address, value)
        type = f"noftz.{nvidia.PTX_NAMES[dtype]}" if dtype.bits == 16 else f"f{dtype.bits}"
        return self.asm(
            f"atom.{state_space(address)}.add.{type} $0, [$1], $2;", address, value, outputs=[value.type]
        )[0]

    def op_stop(self, op: ir.Op) -> None:
        if self.async_copies:
            self.asm("cp.async.wait_all;")
        super().op_stop(op)

    def opaque(self, x: Val) -> Val:
        return self.asm("", tied=[x])[0]

    def join(self, parts: Sequence[Val], type: str) -> Val:
        """Two floats that were just converted are converted and packed by one instruction."""
        scalars = self.scalars
        if len(parts) == 2 and (word := scalars.integers.masked_pair(parts, super().join)) is not None:
            return self.code.cast("bitcast", word, type)
        sources = [scalars.narrowed[part.text] for part in parts if part.text in scalars.narrowed]
        if len(sources) != len(parts) or len(parts) % 2 or len({name for _, name in sources}) > 1:
            return super().join(parts, type)
        if parts[0].type == "i8":
            pairs = [
                scalars.narrow_pair(x, y, name) for (x, name), (y, _) in zip(sources[::2], sources[1::2])
            ]
            return super().join(pairs, type)
        if len(parts) != 2:
            return super().join(parts, type)
        dtype = float16 if sources[0][1] == "half" else bfloat16
        if (word := scalars.integers.pair([x for x, _ in sources], dtype, super().join)) is not None:
            return self.code.cast("bitcast", word, type)
        bytes_ = [scalars.widened[x.text] for x, _ in sources if x.text in scalars.widened]
        if len(bytes_) == 2 and bytes_[0][1] == bytes_[1][1]:
            halves = scalars.widen_pair(super().join([x for x, _ in bytes_], "i16"), bytes_[0][1])
            if sources[0][1] == "half":
                return self.code.cast("bitcast", halves, type)
            sources = [(scalars.widen(x, float16), sources[0][1]) for x in self.split(halves, "i16")]
        pair = self.code.cast("fptrunc", self.code.pack([x for x, _ in sources]), f"<2 x {sources[0][1]}>")
        return self.code.cast("bitcast", pair, type)

    def metadata_word(self, parts: list[Val]) -> Val:
        """Pairs of bytes that were loaded together are not taken apart."""
        if self._sources.get(parts[0].text, parts)[0].type == "i16":
            parts = [self.join(parts[i : i + 2], "i16") for i in (0, 2)]
        return self.join(parts, "i32") ^ ir.FIRST_SLOTS * 0x01010101


def _loads_of(program: ir.Program, name: str | None) -> set[ir.Op]:
    """The operations that read the arrays within a parameter."""
    if name is None:
        return set()
    graph, params = Graph(program), zip(program.body.params, program.names)
    arrays = {x for x, label in params if label.partition("[")[0] == name}
    reads = (op for op in graph.ops if op.name not in PURE)
    return {op for op in reads if any(graph.arrays(x) & arrays for x in op.operands if is_array(x))}


def _touches_global(statement: ir.Op) -> bool:
    """Whether it may read or write global memory. A prefetch does neither."""
    harmless = PURE | {"prefetch", "shared", "mbarrier_init", "cluster_barrier"}
    return any(op.name not in harmless for op in nested(statement))
