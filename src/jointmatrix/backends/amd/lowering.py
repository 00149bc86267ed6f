"""What AMD's chips do in their own way: wavefronts, barriers, private memory and matrix instructions."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.amd import intrinsics
from jointmatrix.backends.llvm.builder import Builder, Condition, Index, Val, vector
from jointmatrix.backends.llvm.lowering import Variable
from jointmatrix.backends.llvm.scalars import Scalars
from jointmatrix.backends.simt.copies import CopyLowering, Unit
from jointmatrix.backends.simt.fragments import Fragment
from jointmatrix.backends.simt.matrices import MatrixVariable
from jointmatrix.backends.simt.shared import CHUNK_BYTES, SHARED_POINTER
from jointmatrix.dtypes import DType, float16, float32, tf32, uint8
from jointmatrix.errors import CompileError
from jointmatrix.isa import amd
from jointmatrix.isa.arithmetic import TF32_DROPPED_BITS, products_in
from jointmatrix.isa.instruction import Instruction
from jointmatrix.isa.layouts import COL, ROW, Layout

ENTRY = "kernel"
_CODE_OBJECT_VERSION = 500
# LLVM ends the process if a lane needs 128 KiB. The rest is for the registers that it spills.
_MAX_PRIVATE_BYTES = 96 << 10
_CHUNKS_IN_FLIGHT = 4
# For each k, what `_byte_product` lacks, by the number of unsigned operands.
_BYTE_BIAS = (0, -128, 128 * 128 - 256)


class AmdBuilder(Builder):
    private_bytes = 0

    def alloca(self, type: str, align: int = 16) -> Val:
        if array := re.fullmatch(r"\[(\d+) x (\w+)\]", type):
            bits = {"float": 32, "double": 64}.get(array[2]) or int(array[2][1:])
            self.private_bytes += int(array[1]) * bits // 8
        pointer = super().alloca(type, align)
        self.allocas[-1] += ", addrspace(5)"
        return Val(self, "ptr addrspace(5)", pointer.text)


class AmdScalars(Scalars):
    def narrow(self, x: Val, dtype: DType) -> Val:
        """Given a plain `fptrunc` of a product, LLVM makes the mixed FMA `x * y + 0`, which has no -0. Empty
        assembly hides the product. On RDNA, `-fma-mix-insts` and `llvm.fptrunc.round` abort LLVM."""
        if dtype is float16:
            x = self.code.emit(x.type, f'call {x.type} asm "", "=v,0"({x}) nounwind memory(none)')
        return super().narrow(x, dtype)


class AmdLowering(CopyLowering):
    code: AmdBuilder
    scalars_class = AmdScalars

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.code = AmdBuilder()
        self.scalars = self.scalars_class(self.code)
        self.block, self.block_words = Val(self.code, "ptr addrspace(4)", "%block"), self.argument_words()
        self._kept_layouts: dict[ir.Value, Layout] = {}  # by the results of loops and branches
        self._follow_operands(program.body)
        # Sums that become an operand change layout once they are narrow, not on their way out of a branch.
        branched = (x for op in program.body.walk() if op.name == "if" for x in op.results if x in self._kept)
        self._kept -= {x for x in branched if x.type.use == "accumulator" and x not in self.coalesced}
        for op in reversed([*program.body.walk()]):
            self._follow_sums(op)

    def module(self) -> str:
        """The kernel's one argument is its block, followed by the first work-group of this launch."""
        code, program = self.code, self.program
        code.globals["flags"] = (
            "!llvm.module.flags = !{!0}\n"
            f'!0 = !{{i32 1, !"amdhsa_code_object_version", i32 {_CODE_OBJECT_VERSION}}}'
        )
        code.globals["zero"] = "@zero = internal addrspace(1) constant <4 x i32> zeroinitializer, align 16"
        code.globals["shared"] = (
            f"@shared = internal addrspace(3) global [{max(program.shared_bytes, 8)} x i8] poison, align 1024"
        )
        self.shared_base = code.emit("i32", f"ptrtoint {SHARED_POINTER} @shared to i32")
        self.thread = code.call("llvm.amdgcn.workitem.id.x", "i32")
        self.lane = self.thread & program.target.lanes - 1
        self.run(program.body, *self.read_arguments(self.block))
        if code.private_bytes > _MAX_PRIVATE_BYTES:
            raise CompileError(
                f"the kernel's matrices take {code.private_bytes:,} bytes in each lane, but the limit on "
                f"{program.target.name} is {_MAX_PRIVATE_BYTES:,}; use smaller matrices",
                program.location,
            )
        block = f"{self.block.type} byref([{self.block_words + 3} x i64]) align 8 %block"
        return code.module(
            f"define protected amdgpu_kernel void @{ENTRY}({block}) convergent nounwind "
            f'"amdgpu-flat-work-group-size"="{self.threads},{self.threads}" "uniform-work-group-size"="true"'
        )

    # Lanes and work-groups

    def shuffle_word(self, word: Val, lane: Index) -> Val:
        if isinstance(lane, int):
            return self.code.intrinsic("amdgcn.readlane", word, self.code.const("i32", lane))
        return self.code.call("llvm.amdgcn.ds.bpermute", "i32", lane << 2, word)

    def _meet(self, scope: str, barrier: str) -> None:
        self.code.emit("void", f'fence syncscope("{scope}") release')
        self.code.call(f"llvm.amdgcn.{barrier}", "void")
        self.code.emit("void", f'fence syncscope("{scope}") acquire')

    def sync_lanes(self) -> None:
        """The chip keeps a wavefront's accesses in order, so this only holds LLVM to that order."""
        self._meet("wavefront", "wave.barrier")

    def op_barrier(self, op: ir.Op) -> None:
        self._meet("workgroup", "s.barrier")

    def op_group_id(self, op: ir.Op) -> Val:
        code, axis = self.code, op.attrs["axis"]
        first = code.load("i64", code.offset(self.block, 8 * (self.block_words + axis)), 8)
        return first + self.wide(code.call(f"llvm.amdgcn.workgroup.id.{'xyz'[axis]}", "i32"))

    # Memory

    def read_element(self, dtype: DType, address: Val, inside: Condition) -> Val:
        """A lane that is outside reads a harmless place: after a branch, each load would be waited for."""
        if isinstance(inside, bool):
            return super().read_element(dtype, address, inside)
        code, shared = self.code, address.type == SHARED_POINTER
        place = code.select(inside, address, Val(code, address.type, "@shared" if shared else "@zero"))
        value = super().read_element(dtype, place, True)
        return code.select(inside, value, 0) if shared else value

    def copy_units(self, pieces: list[Unit], size: int) -> None:
        """As in `read_element`, no branch comes between the loads."""
        if size < CHUNK_BYTES:
            return super().copy_units(pieces, size)
        code, zero = self.code, Val(self.code, self.global_pointer, "@zero")
        for batch in (pieces[i : i + _CHUNKS_IN_FLIGHT] for i in range(0, len(pieces), _CHUNKS_IN_FLIGHT)):
            chunks = [code.load("<4 x i32>", code.select(x.inside, x.source, zero), size) for x in batch]
            for piece, chunk in zip(batch, chunks):
                with code.when(piece.exists):
                    code.store(chunk, piece.target, size)

    def opaque(self, x: Val) -> Val:
        return self.code.intrinsic("amdgcn.readfirstlane", x)

    def op_prefetch(self, op: ir.Op, *operands: Any) -> None:
        """These chips have no such instruction."""

    # Products

    def default_layout(self, use: str, dtype: DType) -> Layout:
        return amd.default_layout(use, dtype, self.program.target.generation)

    def _product_layouts(self, op: ir.Op) -> list[Layout]:
        if row := op.attrs["row"]:
            return [amd.as_issued(row)._operands[name].layout for name in "abde"[: len(op.operands)]]
        sums = amd.scalar_layout(self.program.target.generation)
        return [sums.without(COL), sums.without(ROW), sums, sums.without(COL)]

    def _follow_operands(self, region: ir.Region) -> None:
        """A branch gives an operand the layout of its product, which may not be its type's usual one."""
        for op in reversed(region.ops):
            self._look_back(op)
            for inner in op.regions:
                for result, value in zip(op.results, inner.yields):
                    if op.name == "if" and result in self._wanted and result.type.use != "accumulator":
                        self._kept_layouts[result] = self._wanted[value] = self._wanted[result]
                self._follow_operands(inner)

    def _follow_sums(self, op: ir.Op) -> None:
        """Some products have a layout of their own, which their sums keep round a loop."""
        if op.name == "mad":
            self._kept_layouts[op.results[0]] = self._product_layouts(op)[2]
        for region in op.regions:
            for result, value in zip(reversed(op.results), reversed(region.yields)):
                if value in self._kept_layouts:
                    self._kept_layouts[result] = self._kept_layouts[value]
        if op.name in ("for", "while"):
            for result, start in zip(reversed(op.results), reversed(op.operands)):
                if result in self._kept_layouts:
                    self._wanted[start] = self._kept_layouts[result]

    def matrix_variable(self, value: ir.Value) -> Variable:
        if value in self._kept_layouts:
            return MatrixVariable(self, self.fragment(value, self._kept_layouts[value]))
        return super().matrix_variable(value)

    def op_mad(self, op: ir.Op, *operands: Fragment) -> Fragment:
        sums, row = super().op_mad(op, *operands), op.attrs["row"]
        if row and not row.saturate and (bias := _bias(row)):
            steps = -(operands[0].shape[COL] // -row._shape("a")[COL])
            for at in sums.offsets():
                sums.set(*at, sums.get(*at) + steps * bias)
        return sums

    def _instruction_step(
        self, row: Instruction, factors: list[Fragment], sums: Fragment, top: Index, left: Index, turn: Index
    ) -> None:
        super()._instruction_step(amd.as_issued(row), factors, sums, top, left, turn)

    def issue(
        self, row: Instruction, a: list[Val], b: list[Val], c: list[Val], *metadata: list[Val]
    ) -> list[Val]:
        """`op_mad` adds the bias of unsigned bytes, once for all steps."""
        code, scalars = self.code, self.scalars
        x, y = self._factor(row, row.a, a), self._factor(row, row.b, b)
        if amd.is_swapped(row):
            row, x, y = replace(row, a=row.b, b=row.a), y, x
        indices = [self.join([byte ^ ir.FIRST_SLOTS for byte in e], f"i{8 * len(e)}") for e in metadata]
        if row.c is float16:
            c = [scalars.cast(element, float16, float32) for element in c]
        sums = code.const(vector(len(c), "i32"), _bias(row)) if row.saturate else code.pack(c)
        if _bias(row):
            sums = self._byte_product(row, x, y, sums, indices)
        else:
            sums = intrinsics.multiply(code, row, x, y, sums, *indices)
        d = [code.extract(sums, index) for index in range(len(c))]
        if row.c is float16:
            return [scalars.cast(element, float32, float16) for element in d]
        return [code.intrinsic("sadd.sat", *pair) for pair in zip(c, d)] if row.saturate else d

    def _factor(self, row: Instruction, dtype: DType, elements: list[Val]) -> Val:
        """A lane's part of A or B, as the intrinsic takes it."""
        code = self.code
        if dtype is tf32:
            bits = code.cast("bitcast", elements[0], "i32")
            return code.cast("bitcast", bits & -1 << TF32_DROPPED_BITS, "float")
        return self.join(self.words(elements), intrinsics.factor_type(row, dtype, len(elements)))

    def _byte_product(self, row: Instruction, x: Val, y: Val, sums: Val, indices: list[Val]) -> Val:
        """The instruction is signed. An unsigned x is (x ^ 0x80) + 128, and 128 y is -128 ~y - 128."""
        code = self.code
        low_x, low_y = (
            code.const(z.type, 0x8080808080808080 if z.type == "i64" else 0x80808080) for z in (x, y)
        )
        x, y = x ^ low_x if row.a is uint8 else x, y ^ low_y if row.b is uint8 else y
        sums = intrinsics.multiply(code, row, x, y, sums, *indices)
        if row.a is uint8:
            sums = intrinsics.multiply(code, row, low_x, y ^ -1, sums, *indices)
        if row.b is uint8:
            sums = intrinsics.multiply(code, row, x ^ -1, low_y, sums, *indices)
        return sums


def _bias(row: Instruction) -> int:
    return 0 if intrinsics.has_sign_flags(row) else products_in(row) * _BYTE_BIAS[(row.a, row.b).count(uint8)]
