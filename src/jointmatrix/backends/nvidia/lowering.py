"""What every NVIDIA target does in its own way: lanes, barriers, `mma.sync`, `ldmatrix` and `cp.async`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Builder, Condition, Index, Val
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.llvm.scalars import Scalars, llvm_type
from jointmatrix.backends.nvidia.half2 import Half2
from jointmatrix.backends.nvidia.integers import Field, SmallIntegers
from jointmatrix.backends.simt.copies import CopyLowering, Unit
from jointmatrix.backends.simt.fragments import Fragment, sweep
from jointmatrix.backends.simt.shared import CHUNK_BYTES, SHARED_POINTER, SharedArray
from jointmatrix.backends.simt.tiles import Corner, Cursor, Path
from jointmatrix.dtypes import DType, bfloat16, float16, float32, uint16, unsigned
from jointmatrix.ir.analysis import PURE, nested
from jointmatrix.isa import nvidia
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW, Layout

ENTRY = "kernel"
_CONSTRAINTS = {
    "i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d",
    "ptr": "l", "ptr addrspace(1)": "l",
}  # fmt: skip
_PURE = "nounwind willreturn memory(none)"
FLOAT8_CONVERSIONS_PTX = 81  # on sm_89; later chips have them from the start
_CACHE_LINE = 128
_REGISTER_FILE = 65536
_MOST_ELEMENTS = 64  # of a matrix in a lane, with which a kernel is far from spilling


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


class NvidiaScalars(Scalars):
    def __init__(self, code: Builder) -> None:
        super().__init__(code)
        self.narrowed: dict[str, tuple[Val, str]] = {}  # what each small float was rounded from, and to
        self.widened: dict[str, tuple[Val, str]] = {}  # the 8-bit float that a float32 was, and its type
        self.converts_float8, self.half2 = False, Half2(code)
        self.integers = SmallIntegers(self.half2)

    def cast(self, x: Val, source: DType, dtype: DType) -> Val:
        result = super().cast(x, source, dtype)
        if source.is_integer and source.bits == 8 and dtype is float32:
            self.integers.floats[result.text] = x, source
        return result

    def compute(self, name: str, dtype: DType, *args: Val) -> Val:
        if name == "exp2":
            return self.code.call("llvm.nvvm.ex2.approx.ftz.f", "float", *args)
        result = super().compute(name, dtype, *args)
        if dtype is float32:
            self.half2.computed[result.text] = name, args
        elif dtype is uint16 and len(args) == 2:
            self.integers.note_bitwise(result, name, *args)
        return result

    def _pair_name(self, dtype: DType) -> str | None:
        """PTX's type for two of these 8-bit floats, if the chip converts them."""
        is_native = self.converts_float8 and dtype.is_float8 and dtype in nvidia.PTX_NAMES
        return nvidia.PTX_NAMES[dtype] + "x2" if is_native else None

    def widen_pair(self, pair: Val, name: str) -> Val:
        """Two 8-bit floats in an i16, as two float16 in an i32."""
        return self.code.emit("i32", f'call i32 asm "cvt.rn.f16x2.{name} $0, $1;", "=r,h"({pair}) {_PURE}')

    def narrow_pair(self, low: Val, high: Val, name: str) -> Val:
        text = f'"cvt.rn.satfinite.{name}.f32 $0, $2, $1;", "=h,f,f"({low}, {high})'
        return self.code.emit("i16", f"call i16 asm {text} {_PURE}")

    def widen(self, x: Val, source: DType) -> Val:
        if not (name := self._pair_name(source)):
            result = super().widen(x, source)
            self.half2.widened[result.text] = x, source
            return result
        halves = self.widen_pair(self.code.cast("zext", x, "i16"), name)
        result = super().widen(self.code.cast("trunc", halves, "i16"), float16)
        self.widened[result.text] = x, name
        return result

    def narrow(self, x: Val, dtype: DType) -> Val:
        if name := self._pair_name(dtype):
            result = self.code.cast("trunc", self.narrow_pair(x, x, name), "i8")
            self.narrowed[result.text] = x, name
            return result
        if dtype.is_float8:
            return super().narrow(x, dtype)
        type = "half" if dtype is float16 else "bfloat"
        result = self.code.cast("bitcast", self.code.cast("fptrunc", x, type), "i16")
        self.narrowed[result.text] = x, type
        self.half2.note_rounding(result, x, dtype)
        return result


