"""What AMD's chips do in their own way: wavefronts, barriers, private memory and copies."""

from __future__ import annotations

import re
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.amd.layouts import AmdLayouts
from jointmatrix.backends.amd.products import AmdProducts
from jointmatrix.backends.llvm.builder import Builder, Condition, Index, Val
from jointmatrix.backends.llvm.scalars import Scalars
from jointmatrix.backends.simt.copies import Copies, Unit
from jointmatrix.backends.simt.lowering import GpuLowering
from jointmatrix.backends.simt.matrices import Matrices
from jointmatrix.backends.simt.shared import SHARED_POINTER
from jointmatrix.backends.simt.tiles import Tiles
from jointmatrix.dtypes import DType, float16
from jointmatrix.errors import CompileError
from jointmatrix.isa.layouts import CHUNK_BYTES

ENTRY = "kernel"
_CODE_OBJECT_VERSION = 500
# LLVM ends the process if a lane needs 128 KiB. The rest is for the registers that it spills.
_MAX_PRIVATE_BYTES = 96 << 10
_CHUNKS_IN_FLIGHT = 4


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


class AmdCopies(Copies):
    def copy_units(self, pieces: list[Unit], size: int, through_l1: bool = False) -> None:
        """As in `read_element`, no branch comes between the loads."""
        if size < CHUNK_BYTES:
            return super().copy_units(pieces, size)
        code, zero = self.code, Val(self.code, self.gpu.global_pointer, "@zero")
        for batch in (pieces[i : i + _CHUNKS_IN_FLIGHT] for i in range(0, len(pieces), _CHUNKS_IN_FLIGHT)):
            chunks = [code.load("<4 x i32>", code.select(x.inside, x.source, zero), size) for x in batch]
            for piece, chunk in zip(batch, chunks):
                with code.when(piece.exists):
                    code.store(chunk, piece.target, size)


class AmdLowering(GpuLowering):
    code: AmdBuilder
    scalars_class = AmdScalars
    layouts_class = AmdLayouts

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.code = AmdBuilder()
        self.scalars = self.scalars_class(self.code)
        self.block, self.block_words = Val(self.code, "ptr addrspace(4)", "%block"), self.argument_words()
        self.layouts, self.matrices = self.layouts_class(self), Matrices(self)
        self.products, self.tiles, self.copies = AmdProducts(self), Tiles(self), AmdCopies(self)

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

    def read_element(self, dtype: DType, address: Val, inside: Condition) -> Val:
        """A lane that is outside reads a harmless place: after a branch, each load would be waited for."""
        if isinstance(inside, bool):
            return super().read_element(dtype, address, inside)
        code, shared = self.code, address.type == SHARED_POINTER
        place = code.select(inside, address, Val(code, address.type, "@shared" if shared else "@zero"))
        value = super().read_element(dtype, place, True)
        return code.select(inside, value, 0) if shared else value

    def opaque(self, x: Val) -> Val:
        return self.code.intrinsic("amdgcn.readfirstlane", x)

    def op_prefetch(self, op: ir.Op, *operands: Any) -> None:
        """These chips have no such instruction."""