class NvidiaLowering(CopyLowering):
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

    def lower(self, op: ir.Op, *operands: Any) -> Any:
        if op is self.waits_before:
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
        if self.generation >= 90 and options.leads:
            self.asm("griddepcontrol.launch_dependents;")
        if self.generation >= 90 and options.follows:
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
        is_full = any(prod(x.type.shape) > _MOST_ELEMENTS * program.target.lanes for x in self.coalesced)
        if is_full or not self.is_users or any(op.name in ("mad", "wgmma") for op in program.body.walk()):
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
        if not self.is_users or self.program.options.workers:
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

    # Lanes and work-groups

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

    # Memory

    def read_element(self, dtype: DType, address: Val, inside: Condition) -> Val:
        """A predicated load, since a branch for each element would make LLVM slow."""
        if isinstance(inside, bool):
            return super().read_element(dtype, address, inside)
        bits = max(dtype.bits, 16)
        text = f"mov.b{bits} $0, 0; @$1 ld.{_space(address)}.u{dtype.bits} $0, [$2];"
        [word] = self.asm(text, inside, address, outputs=[f"i{bits}"], memory="read")
        return self.scalars.stored(
            self.code.cast("bitcast" if bits == dtype.bits else "trunc", word, llvm_type(dtype)), dtype
        )

    def write_element(self, value: Val, dtype: DType, address: Val, inside: Condition) -> None:
        if isinstance(inside, bool):
            super().write_element(value, dtype, address, inside)
            return
        word = self.code.cast("zext", value, "i16") if dtype.bits == 8 else value
        self.asm(f"@$0 st.{_space(address)}.b{dtype.bits} [$1], $2;", inside, address, word)

    def read_run(self, type: str, address: Val, inside: Condition, size: int) -> Val:
        if isinstance(inside, bool):
            return super().read_run(type, address, inside, size)
        if size < CHUNK_BYTES:
            return self.code.cast("bitcast", self.read_element(unsigned(8 * size), address, inside), type)
        text = (
            "".join(f"mov.b32 ${i}, 0; " for i in range(4)) + f"@$4 ld.global.v4.b32 {registers(0, 4)}, [$5];"
        )
        return self.code.pack(self.asm(text, inside, address, outputs=4 * ["i32"], memory="read"))

    def write_run(self, value: Val, address: Val, inside: Condition, size: int) -> None:
        if isinstance(inside, bool):
            super().write_run(value, address, inside, size)
        elif size < CHUNK_BYTES:
            self.write_element(
                self.code.cast("bitcast", value, f"i{8 * size}"), unsigned(8 * size), address, inside
            )
        else:
            self.asm(
                f"@$0 st.global.v4.b32 [$1], {registers(2, 4)};", inside, address, *self.split(value, "i32")
            )

    def atomic(self, op: ir.Op, address: Val, value: Val) -> Val:
        dtype = op.operands[0].type.dtype
        if not dtype.is_float or op.attrs["kind"] != "add" or (dtype is bfloat16 and self.generation < 90):
            return super().atomic(op, address, value)
        type = f"noftz.{nvidia.PTX_NAMES[dtype]}" if dtype.bits == 16 else f"f{dtype.bits}"
        return self.asm(
            f"atom.{_space(address)}.add.{type} $0, [$1], $2;", address, value, outputs=[value.type]
        )[0]

    def op_stop(self, op: ir.Op) -> None:
        if self.async_copies:
            self.asm("cp.async.wait_all;")
        super().op_stop(op)

    def opaque(self, x: Val) -> Val:
        return self.asm("", tied=[x])[0]

    def copy_chunk(self, target: Val, source: Val, size: Index) -> None:
        """`cp.async` can fill part of a chunk too, but it then reads past the array's end."""
        code = self.code

        def whole_or_zeros() -> None:
            skip = code.value(code.compare("eq", size, 0), "i1")
            text = f"cp.async.cg.shared.global [$0], [$1], {CHUNK_BYTES}"
            self.asm(
                *(
                    (text + ";", target, source)
                    if size == CHUNK_BYTES
                    else (text + ", $2;", target, source, skip)
                )
            )

        is_simple = self.async_copies and code.compare("eq", size % CHUNK_BYTES, 0)
        code.choose(is_simple, whole_or_zeros, partial(super().copy_chunk, target, source, size))

    def copy_units(self, pieces: list[Unit], size: int) -> None:
        if not self.async_copies or size not in (4, 8):
            super().copy_units(pieces, size)
            return
        for target, source, inside, exists in pieces:
            with self.code.when(exists):
                self.asm(f"cp.async.ca.shared.global [$0], [$1], {size}, $2;", target, source, inside ^ 1)

    def op_prefetch(self, op: ir.Op, array: Strided, *corner: Val) -> None:
        """One request for each cache line along the rows; if columns are what is contiguous, along those."""
        if isinstance(array, SharedArray):
            return
        code, width = self.code, _CACHE_LINE // array.dtype.itemsize
        level = "L2" if self.waits_before else "L1"  # L1 would keep what the kernel before still overwrites

        def along_rows(array: Strided, corner: Corner, rows: int, cols: int) -> None:
            lines = -(cols // -width)
            with code.loop(self.lane, rows * lines, 32, type="i32") as i:
                cursor = Cursor(array, corner, (i // lines, i % lines * width))
                self.asm(
                    f"@$0 prefetch.global.{level} [$1];",
                    code.value(cursor.inside(0, 0)),
                    cursor.address(0, 0),
                )

        code.choose(
            code.compare("eq", array.strides[ROW], array.dtype.itemsize),
            lambda: along_rows(array.transpose(), corner[::-1], *op.attrs["shape"][::-1]),
            lambda: along_rows(array, corner, *op.attrs["shape"]),
        )

    def collective_path(self, array: Strided, corner: Corner, matrix: Fragment, store: bool) -> Path | None:
        """`ldmatrix` and `stmatrix` move up to four blocks of 8 × 16 bytes. Each lane names a row."""
        code, dtype = self.code, array.dtype
        if not isinstance(array, SharedArray) or dtype.bits > 32 or dtype.kind == "bool":
            return None
        axis = array.contiguous_axis
        if axis is None or not array.aligned or (store and self.generation < 90):
            return None
        natural = nvidia.default_layout("a", dtype)
        layout = matrix.layout if axis == COL else matrix.layout.T
        transposed = dtype.bits == 16 and layout == natural.T
        block = [8, 8]
        block[axis] = CHUNK_BYTES // dtype.itemsize
        if not (transposed or layout == natural) or any(
            size % side for size, side in zip(matrix.shape, block)
        ):
            return None
        # Blocks go down first, which is the order of the registers of `mma.sync`.
        counts = [size // side for size, side in zip(matrix.shape, block)]
        down, across = next(
            (i, j)
            for i, j in ((2, 2), (4, 1), (1, 4), (2, 1), (1, 2), (1, 1))
            if counts[ROW] % i == counts[COL] % j == 0
        )
        count, run_axis = down * across, 1 - axis if transposed else axis
        form = f"sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"

        def move() -> None:
            number = self.lane >> 3 & count - 1
            origin: list[Index] = [number % down * block[ROW], number // down * block[COL]]
            origin[1 - axis] += self.lane & 7
            cursor = Cursor(array, corner, origin)
            for row, col in sweep(
                code, matrix.shape, (down * block[ROW], across * block[COL]), matrix.rolled
            ):
                places = [
                    (
                        row + i * block[ROW] + e * (run_axis == ROW),
                        col + j * block[COL] + e * (run_axis == COL),
                    )
                    for j in range(across)
                    for i in range(down)
                    for e in range(4 // dtype.itemsize)
                ]
                address = cursor.address(row, col)
                if store:
                    words = [
                        code.cast("bitcast", x, "i32") for x in self.words([matrix.get(*at) for at in places])
                    ]
                    self.asm(f"stmatrix.{form} [$0], {registers(1, count)};", address, *words)
                    continue
                words = self.asm(
                    f"ldmatrix.{form} {registers(0, count)}, [${count}];", address, outputs=["i32"] * count
                )
                for at, element in zip(places, self.elements(words, matrix.type)):
                    matrix.set(*at, element)

        return code.all(
            array.covers(corner, matrix.shape), self.runs_align(array, corner, axis, CHUNK_BYTES)
        ), move

    # Products

    def default_layout(self, use: str, dtype: DType) -> Layout:
        return nvidia.default_layout(use, dtype)

    def op_apply(self, op: ir.Op, *matrices: Fragment) -> list[Fragment]:
        def paired(matrix: Fragment) -> Fragment:
            elements, half2 = [matrix.get(*at) for at in self._register_order(matrix)], self.scalars.half2
            if len(elements) % 2 or elements[0].text not in half2.rounded:
                return matrix
            return self.unflatten(matrix, half2.words(elements, self.join))

        return [x if x.rolled else paired(x) for x in super().op_apply(op, *matrices)]

    def unpacked(self, byte: Val, place: Index, dtype: DType) -> Val:
        result = super().unpacked(byte, place, dtype)
        self.scalars.integers.unpacked[result.text] = Field(
            byte, place if isinstance(place, int) else None, dtype
        )
        return result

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

    def issue(
        self, row: Instruction, a: list[Val], b: list[Val], c: list[Val], *metadata: list[Val]
    ) -> list[Val]:
        x, y = (
            [self.code.cast("bitcast", w, "i32") if w.type == "float" else w for w in self.words(z)]
            for z in (a, b)
        )
        sums = self.words(c)
        total = registers(0, len(sums))
        factors = f"{registers(len(sums), len(x))}, {registers(len(sums) + len(x), len(y))}"
        text = f"{row.name} {total}, {factors}, {total}"
        text += f", ${len(sums) + len(x) + len(y)}, 0;" if metadata else ";"
        words = [*map(self.metadata_word, metadata)]
        return self.elements(self.asm(text, *x, *y, *words, tied=sums, memory="none"), c[0].type)

    def metadata_word(self, parts: list[Val]) -> Val:
        """Pairs of bytes that were loaded together are not taken apart."""
        if self._sources.get(parts[0].text, parts)[0].type == "i16":
            parts = [self.join(parts[i : i + 2], "i16") for i in (0, 2)]
        return self.join(parts, "i32") ^ ir.FIRST_SLOTS * 0x01010101


def _touches_global(statement: ir.Op) -> bool:
    """Whether it may read or write global memory. A prefetch does neither."""
    harmless = PURE | {"prefetch", "shared", "mbarrier_init", "cluster_barrier"}
    return any(op.name not in harmless for op in nested(statement))


def _space(address: Val) -> str:
    return "shared" if address.type == SHARED_POINTER else "global"
